"""Have z3 settle a shape: a checked decoder or a witness for each wanted variable."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from verify.kernel.elimination import Elimination, eliminate
from verify.kernel.reduction import Shape
from verify.kernel.solver import Solver, Undecided

_FEW = 16


@dataclass(frozen=True)
class Certificate:
    """`decoders` gives a variable its line of `program`. `witnesses` cover the other wanted ones.

    A witness is a set of variables that can all be flipped without changing any row.
    """

    shape: Shape
    program: Sequence[Sequence[int]]
    decoders: dict[int, int]
    witnesses: Sequence[Sequence[int]]

    @cached_property
    def steps(self) -> dict[int, list[int]]:
        """Each decoder with its brackets removed: the rows that it XORs an odd number of times."""
        lines = [{row} for row in range(len(self.shape.rows))]
        for operands in self.program:
            lines.append(set())
            for operand in operands:
                lines[-1] ^= lines[operand]
        return {variable: sorted(lines[line]) for variable, line in self.decoders.items()}

    @cached_property
    def used(self) -> list[int]:
        """The rows that some step uses, found without writing the steps out.

        Each decoder sends a random tag back through the program. The tags that reach a row an odd
        number of times are those of its steps, and they cancel by chance once in 2^128.
        """
        first, rng = len(self.shape.rows), random.Random(0)
        tags = [0] * (first + len(self.program))
        for line in self.decoders.values():
            tags[line] = rng.getrandbits(128)
        for line in reversed(range(first, len(tags))):
            for operand in self.program[line - first]:
                tags[operand] ^= tags[line]
        return [row for row in range(first) if tags[row]]


def certify(shape: Shape, solver: Solver) -> Certificate:
    """Decide every wanted variable of the shape, or raise `Undecided`."""
    found = eliminate(shape, solver.check_time)
    decoders = {v: found.solved[v] for v in shape.wanted if v in found.solved}
    if decoders:
        check_decoders(shape, found.program, decoders, solver)
    witnesses = _witnesses(shape, found, set(shape.wanted) - set(decoders), solver)
    return Certificate(shape, found.program, decoders, list(witnesses))


def check_decoders(
    shape: Shape, program: Sequence[Sequence[int]], decoders: dict[int, int], solver: Solver
) -> None:
    """Prove that each decoder's line equals its variable, whatever the variables hold."""
    assumptions = [_declare("x", range(shape.variables)), _declare("l", range(len(shape.rows)))]
    assumptions += (f"(assert (= l{i} {_xor('x', row)}))" for i, row in enumerate(shape.rows))
    lines = [f"(let ((l{i} {_xor('l', ops)}))" for i, ops in enumerate(program, len(shape.rows))]
    equal = " ".join(f"(= l{line} x{variable})" for variable, line in decoders.items())
    claim = f"{' '.join(lines)} (and true {equal}){')' * len(lines)}"
    if not solver.entails("\n".join(assumptions), claim):
        raise Undecided("z3 rejected a proposed decoder, which is a bug in the prover")


def _witnesses(
    shape: Shape, found: Elimination, lost: set[int], solver: Solver
) -> Iterator[list[int]]:
    """Ask z3 for inputs that look like all zeros, until each lost variable is 1 in one of them."""
    if not lost:
        return
    # The echelon form says the same as the rows, in a way that a SAT search can solve.
    script = _declare("x", range(shape.variables)) + "".join(
        f"(assert (= x{pivot} {_xor('x', others)}))" for pivot, others in found.pivots.items()
    )
    free = [v for v in range(shape.variables) if v not in found.pivots]
    while lost:
        goal = " ".join(f"(= x{v} #b1)" for v in sorted(lost))
        spread = _spread(found.samples, free, min(lost)) if len(free) > _FEW else ""
        model = solver.ones(f"{script}{spread}(assert (or {goal}))")
        ones = [v for v in range(shape.variables) if f"x{v}" in model]
        if lost.isdisjoint(ones):
            raise Undecided("z3 found no decoder and no witness, which is a bug in the prover")
        lost = lost.difference(ones)
        yield ones


def _spread(samples: Sequence[int], free: Iterable[int], target: int) -> str:
    """Set the free variables as in the first sample that flips `target`.

    Left alone, z3 flips few variables, which reads well but can take a query for each free one.
    A random witness flips half of what is left.
    """
    first = samples[target] & -samples[target]
    return "".join(f"(assert (= x{v} #b{bool(samples[v] & first):d}))" for v in free)


def _declare(prefix: str, numbers: Iterable[int]) -> str:
    return "".join(f"(declare-const {prefix}{n} (_ BitVec 1))" for n in numbers)


def _xor(prefix: str, numbers: Iterable[int]) -> str:
    names = " ".join(f"{prefix}{n}" for n in numbers)
    return f"(bvxor #b0 {names})" if names else "#b0"
