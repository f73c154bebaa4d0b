"""Look for a commutative sum, and two inputs, under which a plan with sums goes wrong.

Values are added entry by entry, and the inputs' entries are 0 or 1. Only four sums are tried, so
finding no witness proves nothing.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import islice, product

from design.plan import Term
from verify.kernel.evidence import Sum, Witness
from verify.kernel.index import InputEntry, Position
from verify.kernel.sandbox import Notes
from verify.kernel.solver import Undecided

XorOfSums = list[list[InputEntry]]
"""One entry of a message: the XOR of sums of the inputs' entries."""

# Each sum of n ones, in SMT-LIB.
_SUMS: dict[Sum, str] = {
    "addition": "n",
    "XOR": "(bvand n one)",
    "maximum": "(ite (= n zero) zero one)",
    "addition modulo 3": "(bvurem n (bvadd one one one))",
}
_NEIGHBOURS = (32, 4096)
_MOST_OFFSETS = 64
_SECONDS = 5


class SumWitnesses:
    """Searches around what one server cannot get."""

    def __init__(self, known: Notes) -> None:
        self._known = known
        self._index = known.index
        self._plan = known.plan
        self._model = cache(self._ask)

    def find(self, terms: Sequence[Term], before: int | None) -> Witness | None:
        """Inputs that differ in the XOR of these terms, and in nothing seen before that message."""
        goals = [_xor(terms, offset) for offset in islice(self._offsets(terms), _MOST_OFFSETS)]
        goals = [goal for goal in goals if goal]
        for goal in goals:
            for entry in self._unknown(goal):
                alone = sum(entry in addends for addends in goal) % 2
                if alone and not any(self._heard(entry, before)):
                    return Witness((_term(entry),), (), "addition", before)
        for most, goal in product(_NEIGHBOURS, goals):
            free, rows = self._neighbourhood(goal, before, most)
            if witness := self._solve(goal, rows, free, before):
                return witness
        return None

    def is_heard(self, term: Term) -> bool:
        """Whether the term's first entry has a part in any message to the server."""
        ((entry,),) = _xor([term], 0)
        return any(self._heard(entry, None))

    def _offsets(self, terms: Sequence[Term]) -> Iterator[Position]:
        """The first entry of the XOR, and each at which a piece that bears on it starts."""
        found: set[Position] = {0}
        yield 0
        for term in terms:
            start = Fraction(term.part, term.parts)
            length = Fraction(term.span, term.parts)
            values = {v for b in term.batches for v in self._index.sums.get((b, term.function), ())}
            pieces = (piece for value in values for piece in self._index.pieces(value))
            offsets = {Fraction(piece.part, piece.parts) - start for piece in pieces} | {length}
            yield from sorted(x for x in offsets - found if 0 < x <= length)
            found |= offsets

    def _unknown(self, xor: XorOfSums) -> Iterator[InputEntry]:
        entries = (entry for addends in xor for entry in addends)
        return (entry for entry in entries if not self._known.has(Term(*entry[:2])))

    def _heard(self, entry: InputEntry, before: int | None) -> Iterator[tuple[int, Position]]:
        """The places in the server's messages that an entry has a part in."""
        for term, offset in self._index.holding(entry):
            for number in self._index.carriers(term):
                heard = self._known.server.name in self._plan.messages[number].receivers
                if heard and (before is None or number < before):
                    yield number, offset

    def _neighbourhood(
        self, goal: XorOfSums, before: int | None, most: int
    ) -> tuple[set[InputEntry], list[XorOfSums]]:
        """The nearest entries that may differ, and all that the server hears of them."""
        free: set[InputEntry] = set()
        rows: dict[tuple[int, Position], XorOfSums] = {}
        queue = list(self._unknown(goal))
        for entry in queue:
            if entry not in free and len(free) < most:
                free.add(entry)
                for number, offset in self._heard(entry, before):
                    if (number, offset) not in rows:
                        rows[number, offset] = _xor(self._plan.messages[number].terms, offset)
                        queue += self._unknown(rows[number, offset])
        return free, list(rows.values())

    def _solve(
        self, goal: XorOfSums, rows: list[XorOfSums], free: set[InputEntry], before: int | None
    ) -> Witness | None:
        """Entry k is `ak` in the first input. In the second it is `bk` if it is free."""
        sums = [addends for xor in (goal, *rows) for addends in xor]
        first = {e: f"a{k}" for k, e in enumerate(dict.fromkeys(e for s in sums for e in s))}
        second = {e: f"b{name[1:]}" if e in free else name for e, name in first.items()}
        names = dict.fromkeys([*first.values(), *second.values()])
        facts = [f"(declare-const {name} Bool)" for name in names]
        facts += (f"(assert (= {_written(row, first)} {_written(row, second)}))" for row in rows)
        facts.append(f"(assert (distinct {_written(goal, first)} {_written(goal, second)}))")
        bits = max([3, *map(len, sums)]).bit_length()
        for kind in _SUMS:
            if ones := self._model(_definitions(kind, bits) + "".join(facts)):
                flipped = [e for e in first if (first[e] in ones) != (second[e] in ones)]
                base = [e for e in first if first[e] in ones]
                return Witness(tuple(map(_term, flipped)), tuple(map(_term, base)), kind, before)
        return None

    def _ask(self, script: str) -> set[str] | None:
        try:
            return self._known.solver.within(_SECONDS).model(script)
        except Undecided:
            self._known.solver.check_time()
            return None


def _xor(terms: Sequence[Term], offset: Position) -> XorOfSums:
    long_enough = (term for term in terms if offset < Fraction(term.span, term.parts))
    return [
        [(batch, t.function, Fraction(t.part, t.parts) + offset) for batch in t.batches]
        for t in long_enough
    ]


def _term(entry: InputEntry) -> Term:
    batch, function, position = entry
    return Term(batch, function, position.numerator, position.denominator)


def _definitions(kind: Sum, bits: int) -> str:
    word = f"(_ BitVec {bits})"
    return (
        f"(define-fun zero () {word} (_ bv0 {bits}))(define-fun one () {word} (_ bv1 {bits}))"
        f"(define-fun sum ((n {word})) {word} {_SUMS[kind]})"
    )


def _written(xor: XorOfSums, names: dict[InputEntry, str]) -> str:
    ones = ("".join(f" (ite {names[entry]} one zero)" for entry in addends) for addends in xor)
    return f"(bvxor zero zero {' '.join(f'(sum (bvadd zero{each}))' for each in ones)})"
