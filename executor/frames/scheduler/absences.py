"""Go on without a worker that is silent or paused, and leave it in the cluster.

A worker whose task holds the GIL is as silent as a frozen one, so neither is removed. Only the
queries that have a shuffle of ours give up what it holds for them. It is used again once it speaks.
"""

from collections import defaultdict
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState, heartbeat_interval

from executor.frames.scheduler import graph
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.shuffles import Shuffles

#: The part of `dead_after` for which a worker may be silent, and the fewest heartbeats.
SILENCE = 0.2
HEARTBEATS = 4
#: Seconds for which a worker may start no task before its tasks go to others.
PAUSE = 2.0


@dataclass
class _Signs:
    last_seen: float = 0.0
    #: Seconds, as counted while the scheduler itself was listening.
    silent: float = 0.0
    stopped: float = 0.0
    is_passed_over: bool = False
    #: How often the others are still to be told to stop fetching from it. Once is not enough,
    #: since a fetch may be about to begin.
    notices: int = 0


class Absences:
    def __init__(self, scheduler: Scheduler, pins: Pins, shuffles: Shuffles) -> None:
        self._scheduler = scheduler
        self._pins = pins
        self._shuffles = shuffles
        self._signs: dict[str, _Signs] = defaultdict(_Signs)
        #: Tasks that were on a worker when it fell silent, and so may be the cause.
        self._suspects: set[Key] = set()
        #: The longest silence from which a worker has come back.
        self._longest = 0.0

    def check(self, seconds: float) -> None:
        """`seconds` have passed since the last check."""
        for worker in list(self._scheduler.workers.values()):
            signs = self._listen(worker, seconds)
            has_stand_in = any(other is not worker for other in self._scheduler.running)
            if not (has_stand_in and self._shuffles.by_token):
                continue
            if signs.is_passed_over or signs.silent > self._allowed_silence(worker):
                self._pass_over(worker, signs)
            elif signs.stopped > PAUSE and self._take_tasks(worker):
                self._note(worker, "was paused")

    def _listen(self, worker: WorkerState, seconds: float) -> _Signs:
        signs = self._signs[worker.address]
        signs.silent += seconds
        signs.stopped = 0.0 if worker.status == Status.running else signs.stopped + seconds
        if worker.last_seen != signs.last_seen:
            if signs.is_passed_over:
                self._longest = max(self._longest, signs.silent)
                self._shuffles.unreachable.discard(worker.address)
            signs.last_seen = worker.last_seen
            signs.silent = 0.0
            signs.is_passed_over = False
        return signs

    def _allowed_silence(self, worker: WorkerState) -> float:
        """A task that silences one worker after another is given time to finish."""
        seconds = min(shuffle.spec.dead_after for shuffle in self._shuffles.all())
        if not any(task.key in self._suspects for task in worker.processing):
            seconds *= SILENCE
        beats = HEARTBEATS * heartbeat_interval(len(self._scheduler.workers))
        return max(seconds, beats, 2 * self._longest)

    def _take_tasks(self, worker: WorkerState) -> bool:
        """From a worker that starts none. Those that it is running are left to finish."""
        held_up = {*worker.processing, *self._pins.stuck_on(worker.address)}
        held_up.difference_update(worker.executing)
        if held_up:
            held_up &= self._query()
            self._run_elsewhere(held_up)
        return bool(held_up)

    def _pass_over(self, worker: WorkerState, signs: _Signs) -> None:
        """This is repeated, since each result that is made again may need others that it holds."""
        scheduler = self._scheduler
        stimulus = graph.new_stimulus()
        if worker.status == Status.running:
            scheduler.handle_worker_status_change(Status.paused, worker, stimulus)
            # A worker confirms each change of status, so this undoes the pause when it wakes.
            wake = {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus}
            scheduler.worker_send(worker.address, wake)
        is_first = not signs.is_passed_over
        if is_first:
            signs.is_passed_over = True
            self._suspects.update(task.key for task in worker.processing)
            self._shuffles.unreachable.add(worker.address)
            self._note(worker, "fell silent")
            self._shuffles.lose_rows(worker.address, f"{worker.address} fell silent")
        query = self._query()
        self._run_elsewhere(query & {*worker.processing, *self._pins.stuck_on(worker.address)})
        held = query.intersection(worker.has_what)
        copies = [task.key for task in held if len(task.who_has or ()) > 1]
        if copies:
            scheduler.request_remove_replicas(worker.address, copies, stimulus_id=stimulus)
        only_here = list(filter(graph.can_compute_again, held.intersection(worker.has_what)))
        if only_here:
            graph.release(scheduler, only_here)
            for shuffle in self._shuffles.all():
                shuffle.redo()
        if is_first or copies or only_here:
            signs.notices = 2
        if signs.notices:
            signs.notices -= 1
            for other in scheduler.workers.keys() - {worker.address}:
                gone = {"op": "remove-worker", "worker": worker.address, "stimulus_id": stimulus}
                scheduler.worker_send(other, gone)

    def _run_elsewhere(self, tasks: set[TaskState]) -> None:
        for task in tasks:
            self._pins.loosen(task)
        graph.release(self._scheduler, tasks)

    def _query(self) -> set[TaskState]:
        barriers = [key for shuffle in self._shuffles.all() for key in shuffle.barriers]
        return graph.query(graph.known(self._scheduler, barriers))

    def _note(self, worker: WorkerState, reason: str) -> None:
        for shuffle in self._shuffles.all():
            shuffle.note_passed_over(worker.address, reason)
