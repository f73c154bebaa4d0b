"""Nested cuts: a linear programme whose every solution is a bound on the load of any shuffle.

R(S, k) is the entropy of what server k sends, given the earlier messages and all that the servers
outside S hold or want. A *rule* says that some R add up to at least some others plus a constant.
verify/kernel/bounds.py states and proves the three rules, and shares no code with this.

The programme weights the rules so that, net, their sum has each R(everyone, k) at most once on the
left, and no other R. Those add up to at most L, so the weighted constants are a bound. For a
storage, the constants are taken at the set of mappers where they are least, and each server's limit
enters by a Lagrange multiplier, which a certificate calls its *rent*.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cache
from math import inf, lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from design.planner.bitsets import ServerSet, members, singles, subsets
from design.planner.linear import Programme, ProgrammeLabel
from design.planner.placement import EXACT_SERVERS, Problem

#: Past `EXACT_SERVERS`, only some sets S are used. The most servers, for a placement or a storage.
RESTRICTED_SERVERS = 40
RESTRICTED_STORAGE_SERVERS = 12
#: Those sets have this many members in all, at most.
MOST_ROWS = 900
MOST_STORAGE_ROWS = 300
#: A limit on the sets of mappers, times the sets of several reducers, times the sets S.
MOST_WORK = 2_000_000
#: The sets start as so many chains, and grow so many times.
CHAINS = 3
GROWTHS = 10
#: From each set in use, so many paths lead down, and so many sets are picked from each path.
PATHS = 2
PICKS = 4
#: Of arithmetic, in all of that search. A call to numpy counts as `CALL` of them.
MOST_STEPS = 10**9
CALL = 10**5

_FloatArray = NDArray[np.float64]


class RuleColumn(ProgrammeLabel, frozen=True):
    #: The left side is R(servers, k), summed over the senders k.
    servers: ServerSet
    senders: ServerSet
    #: The right side has R(within, k) for the same senders, unless this is empty.
    within: ServerSet


class CutColumn(RuleColumn, frozen=True):
    """The servers that are not senders must decode what only the senders hold."""


class CountColumn(RuleColumn, frozen=True):
    """The counting bound, on the values that only these servers hold or want."""


class FallColumn(RuleColumn, frozen=True):
    """R(servers, k) is at least R(within, k): to be given more cannot raise an entropy."""


class Entropy(ProgrammeLabel, frozen=True):
    """A row: how often R(servers, sender) is on the right of the rules, less on the left."""

    servers: ServerSet
    sender: int


class Rent(ProgrammeLabel, frozen=True):
    """A column: what a server is charged for mapping all of the input."""

    server: int


def cuts_programme(problem: Problem) -> Programme:
    """Its least cost is the bound, negated. Ask `is_small_enough` first."""
    return _weights_programme(problem, _sets_for(problem))


def _weights_programme(problem: Problem, family: Collection[ServerSet]) -> Programme:
    """The programme for the rules among this family of sets."""
    programme = Programme()
    constants = RuleConstants(problem)
    for k in range(problem.K):
        programme.require(Entropy(problem.everyone, k), -1)
    for rule in _rules_among(family):
        for k in members(rule.senders):
            programme.put(Entropy(rule.servers, k), rule, -1)
            if rule.within in family:
                programme.put(Entropy(rule.within, k), rule, 1)
        if problem.storage is None:
            programme.costs[rule] = -constants.with_placement(rule)
        else:
            for mappers, constant in constants.by_mappers(rule).items():
                programme.put(("mappers", mappers), rule, constant)
    if problem.storage is not None:
        for mappers in subsets(problem.everyone):
            programme.put(("mappers", mappers), "cheapest", -1)
            for k in members(mappers):
                programme.put(("mappers", mappers), Rent(k), 1)
        programme.costs["cheapest"] = -1
        for k, room in enumerate(problem.storage):
            programme.costs[Rent(k)] = room
    return programme


def _rules_among(family: Collection[ServerSet]) -> Iterator[RuleColumn]:
    """The rules that lead from these sets to each other, or by one server out of the family."""
    for servers in family:
        yield CountColumn(servers, servers, 0)
        for gone in singles(servers):
            rest = servers ^ gone
            if rest in family:
                for sender in singles(rest):
                    yield FallColumn(servers, sender, rest)
            elif rest:
                yield CutColumn(servers, rest, rest)
        for senders in family:
            if senders != servers and not senders & ~servers:
                yield CutColumn(servers, senders, senders)


class _Shares:
    """Shares by set of servers, as whole numbers, which add up many times quicker."""

    def __init__(self, shares: Mapping[ServerSet, Fraction | int]) -> None:
        self.unit = lcm(*(share.denominator for share in shares.values()))
        self.amounts = {servers: int(share * self.unit) for servers, share in shares.items()}
        #: The amounts of all the sets that lie within some servers.
        self.inside = cache(self._inside)

    def _inside(self, servers: ServerSet) -> int:
        return sum([amount for on, amount in self.amounts.items() if not on & ~servers])


class RuleConstants:
    """The rules' constants, as shares of all values."""

    def __init__(self, problem: Problem) -> None:
        self._functions = _Shares(problem.reducers)
        self._input = _Shares(problem.placement)
        # The amounts of the functions that have one reducer, and of those that have several.
        amounts = self._functions.amounts.items()
        self._alone = _Shares({group: n for group, n in amounts if group.bit_count() == 1})
        self._several = {group: n for group, n in amounts if group.bit_count() > 1}

    def decoded(self, cut: CutColumn) -> Fraction:
        """The share of the functions with all reducers among the servers, but not all senders."""
        inside = self._functions.inside
        return Fraction(inside(cut.servers) - inside(cut.senders), self._functions.unit)

    def with_placement(self, rule: RuleColumn) -> Fraction:
        if isinstance(rule, CutColumn):
            return self.decoded(rule) * Fraction(self._input.inside(rule.senders), self._input.unit)
        if isinstance(rule, CountColumn):
            return self._counted(rule.servers, self._input.amounts) / self._input.unit
        return Fraction()

    def by_mappers(self, rule: RuleColumn) -> dict[ServerSet, Fraction]:
        """The constant if all of the input had these mappers, for each set that gives one."""
        if isinstance(rule, CutColumn) and (decoded := self.decoded(rule)):
            return dict.fromkeys(subsets(rule.senders), decoded)
        if isinstance(rule, CountColumn):
            constants = {on: self._counted(rule.servers, {on: 1}) for on in subsets(rule.servers)}
            return {on: constant for on, constant in constants.items() if constant}
        return {}

    def _counted(self, servers: ServerSet, placement: Mapping[ServerSet, int]) -> Fraction:
        """Σ size·d/(t + d − 1) over the values that t of the servers hold and d of them want."""
        several = {group: n for group, n in self._several.items() if not group & ~servers}
        alone = self._alone.inside
        by_denominator: Counter[int] = Counter()
        for mappers, size in placement.items():
            if not mappers & ~servers:
                t = mappers.bit_count()
                by_denominator[t] += size * (alone(servers) - alone(mappers))
                for group, n in several.items():
                    if d := (group & ~mappers).bit_count():
                        by_denominator[t + d - 1] += size * n * d
        unit = self._functions.unit
        total = Fraction()
        for denominator, numerator in by_denominator.items():
            total += Fraction(numerator, denominator * unit)
        return total


