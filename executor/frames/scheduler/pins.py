"""Pin tasks: restrict them to some workers until they have run, within the user's restrictions."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from executor.frames import protocol
from executor.frames.scheduler import graph

#: Seconds to wait for a worker that has a task's files to come back.
RESTART = 15.0


@dataclass
class _Pinned:
    #: The user's own restrictions.
    workers: set[str] | None
    hosts: set[str] | None
    is_loose: bool
    #: The workers that have turned the task down.
    tried: set[str] = field(default_factory=set)


class Pins:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pins: dict[Key, _Pinned] = {}

    def is_idle(self) -> bool:
        return not self._pins

    def allowed(self, task: TaskState) -> set[str]:
        """The running workers on which the user lets the task run."""
        ours = task.worker_restrictions, task.host_restrictions, task.loose_restrictions
        self.unpin(task)
        valid = self._scheduler.valid_workers(task)
        if valid is None or (not valid and task.loose_restrictions):
            valid = self._scheduler.running
        task.worker_restrictions, task.host_restrictions, task.loose_restrictions = ours
        return graph.addresses(valid)

    def where(self, task: TaskState) -> str | None:
        """The worker to which the task is pinned."""
        pin = self._pins.get(task.key)
        if pin is None or task.worker_restrictions is pin.workers:
            return None
        return min(task.worker_restrictions or [""])

    def stuck_on(self, worker: str) -> list[TaskState]:
        """The tasks that are ready, but pinned to this worker while it takes none."""
        ready = [task for task in self._scheduler.unrunnable if self.where(task)]
        return [task for task in ready if worker in (task.worker_restrictions or ())]

    def pin(self, task: TaskState, workers: Collection[str]) -> None:
        """If the user allows none of these workers, or none is running, it is left unpinned."""
        self._remember(task)
        self.unpin(task)
        if chosen := self.allowed(task).intersection(workers):
            task.worker_restrictions = chosen
            task.host_restrictions = None
            task.loose_restrictions = False

    def unpin(self, task: TaskState) -> None:
        """Give the task the user's own restrictions again."""
        if pin := self._pins.get(task.key):
            task.worker_restrictions = pin.workers
            task.host_restrictions = pin.hosts
            task.loose_restrictions = pin.is_loose

    async def run_elsewhere(self, request: protocol.RunElsewhere) -> bool:
        """Try each other worker. One that restarts has a new address, so only a try can tell."""
        scheduler = self._scheduler
        task = scheduler.tasks.get(request.key)
        if task is None or not graph.is_needed(task):
            return True
        self._remember(task).tried.add(request.worker)
        deadline = time.monotonic() + RESTART
        while pin := self._pins.get(task.key):
            self.unpin(task)
            if untried := self.allowed(task) - pin.tried:
                self.pin(task, untried)
                break
            absent = scheduler.workers.keys() - graph.addresses(scheduler.running)
            if absent - pin.tried:  # one that is paused or silent may do
                deadline = time.monotonic() + RESTART
            if not request.waits or time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.1)
        return True

    def forget_if_over(self, task: TaskState) -> None:
        """The task is done, has failed or has been released. It stays pinned only to run again."""
        if task.key not in self._pins:
            return
        runs_again = task.state == "released" and graph.is_needed(task)
        if not runs_again:
            self.unpin(task)
            del self._pins[task.key]

    def remove_worker(self, worker: str) -> None:
        """Unpin the tasks whose workers have now all gone, or they would wait for ever."""
        stuck = []
        for key in self._pins:
            task = self._scheduler.tasks[key]
            pinned = task.worker_restrictions or set()
            if worker in pinned and pinned.isdisjoint(self._scheduler.workers):
                self.unpin(task)
                if task.state == "no-worker":
                    stuck.append(task)
        graph.release(self._scheduler, stuck)

    def _remember(self, task: TaskState) -> _Pinned:
        own = _Pinned(task.worker_restrictions, task.host_restrictions, task.loose_restrictions)
        return self._pins.setdefault(task.key, own)
