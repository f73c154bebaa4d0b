"""Improve a plan by turns: the best mappers for its shares, then the best shares for its mappers.

Each turn is a linear programme. The two together are not, so the outcome depends on the start.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import numpy as np

from design.plan import Plan
from design.planner import programme as shuffles
from design.planner.costs import Floats, Usage, count_routes, senders_of
from design.planner.lanes import Multicasts, assemble, numbered
from design.planner.linear import Programme, Solution, Unsolved
from design.planner.programme import Lack, Offer, PlacedShare, Xor
from design.planner.search import GAP, MARGIN, Candidate, Search
from design.planner.sets import ServerSet, lowest, members, set_of, singles, subsets
from design.planner.uncoded import Amounts, RoughPlan, uncoded_plan, uncoded_usage, wrapped
from design.planner.workload import Holding, Stretch, rounded

MOST_TURNS = 3
MOST_NEEDS = 10_000
#: A programme is tried only if it should take 5 s at most, so one that takes this long is stuck.
PROGRAMME_SECONDS = 15.0
#: With more holders than this, an uncoded plan chooses among a few sets of them only.
FEW_HOLDERS = 4
#: Of the input: storage that a programme leaves free, if its solution did not fit once rounded.
HEADROOM = 1e-4
#: Of the mean value: no piece is cut for less.
SLACK = 0.005

SharesByMappers = Mapping[ServerSet, float]


class _Turn(NamedTuple):
    """The mappers that were chosen for some shares, and the time that they promise."""

    seconds: float
    placement: SharesByMappers


class Tuner(ABC):
    def __init__(self, search: Search, transport: str) -> None:
        self.search = search
        self.input = search.input
        self.transport = transport

    @abstractmethod
    def seconds(self, reducers: ServerSet) -> float:
        """Roughly what one programme takes."""

    @abstractmethod
    def options(self, holding: Holding, reducers: ServerSet) -> Collection[ServerSet]:
        """The sets of servers that may map a holding."""

    @abstractmethod
    def meet(self, programme: Programme, lacks: Sequence[Lack]) -> None:
        """Add the shuffle, with what each server sends and receives in it."""

    @abstractmethod
    def priced(
        self, batches: list[Stretch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        """The candidate for a solution."""

    def from_shares(self, counts: Sequence[int]) -> bool:
        """Offer each turn's plan. False if there was no time for any."""
        search = self.search
        everyone = self.input.everyone
        if not search.spend(self.seconds(_reducers(counts))):
            return False
        for _ in range(MOST_TURNS):
            found = self._choose_mappers(counts)
            if not found or None not in search.given or not search.spend(self.seconds(everyone)):
                break
            better = self._choose_shares(found.placement)
            if not better or better.cost * MARGIN > found.seconds:
                break
            counts = search.deal(self._each(better, "reduce"))
            if not search.spend(self.seconds(_reducers(counts))):
                break
        return True

    def _choose_mappers(self, counts: Sequence[int], headroom: float = 0) -> _Turn | None:
        total = self.input.size
        reducers = _reducers(counts)
        options = {
            h: Offer(n / total, self.options(h, reducers)) for h, n in self.input.holdings.items()
        }
        if not (found := self._with_options(options, counts, headroom)):
            return None
        batches = self.input.batches(self._stretches(found))
        placement: dict[ServerSet, float] = defaultdict(float)
        for size, mappers in batches:
            placement[mappers] += size / total
        if not self.input.splittable:  # whole files could not follow the solution closely
            options = {Holding(on): Offer(size, [on]) for on, size in placement.items()}
            if not (found := self._with_options(options, counts, headroom)):
                return None
        if not self.input.has_room_for(batches):
            return None if headroom else self._choose_mappers(counts, HEADROOM)
        self.search.offer(self.priced(batches, counts, found))
        return _Turn(found.cost, placement)

    def _with_options(
        self, offers: Mapping[Holding, Offer], counts: Sequence[int], headroom: float
    ) -> Solution[float] | None:
        shares = (np.array(counts) / sum(counts)).tolist()
        programme = Programme()
        lacks = shuffles.choosing_mappers(programme, offers, shuffles.one_reducer_each(shares))
        shuffles.share_out(programme, shares)
        for holding, offer in offers.items():
            for mappers in offer.mappers:
                for k in members(mappers):
                    programme.put(("mapped", k), PlacedShare(holding, mappers), -1)
        for k, room in enumerate(self.input.room):
            if room < self.input.size:
                programme.ranges["mapped", k] = (0, max(room / self.input.size - headroom, 0))
        return self._solve(programme, lacks)

    def _choose_shares(self, placement: SharesByMappers) -> Solution[float] | None:
        programme = Programme()
        lacks = shuffles.choosing_shares(programme, placement, self.search.given)
        for mappers, size in placement.items():
            for k in members(mappers):
                programme.require(("mapped", k), size)
        return self._solve(programme, lacks)

    def _solve(self, programme: Programme, lacks: Sequence[Lack]) -> Solution[float] | None:
        self.meet(programme, lacks)
        self.search.model.minimise_time(programme, self.transport)
        try:
            return programme.solve(PROGRAMME_SECONDS)
        except Unsolved:  # storage left no headroom, or time ran out; other candidates remain
            return None

    def _stretches(self, found: Solution[float]) -> dict[Holding, list[Stretch]]:
        chosen: dict[Holding, dict[ServerSet, float]] = defaultdict(dict)
        for placed, share in found.values_of(PlacedShare).items():
            chosen[placed.holding][placed.mappers] = share
        stretches = {}
        for holding, size in self.input.holdings.items():
            # A holding may be too small for the solver to see.
            own = chosen[holding] or {singles(holding.servers)[0]: 1}
            sizes = rounded(np.array([*own.values()]) / sum(own.values()), size)
            stretches[holding] = [Stretch(*pair) for pair in zip(sizes, own, strict=True)]
        return stretches

    def _each(self, found: Solution[float], column: str) -> Floats:
        return np.array([found.values.get((column, k), 0.0) for k in range(self.search.model.K)])

    def _mapped(self, batches: Sequence[Stretch]) -> Floats:
        return np.array([size / self.input.size for size in self.input.stored(batches)])


