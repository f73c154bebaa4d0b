"""One server's part in one attempt at the shuffle: a plan's duties, over one transport."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from executor.client.schedule import Duties, Servers
from executor.transports.base import Network, Transport
from executor.worker.node import Manifest, Node


@dataclass(frozen=True)
class Orders:
    """What the client tells one server at the start of an attempt."""

    number: int
    #: By round. Rounds with the same duties share one object, which is sent once.
    duties: Sequence[Duties]
    reducers: Mapping[int, str]
    addresses: Mapping[str, str]
    transport: str
    network: Network
    rate: float | None


class Mapped(NamedTuple):
    #: Rows of (batch, function, length, digest), for the client to compare between replicas.
    facts: NDArray[np.uint64]
    #: The bytes of the messages that the server now has to send.
    outgoing: int


@dataclass(frozen=True)
class Parcel:
    """What Dask carries from a sender to one receiver in one round."""

    manifest: Manifest
    ticket: Sequence[Any]

    def __sizeof__(self) -> int:
        return self.manifest.nbytes + sum(getattr(item, "nbytes", 0) for item in self.ticket)


class Attempt:
    def __init__(self, orders: Orders, node: Node, transport: Transport) -> None:
        self.orders, self.node, self.transport = orders, node, transport
        self._outbox: dict[int, dict[str, Parcel]] = {}
        self._finished: set[int] = set()

    def finish(self, rounds: int) -> None:
        """Let go of the rounds, given as a bit mask, that every receiver has decoded."""
        for round in range(rounds.bit_length()):
            if rounds >> round & 1 and round not in self._finished:
                self._finished.add(round)
                self._outbox.pop(round, None)
                self.transport.forget(round)
                self.node.store.finish(round)

    def map(self, round: int, finished: int) -> Mapped:
        self.finish(finished)
        duties = self.orders.duties[round]
        facts = self.node.map(round, duties.wanted)
        return Mapped(facts, sum(self.node.message_lengths(round, duties).values()))

    def encode(self, round: int) -> dict[str, float]:
        tally = self.node.tally
        with tally.timing("encode"):
            encoded = self.node.encode(round, self.orders.duties[round], self.orders.reducers)
        tickets = self.transport.post(round, encoded.bundles)
        tally.add(messages=sum(map(len, encoded.bundles.values())), padding=encoded.padding)
        self._outbox[round] = {to: Parcel(encoded.manifests[to], tickets[to]) for to in tickets}
        return tally.read()

    def send(self, round: int, receiver: str) -> Parcel:
        parcel = self._outbox[round][receiver]
        self.node.tally.add(wire=parcel.__sizeof__())
        return parcel

    def decode(self, round: int, senders: Servers, *parcels: Parcel) -> None:
        received = [
            (parcel.manifest, self.transport.collect(sender, round, parcel.ticket))
            for sender, parcel in zip(senders, parcels, strict=True)
        ]
        with self.node.tally.timing("decode"):
            steps = self.orders.duties[round].steps[senders]
            self.node.decode(self.orders.number, round, steps, received)
