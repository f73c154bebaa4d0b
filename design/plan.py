"""A plan: who maps what, who sends which XOR to whom, and who reduces. Frozen plain data."""

from fractions import Fraction
from typing import Any, Literal

from msgspec import Struct


class Server(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """A server, and the numbers of the functions that it reduces."""

    name: str
    role: Literal["fast", "slow"]
    reduces: tuple[int, ...] = ()


class Batch(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """A share of the input, and the servers that each map all of it."""

    share: Fraction
    mappers: tuple[str, ...]


class Term(
    Struct, frozen=True, order=True, gc=False, omit_defaults=True, forbid_unknown_fields=True
):
    """The value of one function on one batch, or one of its equal parts."""

    batch: int
    function: int
    part: int = 0
    parts: int = 1


class Message(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """One multicast: the XOR of its terms, each padded with zeros to the longest."""

    sender: str
    receivers: tuple[str, ...]
    terms: tuple[Term, ...]


class Plan(Struct, frozen=True):
    """Any XOR shuffle. `scheme` says how it was built, and nothing trusts it."""

    servers: tuple[Server, ...]
    batches: tuple[Batch, ...]
    messages: tuple[Message, ...]
    scheme: dict[str, Any] | None = None

    @property
    def functions(self) -> int:
        """N, the number of reduce functions."""
        return sum(len(server.reduces) for server in self.servers)

    @property
    def load(self) -> Fraction:
        """L, the size of all messages over the size of all values."""
        sizes = (
            max(self.batches[term.batch].share / term.parts for term in message.terms)
            for message in self.messages
        )
        return sum(sizes, Fraction()) / self.functions

    @property
    def uncoded_load(self) -> Fraction:
        """L for the same placement when each needed value is sent alone."""
        reduces = {server.name: len(server.reduces) for server in self.servers}
        held = sum(b.share * sum(reduces[name] for name in b.mappers) for b in self.batches)
        return 1 - Fraction(held) / self.functions
