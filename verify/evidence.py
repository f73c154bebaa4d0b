"""The pieces of a verdict: steps that decode, failures with their witnesses, and waste."""

from typing import Literal

from msgspec import Struct

from design.plan import Term

Verdict = Literal["proved", "refuted", "unknown"]


class Step(Struct, frozen=True, gc=False):
    """`target` is the XOR of these messages (by number) and mapped terms, all padded with zeros."""

    target: Term
    messages: tuple[int, ...]
    known: tuple[Term, ...]


class Witness(Struct, frozen=True, gc=False, cache_hash=True):
    """Two inputs that look the same: all zeros, and that with the first bit of `flipped` set."""

    flipped: tuple[Term, ...]


class Failure(Struct, frozen=True, gc=False):
    """A value that a server must send or reduce, and cannot have."""

    server: str
    batch: int
    function: int
    reason: str
    witness: Witness


class Waste(Struct, frozen=True, gc=False):
    """Receivers that do not need a message. If `whole`, nobody does."""

    message: int
    receivers: tuple[str, ...]
    whole: bool
