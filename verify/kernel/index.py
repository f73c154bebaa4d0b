"""A valid plan, arranged for looking things up. Only what is asked for is built."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain, pairwise, product
from operator import attrgetter

from msgspec.structs import replace

from design.plan import Plan, Server, Term, Value
from design.plan.planfile import private_copy

Position = Fraction | int
InputEntry = tuple[int, int, Position]
"""A batch, a function, and a place in that value, from 0 to 1."""


def whole(value: Value) -> Term:
    function, batches = value
    return Term(batches[0], function, 0, 1, 1, batches[1:])


def in_order(sent: Sequence[int], received: Sequence[int]) -> list[tuple[int, bool]]:
    """A server's messages, each with whether it receives it. It sends before it hears itself."""
    turns = [(number, False) for number in sent]
    turns += [(number, True) for number in received]
    return sorted(turns)


class Index:
    """A one-shot term is one that a reducer wants, and is all that it lacks of some message.

    `one_shot` has each reducer's one-shot terms, with those messages. Most plans need nothing more.

    `unmapped` has each sender's messages of which it has not mapped every term.
    `widths` has the number of terms in each message that may give a one-shot term.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.one_shot: dict[str, dict[Term, int]] = {server.name: {} for server in plan.servers}
        self.unmapped: dict[str, list[int]] = {server.name: [] for server in plan.servers}
        self.widths: set[int] = set()
        #: False only if every term is a whole value.
        self.any_cut = plan.sums
        if plan.sums:
            self._scan_sums()
        else:
            self._scan()

    def copy(self) -> "Index":
        """An index of the same plan that shares nothing mutable with this one."""
        twin = object.__new__(Index)
        twin.plan = private_copy(self.plan)
        twin.one_shot = {name: dict(terms) for name, terms in self.one_shot.items()}
        twin.unmapped = {name: list(numbers) for name, numbers in self.unmapped.items()}
        twin.widths = set(self.widths)
        twin.any_cut = self.any_cut
        return twin

    def _scan(self) -> None:
        """Sets of servers are bit masks here, so a term costs one step, not one a receiver."""
        plan = self.plan
        bit = {server.name: 1 << place for place, server in enumerate(plan.servers)}
        # A valid plan lists no server twice, so a sum of bits is their union.
        bit_of = bit.__getitem__
        everyone = sum(bit.values())
        lacks = [everyone - sum(map(bit_of, batch.mappers)) for batch in plan.batches]
        reducers = [sum(map(bit_of, names)) for names in plan.reducers]
        one_shot = {bit[name]: found for name, found in self.one_shot.items()}
        for number, message in enumerate(plan.messages):
            terms = message.terms
            lack_any = 0  # the servers that lack a term of this message
            lack_several = 0
            receivers = sum(map(bit_of, message.receivers))
            for term in terms:
                lacking = lacks[term.batch]
                lack_several |= lack_any & lacking
                lack_any |= lacking
            if lack_any & bit[message.sender]:
                self.unmapped[message.sender].append(number)
            if able := receivers & lack_any & ~lack_several:
                self.widths.add(len(terms))
            for term in terms:
                served = able & reducers[term.function] & lacks[term.batch]
                if served in one_shot:  # It is exactly one server, as in most plans.
                    one_shot[served].setdefault(term, number)
                elif served:
                    for name in plan.reducers[term.function]:
                        if served & bit[name]:
                            self.one_shot[name].setdefault(term, number)
                if term.parts > 1:
                    self.any_cut = True

    def _scan_sums(self) -> None:
        mapped = {name: set(batches) for name, batches in self.plan.mapped.items()}
        for number, message in enumerate(self.plan.messages):
            if not all(mapped[message.sender].issuperset(t.batches) for t in message.terms):
                self.unmapped[message.sender].append(number)

    @cached_property
    def inboxes(self) -> dict[str, list[int]]:
        """The messages addressed to each server."""
        inboxes: dict[str, list[int]] = {server.name: [] for server in self.plan.servers}
        for number, message in enumerate(self.plan.messages):
            for name in message.receivers:
                inboxes[name].append(number)
        return inboxes

    @cached_property
    def jobs(self) -> list[tuple[int, ...]]:
        """Each job's batches."""
        jobs: list[list[int]] = [[] for _ in range(self.plan.jobs)]
        for number, batch in enumerate(self.plan.batches):
            jobs[batch.job].append(number)
        return list(map(tuple, jobs))

    def carriers(self, term: Term) -> Sequence[int]:
        """The messages that hold a term, once for each time that they do."""
        if (of_batch := self._carriers.get(term.batch)) is None:
            of_batch = self._carriers[term.batch] = defaultdict(list)
            for number, other in zip(*self._by_batch[term.batch], strict=True):
                of_batch[other].append(number)
        return of_batch.get(term, ())

    @cached_property
    def _carriers(self) -> dict[int, dict[Term, list[int]]]:
        """For the batches that have been asked about. Hashing every term would take long."""
        return {}

    @cached_property
    def _by_batch(self) -> dict[int, tuple[list[int], list[Term]]]:
        """The terms of each batch, and beside them the numbers of their messages."""
        by_batch: dict[int, tuple[list[int], list[Term]]] = defaultdict(lambda: ([], []))
        for number, message in enumerate(self.plan.messages):
            for term in message.terms:
                numbers, terms = by_batch[term.batch]
                numbers.append(number)
                terms.append(term)
        return by_batch

    @cached_property
    def _cuts(self) -> dict[Value, list[Term]]:
        """The pieces that messages hold of each value that is cut, in order."""
        if not self.any_cut:
            return {}
        cuts = defaultdict(set)
        for message in self.plan.messages:
            for term in message.terms:
                if term.parts > 1:
                    cuts[term.value].add(term)
        return {value: sorted(pieces) for value, pieces in cuts.items()}

    @cached_property
    def sums(self) -> dict[tuple[int, int], list[Value]]:
        """For each batch and function, the values in messages that count it."""
        sums = defaultdict(list)
        terms = chain.from_iterable(message.terms for message in self.plan.messages)
        for function, batches in dict.fromkeys(term.value for term in terms):
            for batch in batches:
                sums[batch, function].append((function, batches))
        return dict(sums)

    def needs(self, server: Server) -> Iterator[Value]:
        """What a reducer must end with: each job's totals, or each value that it has not mapped."""
        if self.plan.sums:
            wanted = self.jobs
        else:
            mapped = set(self.plan.mapped[server.name])
            wanted = [(batch,) for batch in range(len(self.plan.batches)) if batch not in mapped]
        for batches, function in product(wanted, server.reduces):
            yield function, batches

    def pieces(self, value: Value) -> list[Term]:
        """A value's pieces in order, with a piece for each gap that no message holds."""
        if (cut := self._cuts.get(value)) is None:
            return [whole(value)]
        ends = {0, cut[0].parts}
        for piece in cut:
            ends.update((piece.part, piece.part + piece.span))
        stretches = pairwise(sorted(ends))
        return [replace(cut[0], part=start, span=end - start) for start, end in stretches]

    def holding(self, entry: InputEntry) -> Iterator[tuple[Term, Position]]:
        """The terms of messages that an entry has a part in, and how far into each it lies."""
        batch, function, position = entry
        size: Fraction | int
        if self.plan.sums:
            values = self.sums.get((batch, function), [])
            size = 1
        else:
            values = [(function, (batch,))]
            size = self.plan.batches[batch].share
        for value in values:
            cut = self._cuts.get(value) or [whole(value)]
            place = position * cut[0].parts
            piece = cut[bisect_right(cut, place, key=attrgetter("part")) - 1]
            if piece.part <= place < piece.part + piece.span and self.carriers(piece):
                into = place - piece.part  # Mostly 0, which needs no slow Fraction.
                yield piece, into and Fraction(into, piece.parts) * size
