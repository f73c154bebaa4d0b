"""What one server has, and the three rules by which it may come to have more.

Each distinct term is an unknown bit string of its own, even if it is a sum of others. So XOR says
nothing of sums, and a proof holds whatever the sum is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from design.plan import Server, Term, Value
from verify.kernel.derivation import Cancelling, Derivation, SettledShape
from verify.kernel.evidence import Add
from verify.kernel.index import Index, whole
from verify.kernel.shapes import Checker, ShapeCertificate, XorShape
from verify.kernel.solver import require


class CancelInference(Struct, tag=True, array_like=True, gc=False):
    """Take from a message the one term of it that the server lacks."""

    message: int


class SolveInference(Struct, tag=True, array_like=True, gc=False):
    """XOR several messages, to get terms or to form the server's own `sends`."""

    messages: Sequence[int]
    sends: Sequence[int]
    program: Sequence[Sequence[int]]
    decoders: dict[int, int]


class AddInference(Struct, tag=True, array_like=True, gc=False):
    """In a plan with sums, add whole values that share no batch."""

    target: Value
    addends: Sequence[Value]


Inference = CancelInference | SolveInference | AddInference
"""One use of a rule, as the search proposes it. Nothing in it is trusted."""


class _Renamed(NamedTuple):
    """Some messages with their terms renamed, and then a row for each term at hand."""

    rows: tuple[tuple[int, ...], ...]
    #: The term or the message's number that each variable stands for.
    meanings: list[Term | int]
    #: How many of them, from the first, the server lacks.
    lacked: int


