"""Search for a shape's decoders by Gaussian elimination. z3 checks what this proposes.

The result is a straight-line program. Its first lines are the shape's rows, and each later line
is the XOR of earlier ones. Decoders share lines, so a chain of n messages costs n, not n².
"""

import random
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from verify.kernel.reduction import Shape

T = TypeVar("T", bound=Hashable)


class Row(NamedTuple):
    """A line of the program, and the variables whose XOR it equals."""

    line: int
    variables: set[int]


class Elimination(NamedTuple):
    """What the search found."""

    program: list[list[int]]
    """The operands of each line after the rows."""
    solved: dict[int, int]
    """The line that equals each variable that the rows determine."""
    pivots: dict[int, set[int]]
    """The rows in echelon form: when they are all zero, a pivot is the XOR of these variables."""
    samples: list[int]
    """For each variable, its bit in each of 128 random inputs that make all rows zero."""


def odd(items: Iterable[T]) -> list[T]:
    """The items that survive an XOR of them all, in order."""
    left: dict[T, None] = {}
    for item in items:
        if item in left:
            del left[item]
        else:
            left[item] = None
    return list(left)


def eliminate(shape: Shape, check_time: Callable[[], object]) -> Elimination:
    """Bring the rows to echelon form, and substitute back.

    Substituting sets of free variables would take n² on a chain that has many, so random values
    stand in for them: a variable that is 0 in every sample is determined.
    """
    program: list[list[int]] = []

    def record(operands: list[int]) -> int:
        if len(operands) == 1:
            return operands[0]
        program.append(operands)
        return len(shape.rows) + len(program) - 1

    rows = _echelon(shape, record, check_time)
    pivots = {pivot: rows[pivot].variables - {pivot} for pivot in sorted(rows)}
    rng = random.Random(0)
    samples = [0 if v in pivots else rng.getrandbits(128) for v in range(shape.variables)]
    lines: dict[int, int] = {}
    for pivot, others in pivots.items():
        lines[pivot] = record([rows[pivot].line, *(lines[v] for v in others if v in lines)])
        for v in others:
            samples[pivot] ^= samples[v]
    solved = {v: line for v, line in lines.items() if not samples[v]}
    return Elimination(program, solved, pivots, samples)


def _echelon(
    shape: Shape, record: Callable[[list[int]], int], check_time: Callable[[], object]
) -> dict[int, Row]:
    """Independent rows, each under its highest variable."""
    rows: dict[int, Row] = {}
    # Short rows first: mapped terms are stripped at once, and nothing long is used needlessly.
    for line in sorted(range(len(shape.rows)), key=lambda line: len(shape.rows[line])):
        operands, variables = [line], set(odd(shape.rows[line]))
        alone = [v for v in variables if v in rows and len(rows[v].variables) == 1]
        operands += (rows[v].line for v in alone)
        variables.difference_update(alone)
        while variables and (row := rows.get(max(variables))):
            check_time()
            operands.append(row.line)
            variables ^= row.variables
        if variables:
            rows[max(variables)] = Row(record(operands), variables)
    return rows
