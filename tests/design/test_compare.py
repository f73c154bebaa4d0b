import csv
import json
from fractions import Fraction

import pytest

from design import build
from design.analysis import charts, compare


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
    table = compare.settings(a, b, **task)
    assert {setting.scheme.name for setting in table} == set(names.split())
    for setting in table:
        plan = build(
            **{"K": a + b, **setting.arguments}, lam=f"{a}/{a + b}", scheme=setting.scheme.name
        )
        row = compare.row(setting)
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
    assert compare.asymmetric_wins(compare.settings(a, b)) == expected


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
    by_r, by_lambda = charts.figure(4, 4, Fraction(2)).axes
    assert list(by_r.lines[0].get_ydata()) == [1, 3 / 8, 1 / 6, 1 / 16, 0]
    assert tuple(by_r.patches[0].get_bbox().intervalx) == (2.5, 5.5)
    assert tuple(by_lambda.patches[0].get_bbox().intervalx) == (1.5 / 8, 5.5 / 8)
