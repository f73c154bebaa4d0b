"""What a transport does, and what it is given to do it with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from executor.client.schedule import Servers
from executor.worker.tally import Tally
from executor.worker.xor import Bytes


@dataclass(frozen=True)
class Network:
    """What all servers agree on for one attempt. It travels over Dask's connections."""

    servers: Servers
    #: Every set of receivers that some message has.
    audiences: Sequence[Servers]
    #: Random bytes, made for this attempt.
    secret: bytes
    encrypted: bool = False
    mtu: int = 1500
    ttl: int = 1


@dataclass(frozen=True)
class Link:
    """One server's end of the network."""

    network: Network
    server: str
    host: str
    #: The sets of receivers that this server sends to.
    audiences: Sequence[Servers]
    #: The bytes a second that it may send, if the user has said.
    rate: float | None
    #: The bytes that it may hold for others before they are checked.
    buffer_limit: int
    #: call(server, method, *args) runs `on_<method>` of that server's transport.
    call: Callable[..., Future[Any]]
    #: Says that the calling task is about to wait, and has no use for a CPU.
    idle: Callable[[], None]
    tally: Tally


class Transport(ABC):
    """Moves one attempt's bundles. Dask carries a ticket along each edge of the graph."""

    def __init__(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    def post(self, round: int, bundles: Mapping[Servers, Bytes]) -> Mapping[str, Any]:
        """Send each bundle to its receivers, and return a ticket for each receiver."""

    @abstractmethod
    def collect(self, sender: str, round: int, ticket: Any) -> list[Bytes]:
        """The sender's bundles for this server, in the order in which they were posted."""

    def probe(self) -> None:  # noqa: B027 (optional)
        """Raise TransportUnusable if what this server sends would not arrive."""

    def forget(self, round: int) -> None:  # noqa: B027 (optional)
        """Every receiver has decoded the round."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Stop sending, and free sockets and threads."""


def by_receiver(items: Mapping[Servers, Any]) -> dict[str, list[Any]]:
    """For each receiver, the items of the audiences that it is in."""
    result: dict[str, list[Any]] = {}
    for receivers, item in items.items():
        for receiver in receivers:
            result.setdefault(receiver, []).append(item)
    return result
