"""Linear programmes with named rows and columns, solved by HiGHS in floats or exactly.

    programme = Programme()
    programme.put("row", "x", 2)       # 2x
    programme.require("row", 3)        # 2x ≥ 3
    programme.costs["x"] = 1           # minimise x
    programme.solve_exactly().values   # {"x": Fraction(3, 2)}

A column is a variable, a row is a constraint, and a row's price is its dual value. Any hashable
thing can name a row or a column, which exists once it has been named.
"""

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
from msgspec import Struct

if TYPE_CHECKING:
    from highspy import Highs

#: A coefficient. In a programme that is solved exactly, it is never a float.
Amount = Fraction | float
#: The least and the most that a row or a column may be.
Range = tuple[Amount, Amount]
Exact = Fraction | int
Scalar = TypeVar("Scalar", float, Fraction)
Name = TypeVar("Name")

#: In a solution in floats, less than this is 0.
NOISE = 1e-9
MOST_REFINEMENTS = 40
#: No number in a magnified programme is larger.
HUGE = 10**6
#: Our programmes are degenerate, and above this the interior point method is much the quicker.
SIMPLEX_ROWS = 400
#: The time limit for one programme, with all of its refinements. Most take under a second.
MOST_SECONDS = 30.0


class Unsolved(Exception):
    """HiGHS found no optimum, or ran out of time."""


class TooLarge(Exception):
    """A programme would have more columns than it was allowed."""


class ProgrammeLabel(Struct, frozen=True, gc=False, cache_hash=True):
    """The name of a row or a column. Unlike tuples, two of different kinds are never equal."""


@dataclass(frozen=True)
class Solution(Generic[Scalar]):
    cost: Scalar
    #: The columns that are not 0, by name.
    values: dict[Hashable, Scalar]
    #: The prices that are not 0, by the row's name.
    prices: dict[Hashable, Scalar]

    def values_of(self, kind: type[Name]) -> dict[Name, Scalar]:
        return {name: value for name, value in self.values.items() if isinstance(name, kind)}

    def prices_of(self, kind: type[Name]) -> dict[Name, Scalar]:
        return {name: price for name, price in self.prices.items() if isinstance(name, kind)}


