"""Clusters that start with no workers."""

import subprocess
import sys

import pytest
from distributed import Client, LocalCluster

import design
import executor
from design import InputError
from tests.conftest import eventually
from tests.executor import data

THREE = design.build(3, 2 / 3, r_star=1)


@pytest.fixture
def empty():
    where = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **where) as cluster:
        yield cluster


def test_an_adaptive_cluster_grows_for_a_job_and_shrinks_after_it(empty, text):
    empty.adapt(minimum=0, maximum=4, interval="50ms", wait_count=1)
    with Client(empty.scheduler_address, set_as_default=False) as client:
        report = executor.run("wordcount", text, plan=THREE, client=client)
        assert dict(report.results) == data.word_counts(text)
        assert not report.lost
        eventually(lambda: not client.nthreads())
    assert empty.scheduler.handlers["adaptive_target"] == empty.scheduler.adaptive_target


def test_the_maximum_bounds_what_a_job_gets(empty, text):
    empty.adapt(minimum=0, maximum=2, interval="50ms")
    with Client(empty, set_as_default=False) as client:
        with pytest.raises(InputError, match=r"needs 3 workers, .* adapts to at most 2"):
            executor.run("wordcount", text, plan=THREE, client=client)
        assert len(executor.run("wordcount", text, client=client).to_json()["workers"]) == 2


def test_an_empty_cluster_that_does_not_adapt_is_refused(empty, text, monkeypatch):
    monkeypatch.setattr("executor.planning.workers.JOINING", 0)
    with (
        Client(empty, set_as_default=False) as client,
        pytest.raises(InputError, match=r"needs 1 worker, and the cluster has 0$"),
    ):
        executor.run("wordcount", text, client=client)


def test_the_scheduler_imports_no_more_of_the_project_than_its_own_part():
    program = "import sys, executor.planning.adaptive; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name for name in loaded if name.startswith(("design", "verify", "executor"))}
    assert ours == {"executor", "executor.planning", "executor.planning.adaptive"}
