"""The task graph of a round, with every task pinned to its server's worker.

    sender:     map --> send --+
                               +--> barrier --> decode        ... and after a wave: reduce
    receiver:   map ------------------------------^

The graph carries only order. Values stay in the workers' plugins, which push messages straight to
each other. Where a plan forwards, a server's decode is followed by the next stage's send.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, Future

from executor.errors import RunFailed, ServerLost
from executor.exchange.duties import Stage
from executor.exchange.requests import Request
from executor.files import protocol
from executor.planning.cluster import scheduler_of
from executor.planning.schedule import Schedule

Key = tuple[Any, ...]


class Role(NamedTuple):
    """What a task of a round is."""

    phase: str
    server: str
    stage: int = 0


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

    def round(
        self, attempt: int, rounds: range, schedules: Sequence[Schedule], hub: str
    ) -> dict[Role, Key]:
        """Add the tasks of these rounds. Barriers run on `hub`."""
        keys: dict[Role, Key] = {}
        latest: dict[str, Key] = {}  # each server's last map or decode

        def add(role: Role, request: Request[Any], *after: Key | None) -> Key:
            key = f"coded-{role.phase}-{self._run}", role.server, role.stage, rounds[0], attempt
            keys[role] = self._request(key, request, *filter(None, after))
            return key

        for server in schedules[0]:
            if any(one[server].wanted or one[server].stages for one in schedules):
                latest[server] = add(Role("map", server), protocol.Map(attempt, rounds))
        barrier: Key | None = None
        for number, stages in enumerate(_stages(schedules)):
            send, decode = (
                kind(attempt, rounds, number) for kind in (protocol.Send, protocol.Decode)
            )
            senders = tuple(s for s in stages if any(stage.contents for stage in stages[s]))
            sends = [add(Role("send", s, number), send, latest[s], barrier) for s in senders]
            barrier = f"coded-barrier-{self._run}", hub, number, rounds[0], attempt
            self._add(barrier, hub, protocol.barrier, senders, *map(TaskRef, sends))
            keys[Role("barrier", hub, number)] = barrier
            for server, own in stages.items():
                if any(stage.steps for stage in own):
                    role = Role("decode", server, number)
                    latest[server] = add(role, decode, latest[server], barrier)
        return keys

    def _request(self, key: Key, request: Request[Any], *after: Key) -> Key:
        arguments = self._run, key[1], request, *map(TaskRef, after)
        return self._add(key, key[1], protocol.perform, *arguments)

    def _add(self, key: Key, server: str, function: Callable[..., Any], *args: Any) -> Key:
        self.tasks[key] = Task(key, function, *args)
        self._pins[key] = [self._addresses[server]]
        return key


def _stages(schedules: Sequence[Schedule]) -> list[dict[str, list[Stage]]]:
    """For each stage, each server's parts in it."""
    stages: list[dict[str, list[Stage]]] = []
    for one in schedules:
        for server, duties in one.items():
            stages += [{} for _ in duties.stages[len(stages) :]]
            for servers, stage in zip(stages, duties.stages, strict=False):
                servers.setdefault(server, []).append(stage)
    return stages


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
