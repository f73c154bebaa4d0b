"""The one piece that runs on the scheduler: a plugin that watches over a run's workers."""

import time
from typing import Any, NamedTuple

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import WorkerState

from executor.protocol.requests import lease_key, plugin_name


class Vitals(NamedTuple):
    #: Seconds since the worker's last heartbeat.
    silence: float
    #: Whether Dask has paused it for lack of memory, and it has no task left running.
    stalled: bool
    #: The share of its memory limit that it uses.
    memory: float


class RunPlugin(SchedulerPlugin):
    """Removes itself when the run's client goes, if the client has not."""

    def __init__(self, run: str, client: str) -> None:
        self.name = plugin_name(run)
        self._run, self._client = run, client

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers[self.name] = self._answer

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """An adaptive cluster would retire them, since Dask knows nothing of what they hold."""
        return [w for w in workers if lease_key(self._run, w.address) not in scheduler.tasks]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            self._remove()

    def _answer(self, end: bool = False) -> dict[str, tuple[Any, ...]]:
        if end:
            self._remove()
        now = time.time()
        return {at: tuple(_vitals(worker, now)) for at, worker in self._scheduler.workers.items()}

    def _remove(self) -> None:
        if self._scheduler.handlers.pop(self.name, None):
            self._scheduler.remove_plugin(self.name)


def _vitals(worker: WorkerState, now: float) -> Vitals:
    running = any(task not in worker.long_running for task in worker.executing)
    used = worker.metrics.get("memory", 0) / worker.memory_limit if worker.memory_limit else 0
    return Vitals(now - worker.last_seen, worker.status == Status.paused and not running, used)
