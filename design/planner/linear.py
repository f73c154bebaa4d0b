"""Linear programmes with named rows and columns, solved by HiGHS in floats or exactly."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf, lcm
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar, cast

import numpy as np

if TYPE_CHECKING:
    from highspy import Highs

#: Never a float in a programme that is solved exactly.
Amount = Fraction | float
#: The least and the most that a row or a column may be.
Range = tuple[Amount, Amount]
Exact = Fraction | int
Scalar = TypeVar("Scalar", float, Fraction)
Name = TypeVar("Name")

NOISE = 1e-9
MOST_REFINEMENTS = 40
HUGE = 10**6
#: Our programmes are degenerate, and above this the interior point method is much the quicker.
SIMPLEX_ROWS = 400
#: For HiGHS on one programme, with all of its refinements. Ours usually take under a second.
MOST_SECONDS = 30.0


class Unsolved(Exception):
    """HiGHS found no optimum, or ran out of time."""


@dataclass(frozen=True)
class Solution(Generic[Scalar]):
    cost: Scalar
    #: Of the columns that are not 0, by name.
    values: dict[Hashable, Scalar]
    #: Of the rows whose dual value is not 0, by name.
    prices: dict[Hashable, Scalar]

    def values_of(self, kind: type[Name]) -> dict[Name, Scalar]:
        return {name: value for name, value in self.values.items() if isinstance(name, kind)}

    def prices_of(self, kind: type[Name]) -> dict[Name, Scalar]:
        return {name: price for name, price in self.prices.items() if isinstance(name, kind)}


class Programme:
    """Minimise a cost over columns that are at least 0. A row is at least 0 unless required."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, int] = {}
        self._columns: dict[Hashable, dict[int, Amount]] = defaultdict(dict)
        self._least: dict[int, Amount] = defaultdict(int)
        self._equal: set[int] = set()
        self.costs: dict[Hashable, Amount] = {}
        #: A column's least and greatest value. `solve_exactly` takes none.
        self.ranges: dict[Hashable, Range] = {}

    @property
    def columns(self) -> list[Hashable]:
        return list(self._columns)

    def put(self, row: Hashable, column: Hashable, coefficient: Amount) -> None:
        entries = self._columns[column]
        number = self._rows.setdefault(row, len(self._rows))
        if number in entries:
            entries[number] += coefficient
        else:
            entries[number] = coefficient

    def require(self, row: Hashable, amount: Amount, exactly: bool = False) -> None:
        """Raise the least that the row may be by `amount`."""
        number = self._rows.setdefault(row, len(self._rows))
        self._least[number] += amount
        if exactly:
            self._equal.add(number)

    def solve(self, seconds: float = inf) -> Solution[float]:
        """In floats, and within `seconds` if that is less than the usual limit."""
        highs = self._run(time.monotonic() + min(seconds, MOST_SECONDS))
        found = highs.getSolution()
        values = zip(self._columns, found.col_value, strict=True)
        prices = zip(self._rows, found.row_dual, strict=True)
        return Solution(
            highs.getObjectiveValue(),
            {column: value for column, value in values if value > NOISE},
            {row: price for row, price in prices if abs(price) > NOISE},
        )

    def solve_exactly(self) -> Solution[Fraction]:
        """Take the basis that HiGHS ends on, and solve for it in fractions.

        Within its tolerances HiGHS may end on a basis that is not quite feasible or optimal.
        It is then given the same programme seen from there, magnified until the fault shows.
        """
        deadline = time.monotonic() + MOST_SECONDS
        highs = self._run(deadline)
        system = self._system()
        for _ in range(MOST_REFINEMENTS):
            vertex = _Vertex(system, _basis(highs, len(system.columns)))
            if vertex.infeasible <= 0 and vertex.improvable <= 0:
                return Solution(
                    Fraction(_dot(vertex.values, dict(enumerate(system.costs)))),
                    {
                        name: x
                        for j, name in enumerate(self._columns)
                        if (x := vertex.values.get(j))
                    },
                    {name: y for name, i in self._rows.items() if (y := vertex.prices.get(i))},
                )
            highs = vertex.magnified()
            _finish(highs, deadline)
        raise Unsolved("HiGHS did not settle on an exact optimum")

    def among_optima(self, optimum: Solution[Fraction]) -> Programme:
        """A programme with no costs yet, whose solutions are all the optima of this one.

        By complementary slackness they keep each priced row tight, and use no column that costs
        more than its rows' prices pay for.
        """
        system = self._system()
        prices = {self._rows[row]: price for row, price in optimum.prices.items()}
        names = list(self._rows)
        optima = Programme()
        for column, excess in zip(self._columns, system.reduced_costs(prices), strict=False):
            if not excess:
                for row, entry in self._columns[column].items():
                    optima.put(names[row], column, entry)
        for row, name in enumerate(names):
            if name in optima._rows:
                optima.require(name, self._least[row], exactly=row in prices or row in self._equal)
        return optima

    def _system(self) -> _System:
        rows = range(len(self._rows))
        columns = [*self._columns.values(), *({row: -1} for row in rows)]
        costs = [self.costs.get(column, 0) for column in self._columns] + [0] * len(rows)
        return _System(
            cast("list[dict[int, Exact]]", columns),
            cast("list[Exact]", costs),
            cast("list[Exact]", [self._least[row] for row in rows]),
            fixed={len(self._columns) + row for row in self._equal},
        )

    def _run(self, deadline: float) -> Highs:
        rows = []
        for row in range(len(self._rows)):
            least = self._least.get(row, 0)
            rows.append((least, least if row in self._equal else inf))
        highs = _highs(
            list(self._columns.values()),
            [self.costs.get(column, 0) for column in self._columns],
            [self.ranges.get(column, (0, inf)) for column in self._columns],
            rows,
        )
        highs.setOptionValue("solver", "ipm" if len(rows) > SIMPLEX_ROWS else "simplex")
        _finish(highs, deadline)
        return highs


