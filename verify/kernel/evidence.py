"""The pieces of a verdict: instructions that decode, failures with their witnesses, and waste."""

from typing import Literal

from msgspec import Struct

from design.plan import Term

Verdict = Literal["proved", "refuted", "unknown"]
Sum = Literal["addition", "XOR", "maximum", "addition modulo 3"]


class Step(Struct, frozen=True, gc=False):
    """`target` is the XOR of these messages (by number) and terms at hand, padded with zeros."""

    target: Term
    messages: tuple[int, ...]
    known: tuple[Term, ...]


class Add(Struct, frozen=True, gc=False):
    """The whole value `target` is the sum of these whole values, which share no batch."""

    target: Term
    addends: tuple[Term, ...]


class Send(Struct, frozen=True, gc=False):
    """The server's own `message` is the XOR of these earlier messages and terms at hand."""

    message: int
    messages: tuple[int, ...]
    known: tuple[Term, ...]


class Witness(Struct, frozen=True, gc=False, cache_hash=True, omit_defaults=True):
    """Two inputs that look the same to a server.

    A value is a row of entries, and each term here stands for its first entry. The first input
    has 1 in `base` and 0 elsewhere. The second differs from it in `flipped`.
    """

    flipped: tuple[Term, ...]
    base: tuple[Term, ...] = ()
    sum: Sum | None = None
    """In a plan with sums, how values are added, entry by entry."""
    before: int | None = None
    """For a sender that forwards: they look the same until it must send this message."""


class Failure(Struct, frozen=True, gc=False):
    """A value that a server must reduce, or send in `message`, and cannot.

    There is no witness if a sender can tell the value, but the plan does not allow forwarding.
    """

    server: str
    batch: int
    function: int
    reason: str
    witness: Witness | None
    message: int | None = None


class Waste(Struct, frozen=True, gc=False):
    """Receivers that do not need a message. If `whole`, nobody does."""

    message: int
    receivers: tuple[str, ...]
    whole: bool
