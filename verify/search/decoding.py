"""Find how one server decodes.

Where it lacks one term of a message, it cancels the others. Where that is not enough, Gaussian
elimination combines several messages. In a plan with sums, `adding` forms sums in between.
"""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from design.plan import Term
from verify.kernel.derivation import SettledShape, odd
from verify.kernel.sandbox import UncheckedKnowledge
from verify.kernel.shapes import ShapeCertificate, XorShape
from verify.kernel.solver import Solver
from verify.search.adding import Adder

#: A message to forward is first sought among so many recent ones.
_FEW = 8
_SAMPLES = 128


class Decoder:
    """Follows the terms that a server has heard and still lacks."""

    def __init__(self, known: UncheckedKnowledge) -> None:
        self._known = known
        self._messages = known.plan.messages
        self._adder = Adder(known) if known.plan.sums else None
        self._reduces = frozenset(known.server.reduces)
        self._wants_all = bool(known.unmapped) or known.plan.sums
        self._spent = set(known.one_shot.values())
        #: The heard messages that hold each term that it lacks.
        self.carriers: defaultdict[Term, list[int]] = defaultdict(list)
        #: For each of those messages, how many of its terms it lacks.
        self._lacking: dict[int, int] = {}
        #: Messages of which it lacks one term.
        self._ready: deque[int] = deque()
        #: Messages that elimination has not seen as they now are.
        self._changed: dict[int, None] = {}

    def hear(self, numbers: Iterable[int]) -> None:
        """Receive messages. Those that it formed itself tell it nothing."""
        for number in numbers:
            if number in self._spent or number in self._known.formed:
                continue
            lacked = self._known.lacked(self._messages[number].terms)
            if self._adder:
                self._adder.want(lacked)
            if len(lacked) == 1 and self._wanted(lacked[0]):
                self._take(number, lacked[0])
            else:
                for term in lacked:
                    self.carriers[term].append(number)
                self._count(number, len(lacked))
        self._cancel()

    def form(self, sends: Sequence[int]) -> list[int]:
        """Form its own messages from those heard so far. Returns those that it cannot."""
        if self._adder:
            self._adder.want(self._terms_of(sends))
        self._add()
        # Most forwarded messages are XORs of a few recent ones, whatever those are linked to.
        for number in sends:
            terms = self._messages[number].terms
            recent = sorted({self.carriers[t][-1] for t in terms if t in self.carriers})
            self.solve(recent[-_FEW:], [number])
        hard = [number for number in self._unformed(sends) if not self.unheard(number)]
        if hard:
            self._saturate()
            self.solve(self.linked(self._terms_of(hard)), hard)
        return self._unformed(sends)

    def _unformed(self, sends: Sequence[int]) -> list[int]:
        return [number for number in sends if number not in self._known.formed]

    def _terms_of(self, numbers: Iterable[int]) -> Iterator[Term]:
        for number in numbers:
            yield from self._messages[number].terms

    def unheard(self, number: int) -> Term | None:
        """A term of this message that nothing heard so far can give. A sum might yet be added."""
        if self._adder:
            return None
        for term in self._known.lacked(odd(self._messages[number].terms)):
            if term not in self.carriers:
                return term
        return None

    def finish(self) -> None:
        """Derive all that can be derived, unless less is enough."""
        if self._adder:
            self._adder.want_totals()
        self._add()
        if not (self._known.can_send() and self._known.can_reduce()):
            self._saturate()

    def solve(
        self,
        messages: Sequence[int],
        sends: Sequence[int] = (),
        wanted: Callable[[Term], bool] = lambda _: False,
    ) -> SettledShape:
        return self._known.solve(messages, sends, wanted, eliminate)

    def linked(self, terms: Iterable[Term]) -> list[int]:
        """The messages that can help with these terms: those linked to them by terms it lacks."""
        found: dict[int, None] = {}
        queue = list(terms)
        visited = set()
        for term in queue:  # Breadth first, which keeps a chain in order.
            if term in self.carriers and term not in visited:
                visited.add(term)
                for number in self.carriers[term]:
                    if number not in found:
                        found[number] = None
                        queue += self._messages[number].terms
        return list(found)

    def _wanted(self, term: Term) -> bool:
        return self._wants_all or term.function in self._reduces

    def _count(self, number: int, lacking: int) -> None:
        self._lacking[number] = lacking
        if lacking:
            self._changed[number] = None
        else:
            self._changed.pop(number, None)
        if lacking == 1:
            self._ready.append(number)

    def _learned(self, term: Term) -> None:
        pieces = self._adder.learned(term) if self._adder else [term]
        for piece in pieces:
            for number in self.carriers.pop(piece, ()):
                self._count(number, self._lacking[number] - 1)

    def _cancel(self) -> None:
        """Decode each message in which it lacks one term alone, which may free others."""
        while self._ready:
            number = self._ready.popleft()
            if self._lacking[number] == 1:
                term = next(filter(self.carriers.__contains__, self._messages[number].terms))
                if self._wanted(term):
                    self._take(number, term)

    def _take(self, number: int, term: Term) -> None:
        self._known.cancel(number, term)
        self._learned(term)

    def _add(self) -> None:
        """Form every sum that it can, and cancel with it."""
        self._cancel()
        while self._adder and (total := self._adder.add_one()):
            self._learned(total)
            self._cancel()

    def _saturate(self) -> None:
        """Eliminate in each set of linked messages that has changed since it was last tried."""
        while self._changed:
            changed, _ = self._changed.popitem()
            messages = self.linked(self._messages[changed].terms)
            lacked = (term for term in self._terms_of(messages) if term in self.carriers)
            if any(map(self._wanted, lacked)):
                solution = self.solve(messages, wanted=self._wanted)
                for variable in solution.certificate.decoders:
                    self._learned(solution.term(variable))
            for number in messages:
                self._changed.pop(number, None)
            self._add()


# Gaussian elimination, on a shape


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
    free = [v for v in range(shape.variables) if v not in rows]
    samples = _free_samples(shape.variables, free)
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
