"""The best one-shot XOR shuffle, in which a receiver gets each piece from a single message.

It is a linear programme, which is built in two halves. The first adds the placement, and says what
the reducers then lack. The second, `meet`, adds the messages.

A need (k, A) is what reducer k lacks of the input that the servers A all map. It is met in
the group A + k, by a message from any member of A to all the others; or it is passed down to
A − j, as if j had not mapped it:

    input mapped by {a,b,c} ──► need (k, abc) ──► messages a→bck, b→ack, c→abk
                                    │ down
    input mapped by {a,b} ────► need (k, ab) ───► messages a→bk, b→ak
                                    │ down
                                need (k, a) ────► message a→k

One message meets a need of each receiver at once, up to its own size. Passing down keeps the
programme at K·2ᴷ rows, with no column for each pair of a placement and a message.

Where several reducers want the same values, k is a set. Its need may also be split in two, and
one term of a message serves a whole block of receivers.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

from msgspec import Struct

from design.errors import notice
from design.planner.bitsets import ServerSet, halves, has, members, singles, subsets, union
from design.planner.linear import Amount, Programme, ProgrammeLabel, Solution, TooLarge, Unsolved
from design.planner.placement import EXACT_SERVERS, Problem
from design.planner.workload import Holding

#: The least load is solved for a placement with as few needs as eight servers have,
EXACT_NEEDS = 2_400
#: and with this many columns of a kind, which eight servers with any reducers are within.
MOST_COLUMNS = 60_000

#: The share of the functions that each set of servers reduces.
Reducers = Mapping[ServerSet, Amount]
Column = TypeVar("Column")


class Need(ProgrammeLabel, frozen=True):
    """A row: values that all the `wanters` lack, and all the `holders` have."""

    wanters: ServerSet
    holders: ServerSet


class PlacedShare(ProgrammeLabel, frozen=True):
    """A column: the share of the input that is of this holding, and has these mappers."""

    holding: Holding
    mappers: ServerSet


class Passed(ProgrammeLabel, frozen=True):
    """A column: an amount of a need that is met by meeting each of some others."""

    need: Need
    others: tuple[Need, ...]

    def add_to(self, programme: Programme) -> None:
        programme.put(self.need, self, 1)
        for other in self.others:
            programme.put(other, self, -1)


class Xor(ProgrammeLabel, frozen=True):
    """A column: the size of a message. Each block of receivers lacks one of its terms."""

    sender: int
    blocks: tuple[ServerSet, ...]

    @property
    def receivers(self) -> ServerSet:
        return sum(self.blocks)

    def needs(self) -> list[Need]:
        group = self.receivers | (1 << self.sender)
        return [Need(block, group ^ block) for block in self.blocks]


class RoomLeft(ProgrammeLabel, frozen=True):
    """A row: the room that a server has left. Its price is the server's rent."""

    server: int


class FunctionShare(ProgrammeLabel, frozen=True):
    """A column: the share of the functions that a server reduces."""

    server: int


class Lack(Struct, frozen=True, gc=False):
    """How much of a need arises from each unit of a column."""

    need: Need
    column: Hashable
    amount: Amount


class Offer(NamedTuple):
    """A holding's share of the input, and the sets of servers that may map it."""

    share: Amount
    mappers: Collection[ServerSet]


def best_one_shot(problem: Problem) -> Solution[Fraction] | None:
    """None if the programme is too large, or is not solved in time."""
    try:
        return one_shot_programme(problem).solve_exactly()
    except TooLarge:
        return None
    except Unsolved as error:
        notice(f"{error}: the best one-shot plan is not known")
        return None


def one_shot_programme(problem: Problem) -> Programme:
    """Its least cost is the least load of a one-shot XOR plan. Raises TooLarge past the limits."""
    if problem.storage is not None and problem.K > EXACT_SERVERS:
        raise TooLarge
    if count_needs(problem.placement, problem.reducing, EXACT_NEEDS) > EXACT_NEEDS:
        raise TooLarge
    programme = Programme()
    xors = meet(programme, add_placement(programme, problem), MOST_COLUMNS)
    programme.costs = dict.fromkeys(xors, 1)
    return programme


def count_needs(placed: Iterable[ServerSet], reducers: ServerSet, most: int) -> int:
    """The rows for these sets of mappers and one reducer a function, or any number above `most`."""
    seen: set[ServerSet] = set()
    count = 0
    for mappers in placed:
        if mappers in seen:
            continue
        if 2 ** mappers.bit_count() > most + 1:
            return most + 1
        for holders in subsets(mappers):
            if holders not in seen:
                seen.add(holders)
                count += (reducers & ~holders).bit_count()
        if count > most:
            break
    return count


# The placement, and what the reducers lack