class Knowledge:
    """It grows only by `make`, which refuses any inference that does not follow."""

    def __init__(self, index: Index, server: Server) -> None:
        self.index = index
        self.plan = index.plan
        self.server = server
        self.unmapped = index.unmapped[server.name]
        #: Those of its `unmapped` messages that it can form from earlier ones.
        self.formed: set[int] = set()
        # A server that forwards must take its messages in order, so it gets no head start.
        self.one_shot = {} if self.unmapped else index.one_shot[server.name]
        self.totals = list(index.needs(server)) if self.plan.sums else []
        self.derivation = Derivation(self.plan, server, self.one_shot, self.totals)
        self._derived: set[Term] = set()
        # With sums: the values that it has whole, and how many parts it has of each.
        self._wholes: set[Value] = set()
        self._filled: Counter[Value] = Counter()
        #: The last message that it has used. It can form only later ones.
        self._latest = -1

    @cached_property
    def mapped(self) -> frozenset[int]:
        return frozenset(self.plan.mapped[self.server.name])

    @cached_property
    def _inbox(self) -> frozenset[int]:
        return frozenset(self.index.inboxes[self.server.name])

    def has(self, term: Term) -> bool:
        """Whether a term is at hand: mapped, or given by a rule."""
        if term.batch in self.mapped and (not term.plus or self.mapped.issuperset(term.plus)):
            return True
        if self._wholes and term.value in self._wholes:
            return True
        return term in self._derived or term in self.one_shot

    def lacked(self, terms: Iterable[Term]) -> list[Term]:
        """Those that are not at hand."""
        if self.plan.sums:
            return [term for term in terms if not self.has(term)]
        mapped = self.mapped
        return [
            term
            for term in terms
            if term.batch not in mapped and term not in self._derived and term not in self.one_shot
        ]

    def can_send(self) -> bool:
        """Whether it has mapped, or may forward and can form, all that it sends."""
        if not self.unmapped:
            return True
        return self.plan.forwarding and self.formed == set(self.unmapped)

    def can_reduce(self) -> bool:
        """Whether it has all that it reduces."""
        name = self.server.name
        reduces = self.server.reduces
        if self.plan.sums:
            return self._wholes.issuperset(self.totals)
        # These are distinct pieces of values that it lacks, so it is enough to add up their sizes.
        own = set(reduces)
        derived = [term for term in self._derived if term.function in own]
        lacked = (len(self.plan.batches) - len(self.plan.mapped[name])) * len(reduces)
        if not self.index.any_cut:
            return len(self.one_shot) + len(derived) == lacked
        sizes = Counter(map(attrgetter("span", "parts"), chain(self.one_shot, derived)))
        return sum(Fraction(n * span, parts) for (span, parts), n in sizes.items()) == lacked

    def make(self, inferences: Iterable[Inference], checker: Checker) -> None:
        for inference in inferences:
            if isinstance(inference, CancelInference):
                self._cancel(inference.message, checker)
            elif isinstance(inference, AddInference):
                self._add(inference.target, inference.addends)
            else:
                self._solve(inference, checker)

    def _cancel(self, number: int, checker: Checker) -> None:
        """Take the one term that it lacks from a message."""
        self._use(number)
        terms = self.plan.messages[number].terms
        lacked = self.lacked(terms)
        require(len(lacked) == 1, "a message was decoded without its other terms")
        checker.settle_cancelling(len(terms))
        self._learn(lacked[0])
        self.derivation.log.append(Cancelling(lacked[0], number))

    def _solve(self, inference: SolveInference, checker: Checker) -> None:
        """Take those of its own messages, and those terms, that the decoders give."""
        rows, meanings, lacked = self._rows(inference.messages, inference.sends)
        require(all(0 <= v < lacked for v in inference.decoders), "a term at hand was decoded")
        shape = XorShape(len(meanings), rows, tuple(inference.decoders))
        proved = checker.settle(shape, ShapeCertificate(inference.program, inference.decoders))
        solution = SettledShape(shape, proved, meanings, inference.messages, len(inference.sends))
        self._take(solution)
        self.derivation.log.append(solution)

    def _take(self, solution: SettledShape) -> None:
        for variable in solution.certificate.decoders:
            if isinstance(meaning := solution.meanings[variable], int):
                self.formed.add(meaning)
            else:
                self._learn(meaning)

    def _add(self, target: Value, addends: Sequence[Value]) -> None:
        """Add whole values that it has, and that count each batch of the target exactly once."""
        function, batches = target
        terms = tuple(map(whole, sorted(addends)))
        counted = sorted(chain.from_iterable(term.batches for term in terms))
        once_each = counted and tuple(counted) == batches and len(set(batches)) == len(batches)
        require(self.plan.sums and once_each, "a sum did not count each batch once")
        require(all(t.function == function and self.has(t) for t in terms), "an addend was missing")
        self._wholes.add(target)
        self.derivation.log.append(Add(whole(target), terms))

    def _use(self, number: int) -> None:
        require(number in self._inbox, "a server used a message that is not addressed to it")
        if number > self._latest:
            self._latest = number

    def _learn(self, term: Term) -> None:
        """Only a term that it lacked comes here, so no piece is counted twice."""
        self._derived.add(term)
        if self.plan.sums:
            self._filled[term.value] += term.span
            if self._filled[term.value] == term.parts:
                self._wholes.add(term.value)

    def _rows(self, messages: Sequence[int], sends: Sequence[int]) -> _Renamed:
        """A message to send is a variable too, in a row with its terms. That row is always zero."""
        every = self.plan.messages
        rows: list[Sequence[Term | int]] = []
        for number in messages:
            self._use(number)
            rows.append(every[number].terms)
        for number in sends:
            require(self._latest < number < len(every), "a message was formed from a later one")
            rows.append((number, *every[number].terms))
        meanings = []
        for item in dict.fromkeys(chain(*rows)):
            if isinstance(item, int) or not self.has(item):
                meanings.append(item)
        lacked = len(meanings)
        variable_of = {item: variable for variable, item in enumerate(meanings)}
        renamed = []
        for row in rows:
            variables = []
            for item in row:
                variable = variable_of.get(item)
                if variable is None:  # A term at hand gets a new variable each time.
                    variable = len(meanings)
                    meanings.append(item)
                variables.append(variable)
            variables.sort()
            renamed.append(tuple(variables))
        renamed += [(variable,) for variable in range(lacked, len(meanings))]
        return _Renamed(tuple(renamed), meanings, lacked)
