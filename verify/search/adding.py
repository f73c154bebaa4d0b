"""Form sums from values at hand, with each batch counted exactly once: an exact cover."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from design.plan import Term, Value
from verify.kernel.index import whole
from verify.kernel.sandbox import UncheckedKnowledge

_Batches = tuple[int, ...]


class _Covers(NamedTuple):
    """A batch, and the sums at hand that could cover it."""

    batch: int
    addends: list[_Batches]


class Adder:
    """Follows the sums that a server could use, and the whole values that it has received."""

    def __init__(self, known: UncheckedKnowledge) -> None:
        self._known = known
        #: The pieces that it wants of each value.
        self._wanted: dict[Value, list[Term]] = {}
        #: Wanted values for which it has new addends.
        self._untried: dict[Value, None] = {}
        self._totals: set[Value] = set()
        #: The values that it has derived, and whether each came in one piece.
        self._have: dict[Value, bool] = {}
        # By function and batch: the wanted values, and the derived ones, that count that batch.
        self._sums: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
        self._addends: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)

    def want(self, terms: Iterable[Term]) -> None:
        for term in terms:
            value = term.value
            if value not in self._wanted:
                self._untried[value] = None
                for batch in term.batches:
                    self._sums[term.function, batch].append(value)
            self._wanted.setdefault(value, []).append(term)

    def want_totals(self) -> None:
        """Each total gets an Add, even if mapped or pieced together, unless it came whole."""
        for total in self._known.totals:
            self.want([whole(total)])
            self._untried[total] = None
        self._totals.update(self._known.totals)

    def learned(self, term: Term) -> list[Term]:
        """The terms that are now at hand: this one, or all of its value's if that is complete."""
        value = term.value
        function, batches = value
        if self._have.get(value) or not self._known.has(whole(value)):
            return [term]
        self._have[value] = term.parts == 1
        for batch in batches:
            self._addends[function, batch].append(value)
        # A sum that this can be part of has all of its batches, so any one of them finds it.
        self._untried.update(dict.fromkeys(self._sums[function, term.batch]))
        return self._wanted.get(value, [])

    def add_one(self) -> Term | None:
        """Form some wanted sum, if any can be formed."""
        while self._untried:
            value, _ = self._untried.popitem()
            if self._is_done(value):
                continue
            addends = [value] if value in self._have else self._cover(value)
            if addends:
                self._known.add(value, addends)
                return whole(value)
        return None

    def _is_done(self, value: Value) -> bool:
        if value in self._totals:
            return self._have.get(value, False)
        return self._known.has(whole(value))

    def _cover(self, value: Value) -> list[Value] | None:
        """Disjoint values at hand that make up this one. Single batches fill what is left."""
        function, batches = value
        members = set(batches)
        choices = []
        for batch in batches:
            if batch in self._known.mapped:
                continue
            inside = []
            for _, summed in self._addends[function, batch]:
                if members.issuperset(summed):
                    inside.append(summed)
            if not inside:
                return None
            if inside != [(batch,)]:
                choices.append(_Covers(batch, inside))
        chosen = self._backtrack(sorted(choices, key=lambda choice: len(choice.addends)))
        if chosen is None:
            return None
        chosen += [(batch,) for batch in members.difference(*chosen)]
        return [(function, summed) for summed in chosen]

    def _backtrack(self, choices: list[_Covers]) -> list[_Batches] | None:
        """Pick an addend for each batch in turn, unless an earlier pick covers it."""
        # A set of batches is a bit mask here. Each batch gets the next bit when it is first met.
        bit: defaultdict[int, int] = defaultdict(lambda: 1 << len(bit))
        stack = [(0, 0)]
        came_from: dict[int, tuple[int, _Batches]] = {}
        while stack:
            self._known.solver.check_time()
            turn, covered = stack.pop()
            while turn < len(choices) and covered & bit[choices[turn].batch]:
                turn += 1
            if turn == len(choices):
                picks = []
                while covered:
                    covered, addend = came_from[covered]
                    picks.append(addend)
                return picks
            for addend in choices[turn].addends:
                mask = sum(bit[batch] for batch in addend)
                if not covered & mask and covered | mask not in came_from:
                    came_from[covered | mask] = covered, addend
                    stack.append((turn + 1, covered | mask))
        return None
