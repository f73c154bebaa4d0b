"""Whether an array with S integers exists, as a Boolean problem for z3."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from math import ceil
from typing import Literal

import z3

from design.formats.pda import violations
from design.formats.pdafile import Grid

Existence = Literal["found", "impossible", "unknown"]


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
    uneven = any(column.count(None) != stars for column in zip(*table, strict=True))
    if uneven or any(violations(table)):
        raise AssertionError(f"z3's model is not an array: {table}")
    return "found", table


def _problem(fast: int, rows: int, stars: int, S: int) -> Iterator[str]:
    """The question in SMT-LIB, which z3 reads much faster than it takes Python objects."""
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
