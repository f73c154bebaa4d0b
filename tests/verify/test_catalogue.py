import json
from fractions import Fraction

import pytest
from msgspec.structs import replace

import design
from design import catalogue
from design.catalogue import SCHEMES
from verify.report import catalogue as report

# Worked out apart from this package, for each scheme's sizes in order.
KNOWN = {
    "cascaded": "1 1/3 4/9 7/12 2/3 1/2 1/4 8/15",
    "hypercube": "5/12 14/27 9/20",
    "three-servers": "1/3 2/3 13/24 4/9 1/4 1/12 2/9",
    "xu-tao": "4171/7260",
    "hypercuboid": "3/11 3/10 8/31",
    "compressed": "1/2 3/4 2/3",
    "camr": "1 7/6 5/6",
    "array": "1/4 7/20",
    "d3c": "1/6 4/3 1/4 3/2",
    "racks": "1/6 2/3 1/6 1/2",
    "star": "1/6 1/9 2/15 1/10",
    "survivors": "5/12 3/10 13/90",
}
STAR = next(scheme for scheme in SCHEMES if scheme.name == "star")


def test_every_plan_is_proved_with_the_known_figures(run):
    status, out, _ = run("--catalogue", "--json")
    found = json.loads(out)
    assert (status, found["verdict"]) == (0, "proved")
    assert [plan["name"] for plan in found["plans"]] == catalogue.names()
    for scheme in SCHEMES:
        plans = [plan for plan in found["plans"] if plan["scheme"] == scheme.name]
        figures = [figure for plan in plans for figure in plan["figures"]]
        assert [figure["expected"] for figure in figures] == KNOWN[scheme.name].split()
    known = {p["name"]: (p["optimal_over"], p["L_beaten_by"]) for p in found["plans"]}
    assert known["cascaded-4-2-2"] == ("all", None)
    assert known["hypercube-6-3"] == (None, "129/320")


def without_last_message(*size):
    plan = STAR.build(*size)
    last = plan.messages[-1]
    return replace(plan, messages=(*plan.messages[:-1], replace(last, receivers=())))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"build": without_last_message}, "refuted"),
        ({"claims": [STAR.claims[0]._replace(value=lambda *_: Fraction(1))]}, "figures differ"),
        ({"claims": [STAR.claims[0]._replace(value=lambda *_: 0, at_most=True)]}, "figures differ"),
    ],
)
def test_a_wrong_plan_or_formula_fails_the_command(run, monkeypatch, change, said):
    monkeypatch.setattr(report, "SCHEMES", [STAR._replace(**change)])
    status, out, _ = run("--catalogue")
    assert status == 1
    assert said in out.split("Verdict")[0]
    assert "star-3-2, star-5-3" in out


def test_the_plans_are_exported_by_name(run, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "SCHEMES", [STAR])
    assert run("--catalogue", "--export", tmp_path / "plans")[0] == 0
    assert design.load(tmp_path / "plans/star-5-3.plan.json") == catalogue.plan("star-5-3")
    status, _, err = run("--catalogue", "--export", tmp_path / "plans/star-5-3.plan.json")
    assert status == 2
    assert "cannot make the folder" in err


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(design.InputError, match="racks-6-3-2"):
        catalogue.plan("racks")
