import csv
import random
from fractions import Fraction
from itertools import combinations, product

import pytest
import sympy
from msgspec.structs import replace

import verify
from design import build, placement
from design.formula import K, a, b, derive, figures, h, r, r_star, symbolic
from design.parameters import resolve
from tests.design.cases import CASES, every_small_instance

ROWS = list(csv.DictReader((CASES / "loads.csv").read_text().splitlines()))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"K={row['K']},r*={row['r_star']}")
def test_expected_loads(row):
    plan = build(row["K"], row["lambda"], beta=row["beta"])
    found = {"batches": len(plan.batches), "L": plan.load, "L_uncoded": plan.uncoded_load}
    found |= figures(plan)
    found["L_conventional"] = resolve(row["K"], r=plan.computation_load, scheme="conventional").load
    for key in ("beta", "r_star", "batches", "L", "L_uncoded", "L_conventional"):
        assert str(found[key]) == row[key], key
    assert derive(plan).value == plan.load == plan.lower_bound
    assert plan.computation_load == Fraction(row["r_star"]) + 1


def test_the_reference_example_is_the_reference_file(k5):
    assert replace(build(5, 0.6, beta=1.33, M=6, N=3), scheme=None) == k5


def test_every_small_plan_is_proved_and_matches_its_formulas():
    for arguments in every_small_instance(8):
        plan, instance = build(**arguments), resolve(**arguments)
        assert verify.prove(plan).verdict == "proved", arguments
        assert plan.load == instance.load == derive(plan).value, arguments
        assert plan.computation_load == instance.r
        assert instance.size == (
            len(plan.batches),
            len(plan.messages),
            sum(len(message.terms) for message in plan.messages),
            sum(len(batch.mappers) for batch in plan.batches),
        )
        assert plan.lower_bound <= plan.load <= plan.uncoded_load
        if arguments["scheme"] in ("asymmetric", "conventional"):
            assert plan.load == plan.lower_bound


def test_uneven_and_fractional_plans_are_proved():
    rng = random.Random(4)
    exact = set()
    for arguments in rng.sample(list(every_small_instance()), 120):
        level = "r" if "r" in arguments else "r_star"
        if (
            arguments["scheme"] in ("asymmetric", "conventional", "uncoded")
            and arguments[level] > 1
        ):
            arguments[level] -= rng.choice([0, Fraction(1, 2), Fraction(1, 3)])
        M, N = rng.choice([None, 1, 7, 60, 1001]), rng.choice([None, 1, 5, 12])
        plan = build(**arguments, M=M, N=N)
        assert verify.prove(plan).verdict == "proved", (arguments, M, N)
        assert M is None or all((batch.share * M).denominator == 1 for batch in plan.batches)
        assert N in (None, plan.functions)
        derived = derive(plan)
        assert plan.load == derived.value or not derived.exact
        exact.add(derived.exact)
    assert exact == {True, False}


@pytest.mark.parametrize(
    ("name", "peers", "expected"),
    [
        ("asymmetric", False, (1 - r_star / a) / (r_star + 1)),
        ("uncoded", False, 1 - r_star / a),
        ("conventional", True, (1 - r / K) / r),
        ("resolvable", False, (1 - r_star / a) / r_star),
        ("resolvable", True, (1 - r / K) / (r - 1)),
    ],
)
def test_counting_gives_the_published_formula(name, peers, expected):
    formula = symbolic(name, peers=peers).formula
    assert sympy.cancel(formula - expected) == 0
    assert not formula.has(sympy.binomial, h, b)


def test_a_resolvable_design_needs_far_fewer_batches():
    assert resolve(40, 0.5, r_star=4).size.batches == 96_900
    assert len(build(40, 0.5, r_star=4, scheme="resolvable").batches) == 2_500


def test_the_asymmetric_plan_is_its_definition_with_several_functions_each():
    plan = build(7, "4/7", r_star=2, N=8)
    reduces = {server.name: server.reduces for server in plan.servers}
    expected = set()
    for i, S, j in product(["s1", "s2", "s3"], combinations(plan.fast, 3), range(2)):
        terms = frozenset((frozenset(S) - {k} | {i}, reduces[k][j]) for k in S)
        expected.add((i, frozenset(S), terms))
    found = set()
    for message in plan.messages:
        terms = [(frozenset(plan.batches[t.batch].mappers), t.function) for t in message.terms]
        found.add((message.sender, frozenset(message.receivers), frozenset(terms)))
    assert found == expected
    assert len(plan.messages) == 3 * 4 * 2


@pytest.mark.parametrize(
    "scheme",
    [
        None,
        {},
        {"name": ["asymmetric"]},
        {"name": "asymmetric"},
        {"name": "asymmetric", "r_star": "1e999999999"},
        {"name": "asymmetric", "r_star": 10**5000},
        {"name": "asymmetric", "r_star": "4"},
        {"name": "asymmetric", "r_star": "1/0"},
        {"name": "asymmetric", "r_star": float("nan")},
        {"name": "asymmetric", "r_star": "2", "M": "0"},
        {"name": "resolvable", "r_star": "0"},
        {"name": "conventional", "r": "0"},
        {"name": "pda", "F": "0", "Z": "0", "S": "0"},
        {"name": "pda", "F": "3", "Z": "4", "S": "1"},
    ],
    ids=range(14),
)
def test_a_senseless_claim_gives_no_derivation(k5, scheme):
    plan = replace(k5, scheme=scheme)
    assert derive(plan) is None
    assert figures(plan) == {}


def test_a_false_claim_shows_as_another_load(k5):
    derived = derive(replace(k5, scheme={"name": "asymmetric", "r_star": "1"}))
    assert derived.exact
    assert derived.value == Fraction(1, 3) != k5.load


def test_the_placement_graph_joins_servers_to_their_batches(k5):
    graph = placement(k5)
    assert set(graph["f1"]) == {0, 1, 3, 4}
    assert set(graph[5]) == {"f2", "f3", "s2"}
    assert graph.nodes["s1"] == {"bipartite": 0, "role": "slow", "reduces": ()}
    assert graph.nodes[0] == {"bipartite": 1, "share": Fraction(1, 6)}
