"""All the shuffles on a scheduler: their beginnings, attempts, losses and ends."""

import time
from collections.abc import Iterable

from distributed import Scheduler
from distributed.scheduler import TaskState
from distributed.system import MEMORY_LIMIT
from msgspec import msgpack

from executor.frames import protocol
from executor.frames.protocol import BARRIER, NAME, Absentee, ShuffleOutcome, Spec
from executor.frames.scheduler import graph
from executor.frames.scheduler.pins import Pins
from executor.frames.scheduler.shuffle import Shuffle, ShuffleAttempt

#: Attempts that may fail while all their workers live.
MOST_TROUBLES = 4
#: The part of the cluster's memory that may be taken by rows whose outputs are all done.
KEPT = 0.05

# Keys in a task's metadata, which lasts for as long as Dask knows the task.
DIGEST = f"{NAME}-digest"
STOOD_DOWN = f"{NAME}-stood-down"


class Shuffles:
    def __init__(self, scheduler: Scheduler, pins: Pins) -> None:
        self._scheduler = scheduler
        self._pins = pins
        self.by_token: dict[str, Shuffle] = {}
        #: Workers that are in the cluster, but whose rows cannot be had for now.
        self.unreachable: set[str] = set()

    def all(self) -> list[Shuffle]:
        return list(self.by_token.values())

    def notice(self, tasks: Iterable[TaskState]) -> None:
        """Start to follow the shuffles of these splits or barriers."""
        for task in tasks:
            for near in (task, *task.dependents):
                if near.group.name.startswith(BARRIER) and graph.is_needed(near):
                    self._of(near)

    # What tasks ask

    def join(self, request: protocol.TakePart) -> list[protocol.News] | None:
        self.notice(graph.known(self._scheduler, [request.key]))
        shuffle = self.by_token.get(request.token)
        worker = self._scheduler.workers.get(request.worker)
        if shuffle is None or worker is None:
            return None
        if request.is_first:
            for progress in shuffle.progress():
                progress.busy[worker.address] = 0.0
        return shuffle.enrol(worker)

    def stand_down(self, request: protocol.StandDown) -> bool:
        """Of a partition's replicas, only the last to lose its worker is computed again."""
        others = graph.known(self._scheduler, request.others)
        may = any(not (other.metadata or {}).get(STOOD_DOWN) for other in others)
        for task in graph.known(self._scheduler, [request.key]):
            task.metadata = {**(task.metadata or {}), STOOD_DOWN: may}
        return may

    def begin(self, request: protocol.BeginAttempt) -> protocol.Begun | None:
        barrier = self._scheduler.tasks.get(request.key)
        if not (barrier and barrier.processing_on):
            return None
        if barrier.processing_on.address != request.worker:  # it has been taken from that worker
            return None
        shuffle = self._of(barrier)
        shuffle.end_attempt(barrier.key)
        holders = {key: shuffle.holder(maker) for key, maker in request.splits.items()}
        usable = shuffle.members.keys() - self.unreachable
        if lost := [key for key, holder in holders.items() if holder not in usable]:
            shuffle.redo(lost, [barrier.key])
            return None
        shuffle.keep(request.splits)
        self._undo_if_changed(barrier, request.digest)
        setback = shuffle.setback
        if request.planned and not self._pins.allowed(barrier).issuperset(request.planned):
            setback = "its outputs could not run on the plan's workers"
        attempt = ShuffleAttempt(
            number=time.monotonic_ns(),  # no other attempt has had it, even of an earlier plugin
            barrier=barrier.key,
            holders=set(holders.values()),
            is_planned=bool(request.planned) and not setback,
            unfinished={barrier.key, *(task.key for task in barrier.waiters or ())},
        )
        shuffle.attempts[barrier.key] = attempt
        return protocol.Begun(attempt.number, shuffle.heirs, setback)

    def trouble(self, request: protocol.Trouble) -> bool:
        if (shuffle := self.by_token.get(request.token)) is None:
            return True
        for attempt in list(shuffle.attempts.values()):
            if attempt.number == request.attempt:
                shuffle.troubles += 1
                if shuffle.troubles > MOST_TROUBLES:
                    return False
                shuffle.setback = request.reason
                shuffle.redo(shuffle.held_by(request.worker), [attempt.barrier])
        return True

    # What the scheduler sees

    def remove(self, address: str) -> None:
        for shuffle in self.all():
            name = shuffle.members.pop(address, None)
            if name is not None and address not in shuffle.heirs:
                shuffle.outcome.lost.append(Absentee(name, address, "left the cluster"))
        self.lose_rows(address, f"{address} was lost")

    def lose_rows(self, address: str, why: str) -> None:
        for shuffle in self.all():
            stopped = [key for key, one in shuffle.attempts.items() if address in one.holders]
            if stopped:
                shuffle.setback = why
            shuffle.redo(shuffle.held_by(address), stopped)

    def settle(self, task: TaskState, worker: str) -> None:
        """A task has finished on this worker, or it has failed or been released."""
        if task.state == "memory" and task.metadata:
            for encoded in task.metadata.pop(NAME, ()):
                told = msgpack.decode(encoded, type=ShuffleOutcome)
                if told.token in self.by_token:
                    self.by_token[told.token].hear(told)
        is_needed = graph.is_needed(task)
        is_over = task.state == "memory" or not is_needed
        for shuffle in self.all():
            if task.state == "memory":
                shuffle.finish(task.key, worker)
            if task.key in shuffle.barriers and not is_needed:
                shuffle.end_attempt(task.key)
                self._end_if_unneeded(shuffle)
            elif task.key in shuffle.awaited and is_over:
                shuffle.awaited.remove(task.key)
                if not shuffle.awaited:
                    self._end_if_unneeded(shuffle)

    def _of(self, barrier: TaskState) -> Shuffle:
        spec: Spec = barrier.run_spec.args[0]  # type: ignore[union-attr]
        if spec.token not in self.by_token:
            self.by_token[spec.token] = Shuffle(self._scheduler, spec)
        self.by_token[spec.token].add_barrier(barrier)
        return self.by_token[spec.token]

    def _undo_if_changed(self, barrier: TaskState, digest: int) -> None:
        """An input that is computed again may give other rows. Old outputs would then repeat some
        rows and lack others, so they go, with all that was made of them.
        """
        metadata = barrier.metadata or {}
        barrier.metadata = {**metadata, DIGEST: digest}
        if metadata.get(DIGEST, digest) != digest:
            graph.release(self._scheduler, graph.descendants(barrier.dependents))

    def _end_if_unneeded(self, shuffle: Shuffle) -> None:
        """While its query runs on, a shuffle keeps its rows if there is room, for a later loss."""
        barriers = graph.known(self._scheduler, shuffle.barriers)
        if any(map(graph.is_needed, barriers)):
            return
        for task in graph.descendants(barriers):
            is_wanted = any(client.client_key != NAME for client in task.who_wants or ())
            if is_wanted and task.state in graph.PENDING:
                shuffle.awaited.add(task.key)
        resting = [other for other in self.all() if other.awaited and other.members]
        kept = sum(other.outcome.value_bytes for other in resting)
        if not shuffle.awaited or kept > KEPT * (self._scheduler.total_memory or MEMORY_LIMIT):
            shuffle.drop_rows()
        if not shuffle.awaited:
            del self.by_token[shuffle.spec.token]
