"""What the scheduler knows of one shuffle: who holds its rows, and what Dask must do again.

Each run of a barrier is an *attempt*. Receipts and rows outlast it, so a lost worker costs only
the splits that it held and a new attempt.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from msgspec import msgpack
from tornado.ioloop import IOLoop

from executor.frames import protocol
from executor.frames.protocol import NAME, Absentee, ShuffleOutcome, Spec
from executor.frames.scheduler import graph
from executor.frames.scheduler.sharing import Progress


@dataclass(eq=False)
class ShuffleAttempt:
    number: int
    barrier: Key
    #: The workers without which it cannot go on.
    holders: set[str]
    is_planned: bool
    #: The barrier and the outputs, until each is done.
    unfinished: set[Key]
    #: Set once the outputs have their workers.
    outputs: Progress | None = None


class Shuffle:
    def __init__(self, scheduler: Scheduler, spec: Spec) -> None:
        self.scheduler = scheduler
        self.spec = spec
        self.outcome = ShuffleOutcome(spec.token)
        # A replica that is moved leaves its partition to the others, and so ends the plan.
        self.splits = Progress(set(), spec.patience, toll=spec.coding.worth if spec.coding else 0.0)
        #: The workers that take part, with their names.
        self.members: dict[str, str] = {}
        #: For each worker that has retired, the one that has its rows.
        self.heirs: dict[str, str] = {}
        #: Queries that differ in what they fuse share a shuffle's rows, but not its barrier.
        self.barriers: set[Key] = set()
        self.attempts: dict[Key, ShuffleAttempt] = {}
        #: Once Dask needs no barrier, the results that clients still wait for.
        self.awaited: set[Key] = set()
        #: How many attempts have failed while their workers lived.
        self.troubles = 0
        #: Why an attempt was given up. No plan is tried after that.
        self.setback: str | None = None
        #: The worker that made each receipt.
        self._makers: dict[Key, str] = {}
        #: The receipts that Dask may have on another worker than their rows.
        self._astray: set[Key] = set()
        self._mail: dict[str, list[protocol.News]] = defaultdict(list)
        self._fetched: Counter[str] = Counter()
        self._began = time.monotonic()

    def add_barrier(self, barrier: TaskState) -> None:
        if barrier.key not in self.barriers:
            self.barriers.add(barrier.key)
            self.splits.unfinished.update(split.key for split in barrier.waiting_on or ())

    def progress(self) -> Iterator[Progress]:
        """Those that are under way."""
        for progress in (self.splits, *(attempt.outputs for attempt in self.attempts.values())):
            if progress and progress.unfinished:
                yield progress

    # Workers

    def enrol(self, worker: WorkerState) -> list[protocol.News]:
        """Returns what the worker has missed."""
        self.members[worker.address] = str(worker.name)
        return [protocol.Heirs(self.heirs), *self._mail.pop(worker.address, ())]

    def tell(self, workers: Iterable[str], news: protocol.News) -> None:
        message = {"op": NAME, "token": self.spec.token, "news": msgpack.encode(news)}
        for worker in workers:
            if worker in self.members:
                self.scheduler.worker_send(worker, message)
            else:
                self._mail[worker].append(news)

    def holder(self, maker: str) -> str:
        return self.heirs.get(maker, maker)

    def held_by(self, worker: str | None) -> list[Key]:
        """The splits whose rows it has."""
        return [key for key, maker in self._makers.items() if self.holder(maker) == worker]

    # Receipts and attempts

    def keep(self, makers: dict[Key, str]) -> None:
        """Dask would release the receipts as soon as the barrier has run."""
        self._makers.update(makers)
        self._astray.update(makers)
        self.scheduler.client_desires_keys(makers, client=NAME)

    def bequeath(self, retiring: str, heir: str) -> None:
        self._astray.update(self.held_by(retiring))
        for maker in [retiring, *self.heirs]:
            if self.holder(maker) == retiring:
                self.heirs[maker] = heir
        self.tell(self.members, protocol.Heirs(self.heirs))

    def send_receipts_home(self) -> None:
        """Leave Dask one copy of each receipt, on the worker that has its rows.

        The barrier's worker has fetched them all, and Dask's memory manager would drop either copy.
        Losing that worker would then cost the splits of others.
        """
        fetch = defaultdict(list)
        drop = defaultdict(list)
        self._astray.intersection_update(self._makers)
        for task in graph.known(self.scheduler, self._astray):
            home = self.holder(self._makers[task.key])
            copies = {worker.address for worker in task.who_has or ()}
            if copies and home not in copies and home in self.scheduler.workers:
                fetch[home].append(task.key)
            elif not task.waiters:
                self._astray.remove(task.key)
                for worker in copies - {home} if home in copies else ():
                    drop[worker].append(task.key)
        stimulus = graph.new_stimulus()
        for worker, keys in fetch.items():
            self.scheduler.request_acquire_replicas(worker, keys, stimulus_id=stimulus)
        for worker, keys in drop.items():
            self.scheduler.request_remove_replicas(worker, keys, stimulus_id=stimulus)

    def redo(self, splits: Collection[Key] = (), barriers: Collection[Key] = ()) -> None:
        """Give these up, with the splits that cannot be kept without them."""
        for barrier in barriers:
            self.end_attempt(barrier)
        self._release([*splits, *barriers])
        for task in graph.known(self.scheduler, self.barriers):
            if task.state == "waiting":
                self._release([split.key for split in graph.outdated_splits(task)])

    def end_attempt(self, barrier: Key) -> None:
        if attempt := self.attempts.pop(barrier, None):
            self.tell(self.members, protocol.Ended(attempt.number))

    def drop_rows(self) -> None:
        self.tell(self.members, protocol.Ended(None))
        # No transition may start within another.
        IOLoop.current().add_callback(_let_go, self.scheduler, list(self._makers))
        self.members.clear()
        self.heirs.clear()
        self._makers.clear()

    def _release(self, keys: Collection[Key]) -> None:
        for key in keys:
            self._makers.pop(key, None)
        _let_go(self.scheduler, keys)
        graph.release(self.scheduler, graph.known(self.scheduler, keys))

    # The report

    def note_passed_over(self, address: str, reason: str) -> None:
        if worker := self.scheduler.workers.get(address):
            self.outcome.passed_over[address] = Absentee(str(worker.name), address, reason)

    def hear(self, told: ShuffleOutcome) -> None:
        """From an output, what it has fetched; from a barrier, the rest."""
        if told.fetched:
            self._fetched.update(told.fetched)
        else:
            told.lost = self.outcome.lost
            told.passed_over = self.outcome.passed_over
            self.outcome = told

    def finish(self, key: Key, worker: str) -> None:
        """Some task is done. It may be none of this shuffle's."""
        for progress in self.progress():
            progress.finish(key, worker)
        for attempt in self.attempts.values():
            if key in attempt.unfinished:
                attempt.unfinished.remove(key)
                if not attempt.unfinished:
                    self._report(attempt)

    def _report(self, attempt: ShuffleAttempt) -> None:
        if progress := attempt.outputs:
            relieved = {move.giver.address for move in progress.asked.values()}
            for address in relieved.intersection(progress.slow_workers(self.spec.patience)):
                if address not in self.outcome.passed_over:
                    self.note_passed_over(address, "was slow")
        self.outcome.fetched = dict(self._fetched)
        self._fetched.clear()  # outputs that are lost later get a report of their own
        self.outcome.seconds = time.monotonic() - self._began
        self.scheduler.log_event(NAME, msgpack.encode(self.outcome))


def _let_go(scheduler: Scheduler, receipts: Collection[Key]) -> None:
    if receipts and NAME in scheduler.clients:
        scheduler.client_releases_keys(receipts, client=NAME)
        if not scheduler.clients[NAME].wants_what:
            del scheduler.clients[NAME]
