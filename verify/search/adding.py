"""Form sums from values at hand, with each batch counted exactly once: an exact cover."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from design.plan import Term, Value
from verify.kernel.index import whole
from verify.kernel.sandbox import Notes


class Adder:
    """Follows the sums that a server could use, and the whole values that it has received."""

    def __init__(self, known: Notes) -> None:
        self._known = known
        self._wanted: dict[Value, list[Term]] = {}
        self._untried: dict[Value, None] = {}
        self._totals: set[Value] = set()
        #: The values that it has derived, and whether each came in one piece.
        self._have: dict[Value, bool] = {}
        # Both by (function, batch).
        self._sums: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
        self._addends: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)

    def want(self, terms: Iterable[Term]) -> None:
        for term in terms:
            function, batches = value = term.value
            if value not in self._wanted:
                self._untried[value] = None
                for batch in batches:
                    self._sums[function, batch].append(value)
            self._wanted.setdefault(value, []).append(term)

    def want_totals(self) -> None:
        """Each total gets an Add, even if mapped or pieced together, unless it came whole."""
        for total in self._known.totals:
            self.want([whole(total)])
            self._untried[total] = None
        self._totals.update(self._known.totals)

    def learned(self, term: Term) -> list[Term]:
        """The terms that are now at hand: this one, or all of its value's if that is complete."""
        function, batches = value = term.value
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
            done = self._have.get(value) if value in self._totals else self._known.has(whole(value))
            if not done and (addends := [value] if value in self._have else self._cover(value)):
                self._known.add(value, addends)
                return whole(value)
        return None

    def _cover(self, value: Value) -> list[Value] | None:
        """Disjoint values at hand that make up this one. Single batches fill what is left."""
        function, batches = value
        members = set(batches)
        choices = {}
        for batch in batches:
            if batch not in self._known.mapped:
                inside = [v for v in self._addends[function, batch] if members.issuperset(v[1])]
                if not inside:
                    return None
                if inside != [(function, (batch,))]:
                    choices[batch] = inside
        chosen = self._backtrack(sorted(choices.items(), key=lambda choice: len(choice[1])))
        if chosen is None:
            return None
        rest = members.difference(*(summed for _, summed in chosen))
        return [*chosen, *((function, (batch,)) for batch in rest)]

    def _backtrack(self, choices: list[tuple[int, list[Value]]]) -> list[Value] | None:
        """Pick an addend for each batch in turn, unless an earlier pick covers it."""
        bit: defaultdict[int, int] = defaultdict(lambda: 1 << len(bit))
        stack = [(0, 0)]
        came_from: dict[int, tuple[int, Value]] = {}
        while stack:
            self._known.solver.check_time()
            turn, covered = stack.pop()
            while turn < len(choices) and covered & bit[choices[turn][0]]:
                turn += 1
            if turn == len(choices):
                return list(_picks(came_from, covered))
            for addend in choices[turn][1]:
                mask = sum(map(bit.__getitem__, addend[1]))
                if not covered & mask and covered | mask not in came_from:
                    came_from[covered | mask] = covered, addend
                    stack.append((turn + 1, covered | mask))
        return None


def _picks(came_from: dict[int, tuple[int, Value]], covered: int) -> Iterator[Value]:
    while covered:
        covered, addend = came_from[covered]
        yield addend
