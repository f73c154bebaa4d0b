"""The bound by nested cuts and the plans by pools, against known answers and against each other."""

import json
import random
from collections import Counter
from fractions import Fraction
from itertools import combinations
from pathlib import Path

import pytest
from msgspec.structs import replace

import design
import verify
import verify.__main__
from design.planner import Cluster, Node, best_shuffle, bounds, least_load, patterns, pools
from design.planner.bitsets import set_of
from design.planner.placement import Problem
from tests.planner.placements import placement, random_placement
from tests.verify import plans
from verify.kernel.optimality import assess

CASES = json.loads((Path(__file__).parents[1] / "cases/optima.json").read_text())


def checked(found):
    """The plan decodes with nothing wasted, and the kernel confirms what the planner says of it."""
    proof = verify.prove(found.plan, whole=False)
    assert (proof.verdict, proof.waste) == ("proved", ())
    standing = assess(found.plan).standing
    assert (standing.bound, standing.one_shot) == (found.standing.bound, found.standing.one_shot)
    return found


def solved(case):
    if "placement" in case:
        return best_shuffle(placement(case["servers"], case["reducers"], case["placement"]))
    nodes = map(lambda name, room: Node(name, storage=room), case["servers"], case["storage"])
    return least_load(Cluster(tuple(nodes)), reducers=[list(group) for group in case["reducers"]])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_exact_answers(case):
    found = checked(solved(case))
    assert found.bound == Fraction(case["nested_bound"])
    assert found.standing.one_shot.load == Fraction(case["one_shot"])
    assert found.plan.load == Fraction(case["optimum"] or case["pools"])
    assert found.optimal_over == ("all" if found.plan.load == found.bound else "one-shot")


def is_one_shot(plan):
    for message in plan.messages:
        for name in message.receivers:
            lacked = [t for t in message.terms if name not in plan.batches[t.batch].mappers]
            if len(lacked) != 1 or name not in plan.reducers[lacked[0].function]:
                return False
    return True


@pytest.mark.parametrize("most_reducers", [1, 3])
def test_random_placements_mostly_meet_the_bound_and_pool_only_to_gain(most_reducers):
    rng = random.Random(most_reducers)
    kinds = Counter()
    for _ in range(60):
        found = checked(best_shuffle(random_placement(rng, 5, most_reducers)))
        pooled = found.plan.load < found.standing.one_shot.load
        assert found.plan.lower_bound <= found.bound <= found.plan.load
        assert is_one_shot(found.plan) != pooled
        kinds[pooled, found.optimal] += 1
    assert kinds[True, True] >= 5
    assert kinds[True, True] + kinds[False, True] >= 56


def test_no_proved_plan_is_below_the_bound():
    """Each plan keeps only the messages that it needs, so that many come close."""
    rng = random.Random(0)
    counts = Counter()
    while counts["proved"] < 150:
        plan = plans.random_version_2(rng, sums=False)
        proof = verify.prove(plan, whole=False)
        if proof:
            idle = {waste.message for waste in proof.waste if waste.whole}
            kept = tuple(m for number, m in enumerate(plan.messages) if number not in idle)
            proof = verify.prove(replace(plan, messages=kept), whole=False)
            bound = bounds.best_bound(Problem.of(plan)).bound
            assert proof
            assert plan.lower_bound <= bound == proof.standing().bound.load <= proof.plan.load
            counts["proved"] += 1
            counts["met"] += 0 < bound == proof.plan.load
            counts["forwards"] += any(
                m.sender not in plan.batches[t.batch].mappers for m in kept for t in m.terms
            )
    assert min(counts["met"], counts["forwards"]) >= 10


def test_the_bound_for_a_storage_holds_for_every_placement_within_it():
    rng = random.Random(1)
    for _ in range(20):
        placed = random_placement(rng, 4, most_reducers=2)
        nodes = tuple(Node(name, storage=room) for name, room in placed.stored.items())
        free = checked(least_load(Cluster(nodes), reducers=placed.reducers))
        fixed = best_shuffle(placed)
        assert free.bound <= fixed.bound
        assert free.plan.load <= fixed.plan.load


def test_awkward_shares_do_not_multiply_the_pieces():
    placed = random_placement(random.Random(3), 6, most_reducers=2, files=14, largest=10**12)
    found = checked(best_shuffle(placed))
    assert found.plan.load < found.standing.one_shot.load
    assert len(found.plan.messages) < 300


def test_six_servers_get_pools_with_any_reducers():
    pairs = list(combinations("abcdef", 2))
    found = checked(best_shuffle(placement("abcdef", pairs, [(on, "1/15") for on in pairs])))
    assert (found.plan.load, found.optimal) == (Fraction(8, 15), True)


