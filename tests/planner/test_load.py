"""The least load, against known optima and against the programme written out in full."""

import random
from fractions import Fraction
from itertools import combinations, combinations_with_replacement

import pytest

import design
import verify
from design import Batch, InputError, Plan, Server
from design.planner import best_shuffle, least_load, one_shot, optimum
from design.planner.linear import Programme
from verify.kernel.optimality import assess


def equal(K):
    return [Fraction(1, K)] * K


def assert_sound(found, storage=None):
    plan = found.plan
    assert verify.prove(plan, whole=False).verdict == "proved"
    assert found.bound <= plan.load
    assert assess(plan).certificate.verdict == ("optimal" if found.optimal_over else "bounded")
    for server, room in zip(plan.servers, storage or (), strict=storage is not None):
        assert sum(plan.batches[b].share for b in plan.mapped[server.name]) <= Fraction(room)


def scattered(K, files, copies, seed=0):
    rng, names = random.Random(seed), [f"w{k}" for k in range(K)]
    sizes = [rng.randint(1, 9) for _ in range(files)]
    batches = (Batch(Fraction(n, sum(sizes)), tuple(rng.sample(names, copies))) for n in sizes)
    return Plan(tuple(Server(name, "fast", (k,)) for k, name in enumerate(names)), (*batches,), ())


def test_every_three_server_storage_in_twelfths_meets_the_known_optimum():
    """Kiamari, Wang and Avestimehr, arXiv:1709.00196."""
    cases = [c for c in combinations_with_replacement(range(13), 3) if sum(c) >= 12]
    assert len(cases) == 372
    for twelfths in cases:
        storage = [Fraction(n, 12) for n in twelfths]
        least, m = storage[0], sum(storage)
        known = max((7 - 3 * m) / 2, 3 - least - m, (3 - m) / 2, 1 - least) / 3
        found = least_load(storage, equal(3))
        assert found.plan.load == known, twelfths
        assert assess(found.plan).certificate.verdict == "optimal"
        if sum(twelfths) % 7 == 0:
            assert_sound(found, storage)


@pytest.mark.parametrize(
    ("storage", "reduces", "L"),
    [
        ("2/3 2/3 2/3 1/2 1/2", "1/3 1/3 1/3 0 0", "1/9"),
        ("2/3 2/3 2/3 1/2 1/2", None, "2/15"),
        ("0.2 0.4 0.6 0.8", None, "3/10"),
        ("0.2 0.3 0.4 0.5 0.7 0.9", None, "7/30"),
        ("0.1 0.2 0.3 0.3 0.4 0.5 0.6 0.6", None, "67/240"),
        # Xu and Tao's scheme, arXiv:1908.06715, has 4171/7260.
        ("1/5 1/3 1/3 1/2", "1/8 1/4 1/6 11/24", "7337/14280"),
        ("1", None, "0"),
    ],
)
def test_known_optima(storage, reduces, L):
    storage = storage.split()
    found = least_load(storage, reduces.split() if reduces else equal(len(storage)))
    assert found.plan.load == found.standing.one_shot.load == Fraction(L)
    assert_sound(found, storage)


def test_the_planner_finds_the_reference_example_when_it_chooses_the_shares():
    plan = least_load(["2/3", "1/2", "2/3", "1/2", "2/3"]).plan
    assert (plan.load, len(plan.batches), len(plan.messages)) == (Fraction(1, 9), 6, 2)
    assert [len(server.reduces) for server in plan.servers] == [1, 0, 1, 0, 1]


def test_shares_that_are_given_are_kept_while_the_rest_are_chosen():
    found = least_load(["0.2", "0.4", "0.6", "0.8"], ["1/7", None, None, None])
    assert Fraction(len(found.plan.servers[0].reduces), found.plan.functions) == Fraction(1, 7)
    assert found.plan.load < least_load([0.2, 0.4, 0.6, 0.8], ["1/7", *["2/7"] * 3]).plan.load


