"""Have z3 settle a shape: a checked decoder or a witness for each wanted variable."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from verify.elimination import Elimination, eliminate
from verify.reduction import Shape
from verify.solver import Solver, Undecided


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
        """The rows that some step uses, found backwards without writing the steps out."""
        first = len(self.shape.rows)
        users: dict[int, int] = {}
        for place, line in enumerate(self.decoders.values()):
            users[line] = users.get(line, 0) ^ 1 << place
        used = []
        for line in reversed(range(first + len(self.program))):
            if mask := users.pop(line, 0):
                if line < first:
                    used.append(line)
                    continue
                for operand in self.program[line - first]:
                    users[operand] = users.get(operand, 0) ^ mask
        return used


def certify(shape: Shape, solver: Solver) -> Certificate:
    """Decide every wanted variable of the shape, or raise `Undecided`."""
    found = eliminate(shape, solver.check_time)
    solved = {v: row.line for v, row in found.pivots.items() if row.variables == {v}}
    decoders = {v: solved[v] for v in shape.wanted if v in solved}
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
    if solver.counterexample("\n".join(assumptions), claim) is not None:
        raise Undecided("z3 rejected a proposed decoder, which is a bug in the prover")


def _witnesses(
    shape: Shape, found: Elimination, lost: set[int], solver: Solver
) -> Iterator[list[int]]:
    """Ask z3 for inputs that look like all zeros, until each lost variable is 1 in one of them."""
    if not lost:
        return
    # The reduced rows say the same as the rows, in a form that a SAT search can solve.
    script = _declare("x", range(shape.variables)) + "".join(
        f"(assert (= x{pivot} {_xor('x', row.variables - {pivot})}))"
        for pivot, row in found.pivots.items()
    )
    while lost:
        model = solver.model(f"{script}(assert (or {' '.join(f'(= x{v} #b1)' for v in lost)}))")
        ones = [v for v in range(shape.variables) if model and model.get(f"x{v}") == "#b1"]
        if lost.isdisjoint(ones):
            raise Undecided("z3 found neither a decoder nor a witness, which is a bug in the prover")
        lost = lost.difference(ones)
        yield ones


def _declare(prefix: str, numbers: Iterable[int]) -> str:
    return "".join(f"(declare-const {prefix}{n} (_ BitVec 1))" for n in numbers)


def _xor(prefix: str, numbers: Iterable[int]) -> str:
    names = " ".join(f"{prefix}{n}" for n in numbers)
    return f"(bvxor #b0 {names})" if names else "#b0"
