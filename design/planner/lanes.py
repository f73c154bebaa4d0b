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
from typing import Any

from design.plan import Batch, Message, Plan, Server, Term
from design.planner.linear import Amount
from design.planner.programme import Need, Send
from design.planner.sets import Servers, lowest, members
from design.planner.workload import Stretch

#: Batch, function, start and length.
Piece = tuple[int, int, int, int]
Lane = deque[Piece]
Functions = Sequence[Sequence[int]]


class Multicasts:
    """The lanes of each sender and set of receivers, as they are filled."""

    def __init__(self, batches: Sequence[Stretch], functions: Functions, slack: int = 0) -> None:
        self.batches, self.functions = batches, functions
        #: No piece is cut for less than this.
        self._slack = slack
        self._lanes: dict[Send, dict[int, Lane]] = defaultdict(dict)
        self.placement: dict[Servers, list[int]] = defaultdict(list)
        for number, batch in enumerate(batches):
            self.placement[batch.mappers].append(number)

    def lacked(self, k: int, mappers: Servers) -> Lane:
        """The whole values that k lacks of the input that exactly these servers map."""
        sizes = [(batch, self.batches[batch].size) for batch in self.placement[mappers]]
        return deque([(batch, f, 0, size) for batch, size in sizes for f in self.functions[k]])

    def lane(self, sender: int, receivers: Servers, k: int) -> Lane:
        return self._lanes[sender, receivers].setdefault(k, deque())

    def move(self, source: Lane, target: Lane, length: Amount) -> None:
        while source and length > self._slack:
            target.append(piece := self._take(source, length))
            length -= piece[3]

    def _take(self, lane: Lane, most: int) -> Piece:
        batch, function, start, length = lane[0]
        if length - self._slack <= most:
            return lane.popleft()
        lane[0] = (batch, function, start + most, length - most)
        return batch, function, start, most

    def follow(self, values: Mapping[Any, Amount], unit: int) -> None:
        """Fill the lanes as a programme's solution says, in which all values come to `unit`."""
        stocks: dict[Need, Lane] = defaultdict(deque)
        for mappers in self.placement:
            for k, functions in enumerate(self.functions):
                if functions and not mappers >> k & 1:
                    stocks[k, mappers] = self.lacked(k, mappers)
        outlets = self._outlets(values, unit, stocks)
        for k, holders in sorted(stocks, key=lambda need: (-need[1].bit_count(), need)):
            for target, length in outlets[k, holders]:
                self.move(stocks[k, holders], target, length)
            if stocks[k, holders]:  # what a solution in floats leaves over
                ways = outlets[k, holders] or [(self.lane(lowest(holders), 1 << k, k), 0)]
                self.move(stocks[k, holders], ways[-1][0], inf)

    def _outlets(
        self, values: Mapping[Any, Amount], unit: int, stocks: dict[Need, Lane]
    ) -> dict[Need, list[tuple[Lane, int]]]:
        """Where each need goes: first to messages, which are paid for, and then down."""
        outlets: dict[Need, list[tuple[Lane, int]]] = defaultdict(list)
        for (_, sender, receivers), value in columns(values, "send"):
            for k in members(receivers):
                lane = self.lane(sender, receivers, k)
                outlets[k, receivers ^ 1 << k | 1 << sender].append((lane, round(value * unit)))
        for (_, k, holders, j), value in columns(values, "down"):
            outlets[k, holders].append((stocks[k, holders ^ 1 << j], round(value * unit)))
        return outlets

    def messages(self, names: Sequence[str]) -> tuple[Message, ...]:
        """Empty the lanes into messages. Each value is cut in as few parts as its pieces allow."""
        cut = [(send[0], *x) for send in sorted(self._lanes) for x in self._cut(self._lanes[send])]
        grain: dict[tuple[int, int], int] = {}
        for _, _, pieces in cut:
            for batch, function, start, length in pieces:
                grain[batch, function] = gcd(grain.get((batch, function), 0), start, length)

        def term(batch: int, function: int, start: int, length: int) -> Term:
            part = grain[batch, function]
            parts = self.batches[batch].size // part
            return Term(batch, function, start // part, parts, length // part)

        return tuple(
            Message(names[i], tuple([names[k] for k in to]), tuple([term(*p) for p in pieces]))
            for i, to, pieces in cut
        )

    def _cut(self, lanes: Mapping[int, Lane]) -> Iterator[tuple[list[int], list[Piece]]]:
        receivers = sorted(lanes)
        while receivers := [k for k in receivers if lanes[k]]:
            length = min([lanes[k][0][3] for k in receivers])
            yield receivers, [self._take(lanes[k], length) for k in receivers]


def columns(values: Mapping[Any, Amount], kind: str) -> Iterator[tuple[Any, Amount]]:
    """The entries of a solution whose names begin with `kind`."""
    return ((name, value) for name, value in values.items() if name[:1] == (kind,))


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
