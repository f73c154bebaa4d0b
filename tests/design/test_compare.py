import csv
import json
import re
from fractions import Fraction

import pytest

import design
from design import build, comparison
from design.comparison import rivals


@pytest.mark.parametrize(
    ("a", "b", "task", "names"),
    [
        (4, 2, {}, "asymmetric conventional hypercuboid resolvable uncoded"),
        (4, 3, {}, "asymmetric conventional hypercuboid resolvable uncoded"),
        (3, 2, {"s": 2}, "cascaded"),
        (4, 2, {"sums": True}, "camr compressed"),
    ],
)
def test_the_table_is_what_the_plans_have(a, b, task, names):
    table = rivals.instances(a, b, **task)
    assert {instance.scheme.name for instance in table} == set(names.split())
    for instance in table:
        plan = build(
            **{"K": a + b, **instance.arguments}, lam=f"{a}/{a + b}", scheme=instance.scheme.name
        )
        row = comparison.row(instance)
        assert row.get("jobs", 1) == plan.jobs
        assert {len(names) for names in plan.reducers} == {task.get("s", 1)}
        assert (row["r"], row["L"]) == (str(plan.computation_load), str(plan.load))
        assert (row["batches"], row["messages"]) == (len(plan.batches), len(plan.messages))
        for key, letter, count in (("mu1", "f", a), ("mu2", "s", b)):
            mapped = sum(b.share for b in plan.batches for name in b.mappers if name[0] == letter)
            assert row[key] == str(Fraction(mapped, count * plan.jobs))


@pytest.mark.parametrize(("a", "b"), [(3, 2), (4, 4), (8, 2), (20, 3)])
def test_the_asymmetric_scheme_wins_exactly_where_the_theory_says(a, b):
    expected = [t + 1 for t in range(1, a + 1) if Fraction(a, a + b) < Fraction(t, t + 1)]
    assert rivals.asymmetric_wins(rivals.instances(a, b)) == expected


def test_text_csv_and_json_agree(run):
    line = "compare --K 40 --lambda 50% --r-star 4"
    rows = json.loads(run(f"{line} --json")[1])["schemes"]
    as_text = [{key: str(value) for key, value in row.items()} for row in rows]
    assert list(csv.DictReader(run(f"{line} --csv")[1].splitlines())) == as_text
    batches = {row["scheme"]: row["batches"] for row in rows if row["senders"] == "slow"}
    assert (batches["asymmetric"], batches["resolvable"]) == (96_900, 2_500)
    assert all(f"{row['batches']:,}" in run(line)[1] for row in rows)


def test_a_thousand_servers_fit_a_screen_or_two(run):
    status, out, _ = run("compare --K 1000 --lambda 0.5")
    assert status == 0
    assert len(out.splitlines()) < 70
    assert max(map(len, out.splitlines())) <= 100


def test_with_no_slow_servers_only_peers_send(run):
    rows = json.loads(run("compare --K 4 --lambda 1 --json")[1])["schemes"]
    assert {(row["senders"], row["mu2"]) for row in rows} == {("peers", None)}


def test_camr_has_the_compressed_load_with_fewer_jobs(run):
    rows = json.loads(run("compare --K 12 --r 2 --sums --json")[1])["schemes"]
    assert [(row["scheme"], row["L"], row["jobs"]) for row in rows] == [
        ("camr", "5/4", 16),
        ("compressed", "5/4", 220),
    ]


def test_the_charts_shade_the_wins():
    by_r, by_lambda = design.compare(8, 0.5, r_star=2).figure().axes
    assert list(by_r.lines[0].get_ydata()) == [1, 3 / 8, 1 / 6, 1 / 16, 0]
    assert tuple(by_r.patches[0].get_bbox().intervalx) == (2.5, 5.5)
    assert tuple(by_lambda.patches[0].get_bbox().intervalx) == (1.5 / 8, 5.5 / 8)


def test_several_lambdas_and_a_choice_of_schemes(run):
    line = "compare --K 8 --lambda 0,25 --lambda 1/2 --r-star 1 --r-star 2"
    line += " --scheme Asymmetric --scheme uncoded"
    rows = list(csv.DictReader(run(f"{line} --csv")[1].splitlines()))
    assert len(rows) == 8
    for row in rows:
        a, r = int(row["K"]) * float(row["lambda_decimal"]), float(row["r_decimal"])
        gain = {"asymmetric": r, "uncoded": 1}[row["scheme"]]
        assert float(row["L_decimal"]) == pytest.approx((1 - (r - 1) / a) / gain)
    found = design.compare(8, [0.25, "50%"], r_star=[1, 2], schemes="asymmetric, uncoded")
    assert found.as_json() == json.loads(run(f"{line} --json")[1])
    assert found.as_json()["asymmetric_wins_by_lambda"] == {"1/4": ["2", "3"], "1/2": ["3"]}
    latex = run(f"{line} --latex")[1]
    assert r"$\frac{1}{2}$ & 3 & asymmetric & slow & $\frac{1}{6}$ & 0.1667 & 24" in latex
    assert latex.isascii()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--K 6", "--K once"),
        ("--scheme coded", "must be one of"),
        ("--scheme camr", "no camr plan"),
        ("--latex --json", "not both"),
        ("--sums --plot a.pdf", "--plot cannot be used with --s or --sums"),
    ],
)
def test_a_mistake_is_named(run, options, cause):
    status, out, err = run(f"compare --K 8 --lambda 0.5 {options}")
    assert (status, out) == (2, "")
    assert cause in err


def test_the_chart_fits_a_column_and_has_no_type_3_font(run, tmp_path):
    assert run("compare --K 8 --lambda 1/4 --lambda 1/2 --plot chart.pdf")[0] == 0
    pdf = (tmp_path / "chart.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) <= 3.33 * 72
    assert b"/Type3" not in pdf
    assert b"/FontFile2" in pdf


def test_a_notebook_shows_the_table_and_the_chart():
    found = design.compare(5, 0.6, r_star=2)
    assert "<td>1/9</td>" in found._repr_html_()
    assert found.figure()._repr_png_()[0].startswith(b"\x89PNG")
