"""The ways to move messages between servers.

A transport is one module here, under the name that users give it, with one `Transport` class. It
moves *bundles*: the bytes of all the messages that a sender has for one set of receivers.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:  # the command line lists the names before it loads numpy
    from executor.exchange.buffers import Bytes
    from executor.exchange.counters import Counters
    from executor.exchange.protocol import Network, Servers

T = TypeVar("T")
#: What a transport tells a receiver, so that it can collect its bundles. Its form is its own.
Payload = Any

# A sender that is behind its rate may catch up in a burst: by so many seconds if it had nothing to
# send, and if it was kept off the processor, as a container at its quota is for 0.1 s at a time.
# More would overflow a switch's queue when all senders are late at once.
IDLENESS = 0.04
LATENESS = 0.085


@dataclass(frozen=True)
class Link:
    """One server's end of the network."""

    network: "Network"
    server: str
    host: str
    #: The sets of receivers that this server sends to.
    receiver_sets: Sequence["Servers"]
    #: The bytes a second that it may send, if the user has said.
    rate: float | None
    #: The most bytes of unverified datagrams that it may buffer.
    buffer_limit: int
    #: call(server, method, *args) awaits an async method of that server's transport.
    call: Callable[..., Awaitable[Any]]
    #: A transport adds what it really sends to `wire`.
    counters: "Counters"


class Transport(ABC):
    """Moves one attempt's bundles of messages. Its methods run on the worker's event loop."""

    #: A sentence for the report, on which bytes this transport saves.
    NOTE: ClassVar[str] = ""
    #: How many distinct sets of receivers it can address. Past that, sets are merged.
    MOST_SETS: ClassVar[int | None] = None

    def __init__(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    async def send(
        self, transfer: int, bundles: Mapping["Servers", "Bytes"]
    ) -> Mapping[str, Payload]:
        """Send the bundles, and return for each receiver a payload that is not None.

        Dask's connections carry the payloads to `collect`. Each sender numbers its transfers from
        0 in each attempt; `link.network.secret` tells attempts apart.
        """

    @abstractmethod
    async def collect(self, sender: str, payload: Payload) -> "Bytes":
        """The sender's bundles for this server, end to end in the order that it gave them."""

    def wire_bytes(self, bundles: Mapping["Servers", "Bytes"]) -> int:
        """What sending the bundles will put on the network."""
        return sum(len(data) * len(receivers) for receivers, data in bundles.items())

    async def probe(self) -> None:  # noqa: B027 (optional)
        """Raise TransportUnusable if what this server sends would not arrive."""

    def forget(self, transfer: int) -> None:  # noqa: B027 (optional)
        """Every receiver has collected the transfer."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Stop sending, and free sockets and threads."""


class Pacer:
    """Books time on a link that carries `rate` bytes a second. None is no limit."""

    def __init__(self, rate: float | None, idleness: float = IDLENESS) -> None:
        #: Whether the sender has had data waiting since it last sent.
        self.is_backlogged = False
        self._rate = rate or float("inf")
        self._idleness = idleness
        self._free_at = 0.0
        self._lock = threading.Lock()

    def book(self, size: int) -> float:
        """Book time on the link, and return how long it is until that time begins."""
        with self._lock:
            now = time.monotonic()
            start = max(self._free_at, now - (LATENESS if self.is_backlogged else self._idleness))
            self._free_at = start + size / self._rate
        return start - now

    def free_in(self) -> float:
        """The seconds until all that is booked has crossed."""
        return self._free_at - time.monotonic()


def names() -> list[str]:
    return [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]


def find(name: str) -> type[Transport]:
    module = import_module(f"{__name__}.{name}")
    for item in vars(module).values():
        is_own_class = isinstance(item, type) and item.__module__ == module.__name__
        if is_own_class and issubclass(item, Transport):
            found: type[Transport] = item
            return found
    raise LookupError(f"{module.__name__} defines no Transport")


def by_receiver(items: Mapping["Servers", T]) -> dict[str, list[T]]:
    """For each receiver, the items of the sets that it is in."""
    result: dict[str, list[T]] = {}
    for receivers, item in items.items():
        for receiver in receivers:
            result.setdefault(receiver, []).append(item)
    return result
