"""The task graph of a round, with every task pinned to its server's worker.

    sender:     map --> encode --> send (one for each receiver)
                                     |       the only edges between workers
    receiver:   map -------------> decode             ... and after all rounds: reduce

Values stay in the worker's plugin; the graph carries order and parcels. A parcel has its own key
and one consumer, or Dask would let receivers fetch it from each other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, get_worker

from executor.client.schedule import Schedule, Servers
from executor.worker.attempt import Attempt
from executor.worker.plugin import anchor_key, find

Key = tuple[Any, ...]


@dataclass
class Graph:
    """Tasks of one run. Equal keys run once, so each key has the attempt and the server."""

    run: str
    addresses: Mapping[str, str]
    tasks: dict[Key, Task] = field(default_factory=dict)
    pins: dict[Key, list[str]] = field(default_factory=dict)

    def add(self, key: Key, server: str, function: Callable[..., Any], *args: Any) -> Key:
        self.tasks[key] = Task(key, function, *args)
        self.pins[key] = [self.addresses[server]]
        return key

    def submit(self, client: Client, keys: Mapping[Any, Key]) -> dict[Any, Future[Any]]:
        """Send the graph as it is: any optimisation would drop the pins."""
        layer = MaterializedLayer(self.tasks, annotations={"workers": self.pins.get})
        graph = HighLevelGraph({self.run: layer}, {self.run: set()})
        futures = client.get(graph, list(keys.values()), sync=False, fifo_timeout="0ms")
        return dict(zip(keys, futures, strict=True))

    def anchor(self, server: str) -> Key:
        return self.add(anchor_key(self.run, server), server, bool)

    def reduce(self, attempt: int, server: str, function: int) -> Key:
        key = f"coded-reduce-{self.run}", server, function, attempt
        return self.add(key, server, _reduce, self.run, server, attempt, function)

    def round(
        self, schedule: Schedule, attempt: int, round: int, finished: int
    ) -> dict[tuple[str, str, Servers], Key]:
        """Add a round. Returns the keys to wait for, by (phase, server, senders)."""

        def key(phase: str, server: str, *others: str) -> Key:
            return f"coded-{phase}-{self.run}", server, *others, round, attempt

        def add(key: Key, method: str, after: list[Key], *args: Any) -> Key:
            where, waits = (self.run, key[1], attempt, method), map(TaskRef, after)
            return self.add(key, key[1], _step, where, len(after), *waits, round, *args)

        ends: dict[tuple[str, str, Servers], Key] = {}
        for server, duties in schedule.items():
            mapped = []
            if duties.wanted:
                ends["map", server, ()] = add(key("map", server), "map", [], finished)
                mapped = [key("map", server)]
            if duties.bundles:
                ends["encode", server, ()] = add(key("encode", server), "encode", mapped)
            for senders in duties.steps:
                parcels = [
                    TaskRef(add(key("send", s, server), "send", [key("encode", s)], server))
                    for s in senders
                ]
                decode = add(key("decode", server, senders[0]), "decode", mapped, senders, *parcels)
                ends["decode", server, senders] = decode
        return ends


def _step(where: tuple[str, str, int, str], waits: int, *args: Any) -> Any:
    run, server, number, method = where
    attempt: Attempt = find(get_worker(), run, server).attempt(number)
    return getattr(attempt, method)(*args[waits:])


def _reduce(run: str, server: str, attempt: int, function: int) -> list[Any]:
    return find(get_worker(), run, server).reduce(attempt, function)
