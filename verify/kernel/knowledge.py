"""What one server has, and the three rules by which it may come to have more.

Each distinct term is an unknown bit string of its own, even if it is a sum of others. So XOR says
nothing of sums, and a proof holds whatever the sum is.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain, count
from operator import attrgetter

from design.plan import Server, Term, Value
from verify.kernel.derivation import Derivation, Solution
from verify.kernel.evidence import Add, Step
from verify.kernel.index import Index, whole
from verify.kernel.shapes import Checker, Propose, Shape
from verify.kernel.solver import require


class Knowledge:
    """The search calls `cancel`, `solve` and `add`, each of which refuses what does not follow."""

    def __init__(self, index: Index, server: Server, checker: Checker) -> None:
        self.index, self.plan, self.server = index, index.plan, server
        self.solver = checker.solver
        self.unmapped = index.unmapped[server.name]
        #: Those of its `unmapped` messages that it can form from earlier ones.
        self.formed: set[int] = set()
        # A server that forwards must take its messages in order, so it gets no head start.
        self.direct = {} if self.unmapped else index.direct[server.name]
        self.totals = list(index.needs(server)) if self.plan.sums else []
        self.derivation = Derivation(self.plan, server, self.direct, self.totals)
        self._checker = checker
        self._derived: set[Term] = set()
        self._wholes: set[Value] = set()
        self._filled: Counter[Value] = Counter()
        self._latest = -1

    @cached_property
    def mapped(self) -> frozenset[int]:
        return frozenset(self.plan.mapped[self.server.name])

    @cached_property
    def _inbox(self) -> frozenset[int]:
        return frozenset(self.index.inboxes[self.server.name])

    def has(self, term: Term) -> bool:
        """Whether a term is at hand: mapped, or given by a rule."""
        if term.batch in self.mapped and self.mapped.issuperset(term.plus):
            return True
        if self.plan.sums and term.value in self._wholes:
            return True
        return term in self._derived or term in self.direct

    def can_send(self) -> bool:
        """Whether it has mapped, or may forward and can form, all that it sends."""
        return not self.unmapped or (self.plan.forwarding and self.formed == set(self.unmapped))

    def can_reduce(self) -> bool:
        """Whether it has all that it reduces."""
        name, reduces = self.server.name, self.server.reduces
        if self.plan.sums:
            return self._wholes.issuperset(self.totals)
        # These are distinct pieces of values that it lacks, so it is enough to add up their sizes.
        own = set(reduces)
        derived = [term for term in self._derived if term.function in own]
        lacked = (len(self.plan.batches) - len(self.plan.mapped[name])) * len(reduces)
        if not self.index.any_cut:
            return len(self.direct) + len(derived) == lacked
        sizes = Counter(map(attrgetter("span", "parts"), chain(self.direct, derived)))
        return sum(Fraction(n * span, parts) for (span, parts), n in sizes.items()) == lacked

    def cancel(self, number: int, target: Term) -> None:
        """Take the one term that it lacks from a message."""
        terms = self.plan.messages[number].terms
        known = tuple(filter(self.has, terms))
        alone = len(known) == len(terms) - 1 and target not in known and target in terms
        require(alone, "a message was decoded without its other terms")
        self._use(number)
        self._checker.settle_cancelling(len(terms))
        self._learn(target)
        self.derivation.log.append(Step(target, (number,), known))

    def solve(
        self,
        messages: Sequence[int],
        sends: Sequence[int],
        wanted: Callable[[Term], bool],
        propose: Propose,
    ) -> Solution:
        """Take those of its own `sends`, and those `wanted` terms, that `messages` determine."""
        for number in messages:
            self._use(number)
        require(all(self._latest < n for n in sends), "a message was formed from a later one")
        shape, meanings = self._shape(messages, sends, wanted)
        found = self._checker.settle(shape, propose)
        require(found.decoders.keys() <= set(shape.wanted), "a decoder was not asked for")
        for variable in found.decoders:
            if isinstance(meaning := meanings[variable], int):
                self.formed.add(meaning)
            else:
                self._learn(meaning)
        solution = Solution(shape, found, meanings, messages, len(sends))
        self.derivation.log.append(solution)
        return solution

    def add(self, target: Value, addends: Sequence[Value]) -> None:
        """Add whole values that it has, and that count each batch of the target exactly once."""
        function, batches = target
        terms = tuple(map(whole, sorted(addends)))
        counted = sorted(batch for term in terms for batch in term.batches)
        require(self.plan.sums and tuple(counted) == batches, "a sum did not count each batch once")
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

    def _shape(
        self, messages: Sequence[int], sends: Sequence[int], wanted: Callable[[Term], bool]
    ) -> tuple[Shape, list[Term | int]]:
        """The shape, and the term or message number that each of its variables stands for.

        A message to send is a variable too, in a row with its terms. That row is always zero.
        """
        rows: list[Sequence[Term | int]] = [self.plan.messages[n].terms for n in messages]
        rows += ((n, *self.plan.messages[n].terms) for n in sends)
        distinct = dict.fromkeys(chain.from_iterable(rows))
        lacked = [x for x in distinct if isinstance(x, int) or not self.has(x)]
        variable = {x: v for v, x in enumerate(lacked)}
        meanings = lacked + [x for x in chain.from_iterable(rows) if x not in variable]
        fresh = count(len(lacked))
        seen = [sorted(variable[x] if x in variable else next(fresh) for x in row) for row in rows]
        seen += ([v] for v in range(len(lacked), len(meanings)))
        goals = tuple(v for x, v in variable.items() if isinstance(x, int) or wanted(x))
        return Shape(len(meanings), tuple(map(tuple, seen)), goals), meanings
