"""Shuffles whose workers are slow, lost, late or overloaded. Every row is counted."""

import ctypes
import random
import signal
import time
from collections import Counter

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker, wait
from distributed.core import Status

import executor
from tests.conftest import eventually
from tests.executor.data import K5

ROWS, PARTITIONS = 300, 12
META = pd.DataFrame({"row": [0], "key": 0}).iloc[:0]
#: Silent workers are passed over after a fifth of this, or four heartbeats.
SOON = {"dead_after": 10}


@pytest.fixture
def cluster(forked_cluster):
    return forked_cluster


class Log:
    """Which worker began which step. A step that is held waits until it is let go."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "log").touch()

    def __dask_tokenize__(self):
        return str(self._folder)

    def begin(self, step):
        with open(self._folder / "log", "a") as file:
            print(step, get_worker().name, file=file)
        while (self._folder / step).exists():
            time.sleep(0.01)

    def hold(self, step):
        (self._folder / step).touch()

    def let_go(self, step):
        (self._folder / step).unlink()

    def workers(self, step=""):
        lines = (self._folder / "log").read_text().splitlines()
        return [line.split()[1] for line in lines if line.startswith(step)]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def load(number, log, seconds=0.0):
    log.begin("input")
    time.sleep(seconds)
    rows = np.arange(ROWS) + number * ROWS
    return pd.DataFrame({"row": rows, "key": rows * 7 % 1001})


def numbered(log, seconds=0.0):
    return dd.from_map(load, range(PARTITIONS), args=[log, seconds], meta=META)


def worked_on(frame, log, step="output", seconds=0.0):
    def work(rows):
        log.begin(step)
        time.sleep(seconds)
        return rows

    return frame.map_partitions(work, meta=frame._meta)


def check(rows):
    assert sorted(rows.row) == list(range(ROWS * PARTITIONS))


class Events:
    def __init__(self, cluster, client):
        self._cluster = cluster
        self._client = client
        workers = client.scheduler_info(n_workers=-1)["workers"]
        self.addresses = {worker["name"]: address for address, worker in workers.items()}

    def kill(self, name):
        self._cluster.stop(int(name[1:]))

    def freeze(self, name):
        self._cluster.signal(int(name[1:]), signal.SIGSTOP)

    def thaw(self, name):
        if int(name[1:]) in self._cluster.processes:
            self._cluster.signal(int(name[1:]), signal.SIGCONT)

    def retire(self, name):
        """Odd ones go by name, as when a cluster scales down."""
        self._client.retire_workers([name if int(name[1:]) % 2 else self.addresses[name]])
        self.kill(name)  # as its provider would

    def pause(self, name):
        def pause(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = False
            dask_worker.status = Status.paused

        self._client.run(pause, workers=[self.addresses[name]])

    def resume_all(self):
        def resume(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = 0.8

        eventually(lambda: len(self._client.nthreads()) == len(self._cluster.processes) - 1)
        self._client.run(resume)

    def are_all_running(self):
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        return all(worker["status"] == "running" for worker in workers)


@pytest.fixture
def events(cluster, client):
    made = Events(cluster, client)
    yield made
    for name in made.addresses:
        made.thaw(name)
    made.resume_all()
    eventually(made.are_all_running)


def seeded_cases():
    """Each event strikes once in each phase, and once with each kind of input."""
    inputs = ["no plan", "plan", "placed"]
    for shift, event in enumerate(["kill", "freeze", "retire", "pause"]):
        for number, phase in enumerate(["input", "middle", "output"]):
            yield event, phase, inputs[(number + shift) % 3], 0


@pytest.mark.parametrize(("event", "phase", "kind", "seed"), list(seeded_cases()))
def test_an_event_in_any_phase_changes_no_row(event, phase, kind, seed, client, events, log):
    chance = random.Random(f"{event} {phase} {seed}")
    frame = numbered(log)
    if kind == "placed":
        frame = executor.place(frame, K5)
    before = len(log.workers(phase))
    frame = worked_on(frame, log, "input_step", 0.03).shuffle("key")
    frame = worked_on(frame, log, "middle", 0.03).shuffle("row")
    with executor.coded(K5 if kind == "plan" else None, **SOON):
        future = client.compute(worked_on(frame, log, "output", 0.1))
    begun = before + chance.randint(2, PARTITIONS // 2)
    eventually(lambda: len(log.workers(phase)) >= begun)
    getattr(events, event)(log.workers(phase)[-1])
    check(future.result(60))


def struck_while_reducing(client, log, frame, strike, plan=None, **options):
    """The name of the worker that was struck, and the shuffle's report."""
    reports = []
    log.hold("output")
    with executor.coded(plan, on_report=reports.append, **options):
        future = client.compute(worked_on(frame.shuffle("key"), log))
    eventually(lambda: len(log.workers("output")) >= 3)
    mappers = log.workers("input") or log.workers("output")
    name = next(name for name in log.workers("output") if name in mappers)
    strike(name)
    log.let_go("output")
    check(future.result(60))
    return name, reports[-1]


