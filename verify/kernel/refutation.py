"""Turn z3's witnesses into failures: replay each on the plan itself, then say what went wrong."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from design import describe
from design.plan import Plan, Term
from verify.kernel.certificate import Certificate
from verify.kernel.evidence import Failure, Witness
from verify.kernel.reduction import Component
from verify.kernel.solver import Undecided


class Refuter:
    """Reads only the plan, so that a refutation does not rest on the reduction or on z3."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _carriers(self) -> dict[Term, list[int]]:
        carriers = defaultdict(list)
        for number, message in enumerate(self._plan.messages):
            for term in message.terms:
                carriers[term].append(number)
        return dict(carriers)

    def of_sender(self, number: int, part: Component, found: Certificate) -> Iterator[Failure]:
        """A failure for each term of the message that its sender lacks."""
        sender = self._plan.messages[number].sender
        for witness, lost in _instances(part, found):
            self.replay(sender, witness, listening=False)
            for term in lost:
                reason = f"sends it in message {number}, but has not mapped batch {term.batch}"
                yield Failure(sender, term.batch, term.function, reason, witness)

    def of_receiver(self, server: str, part: Component, found: Certificate) -> Iterator[Failure]:
        """A failure for each needed term of the component that has no decoder."""
        for witness, lost in _instances(part, found):
            self.replay(server, witness, listening=True)
            flipped = set(witness.flipped)
            for term in lost:
                reason = self._reason(server, term, flipped)
                yield Failure(server, term.batch, term.function, reason, witness)

    def replay(self, server: str, witness: Witness, *, listening: bool) -> None:
        """Compute what the server sees of the second input. Of the first, it sees only zeros."""
        seen = [server in self._plan.batches[term.batch].mappers for term in witness.flipped]
        if listening:
            ones = set(witness.flipped)
            touched = {number for term in ones for number in self._carriers.get(term, ())}
            for message in (self._plan.messages[number] for number in touched):
                if server in message.receivers:
                    seen.append(sum(term in ones for term in message.terms) % 2 == 1)
        if any(seen):
            raise Undecided("a witness failed its replay, which is a bug in the prover")

    def _reason(self, server: str, term: Term, flipped: set[Term]) -> str:
        it = f"part {term.part} of its {term.parts}" if term.parts > 1 else "it"
        carriers = self._carriers.get(term)
        if not carriers:
            return f"needs it, but no message holds {it}"
        heard = [n for n in carriers if server in self._plan.messages[n].receivers]
        if not heard:
            return f"needs it, but is not a receiver of message {carriers[0]}, which holds {it}"
        for number in heard:
            for other in self._plan.messages[number].terms:
                if other != term and other in flipped:
                    return (
                        f"needs it, but message {number} mixes {it} with {describe.term(other)}, "
                        "which the server has not mapped and cannot decode"
                    )
        return f"needs it, but message {heard[0]} XORs {it} with itself"


def _instances(part: Component, found: Certificate) -> Iterator[tuple[Witness, list[Term]]]:
    """Each witness in the plan's own terms, with the wanted terms that it is the first to flip."""
    lost = set(part.shape.wanted)
    for ones in found.witnesses:
        witness = Witness(tuple(sorted({part.terms[v] for v in ones})))
        yield witness, [part.terms[v] for v in ones if v in lost]
        lost.difference_update(ones)
