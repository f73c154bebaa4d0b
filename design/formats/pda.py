"""Placement delivery arrays: the rules, and the plan for a user's own array."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, islice
from math import ceil

from msgspec.structs import replace

from design.builder import assemble
from design.errors import InputError
from design.exact import Number
from design.formats.pdafile import Table, counts_up, read_table
from design.parameters import notice, read_K, read_N_and_M
from design.plan import Plan
from design.scheme import Array, Cell, Count, Scheme
from design.setting import Setting
from design.storage import StrPath

# A table of one repeated integer breaks the rules in every pair of its cells.
_MOST_FOUND = 1000
_MOST_SHOWN = 20
_NO_CELLS = Array((), ())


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
        lines = ["not a placement delivery array; cells are (row, column), from 1:"]
        lines += [violation.reason for violation in self.violations[:_MOST_SHOWN]]
        if len(self.violations) > _MOST_SHOWN:
            lines.append("and more")
        return "\n  ".join(lines)


def from_pda(path: StrPath, K: Number, *, M: Number | None = None, N: Number | None = None) -> Plan:
    """The plan that puts the array in a file on the fast servers, one for each column.

    The rest of the K servers are slow, and each sends one copy. Raises InvalidArray for a table
    that breaks the rules.
    """
    servers, table = read_K(K), read_table(path)
    if numbering := _numbering(table):
        notice(f"{path}: {numbering} but is read as part of the array; if it is not, delete it")
    a, F, Z = len(table[0]), len(table), sum(row[0] is None for row in table)
    if servers <= a:
        raise InputError(
            f"K must be above the array's {a} columns, to leave a slow server to send; got {K}"
        )
    if broken := list(islice(violations(table), _MOST_FOUND)):
        raise InvalidArray(broken)
    array = Array(_stars(table), list(_cliques(table).values()))
    S = len(array.cliques)
    plan = assemble(array_setting(a, servers - a, F, Z, S, *read_N_and_M(N, M), array))
    return replace(plan, scheme={**(plan.scheme or {}), "F": str(F), "Z": str(Z), "S": str(S)})


class _OneArray(Setting):
    """An array's r* is the mean over its rows: it is no mix of two arrays, even if fractional."""

    @property
    def mix(self) -> dict[int, Fraction]:
        return {ceil(self.level): Fraction(1)}


def array_setting(
    a: int, b: int, F: int, Z: int, S: int, N: int | None, M: int | None, array: Array = _NO_CELLS
) -> Setting:
    """The setting of an F × a array with Z stars a column and S integers.

    Its formulas need only those counts; building its plan needs the `array` too.
    """
    count = Count(Fraction(F), S, clique_size=Fraction(a * (F - Z), S or 1))
    scheme = Scheme("pda", "slow", lambda _: (), lambda *_: array, lambda *_: count)
    return _OneArray(scheme, a, b, Fraction(a * Z, F), N, M)


def _stars(table: Table) -> list[list[int]]:
    return [[k for k, entry in enumerate(row) if entry is None] for row in table]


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
    stars = [sum(1 << k for k in row) for row in _stars(table)]
    for integer, cells in _cliques(table).items():
        # Bit sets clear a sound integer in one pass; only a faulty one is taken pair by pair.
        columns = sum({1 << k for _, k in cells})
        if columns.bit_count() < len(cells) or any(columns & ~stars[i] != 1 << k for i, k in cells):
            yield from _clashes(table, integer, cells)


def _clashes(table: Table, integer: int, cells: list[Cell]) -> Iterator[Violation]:
    for (i, k), (j, m) in combinations(cells, 2):
        if corners := _from_one([(x, y) for x, y in ((i, m), (j, k)) if table[x][y] is not None]):
            pair = _from_one([(i, k), (j, m)])
            where = f"{integer} is at {pair[0]} and {pair[1]}"
            if i == j or k == m:
                yield Violation(pair, f"{where}, in the same {'row' if i == j else 'column'}")
            else:
                must = " and ".join(map(str, corners))
                yield Violation(pair + corners, f"{where}, so {must} must be *")


def _uneven_columns(table: Table) -> Iterator[Violation]:
    counts = [column.count(None) for column in zip(*table, strict=True)]
    Z = Counter(counts).most_common(1)[0][0]
    for k, count in enumerate(counts):
        if count != Z:
            # The suspects are the stars if there are too many, and the integers if too few.
            cells = [(i, k) for i, row in enumerate(table) if (row[k] is None) == (count > Z)]
            yield Violation(
                _from_one(cells),
                f"columns must have equally many stars, but column {k + 1} has {count} "
                f"and column {counts.index(Z) + 1} has {Z}",
            )


def _from_one(cells: Sequence[Cell]) -> tuple[Cell, ...]:
    return tuple((i + 1, k + 1) for i, k in cells)


def _numbering(table: Table) -> str | None:
    """Say so if the table could be a valid array beside its own row or column numbers."""

    def is_array(rest: Table) -> bool:
        return any(None in row for row in rest) and not any(violations(rest))

    if counts_up(table[0]) and is_array(table[1:]):
        return "the first row looks like column numbers"
    if counts_up([row[0] for row in table]) and is_array([row[1:] for row in table]):
        return "the first column looks like row numbers"
    return None
