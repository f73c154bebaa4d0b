"""What a plan is made of. Frozen plain data."""

from fractions import Fraction
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Value = tuple[int, tuple[int, ...]]
"""What a term is a piece of: a function, and its batch or the batches that it is summed over."""


class _Element(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    pass


class Server(_Element, frozen=True, repr_omit_defaults=True):
    """A server, and the numbers of the functions that it reduces."""

    name: str
    role: Literal["fast", "slow"]
    reduces: tuple[int, ...] = ()
    rack: str | None = None


class Batch(_Element, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A share of one job's input, and the servers that each map all of it."""

    share: Fraction
    mappers: tuple[str, ...]
    job: int = 0


class Term(_Element, frozen=True, order=True, omit_defaults=True, repr_omit_defaults=True):
    """The value of one function on one batch, or a piece of it.

    The value is cut in `parts` equal parts, and the piece is `span` of them, starting at `part`.
    In a plan with sums, the value may be the sum over `batch` and the batches in `plus`.
    """

    batch: int
    function: int
    part: int = 0
    parts: int = 1
    span: int = 1
    plus: tuple[int, ...] = ()

    @property
    def batches(self) -> tuple[int, ...]:
        return (self.batch, *self.plus)

    @property
    def value(self) -> Value:
        return self.function, (self.batch, *self.plus)

    def __str__(self) -> str:
        """Such as v(3, 1), v(3 + 4, 1)[0 of 2] or v(3, 1)[1/4 to 2/3]."""
        value = f"v({' + '.join(map(str, self.batches))}, {self.function})"
        if self.span == self.parts:
            return value
        if self.span == 1:
            return f"{value}[{self.part} of {self.parts}]"
        start = Fraction(self.part, self.parts)
        stop = Fraction(self.part + self.span, self.parts)
        return f"{value}[{start} to {stop}]"

    def finer(self, n: int) -> "Term":
        """The same piece, of the value cut n times finer."""
        return replace(self, part=self.part * n, parts=self.parts * n, span=self.span * n)


class Message(_Element, frozen=True):
    """One multicast: the XOR of its terms, each padded with zeros to the longest."""

    sender: str
    receivers: tuple[str, ...]
    terms: tuple[Term, ...]
