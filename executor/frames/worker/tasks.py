"""The tasks that stand for a shuffle in a query's graph."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
from dask.task_spec import Task
from dask.typing import Key
from distributed import Reschedule, Worker, get_worker, secede, warn
from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_64

from executor.errors import RunFailed, ServerLost
from executor.exchange import calls
from executor.frames import protocol
from executor.frames.protocol import (
    NAME,
    InputPartition,
    Receipt,
    RowBlock,
    RowLayout,
    ShuffleOutcome,
    Spec,
)
from executor.frames.worker import blocks
from executor.frames.worker.barrier import BarrierWork
from executor.frames.worker.holding import GivenUp, HeldRows, ask_scheduler, join
from executor.frames.worker.routing import Routing


def split(frame: pd.DataFrame, token: str, routing: Routing, source: InputPartition) -> Receipt:
    """Sort a partition's rows by their outputs, and leave them on this worker."""
    side, partition = source
    frame, targets = routing.route(frame, partition)
    block = blocks.from_frame(frame, targets, routing.keep_index, side, partition)
    memory = max(len(block.data), len(frame) * routing.least_width)
    receipt = Receipt(source, len(frame), len(block.data), memory, _digest(block))
    if (holding := _holding(token)) is None:
        return replace(receipt, block=blocks.portable(block))
    return _signed(receipt, holding.worker, holding.keep(block, partition))


@dataclass(frozen=True)
class Replicated:
    """A split that computes its partition itself, on one of the workers that a plan names."""

    split: Task
    #: The keys of what the split needs from other tasks.
    inputs: Sequence[Key]
    source: InputPartition
    worker: str
    #: The size of each file that it reads and that some workers lack.
    files: Mapping[str, int]
    #: The partition's other replicas.
    others: Sequence[Key]

    def run(self, *inputs: object) -> object:
        worker = _worker()
        if worker and worker.address != self.worker and self.others:
            request = protocol.StandDown(worker.get_current_task(), self.others)
            if ask_scheduler(worker, request):
                return Receipt(self.source)
        require(self.files)
        return self.split(dict(zip(self.inputs, inputs, strict=True)))


def attend(token: str) -> Receipt:
    """Have a server that maps nothing take part."""
    holding = _holding(token)
    return _signed(Receipt(None), holding.worker, "") if holding else Receipt(None)


def barrier(spec: Spec, *receipts: Receipt) -> RowLayout:
    work = BarrierWork(spec, receipts)
    splits = {receipt.key: receipt.worker for receipt in receipts if receipt.worker}
    if not splits:
        return work.carried_layout()
    worker = get_worker()
    key = worker.get_current_task()
    holding = join(worker, spec.token, key)
    begin = protocol.BeginAttempt(
        worker.address, key, splits, work.digest(), work.planned_workers()
    )
    if holding is None or (begun := ask_scheduler(worker, begin)) is None:
        raise Reschedule
    work.give_up_plan(begun.setback)
    secede()  # it only waits, and the worker's thread can do other work meanwhile
    with _again_if_lost(worker, spec.token, begun.attempt):
        calls.wait(worker, holding.during(begun.attempt, work.run(holding, begun)))
        if (assigned := ask_scheduler(worker, work.assignment(key, begun))) is None:
            raise GivenUp
    if warning := work.too_large(assigned.memory):
        warn(warning, RuntimeWarning)
    layout = work.layout(begun, assigned)
    _tell(worker, work.outcome)
    return layout


def output(layout: RowLayout, routing: Routing, side: int, number: int) -> pd.DataFrame:
    """The scheduler runs this on the worker that fetches its rows ahead, but any would do."""
    found = [block for block in layout.carried if block.side == side]
    found = blocks.select(found, range(number, number + 1))
    expected = layout.rows[side, number]
    if sum(map(blocks.rows, found)) < expected:
        worker = get_worker()
        with _again_if_lost(worker, layout.token, layout.attempt):
            found += read(worker, layout, side, number)
    frame = blocks.to_frame(found, routing.meta)
    if len(frame) != expected:
        raise RunFailed(f"a shuffle had {expected:,} rows for a partition, and gave {len(frame):,}")
    return routing.finish(frame)


def read(worker: Worker, layout: RowLayout, side: int, number: int) -> list[RowBlock]:
    """An output's rows, from the workers that hold them. Raises GivenUp or ServerLost."""

    async def fetch(holding: HeldRows) -> tuple[list[RowBlock], dict[str, int]]:
        reader = holding.reader(layout)
        found = await holding.during(layout.attempt, reader.read(side, number))
        return found, reader.take_untold()

    if (holding := join(worker, layout.token, worker.get_current_task())) is None:
        raise GivenUp
    found, fetched = calls.wait(worker, fetch(holding))
    if fetched:
        _tell(worker, ShuffleOutcome(layout.token, fetched=fetched))
    return found


def pin(workers: Sequence[Sequence[str]], result: object = None) -> object:
    """Dask drops the annotations that would pin a DataFrame's tasks, so they wait for this one."""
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
    move_on(worker, waits=True)
    raise RunFailed(f"no worker has {lacking[0]} any longer, as it was when the query was made")


def move_on(worker: Worker, waits: bool) -> None:
    """Have the task run on another worker. This returns only if all have turned it down."""
    request = protocol.Elsewhere(worker.get_current_task(), worker.address, waits)
    if ask_scheduler(worker, request):
        raise Reschedule


def announce(token: str) -> None:
    """Tell the clients that a shuffle which was left to Dask is running."""
    if worker := _worker():
        worker.log_event(NAME, msgpack.encode(ShuffleOutcome(token)))


def last(*values: object) -> object:
    return values[-1]


def _worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:  # a local scheduler
        return None


def _holding(token: str) -> HeldRows | None:
    worker = _worker()
    return join(worker, token, worker.get_current_task()) if worker else None


def _signed(receipt: Receipt, worker: Worker, id: str) -> Receipt:
    return replace(receipt, worker=worker.address, key=worker.get_current_task(), id=id)


def _has_file(path: str, size: int) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == size


def _digest(block: RowBlock) -> int:
    digest = xxh3_64(block.schema)
    for part in (block.places.data, block.bounds.data, block.data):
        digest.update(part)
    return digest.intdigest()


def _tell(worker: Worker, outcome: ShuffleOutcome) -> None:
    """It reaches the scheduler with the news that the task is done."""
    if task := worker.state.tasks.get(worker.get_current_task()):
        task.metadata.setdefault(NAME, []).append(msgpack.encode(outcome))


@contextmanager
def _again_if_lost(worker: Worker, token: str, attempt: int) -> Iterator[None]:
    """The scheduler has lost rows made again, and then this task."""
    try:
        yield
    except GivenUp:
        trouble = protocol.Trouble(token, attempt, None, "was given up")
    except ServerLost as loss:
        trouble = protocol.Trouble(token, attempt, loss.server, f"{loss.server} {loss.reason}")
    else:
        return
    if ask_scheduler(worker, trouble):
        raise Reschedule
    raise RunFailed(f"a shuffle keeps losing its rows: {trouble.reason}")
