"""The best one-shot XOR shuffle, in which a receiver gets each piece from a single message.

It is a linear programme. `add_placement` adds who maps what, and `add_messages` the shuffle.

A *need* (k, A) is what reducer k lacks of the input that the servers A all map. It is met by a
message from any member of A to k and the rest of A. Or it is *passed down* to A less one member,
as if that one had not mapped it:

    input mapped by {a,b,c} ──► need (k, abc) ──► messages a→bck, b→ack, c→abk
                                    │ down
    input mapped by {a,b} ────► need (k, ab) ───► messages a→bk, b→ak
                                    │ down
                                need (k, a) ────► message a→k

One message meets a need of each receiver at once, up to its own size. Passing down keeps the
programme at K·2ᴷ rows, with no column for each pair of a placement and a message.

Where several reducers want the same values, k is a set of them, whose need may be split in two.
A message's receivers then fall into *blocks*, and each of its terms serves one block.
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
from design.planner.workload import Location

#: The most needs for which the programme is solved. Eight servers never have more.
EXACT_NEEDS = 2_400
#: The most columns of `Passed`, and of `Xor`. Eight servers with any reducers are within it.
MOST_COLUMNS = 60_000

#: The share of the functions that each set of servers reduces.
Reducers = Mapping[ServerSet, Amount]
Column = TypeVar("Column")


class Need(ProgrammeLabel, frozen=True):
    """A row: values that all the `wanters` lack, and all the `holders` have."""

    wanters: ServerSet
    holders: ServerSet


class PlacedShare(ProgrammeLabel, frozen=True):
    """A column: the share of the input that lies at this location, and has these mappers."""

    location: Location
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


class StorageLeft(ProgrammeLabel, frozen=True):
    """A row: the storage that a server has to spare."""

    server: int


class FunctionShare(ProgrammeLabel, frozen=True):
    """A column: the share of the functions that a server reduces."""

    server: int


class NeedSource(Struct, frozen=True, gc=False):
    """A column that gives rise to a need, and how much for each of its units."""

    need: Need
    column: Hashable
    amount: Amount


class MapperOptions(NamedTuple):
    """A location's share of the input, and the sets of servers that may map it."""

    share: Amount
    mappers: Collection[ServerSet]


def best_one_shot(problem: Problem) -> Solution[Fraction] | None:
    """The exact optimum. None if the programme is too large, or is not solved in time."""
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
    xors = add_messages(programme, add_placement(programme, problem), MOST_COLUMNS)
    programme.costs = dict.fromkeys(xors, 1)
    return programme


def count_needs(placed: Iterable[ServerSet], reducers: ServerSet, most: int) -> int:
    """How many needs these sets of mappers lead to. The count stops once it passes `most`."""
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


def add_placement(programme: Programme, problem: Problem) -> list[NeedSource]:
    """Add the problem's placement, or the choice of one within its storage."""
    if problem.storage is None:
        choices = {}
        for mappers, share in problem.placement.items():
            choices[Location(mappers)] = MapperOptions(share, [mappers])
        return add_mapper_choice(programme, choices, problem.reducers)
    anywhere = Location(problem.everyone)
    any_mappers = list(subsets(problem.everyone))
    choices = {anywhere: MapperOptions(1, any_mappers)}
    sources = add_mapper_choice(programme, choices, problem.reducers)
    for mappers in any_mappers:
        for k in members(mappers):
            programme.put(StorageLeft(k), PlacedShare(anywhere, mappers), -1)
    for k, room in enumerate(problem.storage):
        programme.require(StorageLeft(k), -room)
    return sources


def add_mapper_choice(
    programme: Programme, choices: Mapping[Location, MapperOptions], reducers: Reducers
) -> list[NeedSource]:
    """Add the choice of each location's mappers. The shares of the functions are fixed."""
    sources = []
    for location, options in choices.items():
        programme.require(("input", location), options.share, exactly=True)
        for mappers in options.mappers:
            column = PlacedShare(location, mappers)
            programme.put(("input", location), column, 1)
            for group, share in reducers.items():
                if wanters := group & ~mappers:
                    sources.append(NeedSource(Need(wanters, mappers), column, share))
    return sources


def add_share_choice(
    programme: Programme, placement: Mapping[ServerSet, Amount], fixed: Sequence[Amount | None]
) -> list[NeedSource]:
    """Add the choice of the functions' shares that are not fixed. The placement is fixed."""
    add_function_shares(programme, fixed)
    sources = []
    for k, share in enumerate(fixed):
        for mappers, size in placement.items():
            if share != 0 and not has(mappers, k):
                sources.append(NeedSource(Need(1 << k, mappers), FunctionShare(k), size))
    return sources


def add_function_shares(programme: Programme, fixed: Sequence[Amount | None]) -> None:
    programme.require("functions", 1, exactly=True)
    for k, share in enumerate(fixed):
        programme.put("functions", FunctionShare(k), 1)
        if share is not None:
            programme.ranges[FunctionShare(k)] = (share, share)


# The messages


def add_messages(
    programme: Programme, sources: Sequence[NeedSource], most: int | None = None
) -> list[Xor]:
    """Add the needs, and the columns that meet them. Raises TooLarge past `most` of one kind."""
    for source in sources:
        programme.put(source.need, source.column, -source.amount)
    needs = {source.need for source in sources}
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
    """All ways to pass these needs on, and those that they lead to, which join the set."""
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
    """The messages in which every receiver has a need. Others do no more than a smaller one."""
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
