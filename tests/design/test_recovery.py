import random
from fractions import Fraction
from itertools import combinations, permutations
from math import comb, lcm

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
    catalogue,
    limits,
    recover,
)
from design.recovery import with_one_replica
from tests.design.cases import small_plans


def split(plan, name, functions):
    """The plan in which a server has further functions, which no message mentions."""
    extra = tuple(range(plan.functions, plan.functions + functions))
    servers = (replace(s, reduces=s.reduces + extra) if s.name == name else s for s in plan.servers)
    return replace(plan, servers=tuple(servers))


def check(plan, lost):
    """Recover, and hold the result to the contract. False if the loss is rightly refused."""
    fast_alive = any(s.role == "fast" and s.name not in lost for s in plan.servers)
    if not fast_alive or any(set(batch.mappers) <= set(lost) for batch in plan.batches):
        with pytest.raises(Unrecoverable):
            recover(plan, lost)
        return False
    after = recover(plan, lost)
    assert verify.prove(after, whole=False).verdict == "proved", (plan.scheme, lost)
    for old, new in zip(plan.batches, after.batches, strict=True):
        assert new == replace(old, mappers=tuple(name for name in old.mappers if name not in lost))
    for before, now in zip(plan.reducers, after.reducers, strict=True):
        alive = tuple(name for name in before if name not in lost)
        assert now == alive if alive else len(now) == 1 and now[0] in plan.fast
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
    monkeypatch.setattr("design.recovery.messages.MAX_PARTS", 1)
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


@pytest.mark.parametrize("N", [3, 7, 10, 23])
def test_functions_are_spread_evenly_and_stay_put_when_another_server_is_lost(N):
    plan = build(6, "5/6", r_star=3, N=N)
    for lost in permutations(plan.fast, 3):
        before = plan
        for count, name in enumerate(lost, 1):
            after = recover(plan, lost[:count])
            pairs = zip(before.reducers, after.reducers, strict=True)
            assert all(old in (new, (name,)) for old, new in pairs)
            counts = [len(server.reduces) for server in after.servers if server.role == "fast"]
            assert max(counts) - min(counts) <= 1
            before = after


def test_a_set_of_losses_is_taken_in_the_order_of_the_servers():
    plan = build(6, "5/6", r_star=3)
    assert recover(plan, {"f4", "f1", "f2"}) == recover(plan, ["f1", "f2", "f4"])


@pytest.mark.parametrize(("K", "r", "A"), [(4, 2, 3), (5, 3, 3), (6, 4, 4), (6, 3, 5)])
def test_survivors_of_the_conventional_scheme_reach_the_optimum(K, r, A):
    """The formula is that of Yan, Wigger, Yang and Tang."""
    optimum = (1 - Fraction(r, K)) * sum(
        Fraction(comb(r, t) * comb(K - r - 1, A - t - 1), t * comb(K - 1, A - 1))
        for t in range(r + A - K, min(r, A - 1) + 1)
    )
    plan = build(K, r=r, scheme="conventional", N=lcm(K, A))
    assert {recover(plan, lost).load for lost in combinations(plan.fast, K - A)} == {optimum}


def test_a_split_function_is_coded_as_well_as_it_can_be():
    plan = split(build(8, 0.5, r_star=2), "f1", 2)
    assert check(plan, ["f1"])
    after = recover(plan, ["f1"])
    assert after.load == after.lower_bound == Fraction(2, 9)
    again = recover(split(plan, "f2", 1), ["f1", "f2"])
    pairs = zip(after.reducers, again.reducers, strict=False)
    assert all(old in (new, ("f2",)) for old, new in pairs)


def test_values_are_coded_when_batches_have_further_holders():
    plan = split(build(8, 0.5, r_star=2), "f1", 2)
    rng = random.Random(8)
    batches = []
    for batch in plan.batches:
        extra = rng.choice(["s1", "s2", "s3", "s4"])
        batches.append(replace(batch, mappers=tuple(dict.fromkeys((*batch.mappers, extra)))))
    held = replace(plan, batches=tuple(batches))
    assert check(held, ["f1"])
    assert recover(held, ["f1"]).load < recover(held, ["f1"]).uncoded_load / 2


def test_a_value_that_its_reducer_has_come_to_hold_is_not_sent(k5):
    batches = tuple(replace(b, mappers=tuple({*b.mappers, "f1"})) for b in k5.batches)
    after = recover(replace(k5, batches=batches), ["s1"])
    assert {term.function for message in after.messages for term in message.terms} == {1, 2}


def test_moved_functions_are_coded_in_a_resolvable_design():
    plan = split(build(7, "6/7", r_star=3, scheme="resolvable"), "f1", 4)
    assert check(plan, ["f1"])
    assert recover(plan, ["f1"]).load < recover(plan, ["f1"]).uncoded_load / 2


@pytest.mark.parametrize(
    "name", ["cascaded-4-2-2", "hypercube-4-2", "camr-6-2", "racks-6-3-2", "star-3-2", "star-5-3"]
)
def test_several_reducers_sums_and_forwarding_survive_what_they_can(name):
    plan = catalogue.plan(name)
    names = [server.name for server in plan.servers]
    assert all(check(plan, [name]) for name in names)
    for lost in list(combinations(names, 2))[::4]:
        check(plan, lost)


def test_uneven_pieces_are_exchanged():
    servers = (Server("a", "fast", (0,)), Server("b", "fast", (1,)), Server("c", "fast", (2,)))
    shares = {"bc": Fraction(1, 2), "ac": Fraction(3, 10), "ab": Fraction(1, 5)}
    batches = tuple(Batch(share, (*names, "s")) for names, share in shares.items())
    messages = (
        Message("s", ("a", "b", "c"), (Term(0, 0, 0, 5, 2), Term(1, 1, 0, 3, 2), Term(2, 2))),
        Message("c", ("a", "b"), (Term(0, 0, 2, 5), Term(1, 1, 2, 3))),
        Message("b", ("a",), (Term(0, 0, 3, 5, 2),)),
    )
    plan = Plan((*servers, Server("s", "slow")), batches, messages)
    assert check(plan, ["s"])
    assert recover(plan, ["s"]).load == plan.load + Fraction(1, 30)


def test_refusals_name_the_set_and_the_cause(k5):
    with pytest.raises(Unrecoverable, match="without f1, f2, s1, batch 0 has no holder"):
        recover(k5, ["s1", "f2", "f1"])
    with pytest.raises(Unrecoverable, match="without f1, f2, f3, no fast server is alive"):
        recover(k5, {"f1", "f2", "f3"})
    with pytest.raises(InputError, match="no server named 's9'"):
        recover(k5, ["s9"])


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "star-3-2", "compressed-3-2", "camr-6-2"])
def test_one_replica_of_each_batch_is_enough(name):
    plan = catalogue.plan(name)
    single = with_one_replica(plan)
    assert verify.prove(single).verdict == "proved"
    assert single.reducers == plan.reducers
    for batch, before in zip(single.batches, plan.batches, strict=True):
        (mapper,) = batch.mappers
        assert mapper in before.mappers


def test_one_replica_is_a_fast_servers_if_there_is_one():
    single = with_one_replica(build(5, "3/5", r_star=2))
    assert single.stored == dict.fromkeys(["f1", "f2", "f3"], Fraction(1, 3))
    assert single.load == Fraction(2, 3)
