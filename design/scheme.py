"""The two forms of a scheme: an array that the builder codes, or a family that writes its plan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple

from design.plan import Plan

# A Fraction when a plan is sized or compared, and a sympy expression when its load is derived.
Quantity = Any

Cell = tuple[int, int]


class Totals(NamedTuple):
    """The size of a plan. `sent` and `values` count whole values, and L is their ratio."""

    batches: Quantity
    messages: Quantity
    terms: Quantity
    sent: Quantity
    values: Quantity

    @property
    def load(self) -> Quantity:
        return self.sent / self.values


class Array(NamedTuple):
    """Rows are batches and columns are reducers, both numbered from 0.

    `rows` lists the columns that map each row. A clique is a list of (row, column) cells that
    one XOR can serve: each of its columns lacks its own row and maps the other rows.
    """

    rows: Sequence[Sequence[int]]
    cliques: Sequence[Sequence[Cell]]


class Count(NamedTuple):
    """The size of an array."""

    rows: Quantity
    cliques: Quantity
    clique_size: Quantity


@dataclass(frozen=True)
class Scheme:
    """Arrays with n columns and t stars a row.

    With `senders="slow"` the columns are the fast servers, t is r*, and each slow server sends
    one copy of the array. With `senders="peers"` the columns are all K servers, t is r, and the
    members of each clique send to each other.
    """

    name: str
    senders: Literal["slow", "peers"]
    levels: Callable[[int], Iterable[int]]
    """The whole t that exist for n columns, in rising order."""
    array: Callable[[int, int], Array]
    """The array for n and t."""
    count: Callable[[Quantity, Quantity, Callable[[Quantity, Quantity], Quantity]], Count]
    """Its size from n, t and a binomial function, in arithmetic that symbols can do too."""

    @property
    def level_argument(self) -> str:
        return "r_star" if self.senders == "slow" else "r"

    def totals(self, count: Count, n: Quantity, b: Quantity, h: Quantity) -> Totals:
        """Count the plan with n reducers of h functions each, and b slow servers."""
        rows, cliques, g = count
        if self.senders == "slow":
            messages = b * h * cliques
            return Totals(b * rows, messages, messages * g, messages, b * rows * h * n)
        messages = h * cliques * g
        return Totals(rows, messages, messages * (g - 1), messages / (g - 1), rows * h * n)


class Parameter(NamedTuple):
    """A family's argument of `design.build`: a whole number from 1, or with `many` a list."""

    name: str
    help: str = ""
    many: bool = False


class Shape(NamedTuple):
    """A family's servers and functions at given parameters."""

    K: int
    r: int
    functions: int
    """The least N. Any multiple of it repeats the messages."""
    reducers: int = 1
    """Of each function."""
    jobs: int = 1
    storage: Sequence[Fraction] = ()
    """The share of the input that each server maps, where that is not r/K."""


class Algebra(NamedTuple):
    """What a family's count may use beside arithmetic. `sum(f, low, high)` includes both ends."""

    binomial: Callable[[Quantity, Quantity], Quantity]
    sum: Callable[[Callable[[Quantity], Quantity], Quantity, Quantity], Quantity]
    min: Callable[[Quantity, Quantity], Quantity]
    max: Callable[[Quantity, Quantity], Quantity]


@dataclass(frozen=True)
class Family:
    """Plans of any form, with parameters of their own. Each function gets those as keywords."""

    name: str
    parameters: tuple[Parameter, ...]
    shape: Callable[..., Shape]
    """Raises InputError for parameters that have no plan."""
    plan: Callable[..., Plan]
    """The plan with the least N, from the servers' names. The builder gives them their roles."""
    count: Callable[..., Totals]
    """Its size from an `Algebra` and N, in arithmetic that symbols can do too."""
    sums: bool = False
    """Whether reducers need only sums."""
    compared: Callable[[int, int], Mapping[str, Any]] = lambda K, r: {"K": K, "r": r}
    """The parameters with which `compare` shows it at K and r."""

    senders: ClassVar[str] = "peers"

    @property
    def arguments(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]