# The sets S that the rules may use: all of them, or for many servers some, by column generation.
#
# They start as chains, each of which drops the server that lacks most, again and again. In the
# programme's solution, a row's price is the least that its R can be by the rules so far. A set is
# added if a cut to it would show an R to be higher.


def is_small_enough(problem: Problem) -> bool:
    if problem.storage is not None:
        return problem.K <= RESTRICTED_STORAGE_SERVERS
    if problem.K <= EXACT_SERVERS:
        return True
    return problem.K <= RESTRICTED_SERVERS and _most_sets(problem) > problem.K


def _most_sets(problem: Problem) -> int:
    kinds = 1 + len([group for group in problem.reducers if group.bit_count() > 1])
    return MOST_WORK // (len(problem.placement) * kinds)


def _sets_for(problem: Problem) -> Collection[ServerSet]:
    """For a storage, the sets are chosen to suit the problem's example of a placement."""
    if problem.K <= EXACT_SERVERS:
        return set(subsets(problem.everyone))
    placed = replace(problem, storage=None)
    finder = _SetFinder(placed)
    chosen = _within_limits(problem, [problem.everyone, *finder.chains(problem.everyone)])
    for _ in range(GROWTHS):
        found = _weights_programme(placed, chosen).solve()
        used = {problem.everyone: None}
        for rule in found.values_of(RuleColumn):
            used.update(dict.fromkeys(filter(None, (rule.servers, rule.within))))
        promising = finder.promising(used, chosen, found.prices_of(Entropy))
        if not promising:
            break
        chosen = _within_limits(problem, [*used, *promising, *chosen])
    return chosen


