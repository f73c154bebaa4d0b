import random
from fractions import Fraction
from itertools import combinations

import pytest
from msgspec.structs import replace

import verify
from design import (
    Batch,
    InputError,
    Message,
    Plan,
    Server,
    Term,
    Unrecoverable,
    build,
    limits,
    recover,
    recovery,
)
from tests.design.cases import small_plans


def reducers(plan):
    return {function: server for server in plan.servers for function in server.reduces}


def check(plan, lost):
    """Recover, and hold the result to the contract. False if the loss is rightly refused."""
    fast_alive = any(s.role == "fast" and s.name not in lost for s in plan.servers)
    if not fast_alive or any(set(batch.mappers) <= set(lost) for batch in plan.batches):
        with pytest.raises(Unrecoverable):
            recover(plan, lost)
        return False
    after = recover(plan, lost)
    assert verify.prove(after).verdict == "proved", (plan.scheme, lost)
    for old, new in zip(plan.batches, after.batches, strict=True):
        assert new == Batch(old.share, tuple(name for name in old.mappers if name not in lost))
    now = reducers(after)
    for function, server in reducers(plan).items():
        heir = now[function]
        assert heir.role == "fast" if server.name in lost else heir.name == server.name
    return True


def test_the_reference_example(k5):
    assert recover(k5, ["s1"]).load == Fraction(5, 36)
    assert recover(k5, ["s1", "s2"]).load == Fraction(1, 6)
    assert k5.messages[1] in recover(k5, ["s1"]).messages
    assert recover(k5, []) == k5


@pytest.mark.parametrize(("a", "b", "t"), [(3, 2, 1), (4, 3, 2), (5, 2, 3), (6, 3, 4)])
def test_losing_slow_servers_gives_the_formula(a, b, t):
    plan = replace(build(a + b, Fraction(a, a + b), r_star=t, N=2 * a), scheme=None)
    for f in range(1, b + 1):
        expected = (1 - Fraction(t, a)) * (Fraction(b - f, b * (t + 1)) + Fraction(f, b * t))
        assert recover(plan, [f"s{i + 1}" for i in range(f)]).load == expected


def test_a_resolvable_design_stays_coded_with_no_slow_server():
    plan = build(7, "6/7", r_star=3, scheme="resolvable")
    assert recover(plan, ["s1"]).load == build(6, r=3, scheme="resolvable").load


def test_moved_functions_are_coded_too():
    after = recover(build(6, "5/6", r_star=2, N=20), ["f1"])
    assert [len(server.reduces) for server in after.servers] == [5, 5, 5, 5, 0]
    assert after.load == after.lower_bound < after.uncoded_load


def test_every_scheme_survives_what_it_can():
    rng = random.Random(5)
    outcomes = []
    for plan in small_plans(6):
        names = [server.name for server in plan.servers]
        for size in (1, 2):
            outcomes.append(check(plan, rng.sample(names, size)))
    assert 100 < sum(outcomes) < len(outcomes)


def tangled_plan(rng):
    """A right plan whose receivers must combine: each is sent a chain of XORs of random parts."""
    names = ["a", "b", "c", "d", "e"]
    servers = [Server(name, "fast", (i,)) for i, name in enumerate(names[:4])]
    mappers = [(*rng.sample(names[:4], rng.randint(1, 3)), "e") for _ in range(4)]
    messages = []
    for function, name in enumerate(names[:4]):
        lacked = [i for i, held in enumerate(mappers) if name not in held]
        parts = {i: rng.randint(1, 3) for i in lacked}
        chain = [Term(i, function, part, n) for i, n in parts.items() for part in range(n)]
        rng.shuffle(chain)
        for end in range(1, len(chain) + 1):
            terms = (*rng.sample(chain[: end - 1], min(end - 1, 2)), chain[end - 1])
            able = [n for n in names if all(n in mappers[t.batch] for t in terms)]
            messages.append(Message(rng.choice(able), (name,), terms))
    batches = [Batch(Fraction(i + 1, 10), held) for i, held in enumerate(mappers)]
    return Plan((*servers, Server("e", "slow")), tuple(batches), tuple(messages))


def test_plans_whose_receivers_combine_messages():
    rng = random.Random(6)
    plans = [tangled_plan(rng) for _ in range(25)]
    losses = [["e"], ["a"], ["e", "b"]]
    assert sum(check(plan, lost) for plan in plans for lost in losses) > 50


def test_a_cut_spreads_to_the_messages_that_share_its_values(k5):
    """f1 hears v(5, 0) only with v(2, 0) mixed in, which the exchange for s1 cuts in two."""
    batches = (
        *k5.batches[:2],
        replace(k5.batches[2], mappers=("f2", "f3", "s1", "s2")),
        *k5.batches[3:],
    )
    mixed = replace(k5.messages[1], terms=(*k5.messages[1].terms, Term(2, 0)))
    plan = replace(k5, batches=batches, messages=(k5.messages[0], mixed))
    assert check(plan, ["s1"])
    assert recover(plan, ["s1"]).load == Fraction(5, 36)


def test_values_are_not_cut_past_the_limit(k5, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_VERSION_1_PARTS", 1)
    assert check(k5, ["s1"])
    assert {term.parts for m in recover(k5, ["s1"]).messages for term in m.terms} == {1}


def test_values_are_not_cut_if_the_plan_would_grow_past_the_limit(monkeypatch):
    plan = build(7, r=4, scheme="conventional")
    coded = recover(plan, ["f1"])
    terms = sum(len(message.terms) for message in coded.messages)
    size = limits.MAX_SIZE._replace(messages=len(coded.messages), terms=terms)
    monkeypatch.setattr(limits, "MAX_SIZE", size)
    assert recover(plan, ["f1"]) == coded
    for field in ("messages", "terms"):
        monkeypatch.setattr(limits, "MAX_SIZE", size._replace(**{field: getattr(size, field) - 1}))
        assert check(plan, ["f1"])
        assert recover(plan, ["f1"]).load > coded.load


def test_a_recovery_plan_can_be_recovered_again():
    assert check(recover(build(7, "5/7", r_star=3), ["s1"]), ["f2"])


def test_a_wrong_plan_is_not_mended_by_the_way(k5):
    broken = replace(k5, messages=k5.messages[:1])
    assert verify.prove(recover(broken, ["s1"])).verdict == "refuted"


def test_a_moved_function_stays_put_when_another_server_is_lost():
    plan = build(6, "5/6", r_star=3, N=10)
    fast = [f"f{k}" for k in range(1, 6)]
    for lost in (*combinations(fast, 1), *combinations(fast, 2)):
        before = reducers(recover(plan, lost))
        for extra in set(fast).difference(lost):
            after = reducers(recover(plan, [extra, *lost]))
            assert all(server.name in (extra, after[f].name) for f, server in before.items())


def test_refusals_name_the_set_and_the_cause(k5):
    with pytest.raises(Unrecoverable, match="without f1, f2, s1, batch 0 has no holder"):
        recover(k5, ["s1", "f2", "f1"])
    with pytest.raises(Unrecoverable, match="without f1, f2, f3, no fast server is alive"):
        recover(k5, {"f1", "f2", "f3"})
    with pytest.raises(InputError, match="no server named 's9'"):
        recover(k5, ["s9"])
