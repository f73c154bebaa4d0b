"""Find a witness for what a server cannot send or reduce, and say in words what went wrong."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import filterfalse

from design.plan import Plan, Term, Value
from design.plan.planfile import version_read
from verify.kernel.derivation import SettledShape
from verify.kernel.evidence import Failure, Witness
from verify.kernel.index import whole
from verify.kernel.sandbox import Notes
from verify.search.decoding import Decoder
from verify.search.sums import SumWitnesses

_OPEN = "by XOR and by adding disjoint sums, but no input was found that it gets wrong"


class Refuter:
    """Explains one server's failures, once its decoder can derive nothing more."""

    def __init__(self, known: Notes, decoder: Decoder) -> None:
        self._known = known
        self._decoder = decoder
        self._index = known.index
        self._plan = known.plan
        self._name = known.server.name
        self._sums = SumWitnesses(known)

    def unformed(self, sends: Sequence[int]) -> Iterator[Failure | str]:
        """A failure for each message that does not follow from those that came before it."""
        for number in sends:
            terms = self._plan.messages[number].terms
            if witness := self._send_witness(number):
                flipped = {(t.batch, t.function) for t in witness.flipped}
                held = ((term, batch) for term in terms for batch in term.batches)
                term, batch = next((t, b) for t, b in held if (b, t.function) in flipped)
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
        needs = map(self._index.pieces, self._index.needs(self._known.server))
        missing = [term for cut in needs if (term := next(filterfalse(self._known.has, cut), None))]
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
    causes = {1: 'which "version": 2 allows', 2: 'but the file has "forwarding": false'}
    return causes.get(version_read(plan) or 0, "but the plan does not allow forwarding")
