"""Search with z3 for the placement delivery array that has the fewest messages."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape
from itertools import chain, pairwise, product
from math import ceil
from typing import Literal

import z3

from design import schemes
from design.display import counted
from design.errors import InputError
from design.pda import violations
from design.pda.table import Grid, format_table
from design.scheme import Array, RowColumn, SchemeInstance

__all__ = ["Result", "search"]

MAX_CELLS = 2_500
MAX_VARIABLES = 200_000

Existence = Literal["found", "impossible", "unknown"]


@dataclass(frozen=True)
class Result:
    """The best array found, and the number of messages that no array can go below."""

    answer: Existence
    table: Grid | None
    at_least: int

    @property
    def messages(self) -> int | None:
        return None if self.table is None else count_messages(self.table)

    @property
    def minimal(self) -> bool:
        """Whether the array is proved to have the fewest messages."""
        return self.messages == self.at_least

    @property
    def load(self) -> Fraction | None:
        if self.table is None:
            return None
        return Fraction(count_messages(self.table), len(self.table) * len(self.table[0]))

    def as_json(self) -> dict[str, object]:
        rows = []
        for row in self.table or ():
            rows.append(["*" if entry is None else entry for entry in row])
        return {
            "answer": self.answer,
            "messages": self.messages,
            "minimal": self.minimal,
            "at_least": self.at_least,
            "L": None if self.load is None else str(self.load),
            "array": rows or None,
        }

    def __str__(self) -> str:
        """The answer. With an array, this text is itself a PDA file."""
        bound = f"no such array has fewer than {self.at_least} messages"
        if self.table is None:
            why = "time ran out, and " if self.answer == "unknown" else ""
            return f"{self.answer}: {why}{bound}"
        quality = "minimal" if self.minimal else f"not proved minimal; {bound}"
        batches = counted(len(self.table), "batch", "batches")
        return (
            f"# found: {counted(count_messages(self.table), 'message', 'messages')}, {quality}\n"
            f"# L = {self.load}, with {batches} for each slow server\n"
            + format_table(self.table).rstrip()
        )

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


def search(
    fast: int,
    rows: int,
    stars: int,
    *,
    messages: int | None = None,
    timeout: float = 60,
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """Find the array with the fewest messages, and with at most `messages` if that is given."""
    _check(fast, rows, stars, messages, timeout)
    deadline = time.monotonic() + timeout
    at_least = counting_bound(fast, rows, stars)
    known = best_known(fast, rows, stars)
    best: Grid | None = known
    most = count_messages(known) - 1
    if messages is not None and messages <= most:
        best = None
        most = messages
    if at_least <= most:
        _check_size(fast * rows * most)
    # Arrays that meet the bound are often the easiest to find, and a solver's luck varies widely.
    # So work from both ends, in turns that double in length and each start from another seed.
    turns: Counter[int] = Counter()
    while at_least <= most and (left := deadline - time.monotonic()) > 0:
        aim = most if turns[most] < turns[at_least] else at_least
        progress(f"trying {aim} messages")
        answer, table = decide(fast, rows, stars, aim, min(left, 2 ** turns[aim]), turns[aim])
        turns[aim] += 1
        if table is not None:
            best = table
            most = count_messages(table) - 1
        elif answer == "impossible":
            at_least = aim + 1
    if best is not None:
        return Result("found", best, at_least)
    if at_least > most:
        return Result("impossible", None, at_least)
    return Result("unknown", None, at_least)


def _check(fast: int, rows: int, stars: int, messages: int | None, timeout: float) -> None:
    if fast < 1 or rows < 1 or fast * rows > MAX_CELLS:
        raise InputError(f"the array must have 1 to {MAX_CELLS:,} cells; got {rows} × {fast}")
    if not 0 <= stars <= rows:
        raise InputError(f"stars a column must be from 0 to the {rows} rows; got {stars}")
    if messages is not None and messages < 0:
        raise InputError(f"messages must be at least 0; got {messages}")
    if not timeout > 0:
        raise InputError(f"the timeout must be above 0 seconds; got {timeout}")


def _check_size(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise InputError(
            f"this search would have {variables:,} variables (cells × messages); the limit is "
            f"{MAX_VARIABLES:,}; use fewer `rows` or `messages`, or the resolvable scheme as it is"
        )


# Known before any search: how few messages there can be, and an array to start from


def count_messages(table: Grid) -> int:
    return len(set(chain(*table)) - {None})


def counting_bound(fast: int, rows: int, stars: int) -> int:
    """A number of messages that no array goes below: solvers are slow at such pigeonholes."""
    # A cell in a row of r* stars shares its message with at most r* others. That cost is convex
    # in r*, so it is least when the rows have equally many stars, give or take one.
    r_star, fuller = divmod(fast * stars, rows)
    by_rows = (rows - fuller) * Fraction(fast - r_star, r_star + 1)
    by_rows += fuller * Fraction(fast - r_star - 1, r_star + 2)
    # Some row has at least the mean number of integers. None of them comes again in their
    # columns, which without that row are an array of their own.
    by_peeling = 0
    columns = fast
    for left in range(rows, stars, -1):
        columns = ceil(Fraction(columns * (left - stars), left))
        by_peeling += columns
    return max(ceil(by_rows), by_peeling)


def best_known(fast: int, rows: int, stars: int) -> Grid:
    """An array to improve on, so that a search is never worse than the schemes that we have."""
    return min([_greedy(fast, rows, stars), *_tilings(fast, rows, stars)], key=count_messages)


def _tilings(fast: int, rows: int, stars: int) -> Iterator[Grid]:
    """The schemes' arrays that fill this shape when repeated across and down."""
    for scheme, width in product(schemes.every(), range(1, fast + 1)):
        r_star, rest = divmod(width * stars, rows)
        if rest or fast % width or not scheme.slow_servers_send:
            continue
        if r_star not in scheme.levels(width):
            continue
        height = SchemeInstance(scheme, width, 1, Fraction(r_star)).size.batches
        if rows % height:
            continue
        table = _tiled(scheme.array(width, r_star), width, fast, rows)
        if _is_array(table, stars):
            yield table


