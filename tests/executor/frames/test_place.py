"""Placed frames, and files that only some workers have."""

import gc
import os
import signal
from contextlib import suppress

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed.active_memory_manager import ActiveMemoryManagerExtension, ReduceReplicas

import design
import executor
from design.planner import Cluster, Node
from executor.files.client.cutting import mapped_shares
from executor.frames.client.choice import placement_on
from executor.frames.client.fitting import HeldPartition, cut, fit
from executor.planning.assignment import MeasuredCluster
from executor.planning.measuring import Measurement
from executor.planning.workers import WorkerInfo, wait_for_workers
from tests.conftest import eventually
from tests.executor.data import FAST, K5

ROWS = pd.DataFrame(np.random.default_rng(0).integers(10**4, size=(60_000, 3)), columns=[*"abc"])


@pytest.fixture
def cluster(forked_cluster):
    return forked_cluster


def length(pieces):
    return sum(piece.stop - piece.start for piece in pieces)


def copies(client):
    return sum("coded-copy" in str(key) for keys in client.has_what().values() for key in keys)


@pytest.fixture
def place(client, reports):
    return lambda: executor.place(dd.from_pandas(ROWS, 5), K5, fast=FAST, on_report=reports.append)


def test_later_shuffles_cost_only_the_plans_load(client, place, reports):
    placed = place()
    pd.testing.assert_frame_equal(placed.compute(), ROWS)
    assert placed.divisions == dd.from_pandas(ROWS, 5).divisions
    client.run_on_scheduler(drop_replicas)
    small = pd.DataFrame({"a": range(0, 10**4, 50), "d": range(200)})
    options = {"on_report": reports.append}
    with executor.coded(**options):
        joined = placed.merge(dd.from_pandas(small, 1), on="a", how="left")
        by_b = joined[joined.c > 9].shuffle("b", npartitions=6).compute()
    assert len(by_b) == sum(ROWS.c > 9)
    assert by_b.d.sum() == ROWS[ROWS.c > 9].merge(small).d.sum()
    assert len(executor.shuffle(placed, "c", npartitions=6, **options)) == len(ROWS)
    for report in reports[1:]:
        assert (report.method, report.L_planned) == ("coded", K5.load)
        assert report.L_measured == pytest.approx(float(K5.load), rel=0.15), report
        assert report.wire_bytes < 1.2 * K5.uncoded_load * report.to_json()["value_bytes"]


def drop_replicas(dask_scheduler):
    ActiveMemoryManagerExtension(
        dask_scheduler, {ReduceReplicas()}, register=False, start=False
    ).run_once()


def test_copies_last_as_long_as_the_frame_or_a_query_on_it(client, place):
    placed = place()
    assert copies(client) >= 5 * K5.computation_load
    with executor.coded():
        future = client.compute(placed.shuffle("a"))
    del placed
    gc.collect()
    assert len(future.result()) == len(ROWS)
    eventually(lambda: not copies(client))


def test_a_placed_frame_survives_a_worker(client, cluster, place):
    placed = place()
    cluster.signal(1, signal.SIGKILL)
    eventually(lambda: len(client.nthreads()) == 4)
    pd.testing.assert_frame_equal(executor.shuffle(placed, "a").compute().sort_index(), ROWS)


def test_lost_copies_are_made_from_the_others_and_not_drawn_again(client, cluster):
    def draw(number):
        return pd.DataFrame({"a": np.random.default_rng().integers(10**9, size=100)})

    placed = executor.place(dd.from_map(draw, range(6)), K5, fast=FAST)
    before, count = placed.compute(), copies(client)
    cluster.signal(1, signal.SIGKILL)
    eventually(lambda: len(client.nthreads()) == 4 and copies(client) == count)
    pd.testing.assert_frame_equal(placed.compute(), before)


def test_a_result_outlives_its_placed_frame_and_a_worker(client, cluster, place):
    result = executor.shuffle(place(), "a")
    gc.collect()
    eventually(lambda: not copies(client))
    cluster.signal(1, signal.SIGKILL)
    eventually(lambda: len(client.nthreads()) == 4)
    pd.testing.assert_frame_equal(result.compute().sort_index(), ROWS)


class DiesWhenSent(pd.DataFrame):
    """The first partition to be pickled for its copies kills the worker that has it."""

    def __reduce__(self):
        with suppress(FileNotFoundError):
            os.remove(self.attrs["fuse"])
            os.kill(os.getpid(), signal.SIGKILL)
        return pd.DataFrame(self).__reduce__()

    @property
    def _constructor(self):
        return DiesWhenSent


def test_placing_outlives_a_worker(client, tmp_path):
    def load(number):
        part = DiesWhenSent(ROWS.iloc[number::5])
        part.attrs["fuse"] = str(tmp_path / "fuse")
        return part

    (tmp_path / "fuse").touch()
    frame = dd.from_map(load, range(5), meta=ROWS.iloc[:0], enforce_metadata=False)
    placed = executor.place(frame, design.build(4, scheme="conventional", r=2))
    assert len(client.nthreads()) == 4
    assert executor.shuffle(placed, "a").compute().sort_index().equals(ROWS)


