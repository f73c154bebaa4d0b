"""Go on without a worker that is silent, paused or retired.

A silent worker is not removed, since it may only have a task that holds the GIL. Queries with a
shuffle of ours do without it, and other work is left alone. It is used again once it answers.

A worker that retires hands its rows to another before it goes. Dask moves only the results that it
knows of, and tells no plugin in time, so we wrap the scheduler's `retire_workers`.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState, heartbeat_interval

from executor.errors import EXPECTED
from executor.exchange.calls import Peers
from executor.frames import protocol
from executor.frames.scheduler import graph
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.shuffle import Shuffle

#: Seconds between calls of `Absences.check`.
CHECK_EVERY = 0.5
#: A worker may be silent for this share of `dead_after`, and at least for so many heartbeats.
SILENT_SHARE = 0.2
HEARTBEATS = 4
#: Seconds for which a worker may start no task before its tasks go to others.
LONGEST_PAUSE = 2.0
#: Seconds for which a retiring worker may finish the tasks that it is running.
LAST_TASKS = 10.0
#: Seconds in which the workers and the scheduler hear what has just been sent to them.
MESSAGE_DELAY = 0.05


@dataclass
class _SignsOfLife:
    last_seen: float = 0.0
    #: Seconds, as counted while the scheduler itself was listening.
    silent_for: float = 0.0
    paused_for: float = 0.0
    #: How often the others are still to be told to stop fetching from it. Once is not enough,
    #: since a fetch may be about to begin.
    warnings_left: int = 0


class Absences:
    def __init__(self, scheduler: Scheduler, pins: Pins, shuffles: Mapping[str, Shuffle]) -> None:
        self._scheduler = scheduler
        self._pins = pins
        self._shuffles = shuffles
        #: Workers that are in the cluster, but have been silent for too long.
        self.silent: set[str] = set()
        self._signs: dict[str, _SignsOfLife] = defaultdict(_SignsOfLife)
        #: Tasks that were on a worker when it fell silent, and so may be the cause.
        self._suspects: set[Key] = set()
        #: The longest silence from which a worker has come back.
        self._longest_silence = 0.0

    def check(self) -> None:
        for worker in list(self._scheduler.workers.values()):
            signs = self._listen(worker)
            is_another_running = any(other is not worker for other in self._scheduler.running)
            if not (is_another_running and self._shuffles):
                continue
            if worker.address in self.silent or signs.silent_for > self._allowed_silence(worker):
                self._pass_over(worker, signs)
            elif signs.paused_for > LONGEST_PAUSE:
                self._take_tasks(worker)

    def _listen(self, worker: WorkerState) -> _SignsOfLife:
        signs = self._signs[worker.address]
        signs.silent_for += CHECK_EVERY
        signs.paused_for += CHECK_EVERY
        if worker.status == Status.running:
            signs.paused_for = 0.0
        if worker.last_seen != signs.last_seen:
            if worker.address in self.silent:
                self.silent.remove(worker.address)
                self._longest_silence = max(self._longest_silence, signs.silent_for)
            signs.last_seen = worker.last_seen
            signs.silent_for = 0.0
        return signs

    def _allowed_silence(self, worker: WorkerState) -> float:
        """A task that silences one worker after another is given time to finish."""
        seconds = min(shuffle.spec.dead_after for shuffle in self._shuffles.values())
        if not any(task.key in self._suspects for task in worker.processing):
            seconds *= SILENT_SHARE
        beats = HEARTBEATS * heartbeat_interval(len(self._scheduler.workers))
        return max(seconds, beats, 2 * self._longest_silence)

    def _take_tasks(self, worker: WorkerState) -> None:
        """Give a paused worker's tasks to others. Those that it is running are left to finish."""
        held_up = self._tasks_of(worker).difference(worker.executing)
        if held_up:
            held_up &= self._tasks_of_our_queries()
        if held_up:
            self._unpin_and_release(held_up)
            self._note(worker, "was paused")

    def _pass_over(self, worker: WorkerState, signs: _SignsOfLife) -> None:
        """Do without a silent worker. This repeats, as what runs again may need more from it."""
        if worker.status == Status.running:
            self._pause_until_it_wakes(worker)
        is_first = worker.address not in self.silent
        if is_first:
            self.silent.add(worker.address)
            self._suspects.update(task.key for task in worker.processing)
            self._note(worker, "fell silent")
            for shuffle in list(self._shuffles.values()):
                shuffle.lose_rows(worker.address, f"{worker.address} fell silent")
        ours = self._tasks_of_our_queries()
        self._unpin_and_release(ours & self._tasks_of(worker))
        had_results = self._do_without_results(worker, ours.intersection(worker.has_what))
        if is_first or had_results:
            signs.warnings_left = 2
        if signs.warnings_left:
            signs.warnings_left -= 1
            self._warn_others(worker)

    def _pause_until_it_wakes(self, worker: WorkerState) -> None:
        stimulus = graph.new_stimulus()
        self._scheduler.handle_worker_status_change(Status.paused, worker, stimulus)
        # A worker confirms each change of status, so this undoes the pause when it wakes.
        wake = {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus}
        self._scheduler.worker_send(worker.address, wake)

    def _do_without_results(self, worker: WorkerState, results: set[TaskState]) -> bool:
        """Use other workers' copies, or else compute them again. True if either was done."""
        copied = [task.key for task in results if len(task.who_has or ()) > 1]
        if copied:
            stimulus = graph.new_stimulus()
            self._scheduler.request_remove_replicas(worker.address, copied, stimulus_id=stimulus)
        only_here = list(filter(graph.can_compute_again, results.intersection(worker.has_what)))
        if only_here:
            graph.release(self._scheduler, only_here)
            for shuffle in list(self._shuffles.values()):
                shuffle.redo()
        return bool(copied or only_here)

    def _warn_others(self, worker: WorkerState) -> None:
        """They stop fetching from it, as if it had gone."""
        stimulus = graph.new_stimulus()
        for other in self._scheduler.workers.keys() - {worker.address}:
            gone = {"op": "remove-worker", "worker": worker.address, "stimulus_id": stimulus}
            self._scheduler.worker_send(other, gone)

    def _unpin_and_release(self, tasks: set[TaskState]) -> None:
        for task in tasks:
            self._pins.unpin(task)
        graph.release(self._scheduler, tasks)

    def _tasks_of(self, worker: WorkerState) -> set[TaskState]:
        return {*worker.processing, *self._pins.stuck_on(worker.address)}

    def _tasks_of_our_queries(self) -> set[TaskState]:
        barriers = []
        for shuffle in self._shuffles.values():
            barriers += graph.known(self._scheduler, shuffle.barriers)
        return graph.tasks_of_queries(barriers)

    def _note(self, worker: WorkerState, reason: str) -> None:
        for shuffle in self._shuffles.values():
            shuffle.note_passed_over(worker.address, reason)


