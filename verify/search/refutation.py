"""Find a witness for what a server cannot send or reduce, and say in words what went wrong."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import chain, filterfalse, islice, product

from design.plan import Plan, Term, Value
from design.plan.planfile import version_read
from verify.kernel.derivation import SettledShape
from verify.kernel.evidence import Failure, Sum, Witness
from verify.kernel.index import InputEntry, Position, whole
from verify.kernel.sandbox import UncheckedKnowledge
from verify.kernel.solver import Undecided
from verify.search.decoding import Decoder

_OPEN = "by XOR and by adding disjoint sums, but no input was found that it gets wrong"


class Refuter:
    """Explains one server's failures, once its decoder can derive nothing more."""

    def __init__(self, known: UncheckedKnowledge, decoder: Decoder) -> None:
        self._known = known
        self._decoder = decoder
        self._index = known.index
        self._plan = known.plan
        self._name = known.server.name
        self._sums = _SumWitnesses(known)

    def unformed(self, sends: Sequence[int]) -> Iterator[Failure | str]:
        """A failure for each message that does not follow from those that came before it."""
        for number in sends:
            if witness := self._send_witness(number):
                term, batch = next(_flipped_in(self._plan.messages[number].terms, witness))
                reason = self._unformed_reason(number, term, batch)
                yield Failure(self._name, batch, term.function, reason, witness, number)
            else:
                yield f"{self._name} cannot form message {number} {_OPEN}"

    def unmapped(self) -> Iterator[Failure]:
        """Without forwarding, a failure for each value that it sends and has not mapped."""
        sent: dict[tuple[int, int], tuple[int, Term]] = {}
        for number in self._known.unmapped:
            for term in self._plan.messages[number].terms:
                for batch in filterfalse(self._known.mapped.__contains__, term.batches):
                    sent.setdefault((batch, term.function), (number, term))
        lacked = [term for _, term in sent.values() if not self._known.has(term)]
        witnesses = {} if self._plan.sums else self._witnesses(lacked)
        for (batch, function), (number, term) in sent.items():
            reason = f"sends it in message {number}, but has not mapped batch {batch}"
            witness = witnesses.get(term)
            if number in self._known.formed:
                reason += (
                    f"; it can form the message from earlier ones, {_no_forwarding(self._plan)}"
                )
                witness = None
            yield Failure(self._name, batch, function, reason, witness, number)

    def undecoded(self) -> Iterator[Failure | str]:
        """A failure for each value, or each job's total, that it reduces and cannot get."""
        if self._plan.sums:
            totals = (total for total in self._known.totals if not self._known.has(whole(total)))
            yield from map(self._of_total, totals)
            return
        missing = []  # the first piece that it lacks of each value
        for value in self._index.needs(self._known.server):
            for piece in self._index.pieces(value):
                if not self._known.has(piece):
                    missing.append(piece)
                    break
        witnesses = self._witnesses(missing)
        flipped = {witness: set(witness.flipped) for witness in set(witnesses.values())}
        for term in missing:
            reason = f"needs it, but {self._why_not(term, flipped[witnesses[term]])}"
            yield Failure(self._name, term.batch, term.function, reason, witnesses[term])

    def _witnesses(self, terms: Sequence[Term]) -> dict[Term, Witness]:
        """A witness for each of these terms, none of which its messages determine."""
        found: dict[Term, Witness] = {}
        wanted = set(terms).__contains__
        for term in terms:
            if term not in self._decoder.carriers:
                found[term] = Witness((term,))
            elif term not in found:
                solution = self._decoder.solve(self._decoder.linked([term]), wanted=wanted)
                for witness in reversed(_in_terms(solution, None)):
                    found.update(dict.fromkeys(witness.flipped, witness))
        return found

    def _send_witness(self, number: int) -> Witness | None:
        terms = self._plan.messages[number].terms
        if self._plan.sums:
            return self._sums.find(terms, number)
        if term := self._decoder.unheard(number):
            return Witness((term,), before=number)
        solution = self._decoder.solve(self._decoder.linked(terms), [number])
        return next(iter(_in_terms(solution, number)), None)

    def _of_total(self, total: Value) -> Failure | str:
        function, batches = total
        job = self._plan.batches[batches[0]].job
        witness = self._sums.find([whole(total)], None)
        if witness is None:
            return f"{self._name} cannot form job {job}'s total of function {function} {_OPEN}"
        ours = [t for t in witness.flipped if t.function == function and t.batch in batches]
        why = "no XOR of its messages gives sums that count each batch exactly once"
        if len(witness.flipped) == 1 and not self._sums.is_heard(ours[0]):
            why = "no message to it holds all of this value"
        reason = f"needs job {job}'s total, but {why}"
        return Failure(self._name, ours[0].batch, function, reason, witness)

    def _unformed_reason(self, number: int, term: Term, batch: int) -> str:
        reason = (
            f"sends it in message {number}, but has not mapped batch {batch} "
            "and cannot form the message from earlier ones"
        )
        for other in self._index.carriers(term):
            if other > number and self._name in self._plan.messages[other].receivers:
                return f"{reason}; message {other} brings it too late"
        return reason

    def _why_not(self, term: Term, flipped: set[Term]) -> str:
        it = _piece(term)
        carriers = self._index.carriers(term)
        if not carriers:
            return f"no message holds {it}"
        heard = [n for n in carriers if self._name in self._plan.messages[n].receivers]
        if not heard:
            return f"is not a receiver of message {carriers[0]}, which holds {it}"
        for number in heard:
            for other in self._plan.messages[number].terms:
                if other != term and other in flipped:
                    return (
                        f"message {number} mixes {it} with {other}, "
                        "which the server has not mapped and cannot decode"
                    )
        return f"message {heard[0]} XORs {it} with itself"