def test_copies_are_limited_to_what_fits_in_memory():
    nodes = tuple(Node(f"w{n}", speed=1e7, memory=10**9) for n in range(6))
    workers = {node.name: WorkerInfo(node.name, node.name) for node in nodes}
    slow = MeasuredCluster(Cluster(nodes, "shared", 1e6), workers, ("multicast",), Measurement())
    ample, tight = (placement_on(slow, [], n, 12) for n in (10**8, 8 * 10**8))
    assert ample.plan.load == 0
    assert tight.plan.computation_load > 2
    assert max(mapped_shares(tight.plan).values()) <= 3 / 8


@pytest.fixture
def private(client, tmp_path):
    """A folder in which each worker finds only its own files, through its working directory."""

    def hold(folder, files):
        (folder / "data").mkdir(parents=True)
        for name in files:
            os.link(tmp_path / "all" / "data" / name, folder / "data" / name)

    dd.from_pandas(ROWS, 10).to_parquet(tmp_path / "all" / "data")
    names = [f"part.{n}.parquet" for n in range(10)]
    before = client.run(os.getcwd), os.getcwd()
    for number, worker in enumerate(before[0]):
        hold(tmp_path / str(number), [name for n, name in enumerate(names) if (n - number) % 5 < 3])
        client.run(os.chdir, tmp_path / str(number), workers=[worker])
    os.chdir(tmp_path / "all")
    yield "/proc/self/cwd/data"
    os.chdir(before[1])
    for worker, folder in before[0].items():
        client.run(os.chdir, folder, workers=[worker])


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux")
def test_files_on_private_disks_are_read_where_they_are(private, reports):
    frame, plan = dd.read_parquet(private), design.build(5, scheme="conventional", r=2)
    for given in (None, plan):
        with executor.coded(given, on_report=reports.append):
            assert list(frame[["a"]].set_index("a").compute().index) == sorted(ROWS.a)
    assert [report.method for report in reports] == ["direct", "coded"]


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux")
def test_on_slow_links_the_planner_uses_the_copies_of_files(private, reports, monkeypatch):
    async def with_slow_links(client, settings):
        workers = {worker.name: worker for worker in (await wait_for_workers(client, 1)).running}
        nodes = tuple(Node(name, speed=1e7) for name in sorted(workers))
        return MeasuredCluster(
            Cluster(nodes, "switched", 1e4), workers, ("unicast",), Measurement()
        )

    monkeypatch.setattr("executor.frames.client.choice.describe", with_slow_links)
    monkeypatch.setattr("executor.frames.client.choice.SMALL", 0)
    with executor.coded(on_report=reports.append, patience=float("inf")):
        rows = dd.read_parquet(private).shuffle("a").compute()
    pd.testing.assert_frame_equal(rows.sort_index(), ROWS)
    (report,) = reports
    assert report.method in ("coded", "uncoded"), report.why
    assert report.L_planned < 0.5  # with one copy of each file, 0.8 of the rows would move


def test_a_private_file_is_read_by_its_worker_after_a_restart(client, cluster, tmp_path):
    """Of the workers' folders, only those of w1 and of its successor have the file."""
    ROWS.to_parquet(tmp_path / "only.parquet")
    folders, home = client.run(os.getcwd), os.getcwd()
    names = client.run(lambda dask_worker: dask_worker.name)
    others = [address for address, name in names.items() if name != "w1"]
    os.link(tmp_path / "only.parquet", cluster.folder / "only.parquet")
    (tmp_path / "empty").mkdir()
    client.run(os.chdir, tmp_path / "empty", workers=others)
    os.chdir(tmp_path)
    try:
        with executor.coded():
            query = dd.read_parquet("/proc/self/cwd/only.parquet").optimize()
        cluster.signal(1, signal.SIGKILL)
        eventually(lambda: len(client.nthreads()) == 4)
        future = client.compute(query)
        cluster.start_workers([1])
        assert len(future.result()) == len(ROWS)
    finally:
        os.chdir(home)
        (cluster.folder / "only.parquet").unlink()
        for worker in others:
            client.run(os.chdir, folders[worker], workers=[worker])


def test_partitions_are_levelled_over_the_batches_that_can_read_them():
    workers = {server.name: server.name for server in K5.servers}
    mappers = [frozenset(batch.mappers) for batch in K5.batches]
    partitions = [
        HeldPartition((0, n), 6000, mappers[-n] | mappers[1 - n]) for n in range(len(mappers))
    ]
    batches = fit([partitions], K5, workers)
    assert list(map(length, batches)) == pytest.approx([6000] * len(mappers), rel=0.02)
    for needed, pieces in zip(mappers, batches, strict=True):
        assert all(needed <= partitions[piece.partition[1]].holders for piece in pieces)
    assert fit([[HeldPartition((0, 0), 1, frozenset(["f1"]))]], K5, workers) is None


def test_no_batch_gets_a_sliver_of_a_partition():
    sizes = np.random.default_rng(0).integers(10_000, 10_050, 2 * len(K5.batches))
    partitions = [HeldPartition((0, n), int(size), frozenset()) for n, size in enumerate(sizes)]
    assert [[piece.stop - piece.start for piece in pieces] for pieces in cut(partitions, K5)] == (
        sizes.reshape(-1, 2).tolist()
    )
    assert list(map(length, cut([HeldPartition((0, 0), 6000, frozenset())], K5))) == [1000] * 6
