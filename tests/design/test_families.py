import pickle
import re
from fractions import Fraction
from itertools import product

import pytest
import sympy
from msgspec.structs import replace

import design
import verify
from design import InputError, build, schemes
from design.formula import K, derive, r
from design.parameters import missing, resolve


def small_settings(family):
    """The arguments of every plan of the family with up to 5 servers, or groups of 2 to 4."""
    lists = [list(sizes) for n in (2, 3) for sizes in product((2, 3, 4), repeat=n)][::4]
    choices = [lists if own.many else range(1, 6) for own in family.parameters]
    for values in product(*choices):
        arguments = {"scheme": family.name, **dict(zip(family.needs, values, strict=True))}
        try:
            resolve(**arguments)
        except InputError:
            continue
        yield arguments


def size_of(plan):
    terms = sum(len(term.batches) for message in plan.messages for term in message.terms)
    mappings = sum(len(batch.mappers) for batch in plan.batches)
    return len(plan.batches), len(plan.messages), terms, mappings


@pytest.mark.parametrize("family", schemes.families(), ids=lambda family: family.name)
def test_every_small_plan_is_proved_and_matches_its_count(family):
    settings = list(small_settings(family))
    assert settings
    for arguments in settings:
        plan, instance = build(**arguments), resolve(**arguments)
        assert verify.prove(plan, whole=False).verdict == "proved", arguments
        assert plan.load == instance.load, arguments
        assert size_of(plan) == instance.size, arguments
        assert (plan.computation_load, plan.jobs) == (instance.r, instance.shape.jobs)
        assert (plan.functions, plan.sums) == (instance.functions, family.sums)
        if family.name == "cascaded":
            assert plan.load == plan.lower_bound


EXAMPLES = [
    ({"scheme": "cascaded", "K": 4, "r": 2, "s": 2}, "4/9"),
    ({"scheme": "cascaded", "K": 4, "r": 4, "s": 2}, "0"),
    ({"scheme": "hypercuboid", "groups": "2,2,3"}, "3/11"),
    ({"scheme": "compressed", "K": 3, "r": 2}, "1/2"),
    ({"scheme": "camr", "K": 6, "r": 2}, "1"),
]


@pytest.mark.parametrize(("arguments", "load"), EXAMPLES)
def test_sympy_derives_the_load_also_from_a_file(arguments, load, tmp_path):
    plan = build(**arguments)
    design.save(plan, tmp_path / "plan.json")
    for copy in (plan, design.load(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        assert copy == plan
        assert derive(copy).value == copy.load == Fraction(load)


@pytest.mark.parametrize(("arguments", "load"), EXAMPLES)
def test_more_functions_and_slow_servers_keep_the_load(arguments, load):
    least = build(**arguments)
    arguments = arguments | {"N": 3 * least.functions, "lam": Fraction(2, len(least.servers))}
    plan = build(**arguments)
    assert (plan.load, plan.functions, plan.fast) == (Fraction(load), arguments["N"], ("f1", "f2"))
    assert size_of(plan) == resolve(**arguments).size
    assert verify.prove(plan, whole=False).verdict == "proved"


@pytest.mark.parametrize("M", [1, 5, 13, 24])
@pytest.mark.parametrize("arguments", [EXAMPLES[0][0], EXAMPLES[2][0]])
def test_whole_files(arguments, M):
    plan = build(**arguments, M=M)
    assert all((batch.share * M).denominator == 1 for batch in plan.batches)
    assert verify.prove(plan, whole=False).verdict == "proved"
    assert derive(plan).exact == (M == 24)


@pytest.mark.parametrize("name", ["compressed", "camr"])
def test_counting_gives_the_published_formula_for_sums(name):
    formula = derive(build(6, r=2, scheme=name)).formula
    assert sympy.cancel(formula - (1 - r / K) * (r + 1) / r) == 0


@pytest.mark.parametrize("groups", [(2, 2, 3), "2, 2, 3", "2 2 3", "2x2x3", "[2,2,3]", "2,2,3,"])
def test_groups_as_people_type_them(groups):
    assert resolve(7, scheme="hypercuboid", groups=groups, r=3).arguments == {"groups": (2, 2, 3)}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cascaded", {"K": 4}, "needs `r` and `s`"),
        ("cascaded", {"K": 4, "r": 2, "s": 5}, "s must be at most K = 4"),
        ("cascaded", {"K": 4, "r": 1.5, "s": 2}, "r must be a whole number"),
        ("cascaded", {"K": 4, "r": 2, "s": 2, "N": 8}, "multiple of 6"),
        ("cascaded", {"K": 4, "r": 2, "s": 2, "r_star": 1}, "takes no `r_star`"),
        ("cascaded", {"K": 10_000, "r": 5000, "s": 5000}, "e+3008 functions"),
        ("cascaded", {"K": 40, "r": 10, "s": 2}, "847,660,528 batches"),
        ("cascaded", {"K": 400, "r": 1, "s": 399}, "would lack 63,680,400 values"),
        ("conventional", {"K": 4, "r": 2, "s": 2}, "takes no `s`"),
        ("hypercuboid", {"groups": 4}, "2 to 22 sizes"),
        ("hypercuboid", {"groups": [1, 2]}, "at least 2"),
        ("hypercuboid", {"groups": "2,,3"}, "must be a number"),
        ("hypercuboid", {"groups": [2, 3], "K": 6}, "has K = 5; got 6"),
        ("hypercuboid", {"groups": [9000, 9000]}, "from 1 to 10,000"),
        ("hypercuboid", {"groups": range(400, 422)}, "the limit is"),
        ("compressed", {"K": 3, "r": 3}, "below K = 3"),
        ("compressed", {"K": 3, "r": 2, "M": 6}, "takes no `M`"),
        ("compressed", {"K": 10_000, "r": 5000}, "the limit is"),
        ("camr", {"K": 6, "r": 3}, "valid r: 1, 2, 5"),
    ],
)
def test_refusals_name_the_cause(name, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(scheme=name, **arguments)


def test_a_family_says_what_it_lacks():
    assert missing({"scheme": "cascaded", "r": 2}) == ["K", "s"]
    assert missing({"scheme": "hypercuboid", "groups": "2,2"}) == []


@pytest.mark.parametrize(
    "claim",
    [
        {"name": "cascaded"},
        {"name": "cascaded", "r": "2", "s": "2"},
        {"name": "hypercuboid", "groups": "3,3"},
        {"name": "camr", "r": "2"},
    ],
)
def test_a_claim_that_does_not_fit_the_servers_gives_no_derivation(k5, claim):
    assert derive(replace(k5, scheme=claim)) is None


def test_the_flags_choose_the_same_plans(run, tmp_path):
    for arguments, _ in EXAMPLES:
        flags = " ".join(f"--{name} {value}" for name, value in arguments.items())
        assert run(f"export {flags} --output x.plan.json")[0] == 0
        assert design.load(tmp_path / "x.plan.json") == build(**arguments)
    assert "needs --r and --s" in run("export --scheme cascaded --K 4 --output x.plan.json")[2]
