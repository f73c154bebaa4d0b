"""Which workers hold the rows of one shuffle.

A split's rows stay on the worker that ran it, its *maker*. If that worker retires, it hands them to
another, its *heir*. Dask sees only the split's receipt, so the receipt is kept where the rows are.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import WorkerState
from msgspec import msgpack
from tornado.ioloop import IOLoop

from executor.frames import protocol
from executor.frames.protocol import NAME
from executor.frames.scheduler import graph


class RowHolders:
    def __init__(self, scheduler: Scheduler, token: str) -> None:
        self._scheduler = scheduler
        self._token = token
        #: Of the workers that take part, by their addresses.
        self.names: dict[str, str] = {}
        #: For each worker that has retired, the one that has its rows.
        self.heirs: dict[str, str] = {}
        #: The worker that ran each split.
        self._makers: dict[Key, str] = {}
        #: The splits whose receipts Dask may have on another worker than their rows.
        self._astray: set[Key] = set()
        #: For workers that do not take part yet.
        self._unsent_news: dict[str, list[protocol.News]] = defaultdict(list)

    # Workers

    def add(self, worker: WorkerState) -> list[protocol.News]:
        """Returns the news that the worker has missed."""
        self.names[worker.address] = str(worker.name)
        return [protocol.Heirs(self.heirs), *self._unsent_news.pop(worker.address, ())]

    def tell(self, worker: str, news: protocol.News) -> None:
        if worker in self.names:
            message = {"op": NAME, "token": self._token, "news": msgpack.encode(news)}
            self._scheduler.worker_send(worker, message)
        else:
            self._unsent_news[worker].append(news)

    def tell_all(self, news: protocol.News) -> None:
        for worker in self.names:
            self.tell(worker, news)

    def holder(self, maker: str) -> str:
        return self.heirs.get(maker, maker)

    def held_by(self, worker: str | None) -> list[Key]:
        """The splits whose rows it has."""
        return [key for key, maker in self._makers.items() if self.holder(maker) == worker]

    def bequeath(self, retiring: str, heir: str) -> None:
        self._astray.update(self.held_by(retiring))
        for maker in [retiring, *self.heirs]:
            if self.holder(maker) == retiring:
                self.heirs[maker] = heir
        self.tell_all(protocol.Heirs(self.heirs))

    # Receipts

    def keep(self, makers: Mapping[Key, str]) -> None:
        """Dask would release the receipts of these splits as soon as the barrier has run."""
        self._makers.update(makers)
        self._astray.update(makers)
        self._scheduler.client_desires_keys(makers, client=NAME)

    def forget(self, splits: Collection[Key]) -> None:
        for key in splits:
            self._makers.pop(key, None)
        self._let_go(splits)

    def drop_rows(self) -> None:
        self.tell_all(protocol.Ended(None))
        # No transition may start within another.
        IOLoop.current().add_callback(self._let_go, list(self._makers))
        self.names.clear()
        self.heirs.clear()
        self._makers.clear()

    def send_receipts_home(self) -> None:
        """Leave Dask one copy of each receipt, on the worker that has its rows.

        The barrier's worker has fetched them all, and Dask's memory manager would drop either copy.
        Losing that worker would then cost the splits of others.
        """
        scheduler = self._scheduler
        to_fetch = defaultdict(list)
        to_drop = defaultdict(list)
        self._astray.intersection_update(self._makers)
        for task in graph.known(scheduler, self._astray):
            home = self.holder(self._makers[task.key])
            copies = graph.addresses(task.who_has or ())
            if copies and home not in copies and home in scheduler.workers:
                to_fetch[home].append(task.key)
            elif not task.waiters:
                self._astray.remove(task.key)
                if home in copies:
                    for worker in copies - {home}:
                        to_drop[worker].append(task.key)
        stimulus = graph.new_stimulus()
        for worker, keys in to_fetch.items():
            scheduler.request_acquire_replicas(worker, keys, stimulus_id=stimulus)
        for worker, keys in to_drop.items():
            scheduler.request_remove_replicas(worker, keys, stimulus_id=stimulus)

    def _let_go(self, splits: Collection[Key]) -> None:
        scheduler = self._scheduler
        if splits and NAME in scheduler.clients:
            scheduler.client_releases_keys(splits, client=NAME)
            if not scheduler.clients[NAME].wants_what:
                del scheduler.clients[NAME]
