"""Unchanged Dask queries inside `coded`, against Dask's own results."""

import os
import signal
import threading
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask import _expr
from distributed import get_worker

import design
import executor
from design import InputError
from executor.dataframe import hook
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
    "tasks": (lambda i, o: i.shuffle("kind", shuffle_method="tasks"), ["coded"]),
    "small table": (
        lambda i, o: i.merge(o.repartition(npartitions=1), on="order").shuffle("region"),
        ["coded"],
    ),
    "two shuffles": (
        lambda i, o: i.merge(o, on="order").groupby("region").price.median().to_frame(),
        ["coded", "p2p"],
    ),
    "one side shuffled": (
        lambda i, o: i.merge(o.shuffle("region"), on="order"),
        ["coded", "coded", "direct"],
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


def test_a_persisted_frame_is_left_to_p2p(client, tables, coded, reports):
    held = client.persist(tables[0])
    with coded():
        size = held.shuffle("order").compute().memory_usage(deep=True).sum()
    (report,) = reports
    assert (report.method, report.to_json()["why"]) == ("p2p", report.why)
    assert "held on the cluster" in repr(report)
    assert size < report.wire_bytes < 1.5 * size


def test_rows_that_differ_each_time_are_computed_once(tables, coded, reports):
    def draw(rows):
        return rows.assign(key=np.random.default_rng().integers(99, size=len(rows)))

    with coded():
        result = tables[0].map_partitions(draw).shuffle("key").compute()
    assert sorted(result.index) == list(range(2000))
    assert "computed once" in reports[0].why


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
    with coded(), pytest.raises(ZeroDivisionError, match=r"computing partition \d"):
        broken.shuffle("order").compute()
    with coded(), pytest.raises(InputError, match="must run on its cluster"):
        tables[0].shuffle("order").compute(scheduler="sync")


def test_a_plan_that_cannot_survive_a_death_is_replaced(client, reports):
    def load(number):
        if get_worker().name == "w5":
            os.kill(os.getpid(), signal.SIGKILL)
        return pd.DataFrame({"key": range(9)})

    frame, plan = (
        dd.from_map(load, range(5), meta={"key": int}),
        design.build(5, scheme="conventional", r=1),
    )
    with executor.coded(plan, on_report=reports.append):
        assert len(frame.shuffle("key").compute()) == 45
    assert "does not fit" in reports[0].why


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
