"""Run the search on copies of everything, and take nothing back from it but bytes.

    kernel                                sandbox
    plan, index, knowledge  ── copies ──► the search does as it likes
    checks each move again  ◄── JSON ───  moves, and failures with their witnesses

So whatever a search writes to what it is given, it can only make the verdict `unknown`.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from design.plan import Server
from verify.kernel.evidence import Failure, Witness
from verify.kernel.index import Index
from verify.kernel.knowledge import Knowledge, Move
from verify.kernel.shapes import Certificate, Checker, Shape
from verify.kernel.solver import Solver, Undecided

Search = Callable[[Knowledge], Iterable[Failure | str]]
"""Applies a server's rules, and yields each failure, or in words each question left open."""

T = TypeVar("T")


class Credulous(Checker):
    """Takes each decoder as it is proposed. The kernel has z3 check those that are used."""

    def _confirm(self, shape: Shape, found: Certificate) -> None:
        pass


class Sandbox:
    """The copies for one server's search."""

    def __init__(self, index: Index, server: Server, checker: Credulous) -> None:
        self._known = Knowledge(index, server, checker)
        #: By identity, since many failures may share one. The original is kept alive beside it.
        self._witnesses: dict[int, tuple[object, Witness]] = {}

    def findings(self, search: Search) -> Iterator[Failure | str]:
        for finding in search(self._known):
            if isinstance(finding, Failure):
                failure = _through_json(replace(finding, witness=None), Failure)
                yield replace(failure, witness=self._witness(finding.witness))
            else:
                yield _through_json(finding, str)

    def moves(self) -> list[Move]:
        return _through_json(self._known.moves, list[Move])

    def _witness(self, witness: Witness | None) -> Witness | None:
        if witness is None:
            return None
        if id(witness) not in self._witnesses:
            self._witnesses[id(witness)] = witness, _through_json(witness, Witness)
        return self._witnesses[id(witness)][1]


def checker_beside(solver: Solver) -> Credulous:
    """One for the search, with the same deadline."""
    return Credulous(copy(solver))


def _through_json(proposed: object, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(proposed), type=kind)
    except (TypeError, msgspec.ValidationError):
        raise Undecided("the search proposed something malformed, which is a bug in it") from None
