"""The pieces of a verdict: steps that decode, failures with their witnesses, and waste."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from design.errors import InputError
from design.plan import Plan, Term

Verdict = Literal["proved", "refuted", "unknown"]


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


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    """The verdict on a plan, with its evidence. `undecided` says why the prover stopped early."""

    plan: Plan
    verdict: Verdict
    failures: Sequence[Failure]
    waste: Sequence[Waste]
    shapes: int
    undecided: str | None
    _steps: Callable[[str], Sequence[Step]] = field(kw_only=True)

    def steps(self, server: str) -> Sequence[Step]:
        """One step for each part of each value that the server needs and has not mapped."""
        if self.verdict != "proved":
            raise InputError(f"only a proved plan has decoding steps; this one is {self.verdict}")
        if all(server != other.name for other in self.plan.servers):
            raise InputError(f"the plan has no server named {server!r}")
        return self._steps(server)

    def program(self, server: str) -> Sequence[Step | Add | Send]:
        """All that the server derives from its messages, each instruction after what it uses."""
        return self.steps(server)

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    def __repr__(self) -> str:
        return (
            f"<Proof: {self.verdict}, L = {self.plan.load} with {len(self.plan.batches)} batches, "
            f"{len(self.failures)} failures>"
        )
