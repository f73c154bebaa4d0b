"""The kernel accepts the planner's certificates, old and new, and none that claims too much."""

import copy
import json
import random
import subprocess
from fractions import Fraction
from itertools import combinations
from pathlib import Path
from shutil import which

import pytest
from msgspec.structs import replace

import design
import verify.__main__
from design.planner import best_shuffle, least_load
from tests.planner.placements import placement, random_placement
from tests.verify import plans
from verify.kernel.optimality import assess

CASES = Path(__file__).parents[1] / "cases"
NAMES = ["w1", "w2", "w3", "w4"]
RING = placement("abcde", "abcde", [(on, "1/5") for on in ("ab", "bc", "cd", "de", "ae")])


@pytest.fixture(scope="module")
def plan():
    return least_load(["0.2", "0.4", "0.6", "0.8"], ["1/4"] * 4).plan


@pytest.fixture
def check(run):
    def check(path, options="--optimal --json"):
        status, out, _ = run(f"--plan {path} {options}", verify.__main__.command)
        return status, json.loads(out) if "--json" in options else out

    return check


def edited(plan, **changes):
    return replace(plan, scheme={"certificate": {**plan.scheme["certificate"], **changes}})


def one_rule(kind, weight="1", servers=NAMES, **sets):
    rule = {"rule": kind, "weight": weight, "servers": servers, **sets}
    return {"converse": {"rules": [rule], "rents": dict.fromkeys(NAMES, "0")}}


def test_a_certificate_survives_its_file(plan, tmp_path):
    design.save(plan, tmp_path / "plan.json")
    checked = assess(design.load(tmp_path / "plan.json")).certificate
    assert (checked.verdict, checked.over, checked.bound) == ("optimal", "all", Fraction(3, 10))
    assert "any placement within the storage (1/5, 2/5, 3/5, 4/5)" in checked.statement


@pytest.mark.parametrize(
    ("name", "certified", "status", "bound", "over"),
    [
        ("released_placement", "2/3", 1, "1/2", "one-shot"),
        ("released_storage", "3/10", 0, "3/10", "all"),
        ("released_beaten", "23/72", 1, "5/16", "one-shot"),
    ],
)
def test_a_released_certificate_is_still_checked(check, name, certified, status, bound, over):
    path = CASES / f"{name}.plan.json"
    _, plain = check(path, "--json")
    shown = plain["optimality"]
    assert (shown["verdict"], shown["over"], shown["bound"]) == ("optimal", "one-shot", certified)
    code, data = check(path)
    assert (code, data["L_lower_bound"], data["optimal_over"]) == (status, bound, over)
    released = design.load(path)
    released.scheme["certificate"]["prices"][0][2] = "7"
    assert assess(released).certificate.verdict == "rejected"


def test_a_plan_from_a_paper_needs_no_certificate(check):
    status, data = check(CASES / "beats_one_shot.plan.json")
    assert (status, data["optimal_over"], data["L_lower_bound"]) == (0, "all", "1/2")
    assert "optimality" not in data
    paper = design.load(CASES / "beats_one_shot.plan.json")
    pasted = replace(paper, scheme={"certificate": {"converse": data["converse"]}})
    assert assess(pasted).certificate.verdict == "optimal"


def test_a_rejected_certificate_is_reported_and_a_bound_is_found_anyway(check, plan, tmp_path):
    design.save(edited(plan, **one_rule("count", "2")), tmp_path / "plan.json")
    status, data = check("plan.json")
    assert (status, data["optimality"]["verdict"], data["bound_for"]) == (
        0,
        "rejected",
        "placement",
    )
    assert "certificate of optimality is rejected" in check("plan.json", "--optimal")[1]


def leaves(data):
    """Each list or object of some JSON data, with each of its keys."""
    for key in range(len(data)) if isinstance(data, list) else list(data):
        yield data, key
        if isinstance(data[key], list | dict):
            yield from leaves(data[key])


def tampered(certificate, names, rng):
    certificate = copy.deepcopy(certificate)
    part = certificate["converse"] if rng.random() < 0.6 else certificate
    for _ in range(rng.randint(1, 2)):
        owner, key = rng.choice(list(leaves(part)))
        old = owner[key]
        if rng.random() < 0.15 and len(owner) > 1:
            del owner[key]
        elif isinstance(old, list):
            old.append(rng.choice([*copy.deepcopy(old), rng.choice(names)]))
        elif old in ("cut", "count", "fall"):
            owner[key] = rng.choice(["cut", "count", "fall"])
        elif old in names:
            owner[key] = rng.choice(names)
        elif isinstance(old, str):
            owner[key] = str(Fraction(old) * Fraction(rng.randint(0, 12), 8))
    return certificate


