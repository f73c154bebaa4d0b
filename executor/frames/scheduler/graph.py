"""Questions about the scheduler's tasks, and `release`, which has a task run again."""

import time
from collections.abc import Callable, Iterable, Iterator

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from executor.frames.protocol import BARRIER, NAME, PIN

PENDING = "waiting", "queued", "no-worker", "processing"


def is_needed(task: TaskState) -> bool:
    return task.state not in ("erred", "forgotten") and bool(task.waiters or task.who_wants)


def known(scheduler: Scheduler, keys: Iterable[Key]) -> list[TaskState]:
    return [scheduler.tasks[key] for key in keys if key in scheduler.tasks]


def partition_number(task: TaskState) -> int:
    """The number with which its key ends, or -1."""
    if isinstance(task.key, tuple) and isinstance(task.key[-1], int):
        return task.key[-1]
    return -1


def priority(task: TaskState) -> tuple[float, ...]:
    """Dask runs the lowest first."""
    return task.priority or ()


def metadata(task: TaskState) -> dict[str, object]:
    if task.metadata is None:
        task.metadata = {}
    return task.metadata


def addresses(workers: Iterable[WorkerState]) -> set[str]:
    return {worker.address for worker in workers}


def waiting_for(task: TaskState, count: int) -> list[TaskState]:
    """The tasks that wait for this one, and are among the first `count` partitions."""
    return [waiter for waiter in task.waiters or () if 0 <= partition_number(waiter) < count]


def descendants(tasks: Iterable[TaskState]) -> set[TaskState]:
    """These tasks, and all that are made from them."""
    return _reach(tasks, lambda task: task.dependents)


def tasks_of_queries(barriers: Iterable[TaskState]) -> set[TaskState]:
    """What clients want of these shuffles, and the tasks and results that it still needs."""
    wanted = [task for task in descendants(barriers) if task.who_wants]
    return _reach(wanted, _dependencies_unless_done)


def awaited_by_clients(barriers: Iterable[TaskState]) -> Iterator[Key]:
    """The results, made from these shuffles, that clients are waiting for."""
    for task in descendants(barriers):
        is_wanted = any(client.client_key != NAME for client in task.who_wants or ())
        if is_wanted and task.state in PENDING:
            yield task.key


def can_compute_again(task: TaskState) -> bool:
    """Scattered data cannot be, nor what was made from scattered data that has gone."""
    for needed in {task, *_reach(task.dependencies, _dependencies_unless_done)}:
        is_kept = needed is not task and needed.state == "memory"
        cannot_run = needed.run_spec is None or needed.has_lost_dependencies or needed.actor
        if cannot_run and not is_kept:
            return False
    return True


def outdated_splits(barrier: TaskState) -> set[TaskState]:
    """The finished splits that were made from a task which is about to be computed again.

    If they were kept, a random task that feeds both sides of a join could give them different keys.
    The search stops at an earlier shuffle, whose barrier sees for itself if its rows change.
    """

    def missing_dependencies(task: TaskState) -> Iterable[TaskState]:
        for needed in task.dependencies:
            if needed.state != "memory" and not needed.group.name.startswith((BARRIER, PIN)):
                yield needed

    def earlier_dependents(task: TaskState) -> Iterable[TaskState]:
        if task.state != "memory" and task not in barrier.dependencies:
            yield from (user for user in task.dependents if user.state in ("released", "memory"))

    finished = {split for split in barrier.dependencies if split.state == "memory"}
    outdated: set[TaskState] = set()
    again = barrier.dependencies - finished
    while again:
        will_run = _reach(again, missing_dependencies)
        made_from_those = _reach(will_run, earlier_dependents)
        again = (made_from_those & finished) - outdated
        outdated |= again
    return outdated


def new_stimulus() -> str:
    """Dask logs each change to its tasks under an id of what caused it."""
    return f"{NAME}-{time.time()}"


def release(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Drop the tasks' results, or take them from their workers. Dask redoes those still needed."""
    stimulus = new_stimulus()
    keys = [task.key for task in tasks if task.state in ("memory", "processing", "no-worker")]
    scheduler.transitions(dict.fromkeys(keys, "released"), stimulus)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)


def _dependencies_unless_done(task: TaskState) -> Iterable[TaskState]:
    return () if task.state == "memory" else task.dependencies


def _reach(
    tasks: Iterable[TaskState], neighbours: Callable[[TaskState], Iterable[TaskState]]
) -> set[TaskState]:
    found = set(tasks)
    stack = list(found)
    while stack:
        for task in neighbours(stack.pop()):
            if task not in found:
                found.add(task)
                stack.append(task)
    return found