def _is_array(table: Grid, stars: int) -> bool:
    even = all(column.count(None) == stars for column in zip(*table, strict=True))
    return even and not any(violations(table))


def _tiled(array: Array, width: int, fast: int, rows: int) -> Grid:
    table: Grid = [[None] * fast for _ in range(rows)]
    corners = product(range(0, rows, len(array.rows)), range(0, fast, width))
    for integer, ((top, left), clique) in enumerate(product(corners, array.cliques), 1):
        for i, k in clique:
            table[top + i][left + k] = integer
    return table


def _greedy(fast: int, rows: int, stars: int) -> Grid:
    """An array of any shape: stars dealt round the rows, and the first integer that fits."""
    table: Grid = [[None] * fast for _ in range(rows)]
    cells_with: dict[int, list[RowColumn]] = defaultdict(list)
    for i, k in product(range(rows), range(fast)):
        is_star = (i - k * stars) % rows < stars
        if not is_star:
            table[i][k] = 0

    def fits(integer: int, i: int, k: int) -> bool:
        return all(table[i][m] is None and table[j][k] is None for j, m in cells_with[integer])

    for i, k in product(range(rows), range(fast)):
        if table[i][k] is not None:
            integer = 1
            while not fits(integer, i, k):
                integer += 1
            table[i][k] = integer
            cells_with[integer].append((i, k))
    return table


# Whether an array with S integers exists, as a Boolean problem for z3


