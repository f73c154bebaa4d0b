"""The tasks that stand for a shuffle in a query's graph."""

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from dask.task_spec import Task
from dask.typing import Key
from distributed import Reschedule, Worker, get_worker, secede, warn, worker_client
from distributed.utils_comm import gather_from_workers
from msgspec import msgpack
from msgspec.structs import replace

from executor.errors import RunFailed, ServerLost
from executor.exchange import calls
from executor.frames import protocol
from executor.frames.protocol import (
    NAME,
    InputPartition,
    Replica,
    RowLocations,
    ShardTable,
    ShuffleOutcome,
    ShuffleSpec,
    SplitResult,
)
from executor.frames.worker import tables
from executor.frames.worker.barrier import BarrierWork
from executor.frames.worker.routing import Routing
from executor.frames.worker.shuffle import GivenUp, WorkerShuffle, ask_scheduler, take_part

# The tasks of every shuffle


def split(
    frame: pd.DataFrame, token: str, routing: Routing, partition: InputPartition
) -> SplitResult:
    """Sort a partition's rows by their outputs, and leave them on this worker."""
    frame, targets = routing.route(frame, partition.number)
    table = tables.from_frame(frame, targets, routing.keep_index, partition)
    result = SplitResult(
        partition,
        rows=len(frame),
        size=len(table.data),
        memory=max(len(table.data), len(frame) * routing.least_width),
        digest=tables.digest(table),
    )
    shuffle = _worker_shuffle(token)
    if shuffle is None:
        return replace(result, table=tables.picklable(table))
    return _with_worker(replace(result, id=shuffle.rows.add_split(table, partition.number)))


def barrier(spec: ShuffleSpec, *results: SplitResult) -> RowLocations:
    """Count the rows, carry out any plan, and have the scheduler give each output a worker."""
    work = BarrierWork(spec, results)
    splits = {result.key: result.worker for result in results if result.worker}
    if not splits:
        return work.inline_locations()
    worker = get_worker()
    key = worker.get_current_task()
    shuffle = _worker_shuffle(spec.token)
    if shuffle is None:
        raise Reschedule
    planned = work.planned_workers()
    begin = protocol.BeginBarrier(worker.address, key, splits, work.digest(), planned)
    begun = ask_scheduler(worker, begin)
    if begun is None:
        raise Reschedule
    secede()  # it only waits, and the worker's thread can do other work meanwhile
    with _again_if_lost(worker, spec.token, begun.attempt):
        calls.wait(worker, shuffle.during(begun.attempt, work.run(shuffle.ask, begun)))
        assigned = ask_scheduler(worker, work.outputs_to_assign(key, begun.attempt))
        if assigned is None:
            raise GivenUp
    if warning := work.too_large(assigned.memory):
        warn(warning, RuntimeWarning)
    locations = work.locations(begun.attempt, assigned.outputs_of)
    _tell_when_done(worker, work.outcome)
    return locations


def output(locations: RowLocations, routing: Routing, side: int, number: int) -> pd.DataFrame:
    """One output partition. It is pinned to the worker that prefetches it, but any would do."""
    found = [table for table in locations.inline if table.side == side]
    found = tables.select(found, range(number, number + 1))
    expected = locations.rows[side, number]
    if sum(map(tables.rows, found)) < expected:
        worker = get_worker()
        with _again_if_lost(worker, locations.token, locations.attempt):
            found += _fetch_rows(worker, locations, side, number)
    frame = tables.to_frame(found, routing.meta)
    if len(frame) != expected:
        raise RunFailed(f"a shuffle had {expected:,} rows for a partition, and gave {len(frame):,}")
    return routing.finish(frame)


def _fetch_rows(
    worker: Worker, locations: RowLocations, side: int, number: int
) -> list[ShardTable]:
    """An output's rows, from the workers that hold them. Raises GivenUp or ServerLost."""

    async def fetch(shuffle: WorkerShuffle) -> tuple[list[ShardTable], dict[str, int]]:
        reader = shuffle.reader(locations)
        found = await shuffle.during(locations.attempt, reader.read(side, number))
        return found, reader.take_fetched_bytes()

    shuffle = _worker_shuffle(locations.token)
    if shuffle is None:
        raise GivenUp
    found, fetched = calls.wait(worker, fetch(shuffle))
    if fetched:
        _tell_when_done(worker, ShuffleOutcome(locations.token, fetched=fetched))
    return found


@contextmanager
def _again_if_lost(worker: Worker, token: str, attempt: int) -> Iterator[None]:
    """If the attempt fails, have the scheduler redo any lost splits, and then this task."""
    try:
        yield
    except GivenUp:
        request = protocol.TryAgain(token, attempt, None, "was given up")
    except ServerLost as loss:
        request = protocol.TryAgain(token, attempt, loss.server, f"{loss.server} {loss.reason}")
    else:
        return
    if ask_scheduler(worker, request):
        raise Reschedule
    raise RunFailed(f"a shuffle keeps losing its rows: {request.reason}")


