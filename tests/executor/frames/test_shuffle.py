"""The coded shuffle of a DataFrame, against Dask's own."""

import datetime
import os
import signal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.dispatch import concat

import design
import executor
from design import InputError
from tests.conftest import eventually
from tests.executor.data import FAST, K5


def table(rows=600):
    chance = np.random.default_rng(0)

    def some(values, dtype=None):
        return pd.Series([values[n] for n in chance.integers(len(values), size=rows)], dtype=dtype)

    days = [*pd.date_range("2024-01-01", periods=9, tz="Europe/Paris"), pd.NaT]
    return pd.DataFrame(
        {
            "row": range(rows),
            "name": some(["ann", "bo", "", "é", "😀", None, "x", "y"]),
            "kind": some(["a", "b", "c", "d", "e", None], "category"),
            "when": some(days),
            "count": some([1, 2, 3, 2**60, None], "Int64"),
            "level": some([0.0, -0.0, 1.5, 2.5, np.nan]),
            "flag": some([True, False]),
        }
    )


@pytest.fixture
def shuffle(client):
    """The partitions of the coded shuffle, computed."""

    def shuffle(frame, on, **options):
        result = executor.shuffle(frame, on, plan=K5, client=client, fast=FAST, **options)
        return client.gather(client.compute(result.to_delayed()))

    return shuffle


def in_order(frame):
    return frame.sort_values("row")


@pytest.mark.parametrize("on", ["kind", ["when", "name"]], ids=str)
def test_the_rows_are_those_of_dasks_shuffle(on, shuffle, tmp_path):
    whole = table()
    for number, rows in enumerate([whole[:250], whole[:0], whole[250:251], whole[251:]]):
        rows.to_parquet(tmp_path / f"{number}.parquet")
    frame = dd.read_parquet(tmp_path)
    parts = shuffle(frame, on)
    theirs = frame.shuffle(on, shuffle_method="tasks").compute(scheduler="sync")
    pd.testing.assert_frame_equal(
        in_order(concat(parts)), in_order(theirs), check_categorical=False
    )
    groups = [part.groupby(on, dropna=False, observed=True).ngroups for part in parts]
    assert sum(groups) == whole.groupby(on, dropna=False, observed=True).ngroups > max(groups)


def test_csv_whose_partitions_have_different_categories(shuffle, tmp_path):
    table(3000).sort_values("kind").to_csv(tmp_path / "t.csv", index=False)
    frame = dd.read_csv(
        tmp_path / "t.csv", blocksize=9000, dtype={"kind": "category", "count": "Int64"}
    )
    reports = []
    parts = shuffle(
        frame[frame.row > 5], "kind", on_report=reports.append, transport="relay", rounds=3
    )
    counts = [part.kind.astype(object).fillna("none").value_counts() for part in parts]
    expected = table(3000)[6:].kind.astype(object).fillna("none").value_counts()
    assert sorted(pd.concat(counts).items()) == sorted(expected.items())
    assert {str(part.kind.dtype) for part in parts} == {"category"}
    assert reports[0].to_json()["rounds"] == 3


def test_two_shuffled_frames_merge_partition_by_partition(shuffle):
    left = pd.DataFrame({"key": range(50), 7: range(50)})
    right = pd.DataFrame({"value": range(50)}, pd.Index(np.arange(50.0), name="key"))
    pairs = zip(*(shuffle(dd.from_pandas(side, 4), "key") for side in (left, right)), strict=True)
    merged = pd.concat(a.merge(b.reset_index().astype(int), on="key") for a, b in pairs)
    assert sorted(merged["value"]) == sorted(merged[7]) == list(range(50))


def test_frames_shuffled_with_no_plan_line_up(client, tmp_path):
    """One is large enough to be planned for, and the other is sent straight from memory."""
    keys = np.random.default_rng(0).integers(10**9, size=400_000)
    dd.from_pandas(pd.DataFrame({"key": keys}), 5).to_parquet(tmp_path)
    few = dd.from_pandas(pd.DataFrame({"key": np.unique(keys)[:500].astype(float)}), 2).persist()
    left, right = (executor.shuffle(side, "key") for side in (dd.read_parquet(tmp_path), few))
    assert left.npartitions == right.npartitions == 5
    met = dd.map_partitions(lambda a, b: b[b.key.isin(a.key)], left, right, align_dataframes=False)
    assert len(met.compute()) == 500