@pytest.mark.parametrize("event", ["kill", "freeze"])
def test_only_the_lost_workers_inputs_are_computed_again(event, client, events, log):
    strike = getattr(events, event)
    name, report = struck_while_reducing(client, log, numbered(log, 0.02), strike, **SOON)
    inputs = log.workers("input")
    assert len(inputs) == PARTITIONS + inputs.count(name)
    facts = report.to_json()
    assert name in facts["lost" if event == "kill" else "passed_over"]
    assert events.addresses[name] in str(report)


@pytest.mark.parametrize("kind", ["plan", "placed"])
def test_copies_stand_in_for_a_dead_workers_rows(kind, client, events, log):
    counts = []

    def kill(name):
        counts.append(len(log.workers("input")))
        events.kill(name)

    frame = executor.place(numbered(log), K5) if kind == "placed" else numbered(log)
    struck_while_reducing(client, log, worked_on(frame, log, "input_step"), kill, K5)
    assert counts == [len(log.workers("input"))]


def test_a_lost_copy_is_made_again_on_a_worker_that_has_none(client, events, log):
    placed = executor.place(numbered(log), K5)
    copies = placed.expr.placement.copies

    def holders(keys):
        who_has = client.sync(client.scheduler.who_has, keys=keys)
        return {worker for key in keys for worker in who_has[key]} - {events.addresses["w1"]}

    def has_only_copies():
        held = [key for keys in client.has_what().values() for key in keys]
        return all("coded-copy" in str(key) for key in held)

    # Until the scheduler hears that `place` has let go of its input, it would compute that again.
    eventually(has_only_copies)
    events.kill("w1")
    eventually(lambda: all(len(holders(keys)) == min(len(keys), 4) for keys in copies))
    assert len(log.workers("input")) == PARTITIONS


def test_a_retirement_computes_nothing_again(client, events, log, reports):
    with executor.coded(on_report=reports.append):
        frame = numbered(log, 0.02).shuffle("key", npartitions=30)
        future = client.compute(worked_on(frame, log, seconds=0.15))
    eventually(lambda: log.workers("output"))
    retired = list(dict.fromkeys(log.workers("input")))[:2]
    for name in retired:
        events.retire(name)
    check(future.result(60))
    assert (len(log.workers("input")), len(log.workers("output"))) == (PARTITIONS, 30)
    assert reports[0].lost == []
    assert retired[0] in reports[0].to_json()["passed_over"]


def test_a_loss_in_a_second_shuffle_does_not_redo_the_first(client, events, log):
    frame = numbered(log, 0.02).shuffle("row")
    name, _ = struck_while_reducing(client, log, frame, events.kill)
    inputs = log.workers("input")
    assert len(inputs) == PARTITIONS + inputs.count(name)


def test_a_worker_that_joins_takes_outputs(client, cluster, events, log):
    events.kill("w5")
    eventually(lambda: len(client.nthreads()) == 4)
    log.hold("output")
    with executor.coded():
        future = client.compute(worked_on(numbered(log).shuffle("key"), log))
    eventually(lambda: log.workers("output"))
    cluster.start_workers([5])
    eventually(lambda: "w5" in log.workers("output"))
    log.let_go("output")
    check(future.result(60))
    assert len(log.workers("output")) == PARTITIONS


def test_a_slow_worker_keeps_only_the_output_that_it_has_begun(client, log, reports):
    def work(rows):
        log.begin("output")
        if get_worker().name == "w1":
            eventually(lambda: len(log.workers("output")) == 30)
            time.sleep(0.5)
        return rows

    with executor.coded(on_report=reports.append):
        check(
            numbered(log).shuffle("key", npartitions=30).map_partitions(work, meta=META).compute()
        )
    assert log.workers("output").count("w1") <= 1
    assert "w1" in reports[0].to_json()["passed_over"]


def test_a_worker_that_maps_slowly_gets_no_outputs(client, log, reports):
    def work(rows):
        time.sleep(2 if get_worker().name == "w1" else 0.05)
        return rows

    with executor.coded(on_report=reports.append):
        check(
            worked_on(numbered(log).map_partitions(work, meta=META).shuffle("key"), log).compute()
        )
    assert "w1" not in log.workers("output")
    assert "w1" in reports[0].to_json()["passed_over"]


def test_a_placed_frame_does_not_wait_for_a_slow_mapper(client, log, reports):
    def work(rows):
        log.begin("mapped")
        time.sleep(1.5 if get_worker().name == "w1" else 0)
        return rows

    placed = executor.place(numbered(log), K5)
    with executor.coded(on_report=reports.append):
        check(placed.map_partitions(work, meta=META).shuffle("key").compute())
    assert "its plan did not run" in reports[0].why
    assert log.workers("mapped").count("w1") < 6  # its share of the plan is at least that