@pytest.mark.parametrize(
    "find",
    [
        lambda: best_shuffle(RING),
        lambda: best_shuffle(random_placement(random.Random(4), 5, most_reducers=3)),
        lambda: least_load(["1/2", "3/4", "3/4", "3/4"], ["1/4"] * 4),
        lambda: least_load(["1/2"] * 4, reducers=list(combinations(NAMES, 2))),
        lambda: least_load(["2/13"] * 13, ["1/13"] * 13),
    ],
    ids=["ring", "several reducers", "storage", "storage and several", "by sorting"],
)
def test_a_tampered_certificate_is_rejected_or_still_true(find):
    found = find()
    assert found.optimal
    # A wasteful plan leaves room above the optimum, where a false bound would show.
    worse = replace(found.plan, messages=found.plan.messages * 3)
    names = [server.name for server in worse.servers]
    rng = random.Random(0)
    verdicts = set()
    for _ in range(200):
        certificate = tampered(found.plan.scheme["certificate"], names, rng)
        assessment = assess(replace(worse, scheme={"certificate": certificate}))
        verdicts.add(assessment.certificate.verdict)
        assert assessment.standing.bound.load <= found.plan.load
        if assessment.standing.one_shot:
            assert assessment.standing.one_shot.load <= found.standing.one_shot.load
    assert verdicts == {"bounded", "rejected"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (one_rule("count", "9/8"), "too often"),
        (one_rule("count", servers=NAMES[:3]), "too often"),
        (one_rule("count", "-1"), "not a fraction"),
        (one_rule("count", servers=[*NAMES, "w9"]), "not nested"),
        (one_rule("cut", senders=[]), "not nested"),
        (one_rule("fall", servers=NAMES[:2], senders=["w1"], within=NAMES), "not nested"),
        (one_rule("guess"), "Invalid value"),
        ({"converse": None, "prices": None}, "neither"),
        ({"prices": [["w1", ["w2"], "2"]]}, "would be worth 2"),
        ({"prices": [["w1", ["w2", "w3"], "1"]]}, "higher than without"),
        ({"prices": [[["w1", "w3"], ["w2"], "1"]]}, "higher than for them apart"),
        ({"prices": [["w1", ["w2"], "1/0"]]}, "not a fraction"),
        ({"prices": [["w1", ["w2"], "1e999999999"]]}, "not a fraction"),
        ({"prices": [["w1", ["w1"], "1"]]}, "cannot have that price"),
        ({"prices": [["w9", ["w1"], "1"]]}, "cannot have that price"),
        ({"prices": [["w1", [], "1"]]}, "cannot have that price"),
        ({"prices": [[k, ["w4"], f"1/{10**600 + n}"] for n, k in enumerate(NAMES)]}, "1000 digits"),
        ({"prices": "all"}, "Expected `array"),
        ({"rents": {"w1": "0"}}, "the rent of each server"),
        ({"storage": dict.fromkeys(NAMES, f"{10**400}/30001")}, "more than the input"),
        ({"storage": dict.fromkeys(NAMES, "1/2")}, "can store only 1/2"),
    ],
)
def test_a_corrupt_certificate_is_rejected(plan, changes, cause):
    checked = assess(edited(plan, **changes)).certificate
    assert (checked.verdict, checked.bound) == ("rejected", None)
    assert cause in checked.statement


def test_prices_that_forget_coding_are_rejected(plan):
    others = {k: set(NAMES) - {k} for k in NAMES}
    prices = [[k, T, "1"] for k in NAMES for n in (1, 2, 3) for T in combinations(others[k], n)]
    assert "would be worth" in assess(edited(plan, prices=prices)).certificate.statement


def test_a_certificate_does_not_cover_more_storage_than_it_was_made_for(plan):
    roomier = dict.fromkeys(NAMES, "4/5")
    assert assess(edited(plan, storage=roomier)).certificate.verdict == "bounded"


def test_a_plan_that_sends_too_little_is_not_optimal(plan):
    assert assess(replace(plan, messages=plan.messages[1:])).certificate.verdict == "rejected"


def test_sums_are_outside_the_claim(check, tmp_path):
    summed = plans.summed(2, [[(0, 1)]])
    certificate = {"converse": {"rules": []}}
    design.save(replace(summed, scheme={"certificate": certificate}), tmp_path / "plan.json")
    status, out = check("plan.json", "--optimal")
    assert status == 0
    assert "this plan has sums" in out
    assert "with sums they are not used" in out


def test_a_proposal_for_another_question_or_a_changed_plan_shows_nothing():
    wasteful = best_shuffle(RING).plan
    wasteful = replace(wasteful, scheme=None, messages=wasteful.messages * 2)
    stored = {name: str(share) for name, share in wasteful.stored.items()}

    def find(plan, storage):
        vars(plan)["load"] = plan.lower_bound
        converse = {"rules": [], "rents": dict.fromkeys(stored, "0")}
        return {"storage": stored, "converse": converse}, "nested cuts"

    standing = assess(wasteful, find).standing
    assert (standing.load, standing.bound.load) == (Fraction(7, 10), wasteful.lower_bound)


def test_the_converse_is_a_short_chain_with_small_weights(check, tmp_path):
    design.save(best_shuffle(RING).plan, tmp_path / "ring.json")
    _, out = check("ring.json", "--optimal")
    weights = [int(line.split()[0]) for line in out.splitlines() if "  R(" in line]
    assert 2 <= len(weights) <= 15
    assert max(weights) <= 4
    assert "L ≥ 7/20." in out


@pytest.mark.skipif(not which("pdflatex"), reason="needs LaTeX")
def test_the_converse_compiles_whatever_the_names(check, tmp_path):
    nodes = tuple(design.planner.Node(f"$_{n}%\\", storage="3/4" if n else "1/2") for n in range(4))
    found = least_load(design.planner.Cluster(nodes), reducers=[[node.name] for node in nodes])
    design.save(found.plan, tmp_path / "plan.json")
    _, out = check("plan.json", "--optimal --latex")
    assert r"$L \ge \tfrac{13}{96}$" in out
    head = r"\documentclass{article}\usepackage{amsmath}\begin{document}"
    (tmp_path / "proof.tex").write_text(f"{head}\n{out}\n\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "proof.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
