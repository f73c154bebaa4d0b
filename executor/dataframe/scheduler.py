"""What runs on the scheduler: plugins that tie data which Dask cannot see to tasks that it can.

Each plugin removes itself when its data goes.
"""

import pickle
from collections.abc import Collection
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState
from tornado.ioloop import IOLoop

from executor.dataframe.protocol import BARRIER, TRANSFER, Caller, Layout
from executor.dataframe.worker.questions import end_run


class RunPlugin(SchedulerPlugin):
    """A shuffle's inboxes last as long as its start task's result, and the other way round."""

    def __init__(self, run: str, caller: Caller, client: str, key: Key, worker: str) -> None:
        self.name = _plugin_name(run)
        self._run, self._caller, self._client, self._key = run, caller, client, key
        self._start_worker = worker
        self._holders: Collection[str] = ()
        self._pinned: list[Key] = []

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        task = scheduler.tasks.get(self._key)
        if not (task and task.processing_on and task.processing_on.address == self._start_worker):
            IOLoop.current().add_callback(self.end)

    def pin(self, layout: Layout) -> None:
        """Run each output task, with whatever Dask has fused to it, where its rows are."""
        self._holders = set(layout.workers)
        if not self._holders <= self._scheduler.workers.keys():
            return self.end()
        outputs = range(len(layout.workers))
        for task in self._scheduler.tasks[self._key].dependents:
            number: Any = task.key[-1] if isinstance(task.key, tuple) else None
            if number in outputs and not (_is_step(task) or task.worker_restrictions):
                self._scheduler.set_restrictions({task.key: {layout.workers[int(number)]}})
                self._pinned.append(task.key)
        return None

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if key == self._key and finish != "memory":
            self._unpin()
            IOLoop.current().add_callback(self.end)  # no transition may start within another

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if worker in self._holders:
            self.end()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client and not self._holders:
            self.end()

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        return [worker for worker in workers if worker.address not in self._holders]

    def end(self) -> None:
        """Drop the rows. If any task still needs them, Dask runs the start task again."""
        scheduler = self._scheduler
        if scheduler.plugins.pop(self.name, None) is None:
            return
        self._unpin()
        start, stimulus = scheduler.tasks.get(self._key), f"coded-end-{self._run}"
        if start and self._holders:
            stale = [start, *filter(_is_step, start.dependents)]
            released: Any = {task.key: "released" for task in stale if task.state == "memory"}
            scheduler.transitions(released, stimulus)
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)
        if not self._holders:
            scheduler.log_event(self._caller.topic, {"action": "cancel", "name": self._run})
        ending = {"op": "run", "function": pickle.dumps(end_run), "args": pickle.dumps([self._run])}
        IOLoop.current().add_callback(scheduler.broadcast, msg=ending, on_error="ignore")

    def _unpin(self) -> None:
        pinned, self._pinned = self._pinned, []
        tasks = self._scheduler.tasks
        self._scheduler.set_restrictions({key: None for key in pinned if key in tasks})


def _is_step(task: TaskState) -> bool:
    """Whether the task is a transfer or the barrier."""
    return isinstance(task.key, tuple) and str(task.key[0]).startswith((TRANSFER, BARRIER))


def _plugin_name(run: str) -> str:
    return f"coded-run-{run}"


def pin(layout: Layout, dask_scheduler: Scheduler) -> bool:
    """Returns whether the run goes on."""
    plugin = dask_scheduler.plugins.get(_plugin_name(layout.run))
    if isinstance(plugin, RunPlugin):
        plugin.pin(layout)
    return is_running(layout.run, dask_scheduler)


def is_running(run: str, dask_scheduler: Scheduler) -> bool:
    return _plugin_name(run) in dask_scheduler.plugins


def restart(run: str, dask_scheduler: Scheduler) -> None:
    plugin = dask_scheduler.plugins.get(_plugin_name(run))
    if isinstance(plugin, RunPlugin):
        plugin.end()


class PlacementPlugin(SchedulerPlugin):
    """Keeps a placed frame's copies while the frame, or any query on it, wants its token."""

    def __init__(self, token: str, copies: Collection[Key]) -> None:
        self.name, self._copies = token, copies

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.client_desires_keys(self._copies, client=self.name)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if key == self.name and finish in ("released", "forgotten"):
            IOLoop.current().add_callback(self._end_if_unwanted)

    def _end_if_unwanted(self) -> None:
        token = self._scheduler.tasks.get(self.name)
        if token and (token.who_wants or token.waiters):  # its worker died
            return
        if self._scheduler.plugins.pop(self.name, None):
            self._scheduler.remove_client(self.name)
