"""All that runs on the scheduler: a plugin for the length of a run."""

import asyncio
import pickle
import time
from collections import defaultdict
from contextlib import suppress
from types import MethodType

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import WorkerState

from executor.files import protocol
from executor.files.protocol import Activity, WorkerHealth, lease_key, plugin_name


class RunSchedulerPlugin(SchedulerPlugin):
    """Passes the client's requests on, and tells it how the workers are.

    It removes itself when the run's client goes, if the client has not removed it.
    """

    def __init__(self, scheduler: Scheduler, run: str, client: str) -> None:
        self.name = plugin_name(run)
        #: By worker, and by the number of the call. A worker that dies leaves its last.
        self.activities: dict[str, dict[int, Activity]] = defaultdict(dict)
        self._scheduler = scheduler
        self._run = run
        self._client = client
        self._workers_answer = pickle.dumps(protocol.answer)
        scheduler.add_plugin(self)
        # One handler serves all runs, and stays: a slow server may call after its run has ended.
        scheduler.handlers[protocol.TELL_ACTIVITY] = MethodType(_note_activity, scheduler)
        scheduler.handlers[self.name] = self._answer

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """Keep an adaptive cluster from retiring the run's workers: Dask cannot see their data."""
        return [w for w in workers if lease_key(self._run, w.address) not in scheduler.tasks]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            self._remove()

    async def _answer(self, request: bytes) -> object:
        match pickle.loads(request):
            case protocol.Forward(calls):
                return await asyncio.gather(*map(self._forward, calls, calls.values()))
            case protocol.ReadHealth():
                workers = self._scheduler.workers
                return pickle.dumps({at: _health(worker) for at, worker in workers.items()})
            case protocol.ReadActivities():
                return pickle.dumps({at: [*own.values()] for at, own in self.activities.items()})
            case protocol.RemovePlugin():
                self._remove()
        return None

    async def _forward(self, address: str, arguments: bytes) -> object:
        """`Client.run` would do the same, over a new connection each time."""
        with suppress(OSError):
            if address in self._scheduler.workers:
                worker = self._scheduler.rpc(address)
                return await worker.run(function=self._workers_answer, args=arguments)
        return None

    def _remove(self) -> None:
        if self._scheduler.handlers.pop(self.name, None):
            self._scheduler.remove_plugin(self.name)
            # A paused worker was given no lease, whose release would make it leave the run.
            leave = pickle.dumps((self._run, protocol.Leave()))
            for address, worker in self._scheduler.workers.items():
                if worker.status == Status.paused:
                    self._scheduler.loop.add_callback(self._forward, address, leave)


def _note_activity(
    scheduler: Scheduler, run: str, address: str, call: int, activity: bytes
) -> None:
    plugin = scheduler.plugins.get(plugin_name(run))
    if isinstance(plugin, RunSchedulerPlugin):
        if told := pickle.loads(activity):
            plugin.activities[address][call] = told
        else:
            plugin.activities[address].pop(call, None)


def _health(worker: WorkerState) -> WorkerHealth:
    is_running = any(task not in worker.long_running for task in worker.executing)
    limit = worker.memory_limit
    return WorkerHealth(
        silence=time.time() - worker.last_seen,
        is_paused=worker.status == Status.paused and not is_running,
        memory=worker.metrics.get("memory", 0) / limit if limit else 0,
    )
