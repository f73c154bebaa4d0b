"""Confirm a failure by running its witness through the plan. This uses no z3 and no search."""

from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache
from itertools import chain
from typing import NamedTuple, TypeVar

from design.plan import Term
from verify.kernel.evidence import Failure, Sum, Witness
from verify.kernel.index import Index, InputEntry, Position
from verify.kernel.solver import require

Key = TypeVar("Key")

# What n ones and any number of zeros add up to.
_ADD: dict[Sum, Callable[[int], int]] = {
    "addition": lambda n: n,
    "XOR": lambda n: n % 2,
    "maximum": lambda n: min(n, 1),
    "addition modulo 3": lambda n: n % 3,
}


class _Differences(NamedTuple):
    """Between a witness's two inputs."""

    #: Whether the server maps or hears any of them.
    are_seen: bool
    #: By batch and function.
    values: set[tuple[int, int]]
    messages: set[int]
    #: By job and function.
    totals: set[tuple[int, int]]


class Replay:
    """Many failures may share a witness, which is then run once."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._plan = index.plan
        self._run = cache(self._differences)

    def confirm(self, failure: Failure) -> None:
        """Raise `Undecided` unless the server sees no difference, and must tell one."""
        require(self._holds(failure), "a witness failed its replay")

    def _holds(self, failure: Failure) -> bool:
        plan = self._plan
        witness = failure.witness
        number = failure.message
        if number is not None and not 0 <= number < len(plan.messages):
            return False
        if witness is None:
            return self._breaks_rule(failure)
        differences = self._run(failure.server, witness)
        if differences.are_seen or (failure.batch, failure.function) not in differences.values:
            return False
        if number is None:
            return witness.before is None and self._must_tell(failure, differences)
        if not plan.forwarding:
            return witness.before is None and self._breaks_rule(failure)
        sends = plan.messages[number].sender == failure.server
        return witness.before == number and sends and number in differences.messages

    def _must_tell(self, failure: Failure, differences: _Differences) -> bool:
        """Whether the server reduces something that differs."""
        if failure.server not in self._plan.reducers[failure.function]:
            return False
        job = self._plan.batches[failure.batch].job
        return not self._plan.sums or (job, failure.function) in differences.totals

    def _breaks_rule(self, failure: Failure) -> bool:
        """Whether it sends a value that it has not mapped, in a plan without forwarding."""
        if failure.message is None or self._plan.forwarding:
            return False
        message = self._plan.messages[failure.message]
        terms = [term for term in message.terms if term.function == failure.function]
        holds_value = any(failure.batch in term.batches for term in terms)
        if message.sender != failure.server or not holds_value:
            return False
        return failure.server not in self._plan.batches[failure.batch].mappers

    def _differences(self, server: str, witness: Witness) -> _Differences:
        plan = self._plan
        for term in (*witness.base, *witness.flipped):
            exists = 0 <= term.batch < len(plan.batches) and 0 <= term.function < plan.functions
            require(
                exists and 0 <= term.part < term.parts, "a witness to replay is not in the plan"
            )
        add = _ADD[witness.sum or "XOR"]
        flipped = _entries(witness.flipped)
        first = _entries(witness.base)
        second = first ^ flipped
        sent = _differing(self._messages(first, add), self._messages(second, add))
        messages = {number for number, _ in sent}
        totals = _differing(self._totals(first, add), self._totals(second, add))
        until = len(plan.messages) if witness.before is None else witness.before
        maps = any(server in plan.batches[batch].mappers for batch, _, _ in flipped)
        hears = any(n < until and server in plan.messages[n].receivers for n in messages)
        return _Differences(
            are_seen=maps or hears,
            values={(batch, function) for batch, function, _ in flipped},
            messages=messages,
            totals={(job, function) for job, function, _ in totals},
        )

    def _totals(self, ones: set[InputEntry], add: Callable[[int], int]) -> Counter[InputEntry]:
        """Each job's totals, entry by entry, for the input with these ones."""
        batches = self._plan.batches
        counts = Counter((batches[batch].job, function, at) for batch, function, at in ones)
        return Counter({entry: add(count) for entry, count in counts.items()})

    def _messages(
        self, ones: set[InputEntry], add: Callable[[int], int]
    ) -> Counter[tuple[int, Position]]:
        """Each message's entries, by its number and their offset, for the input with these ones."""
        sent: Counter[tuple[int, Position]] = Counter()
        addends = Counter(chain.from_iterable(map(self._index.holding, ones)))
        for (term, offset), n in addends.items():
            for number in self._index.carriers(term):
                sent[number, offset] ^= add(n)
        return sent


def _differing(one: Counter[Key], other: Counter[Key]) -> list[Key]:
    return [key for key in one | other if one[key] != other[key]]


def _entries(terms: Iterable[Term]) -> set[InputEntry]:
    """The first entry of each term. Most start at 0, which needs no slow Fraction."""
    return {(t.batch, t.function, t.part and Fraction(t.part, t.parts)) for t in terms}