def _flipped_in(terms: Sequence[Term], witness: Witness) -> Iterator[tuple[Term, int]]:
    """Those of the terms that a witness changes, each with the batch in which it does."""
    flipped = {(term.batch, term.function) for term in witness.flipped}
    for term in terms:
        for batch in term.batches:
            if (batch, term.function) in flipped:
                yield term, batch


def _in_terms(solution: SettledShape, before: int | None) -> list[Witness]:
    """A solution's witnesses in the plan's own terms."""
    witnesses = []
    for variables in solution.certificate.witnesses:
        meanings = (solution.meanings[variable] for variable in variables)
        flipped = sorted(meaning for meaning in meanings if isinstance(meaning, Term))
        witnesses.append(Witness(tuple(flipped), before=before))
    return witnesses


def _piece(term: Term) -> str:
    if term.span == term.parts:
        return "it"
    if term.span == 1:
        return f"part {term.part} of its {term.parts}"
    start = Fraction(term.part, term.parts)
    end = Fraction(term.part + term.span, term.parts)
    return f"the piece from {start} to {end} of it"


def _no_forwarding(plan: Plan) -> str:
    """What keeps the plan's senders from forwarding."""
    version = version_read(plan)
    if version == 1:
        return 'which "version": 2 allows'
    if version == 2:
        return 'but the file has "forwarding": false'
    return "but the plan does not allow forwarding"


# Witnesses in a plan with sums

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


class _SumWitnesses:
    """Looks for a commutative sum, and two inputs, under which one server goes wrong.

    Values are added entry by entry, and the inputs' entries are 0 or 1. Only four sums are tried,
    so finding no witness proves nothing.
    """

    def __init__(self, known: UncheckedKnowledge) -> None:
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
                sums_with_it = [addends for addends in goal if entry in addends]
                flips_goal = len(sums_with_it) % 2 == 1
                if flips_goal and not any(self._heard(entry, before)):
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
            values: set[Value] = set()
            for batch in term.batches:
                values.update(self._index.sums.get((batch, term.function), ()))
            pieces = chain.from_iterable(map(self._index.pieces, values))
            offsets = {Fraction(piece.part, piece.parts) - start for piece in pieces} | {length}
            yield from sorted(x for x in offsets - found if 0 < x <= length)
            found |= offsets

    def _unknown(self, xor: XorOfSums) -> Iterator[InputEntry]:
        for batch, function, position in chain(*xor):
            if not self._known.has(Term(batch, function)):
                yield batch, function, position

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
        sums = list(chain(goal, *rows))
        first = {}
        second = {}
        for k, entry in enumerate(dict.fromkeys(chain(*sums))):
            first[entry] = f"a{k}"
            second[entry] = f"b{k}" if entry in free else f"a{k}"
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
    """The entry at this offset of the terms' XOR. A shorter term is padded, and adds nothing."""
    xor: XorOfSums = []
    for term in terms:
        if offset < Fraction(term.span, term.parts):
            position = Fraction(term.part, term.parts) + offset
            xor.append([(batch, term.function, position) for batch in term.batches])
    return xor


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
    sums = []
    for addends in xor:
        ones = "".join(f" (ite {names[entry]} one zero)" for entry in addends)
        sums.append(f"(sum (bvadd zero{ones}))")
    return f"(bvxor zero zero {' '.join(sums)})"
