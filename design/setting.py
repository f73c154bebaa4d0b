"""A scheme at given parameters, and what its formulas say with no plan built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil, comb, floor
from typing import Any

from design.limits import Size
from design.scheme import Algebra, Family, Scheme, Shape, Totals


@lru_cache(maxsize=4096)
def _binomial(n: Fraction, k: Fraction) -> Fraction:
    return Fraction(comb(int(n), int(k)))


def _sum(term: Callable[[Fraction], Fraction], low: Fraction, high: Fraction) -> Fraction:
    return sum((term(Fraction(n)) for n in range(int(low), int(high) + 1)), Fraction())


@dataclass(frozen=True)
class Setting:
    """A scheme on `a` fast and `b` slow servers. `level` is its r*, or its r if peers send."""

    scheme: Scheme
    a: int
    b: int
    level: Fraction
    N: int | None = None
    M: int | None = None

    @property
    def K(self) -> int:
        return self.a + self.b

    @property
    def lam(self) -> Fraction:
        return Fraction(self.a, self.K)

    @property
    def has_helpers(self) -> bool:
        """Whether slow servers send and only fast servers reduce."""
        return self.scheme.senders == "slow"

    @property
    def reducers(self) -> int:
        return self.a if self.has_helpers else self.K

    @property
    def senders(self) -> int:
        return self.b if self.has_helpers else self.K

    @property
    def functions(self) -> int:
        return self.N or self.reducers

    @property
    def r(self) -> Fraction:
        return self.level + self.has_helpers

    @property
    def mu1(self) -> Fraction:
        return self.level / self.reducers

    @property
    def mu2(self) -> Fraction | None:
        if not self.b:
            return None
        return Fraction(1, self.b) if self.has_helpers else self.mu1

    @property
    def mix(self) -> dict[int, Fraction]:
        """The whole levels that make up `level`, each with its share of the input."""
        low = floor(self.level)
        shares = {low: low + 1 - self.level, low + 1: self.level - low}
        return {level: share for level, share in shares.items() if share}

    @cached_property
    def totals(self) -> dict[int, Totals]:
        """The count for each whole level. With uneven N, it is for N rounded up."""
        n, h = Fraction(self.reducers), ceil(Fraction(self.functions, self.reducers))
        return {
            t: self.scheme.totals(self.scheme.count(n, Fraction(t), _binomial), n, self.b, h)
            for t in self.mix
        }

    @property
    def load(self) -> Fraction:
        return sum((share * self.totals[t].load for t, share in self.mix.items()), Fraction())

    @property
    def size(self) -> Size:
        counts = self.totals
        return Size(
            batches=int(sum(count.batches for count in counts.values())),
            messages=int(sum(count.messages for count in counts.values())),
            terms=int(sum(count.terms for count in counts.values())),
            mappings=int(sum(c.batches * (t + self.has_helpers) for t, c in counts.items())),
        )

    @property
    def is_even(self) -> bool:
        """Whether functions and files divide evenly, so that the formula's load is the plan's."""
        shares = (share / self.totals[t].batches for t, share in self.mix.items())
        whole_files = self.M is None or all(self.M * share % 1 == 0 for share in shares)
        return whole_files and self.functions % self.reducers == 0

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `design.build` that belong to this scheme."""
        return {self.scheme.level_argument: self.level}


@dataclass(frozen=True)
class FamilySetting:
    """A family at its own `arguments`, on servers of which the first `a` are fast."""

    scheme: Family
    arguments: Mapping[str, Any]
    shape: Shape
    a: int
    functions: int
    M: int | None = None

    has_helpers = False

    @property
    def K(self) -> int:
        return self.shape.K

    @property
    def b(self) -> int:
        return self.K - self.a

    @property
    def r(self) -> Fraction:
        return Fraction(self.shape.r)

    @property
    def mu1(self) -> Fraction:
        return self._mean_share(slice(self.a))

    @property
    def mu2(self) -> Fraction | None:
        return self._mean_share(slice(self.a, None)) if self.b else None

    def _mean_share(self, servers: slice) -> Fraction:
        shares = self.shape.storage[servers] or [self.r / self.K]
        return sum(shares, Fraction()) / len(shares)

    @cached_property
    def totals(self) -> Totals:
        exact = {
            name: Fraction(value) if isinstance(value, int) else list(map(Fraction, value))
            for name, value in self.arguments.items()
        }
        algebra = Algebra(_binomial, _sum, min, max)
        return self.scheme.count(algebra, Fraction(self.functions), **exact)

    @property
    def load(self) -> Fraction:
        return Fraction(self.totals.load)

    @property
    def size(self) -> Size:
        batches, messages, terms = map(int, self.totals[:3])
        return Size(batches, messages, terms, mappings=batches * self.shape.r)

    @property
    def lacked(self) -> int:
        """The values that reducers lack, each counted for every reducer that lacks it."""
        needed = self.size.batches * self.functions * self.shape.reducers
        return int(needed * (1 - self.r / self.K))

    @property
    def is_even(self) -> bool:
        """Whether the files divide evenly, so that the formula's load is the plan's."""
        return self.M is None or self.M % self.totals.batches == 0


AnySetting = Setting | FamilySetting


class Record(dict[str, Any]):
    """A plan's `scheme` field, as its file has it. It keeps the setting that it was made from."""

    def __init__(self, setting: AnySetting) -> None:
        fields = {"name": setting.scheme.name, "K": setting.K}
        fields |= {"lambda": Fraction(setting.a, setting.K), **setting.arguments}
        for key, value in (fields | {"N": setting.functions, "M": setting.M}).items():
            if value is not None:
                self[key] = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        self.setting = setting

    def __reduce__(self) -> tuple[Any, ...]:
        # A scheme's functions may not pickle, and the text says all that the setting does.
        return dict, (dict(self),)