class Programme:
    """Minimise a cost over columns that are at least 0. So is a row, until `require` raises it."""

    def __init__(self) -> None:
        #: Each row's number.
        self._rows: dict[Hashable, int] = {}
        #: Each column's coefficients, by row number.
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
        """Add that many times the column to the row."""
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
        """Solve in floats. Raises Unsolved after `seconds`, or `MOST_SECONDS` if that is less."""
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

        Within its tolerances HiGHS may end on a basis that is not quite feasible or optimal. Then
        comes iterative refinement: it solves again for the error, magnified until it shows.
        """
        deadline = time.monotonic() + MOST_SECONDS
        highs = self._run(deadline)
        equations = self._as_equations()
        for _ in range(MOST_REFINEMENTS):
            vertex = _Vertex(equations, _basis(highs, len(equations.columns)))
            if vertex.is_optimal:
                return self._solution_at(vertex)
            highs = vertex.magnified()
            _solve_by(deadline, highs)
        raise Unsolved("HiGHS did not settle on an exact optimum")

    def _solution_at(self, vertex: _Vertex) -> Solution[Fraction]:
        values = {}
        for number, column in enumerate(self._columns):
            if value := vertex.values.get(number):
                values[column] = value
        prices = {}
        for row, number in self._rows.items():
            if price := vertex.prices.get(number):
                prices[row] = price
        return Solution(vertex.cost(), values, prices)

    def among_optima(self, optimum: Solution[Fraction]) -> Programme:
        """A programme with no costs yet, whose solutions are all the optima of this one.

        By complementary slackness they keep each priced row tight, and use no column that costs
        more than its rows' prices pay for.
        """
        prices = {self._rows[row]: price for row, price in optimum.prices.items()}
        excesses = self._as_equations().reduced_costs(prices)
        names = list(self._rows)
        optima = Programme()
        for column, excess in zip(self._columns, excesses, strict=False):
            if not excess:
                for row, entry in self._columns[column].items():
                    optima.put(names[row], column, entry)
        for row, name in enumerate(names):
            if name in optima._rows:
                optima.require(name, self._least[row], exactly=row in prices or row in self._equal)
        return optima

    def _as_equations(self) -> _Equations:
        rows = range(len(self._rows))
        surpluses = [{row: -1} for row in rows]
        costs = [self.costs.get(column, 0) for column in self._columns]
        return _Equations(
            columns=cast("list[dict[int, Exact]]", [*self._columns.values(), *surpluses]),
            costs=cast("list[Exact]", costs + [0] * len(surpluses)),
            sums=cast("list[Exact]", [self._least[row] for row in rows]),
            fixed={len(self._columns) + row for row in self._equal},
        )

    def _run(self, deadline: float) -> Highs:
        row_ranges = []
        for row in range(len(self._rows)):
            least = self._least.get(row, 0)
            row_ranges.append((least, least if row in self._equal else inf))
        highs = _highs(
            columns=list(self._columns.values()),
            costs=[self.costs.get(column, 0) for column in self._columns],
            ranges=[self.ranges.get(column, (0, inf)) for column in self._columns],
            rows=row_ranges,
        )
        highs.setOptionValue("solver", "ipm" if len(self._rows) > SIMPLEX_ROWS else "simplex")
        _solve_by(deadline, highs)
        return highs


# Calling HiGHS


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
    entries = chain.from_iterable(column.values() for column in columns)
    model.a_matrix_.value_ = list(map(float, entries))
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.passModel(model)
    return highs


def _solve_by(deadline: float, highs: Highs) -> None:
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


# The exact solution at a basis. Here rows and columns are numbers, as they are for HiGHS.


class _Equations(NamedTuple):
    """A programme in standard form: each row, less a *surplus* column, equals its sum."""

    #: The programme's own, and then the surplus of each row.
    columns: list[dict[int, Exact]]
    costs: list[Exact]
    sums: list[Exact]
    #: The surpluses that must be 0.
    fixed: set[int]

    @property
    def first_surplus(self) -> int:
        return len(self.columns) - len(self.sums)

    def reduced_costs(self, prices: Mapping[int, Fraction]) -> list[Exact]:
        """What each column costs above the price of its entries, times a positive constant."""
        # Whole numbers are many times quicker than fractions.
        unit = lcm(*(amount.denominator for amount in (*prices.values(), *self.costs)))
        whole_prices = {row: int(price * unit) for row, price in prices.items()}
        reduced = []
        for cost, column in zip(self.costs, self.columns, strict=True):
            whole_cost = cost.numerator * (unit // cost.denominator)
            reduced.append(whole_cost - _dot(column, whole_prices))
        return reduced


class _Vertex:
    """The exact values and prices at a basis, and how far they are from an optimum."""

    def __init__(self, equations: _Equations, basis: Sequence[int]) -> None:
        self._equations = equations
        self._basis = basis
        first_surplus = equations.first_surplus
        basic = [column for column in basis if column < first_surplus]
        # A row whose surplus is in the basis binds nothing, and has no price.
        loose = {column - first_surplus for column in basis if column >= first_surplus}
        self.values = self._values(basic, loose)
        self.prices = self._prices(basic, loose)
        self._reduced_costs = equations.reduced_costs(self.prices)

        fixed = equations.fixed
        errors = [abs(x) if column in fixed else -x for column, x in self.values.items()]
        savings = [-x for column, x in enumerate(self._reduced_costs) if column not in fixed]
        #: The most by which a value is out of its range, and that a unit of a column would save.
        self._infeasible = max(errors)
        self._improvable = max(savings)
        self.is_optimal = self._infeasible <= 0 and self._improvable <= 0

    def cost(self) -> Fraction:
        return Fraction(_dot(self.values, dict(enumerate(self._equations.costs))))

    def _values(self, basic: Sequence[int], loose: set[int]) -> dict[int, Fraction]:
        """The tight rows give the basic columns, and those give the loose rows' surpluses."""
        equations = self._equations
        rows: list[dict[int, Exact]] = [{} for _ in equations.sums]
        for column in basic:
            for row, entry in equations.columns[column].items():
                rows[row][column] = entry
        tight = [row for row in range(len(rows)) if row not in loose]
        values = _solve_square([rows[row] for row in tight], [equations.sums[row] for row in tight])
        unit = lcm(*(value.denominator for value in values.values()))
        whole_values = {column: int(value * unit) for column, value in values.items()}
        for row in loose:
            reached = Fraction(_dot(rows[row], whole_values), unit)
            values[equations.first_surplus + row] = reached - equations.sums[row]
        return values

    def _prices(self, basic: Sequence[int], loose: set[int]) -> dict[int, Fraction]:
        """Each basic column costs just what its entries in the tight rows are worth."""
        in_tight_rows = []
        for column in basic:
            entries = self._equations.columns[column]
            in_tight_rows.append({row: entries[row] for row in entries if row not in loose})
        return _solve_square(in_tight_rows, [self._equations.costs[column] for column in basic])

    def magnified(self) -> Highs:
        """The programme with this vertex as its origin, scaled so that its errors are 1."""
        equations = self._equations
        columns = len(equations.columns)
        rows = len(equations.sums)
        least_changes = [-self.values.get(column, 0) for column in range(columns)]
        ranges = []
        for column, least in enumerate(_magnified(least_changes, self._infeasible)):
            ranges.append((least, least if column in equations.fixed else inf))
        costs = _magnified(self._reduced_costs, self._improvable)
        highs = _highs(equations.columns, costs, ranges, [(0, 0)] * rows)
        _start_from(highs, self._basis, columns, rows)
        return highs


