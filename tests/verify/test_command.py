"""Exit statuses, JSON and files."""

import csv
import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from msgspec.structs import replace

import design
from design.planner import least_load
from tests.verify import plans
from tests.verify.judge import expected_failures
from tests.verify.plans import REFERENCE

LOADS = list(csv.DictReader((plans.CASES / "loads.csv").read_text().splitlines()))
K5_JSON = {
    "verdict": "proved",
    "L": "1/9",
    "L_uncoded": "1/3",
    "L_lower_bound": "1/9",
    "L_conventional": "2/15",
    "r": "3",
    "r_star": "2",
    "beta": "4/3",
    "batches": 6,
    "messages": 2,
    "failures": [],
    "optimal": True,
}


def test_a_real_process_keeps_results_and_notices_apart():
    arguments = [sys.executable, "-m", "verify", *REFERENCE.split(), "--json"]
    done = subprocess.run(arguments, capture_output=True, check=True)
    assert json.loads(done.stdout).items() >= K5_JSON.items()
    assert b"chose r* = 2" in done.stderr


@pytest.mark.parametrize(("start", "line_end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_hand_written_plan_is_proved(run, start, line_end):
    Path("k5.json").write_bytes(start + plans.K5.read_bytes().replace(b"\n", line_end))
    result = run("--plan k5.json --json")
    assert result.status == 0
    assert result.data.items() >= K5_JSON.items()


@pytest.mark.parametrize("row", LOADS, ids=lambda row: " ".join(list(row.values())[:3]))
def test_expected_loads(run, row):
    result = run(f"--K {row['K']} --lambda {row['lambda']} --beta {row['beta']} --json")
    data = result.data
    assert (result.status, data["verdict"]) == (0, "proved")
    assert {key: str(data[key]) for key in row} == row
    assert data["L_formula"] == data["L_lower_bound"] == row["L"]
    assert Fraction(data["r"]) == Fraction(row["r_star"]) + 1


def test_refutation_is_cut_on_screen_and_whole_in_json(run):
    plan = design.build(8, "1/2", r_star=2)
    plan = replace(plan, messages=plan.messages[5:])
    result = run("--json", plan=plan)
    data = result.data
    assert (result.status, data["verdict"], data["optimal"]) == (1, "refuted", None)
    named = [(f["server"], f["batch"], f["function"]) for f in data["failures"]]
    assert sorted(named) == sorted(expected_failures(plan))
    for failure in data["failures"]:
        flipped = data["witnesses"][failure["witness"]]["flipped"]
        assert flipped == [{"batch": failure["batch"], "function": failure["function"]}]
    screen = run(plan=plan)
    assert screen.out.count("no message holds it") == 12
    assert "… and 3 more" in screen.out
    assert "optimal" not in screen.out
    assert (screen.status, screen.lines[-1]) == (1, "Verdict: refuted. 15 failures.")


@pytest.mark.parametrize("line", [REFERENCE, f"{REFERENCE} --tolerate 1", "--theorem"])
def test_time_out_is_unknown(run, line):
    result, screen = run(f"{line} --timeout 0 --json"), run(f"{line} --timeout 0")
    assert (result.status, result.data["verdict"], screen.status) == (3, "unknown", 3)
    assert "Verdict: unknown" in screen.out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give --plan"),
        ("--K 5 --lambda 0.5", "2/5"),
        ("--plan absent.json", "absent.json"),
        (f"{REFERENCE} --timeout -1", "timeout"),
        (f"{REFERENCE} --without s9", "'s9'"),
        (f"{REFERENCE} --tolerate -1", "--tolerate"),
        (f"{REFERENCE} --tolerate 1 --without s1", "cannot be used with --without"),
        (f"{REFERENCE} --theorem", "cannot be used with plan options"),
        (f"{REFERENCE} --json --latex", "cannot be used with --latex"),
        (f"{REFERENCE} --export absent/plan.json", "cannot write"),
        ("--K 100 --lambda 0.5 --r-star 25", "--scheme resolvable"),
        ("--K 20 --lambda 0.5 --r-star 9 --tolerate 9", "lower --tolerate"),
    ],
)
def test_bad_input_names_its_cause(run, line, cause):
    result = run(line)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_malformed_plan_gives_the_place(run):
    Path("k5.json").write_text(plans.K5.read_text().replace('"sender": "s2"', '"sender": "s3"'))
    result = run("--plan k5.json --json")
    assert (result.status, result.out) == (2, "")
    assert "messages[1].sender" in result.err


