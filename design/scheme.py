"""What a scheme tells the rest of the package. design/schemes/ has the schemes themselves.

Throughout, r is the number of servers that map each batch, and r* is how many of those are
reducers. So r* = r − 1 where a slow server maps each batch too, and r* = r where all reduce.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil, comb, floor
from typing import Any, Literal, NamedTuple, NoReturn

from design.limits import Size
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


Argument = Fraction | int | Sequence[int]


@lru_cache(maxsize=4096)
def _binomial(n: Fraction, k: Fraction) -> Fraction:
    return Fraction(comb(int(n), int(k)))


def _sum(term: Callable[[Fraction], Fraction], low: Fraction, high: Fraction) -> Fraction:
    total = Fraction()
    for n in range(int(low), int(high) + 1):
        total += term(Fraction(n))
    return total


def _as_fractions(argument: Argument) -> Fraction | list[Fraction]:
    if isinstance(argument, Sequence):
        return list(map(Fraction, argument))
    return Fraction(argument)


@dataclass(frozen=True)
class Setting:
    """A scheme on `a` fast and `b` slow servers, with each batch mapped by r* reducers."""

    scheme: Scheme
    a: int
    b: int
    r_star: Fraction
    N: int | None = None
    M: int | None = None
    #: The scheme's own arguments, if r* does not say all.
    own: Mapping[str, Argument] | None = field(default=None, hash=False)

    @property
    def K(self) -> int:
        return self.a + self.b

    @property
    def lam(self) -> Fraction:
        return Fraction(self.a, self.K)

    @property
    def arguments(self) -> Mapping[str, Argument]:
        """Those of `design.build` that belong to this scheme."""
        if self.own is not None:
            return self.own
        return {self.scheme.r_star_argument: self.r_star}

    @property
    def slow_servers_send(self) -> bool:
        """If so only the fast servers reduce. If not, all servers reduce and send."""
        return self.scheme.slow_servers_send

    @property
    def reducers(self) -> int:
        return self.a if self.slow_servers_send else self.K

    @cached_property
    def shape(self) -> Shape:
        if isinstance(self.scheme, Family):
            return self.scheme.shape(**self.arguments)
        return Shape(self.K, ceil(self.r), functions=self.reducers)

    @property
    def functions(self) -> int:
        return self.N or self.shape.functions

    @property
    def r(self) -> Fraction:
        return self.r_star + self._slow_mappers

    @property
    def _slow_mappers(self) -> int:
        """How many servers map a batch only to send its values."""
        return 1 if self.slow_servers_send else 0

    @property
    def mu1(self) -> Fraction:
        """The share of the input that a fast server maps, on average."""
        if self.shape.storage:
            return sum(self.shape.storage[: self.a], Fraction()) / self.a
        return self.r_star / self.reducers

    @property
    def mu2(self) -> Fraction | None:
        """The same for a slow server, if there is one."""
        if not self.b:
            return None
        if self.slow_servers_send:
            return Fraction(1, self.b)
        if self.shape.storage:
            return sum(self.shape.storage[self.a :], Fraction()) / self.b
        return self.mu1

    @property
    def mix(self) -> dict[int, Fraction]:
        """The share of the input for each whole r*. A fractional r* mixes its two neighbours."""
        low = floor(self.r_star)
        if low == self.r_star:
            return {low: Fraction(1)}
        return {low: low + 1 - self.r_star, low + 1: self.r_star - low}

    @cached_property
    def totals(self) -> dict[int, Totals]:
        """The count for each whole r*. With uneven N, it is for N rounded up."""
        return {r_star: self._count(r_star) for r_star in self.mix}

    def _count(self, r_star: int) -> Totals:
        if isinstance(self.scheme, Family):
            exact = {name: _as_fractions(value) for name, value in self.arguments.items()}
            algebra = Algebra(_binomial, _sum, min, max)
            return self.scheme.count_plan(algebra, Fraction(self.functions), **exact)
        n = Fraction(self.reducers)
        count = self.scheme.count(n, Fraction(r_star), _binomial)
        return self.scheme.totals(count, n, self.b, h=ceil(self.functions / n))

    @property
    def load(self) -> Fraction:
        load = Fraction()
        for r_star, share in self.mix.items():
            load += share * self.totals[r_star].load
        return load

    @cached_property
    def size(self) -> Size:
        batches = messages = terms = mappings = 0
        for r_star, totals in self.totals.items():
            batches += totals.batches
            messages += totals.messages
            terms += totals.terms
            mappings += totals.batches * (r_star + self._slow_mappers)
        return Size(int(batches), int(messages), int(terms), int(mappings))

    @property
    def is_even(self) -> bool:
        """Whether functions and files divide evenly, so that the formula's load is the plan's."""
        if self.M is not None:
            for r_star, share in self.mix.items():
                files_a_batch = self.M * share / self.totals[r_star].batches
                if files_a_batch % 1:
                    return False
        return self.functions % self.shape.functions == 0


class BuiltFrom(dict[str, object]):
    """A plan's `scheme` field, as its file has it. It keeps the setting that it was made from."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        fields = {
            "name": setting.scheme.name,
            "K": setting.K,
            "lambda": setting.lam,
            **setting.arguments,
            "N": setting.functions,
            "M": setting.M,
        }
        for key, value in fields.items():
            if isinstance(value, tuple):
                self[key] = ",".join(map(str, value))
            elif value is not None:
                self[key] = str(value)

    def __reduce__(self) -> tuple[object, ...]:
        # A scheme's functions may not pickle, and the text says all that the setting does.
        return dict, (dict(self),)