# The splits of a plan


@dataclass(frozen=True)
class ReplicatedSplit:
    """A split that computes its partition itself, on one of the workers that a plan names."""

    replica: Replica
    split: Task
    #: The keys of what the split needs from other tasks.
    inputs: Sequence[Key]
    #: The partition's other replicas.
    others: Sequence[Key]

    def run(self, *inputs: object) -> object:
        worker = _worker()
        if worker and worker.address != self.replica.worker and self.others:
            request = protocol.SkipReplica(worker.get_current_task(), self.others)
            if ask_scheduler(worker, request):
                return SplitResult(self.replica.partition)
        require(self.replica.files)
        return self.split(dict(zip(self.inputs, inputs, strict=True)))


def take_part_only(token: str) -> SplitResult:
    """In place of a split, for a server that maps nothing but must answer the barrier."""
    if _worker_shuffle(token) is None:
        return SplitResult(None)
    return _with_worker(SplitResult(None))


# The copies of a placed frame


class CopyOrigin(NamedTuple):
    #: Of the shuffle that brought each partition to the workers that keep it.
    locations: RowLocations
    routing: Routing
    #: The frame as it was given, pickled, so that it holds on to no data of the cluster's.
    frame: bytes


def make_copy(origin: CopyOrigin, partition: int, others: Sequence[Key]) -> pd.DataFrame:
    """One copy of a partition: from the shuffle, or else another copy, or else computed again.

    Each copy is the result of a task of its own. So Dask spills it like any other data, and its
    memory manager, which drops only second copies of one key, leaves it alone.
    """
    worker = get_worker()
    with suppress(GivenUp, ServerLost):
        found = _fetch_rows(worker, origin.locations, 0, partition)
        return origin.routing.finish(tables.to_frame(found, origin.routing.meta))
    if any(key in worker.data for key in others):  # two copies on one worker are lost together
        _run_elsewhere(worker, waits=False)
    copy = calls.wait(worker, _fetch_any(worker, others))
    if copy is not None:
        return copy
    try:
        with worker_client() as client:
            return client.compute(pickle.loads(origin.frame).partitions[partition]).result()
    except Exception as error:
        raise RunFailed(
            f"no copy is left of partition {partition} of a placed frame, "
            f"and it cannot be computed again: {error!r}"
        ) from None


async def _fetch_any(worker: Worker, keys: Sequence[Key]) -> pd.DataFrame | None:
    who_has = await worker.scheduler.who_has(keys=keys)
    for key, holders in who_has.items():
        found, *_ = await gather_from_workers({key: holders}, rpc=worker.rpc)
        if key in found:
            return found[key]
    return None


# Steering other tasks


def pin(workers: Sequence[Sequence[str]], result: object = None) -> object:
    """Pin the tasks that wait for this one. Dask drops the annotations of a DataFrame's tasks."""
    if worker := _worker():
        ask_scheduler(worker, protocol.PinDependents(worker.get_current_task(), workers))
    return result


def require(files: Mapping[str, int]) -> None:
    """Move the task to a worker that has these files, at these sizes."""
    worker = _worker()
    lacking = [path for path, size in files.items() if not _has_file(path, size)]
    if worker is None or not lacking:
        return
    secede()  # the scheduler may wait for a worker to come back
    _run_elsewhere(worker, waits=True)
    raise RunFailed(f"no worker has {lacking[0]} any longer, as it was when the query was made")


def announce(token: str) -> None:
    """Tell the clients that a shuffle which was left to Dask is running."""
    if worker := _worker():
        worker.log_event(NAME, msgpack.encode(ShuffleOutcome(token)))


def last(*values: object) -> object:
    """For a task that waits for others, whose results it does not need."""
    return values[-1]


def _run_elsewhere(worker: Worker, waits: bool) -> None:
    """Have the task run on another worker. This returns only if all have turned it down."""
    request = protocol.RunElsewhere(worker.get_current_task(), worker.address, waits)
    if ask_scheduler(worker, request):
        raise Reschedule


def _has_file(path: str, size: int) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == size


# The task's worker


def _worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:  # a local scheduler
        return None


def _worker_shuffle(token: str) -> WorkerShuffle | None:
    worker = _worker()
    if worker is None:
        return None
    return take_part(worker, token, worker.get_current_task())


def _with_worker(result: SplitResult) -> SplitResult:
    worker = get_worker()
    return replace(result, worker=worker.address, key=worker.get_current_task())


def _tell_when_done(worker: Worker, outcome: ShuffleOutcome) -> None:
    """Dask sends a task's metadata to the scheduler when the task is done."""
    if task := worker.state.tasks.get(worker.get_current_task()):
        task.metadata.setdefault(NAME, []).append(msgpack.encode(outcome))