def _reducers(counts: Sequence[int]) -> ServerSet:
    return set_of(k for k, count in enumerate(counts) if count)


class UncodedTuner(Tuner):
    """With `start` None, each file is mapped once."""

    def __init__(self, search: Search, start: Amounts | None) -> None:
        super().__init__(search, search.transports[0])
        self._start = start

    def seconds(self, reducers: ServerSet) -> float:
        holders = sum(holding.servers.bit_count() for holding in self.input.holdings)
        options = holders * (1 if self._start is None else 3)
        size = options + 10 * self.search.model.K
        return 0.005 + 1e-5 * size * (1 + reducers.bit_count() / 3) + 1.5e-8 * size**2

    def options(self, holding: Holding, reducers: ServerSet) -> Collection[ServerSet]:
        alone = singles(holding.servers)
        if self._start is None or holding.once:
            return alone
        if len(alone) <= FEW_HOLDERS:
            return [*subsets(holding.servers)]
        started = (on for _, on in wrapped(self._start[holding], self.input.holdings[holding]))
        return sorted({*alone, *(one | holding.servers & reducers for one in alone), *started})

    def meet(self, programme: Programme, lacks: Sequence[Lack]) -> None:
        for lack in lacks:
            programme.put(("need", lack.need.holders), lack.column, -lack.amount)
            programme.put(("received", lowest(lack.need.wanters)), lack.column, -lack.amount)
        for mappers in sorted({lack.need.holders for lack in lacks}):
            for i in members(mappers):
                programme.put(("need", mappers), ("send", i, mappers), 1)
                programme.put(("sent", i), ("send", i, mappers), -1)

    def priced(
        self, batches: list[Stretch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        usage = uncoded_usage(
            self._mapped(batches), counts, self._each(found, "sent"), len(batches)
        )
        build = partial(uncoded_plan, self.search, batches, counts)
        return self.search.price(usage, self.transport, build)


def tune_uncoded(search: Search, starts: Sequence[RoughPlan], once: bool) -> None:
    """From the quickest start; and from equal shares, the first, unless the servers are alike."""
    quickest = min(starts, key=lambda start: start.candidate.seconds)
    capacities = search.model.capacities
    alike = capacities.max() <= GAP * capacities.min()
    chosen = [quickest]
    if not alike and quickest is not starts[0]:
        chosen.append(starts[0])
    for candidate, amounts in chosen:
        tuner = UncodedTuner(search, None if once else amounts)
        tuner.from_shares(search.deal(candidate.usage.reduced))


class CodedTuner(Tuner):
    @cached_property
    def _copied(self) -> list[ServerSet]:
        return [holding.servers for holding in self.input.holdings if not holding.once]

    def seconds(self, reducers: ServerSet) -> float:
        needs = shuffles.count_needs(self._copied, reducers, MOST_NEEDS)
        needs += self.search.model.K * reducers.bit_count()
        if needs > MOST_NEEDS:
            return inf
        size = needs * max(map(int.bit_count, self._copied))
        size += sum(1 << holders.bit_count() for holders in self._copied)
        return 0.005 + 5e-5 * size + 4e-9 * size**2

    def options(self, holding: Holding, reducers: ServerSet) -> Collection[ServerSet]:
        return singles(holding.servers) if holding.once else [*subsets(holding.servers)]

    def meet(self, programme: Programme, lacks: Sequence[Lack]) -> None:
        for xor in shuffles.meet(programme, lacks):
            for k, times in senders_of(xor.address, self.transport):
                programme.put(("sent", k), xor, -times)
            for k in members(xor.receivers):
                programme.put(("received", k), xor, -1)

    def priced(
        self, batches: list[Stretch], counts: Sequence[int], found: Solution[float]
    ) -> Candidate:
        sends = {xor.address: size for xor, size in found.values_of(Xor).items()}
        sent, received = self.search.model.traffic(sends, self.transport)
        gain = received.sum() / max(sum(sends.values()), 1e-12)
        # Wherever a piece ends in one lane, the other lanes are cut too.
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
        return self.search.price(usage, self.transport, partial(self._plan, batches, counts, found))

    def _plan(self, batches: list[Stretch], counts: Sequence[int], found: Solution[float]) -> Plan:
        # Lengths are rounded to whole units, of which even a small input must have many.
        grain = 1 + 10**6 * len(batches) // self.input.size
        fine = [Stretch(n * grain, on) for n, on in batches]
        total = self.input.size * grain
        multicasts = Multicasts(fine, numbered(counts), int(SLACK * total / len(batches)))
        multicasts.follow(found, total * sum(counts))
        names = self.search.names
        return assemble(names, multicasts.functions, batches, multicasts.messages(names))
