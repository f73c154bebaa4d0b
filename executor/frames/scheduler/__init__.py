"""What runs on the scheduler: a plugin that has Dask's tasks follow rows which Dask cannot see.

    shuffle     one shuffle's attempts, its outputs and its report
    holders     which workers hold its rows
    balancing   which worker should run each output
    absences    going on without a worker that is silent, paused or retired
    pins        restricting a task to a worker
    graph       questions about Dask's tasks

The first task that needs the plugin adds it, so no client has to. It removes itself when idle.
"""

import pickle
import time
from collections.abc import Iterable
from typing import cast

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState
from distributed.system import MEMORY_LIMIT
from msgspec import msgpack
from tornado.ioloop import PeriodicCallback

from executor.exchange.protocol import Request
from executor.frames import protocol
from executor.frames.protocol import BARRIER, NAME, ShuffleOutcome, ShuffleSpec
from executor.frames.scheduler import graph
from executor.frames.scheduler.absences import CHECK_EVERY, Absences, Retirements
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.shuffle import Shuffle

#: Seconds between looks at the workers' paces.
BALANCE_EVERY = 0.05
#: The most of the scheduler's time that balancing takes.
BALANCING_SHARE = 0.02
#: The share of the cluster's memory that may be taken by rows whose outputs are all done.
KEPT_SHARE = 0.05
#: A key in a task's metadata, which lasts for as long as Dask knows the task.
SKIPPED = f"{NAME}-skipped"


async def serve(request: Request[object], dask_scheduler: Scheduler) -> bytes:
    """Answer a task."""
    plugin = dask_scheduler.plugins.get(NAME) or FramesPlugin(dask_scheduler)
    return pickle.dumps(await cast(FramesPlugin, plugin).answer(request))


