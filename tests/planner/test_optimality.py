"""The checker accepts the planner's certificates, and none that claims too much."""

import copy
from fractions import Fraction
from itertools import combinations

import pytest
from msgspec.structs import replace

import design
from design.planner import best_shuffle, least_load
from verify.kernel.optimality import check_optimality


@pytest.fixture(scope="module")
def plan():
    return least_load(["0.2", "0.4", "0.6", "0.8"], ["1/4"] * 4).plan


def edited(plan, **changes):
    return replace(plan, scheme={"certificate": {**plan.scheme["certificate"], **changes}})


def test_a_certificate_survives_its_file(plan, tmp_path):
    design.save(plan, tmp_path / "plan.json")
    checked = check_optimality(design.load(tmp_path / "plan.json"))
    assert (checked.verdict, checked.bound) == ("optimal", Fraction(3, 10))
    assert "any placement within the storage (1/5, 2/5, 3/5, 4/5)" in checked.statement


def test_a_plan_with_no_certificate_has_no_verdict():
    assert check_optimality(design.build(5, 0.6)) is None


def test_no_change_to_one_number_makes_a_worse_plan_optimal(plan):
    worse = replace(plan, messages=plan.messages + plan.messages[:1])
    certificate, verdicts = plan.scheme["certificate"], set()
    for step in worse.load - plan.load, Fraction(-1, 2), 4:
        for number, (_, _, price) in enumerate(certificate["prices"]):
            prices = copy.deepcopy(certificate["prices"])
            prices[number][2] = str(Fraction(price) + step)
            verdicts.add((checked := check_optimality(edited(worse, prices=prices))).verdict)
            assert (checked.bound or 0) <= plan.load
        for name in certificate["rents"]:
            rents = {**certificate["rents"], name: str(abs(step))}
            assert check_optimality(edited(worse, rents=rents)).bound <= plan.load
    assert verdicts == {"bounded", "rejected"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prices": [["w1", ["w2"], "2"]]}, "would be worth 2"),
        ({"prices": [["w1", ["w2", "w3"], "1"]]}, "higher than without"),
        ({"prices": [["w1", ["w2"], "-1"]]}, "not a fraction"),
        ({"prices": [["w1", ["w2"], "1/0"]]}, "not a fraction"),
        ({"prices": [["w1", ["w2"], "1e999999999"]]}, "not a fraction"),
        ({"prices": [["w1", ["w1"], "1"]]}, "cannot have that price"),
        ({"prices": [["w9", ["w1"], "1"]]}, "cannot have that price"),
        ({"prices": [["w1", [], "1"]]}, "cannot have that price"),
        ({"prices": "all"}, "Expected `array`"),
        ({"rents": {"w1": "0"}}, "the rent of each server"),
        ({"storage": dict.fromkeys(["w1", "w2", "w3", "w4"], "1/2")}, "can store only 1/2"),
    ],
)
def test_a_corrupt_certificate_is_rejected(plan, changes, cause):
    checked = check_optimality(edited(plan, **changes))
    assert (checked.verdict, checked.bound) == ("rejected", None)
    assert cause in checked.statement


def test_prices_that_forget_coding_are_rejected(plan):
    names = {server.name for server in plan.servers}
    prices = [[k, T, "1"] for k in names for n in (1, 2, 3) for T in combinations(names - {k}, n)]
    assert "would be worth" in check_optimality(edited(plan, prices=prices)).statement


def test_a_certificate_does_not_cover_more_storage_than_it_was_made_for(plan):
    roomier = dict.fromkeys(plan.scheme["certificate"]["storage"], "4/5")
    assert check_optimality(edited(plan, storage=roomier)).verdict == "bounded"


def test_a_plan_that_sends_too_little_is_not_optimal(plan):
    assert check_optimality(replace(plan, messages=plan.messages[1:])).verdict == "rejected"


def test_a_certificate_for_a_placement_says_so():
    coded, uncoded = (design.build(5, 0.6, r_star=2, scheme=s) for s in ("asymmetric", "uncoded"))
    scheme = best_shuffle(uncoded).plan.scheme
    checked = check_optimality(replace(coded, scheme=scheme))
    assert checked.verdict == "optimal"
    assert "with this placement" in checked.statement
    assert check_optimality(replace(uncoded, scheme=scheme)).verdict == "bounded"


def test_several_reducers_are_outside_the_claim(plan):
    cascaded = design.build(4, r=2, s=2, scheme="cascaded")
    assert "one reducer" in check_optimality(replace(cascaded, scheme=plan.scheme)).statement
