"""Placement delivery arrays: the rules, and the plan for a user's own array.

An array has F rows, which are batches, and a column for each reducer. A star says that the column
maps the row, and Z is the mean number in a column. The cells that have one of the S labels are
served by one XOR. `table` reads such an array from a file.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, combinations, islice
from math import ceil

from msgspec.structs import replace

from design import limits
from design.builder import assemble
from design.errors import InputError, notice
from design.exchange import exchange
from design.fileio import StrPath
from design.parameters import read_K, read_M, read_N
from design.parse import Number
from design.pda.table import Grid, counts_up, read_table
from design.plan import Message, Plan
from design.scheme import Array, Count, RowColumn, Scheme, SchemeInstance

# A table of one repeated label breaks the rules in every pair of its cells.
_MOST_FOUND = 1000
_MOST_SHOWN = 20
_NO_CELLS = Array((), ())


@dataclass(frozen=True)
class Violation:
    """A broken rule, and the (row, column) cells that break it, counted from 1."""

    cells: tuple[RowColumn, ...]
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


def from_pda(
    path: StrPath, K: Number | None = None, *, M: Number | None = None, N: Number | None = None
) -> Plan:
    """The plan that puts the array in a file on the fast servers, one for each column.

    The rest of the K servers are slow, and each sends one copy. If there are no others, the
    columns send to each other. Raises InvalidArray for a table that breaks the rules.
    """
    table = read_table(path)
    a = len(table[0])
    F = len(table)
    b = read_K(a if K is None else K) - a
    if b < 0:
        raise InputError(f"`K` must be at least the array's {a} columns; got {K}")
    if numbering := _numbering(table):
        notice(f"{path}: {numbering} but is read as part of the array; if it is not, delete it")
    _check(table, path, peers=not b)
    array = Array(_stars(table), list(_cliques(table).values()))
    Z = Fraction(sum(map(len, array.rows)), a)
    S = len(array.cliques)
    # With no slow server, the plan is built with one, which is then taken out.
    instance = array_instance(a, b or 1, F, Z, S, read_N(N), read_M(M), array)
    plan = assemble(instance)
    if b:
        return plan
    return replace(_among_peers(plan), scheme=_record_for_peers(instance, array))


def _record_for_peers(instance: SchemeInstance, array: Array) -> dict[str, object]:
    """The plan's `scheme`, in which `g` says how many labels occur once, twice and so on."""
    built = instance.record()
    kept: dict[str, object] = {
        key: built[key] for key in ("name", "N", "M", "F", "Z", "S") if key in built
    }
    sizes = Counter(map(len, array.cliques))
    occurrences = {str(g): sizes[g] for g in sorted(sizes)}
    return {**kept, "K": str(instance.a), "senders": "peers", "g": occurrences}


def _check(table: Grid, path: StrPath, peers: bool) -> None:
    found = chain(_unmapped_rows(table) if peers else (), violations(table))
    broken = list(islice(found, _MOST_FOUND))
    if not any(None in row for row in table):
        starless = f"{path} has no star: if its stars are empty cells, write each as *"
        if broken:
            raise InputError(starless)
        notice(starless)
    if broken:
        raise InvalidArray(broken)


def _among_peers(plan: Plan) -> Plan:
    """The plan without its one slow server: the receivers of each XOR exchange its terms."""
    batches = tuple(replace(batch, mappers=batch.mappers[:-1]) for batch in plan.batches)
    sizes = [len(message.terms) for message in plan.messages]
    mappings = sum(len(batch.mappers) for batch in batches)
    terms = sum(max(g * (g - 1), 1) for g in sizes)
    size = limits.Size(len(batches), sum(sizes), terms, mappings)
    if not size.fits():
        raise InputError(f"this plan would have {size}; the limit is {limits.MAX_SIZE}")
    messages: list[Message] = []
    for message in plan.messages:
        if len(message.terms) > 1:
            messages += exchange(message.receivers, message.terms)
        else:
            messages.append(replace(message, sender=batches[message.terms[0].batch].mappers[0]))
    return Plan(plan.servers[:-1], batches, tuple(messages))


