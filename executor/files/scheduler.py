"""The one piece that runs on the scheduler: a plugin for the length of a run."""

import asyncio
import pickle
import time
from contextlib import suppress
from types import MethodType
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import WorkerState

from executor.files import protocol
from executor.files.protocol import Place, Vitals, lease_key, plugin_name, serve


class RunPlugin(SchedulerPlugin):
    """Passes the client's requests on, and tells it how the workers are.

    It removes itself when the run's client goes, if the client has not removed it.
    """

    def __init__(self, scheduler: Scheduler, run: str, client: str) -> None:
        self.name = plugin_name(run)
        self._scheduler, self._run, self._client = scheduler, run, client
        #: Where in the input each worker's mapper is. A worker that dies leaves its last.
        self.places: dict[str, Place | None] = {}
        scheduler.add_plugin(self)
        # One handler serves all runs, and stays: a slow server may call after its run has ended.
        scheduler.handlers[protocol.TELL_PLACE] = MethodType(_note_place, scheduler)
        scheduler.handlers[self.name] = self._answer

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """An adaptive cluster would retire them, since Dask knows nothing of what they hold."""
        return [w for w in workers if lease_key(self._run, w.address) not in scheduler.tasks]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            self._remove()

    async def _answer(self, request: bytes) -> Any:
        match pickle.loads(request):
            case protocol.Forward(calls):
                return await asyncio.gather(*map(self._forward, calls, calls.values()))
            case protocol.ReadVitals():
                now, workers = time.time(), self._scheduler.workers
                return pickle.dumps({at: _vitals(worker, now) for at, worker in workers.items()})
            case protocol.ReadPlaces():
                return pickle.dumps({at: place for at, place in self.places.items() if place})
        return self._remove()

    async def _forward(self, address: str, arguments: bytes) -> Any:
        """`Client.run` would do the same, over a new connection each time."""
        with suppress(OSError):
            if address in self._scheduler.workers:
                worker = self._scheduler.rpc(address)
                return await worker.run(function=pickle.dumps(serve), args=arguments)
        return None

    def _remove(self) -> None:
        if self._scheduler.handlers.pop(self.name, None):
            self._scheduler.remove_plugin(self.name)
            # A paused worker was given no lease, whose release would make it leave the run.
            close = pickle.dumps((self._run, protocol.Close()))
            for address, worker in self._scheduler.workers.items():
                if worker.status == Status.paused:
                    self._scheduler.loop.add_callback(self._forward, address, close)


def _note_place(scheduler: Scheduler, run: str, address: str, place: bytes) -> None:
    plugin = scheduler.plugins.get(plugin_name(run))
    if isinstance(plugin, RunPlugin):
        plugin.places[address] = pickle.loads(place)


def _vitals(worker: WorkerState, now: float) -> Vitals:
    running = any(task not in worker.long_running for task in worker.executing)
    used = worker.metrics.get("memory", 0) / worker.memory_limit if worker.memory_limit else 0
    return Vitals(now - worker.last_seen, worker.status == Status.paused and not running, used)
