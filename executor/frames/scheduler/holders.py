"""Which workers hold the rows of one shuffle.

A split's rows stay on the worker that ran it. If that worker retires, it hands them to another.
Dask sees only the split's result, so we keep that where the rows are: both are then lost together.
Dask keeps the results because the plugin poses as a client that wants them.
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
        self.new_holders: dict[str, str] = {}
        #: The worker that ran each split.
        self._ran_on: dict[Key, str] = {}
        #: The splits whose results Dask may have on another worker than their rows.
        self._misplaced: set[Key] = set()
        #: For workers that do not take part yet.
        self._unsent_updates: dict[str, list[protocol.ShuffleUpdate]] = defaultdict(list)

    # Workers

    def take_part(self, worker: WorkerState) -> list[protocol.ShuffleUpdate]:
        """Returns the updates that the worker has missed."""
        self.names[worker.address] = str(worker.name)
        return [protocol.RowsMoved(self.new_holders), *self._unsent_updates.pop(worker.address, ())]

    def tell(self, worker: str, update: protocol.ShuffleUpdate) -> None:
        if worker in self.names:
            message = {"op": NAME, "token": self._token, "update": msgpack.encode(update)}
            self._scheduler.worker_send(worker, message)
        else:
            self._unsent_updates[worker].append(update)

    def tell_all(self, update: protocol.ShuffleUpdate) -> None:
        for worker in self.names:
            self.tell(worker, update)

    def holder(self, worker: str) -> str:
        """Who has the rows that were split on this worker."""
        return self.new_holders.get(worker, worker)

    def held_by(self, holder: str | None) -> list[Key]:
        """The splits whose rows it has."""
        return [key for key, worker in self._ran_on.items() if self.holder(worker) == holder]

    def note_new_holder(self, retiring: str, new_holder: str) -> None:
        self._misplaced.update(self.held_by(retiring))
        for worker in [retiring, *self.new_holders]:
            if self.holder(worker) == retiring:
                self.new_holders[worker] = new_holder
        self.tell_all(protocol.RowsMoved(self.new_holders))

    # The splits' results

    def keep(self, ran_on: Mapping[Key, str]) -> None:
        """Dask would release the results of these splits as soon as the barrier has run."""
        self._ran_on.update(ran_on)
        self._misplaced.update(ran_on)
        self._scheduler.client_desires_keys(ran_on, client=NAME)

    def forget(self, splits: Collection[Key]) -> None:
        for key in splits:
            self._ran_on.pop(key, None)
        self._release_results(splits)

    def drop_rows(self) -> None:
        self.tell_all(protocol.Ended(None))
        # No transition may start within another.
        IOLoop.current().add_callback(self._release_results, list(self._ran_on))
        self.names.clear()
        self.new_holders.clear()
        self._ran_on.clear()

    def move_results_to_rows(self) -> None:
        """Leave Dask one copy of each result, on the worker that has its rows.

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

    def _release_results(self, splits: Collection[Key]) -> None:
        scheduler = self._scheduler
        if splits and NAME in scheduler.clients:
            scheduler.client_releases_keys(splits, client=NAME)
            if not scheduler.clients[NAME].wants_what:
                del scheduler.clients[NAME]
