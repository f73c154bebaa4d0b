"""Pin each output to a worker, and move tasks between workers while a shuffle runs."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from distributed.scheduler import WorkerState

from executor.frames import protocol
from executor.frames.scheduler import graph
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.sharing import Progress, TaskMove, share_out
from executor.frames.scheduler.shuffle import Shuffle

#: An output moves to another worker if it would be done this many times sooner there.
MARGIN = 1.25


def assign(shuffle: Shuffle, pins: Pins, request: protocol.Assign) -> protocol.Assigned | None:
    attempt = shuffle.attempts.get(request.key)
    if attempt is None or attempt.number != request.attempt:
        return None
    barrier = shuffle.scheduler.tasks[request.key]
    outputs = graph.waiting_for(barrier, len(request.sizes))
    allowed = pins.allowed(barrier) or attempt.holders
    takers = _takers(shuffle, allowed, request.planned)
    shuffle.splits.handled.update(request.mapped)
    slowness = shuffle.splits.slow_workers(shuffle.spec.patience)

    # An output that another shuffle or an earlier attempt has placed stays where it is.
    unplaced = [task for task in outputs if pins.where(task) not in allowed]
    chosen = dict(enumerate(request.planned or ()))
    if unplaced and not chosen:
        quick = [worker for worker in takers if worker.address not in slowness] or takers
        numbers = map(graph.partition, unplaced)
        chosen = share_out({number: request.sizes[number] for number in numbers}, quick)
        for worker in set(takers).difference(quick):
            shuffle.note_passed_over(worker.address, "was slow")
    for task in unplaced:
        pins.pin(task, [chosen[graph.partition(task)]])

    turns = defaultdict(list)
    for task in sorted(outputs, key=lambda task: task.priority or ()):
        turns[pins.where(task) or ""].append(graph.partition(task))
    attempt.outputs = Progress(
        unfinished={task.key for task in outputs},
        margin=_margin(shuffle.spec.patience, attempt.is_planned),
        sizes={task.key: request.sizes[graph.partition(task)] for task in outputs},
        seconds_per_byte=request.seconds_per_byte,
        excluded=allowed.difference(worker.address for worker in takers),
        slowness=slowness,
    )
    memory = max(worker.memory_limit or math.inf for worker in takers)
    return protocol.Assigned(dict(turns), memory)


def balance(shuffle: Shuffle, pins: Pins, seconds: float) -> None:
    """`seconds` have passed since the last time.

    Dask's work stealing makes the moves, and so none is of a task that has begun.
    """
    scheduler = shuffle.scheduler
    stealing = scheduler.extensions.get("stealing")
    for progress in shuffle.progress():
        progress.clock(scheduler.running, seconds)
        if stealing is None:  # the user has turned it off
            continue
        moves = progress.moves(scheduler, stealing.in_flight, pins.allowed)
        for move in moves:
            pins.pin(move.task, [move.taker.address])
            stealing.move_task_request(move.task, move.giver, move.taker)
        for attempt in shuffle.attempts.values():
            if attempt.outputs is progress:
                _tell_of_moves(shuffle, attempt.number, moves)


def _margin(patience: float, is_planned: bool) -> float:
    """Rows that a plan has brought are sent again only to get round a real straggler."""
    return patience if is_planned or math.isinf(patience) else MARGIN


def _takers(
    shuffle: Shuffle, allowed: Collection[str], planned: Sequence[str] | None
) -> list[WorkerState]:
    """The workers that may have outputs. Small shuffles start at different ones."""
    spec = shuffle.spec
    workers = [shuffle.scheduler.workers[address] for address in sorted(allowed)]
    wanted = set(planned or spec.fast)
    fast = [worker for worker in workers if wanted & {worker.address, str(worker.name)}]
    takers = fast or workers
    shift = int(spec.token, 16) % len(takers) if spec.outputs < len(takers) else 0
    return takers[shift:] + takers[:shift]


def _tell_of_moves(shuffle: Shuffle, attempt: int, moves: Sequence[TaskMove]) -> None:
    """So that each worker fetches ahead for the outputs that it has now."""
    changes: dict[str, protocol.Turns] = defaultdict(lambda: protocol.Turns(attempt))
    for move in reversed(moves):
        changes[move.giver.address].removed.append(graph.partition(move.task))
        changes[move.taker.address].added.append(graph.partition(move.task))
    for worker, change in changes.items():
        shuffle.tell([worker], change)
