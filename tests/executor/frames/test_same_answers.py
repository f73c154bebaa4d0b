"""Queries on which a shuffle can go wrong, against Dask's own answers."""

import enum
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker

import executor
from tests.executor.data import K5

LEFT = pd.DataFrame({"key": np.arange(60) % 11, "day": np.arange(60) % 2, "x": np.arange(60)})
RIGHT = pd.DataFrame({"key": range(3, 15), "y": np.arange(12) / 2})


@pytest.fixture(params=[None, K5], ids=["no plan", "plan"])
def coded(request, client, reports):
    return lambda: executor.coded(request.param, on_report=reports.append)


def parts(frame, count=4):
    return dd.from_pandas(frame, count, sort=False).clear_divisions()


def partitions(client, query):
    return client.gather(client.compute(query.to_delayed()))


def lying(frame, **dtypes):
    """Its meta has other dtypes than its partitions."""
    return parts(frame).map_partitions(lambda rows: rows, meta=frame.astype(dtypes).iloc[:0])


def by_two(how):
    return parts(LEFT).groupby(["key", "day"]).agg(how, split_out=3)


QUERIES = {
    "categories on one side": lambda: (
        parts(LEFT).astype({"key": "category"}).merge(parts(RIGHT), on="key")
    ),
    "a key that is not the meta's": lambda: lying(LEFT, key=str).merge(
        lying(RIGHT.astype(float), key=str), on="key"
    ),
    "a column that is not the meta's": lambda: lying(LEFT, x=float).shuffle("key"),
    "two levels of index": lambda: by_two("sum").join(by_two("max"), rsuffix="_most"),
    "a level by name": lambda: parts(LEFT.set_index("key")).merge(parts(RIGHT), on="key"),
    "a column named as Dask's": lambda: parts(LEFT.assign(_partitions=7)).merge(
        parts(RIGHT), on="key", how="outer"
    ),
    "text keys": lambda: parts(LEFT.astype({"key": str})).shuffle(["key", "day"], npartitions=9),
    "on the index": lambda: parts(LEFT).shuffle(on_index=True),
    "by a series": lambda: (frame := parts(LEFT)).shuffle(frame.x % 3),
    "sorted": lambda: parts(LEFT).sort_values("key", ascending=False),
    "a range of the index": lambda: parts(LEFT[::-1]).set_index("x").loc[20:40],
    "a series": lambda: parts(LEFT).key.value_counts(split_out=3).to_frame(),
    "one output": lambda: parts(LEFT).shuffle("key", npartitions=1),
    "the head of two partitions": lambda: (
        parts(LEFT).merge(parts(RIGHT), on="key").head(30, npartitions=2, compute=False)
    ),
    "ordered categories that differ": lambda: (
        parts(LEFT).astype({"x": pd.CategoricalDtype(ordered=True)}).shuffle("key")
    ),
    "no rows": lambda: (frame := parts(LEFT))[frame.x < 0].merge(parts(RIGHT), on="key"),
    "three shuffles": lambda: (
        parts(LEFT).merge(parts(RIGHT), on="key").merge(parts(RIGHT), on="key").set_index("x")
    ),
}


@pytest.mark.parametrize("name", QUERIES)
def test_the_partitions_are_dasks(name, client, coded, reports):
    theirs = partitions(client, QUERIES[name]())
    with coded():
        ours = partitions(client, QUERIES[name]())
    assert reports
    assert {report.method for report in reports} <= {"coded", "direct"}
    for one, other in zip(ours, theirs, strict=True):
        if len(other):
            pd.testing.assert_frame_equal(one, other, check_categorical=False)
        assert one.shape == other.shape


def with_ids(rows):
    return rows.assign(id=[uuid.uuid4().hex for _ in range(len(rows))])


