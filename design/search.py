"""Search with z3 for the placement delivery array that has the fewest messages."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, pairwise, product
from math import ceil
from typing import Literal

import z3

from design.describe import counted
from design.errors import InputError
from design.pda import violations
from design.pdafile import Table, format_table

MAX_CELLS = 2_500
MAX_VARIABLES = 200_000

Answer = Literal["found", "impossible", "unknown"]


@dataclass(frozen=True)
class Result:
    """The best array found, and the number of messages that no array can go below."""

    answer: Answer
    table: Table | None
    at_least: int

    @property
    def messages(self) -> int | None:
        return None if self.table is None else _messages(self.table)

    @property
    def minimal(self) -> bool:
        """Whether the array is proved to have the fewest messages."""
        return self.messages == self.at_least

    @property
    def load(self) -> Fraction | None:
        if self.table is None:
            return None
        return Fraction(_messages(self.table), len(self.table) * len(self.table[0]))

    def as_json(self) -> dict[str, object]:
        rows = [["*" if entry is None else entry for entry in row] for row in self.table or ()]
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
            f"# found: {counted(_messages(self.table), 'message', 'messages')}, {quality}\n"
            f"# L = {self.load}, with {batches} for each slow server\n"
            + format_table(self.table).rstrip()
        )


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
    start, at_least = greedy(fast, rows, stars), counting_bound(fast, rows, stars)
    best = start if messages is None or _messages(start) <= messages else None
    most = min(_messages(start) - 1, fast * rows if messages is None else messages)
    _check_size(fast * rows * most if at_least <= most else 0)
    # Arrays that meet the bound are often the easiest to find, so try it before working down.
    leap = True
    while at_least <= most and (left := deadline - time.monotonic()) > 0:
        leap = leap and at_least < most
        aim = at_least if leap else most
        progress(f"trying {aim} messages")
        answer, table = decide(fast, rows, stars, aim, left / 4 if leap else left)
        if table is not None:
            best, most = table, _messages(table) - 1
        elif answer == "impossible":
            at_least = aim + 1
        elif leap:
            leap = False
        else:
            break
    if best is not None:
        return Result("found", best, at_least)
    return Result("impossible" if at_least > most else "unknown", None, at_least)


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
            f"{MAX_VARIABLES:,}; use fewer rows or --messages, or --scheme resolvable as it is"
        )


def _messages(table: Table) -> int:
    return len({entry for row in table for entry in row} - {None})


def counting_bound(fast: int, rows: int, stars: int) -> int:
    """A number of messages that no array goes below: solvers are slow at such pigeonholes."""
    # A cell in a row of t stars shares its message with at most t others. That cost is convex
    # in t, so it is least when the rows have equally many stars, give or take one.
    t, fuller = divmod(fast * stars, rows)
    by_rows = (rows - fuller) * Fraction(fast - t, t + 1) + fuller * Fraction(fast - t - 1, t + 2)
    # Some row has at least the mean number of integers. None of them comes again in their
    # columns, which without that row are an array of their own.
    by_peeling, columns = 0, fast
    for left in range(rows, stars, -1):
        columns = ceil(Fraction(columns * (left - stars), left))
        by_peeling += columns
    return max(ceil(by_rows), by_peeling)


def greedy(fast: int, rows: int, stars: int) -> Table:
    """Some array, to improve on: stars dealt round the rows, and the first integer that fits."""
    table: Table = [
        [None if (i - k * stars) % rows < stars else 0 for k in range(fast)] for i in range(rows)
    ]
    cells: dict[int, list[tuple[int, int]]] = {}
    for i, k in product(range(rows), range(fast)):
        if table[i][k] is not None:
            table[i][k] = integer = next(
                s
                for s in count(1)
                if all(table[i][m] is None and table[j][k] is None for j, m in cells.get(s, ()))
            )
            cells.setdefault(integer, []).append((i, k))
    return table


def decide(fast: int, rows: int, stars: int, S: int, seconds: float) -> tuple[Answer, Table | None]:
    """Ask z3 alone whether an array with at most S integers exists."""
    solver = z3.SolverFor("QF_FD")
    solver.set(timeout=ceil(min(seconds, 10**6) * 1000))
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
    table: Table = [[None] * fast for _ in range(rows)]
    for variable in model:
        kind, *place = variable.name().split("_")
        if kind == "is" and z3.is_true(model[variable]):
            i, k, s = map(int, place)
            table[i][k] = s + 1
    if any(violations(table)) or sum(row[0] is None for row in table) != stars:
        raise AssertionError(f"z3's model is not an array: {table}")
    return "found", table


def _problem(fast: int, rows: int, stars: int, S: int) -> Iterator[str]:
    """The question in SMT-LIB, which z3 reads much faster than it takes Python objects."""
    R, C, integers = range(rows), range(fast), range(S)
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
    cells = [f"{i}_{k}" for k in C for i in R]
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
