"""From amounts to a plan's messages.

A multicast is the XOR of one lane for each receiver, and a lane strings pieces of values together.
A plan has no lanes, so a multicast becomes several messages, cut wherever any lane's piece ends:

    lane for a   |-- x --|---- y ----|
    lane for b   |---- z ----|- w -|
    messages     |  x⊕z  |y⊕z| y⊕w |y|

Lengths are whole numbers: a value is as long as its batch is large.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import gcd, inf
from typing import NamedTuple

from msgspec import Struct

from design.plan import Batch, Message, Plan, Server, Term
from design.planner.linear import Solution
from design.planner.programme import Need, Passed, Xor
from design.planner.sets import ServerSet, has, lowest, members
from design.planner.workload import Stretch

#: The functions that each server reduces.
Functions = Sequence[Sequence[int]]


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
    """Where some of a need goes."""

    lane: Lane
    length: int


class Multicasts:
    """The lanes of each sender and set of receivers, as they are filled."""

    def __init__(self, batches: Sequence[Stretch], functions: Functions, slack: int = 0) -> None:
        self.batches = batches
        self.functions = functions
        #: No piece is cut for less than this.
        self._slack = slack
        #: By sender and receivers, and then by the receiver that wants the lane.
        self._lanes: dict[tuple[int, ServerSet], dict[int, Lane]] = defaultdict(dict)
        self.placement: dict[ServerSet, list[int]] = defaultdict(list)
        for number, batch in enumerate(batches):
            self.placement[batch.mappers].append(number)

    def lacked(self, k: int, mappers: ServerSet) -> Lane:
        """The whole values that k lacks of the input that exactly these servers map."""
        lane: Lane = deque()
        for batch in self.placement[mappers]:
            for function in self.functions[k]:
                lane.append(LanePiece(batch, function, 0, self.batches[batch].size))
        return lane

    def lane(self, sender: int, receivers: ServerSet, k: int) -> Lane:
        return self._lanes[sender, receivers].setdefault(k, deque())

    def move(self, source: Lane, target: Lane, length: float) -> None:
        move(source, target, length, self._slack)

    def follow(self, found: Solution[float] | Solution[Fraction], unit: int) -> None:
        """Fill the lanes as a programme's solution says, in which all values come to `unit`."""
        stocks: dict[Need, Lane] = defaultdict(deque)
        for mappers in self.placement:
            for k, functions in enumerate(self.functions):
                if functions and not has(mappers, k):
                    stocks[Need(1 << k, mappers)] = self.lacked(k, mappers)
        # A need goes first to messages, which are paid for, and then down.
        outlets: dict[Need, list[_Outlet]] = defaultdict(list)
        for xor, size in found.values_of(Xor).items():
            for need in xor.needs():
                lane = self.lane(xor.sender, xor.receivers, lowest(need.wanters))
                outlets[need].append(_Outlet(lane, round(size * unit)))
        for passed, size in found.values_of(Passed).items():
            (lower,) = passed.others
            outlets[passed.need].append(_Outlet(stocks[lower], round(size * unit)))
        for need in sorted(stocks, key=_most_held_first):
            self._empty(need, stocks[need], outlets[need])

    def _empty(self, need: Need, stock: Lane, outlets: Sequence[_Outlet]) -> None:
        for outlet in outlets:
            self.move(stock, outlet.lane, outlet.length)
        # A solution in floats may leave a little over.
        if stock and outlets:
            self.move(stock, outlets[-1].lane, inf)
        elif stock:
            unicast = self.lane(lowest(need.holders), need.wanters, lowest(need.wanters))
            self.move(stock, unicast, inf)

    def drafts(self) -> Iterator[Draft]:
        """Empty the lanes."""
        for sender, group in sorted(self._lanes):
            for receivers, pieces in side_by_side(self._lanes[sender, group], self._slack):
                yield Draft(sender, receivers, pieces)

    def messages(self, names: Sequence[str]) -> tuple[Message, ...]:
        return messages_of(list(self.drafts()), self.batches, names)


def _most_held_first(need: Need) -> tuple[int, ServerSet, ServerSet]:
    return -need.holders.bit_count(), need.wanters, need.holders


def move(source: Lane, target: Lane, length: float, slack: int = 0) -> None:
    """Move that much from the start of one lane to the end of another."""
    while source and length > slack:
        piece = _take(source, length, slack)
        target.append(piece)
        length -= piece.length


def _take(lane: Lane, most: float, slack: int) -> LanePiece:
    first = lane[0]
    if first.length - slack <= most:
        return lane.popleft()
    taken = LanePiece(first.batch, first.function, first.start, int(most))
    first.start += taken.length
    first.length -= taken.length
    return taken


def side_by_side(
    lanes: Mapping[int, Lane], slack: int = 0
) -> Iterator[tuple[list[int], list[LanePiece]]]:
    """Empty the lanes in step. Each step has the lanes that are left, and a piece of each."""
    left = sorted(lanes)
    while left := [k for k in left if lanes[k]]:
        length = min([lanes[k][0].length for k in left])
        yield left, [_take(lanes[k], length, slack) for k in left]


def messages_of(
    drafts: Sequence[Draft], batches: Sequence[Stretch], names: Sequence[str]
) -> tuple[Message, ...]:
    """Each value is cut in as few parts as its pieces allow."""
    grains: dict[tuple[int, int], int] = {}
    for draft in drafts:
        for piece in draft.pieces:
            value = piece.batch, piece.function
            grains[value] = gcd(grains.get(value, 0), piece.start, piece.length)

    def term(piece: LanePiece) -> Term:
        grain = grains[piece.batch, piece.function]
        parts = batches[piece.batch].size // grain
        return Term(piece.batch, piece.function, piece.start // grain, parts, piece.length // grain)

    messages = []
    for draft in drafts:
        receivers = tuple([names[k] for k in draft.receivers])
        messages.append(Message(names[draft.sender], receivers, tuple(map(term, draft.pieces))))
    return tuple(messages)


def numbered(counts: Sequence[int]) -> Functions:
    """The functions of each server, from how many it has."""
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def assemble(
    names: Sequence[str],
    functions: Functions,
    batches: Sequence[Stretch],
    messages: Sequence[Message],
) -> Plan:
    """The plan with a server for each name. Those that reduce are its fast servers."""
    servers = tuple(
        Server(name, "fast" if reduces else "slow", tuple(reduces))
        for name, reduces in zip(names, functions, strict=True)
    )
    total = sum(batch.size for batch in batches)
    mappers = {on: tuple([names[k] for k in members(on)]) for on in {b.mappers for b in batches}}
    shares = tuple(Batch(Fraction(size, total), mappers[on]) for size, on in batches)
    return Plan(servers, shares, tuple(messages))