class Retirements:
    def __init__(
        self, scheduler: Scheduler, shuffles: Mapping[str, Shuffle], silent: Collection[str]
    ) -> None:
        self._scheduler = scheduler
        self._shuffles = shuffles
        self._silent = silent
        #: In case a new holder retires too.
        self._one_at_a_time = asyncio.Lock()
        self._original: Callable[..., Awaitable[dict[str, object]]] = scheduler.retire_workers
        self._handler = scheduler.handlers["retire_workers"]
        scheduler.handlers["retire_workers"] = self._retire_workers
        vars(scheduler)["retire_workers"] = self._retire_workers

    def close(self) -> None:
        self._scheduler.handlers["retire_workers"] = self._handler
        del vars(self._scheduler)["retire_workers"]

    async def _retire_workers(
        self,
        workers: list[str] | None = None,
        *,
        close_workers: bool = False,
        remove: bool = True,
        **options: object,
    ) -> dict[str, object]:
        """First Dask stops the workers and moves their results, and then we move their rows."""
        if workers is not None:
            # A cluster that scales down gives names, which Dask would fail to find.
            workers = [self._scheduler.aliases.get(worker, worker) for worker in workers]
        retiring = await self._original(workers, remove=False, **options)
        deadline = time.monotonic() + LAST_TASKS
        async with self._one_at_a_time:
            for address in retiring:
                await self._hand_over_all(address, deadline)
        await asyncio.sleep(MESSAGE_DELAY)
        # This also moves the results that they have finished meanwhile.
        return await self._original(list(retiring), close_workers=close_workers, remove=remove)

    async def _hand_over_all(self, address: str, deadline: float) -> None:
        """In each shuffle of the worker's. Its last tasks may add further ones meanwhile."""
        done: set[Shuffle] = set()
        while address not in self._silent:
            own = [one for one in self._shuffles.values() if address in one.holders.names]
            left = [shuffle for shuffle in own if shuffle not in done]
            if not left:
                return
            done.add(left[0])
            await self._hand_over(left[0], address, deadline - time.monotonic())

    async def _hand_over(self, shuffle: Shuffle, address: str, seconds: float) -> None:
        """If this fails, the worker counts as lost when it goes."""
        running = sorted(graph.addresses(self._scheduler.running))
        if not running:
            return
        inherited = Counter(shuffle.holders.new_holders.values())
        new_holder = min(running, key=lambda worker: inherited[worker])
        # The new holder can serve rows that have been counted, but cannot stand in for a server.
        resumable = [one for one in shuffle.attempts.values() if one.outputs and not one.is_planned]
        name = protocol.handler_name(shuffle.spec.token)
        peers = Peers(self._scheduler, name, "the scheduler", {})
        try:
            await peers.ask(address, protocol.HandOver(new_holder, seconds))
        except EXPECTED:
            return
        if address in shuffle.holders.names and new_holder in shuffle.holders.names:
            shuffle.note_hand_over(address, new_holder, resumable)