class _OneArray(SchemeInstance):
    """An array's r* is the mean over its rows: it is no mix of two arrays, even if fractional."""

    @property
    def mix(self) -> dict[int, Fraction]:
        return {ceil(self.r_star): Fraction(1)}


def array_instance(
    a: int,
    b: int,
    F: int,
    Z: Fraction | int,
    S: int,
    N: int | None,
    M: int | None,
    array: Array = _NO_CELLS,
) -> SchemeInstance:
    """The instance of an F × a array with a mean of Z stars a column, and S labels.

    Its formulas need only those counts; building its plan needs the `array` too.
    """
    count = Count(Fraction(F), S, clique_size=Fraction(a * (F - Z), S or 1))
    scheme = Scheme("pda", "slow", lambda _: (), lambda *_: array, lambda *_: count)
    r_star = Fraction(a * Z, F)
    return _OneArray(scheme, a, b, r_star, N, M, {"r_star": r_star, "F": F, "Z": Z, "S": S})


def _stars(table: Grid) -> list[list[int]]:
    """For each row, the columns that have a star."""
    stars = []
    for row in table:
        stars.append([k for k, entry in enumerate(row) if entry is None])
    return stars


def _cliques(table: Grid) -> dict[int | str, list[RowColumn]]:
    """The cells of each label. Integers come first, in rising order."""
    cells = defaultdict(list)
    for i, row in enumerate(table):
        for k, entry in enumerate(row):
            if entry is not None:
                cells[entry].append((i, k))
    return dict(sorted(cells.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def violations(table: Grid) -> Iterator[Violation]:
    """Every way in which a table breaks the rules."""
    stars = [sum(1 << k for k in row) for row in _stars(table)]
    for label, cells in _cliques(table).items():
        # Bit sets clear a sound label in one pass; only a faulty one is taken pair by pair.
        columns = sum({1 << k for _, k in cells})
        in_different_columns = columns.bit_count() == len(cells)
        others_are_stars = all(columns & ~stars[i] == 1 << k for i, k in cells)
        if not (in_different_columns and others_are_stars):
            yield from _clashes(table, label, cells)


def _clashes(table: Grid, label: int | str, cells: list[RowColumn]) -> Iterator[Violation]:
    for (i, k), (j, m) in combinations(cells, 2):
        corners = [(i, m), (j, k)]
        not_stars = _from_one([(x, y) for x, y in corners if table[x][y] is not None])
        if not not_stars:
            continue
        pair = _from_one([(i, k), (j, m)])
        where = f"{label} is at {pair[0]} and {pair[1]}"
        if i == j:
            yield Violation(pair, f"{where}, in the same row")
        elif k == m:
            yield Violation(pair, f"{where}, in the same column")
        else:
            must = " and ".join(map(str, not_stars))
            yield Violation(pair + not_stars, f"{where}, so {must} must be *")


def _unmapped_rows(table: Grid) -> Iterator[Violation]:
    for i, row in enumerate(table):
        if None not in row:
            cells = _from_one([(i, k) for k in range(len(row))])
            yield Violation(cells, f"row {i + 1} has no star, so no column can send its values")


def _from_one(cells: Sequence[RowColumn]) -> tuple[RowColumn, ...]:
    return tuple((i + 1, k + 1) for i, k in cells)


def _numbering(table: Grid) -> str | None:
    """Say so if the table could be a valid array beside its own header or row numbers."""

    def is_array(rest: Grid) -> bool:
        return any(None in row for row in rest) and not any(violations(rest))

    if counts_up(table[0]) and is_array(table[1:]):
        return "the first row looks like column numbers"
    if len(table) > 1 and all(isinstance(entry, str) for entry in table[0]):
        return "the first row has no star and may be a header,"
    if counts_up([row[0] for row in table]) and is_array([row[1:] for row in table]):
        return "the first column looks like row numbers"
    return None
