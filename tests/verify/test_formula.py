"""Where a plan reaches its scheme's formula, and where it does not."""

import pytest


@pytest.mark.parametrize(
    ("line", "L", "closed_form"),
    [
        ("--K 5 --lambda 0.6 --r-star 3/2", "2/9", "1/5"),
        ("--K 5 --scheme conventional --r 3/2", "11/20", "7/15"),
    ],
)
def test_a_fractional_level_is_said_not_to_reach_the_formula(run, line, L, closed_form):
    data = run(f"{line} --json").data
    assert (data["L"], data["L_closed_form"], data["reaches_formula"]) == (L, closed_form, False)
    assert f"does not reach the formula, which gives {closed_form}." in run(line).out


@pytest.mark.parametrize("options", ["--r-star 2", "--r-star 1/2 --scheme uncoded"])
def test_a_whole_level_or_a_straight_line_reaches_it(run, options):
    line = f"--K 5 --lambda 0.6 {options}"
    data = run(f"{line} --json").data
    assert (data["L_closed_form"], data["reaches_formula"]) == (data["L"], True)
    assert "does not reach" not in run(line).out
