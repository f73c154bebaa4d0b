"""From how much each multicast carries to a plan's messages.

A multicast is the XOR of one *lane* for each receiver: pieces of values, laid end to end.
A plan has no lanes, so a multicast becomes several messages, cut wherever any lane's piece ends:

    lane for a   |-- x --|---- y ----|
    lane for b   |---- z ----|- w -|
    messages     |  x⊕z  |y⊕z| y⊕w |y|

Lengths are whole numbers: a value is as long as its batch is large.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import gcd, inf
from typing import NamedTuple

from msgspec import Struct

from design.plan import Message, Term
from design.planner.bitsets import ServerSet, has, lowest
from design.planner.linear import Solution
from design.planner.one_shot import Demand, Substitution, Xor
from design.planner.placement import NumericPlan


class LanePiece(Struct, gc=False):
    """A stretch of one value."""

    batch: int
    function: int
    start: int
    length: int


Lane = deque[LanePiece]


class Draft(Struct, gc=False):
    """A message whose pieces are not yet terms."""

    sender: int
    receivers: Sequence[int]
    pieces: Sequence[LanePiece]


class _Outlet(NamedTuple):
    """Where some of a demand goes."""

    lane: Lane
    length: int


class Multicasts:
    """The lanes of each sender and set of receivers, as they are filled."""

    def __init__(self, numeric: NumericPlan, too_small: int = 0) -> None:
        self.numeric = numeric
        #: No piece this short is cut off another.
        self._too_small = too_small
        #: By sender and receivers, and then by the receiver that wants the lane.
        self._lanes: dict[tuple[int, ServerSet], dict[int, Lane]] = defaultdict(dict)
        #: The numbers of the batches that each set of servers maps.
        self.batches_of: dict[ServerSet, list[int]] = defaultdict(list)
        for number, batch in enumerate(numeric.batches):
            self.batches_of[batch.mappers].append(number)

    def lacked(self, reducer: int, mappers: ServerSet) -> Lane:
        """The reducer's whole values of the input that exactly these servers map."""
        lane: Lane = deque()
        for batch in self.batches_of[mappers]:
            size = self.numeric.batches[batch].size
            for function in self.numeric.functions[reducer]:
                lane.append(LanePiece(batch, function, 0, size))
        return lane

    def lane(self, sender: int, receivers: ServerSet, wanter: int) -> Lane:
        return self._lanes[sender, receivers].setdefault(wanter, deque())

    def messages(self) -> tuple[Message, ...]:
        """Empty the lanes into messages."""
        drafts = []
        for sender, group in sorted(self._lanes):
            for receivers, pieces in side_by_side(self._lanes[sender, group], self._too_small):
                drafts.append(Draft(sender, receivers, pieces))
        return messages_of(drafts, self.numeric)


def one_shot_messages(
    numeric: NumericPlan, found: Solution[float] | Solution[Fraction], too_small: int = 0
) -> tuple[Message, ...]:
    """The messages for a solution of the one-shot programme, with one reducer for each function."""
    multicasts = Multicasts(numeric, too_small)
    all_values = numeric.all_values
    unsent_values: dict[Demand, Lane] = defaultdict(deque)
    for mappers in multicasts.batches_of:
        for reducer, functions in enumerate(numeric.functions):
            if functions and not has(mappers, reducer):
                unsent_values[Demand(1 << reducer, mappers)] = multicasts.lacked(reducer, mappers)

    # A demand fills its messages first, as they are sent in any case, and then its substitutes.
    outlets: dict[Demand, list[_Outlet]] = defaultdict(list)
    for xor, size in found.values_of(Xor).items():
        for demand in xor.demands():
            lane = multicasts.lane(xor.sender, xor.receivers, lowest(demand.wanters))
            outlets[demand].append(_Outlet(lane, round(size * all_values)))
    for substitution, size in found.values_of(Substitution).items():
        (lower,) = substitution.others
        outlets[substitution.demand].append(_Outlet(unsent_values[lower], round(size * all_values)))

    for demand in sorted(unsent_values, key=_most_held_first):
        unsent = unsent_values[demand]
        for outlet in outlets[demand]:
            move(unsent, outlet.lane, outlet.length, too_small)
        # A solution in floats may leave a little over.
        if unsent and outlets[demand]:
            move(unsent, outlets[demand][-1].lane, inf)
        elif unsent:
            sender = lowest(demand.holders)
            unicast = multicasts.lane(sender, demand.wanters, lowest(demand.wanters))
            move(unsent, unicast, inf)
    return multicasts.messages()


def _most_held_first(demand: Demand) -> tuple[int, ServerSet, ServerSet]:
    return -demand.holders.bit_count(), demand.wanters, demand.holders


def move(source: Lane, target: Lane, length: float, too_small: int = 0) -> None:
    """Move that much from the start of one lane to the end of another."""
    while source and length > too_small:
        piece = _take(source, length, too_small)
        target.append(piece)
        length -= piece.length


def _take(lane: Lane, most: float, too_small: int) -> LanePiece:
    first = lane[0]
    if first.length - too_small <= most:
        return lane.popleft()
    taken = LanePiece(first.batch, first.function, first.start, int(most))
    first.start += taken.length
    first.length -= taken.length
    return taken


def side_by_side(
    lanes: Mapping[int, Lane], too_small: int = 0
) -> Iterator[tuple[list[int], list[LanePiece]]]:
    """Empty the lanes in step. Each step yields the keys of those left, and a piece of each."""
    left = sorted(lanes)
    while left := [k for k in left if lanes[k]]:
        length = min([lanes[k][0].length for k in left])
        yield left, [_take(lanes[k], length, too_small) for k in left]


def messages_of(drafts: Sequence[Draft], numeric: NumericPlan) -> tuple[Message, ...]:
    """Turn pieces into terms. Each value is cut in as few equal parts as its pieces allow."""
    names, _, batches = numeric
    #: By batch and function, the length of one of the value's parts.
    units: dict[tuple[int, int], int] = {}
    for draft in drafts:
        for piece in draft.pieces:
            value = piece.batch, piece.function
            units[value] = gcd(units.get(value, 0), piece.start, piece.length)

    def term(piece: LanePiece) -> Term:
        unit = units[piece.batch, piece.function]
        parts = batches[piece.batch].size // unit
        return Term(piece.batch, piece.function, piece.start // unit, parts, piece.length // unit)

    messages = []
    for draft in drafts:
        receivers = tuple([names[k] for k in draft.receivers])
        messages.append(Message(names[draft.sender], receivers, tuple(map(term, draft.pieces))))
    return tuple(messages)