def _within_limits(problem: Problem, sets: Iterable[ServerSet]) -> dict[ServerSet, None]:
    """As many of the sets as the limits allow, in their order."""
    chosen: dict[ServerSet, None] = {}
    rows = 0
    most = MOST_ROWS if problem.storage is None else MOST_STORAGE_ROWS
    for servers in dict.fromkeys(sets):
        rows += servers.bit_count()
        if chosen and (rows > most or len(chosen) >= _most_sets(problem)):
            break
        chosen[servers] = None
    return chosen


class _RatedSet(NamedTuple):
    #: How far a cut to these senders, and then a count, would exceed what they are known to send.
    excess: float
    senders: ServerSet


class _SetFinder:
    """Estimates constants in floats, for many sets at once. A set is a row of zeros and ones."""

    def __init__(self, problem: Problem) -> None:
        self._K = problem.K
        self._mappers = self._rows(problem.placement)
        self._reducers = self._rows(problem.reducers)
        self._input = np.array(list(problem.placement.values()), float)
        self._functions = np.array(list(problem.reducers.values()), float)
        # What the counting bound gives for a value that t servers hold and d want.
        t = self._mappers.sum(axis=1, keepdims=True)
        d = (1 - self._mappers) @ self._reducers.T
        self._counted = d / np.maximum(t + d - 1, 1)
        self._steps_left = MOST_STEPS

    def _rows(self, sets: Iterable[ServerSet]) -> _FloatArray:
        rows = []
        for servers in sets:
            rows.append([(servers >> k) & 1 for k in range(self._K)])
        return np.array(rows, float)

    def chains(self, everyone: ServerSet) -> Iterator[ServerSet]:
        nothing = np.zeros(self._K)
        for link in self._less_one(everyone, everyone, nothing)[:CHAINS]:
            while link.excess > 0:
                yield link.senders
                lower = self._less_one(link.senders, link.senders, nothing)
                if not lower:
                    break
                link = lower[0]

    def promising(
        self,
        used: Iterable[ServerSet],
        known: Collection[ServerSet],
        least: Mapping[Entropy, float],
    ) -> list[ServerSet]:
        """New subsets of the sets in use, from the best."""
        excess: dict[ServerSet, float] = {}
        for servers in used:
            prices = np.array([least.get(Entropy(servers, k), 0.0) for k in range(self._K)])
            for start in self._less_one(servers, servers, prices)[:PATHS]:
                path = [start]
                while lower := self._less_one(servers, path[-1].senders, prices):
                    path.append(lower[0])
                new = [rated for rated in path if rated.senders not in known]
                for pick in sorted(new, reverse=True)[:PICKS]:
                    excess[pick.senders] = max(pick.excess, excess.get(pick.senders, -inf))
        return sorted(excess, key=lambda senders: -excess[senders])

    def _less_one(
        self, servers: ServerSet, senders: ServerSet, prices: _FloatArray
    ) -> list[_RatedSet]:
        """The cuts from the servers to these senders without one of them, from the best."""
        if senders.bit_count() < 2 or self._steps_left < 0:
            return []
        smaller = [senders ^ gone for gone in singles(senders)]
        self._steps_left -= len(smaller) * (self._mappers.size + self._counted.size) + CALL
        rows = self._rows([servers, *smaller])
        # For each of those sets, the input and the functions that no server outside it has.
        outside = 1 - rows
        held = np.where(outside @ self._mappers.T == 0, self._input, 0)
        reduced = np.where(outside @ self._reducers.T == 0, self._functions, 0)
        decoded = reduced[0].sum() - reduced.sum(axis=1)
        counted = ((held @ self._counted) * reduced).sum(axis=1)
        excess = held.sum(axis=1) * decoded + counted - rows @ prices
        return sorted(map(_RatedSet, excess[1:].round(9).tolist(), smaller), reverse=True)
