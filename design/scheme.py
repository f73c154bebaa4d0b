"""What a scheme tells the rest of the package. design/schemes/ has the schemes themselves.

Throughout, r is the number of servers that map each batch, and r* is how many of those are
reducers. So r* = r − 1 where a slow server maps each batch too, and r* = r where all reduce.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, NoReturn

from design.plan import Plan

#: A Fraction when a plan is sized or compared, and a sympy expression when its load is derived.
Quantity = Any
Binomial = Callable[[Quantity, Quantity], Quantity]
RowColumn = tuple[int, int]


class Array(NamedTuple):
    """Rows are batches and columns are reducers, both numbered from 0.

    `rows` lists the columns that map each row. A clique is a list of (row, column) cells that
    one XOR can serve: each of its columns lacks its own row and maps the other rows.
    """

    rows: Sequence[Sequence[int]]
    cliques: Sequence[Sequence[RowColumn]]


class Count(NamedTuple):
    """The size of an array."""

    rows: Quantity
    cliques: Quantity
    clique_size: Quantity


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


@dataclass(eq=False)
class Scheme:
    """A rule for making plans, given as an array for n reducers and each whole r*.

    With `senders="slow"` the reducers are the fast servers, and each slow server sends one copy
    of the array. With `senders="peers"` all K servers reduce, and they send to each other.
    """

    name: str
    senders: Literal["slow", "peers"]
    #: The whole r* that have an array for n reducers, in rising order.
    levels: Callable[[int], Iterable[int]]
    #: The array for n and r*.
    array: Callable[[int, int], Array]
    #: Its size from n and r*, in arithmetic that symbols can do too.
    count: Callable[[Quantity, Quantity, Binomial], Count]

    @property
    def slow_servers_send(self) -> bool:
        return self.senders == "slow"

    @property
    def r_star_argument(self) -> str:
        """The argument of `design.build` that gives r*."""
        return "r_star" if self.slow_servers_send else "r"

    def totals(self, count: Count, n: Quantity, b: Quantity, h: Quantity) -> Totals:
        """Count the plan with n reducers of h functions each, and b slow servers."""
        g = count.clique_size
        if self.slow_servers_send:
            batches = b * count.rows
            messages = b * h * count.cliques
            return Totals(batches, messages, messages * g, sent=messages, values=batches * h * n)
        # Each of a clique's g members sends an XOR of g − 1 parts of values.
        messages = h * count.cliques * g
        sent = messages / (g - 1)
        return Totals(count.rows, messages, messages * (g - 1), sent, values=count.rows * h * n)


class Parameter(NamedTuple):
    """A family's argument of `design.build`: a whole number from 1, or with `many` a list."""

    name: str
    help: str = ""
    many: bool = False


#: The values of a family's parameters, by name.
OwnArguments = Mapping[str, int | Sequence[int]]


class Shape(NamedTuple):
    """A scheme's servers and functions at given parameters."""

    K: int
    r: int
    #: The least N that divides evenly. Any multiple of it repeats the messages.
    functions: int
    #: Of each function.
    reducers: int = 1
    jobs: int = 1
    #: The share of the input that each server maps, where that is not the same for all.
    storage: Sequence[Fraction] = ()


class Algebra(NamedTuple):
    """What a family's count may use beside arithmetic. `sum(f, low, high)` includes both ends."""

    binomial: Binomial
    sum: Callable[[Callable[[Quantity], Quantity], Quantity, Quantity], Quantity]
    min: Callable[[Quantity, Quantity], Quantity]
    max: Callable[[Quantity, Quantity], Quantity]


class Family(Scheme):
    """A scheme that has no array for any r*, and writes its plans itself.

    It has `parameters` of its own, which each of its functions gets as keywords:

    shape     the servers and functions. It raises InputError where there is no plan.
    plan      the plan with the least N, from the servers' names.
    count     that plan's size from an `Algebra` and N, in arithmetic that symbols can do too.
    compared  the parameters with which `compare` shows it at K and r.

    With `sums`, its reducers need only sums.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        shape: Callable[..., Shape],
        plan: Callable[..., Plan],
        count: Callable[..., Totals],
        sums: bool = False,
        compared: Callable[[int, int], OwnArguments] = lambda K, r: {"K": K, "r": r},
    ) -> None:
        super().__init__(name, "peers", lambda n: (), self._no_array, self._no_array)
        self.parameters = parameters
        self.shape = shape
        self.plan = plan
        self.count_plan = count
        self.sums = sums
        self.compared = compared

    @property
    def arguments(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    def _no_array(self, *_: object) -> NoReturn:
        raise TypeError(f"the {self.name} scheme has no array")
