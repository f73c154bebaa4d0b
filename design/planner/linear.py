"""Linear programmes with named rows and columns, solved by HiGHS in floats or exactly."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any, NamedTuple

import numpy as np

Amount = Any  # an int, a float or a Fraction; never a float in a programme that is solved exactly

NOISE = 1e-9
MOST_REFINEMENTS = 40
HUGE = 10**6
#: Our programmes are degenerate, and above this the interior point method is much the quicker.
SIMPLEX_ROWS = 400
#: For HiGHS on one programme, with all of its refinements. Ours usually take under a second.
MOST_SECONDS = 30.0


class Unsolved(Exception):
    """HiGHS found no optimum, or ran out of time."""


class Solution(NamedTuple):
    cost: Amount
    #: Of the columns that are not 0, by name.
    values: dict[Any, Amount]
    #: Of the rows whose dual value is not 0, by name.
    prices: dict[Any, Amount]


class Programme:
    """Minimise a cost over columns that are at least 0. A row is at least 0 unless required."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, int] = {}
        self._columns: dict[Hashable, dict[int, Amount]] = defaultdict(dict)
        self._least: dict[int, Amount] = defaultdict(int)
        self._equal: set[int] = set()
        self.costs: dict[Hashable, Amount] = {}
        #: A column's least and greatest value. `solve_exactly` takes none.
        self.ranges: dict[Hashable, tuple[float, float]] = {}

    def put(self, row: Hashable, column: Hashable, coefficient: Amount) -> None:
        entries, number = self._columns[column], self._rows.setdefault(row, len(self._rows))
        entries[number] = entries.get(number, 0) + coefficient

    def require(self, row: Hashable, amount: Amount, exactly: bool = False) -> None:
        """Raise the least that the row may be by `amount`."""
        number = self._rows.setdefault(row, len(self._rows))
        self._least[number] += amount
        if exactly:
            self._equal.add(number)

    def solve(self, seconds: float = inf) -> Solution:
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

    def solve_exactly(self) -> Solution:
        """Take the basis that HiGHS ends on, and solve for it in fractions.

        Within its tolerances HiGHS may end on a basis that is not quite feasible or optimal.
        It is then given the same programme seen from there, magnified until the fault shows.
        """
        deadline = time.monotonic() + MOST_SECONDS
        highs = self._run(deadline)
        rows = range(len(self._rows))
        # Each row gets a column for its surplus, which is how HiGHS numbers a basis too.
        columns = [*self._columns.values(), *({row: -1} for row in rows)]
        costs = [self.costs.get(column, 0) for column in self._columns] + [0] * len(rows)
        fixed = {len(self._columns) + row for row in self._equal}
        for _ in range(MOST_REFINEMENTS):
            basis = _basis(highs, len(columns))
            values, prices = _vertex(columns, costs, self._least, basis)
            reduced = [cost - _dot(c, prices) for cost, c in zip(costs, columns, strict=True)]
            infeasible = max(abs(v) if j in fixed else -v for j, v in values.items())
            improvable = max(-cost for j, cost in enumerate(reduced) if j not in fixed)
            if infeasible <= 0 and improvable <= 0:
                return Solution(
                    _dot(values, dict(enumerate(costs))),
                    {name: values[j] for j, name in enumerate(self._columns) if values.get(j)},
                    {name: prices[row] for name, row in self._rows.items() if prices.get(row)},
                )
            shifted = [-values.get(j, 0) for j in range(len(columns))]
            least = _magnified(shifted, infeasible)
            most = [low if j in fixed else inf for j, low in enumerate(least)]
            zeros = [0] * len(rows)
            highs = _highs(columns, _magnified(reduced, improvable), least, most, zeros, zeros)
            _start_from(highs, basis, len(columns), len(rows))
            _finish(highs, deadline)
        raise Unsolved("HiGHS did not settle on an exact optimum")

    def _run(self, deadline: float) -> Any:
        ranges = [self.ranges.get(column, (0, inf)) for column in self._columns]
        least = [self._least[row] for row in range(len(self._rows))]
        highs = _highs(
            list(self._columns.values()),
            [self.costs.get(column, 0) for column in self._columns],
            [low for low, _ in ranges],
            [high for _, high in ranges],
            least,
            [amount if row in self._equal else inf for row, amount in enumerate(least)],
        )
        highs.setOptionValue("solver", "ipm" if len(self._rows) > SIMPLEX_ROWS else "simplex")
        _finish(highs, deadline)
        return highs