def test_a_random_step_with_two_users_runs_once(coded):
    rows = parts(LEFT).map_partitions(with_ids)
    is_first = rows.id < "8"
    with coded():
        assert len(rows[["id", "x"]].merge(rows[["id", "day"]], on="id").compute()) == len(LEFT)
        assert len(rows.merge(rows, on="id").compute()) == len(LEFT)
        train, test = dask.compute(rows[is_first].shuffle("key"), rows[~is_first])
    assert sorted([*train.x, *test.x]) == list(LEFT.x)


def test_a_random_task_that_feeds_several_partitions_runs_once(coded):
    drawn = parts(LEFT, 2).map_partitions(lambda rows: rows.sample(frac=1))
    table = parts(RIGHT, 1).map_partitions(lambda rows: rows.assign(id=uuid.uuid4().hex))
    pieces = [dask.delayed(with_ids)(LEFT)]
    with coded():
        assert sorted(drawn.repartition(npartitions=6).shuffle("key").compute().x) == list(LEFT.x)
        assert parts(LEFT).merge(table, on="key").shuffle("x").compute().id.nunique() == 1
        one, other = (dd.from_delayed(some, with_ids(LEFT)) for some in (pieces, pieces * 2))
        one, other = dask.compute(one.shuffle("key", npartitions=3), other)
    assert set(one.id) == set(other.id)


class Size(enum.Enum):
    SMALL = 0
    LARGE = 1


@pytest.mark.parametrize("make", [lambda n: Size(n % 2), lambda n: {"z": n, "a": {"y": 0, "b": 1}}])
def test_objects_come_back_as_they_were(make, coded, reports):
    frame = parts(LEFT)
    with coded():
        rows = (
            frame.assign(extra=frame.x.map(make, meta=("extra", object))).shuffle("key").compute()
        )
    assert list(map(repr, rows.extra)) == [repr(make(n)) for n in rows.x]
    assert reports[0].method in ("coded", "direct")


class Labelled(pd.DataFrame):
    _metadata = ["label"]  # noqa: RUF012

    @property
    def _constructor(self):
        return Labelled


def test_attrs_and_subclasses_survive(client, coded, reports):
    def labelled(number):
        rows = Labelled(LEFT)
        rows.label = "mine"
        rows.attrs["unit"] = "kg"
        return rows

    frame = dd.from_map(labelled, range(3), enforce_metadata=False)
    with coded():
        by_tasks = partitions(client, frame.shuffle("key", shuffle_method="tasks"))
    for rows in [*by_tasks, *partitions(client, executor.shuffle(frame, "key", npartitions=2))]:
        assert (type(rows).__name__, rows.attrs) == ("Labelled", {"unit": "kg"})
    assert rows.label == "mine"
    assert [report.method for report in reports] == ["tasks"]


def test_retries_and_workers_hold_for_every_step(client, coded, tmp_path):
    def load(number):
        if not (tried := tmp_path / str(number)).exists():
            tried.touch()
            raise OSError("once")
        return LEFT.assign(mapper=get_worker().name)

    def noted(rows):
        return rows.assign(reducer=get_worker().name)

    meta = LEFT.assign(mapper="")
    query = dd.from_map(load, range(6), meta=meta).shuffle("key")
    query = query.map_partitions(noted, meta=meta.assign(reducer=""))
    with coded():
        rows = client.compute(query, retries=1, workers=["w2", "w4"]).result()
    assert len(rows) == 6 * len(LEFT)
    assert {*rows.mapper, *rows.reducer} <= {"w2", "w4"}


def test_a_long_chain_of_joins_can_be_optimised(client):
    """Anything that followed every path through this query would never finish."""
    keys = pd.DataFrame({"key": range(6)})
    frame = dd.from_pandas(keys, 2)
    for number in range(16):
        other = dd.from_pandas(keys.rename(columns={"key": f"k{number}"}), 2)
        frame = frame.merge(other, left_on="key", right_on=f"k{number}")
        frame = frame.map_partitions(lambda rows: rows[["key"]], meta=keys)
    with executor.coded():
        assert sorted(frame.optimize().persist().compute().key) == list(range(6))
