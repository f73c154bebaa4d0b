"""What runs on the scheduler: a plugin that ties rows which Dask cannot see to tasks that it can.

The first task that needs the plugin adds it, so no client has to. It removes itself when idle.
"""

import inspect
import pickle
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

from executor.exchange.requests import Request
from executor.frames import protocol
from executor.frames.protocol import NAME
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.shuffles import Shuffles


class FramesPlugin(SchedulerPlugin):
    name = NAME

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pins = Pins(scheduler)
        self._shuffles = Shuffles(scheduler, self._pins)
        scheduler.add_plugin(self)

    def answer(self, request: Request[Any]) -> Any:
        answers: dict[type, Any] = {
            protocol.Join: self._shuffles.join,
            protocol.Begin: self._shuffles.begin,
            protocol.Trouble: self._shuffles.trouble,
            protocol.Pin: self._pins.pin_dependents,
            protocol.Elsewhere: self._pins.elsewhere,
        }
        try:
            return answers[type(request)](request)
        finally:
            self._leave_if_idle()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish in ("memory", "released", "erred", "forgotten"):
            task = self._scheduler.tasks[key]
            self._pins.settle(task)
            self._shuffles.settle(task)
            self._leave_if_idle()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._shuffles.lose(worker)
        self._pins.lose(worker)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """An adaptive cluster would retire them, since Dask knows nothing of what they hold."""
        members = self._shuffles.members()
        return [worker for worker in workers if worker.address not in members]

    def _leave_if_idle(self) -> None:
        if self._pins.is_idle() and self._shuffles.is_idle():
            self._scheduler.plugins.pop(NAME, None)


async def serve(request: Request[Any], dask_scheduler: Scheduler) -> bytes:
    plugin: Any = dask_scheduler.plugins.get(NAME) or FramesPlugin(dask_scheduler)
    reply = plugin.answer(request)
    return pickle.dumps(await reply if inspect.isawaitable(reply) else reply)
