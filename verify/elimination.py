"""Search for a shape's decoders by Gauss-Jordan elimination. z3 checks what this proposes.

The result is a straight-line program. Its first lines are the shape's rows, and each later line
is the XOR of earlier ones. Decoders share lines, so a chain of n messages costs n, not n².
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from verify.reduction import Shape

T = TypeVar("T", bound=Hashable)


class Row(NamedTuple):
    """A line of the program, and the variables whose XOR it equals."""

    line: int
    variables: set[int]


class Elimination(NamedTuple):
    """The operands of each line after the rows, and the reduced row of each pivot variable."""

    program: list[list[int]]
    pivots: dict[int, Row]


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
    """Bring the rows to reduced echelon form, each pivot being its row's highest variable."""
    program: list[list[int]] = []
    pivots: dict[int, Row] = {}

    def record(operands: list[int], variables: set[int]) -> Row:
        if len(operands) == 1:
            return Row(operands[0], variables)
        program.append(operands)
        return Row(len(shape.rows) + len(program) - 1, variables)

    # Short rows first: mapped terms are stripped at once, and nothing long is used needlessly.
    for line in sorted(range(len(shape.rows)), key=lambda line: len(shape.rows[line])):
        operands, variables = [line], set(odd(shape.rows[line]))
        solved = [v for v in variables if v in pivots and len(pivots[v].variables) == 1]
        operands += (pivots[v].line for v in solved)
        variables.difference_update(solved)
        while variables and (row := pivots.get(max(variables))):
            check_time()
            operands.append(row.line)
            variables ^= row.variables
        if variables:
            pivots[max(variables)] = record(operands, variables)
    for pivot in sorted(pivots):
        check_time()
        rows = [pivots[v] for v in sorted(pivots[pivot].variables) if v in pivots]
        variables = set()
        for row in rows:
            variables ^= row.variables
        pivots[pivot] = record([row.line for row in rows], variables)
    return Elimination(program, pivots)