def add_placement(programme: Programme, problem: Problem) -> list[Lack]:
    """Add the problem's placement, or the choice of one within its storage."""
    if problem.storage is None:
        offers = {}
        for mappers, share in problem.placement.items():
            offers[Holding(mappers)] = Offer(share, [mappers])
        return choosing_mappers(programme, offers, problem.reducers)
    anywhere = Holding(problem.everyone)
    options = list(subsets(problem.everyone))
    lacks = choosing_mappers(programme, {anywhere: Offer(1, options)}, problem.reducers)
    for mappers in options:
        for k in members(mappers):
            programme.put(RoomLeft(k), PlacedShare(anywhere, mappers), -1)
    for k, room in enumerate(problem.storage):
        programme.require(RoomLeft(k), -room)
    return lacks


def choosing_mappers(
    programme: Programme, offers: Mapping[Holding, Offer], reducers: Reducers
) -> list[Lack]:
    """Add the choice of each holding's mappers. The shares of the functions are fixed."""
    lacks = []
    for holding, offer in offers.items():
        programme.require(("input", holding), offer.share, exactly=True)
        for mappers in offer.mappers:
            column = PlacedShare(holding, mappers)
            programme.put(("input", holding), column, 1)
            for group, share in reducers.items():
                if wanters := group & ~mappers:
                    lacks.append(Lack(Need(wanters, mappers), column, share))
    return lacks


def choosing_shares(
    programme: Programme, placement: Mapping[ServerSet, Amount], given: Sequence[Amount | None]
) -> list[Lack]:
    """Add the choice of those shares that are not given. The placement is fixed."""
    share_out(programme, given)
    lacks = []
    for k, share in enumerate(given):
        for mappers, size in placement.items():
            if share != 0 and not has(mappers, k):
                lacks.append(Lack(Need(1 << k, mappers), FunctionShare(k), size))
    return lacks


def share_out(programme: Programme, given: Sequence[Amount | None]) -> None:
    """Add a column for each server's share of the functions."""
    programme.require("functions", 1, exactly=True)
    for k, share in enumerate(given):
        programme.put("functions", FunctionShare(k), 1)
        if share is not None:
            programme.ranges[FunctionShare(k)] = (share, share)


# The messages


def meet(programme: Programme, lacks: Sequence[Lack], most: int | None = None) -> list[Xor]:
    """Add the needs, and at most `most` columns of each kind that meet them, with no cost yet."""
    for lack in lacks:
        programme.put(lack.need, lack.column, -lack.amount)
    needs = {lack.need for lack in lacks}
    all_passes = _at_most(most, _all_passes(needs))
    for passed in sorted(all_passes, key=attrgetter("need.wanters", "need.holders")):
        passed.add_to(programme)
    xors = _at_most(most, _xors(needs))
    for xor in xors:
        for need in xor.needs():
            programme.put(need, xor, 1)
    return xors


def _at_most(most: int | None, columns: Iterator[Column]) -> list[Column]:
    first = list(islice(columns, most))
    if next(columns, None):
        raise TooLarge
    return first


def _all_passes(needs: set[Need]) -> Iterator[Passed]:
    """From these needs and those that they lead to, which are added to the set."""
    waiting = list(needs)
    while waiting:
        for passed in passes(waiting.pop()):
            yield passed
            for other in passed.others:
                if other not in needs:
                    needs.add(other)
                    waiting.append(other)


def passes(need: Need) -> Iterator[Passed]:
    """Each way to pass a need down, or to split it."""
    for holder in singles(need.holders):
        if holder != need.holders:
            yield Passed(need, (Need(need.wanters, need.holders ^ holder),))
    for some, rest in halves(need.wanters):
        yield Passed(need, (Need(some, need.holders), Need(rest, need.holders)))


def _xors(needs: set[Need]) -> Iterator[Xor]:
    """The messages for which every receiver has a need. A smaller group does for the others."""
    blocks: dict[ServerSet, list[ServerSet]] = defaultdict(list)
    for need in needs:
        blocks[need.wanters | need.holders].append(need.wanters)
    for group in sorted(blocks):
        own = sorted(blocks[group])
        idle = group & ~union(own)
        if idle.bit_count() > 1:  # a server that is in no block can only be the sender
            continue
        for sender in members(idle or group):
            for partition in _partitions(group ^ (1 << sender), own):
                yield Xor(sender, partition)


def _partitions(servers: ServerSet, blocks: Sequence[ServerSet]) -> Iterator[tuple[ServerSet, ...]]:
    """Each way to make up the servers from these blocks."""
    if not servers:
        yield ()
    first = servers & -servers  # the lowest, whose block comes first
    for block in blocks:
        if block & first and not block & ~servers:
            for rest in _partitions(servers ^ block, blocks):
                yield block, *rest
