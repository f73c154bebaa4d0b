"""Shuffles that lose a worker or their client, and clusters that change."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, fire_and_forget, wait

import design
import executor
from tests.conftest import eventually
from tests.executor.data import K5

ROWS, PARTITIONS = 500, 10
PLANS = {"no plan": None, "K5": K5, "r=1": design.build(5, scheme="conventional", r=1)}
META = pd.DataFrame({"row": [0], "key": 0}).iloc[:0]


@pytest.fixture
def cluster(forked_cluster):
    return forked_cluster


def load(number):
    rows = np.arange(ROWS) + number * ROWS
    return pd.DataFrame({"row": rows, "key": rows * 7 % 101})


def numbered():
    return dd.from_map(load, range(PARTITIONS), meta=META)


def die_once(rows, fuse):
    with suppress(FileNotFoundError):
        os.remove(fuse)
        os.kill(os.getpid(), signal.SIGKILL)
    return rows


@pytest.fixture
def fuse(tmp_path):
    (tmp_path / "fuse").touch()
    return str(tmp_path / "fuse")


def check(rows):
    assert sorted(rows.row) == list(range(ROWS * PARTITIONS))


@pytest.mark.parametrize("plan", PLANS)
def test_a_worker_dies_while_the_others_reduce(plan, client, fuse, reports):
    query = numbered().shuffle("key").map_partitions(die_once, fuse, meta=META).shuffle("row")
    with executor.coded(PLANS[plan], on_report=reports.append):
        check(query.compute())
    assert len(client.nthreads()) == 4
    assert (reports[0].method, len(reports[0].lost)) == ("direct", 1)


def test_a_worker_dies_while_the_others_map(client, fuse, reports):
    with executor.coded(K5, on_report=reports.append):
        check(numbered().map_partitions(die_once, fuse, meta=META).shuffle("key").compute())
    assert reports[0].method == "direct"
    assert "plan did not run" in reports[0].why


def test_random_keys_that_are_drawn_again_repeat_no_row(client, cluster):
    def drawn(rows):
        return rows.assign(key=np.random.default_rng().integers(99, size=len(rows)))

    with executor.coded():
        result = client.persist(numbered().map_partitions(drawn, meta=META).shuffle("key"))
    wait(result)
    cluster.signal(1, signal.SIGKILL)
    eventually(lambda: len(client.nthreads()) == 4)
    wait(result)
    check(result.compute())


@pytest.mark.parametrize("plan", ["no plan", "K5"])
def test_a_query_finishes_after_its_client_has_gone(plan, client, cluster, tmp_path):
    def when_told(rows):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return rows

    def save(rows):
        rows.to_parquet(tmp_path / "draft")
        (tmp_path / "draft").rename(tmp_path / "rows")

    query = numbered().map_partitions(when_told, meta=META).shuffle("key")
    with (
        Client(cluster.address, set_as_default=False) as leaving,
        executor.coded(PLANS[plan], client=leaving, on_report=print),
    ):
        fire_and_forget(leaving.submit(save, leaving.compute(query)))
        eventually(lambda: any(client.processing().values()))
    (tmp_path / "go").touch()
    eventually((tmp_path / "rows").exists)
    check(pd.read_parquet(tmp_path / "rows"))


def test_several_shuffles_run_at_once(client, reports):
    with executor.coded(K5, on_report=reports.append):
        futures = [client.compute(numbered().shuffle("key", npartitions=n)) for n in (3, 4, 5)]
        shared = numbered().shuffle("row")
        both = dask.compute(shared, shared.assign(twice=shared.row * 2))
    for rows in [*client.gather(futures), *both]:
        check(rows)
    assert [report.method for report in reports] == ["coded"] * 4


def test_an_asynchronous_client_on_an_adaptive_cluster_with_no_workers(tmp_path, reports):
    load(0).to_parquet(tmp_path / "rows.parquet")

    async def main():
        options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with (
            LocalCluster(0, processes=False, asynchronous=True, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            cluster.adapt(minimum=0, maximum=2, interval="50ms")
            with executor.coded(on_report=reports.append):
                future = client.compute(dd.read_parquet(tmp_path).shuffle("key", npartitions=3))
            return await future

    assert sorted(asyncio.run(main()).row) == list(range(ROWS))
    assert [report.method for report in reports] == ["direct"]


def test_rows_that_do_not_fit_in_memory_go_to_disk(client):
    def squeeze(size):
        from executor.exchange import store

        store.budget = vars(store).setdefault("real_budget", store.budget)
        if size:
            store.budget = lambda worker: size

    client.run(squeeze, 9_000)
    try:
        for plan in (None, K5):
            with executor.coded(plan):
                check(numbered().shuffle("key").compute())
    finally:
        client.run(squeeze, None)
