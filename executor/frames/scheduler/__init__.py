"""What runs on the scheduler: a plugin that ties rows which Dask cannot see to tasks that it can.

The first task that needs the plugin adds it, so no client has to. It removes itself when idle.
"""

import inspect
import pickle
import time
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState
from tornado.ioloop import PeriodicCallback

from executor.exchange.protocol import Request
from executor.frames import protocol
from executor.frames.protocol import NAME
from executor.frames.scheduler import graph, outputs
from executor.frames.scheduler.absences import Absences
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.retiring import Retirements
from executor.frames.scheduler.shuffles import Shuffles

#: Seconds between looks at the workers' paces, and between looks for workers that are absent.
BALANCE = 0.05
ROLL_CALL = 0.5
#: The most of the scheduler's time that balancing takes.
EFFORT = 0.02


class FramesPlugin(SchedulerPlugin):
    name = NAME

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pins = Pins(scheduler)
        self._shuffles = Shuffles(scheduler, self._pins)
        absences = Absences(scheduler, self._pins, self._shuffles)
        self._retirements = Retirements(scheduler, self._shuffles)
        self._balanced = time.monotonic()
        self._balancing = PeriodicCallback(self._balance, 1000 * BALANCE)
        self._calling = PeriodicCallback(lambda: absences.check(ROLL_CALL), 1000 * ROLL_CALL)
        self._balancing.start()
        self._calling.start()
        scheduler.add_plugin(self)

    def answer(self, request: Request[Any]) -> Any:
        answers: dict[type, Any] = {
            protocol.TakePart: self._shuffles.join,
            protocol.BeginAttempt: self._shuffles.begin,
            protocol.Assign: self._assign,
            protocol.Trouble: self._shuffles.trouble,
            protocol.StandDown: self._shuffles.stand_down,
            protocol.PinDependents: self._pin,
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
            self._shuffles.settle(task, kwargs.get("worker", ""))
            self._leave_if_idle()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._shuffles.remove(worker)
        self._pins.lose(worker)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """An adaptive cluster would take them for idle, since it cannot see what they hold."""
        members = set().union(*(shuffle.members for shuffle in self._shuffles.all()))
        return [worker for worker in workers if worker.address not in members]

    async def close(self) -> None:
        self._leave()

    def _pin(self, request: protocol.PinDependents) -> None:
        self._pins.pin_dependents(request)
        for gate in graph.known(self._scheduler, [request.key]):
            self._shuffles.notice(gate.dependents)

    def _assign(self, request: protocol.Assign) -> protocol.Assigned | None:
        shuffle = self._shuffles.by_token.get(request.token)
        return outputs.assign(shuffle, self._pins, request) if shuffle else None

    def _balance(self) -> None:
        now = time.monotonic()
        for shuffle in self._shuffles.all():
            outputs.balance(shuffle, self._pins, now - self._balanced)
            shuffle.send_receipts_home()
        self._balanced = now
        self._balancing.callback_time = 1000 * max(BALANCE, (time.monotonic() - now) / EFFORT)

    def _leave_if_idle(self) -> None:
        if self._pins.is_idle() and not self._shuffles.by_token:
            self._leave()

    def _leave(self) -> None:
        if self._scheduler.plugins.get(NAME) is self:
            del self._scheduler.plugins[NAME]
            self._balancing.stop()
            self._calling.stop()
            self._retirements.close()


async def serve(request: Request[Any], dask_scheduler: Scheduler) -> bytes:
    plugin: Any = dask_scheduler.plugins.get(NAME) or FramesPlugin(dask_scheduler)
    reply = plugin.answer(request)
    return pickle.dumps(await reply if inspect.isawaitable(reply) else reply)
