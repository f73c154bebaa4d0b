"""Placement delivery arrays: the rules, and the plan for a user's own array."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, islice

from design.builder import assemble
from design.errors import InputError
from design.exact import Number
from design.parameters import read_K, read_N_and_M
from design.pdafile import Table, read_table
from design.plan import Plan
from design.scheme import Array, Cell, Count, Scheme
from design.setting import Setting
from design.storage import StrPath

# A table of one repeated integer breaks the rules in every pair of its cells.
_MOST_VIOLATIONS = 1000


@dataclass(frozen=True)
class Violation:
    """A broken rule, and the (row, column) cells that break it, counted from 1."""

    cells: tuple[Cell, ...]
    reason: str


class InvalidArray(Exception):
    """A well-formed table that is not a placement delivery array."""

    def __init__(self, violations: list[Violation]) -> None:
        super().__init__(violations)
        self.violations = violations

    def __str__(self) -> str:
        shown = [f"  {violation.reason}" for violation in self.violations[:20]]
        more = ["  and more"] if len(self.violations) > len(shown) else []
        return "\n".join(
            ["not a placement delivery array; cells are (row, column):", *shown, *more]
        )


def from_pda(path: StrPath, K: Number, *, M: Number | None = None, N: Number | None = None) -> Plan:
    """The plan that puts the array in a file on the fast servers, one for each column.

    The rest of the K servers are slow, and each sends one copy. Raises InvalidArray for a table
    that breaks the rules.
    """
    servers, table = read_K(K), read_table(path)
    if broken := list(islice(violations(table), _MOST_VIOLATIONS)):
        raise InvalidArray(broken)
    a = len(table[0])
    if servers <= a:
        raise InputError(
            f"K must be above the array's {a} columns, to leave a slow server to send; got {K}"
        )
    return _plan(table, servers - a, *read_N_and_M(N, M))


def _plan(table: Table, b: int, N: int | None, M: int | None) -> Plan:
    rows = [[k for k, entry in enumerate(row) if entry is None] for row in table]
    array = Array(rows, list(_cliques(table).values()))
    a, F, S = len(table[0]), len(table), len(array.cliques)
    Z = sum(row[0] is None for row in table)
    count = Count(Fraction(F), S, Fraction(a * (F - Z), S or 1))
    scheme = Scheme("pda", "slow", lambda _: (), lambda *_: array, lambda *_: count)
    plan = assemble(_OneArray(scheme, a, b, Fraction(a * Z, F), N, M))
    record = {**(plan.scheme or {}), "F": str(F), "Z": str(Z), "S": str(S)}
    return Plan(plan.servers, plan.batches, plan.messages, record)


class _OneArray(Setting):
    """An array's r* is a mean over its rows, and no mix of two arrays even when fractional."""

    @property
    def mix(self) -> dict[int, Fraction]:
        return {-(-self.level // 1): Fraction(1)}


def _cliques(table: Table) -> dict[int, list[Cell]]:
    cells = defaultdict(list)
    for i, row in enumerate(table):
        for k, entry in enumerate(row):
            if entry is not None:
                cells[entry].append((i, k))
    return dict(sorted(cells.items()))


def violations(table: Table) -> Iterator[Violation]:
    """Every way in which a table breaks the rules."""
    yield from _uneven_columns(table)
    for integer, cells in _cliques(table).items():
        for (i, k), (j, m) in combinations(cells, 2):
            corners = [(x, y) for x, y in ((i, m), (j, k)) if table[x][y] is not None]
            if corners:
                yield _clash(integer, _from_one([(i, k), (j, m)]), _from_one(corners))


def _from_one(cells: Sequence[Cell]) -> tuple[Cell, ...]:
    return tuple((i + 1, k + 1) for i, k in cells)


def _clash(integer: int, pair: tuple[Cell, ...], corners: tuple[Cell, ...]) -> Violation:
    first, second = pair
    where = f"{integer} is at {first} and {second}"
    if first[0] == second[0]:
        return Violation(pair, f"{where}, in the same row")
    if first[1] == second[1]:
        return Violation(pair, f"{where}, in the same column")
    return Violation(pair + corners, f"{where}, so {' and '.join(map(str, corners))} must be *")


def _uneven_columns(table: Table) -> Iterator[Violation]:
    stars = [
        [(i, k) for i, row in enumerate(table) if row[k] is None] for k in range(len(table[0]))
    ]
    Z = Counter(map(len, stars)).most_common(1)[0][0]
    usual = next(k for k, cells in enumerate(stars) if len(cells) == Z)
    for k, cells in enumerate(stars):
        if len(cells) != Z:
            yield Violation(
                _from_one(cells or [(i, k) for i in range(len(table))]),
                f"columns must have equally many stars, but column {k + 1} has {len(cells)} "
                f"and column {usual + 1} has {Z}",
            )
