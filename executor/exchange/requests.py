"""What the servers of one attempt agree on, and what they ask of each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from executor.exchange.duties import Duties, Manifest, Servers

Reply = TypeVar("Reply")
#: Bytes and seconds, by what they were spent on.
Counts = dict[str, float]


class Request(Struct, Generic[Reply], frozen=True):
    """Something that a worker can be asked, with the type of its reply."""


class Network(Struct, frozen=True):
    transport: str
    addresses: Mapping[str, str]
    #: Every set of receivers that some bundle has, if the transport limits their number.
    receiver_sets: Sequence[Servers]
    #: Random bytes, made for this attempt.
    secret: bytes
    mtu: int
    ttl: int
    groups: str


class Orders(Struct, frozen=True):
    """One server's part in one attempt at a shuffle."""

    attempt: int
    #: By round. Rounds with the same duties share one object, which is sent once.
    duties: Sequence[Duties]
    network: Network
    #: The bytes a second that the server may send, if there is a limit.
    rate: float | None
    compress: bool
    #: Whether the server may have to send in another's place. It keeps each round until `decode`.
    on_call: bool = False


class Deliver(Request[None], frozen=True):
    attempt: int
    sender: str
    #: Each with the sender's manifest, and what the transport needs to `collect` the bytes.
    rounds: Sequence[tuple[int, Manifest, Any]]


class ToTransport(Request[Any], frozen=True):
    """Call `method(transport, *args)` on the receiver's end of the transport."""

    attempt: int
    method: Callable[..., Any]
    args: tuple[Any, ...]