def test_a_task_that_holds_the_gil_finishes_and_costs_no_worker(client, events, log):
    def hold_gil(rows):
        if (rows.row == 0).any():
            log.begin("silence")
            ctypes.PyDLL(None).sleep(4)
        return rows

    with executor.coded(dead_after=10):
        check(numbered(log).shuffle("key").map_partitions(hold_gil, meta=META).compute())
    assert len(log.workers("silence")) <= 2
    eventually(events.are_all_running)
    assert len(client.nthreads()) == 5


def test_a_frozen_worker_with_scattered_input_is_waited_for(client, events, log):
    parts = [
        META.reindex(range(ROWS)).assign(row=range(n, ROWS * PARTITIONS, PARTITIONS), key=n)
        for n in range(PARTITIONS)
    ]
    scattered = client.scatter(parts, workers=[events.addresses["w1"]])

    def freeze_for_a_while(name):
        events.freeze("w1")
        eventually(lambda: not events.are_all_running())
        events.thaw("w1")

    frame = dd.from_delayed(scattered, meta=META, verify_meta=False)
    struck_while_reducing(client, log, frame, freeze_for_a_while, **SOON)


def test_outputs_never_mix_two_versions_of_a_changed_input(client, events, log, tmp_path):
    def stamped(rows):
        return rows.assign(batch=rows.row // ROWS, version=int((tmp_path / "version").read_text()))

    (tmp_path / "version").write_text("1")
    meta = META.assign(batch=0, version=0)
    with executor.coded():
        frame = numbered(log, 0.02).map_partitions(stamped, meta=meta).shuffle("key")
        result = client.persist(worked_on(frame, log))
    wait(result)
    (tmp_path / "version").write_text("2")
    events.kill(log.workers("output")[0])
    eventually(lambda: len(log.workers("input")) > PARTITIONS)
    wait(result)
    rows = result.compute()
    check(rows)
    assert rows.groupby("batch").version.nunique().max() == 1


def test_both_sides_of_a_join_get_one_version_of_a_random_step(client, events, log):
    def with_ids(rows):
        return rows.assign(key=np.random.default_rng().integers(2**62, size=len(rows)))

    frame = numbered(log).map_partitions(with_ids, meta=META)
    right = frame.rename(columns={"row": "other"}).repartition(npartitions=5)
    log.hold("output")
    with executor.coded():
        future = client.compute(worked_on(frame.merge(right, on="key", broadcast=False), log))
    eventually(lambda: log.workers("output"))
    events.kill(log.workers("input")[0])
    log.let_go("output")
    rows = future.result(60)
    check(rows)
    assert rows.row.equals(rows.other)


def skewed(log):
    """Outputs 0, 1 and 2 of twenty have a quarter of the rows each."""
    candidates = pd.DataFrame({"key": range(1000)})
    outputs = pd.util.hash_pandas_object(candidates, index=False) % 20
    common = np.array([outputs.eq(output).idxmax() for output in range(3)])

    def skew(rows):
        return rows.assign(key=rows.key.where(rows.row % 4 == 3, common[rows.row % 4 % 3]))

    return numbered(log).map_partitions(skew, meta=META).shuffle("key", npartitions=20)


def test_large_outputs_go_to_different_workers(client, log):
    def where(rows):
        return rows.assign(worker=get_worker().name, is_large=len(rows) > ROWS)

    with executor.coded(patience=float("inf")):
        rows = skewed(log).map_partitions(where, meta=META.assign(worker="", is_large=True))
        rows = rows.compute()
    check(rows)
    assert rows[rows.is_large].worker.nunique() == 3
    assert max(Counter(rows.worker).values()) < 0.3 * len(rows)


def test_an_output_too_large_for_memory_is_named_before_it_runs(client, log):
    def set_limits(limit, dask_scheduler):
        for worker in dask_scheduler.workers.values():
            old, worker.memory_limit = worker.memory_limit, limit
        return old

    old = client.run_on_scheduler(set_limits, 40_000)
    try:
        with (
            executor.coded(),
            pytest.warns(RuntimeWarning, match=r"partition [012] .* 9\d\d rows and about 1\d.* kB"),
        ):
            assert skewed(log).map_partitions(len).compute().sum() == ROWS * PARTITIONS
    finally:
        client.run_on_scheduler(set_limits, old)


def test_a_full_disk_is_named(client, log):
    def fill(is_full):
        import resource

        from executor.exchange import store

        store.budget = vars(store).setdefault("real_budget", store.budget)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        if is_full:
            store.budget = lambda worker: 1
            limit = 1_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    frame = dd.from_pandas(pd.DataFrame({"row": range(9_000), "key": 0}), 4)
    client.run(fill, True)
    try:
        with executor.coded(), pytest.raises(executor.RunFailed, match=r"cannot spill to .*large"):
            frame.shuffle("row").compute()
    finally:
        client.run(fill, False)
