"""Planning on real workers that share one disk."""

import json
import os
import signal
from contextlib import contextmanager

import pytest
from distributed import Client
from distributed.core import Status

import design
import executor
from design.planner import Workload, choose, read_cluster
from executor import MapReduce, RunFailed
from executor.files.client import automatic
from executor.planning import estimates, measuring
from tests.conftest import eventually
from tests.executor import data

NAMES = ["w1", "w2", "w3", "w4", "w5"]


@pytest.fixture
def tried(monkeypatch):
    """Even a small input is planned as a large one is."""
    monkeypatch.setattr(automatic, "SMALL_INPUT", 0)


@contextmanager
def paused(client, name):
    def hold(on, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if on else 0.8
        dask_worker.status = Status.paused if on else Status.running

    def workers():
        return client.scheduler_info(n_workers=-1)["workers"]

    (address,) = (address for address, info in workers().items() if info["name"] == name)
    client.run(hold, True, workers=[address])
    try:
        eventually(lambda: workers()[address]["status"] == "paused")
        yield
    finally:
        client.run(hold, False, workers=[address])
        eventually(lambda: workers()[address]["status"] == "running")


def test_a_fresh_client_measures_nothing_and_gets_the_same_plan(
    client, cluster, text, tried, monkeypatch
):
    first = executor.run("wordcount", text, client=client).to_json()
    monkeypatch.delattr(estimates, "processors")
    monkeypatch.delattr("executor.files.protocol.TryJob")
    with Client(cluster.address, set_as_default=False) as fresh:
        report = executor.run("wordcount", text, client=fresh)
    assert dict(report.results) == data.word_counts(text)
    assert (report.to_json()["why"], report.to_json()["workers"]) == (
        first["why"],
        first["workers"],
    )
    assert first["why"] in repr(report)
    assert "predicted" in repr(report)


def test_a_job_that_fails_its_trial_is_reported_by_the_run(client, text, tried):
    with pytest.raises(RunFailed, match=r"(?s)\.txt, line \d+.*ZeroDivisionError"):
        executor.run(MapReduce(lambda line: [(1 / 0, 0)], max), text, client=client)


def test_a_lost_workers_files_are_mapped_again_in_order(client, cluster, text):
    victim = cluster.worker(2).pid

    def mapper(line):
        if os.getpid() == victim:
            os._exit(1)
        yield len(line) % 7, line

    report = executor.run(MapReduce(mapper, lambda key, values: list(values)), text, client=client)
    expected = data.plain_loop(lambda s: [(len(s) % 7, s)], lambda _, own: own, data.lines(text))
    assert dict(report.results) == expected
    assert report.to_json()["lost"] == ["w2"]


def test_a_paused_worker_is_never_chosen(client, text, monkeypatch):
    monkeypatch.setattr("executor.planning.workers.JOINING", 0)
    with paused(client, "w1"):
        for plan in None, design.build(4, 0.5, r_star=1):
            report = executor.run("wordcount", text, plan=plan, client=client).to_json()
            assert sorted(report["workers"].values()) == NAMES[1:]
        with pytest.raises(RunFailed, match="needs 5 workers, but Dask has paused w1 for lack of"):
            executor.run("wordcount", text, plan=data.K5, client=client)
        with pytest.raises(RunFailed, match="paused w1 for lack of memory, and `fast` names it"):
            executor.run("wordcount", text, plan=design.build(2, 0.5), client=client, fast="w1")


def test_a_frozen_worker_is_left_out(client, cluster, text):
    client.set_metadata(measuring.METADATA_KEY, "{}")
    cluster.signal(3, signal.SIGSTOP)
    report = executor.run("wordcount", text, client=client, dead_after=3)
    assert dict(report.results) == data.word_counts(text)
    assert sorted(report.to_json()["workers"]) == ["w1", "w2", "w4", "w5"]


def test_a_missing_r_is_not_blamed_on_an_r_star(command, cluster, client, text, out):
    where = "--scheme conventional --scheduler", cluster.address
    ended = command("run wordcount", text, "--output", out, *where)
    assert ended.status == 2
    assert ended.err.strip().endswith("needs --r")


def test_from_measure_through_a_plan_to_files_and_a_run(
    command, cluster, client, records, out, tmp_path
):
    toml, plan = tmp_path / "cluster.toml", tmp_path / "plan.json"
    scheduler = "--scheduler", cluster.address
    found = command("measure sort", records, "--json --output", toml, *scheduler).json()
    assert sorted(found["speeds"]) == NAMES
    assert found["lambda"] == f"{len(found['fast'])}/5"
    assert found["multicast_rate"] is None
    measured = read_cluster(toml)
    assert (measured.names, measured.multicast) == (NAMES, False)
    assert measured.rate == pytest.approx(found["rate"])

    design.save(choose(measured, Workload.unplaced(10**9), kinds=("plain",)).plan, plan)
    servers = [server["name"] for server in json.loads(plan.read_text())["servers"]]
    needs = command("files sort", records, "--json --plan", plan).json()
    assert list(needs) == servers
    assert len({path for paths in needs.values() for path in paths}) == 3  # the fourth is empty
    where = "--output", out, *scheduler
    report = command("run sort", records, "--json --plan", plan, *where).json()
    assert report["workers"] == {name: name for name in servers}
    assert data.joined(out, "part-*") == data.sorted_records(data.joined(records))
