"""Improve a plan by alternating: the best mappers for its reducers, then reducers for those.

Each step is a linear programme. The two together are not, so the outcome depends on the start.
`one_shot` adds the placement to a programme, a `Tuner` the messages, and `_minimise_time` the cost.
For each server k, ("mapped", k), ("sent", k) and ("received", k) each name a row and a column. The
row is the column less all such work that k is given, so the column is at least that work.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import numpy as np

from design.plan import Plan
from design.planner import one_shot
from design.planner.bitsets import ServerSet, lowest, members, nonzero, singles, subsets
from design.planner.costs import Model
from design.planner.linear import Programme, Solution, Unsolved
from design.planner.messages import one_shot_messages
from design.planner.one_shot import DemandSource, FunctionShare, MapperOptions, PlacedShare, Xor
from design.planner.placement import (
    NumericBatch,
    NumericPlan,
    number_functions,
    rounded,
    wrap_around,
)
from design.planner.search import MARGIN, Candidate, Search
from design.planner.uncoded import Amounts, uncoded_plan, uncoded_usage
from design.planner.usage import Floats, Route, Usage, count_routes, senders_of, traffic
from design.planner.workload import Location

MOST_ITERATIONS = 3
MOST_DEMANDS = 10_000
#: A programme is tried only if it should take 5 s at most, so one that takes this long is stuck.
PROGRAMME_SECONDS = 15.0
#: With more holders than this, an uncoded plan chooses among a few sets of them only.
FEW_HOLDERS = 4
#: The share of the input for which storage is left free, if a solution did not fit once rounded.
HEADROOM = 1e-4
#: No piece is cut off a value that is less than this share of the mean value.
SMALLEST_CUT = 0.005
#: A programme cannot count rounds, and takes there to be this many.
TYPICAL_ROUNDS = 6
#: The weight of all servers' work, so that of equally quick plans the one that does least wins.
TIE_BREAK = 0.01

#: The share of the input that each set of servers maps.
SharesByMappers = Mapping[ServerSet, float]
#: A sum in a programme: the coefficient of each column.
WeightedSum = Mapping[Hashable, float]


class _Iteration(NamedTuple):
    """The mappers that were chosen for some shares, and the time that they promise."""

    seconds: float
    placement: SharesByMappers


class Tuner(ABC):
    """Runs the iterations. A subclass says how values are sent: uncoded, or coded."""

    def __init__(self, search: Search, transport: str) -> None:
        self.search = search
        self.input = search.input
        self.transport = transport

    @abstractmethod
    def seconds_to_solve(self, reducers: ServerSet) -> float:
        """Roughly what one programme takes, by a formula that was fitted to its size."""

    @abstractmethod
    def options(self, location: Location, reducers: ServerSet) -> Collection[ServerSet]:
        """The sets of servers that may map the input at a location."""

    @abstractmethod
    def add_messages(self, programme: Programme, sources: Sequence[DemandSource]) -> None:
        """Add the shuffle, with what each server sends and receives in it."""

    @abstractmethod
    def candidate(
        self, batches: list[NumericBatch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        """The candidate for a solution."""

    def tune(self, counts: Sequence[int]) -> bool:
        """Offer each iteration's plan to the search. False if there was no time for any."""
        if not self._has_time_for(nonzero(counts)):
            return False
        can_change_shares = None in self.search.fixed_shares
        for _ in range(MOST_ITERATIONS):
            iteration = self._choose_mappers(counts)
            if (
                not iteration
                or not can_change_shares
                or not self._has_time_for(self.input.everyone)
            ):
                break
            better = self._choose_shares(iteration.placement)
            if not better or better.cost * MARGIN > iteration.seconds:
                break
            shares = [better.values.get(FunctionShare(k), 0.0) for k in range(len(counts))]
            counts = self.search.function_counts(shares)
            if not self._has_time_for(nonzero(counts)):
                break
        return True

    def _has_time_for(self, reducers: ServerSet) -> bool:
        return self.search.spend(self.seconds_to_solve(reducers))

    def _choose_mappers(self, counts: Sequence[int], headroom: float = 0) -> _Iteration | None:
        total = self.input.size
        reducers = nonzero(counts)
        choices = {}
        for location, size in self.input.size_at.items():
            choices[location] = MapperOptions(size / total, self.options(location, reducers))
        found = self._choose_among(choices, counts, headroom)
        if not found:
            return None

        batches = self.input.batches(self._wanted_batches(found))
        placement: dict[ServerSet, float] = defaultdict(float)
        for size, mappers in batches:
            placement[mappers] += size / total
        if not self.input.splittable:  # whole files could not follow the solution closely
            as_cut = {Location(on): MapperOptions(share, [on]) for on, share in placement.items()}
            found = self._choose_among(as_cut, counts, headroom)
            if not found:
                return None
        if not self.input.has_room_for(batches):
            return None if headroom else self._choose_mappers(counts, HEADROOM)
        self.search.offer(self.candidate(batches, counts, found))
        return _Iteration(found.cost, placement)

    def _choose_among(
        self, choices: Mapping[Location, MapperOptions], counts: Sequence[int], headroom: float
    ) -> Solution[float] | None:
        shares = (np.array(counts) / sum(counts)).tolist()
        reducers = {1 << k: share for k, share in enumerate(shares) if share}
        programme = Programme()
        sources = one_shot.add_mapper_choice(programme, choices, reducers)
        one_shot.add_function_shares(programme, shares)
        for location, options in choices.items():
            for mappers in options.mappers:
                for k in members(mappers):
                    programme.put(("mapped", k), PlacedShare(location, mappers), -1)
        for k, room in enumerate(self.input.room):
            if room < self.input.size:
                programme.ranges["mapped", k] = (0, max(room / self.input.size - headroom, 0))
        return self._solve(programme, sources)

    def _choose_shares(self, placement: SharesByMappers) -> Solution[float] | None:
        programme = Programme()
        sources = one_shot.add_share_choice(programme, placement, self.search.fixed_shares)
        for mappers, size in placement.items():
            for k in members(mappers):
                programme.require(("mapped", k), size)
        return self._solve(programme, sources)

    def _solve(
        self, programme: Programme, sources: Sequence[DemandSource]
    ) -> Solution[float] | None:
        self.add_messages(programme, sources)
        _minimise_time(programme, self.search.model, self.transport)
        try:
            return programme.solve(PROGRAMME_SECONDS)
        except Unsolved:  # storage left no headroom, or time ran out; other candidates remain
            return None

    def _wanted_batches(self, found: Solution[float]) -> dict[Location, list[NumericBatch]]:
        """The solution's shares of each location, in whole units."""
        chosen: dict[Location, dict[ServerSet, float]] = defaultdict(dict)
        for placed, share in found.values_of(PlacedShare).items():
            chosen[placed.location][placed.mappers] = share
        batches = {}
        for location, size in self.input.size_at.items():
            # A location may have too little for the solver to see.
            own = chosen[location] or {singles(location.servers)[0]: 1}
            sizes = rounded(np.array([*own.values()]) / sum(own.values()), size)
            batches[location] = list(map(NumericBatch, sizes, own))
        return batches

    def _mapped(self, batches: Sequence[NumericBatch]) -> Floats:
        return np.array([size / self.input.size for size in self.input.mapped(batches)])


