"""A plan: who maps what, who sends which XOR to whom, and who reduces. Frozen plain data."""

from collections import Counter
from fractions import Fraction
from functools import cached_property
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


class Plan(Struct, frozen=True, dict=True):
    """Any XOR shuffle. `scheme` says how it was built, and nothing trusts it."""

    servers: tuple[Server, ...]
    batches: tuple[Batch, ...]
    messages: tuple[Message, ...]
    scheme: dict[str, Any] | None = None

    @property
    def functions(self) -> int:
        """N, the number of reduce functions."""
        return sum(len(server.reduces) for server in self.servers)

    @cached_property
    def load(self) -> Fraction:
        """L, the size of all messages over the size of all values."""
        # Fractions are slow and messages are alike, so count first and divide last.
        shares = [batch.share.as_integer_ratio() for batch in self.batches]
        kinds: dict[tuple[int, int], int] = {}
        kind = [kinds.setdefault(share, len(kinds)) for share in shares]
        sizes = [Fraction(*share) for share in kinds]
        shapes = Counter(
            frozenset({(kind[term.batch], term.parts) for term in message.terms})
            for message in self.messages
        )
        sent = sum(n * max(sizes[k] / parts for k, parts in shape) for shape, n in shapes.items())
        return Fraction(sent, self.functions)

    @property
    def uncoded_load(self) -> Fraction:
        """L for the same placement when each needed value is sent alone."""
        return sum((lacked for _, _, lacked in self._replication), Fraction())

    @property
    def lower_bound(self) -> Fraction:
        """The L below which no shuffle for this placement can go: Σ w(s)/s.

        w(s) is the share of all values that their reducer lacks and s other servers hold.
        """
        return sum((lacked / s for s, _, lacked in self._replication if s), Fraction())

    @property
    def computation_load(self) -> Fraction:
        """r, how many times the input is mapped."""
        return sum((s * share for s, share, _ in self._replication), Fraction())

    @cached_property
    def _replication(self) -> list[tuple[int, Fraction, Fraction]]:
        """For each kind of batch: its mappers' count, share of the input, and values lacked."""
        reduces = {server.name: len(server.reduces) for server in self.servers}.__getitem__
        kinds = Counter(
            (len(batch.mappers), batch.share.as_integer_ratio(), sum(map(reduces, batch.mappers)))
            for batch in self.batches
        )
        N = self.functions
        return [
            (s, Fraction(n * top, bottom), Fraction(n * top * (N - held), bottom * N))
            for (s, (top, bottom), held), n in kinds.items()
        ]

    def __repr__(self) -> str:
        return (
            f"<Plan: {len(self.servers):,} servers, {len(self.batches):,} batches, "
            f"{len(self.messages):,} messages>"
        )

    def _repr_html_(self) -> str:
        from design.plan.notebook import plan_html

        return plan_html(self)