class FramesPlugin(SchedulerPlugin):
    name = NAME

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: By their tokens.
        self._shuffles: dict[str, Shuffle] = {}
        self._pins = Pins(scheduler)
        self._absences = Absences(scheduler, self._pins, self._shuffles)
        self._retirements = Retirements(scheduler, self._shuffles, self._absences.silent)
        self._last_balanced = time.monotonic()
        self._balancing = PeriodicCallback(self._balance, 1000 * BALANCE_EVERY)
        self._checking = PeriodicCallback(self._absences.check, 1000 * CHECK_EVERY)
        self._balancing.start()
        self._checking.start()
        scheduler.add_plugin(self)

    # What tasks ask

    async def answer(self, request: Request[object]) -> object:
        try:
            match request:
                case protocol.TakePart():
                    return self._take_part(request)
                case protocol.BeginBarrier():
                    return self._begin_attempt(request)
                case protocol.AssignOutputs(token):
                    shuffle = self._shuffles.get(token)
                    return shuffle and shuffle.assign_outputs(request)
                case protocol.TryAgain(token):
                    shuffle = self._shuffles.get(token)
                    return shuffle is None or shuffle.try_again(request)
                case protocol.SkipReplica():
                    return self._skip_replica(request)
                case protocol.PinDependents():
                    self._pin_dependents(request)
                    return None
                case protocol.RunElsewhere():
                    return await self._pins.run_elsewhere(request)
            raise NotImplementedError(type(request))
        finally:
            self._leave_if_idle()

    def _take_part(self, request: protocol.TakePart) -> list[protocol.ShuffleUpdate] | None:
        self._notice_shuffles(graph.known(self._scheduler, [request.key]))
        shuffle = self._shuffles.get(request.token)
        worker = self._scheduler.workers.get(request.worker)
        if shuffle is None or worker is None:
            return None
        if request.is_first:
            for progress in shuffle.phases():
                progress.busy[worker.address] = 0.0
        return shuffle.holders.take_part(worker)

    def _begin_attempt(self, request: protocol.BeginBarrier) -> protocol.Begun | None:
        barrier = self._scheduler.tasks.get(request.key)
        if not (barrier and barrier.processing_on):
            return None
        if barrier.processing_on.address != request.worker:  # it has been taken from that worker
            return None
        return self._shuffle_of(barrier).begin_attempt(request, self._absences.silent)

    def _skip_replica(self, request: protocol.SkipReplica) -> bool:
        """Of a partition's replicas, all but the last to lose its worker may be skipped."""
        others = graph.known(self._scheduler, request.others)
        is_another_left = any(not graph.metadata(other).get(SKIPPED) for other in others)
        if task := self._scheduler.tasks.get(request.key):
            graph.metadata(task)[SKIPPED] = is_another_left
        return is_another_left

    def _pin_dependents(self, request: protocol.PinDependents) -> None:
        if pin := self._scheduler.tasks.get(request.key):
            for task in graph.waiting_for(pin, len(request.workers)):
                self._pins.pin(task, request.workers[graph.partition_number(task)])
            self._notice_shuffles(pin.dependents)

    def _notice_shuffles(self, tasks: Iterable[TaskState]) -> None:
        """Make sure that the shuffles of these splits or barriers are in `_shuffles`."""
        for task in tasks:
            for near in (task, *task.dependents):
                if near.group.name.startswith(BARRIER) and graph.is_needed(near):
                    self._shuffle_of(near)

    def _shuffle_of(self, barrier: TaskState) -> Shuffle:
        spec: ShuffleSpec = barrier.run_spec.args[0]  # type: ignore[union-attr]
        if spec.token not in self._shuffles:
            self._shuffles[spec.token] = Shuffle(self._scheduler, self._pins, spec)
        shuffle = self._shuffles[spec.token]
        shuffle.add_barrier(barrier)
        return shuffle

    # What Dask tells its plugins

    def transition(
        self, key: Key, start: str, finish: str, *args: object, **kwargs: object
    ) -> None:
        if finish not in ("memory", "released", "erred", "forgotten"):
            return
        task = self._scheduler.tasks[key]
        self._pins.forget_if_over(task)
        if task.state == "memory":
            self._note_done(task, str(kwargs.get("worker", "")))
        for shuffle in self._all():
            if shuffle.stop_waiting_for(task):
                self._end_if_unneeded(shuffle)
        self._leave_if_idle()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: object) -> None:
        for shuffle in self._all():
            shuffle.remove_worker(worker)
        for shuffle in self._all():
            shuffle.lose_rows(worker, f"{worker} was lost")
        self._pins.remove_worker(worker)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """An adaptive cluster cannot see our rows, and would retire their workers as idle."""
        taking_part: set[str] = set()
        for shuffle in self._all():
            taking_part.update(shuffle.holders.names)
        return [worker for worker in workers if worker.address not in taking_part]

    async def close(self) -> None:
        self._leave()

    def _note_done(self, task: TaskState, worker: str) -> None:
        """Barriers and outputs leave their figures for the report in their metadata."""
        if task.metadata:
            for encoded in task.metadata.pop(NAME, ()):
                told = msgpack.decode(encoded, type=ShuffleOutcome)
                if shuffle := self._shuffles.get(told.token):
                    shuffle.add_to_outcome(told)
        for shuffle in self._all():
            shuffle.note_done(task.key, worker)

    def _balance(self) -> None:
        now = time.monotonic()
        for shuffle in self._all():
            shuffle.balance(now - self._last_balanced)
            shuffle.holders.move_results_to_rows()
        self._last_balanced = now
        taken = time.monotonic() - now
        self._balancing.callback_time = 1000 * max(BALANCE_EVERY, taken / BALANCING_SHARE)

    # The end

    def _end_if_unneeded(self, shuffle: Shuffle) -> None:
        """Until its query ends, a shuffle keeps its rows if there is room, in case of a loss."""
        barriers = graph.known(self._scheduler, shuffle.barriers)
        if any(map(graph.is_needed, barriers)):
            return
        shuffle.awaited.update(graph.awaited_by_clients(barriers))
        if not shuffle.awaited:
            shuffle.holders.drop_rows()
            del self._shuffles[shuffle.spec.token]
            return
        kept = [other for other in self._all() if other.awaited and other.holders.names]
        kept_bytes = sum(other.outcome.value_bytes for other in kept)
        if kept_bytes > KEPT_SHARE * (self._scheduler.total_memory or MEMORY_LIMIT):
            shuffle.holders.drop_rows()

    def _leave_if_idle(self) -> None:
        if self._pins.is_idle() and not self._shuffles:
            self._leave()

    def _leave(self) -> None:
        if self._scheduler.plugins.get(NAME) is self:
            del self._scheduler.plugins[NAME]
            self._balancing.stop()
            self._checking.stop()
            self._retirements.close()

    def _all(self) -> list[Shuffle]:
        """A copy, since whatever releases a task may end a shuffle."""
        return list(self._shuffles.values())