class UncodedTuner(Tuner):
    """`start` is a plan by rule of thumb. If it is None, each file is mapped once."""

    def __init__(self, search: Search, start: Amounts | None) -> None:
        super().__init__(search, search.transports[0])
        self._start = start

    def seconds_to_solve(self, reducers: ServerSet) -> float:
        holders = sum(location.servers.bit_count() for location in self.input.size_at)
        options = holders * (1 if self._start is None else 3)
        size = options + 10 * self.search.model.K
        return 0.005 + 1e-5 * size * (1 + reducers.bit_count() / 3) + 1.5e-8 * size**2

    def options(self, location: Location, reducers: ServerSet) -> Collection[ServerSet]:
        alone = singles(location.servers)
        if self._start is None or location.remote:
            return alone
        if len(alone) <= FEW_HOLDERS:
            return [*subsets(location.servers)]
        reducing_holders = location.servers & reducers
        with_reducers = [server | reducing_holders for server in alone]
        started = wrap_around(self._start[location], self.input.size_at[location])
        return sorted({*alone, *with_reducers, *(batch.mappers for batch in started)})

    def add_messages(self, programme: Programme, sources: Sequence[DemandSource]) -> None:
        """Who wants a value does not matter to its senders, so a demand is only a set of them."""
        for source in sources:
            programme.put(("demand", source.demand.holders), source.column, -source.amount)
            programme.put(
                ("received", lowest(source.demand.wanters)), source.column, -source.amount
            )
        for mappers in sorted({source.demand.holders for source in sources}):
            for k in members(mappers):
                programme.put(("demand", mappers), ("send", k, mappers), 1)
                programme.put(("sent", k), ("send", k, mappers), -1)

    def candidate(
        self, batches: list[NumericBatch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        sent = np.array([found.values.get(("sent", k), 0.0) for k in range(len(counts))])
        usage = uncoded_usage(self._mapped(batches), counts, sent, len(batches))
        build = partial(uncoded_plan, self.search, batches, counts)
        return Candidate(self.search.model, usage, self.transport, build)


class CodedTuner(Tuner):
    @cached_property
    def _copied(self) -> list[ServerSet]:
        """The holders of the input that may be mapped more than once."""
        return [location.servers for location in self.input.size_at if not location.remote]

    def seconds_to_solve(self, reducers: ServerSet) -> float:
        demands = one_shot.count_demands(self._copied, reducers, MOST_DEMANDS)
        demands += self.search.model.K * reducers.bit_count()
        if demands > MOST_DEMANDS:
            return inf
        size = demands * max(map(int.bit_count, self._copied))
        size += sum(1 << holders.bit_count() for holders in self._copied)
        return 0.005 + 5e-5 * size + 4e-9 * size**2

    def options(self, location: Location, reducers: ServerSet) -> Collection[ServerSet]:
        return singles(location.servers) if location.remote else [*subsets(location.servers)]

    def add_messages(self, programme: Programme, sources: Sequence[DemandSource]) -> None:
        for xor in one_shot.add_messages(programme, sources):
            for k, times in senders_of(Route(xor.sender, xor.receivers), self.transport):
                programme.put(("sent", k), xor, -times)
            for k in members(xor.receivers):
                programme.put(("received", k), xor, -1)

    def candidate(
        self, batches: list[NumericBatch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        sends = {}
        for xor, size in found.values_of(Xor).items():
            sends[Route(xor.sender, xor.receivers)] = size
        sent, received = traffic(sends, len(counts), self.transport)
        gain = received.sum() / max(sum(sends.values()), 1e-12)
        # A message has `gain` terms, and all are cut wherever one of them ends: see `messages`.
        terms = gain * (len(batches) * sum(counts) * received.sum() + len(sends))
        usage = Usage(
            mapped=self._mapped(batches),
            reduced=np.array(counts) / sum(counts),
            sent=sent,
            received=received,
            functions=sum(counts),
            batches=len(batches),
            terms=terms,
            uses=terms * (gain + 1),
            routes=count_routes(sends),
        )
        build = partial(self._plan, batches, counts, found)
        return Candidate(self.search.model, usage, self.transport, build)

    def _plan(
        self, batches: list[NumericBatch], counts: Sequence[int], found: Solution[float]
    ) -> Plan:
        numeric = NumericPlan(self.search.names, number_functions(counts), batches)
        # Lengths are rounded to whole units, of which even a small input must have many.
        fine = numeric.finer(1 + 10**6 * len(batches) // numeric.size)
        too_small = int(SMALLEST_CUT * fine.size / len(batches))
        return numeric.plan(one_shot_messages(fine, found, too_small))


# The linear part of `Model.predict`, as a programme's cost


def _minimise_time(programme: Programme, model: Model, transport: str) -> None:
    """Add columns for the seconds of "mapping", the "network" and "reducing", and their costs."""
    link = model.link_seconds(transport)
    mapping: list[WeightedSum] = []
    reducing: list[WeightedSum] = []
    for k in range(model.K):
        mapped = ("mapped", k)
        sent = ("sent", k)
        received = ("received", k)
        for name in mapped, sent, received:  # add each column to the row of its name
            programme.put(name, name, 1)
        for name in sent, received:
            _at_least(programme, "network", {name: link[k]}, row=("link", name))
        reducing.append(_reducing_seconds(programme, model, k))
        work: WeightedSum = {
            mapped: model.mapping[k],
            sent: model.value_bytes * model.costs.sent,
            received: model.value_bytes * model.costs.received,
        }
        mapping.append(work)
        for column, seconds in work.items():
            programme.costs[column] = TIE_BREAK * seconds / model.K
    medium = model.medium_seconds(transport)
    _at_least(programme, "network", {("sent", k): medium for k in range(model.K)}, row="medium")
    _add_elapsed(programme, model, "mapping", mapping)
    _add_elapsed(programme, model, "reducing", reducing)
    # The longer of the two sets the pace and counts in full. The other counts for one round.
    for part in "mapping", "network":
        _at_least(programme, "pace", {part: 1}, row=("pace", part))
        programme.costs[part] = 1 / TYPICAL_ROUNDS
    programme.costs["pace"] = 1 - 1 / TYPICAL_ROUNDS
    programme.costs["reducing"] = 1


def _reducing_seconds(programme: Programme, model: Model, k: int) -> WeightedSum:
    """With a column for what server k spills, if it can run out of memory."""
    seconds: dict[Hashable, float] = {FunctionShare(k): model.reducing[k]}
    if model.memory_for_values[k] < model.value_bytes:
        _at_least(programme, ("spilled", k), {FunctionShare(k): 1}, row=("memory", k))
        programme.require(("memory", k), -model.memory_for_values[k] / model.value_bytes)
        seconds["spilled", k] = model.value_bytes * model.costs.spilled
    return seconds


def _add_elapsed(
    programme: Programme, model: Model, part: str, work: Sequence[WeightedSum]
) -> None:
    """Make the column `part` at least `Machines.elapsed` of this work, if no server is idle."""
    machines = model.machines
    if_lent = (part, "lent")
    if_split = (part, "split")
    by_machine: dict[int, dict[Hashable, float]] = defaultdict(dict)
    for k, own in enumerate(work):
        machine = machines.of_server[k]
        on_its_split = {}
        for column, seconds in own.items():
            by_machine[machine][column] = seconds / machines.cores[machine]
            on_its_split[column] = seconds * machines.servers_per_core[k]
        _at_least(programme, if_lent, own, row=(if_lent, k))
        _at_least(programme, if_split, on_its_split, row=(if_split, k))
    for machine, joint in by_machine.items():
        _at_least(programme, if_lent, joint, row=(part, "machine", machine))
    core_contention = model.costs.core_contention
    _at_least(programme, part, {if_lent: 1 - core_contention, if_split: core_contention}, row=part)


def _at_least(programme: Programme, column: Hashable, sum_of: WeightedSum, row: Hashable) -> None:
    """Add a row that says: the column is at least the sum."""
    programme.put(row, column, 1)
    for name, coefficient in sum_of.items():
        programme.put(row, name, -coefficient)