def _magnified(amounts: Sequence[Exact], error: Exact) -> list[Exact]:
    """Scaled so that the error is 1. What is then far away is brought in, for HiGHS's sake."""
    if error <= 0:
        error = max(1, max(amounts), -min(amounts))
    far = HUGE * error
    return [Fraction(max(-far, min(far, amount)), error) for amount in amounts]


def _dot(one: Mapping[int, Exact], other: Mapping[int, Exact]) -> Exact:
    return sum([entry * other[i] for i, entry in one.items() if other.get(i)])


def _solve_square(equations: list[dict[int, Exact]], sums: list[Exact]) -> dict[int, Fraction]:
    """Gaussian elimination, in place. The shortest equation goes first, to keep the rest short."""
    #: For each unknown, the equations that have it and are still waiting.
    users: dict[int, set[int]] = defaultdict(set)
    for number, equation in enumerate(equations):
        for unknown in equation:
            users[unknown].add(number)
    waiting = [(len(equation), number) for number, equation in enumerate(equations)]
    heapify(waiting)
    #: For each equation that has had its turn, the unknown that it will give.
    pivots: dict[int, int] = {}

    def eliminate(pivot: int, source: int, target: int) -> None:
        equation = equations[target]
        factor = _quotient(equation[pivot], equations[source][pivot])
        sums[target] -= factor * sums[source]
        for unknown, entry in equations[source].items():
            equation[unknown] = equation.get(unknown, 0) - factor * entry
            users[unknown].add(target)
            if not equation[unknown]:
                del equation[unknown]
                users[unknown].discard(target)
        heappush(waiting, (len(equation), target))

    while waiting:
        length, number = heappop(waiting)
        equation = equations[number]
        is_outdated = number in pivots or length != len(equation)
        if is_outdated:
            continue
        if not equation:
            raise Unsolved("HiGHS ended on a singular basis")
        pivot = min(equation, key=lambda unknown: len(users[unknown]))
        pivots[number] = pivot
        for unknown in equation:
            users[unknown].discard(number)
        for other in list(users[pivot]):
            eliminate(pivot, source=number, target=other)

    solved: dict[int, Fraction] = {}
    for number, pivot in reversed(pivots.items()):
        equation = equations[number]
        solved[pivot] = Fraction(sums[number] - _dot(equation, solved), equation[pivot])
    return solved


def _quotient(top: Exact, bottom: Exact) -> Exact:
    """An int if the division is exact, since those are quicker than fractions."""
    return top // bottom if top % bottom == 0 else Fraction(top, bottom)
