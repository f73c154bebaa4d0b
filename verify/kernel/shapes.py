"""Have z3 check decoders. A plan asks the same few questions many times, so each is asked once.

A shape is a set of messages with its terms renamed 0, 1, 2...:

    message 4 = A ^ b ^ c          rows   (0, 2, 3)      message 4
    message 9 = A ^ D ^ c     ->          (0, 1, 4)      message 9
    has b and c, wants D                  (2) (3) (4)    b, c and c again
                                   wanted 1
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from verify.kernel.solver import Solver, require


class XorShape(NamedTuple):
    """Do these XORs of variables determine the wanted variables?"""

    variables: int
    rows: tuple[tuple[int, ...], ...]
    wanted: tuple[int, ...]


class ShapeCertificate(NamedTuple):
    """A decoder or a witness for each wanted variable of a shape.

    The shape's rows are the first lines of a program, and each later line is the XOR of earlier
    ones. Decoders share lines, so a chain of n messages costs n, not n².
    """

    program: Sequence[Sequence[int]]
    """The operands of each line after the rows."""
    decoders: dict[int, int]
    """The line that equals a variable."""
    witnesses: Sequence[Sequence[int]] = ()
    """Sets of variables that can all be flipped without changing any row."""


class Checker:
    """The shapes that z3 has settled so far."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.settled: dict[XorShape, ShapeCertificate] = {}
        self._widths: set[int] = set()

    def settle(self, shape: XorShape, proposed: ShapeCertificate) -> ShapeCertificate:
        """A certificate whose decoders z3 has proved: this one, or an earlier one for the shape."""
        self.solver.check_time()
        if shape not in self.settled:
            self._confirm(shape, proposed)
            self.settled[shape] = proposed
        return self.settled[shape]

    def _confirm(self, shape: XorShape, found: ShapeCertificate) -> None:
        lines = len(shape.rows)
        for operands in found.program:
            require(all(0 <= line < lines for line in operands), "a decoder uses a later line")
            lines += 1
        require(all(0 <= line < lines for line in found.decoders.values()), "a decoder has no line")
        require(decodes(shape, found, self.solver), "z3 rejected a decoder")

    def settle_cancelling(self, width: int) -> None:
        """Prove that a message of this many terms, XORed with all of them but one, is that one."""
        if width not in self._widths:
            rows = (tuple(range(width)), *((v,) for v in range(1, width)))
            every_row = ShapeCertificate([range(width)], {0: width})
            self.settle(XorShape(width, rows, (0,)), every_row)
            self._widths.add(width)


def decodes(shape: XorShape, found: ShapeCertificate, solver: Solver) -> bool:
    """Whether each decoder's line equals its variable, whatever the variables hold."""
    first = len(shape.rows)
    assumptions = [_declare("x", shape.variables), _declare("l", first)]
    assumptions += (f"(assert (= l{i} {_xor('x', row)}))" for i, row in enumerate(shape.rows))
    lines = [f"(let ((l{i} {_xor('l', ops)}))" for i, ops in enumerate(found.program, first)]
    equal = " ".join(f"(= l{line} x{variable})" for variable, line in found.decoders.items())
    claim = f"{' '.join(lines)} (and true {equal}){')' * len(lines)}"
    return solver.entails("\n".join(assumptions), claim)


def _declare(prefix: str, count: int) -> str:
    return "".join(f"(declare-const {prefix}{n} (_ BitVec 1))" for n in range(count))


def _xor(prefix: str, numbers: Iterable[int]) -> str:
    names = " ".join(f"{prefix}{n}" for n in numbers)
    return f"(bvxor #b0 {names})" if names else "#b0"
