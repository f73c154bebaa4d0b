"""Workers that are short of memory, and clusters that shrink."""

import numpy as np
import pytest
from distributed import Client, get_worker

import design
import executor
from executor.jobs.wordcount import WordCount
from executor.lab.cluster import dask_cluster
from tests.conftest import eventually
from tests.executor import data

PLAN = design.build(2, 0.5, r_star=0)


@pytest.fixture(scope="module")
def small():
    options = ["--no-nanny", "--memory-limit", "200MB"]
    with (
        dask_cluster(2, worker_options=options) as own,
        Client(own.address, set_as_default=False) as client,
    ):
        yield client


def test_a_sort_larger_than_the_workers_room_finishes(small, tmp_path, out):
    records = data.write_records(tmp_path / "in", [1_000_000])
    report = executor.run("sort", records, out, plan=PLAN, client=small, fast="w1")
    assert report.to_json()["spilled_bytes"] > 50_000_000
    assert data.read_output(out, 1) == data.sorted_records(data.joined(records))


class Hoarding(WordCount):
    def map(self, block):
        if get_worker().name == "w2" and not hasattr(self, "hoard"):
            self.hoard = np.ones(150_000_000, np.uint8)
            while get_worker().status.name != "paused":
                np.ones(1000).sum()
        return super().map(block)


def test_a_paused_worker_ends_the_job_and_is_freed(small, text, out):
    with pytest.raises(executor.RunFailed, match=r"w2 .* paused by Dask for lack of memory"):
        executor.run(
            Hoarding(), text, out, plan=PLAN, client=small, fast="w1", dead_after=3, rounds=2
        )
    assert not out.exists()
    eventually(
        lambda: set(small.run(lambda dask_worker: dask_worker.status.name).values()) == {"running"}
    )


def test_an_adaptive_cluster_keeps_the_jobs_workers(cluster, client, text):
    address = cluster.address

    def reducer(key, values):
        with Client(address, set_as_default=False) as other:
            return other.sync(other.scheduler.workers_to_close, n=5, attribute="name")

    job = executor.MapReduce(lambda line: [(0, 0)], reducer)
    ((_, closable),) = executor.run(job, text, plan=PLAN, client=client, fast="w1").results
    assert sorted(closable) == ["w3", "w4", "w5"]
