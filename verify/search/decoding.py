"""Choose which rules a server applies: cancel where that is enough, and eliminate where not."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from design.plan import Term
from verify.kernel.derivation import SettledShape, odd
from verify.kernel.sandbox import Notes
from verify.search.adding import Adder
from verify.search.elimination import eliminate

_FEW = 8


class Decoder:
    """Follows the terms that a server has heard and still lacks."""

    def __init__(self, known: Notes) -> None:
        self._known = known
        self._messages = known.plan.messages
        self._adder = Adder(known) if known.plan.sums else None
        self._reduces = frozenset(known.server.reduces)
        self._wants_all = bool(known.unmapped) or known.plan.sums
        self._spent = set(known.direct.values())
        #: The heard messages that hold each term that it lacks.
        self.carriers: defaultdict[Term, list[int]] = defaultdict(list)
        self._lacking: dict[int, int] = {}
        self._ready: deque[int] = deque()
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
            self._adder.want(term for number in sends for term in self._messages[number].terms)
        self._add()
        # Most forwarded messages are XORs of a few recent ones, whatever those are linked to.
        for number in sends:
            terms = self._messages[number].terms
            recent = sorted({self.carriers[t][-1] for t in terms if t in self.carriers})
            self.solve(recent[-_FEW:], [number])
        if hard := [n for n in sends if n not in self._known.formed and not self.unheard(n)]:
            self._saturate()
            self.solve(self.linked(t for n in hard for t in self._messages[n].terms), hard)
        return [number for number in sends if number not in self._known.formed]

    def unheard(self, number: int) -> Term | None:
        """A term of this message that nothing heard so far can give. A sum might yet be added."""
        lacked = self._known.lacked(odd(self._messages[number].terms))
        return next((t for t in lacked if t not in self.carriers and not self._adder), None)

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
        for piece in self._adder.learned(term) if self._adder else (term,):
            for number in self.carriers.pop(piece, ()):
                self._count(number, self._lacking[number] - 1)

    def _cancel(self) -> None:
        """Decode each message in which it lacks one term alone, which may free others."""
        while self._ready:
            if self._lacking[number := self._ready.popleft()] == 1:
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
            terms = self._messages[self._changed.popitem()[0]].terms
            messages = self.linked(terms)
            lacked = (t for n in messages for t in self._messages[n].terms if t in self.carriers)
            if any(map(self._wanted, lacked)):
                solution = self.solve(messages, wanted=self._wanted)
                for variable in solution.certificate.decoders:
                    self._learned(solution.term(variable))
            for number in messages:
                self._changed.pop(number, None)
            self._add()
