"""The best one-shot XOR shuffle, in which a receiver gets each piece from a single message.

It is a linear programme. `add_placement` adds who maps what, and `add_messages` the shuffle.

A *demand* (k, A) is what reducer k lacks of the input that the servers A all map. It is met by a
message from any member of A to k and the rest of A. Or the demand for A less one member is
substituted for it, as if that one had not mapped the input:

    input mapped by {a,b,c} ──► demand (k, abc) ──► messages a→bck, b→ack, c→abk
                                    │
    input mapped by {a,b} ────► demand (k, ab) ───► messages a→bk, b→ak
                                    │
                                demand (k, a) ────► message a→k

One message meets a demand of each receiver at once, up to its own size. Substitution keeps the
programme at K·2ᴷ rows, with no column for each pair of a placement and a message.

Where several reducers want the same values, k is a set of them, whose demand may be split in two.
A message's receivers are then divided into sets, and each of its terms is wanted by one set.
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

#: The most demands for which the programme is solved. Eight servers never have more.
EXACT_DEMANDS = 2_400
#: The most columns of `Substitution`, and of `Xor`. Eight servers with any reducers are within it.
MOST_COLUMNS = 60_000

#: The share of the functions that each set of servers reduces.
Reducers = Mapping[ServerSet, Amount]
Column = TypeVar("Column")


class Demand(ProgrammeLabel, frozen=True):
    """A row: values that all the `wanters` lack, and all the `holders` have."""

    wanters: ServerSet
    holders: ServerSet


class PlacedShare(ProgrammeLabel, frozen=True):
    """A column: the share of the input that lies at this location, and has these mappers."""

    location: Location
    mappers: ServerSet


class Substitution(ProgrammeLabel, frozen=True):
    """A column: an amount of a demand that is met by meeting each of some others."""

    demand: Demand
    others: tuple[Demand, ...]

    def add_to(self, programme: Programme) -> None:
        programme.put(self.demand, self, 1)
        for other in self.others:
            programme.put(other, self, -1)


class Xor(ProgrammeLabel, frozen=True):
    """A column: the size of a message. Each of the `wanter_sets` lacks one of its terms."""

    sender: int
    wanter_sets: tuple[ServerSet, ...]

    @property
    def receivers(self) -> ServerSet:
        return sum(self.wanter_sets)

    def demands(self) -> list[Demand]:
        group = self.receivers | (1 << self.sender)
        return [Demand(wanters, group ^ wanters) for wanters in self.wanter_sets]


class StorageLeft(ProgrammeLabel, frozen=True):
    """A row: the storage that a server has to spare."""

    server: int


class FunctionShare(ProgrammeLabel, frozen=True):
    """A column: the share of the functions that a server reduces."""

    server: int


class DemandSource(Struct, frozen=True, gc=False):
    """A column that gives rise to a demand, and how much for each of its units."""

    demand: Demand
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
    if count_demands(problem.placement, problem.reducing, EXACT_DEMANDS) > EXACT_DEMANDS:
        raise TooLarge
    programme = Programme()
    xors = add_messages(programme, add_placement(programme, problem), MOST_COLUMNS)
    programme.costs = dict.fromkeys(xors, 1)
    return programme


def count_demands(placed: Iterable[ServerSet], reducers: ServerSet, most: int) -> int:
    """How many demands these sets of mappers lead to. The count stops once it passes `most`."""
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


def add_placement(programme: Programme, problem: Problem) -> list[DemandSource]:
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
) -> list[DemandSource]:
    """Add the choice of each location's mappers. The shares of the functions are fixed."""
    sources = []
    for location, options in choices.items():
        programme.require(("input", location), options.share, exactly=True)
        for mappers in options.mappers:
            column = PlacedShare(location, mappers)
            programme.put(("input", location), column, 1)
            for group, share in reducers.items():
                if wanters := group & ~mappers:
                    sources.append(DemandSource(Demand(wanters, mappers), column, share))
    return sources


def add_share_choice(
    programme: Programme, placement: Mapping[ServerSet, Amount], fixed: Sequence[Amount | None]
) -> list[DemandSource]:
    """Add the choice of the functions' shares that are not fixed. The placement is fixed."""
    add_function_shares(programme, fixed)
    sources = []
    for k, share in enumerate(fixed):
        for mappers, size in placement.items():
            if share != 0 and not has(mappers, k):
                sources.append(DemandSource(Demand(1 << k, mappers), FunctionShare(k), size))
    return sources


def add_function_shares(programme: Programme, fixed: Sequence[Amount | None]) -> None:
    programme.require("functions", 1, exactly=True)
    for k, share in enumerate(fixed):
        programme.put("functions", FunctionShare(k), 1)
        if share is not None:
            programme.ranges[FunctionShare(k)] = (share, share)


# The messages


def add_messages(
    programme: Programme, sources: Sequence[DemandSource], most: int | None = None
) -> list[Xor]:
    """Add the demands, and the columns that meet them. Raises TooLarge past `most` of one kind."""
    for source in sources:
        programme.put(source.demand, source.column, -source.amount)
    demands = {source.demand for source in sources}
    columns = _at_most(most, _all_substitutions(demands))
    for substitution in sorted(columns, key=attrgetter("demand.wanters", "demand.holders")):
        substitution.add_to(programme)
    xors = _at_most(most, _xors(demands))
    for xor in xors:
        for demand in xor.demands():
            programme.put(demand, xor, 1)
    return xors


def _at_most(most: int | None, columns: Iterator[Column]) -> list[Column]:
    first = list(islice(columns, most))
    if next(columns, None):
        raise TooLarge
    return first


def _all_substitutions(demands: set[Demand]) -> Iterator[Substitution]:
    """All substitutions for these demands, and for those that they lead to, which join the set."""
    waiting = list(demands)
    while waiting:
        for substitution in substitutions(waiting.pop()):
            yield substitution
            for other in substitution.others:
                if other not in demands:
                    demands.add(other)
                    waiting.append(other)


def substitutions(demand: Demand) -> Iterator[Substitution]:
    """Each way to replace a demand: by one with a holder less, or by two that share its wanters."""
    for holder in singles(demand.holders):
        if holder != demand.holders:
            yield Substitution(demand, (Demand(demand.wanters, demand.holders ^ holder),))
    for some, rest in halves(demand.wanters):
        yield Substitution(demand, (Demand(some, demand.holders), Demand(rest, demand.holders)))


def _xors(demands: set[Demand]) -> Iterator[Xor]:
    """The messages in which every receiver has a demand. Others do no more than a smaller one."""
    wanter_sets: dict[ServerSet, list[ServerSet]] = defaultdict(list)
    for demand in demands:
        wanter_sets[demand.wanters | demand.holders].append(demand.wanters)
    for group in sorted(wanter_sets):
        own = sorted(wanter_sets[group])
        idle = group & ~union(own)
        if idle.bit_count() > 1:  # a server that is in no such set can only be the sender
            continue
        for sender in members(idle or group):
            for partition in _partitions(group ^ (1 << sender), own):
                yield Xor(sender, partition)


def _partitions(
    servers: ServerSet, wanter_sets: Sequence[ServerSet]
) -> Iterator[tuple[ServerSet, ...]]:
    """Each way to make up the servers from these sets."""
    if not servers:
        yield ()
    first = servers & -servers  # the lowest, whose set comes first
    for wanters in wanter_sets:
        if wanters & first and not wanters & ~servers:
            for rest in _partitions(servers ^ wanters, wanter_sets):
                yield wanters, *rest