def test_a_pool_that_one_bit_cannot_code_is_cut_finer():
    """Four messages of two pieces, of which each receiver is sent a different two."""
    assert pools._passing([0b01, 0b10, 0b11], 0b11) is None
    pairs = list(combinations("abcde", 2))
    found = checked(best_shuffle(placement("abcde", ["abcde"], [(on, "1/10") for on in pairs])))
    assert found.plan.load == found.bound == Fraction(3, 4)


def test_four_pieces_have_no_code_for_every_pair_until_they_are_halved():
    """Each of six receivers lacks two of the pieces. Server 6 holds all, and sends half as much."""
    pairs = list(combinations(range(4), 2))
    receivers = set_of(range(6))
    holders = [set_of([6, *(k for k in range(6) if piece not in pairs[k])]) for piece in range(4)]
    assert pools.pool_code(holders, [6] * 2, receivers) is None

    halves = holders * 2
    xors = pools.pool_code(halves, [6] * 4, receivers)
    for pair in pairs:
        lacked = set_of([*pair, *(piece + 4 for piece in pair)])
        span = {0}
        for xor in xors:
            span |= {known ^ (xor & lacked) for known in span}
        assert len(span) == 2**4


def test_without_a_code_several_reducers_get_a_plan_that_is_not_called_optimal(monkeypatch, caplog):
    monkeypatch.setattr(patterns, "pool_code", lambda *_: None)
    pairs = list(combinations("abcd", 2))
    found = checked(best_shuffle(placement("abcd", pairs, [(on, "1/6") for on in pairs])))
    assert (found.searched, found.optimal_over) == ("nothing", None)
    assert "a rule of thumb is used" in caplog.text


def test_without_a_code_the_one_shot_plan_is_kept(monkeypatch, caplog):
    monkeypatch.setattr(patterns, "pool_code", lambda *_: None)
    found = checked(solved(CASES[1]))
    assert (found.plan.load, found.optimal_over) == (Fraction(2, 3), "one-shot")
    assert "in place of pools" in caplog.text


@pytest.mark.parametrize(
    ("K", "most_reducers", "method"),
    [(8, 2, "nested cuts"), (10, 1, "restricted cuts"), (20, 9, "restricted cuts")],
)
def test_larger_placements_get_a_higher_bound_than_counting(K, most_reducers, method):
    found = checked(best_shuffle(random_placement(random.Random(0), K, most_reducers, 2 * K)))
    assert found.standing.method == method
    assert found.bound > found.plan.lower_bound


def test_past_the_limits_the_report_names_what_was_used():
    found = checked(least_load([Fraction(k, 40) for k in range(1, 15)], ["1/14"] * 14))
    said = " ".join(found.report.remarks)
    assert "the bound is the counting bound" in said
    assert "rule of thumb" in said


@pytest.mark.parametrize("case", [CASES[n] for n in (1, 3, 6, 10, 11)], ids=lambda c: c["name"])
def test_both_commands_agree(case, run, tmp_path):
    if "placement" in case:
        placed = placement(case["servers"], case["reducers"], case["placement"])
        design.save(placed, tmp_path / "in")
        line = "--placement in"
    else:
        servers = zip(case["servers"], case["storage"], strict=True)
        text = "".join(f'[[servers]]\nname = "{k}"\nstorage = "{room}"\n' for k, room in servers)
        (tmp_path / "in").write_text(text)
        line = "--cluster in" + "".join(f" --reducers {','.join(g)}" for g in case["reducers"])
    planned = json.loads(run(f"plan {line} --output plan.json --json")[1])
    design.save(replace(design.load(tmp_path / "plan.json"), scheme=None), tmp_path / "bare.json")
    for name in ["plan.json", "bare.json"] if "placement" in case else ["plan.json"]:
        status, out, _ = run(f"--plan {name} --optimal --json", verify.__main__.command)
        for key in "L", "L_lower_bound", "gap", "optimal", "optimal_over", "bound_for":
            assert json.loads(out)[key] == planned[key]
        assert status == (0 if planned["optimal_over"] == "all" else 1)


@pytest.mark.parametrize(
    ("reduces", "reducers", "cause"),
    [
        (None, [["w1", "w3"]], "'w3', which is not one of the servers"),
        (None, [["w1", "w1"]], "twice"),
        (None, ["w1"], "a list of one or more servers"),
        (None, [], "a list of one or more servers"),
        (["1/2", None], [["w1"]], "give no server a share"),
    ],
)
def test_a_mistake_in_the_reducers_is_named(reduces, reducers, cause):
    with pytest.raises(design.InputError, match=cause):
        least_load(["1/2", "1/2"], reduces, reducers=reducers)