class _System(NamedTuple):
    """A programme as equations. The last columns are the rows' surpluses, as HiGHS numbers them."""

    columns: list[dict[int, Exact]]
    costs: list[Exact]
    sums: list[Exact]
    #: The surpluses that must be 0.
    fixed: set[int]

    def reduced_costs(self, prices: Mapping[int, Fraction]) -> list[Exact]:
        """What each column costs above the price of its entries, times a positive constant."""
        # Whole numbers are many times quicker than fractions.
        unit = lcm(*(amount.denominator for amount in (*prices.values(), *self.costs)))
        whole = {row: int(price * unit) for row, price in prices.items()}
        return [
            cost.numerator * (unit // cost.denominator) - _dot(column, whole)
            for cost, column in zip(self.costs, self.columns, strict=True)
        ]


class _Vertex:
    """The exact values and prices at a basis, and how far they are from an optimum."""

    def __init__(self, system: _System, basis: Sequence[int]) -> None:
        self._system = system
        self._basis = basis
        first_surplus = len(system.columns) - len(system.sums)
        basic = [j for j in basis if j < first_surplus]
        # A row whose surplus is basic binds nothing and has no price, so it is solved last.
        loose = {j - first_surplus for j in basis if j >= first_surplus}
        rows: list[dict[int, Exact]] = [{} for _ in system.sums]
        for j in basic:
            for row, entry in system.columns[j].items():
                rows[row][j] = entry
        tight = [row for row in range(len(rows)) if row not in loose]
        self.values = _eliminate([rows[row] for row in tight], [system.sums[row] for row in tight])
        unit = lcm(*(value.denominator for value in self.values.values()))
        whole = {j: int(value * unit) for j, value in self.values.items()}
        for row in loose:
            surplus = Fraction(_dot(rows[row], whole), unit) - system.sums[row]
            self.values[first_surplus + row] = surplus
        priced = [{i: x for i, x in system.columns[j].items() if i not in loose} for j in basic]
        self.prices = _eliminate(priced, [system.costs[j] for j in basic])
        self._reduced = system.reduced_costs(self.prices)
        self.infeasible = max(abs(x) if j in system.fixed else -x for j, x in self.values.items())
        self.improvable = max(-x for j, x in enumerate(self._reduced) if j not in system.fixed)

    def magnified(self) -> Highs:
        """The programme with this vertex as its origin, scaled so that its faults are 1."""
        system = self._system
        shifted = [-self.values.get(j, 0) for j in range(len(system.columns))]
        ranges = []
        for j, least in enumerate(_magnified(shifted, self.infeasible)):
            ranges.append((least, least if j in system.fixed else inf))
        costs = _magnified(self._reduced, self.improvable)
        highs = _highs(system.columns, costs, ranges, [(0, 0)] * len(system.sums))
        _start_from(highs, self._basis, len(system.columns), len(system.sums))
        return highs


def _highs(
    columns: Sequence[Mapping[int, Amount]],
    costs: Sequence[Amount],
    ranges: Sequence[Range],
    rows: Sequence[Range],
) -> Highs:
    import highspy  # a job that needs no programme does not wait for this

    model = highspy.HighsLp()
    model.num_col_ = len(columns)
    model.num_row_ = len(rows)
    model.col_cost_ = list(map(float, costs))
    model.col_lower_ = [float(least) for least, _ in ranges]
    model.col_upper_ = [float(most) for _, most in ranges]
    model.row_lower_ = [float(least) for least, _ in rows]
    model.row_upper_ = [float(most) for _, most in rows]
    model.a_matrix_.start_ = np.cumsum([0, *map(len, columns)]).tolist()
    model.a_matrix_.index_ = list(chain.from_iterable(columns))
    model.a_matrix_.value_ = list(map(float, chain.from_iterable(c.values() for c in columns)))
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.passModel(model)
    return highs


def _finish(highs: Highs, deadline: float) -> None:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise Unsolved("HiGHS ran out of time")
    highs.setOptionValue("time_limit", seconds)
    highs.run()
    if (status := highs.modelStatusToString(highs.getModelStatus())) != "Optimal":
        raise Unsolved(f"HiGHS ended with the status {status!r}")


def _basis(highs: Highs, columns: int) -> list[int]:
    """The basic columns. A basic row stands for its surplus column, which is among the last."""
    basis = highs.getBasis()
    rows = basis.row_status
    statuses = [*enumerate(basis.col_status), *enumerate(rows, columns - len(rows))]
    basic = type(rows[0]).kBasic
    return [j for j, status in statuses if status == basic]


def _start_from(highs: Highs, basic: Sequence[int], columns: int, rows: int) -> None:
    import highspy

    status = highspy.HighsBasisStatus
    chosen = set(basic)
    basis = highspy.HighsBasis()
    basis.col_status = [status.kBasic if j in chosen else status.kLower for j in range(columns)]
    basis.row_status = [status.kLower] * rows
    highs.setBasis(basis)


def _magnified(amounts: Sequence[Exact], fault: Exact) -> list[Exact]:
    """Scaled so that the fault is 1. What is then far away is brought in, for HiGHS's sake."""
    if fault <= 0:
        fault = max(1, max(amounts), -min(amounts))
    far = HUGE * fault
    return [Fraction(max(-far, min(far, amount)), fault) for amount in amounts]


def _dot(one: Mapping[int, Exact], other: Mapping[int, Exact]) -> Exact:
    return sum([entry * other[i] for i, entry in one.items() if other.get(i)])


def _eliminate(equations: list[dict[int, Exact]], sums: list[Exact]) -> dict[int, Fraction]:
    """Solve a square sparse system. The shortest equation goes first, to keep the rest short."""
    users: dict[int, set[int]] = defaultdict(set)
    for number, equation in enumerate(equations):
        for unknown in equation:
            users[unknown].add(number)
    waiting = [(len(equation), number) for number, equation in enumerate(equations)]
    heapify(waiting)
    pivots: dict[int, int] = {}
    while waiting:
        length, number = heappop(waiting)
        equation = equations[number]
        if number in pivots or length != len(equation):
            continue
        if not equation:
            raise Unsolved("HiGHS ended on a singular basis")
        pivot = pivots[number] = min(equation, key=lambda unknown: len(users[unknown]))
        for unknown in equation:
            users[unknown].discard(number)
        for other in list(users[pivot]):
            target = equations[other]
            factor = _quotient(target[pivot], equation[pivot])
            sums[other] -= factor * sums[number]
            for unknown, entry in equation.items():
                target[unknown] = target.get(unknown, 0) - factor * entry
                users[unknown].add(other)
                if not target[unknown]:
                    del target[unknown]
                    users[unknown].discard(other)
            heappush(waiting, (len(target), other))
    solved: dict[int, Fraction] = {}
    for number, pivot in reversed(pivots.items()):
        equation = equations[number]
        solved[pivot] = Fraction(sums[number] - _dot(equation, solved), equation[pivot])
    return solved


def _quotient(top: Exact, bottom: Exact) -> Exact:
    """A whole number where it can be, since those are quicker."""
    return top // bottom if top % bottom == 0 else Fraction(top, bottom)
