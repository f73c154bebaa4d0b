"""Which workers hold the rows of each shuffle, and what is done again when one is lost.

A shuffle lasts for as long as Dask needs its barrier. Each run of the barrier is an *attempt*.
Receipts are kept meanwhile, so a lost worker costs only the splits that it held and a new attempt.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState
from msgspec import msgpack
from tornado.ioloop import IOLoop

from executor.frames import protocol
from executor.frames.protocol import BARRIER, NAME, Outcome
from executor.frames.scheduler.pins import Pins, is_needed, release, waiting_for

#: Attempts that may fail while all their workers live.
MOST_TROUBLES = 4


@dataclass
class _Attempt:
    number: int
    #: The worker of each split.
    splits: dict[Key, str]
    #: Those, and the workers of the outputs.
    workers: set[str]
    #: The barrier and the outputs, until each is done.
    unfinished: set[Key]


@dataclass
class _Shuffle:
    outcome: Outcome
    began: float = field(default_factory=time.monotonic)
    #: The workers that must hear of its end.
    members: set[str] = field(default_factory=set)
    #: Queries that differ in what they fuse share a shuffle's rows, but not its barrier.
    barriers: dict[Key, _Attempt | None] = field(default_factory=dict)
    receipts: set[Key] = field(default_factory=set)
    fetched: Counter[str] = field(default_factory=Counter)
    troubles: int = 0
    #: Why an attempt was given up. No plan is tried after that.
    setback: str | None = None


class Shuffles:
    def __init__(self, scheduler: Scheduler, pins: Pins) -> None:
        self._scheduler = scheduler
        self._pins = pins
        self._shuffles: dict[str, _Shuffle] = {}

    def is_idle(self) -> bool:
        return not self._shuffles

    def members(self) -> set[str]:
        return set().union(*(shuffle.members for shuffle in self._shuffles.values()))

    def join(self, request: protocol.Join) -> bool:
        if task := self._scheduler.tasks.get(request.key):
            for near in (task, *task.dependents):
                if _is_barrier(near, request.token) and is_needed(near):
                    self._shuffle(request.token).barriers.setdefault(near.key)
        if shuffle := self._shuffles.get(request.token):
            shuffle.members.add(request.worker)
        return shuffle is not None

    def begin(self, request: protocol.Begin) -> protocol.Begun | None:
        barrier = self._scheduler.tasks.get(request.key)
        if not (barrier and barrier.processing_on):
            return None
        shuffle = self._shuffle(request.token)
        self._end_attempt(shuffle, barrier.key)
        shuffle.members.add(request.worker)
        alive = shuffle.members.intersection(self._scheduler.workers)
        if lost := [key for key, worker in request.splits.items() if worker not in alive]:
            self._release([*lost, barrier.key])
            return None
        shuffle.receipts.update(request.splits)
        self._scheduler.client_desires_keys(request.splits, client=NAME)
        self._undo_if_changed(barrier, request.routes)
        allowed = self._pins.allowed(barrier) or {request.worker}
        setback = shuffle.setback
        if request.planned and not allowed.issuperset(request.planned):
            setback = "its outputs could not run on the plan's workers"
        planned = None if setback else request.planned
        turns = self._pin_outputs(barrier, planned or self._share_out(request, allowed))
        # A number that no other attempt has had, even one of an earlier plugin.
        attempt = _Attempt(
            time.monotonic_ns(),
            dict(request.splits),
            {*request.splits.values(), *turns},
            {barrier.key, *(task.key for task in barrier.waiters or ())},
        )
        shuffle.barriers[barrier.key] = attempt
        return protocol.Begun(attempt.number, turns, setback)

    def trouble(self, request: protocol.Trouble) -> bool:
        if (shuffle := self._shuffles.get(request.token)) is None:
            return True
        for barrier, attempt in list(shuffle.barriers.items()):
            if attempt and attempt.number == request.attempt:
                shuffle.troubles += 1
                if shuffle.troubles > MOST_TROUBLES:
                    return False
                self._start_again(shuffle, barrier, request.worker, request.reason)
        return True

    def lose(self, worker: str) -> None:
        for shuffle in list(self._shuffles.values()):
            if worker in shuffle.members:
                shuffle.members.remove(worker)
                shuffle.outcome.lost.append(worker)
            for barrier, attempt in list(shuffle.barriers.items()):
                if attempt and worker in attempt.workers:
                    self._start_again(shuffle, barrier, worker, f"{worker} was lost")

    def settle(self, task: TaskState) -> None:
        """A task has finished, failed or been released."""
        if task.state == "memory" and task.metadata:
            for told in task.metadata.pop(NAME, ()):
                self._hear(msgpack.decode(told, type=Outcome))
        for token, shuffle in list(self._shuffles.items()):
            if task.state == "memory":
                self._report_if_done(shuffle, task.key)
            elif task.key in shuffle.barriers and not is_needed(task):
                self._end_attempt(shuffle, task.key)
                del shuffle.barriers[task.key]
                if not shuffle.barriers:
                    self._end(token)

    def _shuffle(self, token: str) -> _Shuffle:
        return self._shuffles.setdefault(token, _Shuffle(Outcome(token)))

    def _share_out(self, request: protocol.Begin, allowed: set[str]) -> list[str]:
        """Each thread gets a range of outputs. Small shuffles start at different workers."""
        workers = [self._scheduler.workers[address] for address in sorted(allowed)]
        fast = [w for w in workers if w.address in request.fast or str(w.name) in request.fast]
        threads = [worker.address for worker in fast or workers for _ in range(worker.nthreads)]
        shift = int(request.token, 16) if request.outputs < len(threads) else 0
        turns = (output * len(threads) // request.outputs for output in range(request.outputs))
        return [threads[(turn + shift) % len(threads)] for turn in turns]

    def _pin_outputs(self, barrier: TaskState, workers: Sequence[str]) -> dict[str, list[int]]:
        """A task that reads two shuffles stays where the first has put it."""
        turns = defaultdict(list)
        outputs = sorted(
            waiting_for(barrier, len(workers)), key=lambda pair: pair[1].priority or ()
        )
        for number, task in outputs:
            worker = self._pins.where(task) or workers[number]
            self._pins.pin(task, [worker])
            turns[worker].append(number)
        return {worker: list(dict.fromkeys(numbers)) for worker, numbers in turns.items()}

    def _undo_if_changed(self, barrier: TaskState, routes: int) -> None:
        """A random step, computed again, may send rows elsewhere. Old outputs would then repeat
        some rows and lack others, so they go, with all that was made of them.
        """
        barrier.metadata = barrier.metadata or {}
        before = barrier.metadata.get(BARRIER, routes)
        barrier.metadata[BARRIER] = routes
        if before == routes:
            return
        later: set[TaskState] = set()
        frontier = set(barrier.dependents)
        while frontier:
            later |= frontier
            frontier = set().union(*(task.dependents for task in frontier)) - later
        release(self._scheduler, [t for t in later if t.state in ("memory", "processing")])

    def _start_again(self, shuffle: _Shuffle, barrier: Key, lost: str | None, why: str) -> None:
        attempt = shuffle.barriers[barrier]
        assert attempt
        shuffle.setback = why
        self._end_attempt(shuffle, barrier)
        self._release([*(key for key, at in attempt.splits.items() if at == lost), barrier])

    def _release(self, keys: Sequence[Key]) -> None:
        tasks = [self._scheduler.tasks[key] for key in keys if key in self._scheduler.tasks]
        release(self._scheduler, [t for t in tasks if t.state in ("memory", "processing")])

    def _end_attempt(self, shuffle: _Shuffle, barrier: Key) -> None:
        attempt = shuffle.barriers.get(barrier)
        shuffle.barriers[barrier] = None
        if attempt:
            self._tell_members(shuffle, attempt.number)
            for key in attempt.unfinished:
                if task := self._scheduler.tasks.get(key):
                    self._pins.unpin(task)

    def _end(self, token: str) -> None:
        shuffle = self._shuffles.pop(token)
        self._tell_members(shuffle, None)
        if shuffle.receipts:  # no transition may start within another
            IOLoop.current().add_callback(_let_go, self._scheduler, shuffle.receipts)

    def _tell_members(self, shuffle: _Shuffle, attempt: int | None) -> None:
        message = {"op": NAME, "token": shuffle.outcome.token, "attempt": attempt}
        for worker in shuffle.members.intersection(self._scheduler.workers):
            self._scheduler.worker_send(worker, message)

    def _hear(self, told: Outcome) -> None:
        """From an output, what it has fetched; from a barrier, the rest."""
        if (shuffle := self._shuffles.get(told.token)) and told.fetched:
            shuffle.fetched.update(told.fetched)
        elif shuffle:
            told.lost = shuffle.outcome.lost
            shuffle.outcome = told

    def _report_if_done(self, shuffle: _Shuffle, finished: Key) -> None:
        for attempt in shuffle.barriers.values():
            if attempt and finished in attempt.unfinished:
                attempt.unfinished.remove(finished)
                if not attempt.unfinished:
                    shuffle.outcome.fetched = dict(shuffle.fetched)
                    shuffle.outcome.seconds = time.monotonic() - shuffle.began
                    self._scheduler.log_event(NAME, msgpack.encode(shuffle.outcome))


def _is_barrier(task: TaskState, token: str) -> bool:
    name = task.key[0] if isinstance(task.key, tuple) else ""
    return str(name).startswith(f"{BARRIER}-{token}")


def _let_go(scheduler: Scheduler, receipts: set[Key]) -> None:
    if NAME in scheduler.clients:
        scheduler.client_releases_keys(receipts, client=NAME)
        if not scheduler.clients[NAME].wants_what:
            del scheduler.clients[NAME]
