"""Write a point of a cone as a sum of points with small whole numbers.

    (0.2637, 0.0137, 0.2774)  =  0.25 × (1, 0, 1)  +  0.0137 × (1, 1, 2)

The cone is all amounts ≥ 0 for which some sums, the conditions, are ≥ 0. Each step finds a small
point that is 0 wherever what is left is 0, in amounts and in conditions, and takes away as much of
it as it can. That makes one more of them 0, so the steps are no more than those are.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from math import lcm
from typing import Generic, NamedTuple, TypeVar

from design.planner.linear import Programme

Name = TypeVar("Name", bound=Hashable)

#: A point is built up one unit at a time, and by a programme if that takes more units.
MOST_UNITS = 60


class Summand(NamedTuple, Generic[Name]):
    weight: Fraction
    counts: dict[Name, int]


def summands(
    amounts: Mapping[Name, Fraction], conditions: Sequence[Mapping[Name, int]]
) -> Iterator[Summand[Name]]:
    """Each condition gives the coefficients of a sum that the amounts keep at 0 or above."""
    names = sorted(amounts, key=amounts.__getitem__)
    number = {name: n for n, name in enumerate(names)}
    rest = _Rest(
        [amounts[name] for name in names],
        [{number[name]: sign for name, sign in row.items() if sign} for row in conditions],
    )
    for first in range(len(names)):
        while first in rest.amounts:
            point = rest.built_up(first) or rest.edge(first)
            yield Summand(rest.take(point), {names[n]: count for n, count in point.items()})


class _Rest:
    """What is left of the point. Amounts and conditions are numbered."""

    def __init__(self, amounts: Sequence[Fraction], rows: Sequence[dict[int, int]]) -> None:
        self.amounts = dict(enumerate(amounts))
        self._rows = rows
        self._columns: list[dict[int, int]] = [{} for _ in amounts]
        #: Of the conditions that are above 0.
        self._slack: dict[int, Fraction] = {}
        for number, row in enumerate(rows):
            for n, sign in row.items():
                self._columns[n][number] = sign
            if slack := sum((sign * amounts[n] for n, sign in row.items()), Fraction()):
                self._slack[number] = slack

    def built_up(self, first: int) -> dict[int, int] | None:
        """From a unit of the first, mend each broken condition by the unit that breaks least."""
        point: Counter[int] = Counter()
        sums: dict[int, int] = defaultdict(int)
        added = first
        for _ in range(MOST_UNITS):
            point[added] += 1
            for number, sign in self._columns[added].items():
                sums[number] += sign
            broken = [number for number, total in sums.items() if self._fault(number, total)]
            if not broken:
                return point
            row = self._rows[broken[0]]
            menders = [n for n, sign in row.items() if sign * sums[broken[0]] < 0]
            added = min(menders, key=lambda n: self._harm(n, sums))
        return None

    def _fault(self, condition: int, total: int) -> int:
        return max(-total, 0) if condition in self._slack else abs(total)

    def _harm(self, n: int, sums: Mapping[int, int]) -> int:
        harm = 0
        for number, sign in self._columns[n].items():
            total = sums.get(number, 0)
            harm += self._fault(number, total + sign) - self._fault(number, total)
        return harm

    def edge(self, first: int) -> dict[int, int]:
        """The point of which the first amount is the largest share. It is an edge of the cone."""
        near = self._vertex(first, self._linked(first)).solve().values
        shares = self._vertex(first, [n for n in self.amounts if n in near]).solve_exactly().values
        unit = lcm(*(share.denominator for share in shares.values()))
        return {n: int(shares[n] * unit) for n in self.amounts if n in shares}

    def _linked(self, first: int) -> list[int]:
        linked = [first]
        seen = {first}
        for n in linked:
            for number in self._columns[n]:
                new = [other for other in self._rows[number] if other not in seen]
                seen.update(new)
                linked += new
        return linked

    def _vertex(self, first: int, used: Sequence[int]) -> Programme:
        programme = Programme()
        programme.require("scale", 1, exactly=True)
        for n in used:
            programme.put("scale", n, 1)
            for number, sign in self._columns[n].items():
                programme.put(number, n, sign)
                programme.require(number, 0, exactly=number not in self._slack)
        programme.costs[first] = -1
        return programme

    def take(self, point: Mapping[int, int]) -> Fraction:
        """Take away as much of it as stays within the cone, and say how much that is."""
        sums: Counter[int] = Counter()
        for n, count in point.items():
            for number, sign in self._columns[n].items():
                sums[number] += sign * count
        used = {number: total for number, total in sums.items() if total}
        weight = min(
            [self.amounts[n] / count for n, count in point.items()]
            + [self._slack[number] / total for number, total in used.items()]
        )
        for number, total in used.items():
            self._slack[number] -= weight * total
            if not self._slack[number]:
                del self._slack[number]
        for n, count in point.items():
            self.amounts[n] -= weight * count
            if not self.amounts[n]:
                del self.amounts[n]
                for number in self._columns[n]:
                    del self._rows[number][n]
        return weight