def decide(
    fast: int, rows: int, stars: int, S: int, seconds: float, seed: int = 0
) -> tuple[Existence, Grid | None]:
    """Ask z3 alone whether an array with at most S integers exists."""
    solver = z3.SolverFor("QF_FD", ctx=z3.Context())
    solver.set(timeout=ceil(seconds * 1000), random_seed=seed)
    solver.from_string("\n".join(_problem(fast, rows, stars, S)))
    answer = solver.check()
    if answer == z3.unsat:
        return "impossible", None
    if answer != z3.sat:
        # z3 takes Ctrl-C for itself while it runs.
        if "keyboard" in solver.reason_unknown():
            raise KeyboardInterrupt
        return "unknown", None
    model = solver.model()
    table: Grid = [[None] * fast for _ in range(rows)]
    for variable in model:
        kind, *place = variable.name().split("_")
        if kind == "is" and z3.is_true(model[variable]):
            i, k, s = map(int, place)
            table[i][k] = s + 1
    if not _is_array(table, stars):
        raise AssertionError(f"z3's model is not an array: {table}")
    return "found", table


def _problem(fast: int, rows: int, stars: int, S: int) -> Iterator[str]:
    """The question in SMT-LIB, which z3 reads much faster than it takes Python objects.

    star_i_k     the cell in row i and column k is a star
    is_i_k_s     that cell has the integer s
    seen_i_k_s   read by columns, s has appeared by that cell
    row_i_s      row i has s, and likewise column_k_s
    """
    R = range(rows)
    C = range(fast)
    integers = range(S)
    for name, *ranges in (
        ("star", R, C),
        ("is", R, C, integers),
        ("seen", R, C, integers),
        ("row", R, integers),
        ("column", C, integers),
    ):
        for place in product(*ranges):
            yield f"(declare-const {name}_{'_'.join(map(str, place))} Bool)"
    for rule in (*_rules(R, C, integers, stars), *_symmetry_breaking(R, C, integers)):
        yield f"(assert {rule})"


def _rules(R: range, C: range, integers: range, stars: int) -> Iterator[str]:
    for k in C:
        yield _exactly(stars, [f"star_{i}_{k}" for i in R])
    for i, k in product(R, C):
        yield _exactly(1, [f"star_{i}_{k}", *(f"is_{i}_{k}_{s}" for s in integers)])
    for s in integers:
        for i in R:
            yield _exactly(1, [f"(not row_{i}_{s})", *(f"is_{i}_{k}_{s}" for k in C)])
        for k in C:
            yield _exactly(1, [f"(not column_{k}_{s})", *(f"is_{i}_{k}_{s}" for i in R)])
        # Where a row and a column that both have s cross, there is s itself or a star.
        for i, k in product(R, C):
            yield f"(or (not row_{i}_{s}) (not column_{k}_{s}) is_{i}_{k}_{s} star_{i}_{k})"


def _symmetry_breaking(R: range, C: range, integers: range) -> Iterator[str]:
    """Any array can be brought to this form: sort rows and columns, and then rename integers."""
    for i, j in pairwise(R):
        yield _not_after([(f"star_{i}_{k}", f"star_{j}_{k}") for k in C])
    for k, m in pairwise(C):
        yield _not_after([(f"star_{i}_{k}", f"star_{i}_{m}") for i in R])
    # Read by columns, each integer first appears after the one before it.
    cells = [f"{i}_{k}" for k, i in product(C, R)]
    for before, cell in pairwise([None, *cells]):
        for s in integers:
            earlier = f"seen_{before}_{s}" if before else "false"
            yield f"(= seen_{cell}_{s} (or {earlier} is_{cell}_{s}))"
            if s + 1 in integers:
                yield f"(=> is_{cell}_{s + 1} {earlier})"


def _exactly(n: int, literals: Sequence[str]) -> str:
    return f"((_ pbeq {n}{' 1' * len(literals)}) {' '.join(literals)})"


def _not_after(pairs: Sequence[tuple[str, str]]) -> str:
    """The first items of the pairs are, as a word, not after the second items."""
    steps = "".join(f"(and (=> {x} {y}) (or (xor {x} {y}) " for x, y in pairs)
    return f"{steps}true{'))' * len(pairs)}"