def test_exported_plan_is_the_one_that_was_proved(run, k5):
    built = run(f"{REFERENCE} --export plan.json --json")
    assert run("--plan plan.json --json").data == built.data
    assert replace(design.load("plan.json"), scheme=None) == k5


def test_export_spares_the_input(run):
    Path("k5.json").write_bytes(plans.K5.read_bytes())
    assert run("--plan k5.json --without s1 --export ./k5.json").status == 2
    assert Path("k5.json").read_bytes() == plans.K5.read_bytes()


@pytest.mark.parametrize(
    "scheme",
    [
        {"name": "asymmetric", "r_star": "1"},
        {"name": "conventional", "r": "3"},
        {"name": "pda", "F": "3", "Z": "2", "S": "2"},
        {"name": ["asymmetric"], "r_star": {}, "M": -1},
    ],
)
def test_a_false_scheme_field_changes_nothing(run, k5, scheme):
    assert run("--json", plan=replace(k5, scheme=scheme)).data == run("--json", plan=k5).data


def test_a_true_scheme_field_does_not_save_a_wrong_plan(run):
    plan = plans.with_message(design.build(5, "3/5", r_star=2), 0, sender="s2")
    assert run(plan=plan).status == 1


def test_files_of_each_batch(run):
    files = run(f"{REFERENCE} --M 8 --json").data["files"]
    held = [(batch["first"], batch["last"]) for batch in files]
    assert held == [(0, 1), (2, 3), (4, 4), (5, 5), (6, 6), (7, 7)]
    assert {"1 2–3 f1, f3, s1", "5 7 f2, f3, s2"} <= set(run(f"{REFERENCE} --M 8").lines)


def test_uneven_plan_has_its_own_load_beside_the_formula(run):
    data = run(f"{REFERENCE} --N 4 --json").data
    assert (data["L"], data["L_formula"], data["L_counting_bound"]) == ("1/6", "1/9", "1/9")
    # The server with two functions lacks a third of the input for each.
    assert (data["L_receiving_bound"], data["gap"]) == ("1/6", "0")


def test_valid_array_is_proved(run):
    Path("array").write_text("* 1 2\n1 * 3\n2 3 *\n")
    result = run("--pda array --K 5")
    assert result.status == 0
    assert "F = 3, S = 3, that is 1/3, as counted from the plan." in result.out


def test_invalid_array_is_refuted_with_its_cells(run):
    Path("array").write_text("* 1 2\n1 * 2\n3 4 *\n")
    result = run("--pda array --K 5 --json --export plan.json")
    assert (result.status, result.data["verdict"]) == (1, "refuted")
    assert [failure["cells"] for failure in result.data["failures"]] == [[[1, 3], [2, 3]]]
    assert "nothing was written" in result.err
    assert not Path("plan.json").exists()
    assert "2 is at (1, 3) and (2, 3), in the same column" in run("--pda array --K 5").lines


def test_a_certificate_of_optimality_is_checked_for_a_plan_that_works(run):
    plan = least_load(["1/2", "7/12", "7/12"], ["1/3"] * 3).plan
    result = run("--optimal --json", plan=plan)
    assert (result.status, result.data["optimality"]["bound"]) == (0, "1/3")
    assert "no shuffle of any kind has a lower load" in run(plan=plan).out
    wasteful = replace(plan, messages=plan.messages * 2)
    assert run(plan=wasteful).status == 0
    result = run("--optimal --json", plan=wasteful)
    assert (result.status, result.data["optimality"]["verdict"]) == (1, "bounded")
    assert "not shown to be optimal" in result.err
    broken = run("--optimal --json", plan=plans.with_message(plan, 0, receivers=()))
    assert (broken.status, "optimality" in broken.data) == (1, False)


def test_without_a_certificate_the_bounds_say_what_is_optimal(run):
    assert run(f"{REFERENCE} --optimal").status == 0
    assert run(f"{REFERENCE} --optimal --scheme uncoded").status == 1


@pytest.mark.parametrize(
    ("flag", "whole", "said"),
    [
        ("", True, "whole view, with"),
        ("--whole", True, "whole view, with"),
        ("--no-whole", False, "1 shape"),
    ],
)
def test_the_report_says_what_z3_was_given(run, k5, flag, whole, said):
    assert run(f"{flag} --json", plan=k5).data["whole"] is whole
    assert said in run(flag, plan=k5).out
