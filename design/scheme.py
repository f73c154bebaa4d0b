"""What a scheme tells the rest of the package. design/schemes/ has the schemes themselves.

A `Scheme` is a rule for making plans. A `SchemeInstance` is a scheme at given parameters, and says
from the scheme's formulas how large the plan is and what its load is, without building it.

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
Clique = Sequence[RowColumn]


class Array(NamedTuple):
    """Rows are batches and columns are reducers, both numbered from 0.

    `rows` lists the columns that map each row. A clique is a list of (row, column) cells that
    one XOR can serve: each of its columns lacks its own row and maps the other rows.
    """

    rows: Sequence[Sequence[int]]
    cliques: Sequence[Clique]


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


class Parameter(NamedTuple):
    """A family's argument of `design.build`: a whole number from 1, or with `many` a list."""

    name: str
    help: str = ""
    many: bool = False


#: The values of a scheme's parameters, by name.
OwnArguments = Mapping[str, Fraction | int | Sequence[int]]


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


@lru_cache(maxsize=4096)
def _binomial(n: Fraction, k: Fraction) -> Fraction:
    return Fraction(comb(int(n), int(k)))


def _sum(term: Callable[[Fraction], Fraction], low: Fraction, high: Fraction) -> Fraction:
    return sum((term(Fraction(n)) for n in range(int(low), int(high) + 1)), Fraction())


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
    #: Only a `Family` has parameters of its own, or reducers that need only sums.
    parameters: Sequence[Parameter] = ()
    sums: bool = False

    @property
    def slow_servers_send(self) -> bool:
        return self.senders == "slow"

    @property
    def r_star_argument(self) -> str:
        """The argument of `design.build` that gives r*."""
        return "r_star" if self.slow_servers_send else "r"

    @property
    def needs(self) -> list[str]:
        """The arguments of `design.build` that must be given."""
        return ["K", "lam"] if self.slow_servers_send else ["K", "r"]

    @property
    def knows(self) -> set[str]:
        """Those that mean something to a scheme of this kind."""
        return {"K", "lam", "M", "N", "r", "r_star", "beta"}

    def shape_at(self, instance: "SchemeInstance") -> Shape:
        return Shape(instance.K, ceil(instance.r), functions=instance.reducers)

    def totals_at(self, instance: "SchemeInstance", r_star: int) -> Totals:
        """The size of the plan for one whole r*. With uneven N, it is for N rounded up."""
        n = Fraction(instance.reducers)
        count = self.count(n, Fraction(r_star), _binomial)
        return self.totals(count, n, instance.b, h=ceil(instance.functions / n))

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
        no_array = self._no_array
        super().__init__(name, "peers", lambda n: (), no_array, no_array, parameters, sums)
        self.shape = shape
        self.plan = plan
        self.count_plan = count
        self.compared = compared

    def _no_array(self, *_: object) -> NoReturn:
        raise TypeError(f"the {self.name} scheme has no array")

    @property
    def needs(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def knows(self) -> set[str]:
        known = {"K", "lam", "N", "r", *self.needs}
        if not self.sums:  # A sum is as large as one value, so whole files would change nothing.
            known.add("M")
        return known

    def shape_at(self, instance: "SchemeInstance") -> Shape:
        return self.shape(**instance.arguments)

    def totals_at(self, instance: "SchemeInstance", r_star: int) -> Totals:
        exact: dict[str, Fraction | list[Fraction]] = {}
        for name, argument in instance.arguments.items():
            if isinstance(argument, Sequence):
                exact[name] = list(map(Fraction, argument))
            else:
                exact[name] = Fraction(argument)
        algebra = Algebra(_binomial, _sum, min, max)
        return self.count_plan(algebra, Fraction(instance.functions), **exact)


@dataclass(frozen=True)
class SchemeInstance:
    """A scheme on `a` fast and `b` slow servers, with each batch mapped by r* reducers."""

    scheme: Scheme
    a: int
    b: int
    r_star: Fraction
    N: int | None = None
    M: int | None = None
    #: The scheme's own arguments, if r* does not say all.
    own: OwnArguments | None = field(default=None, hash=False)

    @property
    def K(self) -> int:
        return self.a + self.b

    @property
    def lam(self) -> Fraction:
        return Fraction(self.a, self.K)

    @property
    def arguments(self) -> OwnArguments:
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
        return self.scheme.shape_at(self)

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
        """The size of the plan for each whole r* in the mix."""
        return {r_star: self.scheme.totals_at(self, r_star) for r_star in self.mix}

    @property
    def load(self) -> Fraction:
        load = Fraction()
        for r_star, share in self.mix.items():
            load += share * self.totals[r_star].load
        return load

    @cached_property
    def size(self) -> Size:
        batches = 0
        messages = 0
        terms = 0
        mappings = 0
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

    def record(self) -> dict[str, str]:
        """What a plan that is built from this instance has as its `scheme`."""
        fields = {
            "name": self.scheme.name,
            "K": self.K,
            "lambda": self.lam,
            **self.arguments,
            "N": self.functions,
            "M": self.M,
        }
        record = {}
        for key, value in fields.items():
            if isinstance(value, tuple):
                record[key] = ",".join(map(str, value))
            elif value is not None:
                record[key] = str(value)
        return record
