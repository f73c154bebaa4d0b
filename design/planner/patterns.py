"""From a solution by pools to a plan's messages, with few pieces however awkward its fractions.

Cutting all values by the solution's common denominator could take millions of pieces. But the
solutions are a cone, so this one is a sum of solutions that have small whole numbers:

    solution  =  0.0137 × (a pattern of 3 pieces and 2 XORs)  +  0.25 × (another pattern)  +  …

Each pattern gets a code of its own, and stretches of the values that are as long as its weight.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from math import inf, lcm
from operator import xor as xor_
from typing import NamedTuple

from design.plan import Message, Plan
from design.planner.codes import PieceSet, messages_used, pool_code
from design.planner.cone import summands
from design.planner.lanes import Draft, Lane, LanePiece, messages_of, move, side_by_side
from design.planner.linear import Solution, Unsolved
from design.planner.pools import Merged, Pooled, Sent, unions
from design.planner.programme import Need, Passed, ProgrammeLabel, Xor
from design.planner.sets import ServerSet, members, set_of
from design.planner.workload import Stretch

#: A pattern's pieces may be cut this many times finer, to find its code.
FINEST = 6
MOST_PIECES = 5_000


class _Inlet(ProgrammeLabel, frozen=True):
    """Where the term for one block of wanters enters an XOR."""

    merged: Merged
    block: ServerSet


class _PoolRoute(ProgrammeLabel, frozen=True):
    """Pieces that start as values or as an XOR, and reach all who want them by these stops."""

    source: Need | Merged
    stops: tuple[Pooled | _Inlet, ...]


#: Some of a solution: how much takes each route, and how much is sent of each pool.
_RouteAmounts = dict[_PoolRoute | Sent, Fraction]
#: A sum of those amounts, with these coefficients, that must be at least 0.
_Condition = dict[_PoolRoute | Sent, int]


class _PatternSend(NamedTuple):
    sender: int
    receivers: ServerSet
    pieces: PieceSet


class _Pattern(NamedTuple):
    """A small shuffle of equal pieces."""

    #: Who wants and who holds each piece.
    pieces: Sequence[Need]
    sends: Sequence[_PatternSend]
    #: Of each piece, as a share of all values.
    size: Fraction


def messages_for(placement: Plan, found: Solution[Fraction]) -> tuple[Message, ...]:
    """The messages for a solution of the one-shot programme or of that by pools."""
    names = [server.name for server in placement.servers]
    unit = lcm(*(batch.share.denominator for batch in placement.batches))
    demands = {}
    for need, lane in _stocks(placement, unit).items():
        demands[need] = Fraction(sum(piece.length for piece in lane), unit * placement.functions)
    amounts = _Router(found).amounts(demands)
    parts = summands(amounts, list(_conditions(amounts)))
    patterns = [_coded(part.counts, part.weight) for part in parts]
    unit = lcm(unit, *((p.size * placement.functions).denominator for p in patterns))
    stocks = _stocks(placement, unit)
    drafts: list[Draft] = []
    for pattern in patterns:
        drafts += _drafts(pattern, stocks, int(pattern.size * placement.functions * unit))
    batches = [Stretch(int(batch.share * unit), 0) for batch in placement.batches]
    return messages_of(drafts, batches, names)


def _stocks(placement: Plan, unit: int) -> dict[Need, Lane]:
    """The values that are lacked. One function on all of the input is `unit` long."""
    number = {server.name: k for k, server in enumerate(placement.servers)}.__getitem__
    reducers = [set_of(map(number, names)) for names in placement.reducers]
    stocks: dict[Need, Lane] = defaultdict(deque)
    for b, batch in enumerate(placement.batches):
        mappers = set_of(map(number, batch.mappers))
        length = int(batch.share * unit)
        for function, group in enumerate(reducers):
            if wanters := group & ~mappers:
                stocks[Need(wanters, mappers)].append(LanePiece(b, function, 0, length))
    return stocks


def _drafts(pattern: _Pattern, stocks: Mapping[Need, Lane], length: int) -> Iterator[Draft]:
    """The pattern's messages, again for each stretch in which none of its values ends."""
    lanes: dict[int, Lane] = {}
    for number, need in enumerate(pattern.pieces):
        lanes[number] = deque()
        move(stocks[need], lanes[number], length)
    for _, pieces in side_by_side(lanes):
        for send in pattern.sends:
            terms = [pieces[number] for number in members(send.pieces)]
            yield Draft(send.sender, members(send.receivers), terms)


class _Router:
    """Follows each need through the columns of a solution, until they are used up."""

    def __init__(self, found: Solution[Fraction]) -> None:
        self._sent = found.values_of(Sent)
        self._merged = found.values_of(Merged)
        self._left: dict[Need, dict[Passed | Pooled | _Inlet, Fraction]] = defaultdict(dict)
        pooled = found.values_of(Pooled)
        for xor, size in found.values_of(Xor).items():
            if len(xor.blocks) > 1:
                self._merged[Merged(xor.blocks, 1 << xor.sender)] = size
            piece = Pooled(xor.receivers, 1 << xor.sender)
            pooled[piece] = pooled.get(piece, 0) + size
            self._sent[Sent(xor.receivers, xor.sender)] = pooled[piece]
        for piece, size in pooled.items():
            self._left[piece.need][piece] = size
        for merged, size in self._merged.items():
            for need in merged.needs():
                self._left[need][_Inlet(merged, need.wanters)] = size
        for passed, size in found.values_of(Passed).items():
            self._left[passed.need][passed] = size

    def amounts(self, demands: Mapping[Need, Fraction]) -> _RouteAmounts:
        amounts: _RouteAmounts = {sent: size for sent, size in self._sent.items()}  # noqa: C416
        for need, size in demands.items():
            self._route(need, need, size, amounts)
        for merged, size in self._merged.items():
            self._route(merged, merged.product, size, amounts)
        return amounts

    def _route(
        self, source: Need | Merged, start: Need, size: Fraction, amounts: _RouteAmounts
    ) -> None:
        while size:
            steps: dict[Need, Passed | Pooled | _Inlet] = {}
            waiting = [start]
            for need in waiting:
                step = steps[need] = next(to for to, left in self._left[need].items() if left)
                if isinstance(step, Passed):
                    waiting += [other for other in step.others if other not in waiting]
            taken = min(size, *(self._left[need][step] for need, step in steps.items()))
            for need, step in steps.items():
                self._left[need][step] -= taken
            stops = tuple(step for step in steps.values() if not isinstance(step, Passed))
            route = _PoolRoute(source, stops)
            amounts[route] = amounts.get(route, 0) + taken
            size -= taken


