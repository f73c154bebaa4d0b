"""Confirm a failure by running its witness through the plan. This uses no z3 and no search."""

from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache

from design.plan import Term
from verify.kernel.evidence import Failure, Sum, Witness
from verify.kernel.index import Index, InputEntry, Position
from verify.kernel.solver import require

# What n ones and any number of zeros add up to.
_ADD: dict[Sum, Callable[[int], int]] = {
    "addition": lambda n: n,
    "XOR": lambda n: n % 2,
    "maximum": lambda n: min(n, 1),
    "addition modulo 3": lambda n: n % 3,
}


class Replay:
    """Many failures may share a witness, which is then run once."""

    def __init__(self, index: Index) -> None:
        self._index, self._plan = index, index.plan
        self._run = cache(self._differences)

    def confirm(self, failure: Failure) -> None:
        """Raise `Undecided` unless the server sees no difference, and must tell one."""
        require(self._holds(failure), "a witness failed its replay")

    def _holds(self, failure: Failure) -> bool:
        plan, witness, number = self._plan, failure.witness, failure.message
        if number is not None and not 0 <= number < len(plan.messages):
            return False
        if witness is None:
            return self._breaks_rule(failure)
        seen, values, messages, totals = self._run(failure.server, witness)
        if seen or (failure.batch, failure.function) not in values:
            return False
        if number is None:
            total = plan.batches[failure.batch].job, failure.function
            differs = total in totals or not plan.sums
            reduces = failure.server in plan.reducers[failure.function]
            return witness.before is None and reduces and differs
        if not plan.forwarding:
            return witness.before is None and self._breaks_rule(failure)
        sends = plan.messages[number].sender == failure.server
        return witness.before == number and sends and number in messages

    def _breaks_rule(self, failure: Failure) -> bool:
        """Whether it sends a value that it has not mapped, in a plan without forwarding."""
        if failure.message is None or self._plan.forwarding:
            return False
        message = self._plan.messages[failure.message]
        terms = (term for term in message.terms if term.function == failure.function)
        if message.sender != failure.server or all(failure.batch not in t.batches for t in terms):
            return False
        return failure.server not in self._plan.batches[failure.batch].mappers

    def _differences(
        self, server: str, witness: Witness
    ) -> tuple[bool, set[tuple[int, int]], set[int], set[tuple[int, int]]]:
        """Whether the server sees any, and the values, messages and jobs' totals that differ."""
        plan, add = self._plan, _ADD[witness.sum or "XOR"]
        for t in (*witness.base, *witness.flipped):
            exists = 0 <= t.batch < len(plan.batches) and 0 <= t.function < plan.functions
            require(exists and 0 <= t.part < t.parts, "a witness to replay is outside the plan")
        first, flipped = _entries(witness.base), _entries(witness.flipped)
        inputs = first, first ^ flipped
        sent, sent_too = (self._messages(ones, add) for ones in inputs)
        messages = {n for n, offset in sent | sent_too if sent[n, offset] != sent_too[n, offset]}
        ours, theirs = (Counter((plan.batches[b].job, f, at) for b, f, at in x) for x in inputs)
        totals = {key[:2] for key in ours | theirs if add(ours[key]) != add(theirs[key])}
        until = len(plan.messages) if witness.before is None else witness.before
        maps = any(server in plan.batches[batch].mappers for batch, _, _ in flipped)
        hears = any(n < until and server in plan.messages[n].receivers for n in messages)
        return maps or hears, {(b, f) for b, f, _ in flipped}, messages, totals

    def _messages(
        self, ones: set[InputEntry], add: Callable[[int], int]
    ) -> Counter[tuple[int, Position]]:
        """Each message's entries, by its number and their offset, for the input with these ones."""
        sent: Counter[tuple[int, Position]] = Counter()
        addends = Counter(place for entry in ones for place in self._index.holding(entry))
        for (term, offset), n in addends.items():
            for number in self._index.carriers(term):
                sent[number, offset] ^= add(n)
        return sent


def _entries(terms: Iterable[Term]) -> set[InputEntry]:
    return {(t.batch, t.function, t.part and Fraction(t.part, t.parts)) for t in terms}
