"""What a scheme is: an array that says who maps and who decodes together, and a count of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# A Fraction when a plan is sized or compared, and a sympy expression when its load is derived.
Quantity = Any

Cell = tuple[int, int]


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
    """A family of arrays with n columns and t stars a row.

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
    def level_name(self) -> str:
        return "r*" if self.senders == "slow" else "r"

    @property
    def level_argument(self) -> str:
        return "r_star" if self.senders == "slow" else "r"

    @property
    def level_option(self) -> str:
        return "--r-star" if self.senders == "slow" else "--r"


class Totals(NamedTuple):
    """The size of a plan, and the load that follows from it."""

    batches: Quantity
    messages: Quantity
    terms: Quantity
    message_size: Quantity
    """In values."""
    values: Quantity

    @property
    def load(self) -> Quantity:
        return self.messages * self.message_size / self.values


def totals(scheme: Scheme, count: Count, n: Quantity, b: Quantity, h: Quantity) -> Totals:
    """Count the plan with n reducers of h functions each, and b slow servers."""
    rows, cliques, g = count
    if scheme.senders == "slow":
        return Totals(b * rows, b * h * cliques, b * h * cliques * g, 1, b * rows * h * n)
    return Totals(rows, h * cliques * g, h * cliques * g * (g - 1), 1 / (g - 1), rows * h * n)
