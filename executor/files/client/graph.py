"""A run's Dask tasks, each pinned to its server's worker.

Tasks do the computing: they map, decode and reduce. They depend on nothing, since values stay in
the workers' plugins, and the client submits each when its time has come.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import Future

from executor.errors import RunFailed, ServerLost
from executor.files import entry, protocol
from executor.files.client.state import Run
from executor.planning.workers import scheduler_of

T = TypeVar("T")
TaskKey = tuple[str | int, ...]
TaskFuture = Future[Any]


class Graph:
    """Tasks of one run. Equal keys run once, so each key has the server and the attempt."""

    def __init__(self, run: Run) -> None:
        self.tasks: dict[TaskKey, Task] = {}
        self._run = run
        self._name = run.submission.name
        self._pins: dict[TaskKey, list[str]] = {}

    def lease(self, server: str) -> TaskKey:
        key = protocol.lease_key(self._name, self._run.workers[server].address)
        return self._add(key, server, bool)

    def reduce(self, server: str, request: protocol.Reduce, number: int, attempt: int) -> TaskKey:
        key = f"coded-reduce-{self._name}", server, number, request.wave, attempt
        return self._add(key, server, entry.perform, self._name, server, request)

    def step(self, server: str, request: protocol.Map | protocol.Decode) -> TaskKey:
        kind = "map" if isinstance(request, protocol.Map) else "decode"
        stage = 0 if isinstance(request, protocol.Map) else request.stage
        key = f"coded-{kind}-{self._name}", server, stage, request.rounds[0], request.attempt
        return self._add(key, server, entry.perform, self._name, server, request)

    def submit(self) -> dict[TaskKey, TaskFuture]:
        """Send the graph as it is: any optimisation would drop the pins."""
        keys = list(self.tasks)
        if not keys:
            return {}
        layer = MaterializedLayer(self.tasks, annotations={"workers": self._pins.get})
        graph = HighLevelGraph({self._name: layer}, {self._name: set()})
        futures = self._run.client.get(graph, keys, sync=False, fifo_timeout="0ms")
        self._run.journal.tasks += len(keys)
        return dict(zip(keys, futures, strict=True))

    def _add(
        self, key: TaskKey, server: str, function: Callable[..., object], *args: object
    ) -> TaskKey:
        self.tasks[key] = Task(key, function, *args)
        self._pins[key] = [self._run.workers[server].address]
        return key


class Steps:
    """Runs maps and decodes. Those of one round that are asked for at one time go in one graph.

    That costs far less than a graph for each. Dask runs earlier graphs first, and so the rounds
    in their order.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unsent: dict[int, Graph] = {}
        self._submitted: dict[TaskKey, TaskFuture] = {}

    @asynccontextmanager
    async def done(
        self, server: str, request: protocol.Map | protocol.Decode
    ) -> AsyncIterator[TaskFuture]:
        """The finished task, which is released after the block."""
        round = request.rounds[0]
        graph = self._unsent.setdefault(round, Graph(self._run))
        key = graph.step(server, request)
        try:
            await asyncio.sleep(0)  # for the others to add theirs
            if graph is self._unsent.get(round):
                del self._unsent[round]
                self._submitted |= graph.submit()
            await finished(self._submitted[key])
            yield self._submitted[key]
        finally:
            del graph.tasks[key]
            if future := self._submitted.pop(key, None):
                future.release()


async def finished(future: TaskFuture) -> None:
    """Raise what the task raised."""
    if error := await future.exception():
        raise error
    if future.cancelled():
        raise RunFailed("the scheduler cancelled the job's tasks: it may have closed or restarted")


async def fetch(future: Future[T], server: str) -> T:
    """A finished task's result.

    `Client.gather` batches its requests, so one frozen worker would hold up all the others.
    """
    reply = await scheduler_of(future.client).gather(keys=[future.key])
    if reply["status"] != "OK":
        raise ServerLost(server, "died")
    result: T = reply["data"][future.key]
    return result
