"""Unchanged Dask queries inside `coded`, against Dask's own results."""

import contextvars
import os
import threading
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask import _expr

import executor
from executor.frames import hook
from tests.conftest import eventually
from tests.executor.data import FAST, K5


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    items = pd.DataFrame(
        {
            "order": chance.integers(300, size=2000),
            "price": chance.random(2000),
            "kind": chance.choice(list("abcdefg"), 2000),
            "unused": [chance.bytes(100).hex() for _ in range(2000)],
        }
    )
    orders = pd.DataFrame({"order": range(50, 350), "region": chance.integers(9, size=300)})
    dd.from_pandas(items, 6).to_parquet(folder / "items", compute_kwargs={"scheduler": "sync"})
    orders.to_csv(folder / "orders.csv", index=False)
    return dd.read_parquet(folder / "items"), dd.read_csv(folder / "orders.csv", blocksize=500)


@pytest.fixture
def coded(client, reports):
    return lambda plan=K5: executor.coded(plan, client=client, on_report=reports.append, fast=FAST)


def methods(reports):
    return sorted(report.method for report in reports)


def partitions(client, query):
    return client.gather(client.compute(query.to_delayed()))


QUERIES = {
    "outer": (lambda i, o: i.merge(o, on="order", how="outer", indicator=True), ["coded"]),
    "semi": (lambda i, o: i.merge(o, on="order", how="leftsemi"), ["coded"]),
    "index": (lambda i, o: i.merge(o, left_on="order", right_index=True, how="left"), ["coded"]),
    "set_index": (lambda i, o: i.set_index("order"), ["coded"]),
    "duplicates": (lambda i, o: i.drop_duplicates("order", keep="last"), ["coded"]),
    "tasks": (lambda i, o: i.shuffle("kind", shuffle_method="tasks"), ["tasks"]),
    "some partitions": (lambda i, o: i.shuffle("kind").partitions[[3, 0, 3]], ["coded"]),
    "loc": (lambda i, o: i.set_index("order").loc[100:120], ["coded"]),
    "head of a join": (lambda i, o: i.merge(o, on="order").head(900, compute=False), ["coded"]),
    "small table": (
        lambda i, o: i.merge(o.repartition(npartitions=1), on="order").shuffle("region"),
        ["coded"],
    ),
    "two shuffles": (
        lambda i, o: i.merge(o, on="order").groupby("region").price.median().to_frame(),
        ["coded", "direct"],
    ),
    "one side shuffled": (
        lambda i, o: i.merge(o.shuffle("region"), on="order"),
        ["coded", "coded"],
    ),
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_gives_dasks_partitions_and_order(name, client, tables, coded, reports):
    query, expected = QUERIES[name]
    theirs = partitions(client, query(*tables))
    with coded():
        ours = partitions(client, query(*tables))
    assert methods(reports) == expected
    for one, other in zip(ours, theirs, strict=True):
        pd.testing.assert_frame_equal(one, other, check_index_type=bool(len(one)))


def test_columns_and_filters_are_pushed_down(tables, coded, reports, tmp_path):
    items = tables[0].shuffle("order")
    with coded():
        items.to_parquet(tmp_path)
        few = items[items.kind == "a"][["price"]].compute()
    whole = pd.read_parquet(tmp_path)
    assert (len(whole), len(few)) == (2000, sum(whole.kind == "a"))
    assert reports[1].to_json()["value_bytes"] < reports[0].to_json()["value_bytes"] / 10


def test_optimising_runs_nothing(client, coded, reports, tmp_path):
    def load(number):
        (tmp_path / str(number)).touch()
        return pd.DataFrame({"key": range(9)})

    with coded():
        query = dd.from_map(load, range(3), meta={"key": int}).shuffle("key").optimize()
    assert (reports, os.listdir(tmp_path)) == ([], [])
    assert len(client.compute(query).result()) == 27
    assert methods(reports) == ["coded"]


def test_a_persisted_frame_is_sent_once(client, tables, coded, reports):
    held = client.persist(tables[0])
    with coded():
        size = held.shuffle("order").compute().memory_usage(deep=True).sum()
    (report,) = reports
    assert (report.method, report.to_json()["why"]) == ("direct", report.why)
    assert "held on the cluster" in repr(report)
    assert report.wire_bytes == pytest.approx(size * report.L_planned, rel=0.1)


def test_rows_that_differ_each_time_are_computed_once(tables, coded, reports):
    def draw(rows):
        return rows.assign(key=np.random.default_rng().integers(99, size=len(rows)))

    with coded():
        result = tables[0].map_partitions(draw).shuffle("key").compute()
    assert sorted(result.index) == list(range(2000))
    assert "replicas of a partition differ" in reports[0].why


def test_other_threads_and_later_queries_are_left_alone(tables, coded):
    def is_coded():
        return "coded" in tables[0].shuffle("order").optimize(fuse=False).expr.tree_repr().lower()

    original, elsewhere = _expr.optimize_until, []
    with pytest.raises(ZeroDivisionError), coded():  # noqa: PT012
        thread = threading.Thread(target=lambda: elsewhere.append(is_coded()))
        thread.start()
        thread.join()
        with coded():
            pass
        assert (is_coded(), elsewhere) == (True, [False])
        raise ZeroDivisionError
    assert not is_coded()
    assert _expr.optimize_until is original


def test_a_dask_that_has_changed_is_named(coded, monkeypatch):
    monkeypatch.setattr(hook.HashJoinP2P, "_parameters", ["left"])
    with pytest.raises(executor.RunFailed, match="cannot hook into Dask"), coded():
        pass


def test_errors_reach_the_query(client, tables, coded):
    broken = tables[0].map_partitions(lambda rows: 1 / 0, meta=tables[0]._meta)
    with coded(), pytest.raises(ZeroDivisionError):
        broken.shuffle("order").compute()
    with pytest.raises(executor.RunFailed, match="ZeroDivisionError"):
        executor.shuffle(broken, "order")


@pytest.mark.parametrize("plan", [None, K5], ids=["no plan", "plan"])
@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_local_scheduler_gives_the_same_rows(scheduler, plan, tables, coded, reports):
    query = tables[0].merge(tables[1], on="order").set_index("region")
    expected = query.compute()
    with coded(plan):
        pd.testing.assert_frame_equal(query.compute(scheduler=scheduler), expected)
    assert not reports


def test_a_query_has_the_same_names_each_time_and_prints_plainly(tables, coded):
    query = tables[0].merge(tables[1], on="order").shuffle("region")
    with coded():
        first = query.optimize()
        assert first.optimize()._name == first._name
    with coded():
        assert query.optimize()._name == first._name
    tree = first.expr.tree_repr()
    assert "Replicas" in tree
    assert max(map(len, tree.splitlines())) < 200


def test_one_call_switches_it_on_for_every_thread(client, tables, reports):
    def run():
        client.compute(tables[0].shuffle("order", shuffle_method="p2p")).result()

    executor.enable(on_report=reports.append)
    try:
        thread = threading.Thread(target=contextvars.copy_context().run, args=[run])
        thread.start()
        thread.join()
    finally:
        executor.disable()
    run()
    assert methods(reports) == ["direct"]


@pytest.mark.parametrize("source", ["from_map", "filecache", "orc", "mount"])
def test_only_a_source_known_to_be_local_is_read_twice(source, tmp_path, coded, reports, client):
    rows = pd.DataFrame({"key": range(50)})
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_orc(tmp_path / "rows.orc")
    cached = {"filecache": {"cache_storage": str(tmp_path / "cache")}}
    frame = {
        "from_map": lambda: dd.from_map(pd.read_parquet, [tmp_path / "rows.parquet"]),
        "filecache": lambda: dd.read_parquet(
            f"filecache::file://{tmp_path}/rows.parquet", storage_options=cached
        ),
        "orc": lambda: dd.read_orc(str(tmp_path / "rows.orc")),
        "mount": lambda: dd.read_parquet(tmp_path / "rows.parquet"),
    }[source]()
    client.run(pretend_mounts, "nfs4" if source == "mount" else None)
    try:
        with executor.coded(on_report=reports.append, link_rate="1mbit"):
            assert len(frame.shuffle("key", npartitions=2).compute()) == 50
    finally:
        client.run(pretend_mounts, None)
    assert "not known to be on the workers' own disks" in reports[0].why


def pretend_mounts(kind):
    import psutil

    real = vars(psutil).setdefault("real_disk_partitions", psutil.disk_partitions)

    def pretended(all):
        return [mount._replace(fstype=kind) for mount in real(all)]

    psutil.disk_partitions = pretended if kind else real


def test_a_cancelled_query_leaves_nothing(client, coded, reports, tmp_path):
    def load(number):
        (tmp_path / "begun").touch()
        time.sleep(0.2)
        return pd.DataFrame({"key": range(9)})

    with coded():
        future = client.compute(dd.from_map(load, range(24), meta={"key": int}).shuffle("key"))
    eventually((tmp_path / "begun").exists)
    future.cancel()
    eventually(lambda: not any(client.processing().values()))
    assert not reports