@pytest.mark.parametrize("nudge", [Fraction(1, 10**12), -Fraction(1, 10**25)])
def test_the_optimum_is_exact_below_what_floats_can_tell(nudge):
    storage = [Fraction(2, 5) + nudge * k for k in (0, 1, -3, 2, 5)]
    shares = ["1/5", "1/5", "1/5", "1/10", "3/10"]
    found = least_load(storage, shares)
    assert_sound(found, storage)
    assert found.plan.load != least_load(["2/5"] * 5, shares).plan.load


def written_out(plan):
    """A column for each reducer, batch, sender and set of receivers."""
    programme = Programme()
    for b, batch in enumerate(plan.batches):
        for k in {server.name for server in plan.servers} - set(batch.mappers):
            programme.require((k, b), batch.share / plan.functions)
            for i in batch.mappers:
                others = set(batch.mappers) - {i}
                for rest in (c for n in range(len(others) + 1) for c in combinations(others, n)):
                    message = i, frozenset((k, *rest))
                    programme.put((k, b), (k, b, message), 1)
                    programme.put((k, message), (k, b, message), -1)
                    if (k, message) not in programme.costs:
                        programme.put((k, message), message, 1)
                        programme.costs |= {message: 1, (k, message): 0}
    return programme.solve().cost


@pytest.mark.parametrize("seed", range(4))
def test_a_placement_gets_the_one_shot_optimum_of_the_full_programme(seed):
    placement = scattered(6, 14, 2 + seed % 3, seed)
    found = best_shuffle(placement)
    assert float(found.standing.one_shot.load) == pytest.approx(written_out(placement))
    assert (found.plan.servers, found.plan.batches) == (placement.servers, placement.batches)
    assert_sound(found)


@pytest.mark.parametrize("copies", [1, 2, 3, 5])
def test_the_greedy_shuffle_is_near_the_optimum(copies, monkeypatch):
    placement = scattered(7, 60, copies)
    best = best_shuffle(placement).standing.one_shot.load
    monkeypatch.setattr(one_shot, "EXACT_DEMANDS", 0)
    found = best_shuffle(placement)
    assert found.searched == "nothing"
    assert best <= found.plan.load <= best * Fraction(5, 4)
    assert_sound(found)


@pytest.mark.parametrize(
    "chosen", [{"r": 3, "scheme": "conventional"}, {"lam": "2/3", "r_star": 2}]
)
def test_the_greedy_shuffle_finds_a_schemes_own_load(chosen, monkeypatch):
    monkeypatch.setattr(one_shot, "EXACT_DEMANDS", 0)
    plan = design.build(6, **chosen)
    assert best_shuffle(plan).plan.load == plan.load


@pytest.mark.parametrize("given", [True, False])
def test_a_large_cluster_gets_a_coded_plan_within_its_storage(given, monkeypatch):
    monkeypatch.setattr(optimum, "TYPICAL_VALUES", 1500)
    monkeypatch.setattr(one_shot, "EXACT_DEMANDS", 0)
    storage = [Fraction(10 + 3 * k, 100) for k in range(14)]
    found = least_load(storage, equal(14) if given else None)
    assert found.plan.load < found.plan.uncoded_load * Fraction(3, 5)
    assert [server.name for server in found.plan.servers] == [f"w{k + 1}" for k in range(14)]
    assert_sound(found, storage)


def test_a_large_even_cluster_meets_its_bound():
    found = least_load(["1/4"] * 12, equal(12))
    assert found.plan.load == found.bound == Fraction(1, 4)


def test_storage_with_nothing_to_spare_is_enough(monkeypatch):
    monkeypatch.setattr(optimum, "TYPICAL_VALUES", 100)
    storage = [Fraction(k, 55) for k in range(1, 11)]
    assert_sound(least_load(storage, equal(10)), storage)


@pytest.mark.parametrize(
    ("storage", "reduces", "cause"),
    [
        (["1/3", "1/2"], None, "only 5/6 of the input"),
        ([2, 1], None, "at most 1"),
        ([1, 1], [1], "must have 2 shares"),
        ([1, 1], ["1/3", "1/3"], "sum to 2/3"),
        (["1/2", "1/2"], ["0.3333333", None], "simpler fractions"),
        ([1] * 1001, None, "up to 1,000 servers"),
    ],
)
def test_a_mistake_is_named(storage, reduces, cause):
    with pytest.raises(InputError, match=cause):
        least_load(storage, reduces)