def _highs(columns: Sequence[Mapping[int, Amount]], *vectors: Sequence[Amount]) -> Any:
    """The vectors are the columns' costs, least and most, and then the rows' least and most."""
    import highspy  # a job that needs no programme does not wait for this

    model = highspy.HighsLp()
    model.col_cost_, model.col_lower_, model.col_upper_, model.row_lower_, model.row_upper_ = (
        [float(amount) for amount in vector] for vector in vectors
    )
    model.num_col_, model.num_row_ = len(columns), len(vectors[-1])
    model.a_matrix_.start_ = np.cumsum([0, *map(len, columns)]).tolist()
    model.a_matrix_.index_ = [row for column in columns for row in column]
    model.a_matrix_.value_ = [float(entry) for column in columns for entry in column.values()]
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.passModel(model)
    return highs


def _finish(highs: Any, deadline: float) -> None:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise Unsolved("HiGHS ran out of time")
    highs.setOptionValue("time_limit", seconds)
    highs.run()
    if (status := highs.modelStatusToString(highs.getModelStatus())) != "Optimal":
        raise Unsolved(f"HiGHS ended with the status {status!r}")


def _basis(highs: Any, columns: int) -> list[int]:
    """The basic columns. A basic row stands for its surplus column, which is among the last."""
    basis = highs.getBasis()
    rows = basis.row_status
    statuses = [*enumerate(basis.col_status), *enumerate(rows, columns - len(rows))]
    return [j for j, status in statuses if status.name == "kBasic"]


def _start_from(highs: Any, basic: Sequence[int], columns: int, rows: int) -> None:
    import highspy

    status, basis, chosen = highspy.HighsBasisStatus, highspy.HighsBasis(), set(basic)
    basis.col_status = [status.kBasic if j in chosen else status.kLower for j in range(columns)]
    basis.row_status = [status.kLower] * rows
    highs.setBasis(basis)


def _magnified(amounts: Sequence[Amount], fault: Amount) -> list[Amount]:
    """Scaled so that the fault is 1. What is then far away is brought in, for HiGHS's sake."""
    if fault <= 0:
        return list(amounts)
    return [max(-HUGE, min(HUGE, amount / fault)) for amount in amounts]


def _dot(one: Mapping[int, Amount], other: Mapping[int, Amount]) -> Amount:
    return sum(entry * other[i] for i, entry in one.items() if other.get(i))


def _vertex(
    columns: Sequence[Mapping[int, Amount]],
    costs: Sequence[Amount],
    least: Mapping[int, Amount],
    basis: Sequence[int],
) -> tuple[dict[int, Fraction], dict[int, Fraction]]:
    """The values of a basis's columns, and the prices of the rows."""
    rows: list[dict[int, Amount]] = [{} for _ in basis]
    for j in basis:
        for row, entry in columns[j].items():
            rows[row][j] = entry
    values = _eliminate(rows, [least[row] for row in range(len(rows))])
    return values, _eliminate([dict(columns[j]) for j in basis], [costs[j] for j in basis])


def _eliminate(equations: list[dict[int, Amount]], sums: list[Amount]) -> dict[int, Fraction]:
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
            factor = Fraction(target[pivot]) / equation[pivot]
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
        solved[pivot] = Fraction(sums[number] - _dot(equation, solved)) / equation[pivot]
    return solved
