"""What a server is told before a shuffle, and what servers then ask of each other.

The data goes in *rounds*, which each run the whole plan on a share of it. A server gets an
`ExchangeSpec`, which holds its `Schedule` in each round: what the plan's proof has it send and
decode.

A message is an XOR of *lanes*, and a lane is terms laid end to end, as `coding` draws it. Lanes and
messages have numbers, on which all servers of a round agree. A sender's messages for one set of
receivers travel as one *bundle*. Each receiver also gets a header, which describes them.

The many small items are plain tuples, which travel much faster than classes do. Only jobs on files
have key ranges, sums and replica digests.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from executor.errors import ReplicasDisagree

Servers = tuple[str, ...]
#: Bytes and seconds, by what they were spent on.
Counts = dict[str, float]


class KeyRange(NamedTuple):
    """One of `of` consecutive ranges of a function's keys."""

    function: int
    number: int
    of: int


Function = int | KeyRange
#: (batch, function), or (batches, function) for the sum over several batches.
ValueKey = tuple[int | tuple[int, ...], Function]
#: (value, part, span, parts): the stretch from part/parts to (part + span)/parts of the value.
TermKey = tuple[ValueKey, int, int, int]
#: (message, its lanes, received, known): it is made by XORing received messages and known lanes.
Encoding = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...]]
#: (lane, received, known): the lane is the XOR of received messages and known lanes.
Decoding = tuple[int, tuple[int, ...], tuple[int, ...]]


class ReplicaDigest(NamedTuple):
    """Digests by which the mappers of a batch check that they read and made the same in a round."""

    input: int
    values: int
    #: Of the values, with their order disregarded.
    unordered: int
    server: str


#: By (round, batch).
ReplicaDigests = dict[tuple[int, int], ReplicaDigest]


def check_replicas(known: ReplicaDigests, new: ReplicaDigests) -> None:
    """Add the new replica digests to those known, which must agree with them."""
    for block, theirs in new.items():
        first = known.setdefault(block, theirs)
        same_input = first.input == theirs.input
        if not same_input or first.values != theirs.values:
            _, batch = block
            only_order = same_input and first.unordered == theirs.unordered
            raise ReplicasDisagree(batch, (first.server, theirs.server), same_input, only_order)


def as_key_range(function: Function) -> KeyRange:
    return KeyRange(function, 0, 1) if isinstance(function, int) else function


class Addition(Struct, frozen=True):
    """The total is the sum of the addends, in their order."""

    total: ValueKey
    addends: tuple[ValueKey, ...]


class HeaderContents(Struct):
    """What a sender must describe in its header for one receiver."""

    messages: list[int] = []
    lanes: list[int] = []
    batches: set[int] = set()


class Hop(Struct):
    """What a server sends at one time, and what it then decodes. Only forwarding needs several."""

    #: Its messages, bundled by their receivers.
    bundles: dict[Servers, list[Encoding]] = {}
    #: For each server that it has a message or a replica digest for.
    contents: dict[str, HeaderContents] = {}
    steps: list[Decoding | Addition] = []


class Schedule(Struct):
    """What one server does in one round."""

    hops: list[Hop]
    #: The functions whose values it needs from each batch that it maps.
    wanted: dict[int, set[Function]] = {}
    lanes: dict[int, tuple[TermKey, ...]] = {}
    #: The size of its messages, as a share of one function's values.
    load: float = 0.0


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


class ExchangeSpec(Struct, frozen=True):
    """One server's part in one attempt at a shuffle."""

    attempt: int
    #: By round. Rounds with the same schedule share one object, which is sent once.
    schedules: Sequence[Schedule]
    network: Network
    #: The bytes a second that the server may send, if there is a limit.
    rate: float | None
    compress: bool
    #: Whether the server may have to send in another's place. It keeps each round until `decode`.
    may_back_up: bool = False


# Between servers

Reply = TypeVar("Reply", covariant=True)


class Request(Struct, Generic[Reply], frozen=True):
    """Something that a worker can be asked, with the type of its reply."""


class LaneFacts(NamedTuple):
    digest: int
    #: Of each term, as it travels.
    lengths: tuple[int, ...]
    #: Its bytes before compression.
    size: float


class DeliveryHeader(Struct, frozen=True):
    """What a receiver must know about the bytes that one sender has for it."""

    #: Where each message starts and stops in those bytes.
    messages: dict[int, tuple[int, int]]
    lanes: dict[int, LaneFacts]
    replica_digests: ReplicaDigests


class RoundDelivery(NamedTuple):
    round: int
    header: DeliveryHeader
    #: What the transport needs to `collect` the bytes, or None if there are none.
    payload: Any


class Deliver(Request[None], frozen=True):
    attempt: int
    sender: str
    rounds: Sequence[RoundDelivery]


class ToTransport(Request[object], frozen=True):
    """Call `method(transport, *args)` on the receiver's end of the transport."""

    attempt: int
    method: Callable[..., Any]
    args: tuple[Any, ...]