@pytest.mark.parametrize("origin", ["cumulative", "shuffled", "empty"])
def test_frames_that_no_mapper_can_compute_alone(origin, client, shuffle):
    frame = dd.from_pandas(table(), 3)
    with client.as_current():
        if origin == "cumulative":
            frame = dd.from_pandas(table(), 12)
            frame = frame.assign(row=(frame.row * 0 + 1).cumsum() - 1)
        elif origin == "shuffled":
            frame = frame.shuffle("flag", shuffle_method="p2p")
        else:
            frame = frame[frame.row < 0]
        parts = shuffle(frame, "name")
    assert sorted(pd.concat(parts).row) == list(range(0 if origin == "empty" else 600))
    assert {tuple(part.columns) for part in parts} == {tuple(table().columns)}


def test_a_persisted_frame_moves_once_and_is_counted(client, shuffle, reports):
    whole = pd.DataFrame(np.random.default_rng(0).integers(2**63, size=(40_000, 3)))
    parts = shuffle(
        client.persist(dd.from_pandas(whole, 5)), 0, npartitions=5, on_report=reports.append
    )
    pd.testing.assert_frame_equal(pd.concat(parts).sort_index(), whole)
    (report,) = reports
    assert report.method == "direct"
    assert report.wire_bytes == pytest.approx(4 / 5 * 40_000 * (3 * 8 + 4), rel=0.05)


def test_shuffles_follow_each_other(client, shuffle):
    first = executor.shuffle(dd.from_pandas(table(), 4), "name", plan=K5, fast=FAST)
    parts = shuffle(first, "level", npartitions=7, ignore_index=True)
    assert [list(part.index) for part in parts] == [list(range(len(part))) for part in parts]
    assert len(parts) == 7
    assert sorted(pd.concat(parts).row) == list(range(600))


def test_partitions_are_not_taken_on_the_metas_word(shuffle, tmp_path):
    (tmp_path / "0.csv").write_text("id,units,cents\n1,1,100\n")
    (tmp_path / "1.csv").write_text("id,cents,units\n2,200,2\n")
    rows = pd.concat(shuffle(dd.read_csv(tmp_path / "*.csv"), "id"))
    assert sorted(rows.to_numpy().tolist()) == [[1, 1, 100], [2, 2, 200]]


@pytest.mark.parametrize(
    "plan", [K5, design.build(5, scheme="conventional", r=1)], ids=["K5", "r=1"]
)
def test_replicas_that_differ_in_one_row_are_caught(plan, client, reports):
    def load(number):
        return pd.DataFrame({"key": range(500), "note": [0] * 499 + [os.getpid() * number]})

    frame = dd.from_map(load, range(2))
    rows = executor.shuffle(frame, "key", plan=plan, on_report=reports.append).compute()
    assert (len(rows), rows.note.nunique()) == (1000, 2)
    assert reports[0].method == "direct"
    assert "replicas of a partition differ" in reports[0].why


def test_a_result_is_computed_again_after_its_worker_dies(client, cluster):
    result = executor.shuffle(dd.from_pandas(table(), 4), "row", plan=K5, fast=FAST)
    cluster.signal(1, signal.SIGKILL)
    eventually(lambda: len(client.nthreads()) == 4)
    assert sorted(result.compute().row) == list(range(600))


def test_objects_stay_what_they_are(shuffle, tmp_path):
    table().assign(tags=[["a", "b"][: n % 3] for n in range(600)]).to_parquet(tmp_path / "t")
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.read_parquet(tmp_path / "t").dropna(subset="when")[["row", "tags", "when"]]
    frame = frame.assign(day=frame.when.dt.date, time=frame.when.dt.time)
    for on in ("day", "time"):
        ours = in_order(pd.concat(shuffle(frame, on)))
        pd.testing.assert_frame_equal(ours, frame.compute(scheduler="sync"))
    assert {type(day) for day in ours.day} == {datetime.date}
    odd = pd.concat(shuffle(frame.assign(odd=frame.row.map(range, meta=("odd", object))), "row"))
    assert list(odd.odd) == list(map(range, odd.row))


def test_mistakes_are_named(shuffle):
    with pytest.raises(InputError, match="got 'nmae'"):
        shuffle(dd.from_pandas(table(), 2), "nmae")
    with pytest.raises(InputError, match="must be a Dask DataFrame; got DataFrame"):
        shuffle(table(), "name")