def _conditions(amounts: _RouteAmounts) -> Iterator[_Condition]:
    """Pools get enough messages, and each piece that enters an XOR has one that goes on."""
    pools: dict[ServerSet, dict[ServerSet, list[_PoolRoute]]] = defaultdict(
        lambda: defaultdict(list)
    )
    inlets: dict[_Inlet, list[_PoolRoute]] = defaultdict(list)
    onward: dict[Need | Merged, list[_PoolRoute]] = defaultdict(list)
    for route in amounts:
        if isinstance(route, _PoolRoute):
            onward[route.source].append(route)
            for stop in route.stops:
                if isinstance(stop, Pooled):
                    pools[stop.receivers][stop.holders].append(route)
                else:
                    inlets[stop].append(route)
    for inlet, routes in inlets.items():
        yield _condition(onward[inlet.merged], routes)
    for receivers, pool in pools.items():
        for senders in unions(pool, receivers, inf):
            sent = [Sent(receivers, k) for k in members(senders)]
            only_theirs = [route for on in pool if not on & ~senders for route in pool[on]]
            yield _condition([name for name in sent if name in amounts], only_theirs)


def _condition(more: Sequence[_PoolRoute | Sent], less: Sequence[_PoolRoute]) -> _Condition:
    condition = Counter(more)
    condition.subtract(less)
    return condition


def _coded(point: Mapping[_PoolRoute | Sent, int], size: Fraction) -> _Pattern:
    for finer in range(1, FINEST + 1):
        counts = {name: count * finer for name, count in point.items()}
        if sum(counts.values()) > MOST_PIECES:
            break
        pieces, contents = _fill(counts)
        sends = _sends(contents, counts)
        if sends is not None:
            return _Pattern(pieces, _without_waste(sends, pieces), size / finer)
    raise Unsolved("no small code was found for a pool")


def _fill(
    counts: Mapping[_PoolRoute | Sent, int],
) -> tuple[list[Need], dict[Pooled, list[PieceSet]]]:
    """A pattern's pieces, and what each pool has of them: single ones, or XORs."""
    pieces: list[Need] = []
    entering: dict[_Inlet, list[PieceSet]] = defaultdict(list)
    contents: dict[Pooled, list[PieceSet]] = defaultdict(list)
    routes = [route for route in counts if isinstance(route, _PoolRoute)]
    # An XOR has fewer holders than its terms, which therefore come first.
    for route in sorted(routes, key=lambda route: -route.source.holders.bit_count()):
        for _ in range(counts[route]):
            xor = 0
            if isinstance(route.source, Need):
                xor = 1 << len(pieces)
                pieces.append(route.source)
            else:
                for block in route.source.blocks:
                    if terms := entering[_Inlet(route.source, block)]:
                        xor ^= terms.pop()
            for stop in route.stops:
                (contents[stop] if isinstance(stop, Pooled) else entering[stop]).append(xor)
    return pieces, contents


def _sends(
    contents: Mapping[Pooled, Sequence[PieceSet]], counts: Mapping[_PoolRoute | Sent, int]
) -> list[_PatternSend] | None:
    """The messages of every pool, or None if one of them has no code at this size."""
    sends = []
    for receivers in sorted({pooled.receivers for pooled in contents}):
        pool = [pooled for pooled in contents if pooled.receivers == receivers]
        xors = [xor for pooled in pool for xor in contents[pooled]]
        holders = [pooled.holders for pooled in pool for _ in contents[pooled]]
        senders = []
        for sent, count in counts.items():
            if isinstance(sent, Sent) and sent.receivers == receivers:
                senders += [sent.sender] * count
        senders.sort()
        code = pool_code(holders, senders, receivers)
        if code is None:
            return None
        for sender, chosen in zip(senders, code, strict=True):
            sends.append(
                _PatternSend(sender, receivers, reduce(xor_, (xors[n] for n in members(chosen)), 0))
            )
    return sends


def _without_waste(sends: Sequence[_PatternSend], pieces: Sequence[Need]) -> list[_PatternSend]:
    """Address each message only to those who use it for a piece that they want."""
    receivers = [0] * len(sends)
    for k in sorted({k for need in pieces for k in members(need.wanters)}):
        lacked = set_of(n for n, need in enumerate(pieces) if not need.holders >> k & 1)
        heard = {n: send.pieces & lacked for n, send in enumerate(sends) if send.receivers >> k & 1}
        wanted = [1 << n for n, need in enumerate(pieces) if need.wanters >> k & 1]
        for number in messages_used(heard, wanted):
            receivers[number] |= 1 << k
    return [send._replace(receivers=to) for send, to in zip(sends, receivers, strict=True) if to]
