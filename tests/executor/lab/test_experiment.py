"""The experiment, on clusters of its own, by both of its methods."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np
import psutil
import pytest

import design
import executor
from design import catalogue
from examples.lab.data import check_sorted, write_records
from executor.lab import network
from executor.lab.cluster import environment
from executor.lab.trials import checksum_of_records
from tests.conftest import eventually

ROOT = Path(__file__).parents[3]
needs_network = pytest.mark.skipif(bool(REASON := network.unavailable()), reason=REASON or "")


@pytest.fixture
def no_namespaces(tmp_path, monkeypatch):
    """`unshare` answers as it does in a container."""
    refusal = "#!/bin/sh\necho 'unshare failed: Operation not permitted' >&2\nexit 1\n"
    (tmp_path / "unshare").write_text(refusal)
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@needs_network
def test_each_scheme_sends_its_proved_load(command, tmp_path):
    table, chart = tmp_path / "rows.csv", tmp_path / "chart.pdf"
    options = "--K 5 --lambda 0,6 --slowdown 2,5 --size 6MB --patience inf --json --csv"
    found = command("experiment", options, table, "--plot", chart).json()
    assert found["network"] == "namespaces"
    assert [(row["scheme"], row["r"], row["L_planned"]) for row in found["rows"]] == [
        ("asymmetric", "3", "1/9"),
        ("fast-only", "2", "1/6"),
        ("conventional", "3", "2/15"),
        ("uncoded", "3", "1/3"),
    ]
    for row in found["rows"]:
        assert (row["K"], row["lambda"], row["slowdown"]) == (5, "3/5", "5/2")
        proved = Fraction(row["L_planned"]) * 6_000_000
        assert row["planned_bytes"] == round(proved)
        assert proved < row["wire_bytes"] < row["kernel_bytes"] < 1.4 * proved
        assert row["L_measured"] == pytest.approx(proved / 6_000_000, rel=0.1)
    saved = list(csv.DictReader(table.read_text().splitlines()))
    assert [int(row["wire_bytes"]) for row in saved] == [r["wire_bytes"] for r in found["rows"]]
    assert (saved[0]["lambda"], saved[0]["L_planned"]) == ("0.6", "0.111111")
    assert chart.read_bytes().startswith(b"%PDF")
    assert b"/Type3" not in chart.read_bytes()


def test_a_users_job_and_plan_where_namespaces_are_refused(no_namespaces, text, caplog):
    job = executor.MapReduce(
        mapper=lambda line: [(word, line) for word in line.split()],
        reducer=lambda word, lines: len(set(lines)),
    )
    plan = design.load(ROOT / "tests/cases/k5.plan.json")
    options = {"slowdown": 1, "link_rate": "8mbit", "patience": float("inf"), "repeats": 2}
    result = executor.experiment(job, text, plan=plan, scheme="uncoded", **options)
    assert result.network == "paced"
    assert "paced on loopback" in caplog.text
    assert "emulated" in repr(result)
    own, uncoded = result.rows
    assert (own.scheme, own.L_planned, own.kernel_bytes) == ("own", Fraction(1, 9), None)
    assert own.wire_bytes < uncoded.wire_bytes / 2
    for row in result.rows:
        assert row.wire_bytes == row.report.to_json()["message_bytes"]
        assert row.seconds_least <= row.seconds == row.seconds_most
        assert row.seconds_least > row.wire_bytes / 10**6 - 0.02
    assert "<td>own</td>" in result._repr_html_()
    bars = result.figure().axes[0].patches
    assert [bar.get_width() for bar in bars] == [own.seconds, uncoded.seconds]


class CountsBlocks(executor.BlockJob):
    def map(self, block):
        return {0: b"x"}

    def reduce(self, values):
        yield len(values)


def test_an_output_that_differs_fails_the_experiment():
    with pytest.raises(executor.RunFailed, match=r"output of the asymmetric plan .* is not that"):
        executor.experiment(CountsBlocks(), K=3, size="20kB", slowdown=1)


def test_the_check_of_a_sort_finds_disorder_and_loss(tmp_path):
    write_records(tmp_path / "in", 10_000, files=1)
    (source,) = (tmp_path / "in").iterdir()
    expected = checksum_of_records([source])
    in_order = np.sort(np.fromfile(source, "S100"))
    in_order.tofile(tmp_path / "part-00000")
    check_sorted(tmp_path, expected)
    for wrong, message in ((in_order[::-1], "out of order"), (in_order[1:], "does not hold")):
        wrong.tofile(tmp_path / "part-00000")
        with pytest.raises(executor.RunFailed, match=message):
            check_sorted(tmp_path, expected)


def statuses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.add(process.status())
    return found - {psutil.STATUS_ZOMBIE}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_nothing_outlives_it_though_a_worker_is_stopped(ending, tmp_path):
    options = "--K 2 --size 20kB --slowdown 200 --repeats 100 --scheme conventional"
    with subprocess.Popen(
        [sys.executable, "-m", "executor", "experiment", *options.split()],
        env=environment(TMPDIR=str(tmp_path)),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as running:
        top = psutil.Process(running.pid)

        def has_stopped_a_worker():
            assert running.poll() is None, running.stderr.read()
            return psutil.STATUS_STOPPED in statuses(top.children(recursive=True))

        try:
            eventually(has_stopped_a_worker, seconds=100)
            started = top.children(recursive=True)
            assert list(tmp_path.iterdir())
        finally:
            os.killpg(running.pid, ending)
        errors = running.stderr.read()
    eventually(lambda: not statuses(started))  # a namespace ends with its last process
    assert not list(tmp_path.iterdir())
    assert "Traceback" not in errors
    assert running.returncode == (130 if ending == signal.SIGINT else -signal.SIGKILL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lambda 0.3", "λK must be whole"),
        ("--lambda 1", "no server is slow"),
        ("--r-star 5", "r* must be from 0 to 4"),
        ("--r-star 1 --beta 1", "not both"),
        ("--K 500", "K must be a whole number from 2 to 128"),
        ("--K 6 --K 8", "give --K once"),
        ("--slowdown 0,5", "--slowdown must be from 1 to 200"),
        ("--slowdown lots", "--slowdown must be a number"),
        ("--size 48", "--size must be a size"),
        ("--size 1B", "at least 10 kB"),
        ("--size 9000TB", "free for the input"),
        ("--link-rate 9kbit", "--link-rate must be from 1mbit"),
        ("--repeats 0", "--repeats must be a whole number"),
        ("--scheme best", "--scheme must be one of"),
        ("--scheme fast-only --r-star 0", "none of the chosen schemes exists"),
        ("--network wifi", "--network must be one of"),
        ("--network namespaces", "no closed network can be built"),
        ("--plot chart.doc", "must end in .png"),
        ("--csv no/such/rows.csv", "cannot write no/such/rows.csv"),
        ("--plan plan.json --csv plan.json", "would be overwritten"),
        ("--plan plan.json --lambda 0.6", "cannot be used with --plan"),
        ("--plan sums.json", "a plan of sums"),
        ("sort plan.json --size 1MB", "cannot be used with your own"),
        ("rows.py", "give the job an input"),
        ("shuffle", "job must be"),
    ],
)
def test_a_bad_option_is_named(options, cause, command, no_namespaces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    design.save(design.build(5, 0.6, r_star=2), "plan.json")
    design.save(catalogue.plan("camr-6-2"), "sums.json")
    Path("rows.py").write_text('input_format = "csv"\nmapper = reducer = lambda *given: ()\n')
    ended = command("experiment", options)
    assert (ended.status, ended.out) == (2, "")
    assert cause in ended.err


@needs_network
def test_the_network_needs_neither_sbin_on_the_path_nor_root():
    """Root is first stripped of its powers, as in a container."""
    check = "from executor.lab import network; print(network.unavailable())"
    command = [sys.executable, "-c", check]
    if os.geteuid() == 0:
        command = ["setpriv", "--bounding-set=-sys_admin,-net_admin", *command]
        if subprocess.run([*command[:2], "unshare", "--map-root-user", "true"]).returncode:
            pytest.skip("this machine allows no user namespaces")
    printed = subprocess.check_output(command, env=environment(PATH="/usr/bin:/bin"), text=True)
    assert printed == "None\n"
