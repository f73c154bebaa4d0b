"""A scheme at given parameters, and what its formulas say with no plan built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil, comb, floor

from design.limits import Size
from design.scheme import Algebra, Family, Scheme, Shape, Totals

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
