"""Find a shape's decoders and witnesses by Gaussian elimination."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from verify.kernel.derivation import odd
from verify.kernel.shapes import ShapeCertificate, XorShape
from verify.kernel.solver import Solver

_SAMPLES = 128


class _ProgramRow(NamedTuple):
    """A line of the program, and the variables whose XOR it equals."""

    line: int
    variables: set[int]


def eliminate(shape: XorShape, solver: Solver) -> ShapeCertificate:
    """Bring the rows to echelon form, and substitute back.

    Substituting sets of free variables would take n² on a chain that has many. So each variable
    gets its bit in 128 sample inputs that make every row zero, and is determined if all are 0.
    """
    program: list[list[int]] = []

    def record(operands: list[int]) -> int:
        if len(operands) == 1:
            return operands[0]
        program.append(operands)
        return len(shape.rows) + len(program) - 1

    rows = _echelon(shape, record, solver)
    samples = _free_samples(shape.variables, [v for v in range(shape.variables) if v not in rows])
    lines: dict[int, int] = {}
    for pivot, row in sorted(rows.items()):
        others = row.variables - {pivot}
        lines[pivot] = record([row.line, *(lines[v] for v in others if v in lines)])
        for v in others:
            samples[pivot] ^= samples[v]
    decoders = {v: lines[v] for v in shape.wanted if not samples[v]}
    return ShapeCertificate(program, decoders, list(_witnesses(shape.wanted, samples)))


def _echelon(
    shape: XorShape, record: Callable[[list[int]], int], solver: Solver
) -> dict[int, _ProgramRow]:
    """Independent rows, each under its highest variable."""
    rows: dict[int, _ProgramRow] = {}
    # Short rows first: terms at hand are stripped at once, and nothing long is used needlessly.
    for line in sorted(range(len(shape.rows)), key=lambda line: len(shape.rows[line])):
        operands = [line]
        variables = set(odd(shape.rows[line]))
        alone = [v for v in variables if v in rows and len(rows[v].variables) == 1]
        operands += (rows[v].line for v in alone)
        variables.difference_update(alone)
        while variables and (row := rows.get(max(variables))):
            solver.check_time()
            operands.append(row.line)
            variables ^= row.variables
        if variables:
            rows[max(variables)] = _ProgramRow(record(operands), variables)
    return rows


def _free_samples(variables: int, free: Sequence[int]) -> list[int]:
    """Flip one free variable in each sample, which reads well, or else a random half."""
    samples = [0] * variables
    rng = random.Random(0)
    for place, v in enumerate(free):
        samples[v] = 1 << place if len(free) <= _SAMPLES else rng.getrandbits(_SAMPLES)
    return samples


def _witnesses(wanted: Sequence[int], samples: Sequence[int]) -> Iterator[list[int]]:
    """Enough of the samples to flip every wanted variable that is not determined."""
    chosen = 0
    for target in wanted:
        if samples[target] and not samples[target] & chosen:
            first = samples[target] & -samples[target]
            chosen |= first
            yield [v for v, sample in enumerate(samples) if sample & first]
