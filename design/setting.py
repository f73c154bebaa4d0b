"""A scheme at given parameters, and what its formulas say with no plan built."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil, comb, floor

from design.limits import Size
from design.scheme import Scheme, Totals, totals


@lru_cache(maxsize=4096)
def _binomial(n: Fraction, k: Fraction) -> Fraction:
    return Fraction(comb(int(n), int(k)))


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
    def largest_share(self) -> Fraction:
        """Of the input, on any one server."""
        return max(self.mu1, self.mu2 or self.mu1)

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
            t: totals(self.scheme, self.scheme.count(n, Fraction(t), _binomial), n, self.b, h)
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

    def record(self) -> dict[str, str]:
        """The plan's `scheme` field."""
        fields = {
            "name": self.scheme.name,
            "K": self.K,
            "lambda": self.lam,
            self.scheme.level_argument: self.level,
            "N": self.functions,
            "M": self.M,
        }
        return {key: str(value) for key, value in fields.items() if value is not None}
