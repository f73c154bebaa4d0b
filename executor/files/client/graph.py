"""A run's Dask tasks, each pinned to its server's worker.

Tasks do the computing: they map, decode and reduce. They depend on nothing, since values stay in
the workers' plugins, and the client submits each when its time has come.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import Client, Future

from executor.errors import RunFailed, ServerLost
from executor.exchange.requests import Request
from executor.files import entry, protocol
from executor.files.client.state import Run
from executor.planning.cluster import scheduler_of

Key = tuple[Any, ...]


class Graph:
    """Tasks of one run. Equal keys run once, so each key has the server and the attempt."""

    def __init__(self, run: str, addresses: Mapping[str, str]) -> None:
        self.tasks: dict[Key, Task] = {}
        self._run, self._addresses = run, addresses
        self._pins: dict[Key, list[str]] = {}

    def submit(self, client: Client, keys: Mapping[Any, Key]) -> dict[Any, Future[Any]]:
        """Send the graph as it is: any optimisation would drop the pins."""
        if not keys:
            return {}
        layer = MaterializedLayer(self.tasks, annotations={"workers": self._pins.get})
        graph = HighLevelGraph({self._run: layer}, {self._run: set()})
        futures = client.get(graph, list(keys.values()), sync=False, fifo_timeout="0ms")
        return dict(zip(keys, futures, strict=True))

    def lease(self, server: str) -> Key:
        return self._add(protocol.lease_key(self._run, self._addresses[server]), server, bool)

    def reduce(self, attempt: int, server: str, number: int, request: protocol.Reduce) -> Key:
        key = f"coded-reduce-{self._run}", server, number, request.wave, attempt
        return self._request(key, request)

    def step(self, server: str, request: protocol.Map | protocol.Decode) -> Key:
        if isinstance(request, protocol.Map):
            name = f"coded-map-{self._run}", server, 0
        else:
            name = f"coded-decode-{self._run}", server, request.stage
        return self._request((*name, request.rounds[0], request.attempt), request)

    def _request(self, key: Key, request: Request[Any]) -> Key:
        return self._add(key, key[1], entry.perform, self._run, key[1], request)

    def _add(self, key: Key, server: str, function: Callable[..., Any], *args: Any) -> Key:
        self.tasks[key] = Task(key, function, *args)
        self._pins[key] = [self._addresses[server]]
        return key


class Steps:
    """Runs maps and decodes. Those asked for at one time go in one graph, which costs far less."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._next: Graph | None = None
        self._submitted: dict[Key, Future[Any]] = {}

    @asynccontextmanager
    async def done(
        self, server: str, request: protocol.Map | protocol.Decode
    ) -> AsyncIterator[Future[Any]]:
        """The finished task, which is released after the block."""
        run = self._run
        graph = self._next = self._next or Graph(run.submission.name, run.addresses)
        key = graph.step(server, request)
        try:
            await asyncio.sleep(0)  # for the others to add theirs
            if graph is self._next:
                self._next = None
                self._submitted |= graph.submit(run.client, {key: key for key in graph.tasks})
                run.journal.tasks += len(graph.tasks)
            await finished(self._submitted[key])
            yield self._submitted[key]
        finally:
            del graph.tasks[key]
            if future := self._submitted.pop(key, None):
                future.release()


async def finished(future: Future[Any]) -> None:
    """Raise what the task raised."""
    if error := await future.exception():
        raise error
    if future.cancelled():
        raise RunFailed("the scheduler cancelled the job's tasks: it may have closed or restarted")


async def fetch(future: Future[Any], server: str) -> Any:
    """A finished task's result.

    `Client.gather` batches its requests, so one frozen worker would hold up all the others.
    """
    reply = await scheduler_of(future.client).gather(keys=[future.key])
    if reply["status"] != "OK":
        raise ServerLost(server, "died")
    return reply["data"][future.key]
