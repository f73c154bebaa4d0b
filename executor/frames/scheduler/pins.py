"""Tie tasks to workers until they have run, within whatever restrictions the user gave them."""

import asyncio
import time
from collections.abc import Awaitable, Collection, Iterator
from dataclasses import dataclass, field

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from executor.frames import protocol
from executor.frames.protocol import NAME

#: Seconds to wait for a worker that has a task's files to come back.
RESTART = 15.0


@dataclass
class _Pin:
    #: The user's own restrictions.
    workers: set[str] | None
    hosts: set[str] | None
    is_loose: bool
    #: The workers that have turned the task down.
    tried: set[str] = field(default_factory=set)


class Pins:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pins: dict[Key, _Pin] = {}

    def is_idle(self) -> bool:
        return not self._pins

    def allowed(self, task: TaskState) -> set[str]:
        """The running workers on which the user lets an unpinned task run."""
        valid = self._scheduler.valid_workers(task)
        if valid is None or (not valid and task.loose_restrictions):
            valid = self._scheduler.running
        return {worker.address for worker in valid}

    def where(self, task: TaskState) -> str | None:
        """The worker to which the task is pinned."""
        return min(task.worker_restrictions or [""]) if task.key in self._pins else None

    def pin(self, task: TaskState, workers: Collection[str]) -> None:
        """If none of these workers will do, the task may run anywhere."""
        self._remember(task)
        self._restore(task)
        if chosen := self.allowed(task).intersection(workers):
            task.worker_restrictions = chosen
            task.host_restrictions = None
            task.loose_restrictions = False

    def unpin(self, task: TaskState) -> None:
        if task.key in self._pins:
            self._restore(task)
            del self._pins[task.key]

    def pin_dependents(self, request: protocol.Pin) -> None:
        if gate := self._scheduler.tasks.get(request.key):
            for number, task in waiting_for(gate, len(request.workers)):
                self.pin(task, request.workers[number])

    def elsewhere(self, request: protocol.Elsewhere) -> bool | Awaitable[bool]:
        if (task := self._scheduler.tasks.get(request.key)) is None or not is_needed(task):
            return True
        self._remember(task).tried.add(request.worker)
        return self._try_others(task)

    def settle(self, task: TaskState) -> None:
        if task.key in self._pins and (task.state != "released" or not is_needed(task)):
            self.unpin(task)

    def lose(self, worker: str) -> None:
        """A task whose workers have all gone would wait for ever."""
        stuck = []
        for key in self._pins:
            task = self._scheduler.tasks[key]
            pinned = task.worker_restrictions or set()
            if worker in pinned and pinned.isdisjoint(self._scheduler.workers):
                self._restore(task)
                if task.state == "no-worker":
                    stuck.append(task)
        release(self._scheduler, stuck)

    async def _try_others(self, task: TaskState) -> bool:
        """A worker that restarts has a new address, so only the task can tell if it will do."""
        deadline = time.monotonic() + RESTART
        while pin := self._pins.get(task.key):
            self._restore(task)
            if untried := self.allowed(task) - pin.tried:
                self.pin(task, untried)
                break
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.1)
        return True

    def _remember(self, task: TaskState) -> _Pin:
        own = _Pin(task.worker_restrictions, task.host_restrictions, task.loose_restrictions)
        return self._pins.setdefault(task.key, own)

    def _restore(self, task: TaskState) -> None:
        pin = self._pins[task.key]
        task.worker_restrictions = pin.workers
        task.host_restrictions = pin.hosts
        task.loose_restrictions = pin.is_loose


def is_needed(task: TaskState) -> bool:
    return task.state not in ("erred", "forgotten") and bool(task.waiters or task.who_wants)


def waiting_for(task: TaskState, count: int) -> Iterator[tuple[int, TaskState]]:
    """The tasks that wait for this one, each with its partition's number, if below `count`."""
    for waiter in task.waiters or ():
        number = waiter.key[-1] if isinstance(waiter.key, tuple) else None
        if isinstance(number, int) and number < count:
            yield number, waiter


def release(scheduler: Scheduler, tasks: Collection[TaskState]) -> None:
    """Dask computes again those that are still needed."""
    stimulus = f"{NAME}-{time.time()}"
    scheduler.transitions({task.key: "released" for task in tasks}, stimulus)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)
