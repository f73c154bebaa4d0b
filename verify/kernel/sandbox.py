"""Run the search on copies of everything, and take nothing back from it but bytes.

    kernel                                sandbox
    plan, index, knowledge  ── copies ──► the search does as it likes
    checks each one again   ◄── JSON ───  inferences, and failures with their witnesses

So whatever a search writes to what it is given, it can only make the verdict `unknown`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from design.plan import Server, Term, Value
from verify.kernel.derivation import SettledShape
from verify.kernel.evidence import Failure, Witness
from verify.kernel.index import Index
from verify.kernel.knowledge import (
    AddInference,
    CancelInference,
    Inference,
    Knowledge,
    SolveInference,
)
from verify.kernel.shapes import ShapeCertificate, XorShape
from verify.kernel.solver import Solver, Undecided

T = TypeVar("T")


class UncheckedKnowledge(Knowledge):
    """What a search believes that a server has. It trusts each inference, and records it."""

    def __init__(
        self,
        index: Index,
        server: Server,
        solver: Solver,
        proposed: dict[XorShape, ShapeCertificate],
    ) -> None:
        super().__init__(index, server)
        self.solver = solver
        self.inferences: list[Inference] = []
        self._proposed = proposed

    def cancel(self, number: int, target: Term) -> None:
        self._learn(target)
        self.inferences.append(CancelInference(number))

    def add(self, target: Value, addends: Sequence[Value]) -> None:
        self._wholes.add(target)
        self.inferences.append(AddInference(target, addends))

    def solve(
        self,
        messages: Sequence[int],
        sends: Sequence[int],
        wanted: Callable[[Term], bool],
        propose: Callable[[XorShape, Solver], ShapeCertificate],
    ) -> SettledShape:
        """Take those of its own `sends`, and those `wanted` terms, that `messages` determine."""
        self.solver.check_time()
        rows, meanings, lacked = self._rows(messages, sends)
        goals = []
        for variable, meaning in enumerate(meanings[:lacked]):
            if isinstance(meaning, int) or wanted(meaning):
                goals.append(variable)
        shape = XorShape(len(meanings), rows, tuple(goals))
        if (found := self._proposed.get(shape)) is None:
            found = self._proposed[shape] = propose(shape, self.solver)
        if found.decoders:
            self.inferences.append(SolveInference(messages, sends, found.program, found.decoders))
        solution = SettledShape(shape, found, meanings, messages, len(sends))
        self._take(solution)
        return solution


DecodingSearch = Callable[[UncheckedKnowledge], Iterable[Failure | str]]
"""Makes a server's inferences, and yields each failure, or in words each question left open."""


class Sandbox:
    """The copies for the search of one plan."""

    def __init__(self, search: DecodingSearch, index: Index, solver: Solver) -> None:
        self._search = search
        self._index = index.copy()
        self._solver = copy(solver)
        self._proposed: dict[XorShape, ShapeCertificate] = {}
        self._inferences: list[Inference] = []
        #: By identity, since many failures may share one. The original is kept alive beside it.
        self._witnesses: dict[int, tuple[object, Witness]] = {}

    def findings(self, server: Server) -> Iterator[Failure | str]:
        knowledge = UncheckedKnowledge(self._index, server, self._solver, self._proposed)
        self._inferences = knowledge.inferences
        for finding in self._search(knowledge):
            if isinstance(finding, Failure):
                failure = _through_json(replace(finding, witness=None), Failure)
                yield replace(failure, witness=self._witness(finding.witness))
            else:
                yield _through_json(finding, str)

    def inferences(self) -> list[Inference]:
        """Those of the last search."""
        return _through_json(self._inferences, list[Inference])

    def _witness(self, witness: Witness | None) -> Witness | None:
        if witness is None:
            return None
        if id(witness) not in self._witnesses:
            self._witnesses[id(witness)] = witness, _through_json(witness, Witness)
        return self._witnesses[id(witness)][1]


def _through_json(proposed: object, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(proposed), type=kind)
    except (TypeError, msgspec.ValidationError):
        raise Undecided("the search proposed something malformed, which is a bug in it") from None
