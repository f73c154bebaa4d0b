"""Which workers hold the rows of one shuffle.

A split's rows stay on the worker that ran it. If that worker retires, it hands them to another, its
*heir*. Dask sees only the split's receipt, so we keep that where the rows are: both are then lost
together. Dask keeps the receipts because the plugin poses as a client that wants them.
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
        #: The name of each worker that takes part, by its address.
        self.names: dict[str, str] = {}
        #: For each worker that has retired, the one that has its rows.
        self.heirs: dict[str, str] = {}
        #: The worker that ran each split.
        self._ran_on: dict[Key, str] = {}
        #: The splits whose receipts Dask may have on another worker than their rows.
        self._misplaced: set[Key] = set()
        #: For workers that do not take part yet.
        self._unsent_news: dict[str, list[protocol.News]] = defaultdict(list)

    # Workers

    def take_part(self, worker: WorkerState) -> list[protocol.News]:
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

    def holder(self, worker: str) -> str:
        """Who has the rows that were split on this worker."""
        return self.heirs.get(worker, worker)

    def held_by(self, holder: str | None) -> list[Key]:
        """The splits whose rows it has."""
        return [key for key, worker in self._ran_on.items() if self.holder(worker) == holder]

    def name_heir(self, retiring: str, heir: str) -> None:
        self._misplaced.update(self.held_by(retiring))
        for worker in [retiring, *self.heirs]:
            if self.holder(worker) == retiring:
                self.heirs[worker] = heir
        self.tell_all(protocol.Heirs(self.heirs))

    # Receipts

    def keep(self, ran_on: Mapping[Key, str]) -> None:
        """Dask would release the receipts of these splits as soon as the barrier has run."""
        self._ran_on.update(ran_on)
        self._misplaced.update(ran_on)
        self._scheduler.client_desires_keys(ran_on, client=NAME)

    def forget(self, splits: Collection[Key]) -> None:
        for key in splits:
            self._ran_on.pop(key, None)
        self._release_receipts(splits)

    def drop_rows(self) -> None:
        self.tell_all(protocol.Ended(None))
        # No transition may start within another.
        IOLoop.current().add_callback(self._release_receipts, list(self._ran_on))
        self.names.clear()
        self.heirs.clear()
        self._ran_on.clear()

    def move_receipts_to_rows(self) -> None:
        """Leave Dask one copy of each receipt, on the worker that has its rows.

        The barrier's worker has fetched them all, and Dask's memory manager would drop either copy.
        Losing that worker would then cost the splits of others.
        """
        scheduler = self._scheduler
        to_fetch = defaultdict(list)
        to_drop = defaultdict(list)
        self._misplaced.intersection_update(self._ran_on)
        for task in graph.known(scheduler, self._misplaced):
            holder = self.holder(self._ran_on[task.key])
            copies = graph.addresses(task.who_has or ())
            if copies and holder not in copies and holder in scheduler.workers:
                to_fetch[holder].append(task.key)
            elif not task.waiters:
                self._misplaced.remove(task.key)
                if holder in copies:
                    for worker in copies - {holder}:
                        to_drop[worker].append(task.key)
        stimulus = graph.new_stimulus()
        for worker, keys in to_fetch.items():
            scheduler.request_acquire_replicas(worker, keys, stimulus_id=stimulus)
        for worker, keys in to_drop.items():
            scheduler.request_remove_replicas(worker, keys, stimulus_id=stimulus)

    def _release_receipts(self, splits: Collection[Key]) -> None:
        scheduler = self._scheduler
        if splits and NAME in scheduler.clients:
            scheduler.client_releases_keys(splits, client=NAME)
            if not scheduler.clients[NAME].wants_what:
                del scheduler.clients[NAME]
