"""The rules of nested cuts, as columns of a linear programme.

R(S, k) is what server k sends that is news, given the earlier messages and all that the servers
outside S hold or want. A rule says that some of these come to at least some others, plus a gain.
verify/kernel/bounds.py states and proves the three rules, and shares no code with this file.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from functools import cache
from math import lcm

from design.planner.linear import Programme
from design.planner.problem import Problem
from design.planner.programme import ProgrammeLabel
from design.planner.sets import ServerSet, members, singles, subsets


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
    """To know more makes less of a message news."""


class Credit(ProgrammeLabel, frozen=True):
    """A row: how often R(servers, sender) may still be used."""

    servers: ServerSet
    sender: int


class Rent(ProgrammeLabel, frozen=True):
    """A column: what a server is charged for mapping all of the input."""

    server: int


def weights_programme(problem: Problem, family: Collection[ServerSet]) -> Programme:
    """Its least cost is the best bound from this family of sets, negated."""
    programme = Programme()
    gains = Gains(problem.reducers, problem.placement)
    for k in range(problem.K):
        programme.require(Credit(problem.everyone, k), -1)
    for rule in _rules_among(family):
        for k in members(rule.senders):
            programme.put(Credit(rule.servers, k), rule, -1)
            if rule.within in family:
                programme.put(Credit(rule.within, k), rule, 1)
        if problem.storage is None:
            programme.costs[rule] = -gains.with_placement(rule)
        else:
            for mappers, gain in gains.by_mappers(rule).items():
                programme.put(("mappers", mappers), rule, gain)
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
        for gone in singles(servers) if servers.bit_count() > 1 else ():
            rest = servers ^ gone
            if rest in family:
                yield from (FallColumn(servers, sender, rest) for sender in singles(rest))
            else:
                yield CutColumn(servers, rest, rest)
        for senders in family:
            if senders != servers and not senders & ~servers:
                yield CutColumn(servers, senders, senders)


class _Shares:
    """Shares by set of servers, as whole numbers, which add up many times quicker."""

    def __init__(self, shares: Mapping[ServerSet, Fraction]) -> None:
        self.unit = lcm(*(share.denominator for share in shares.values()))
        self.amounts = {servers: int(share * self.unit) for servers, share in shares.items()}
        self.inside = cache(self._inside)

    def _inside(self, servers: ServerSet) -> int:
        return sum([amount for on, amount in self.amounts.items() if not on & ~servers])


class Gains:
    """What the rules gain, as shares of all values."""

    def __init__(
        self, reducers: Mapping[ServerSet, Fraction], placement: Mapping[ServerSet, Fraction]
    ) -> None:
        self._functions = _Shares(reducers)
        self._input = _Shares(placement)
        self._alone = _Shares({k: Fraction(n) for k, n in self._groups(several=False).items()})
        self._several = self._groups(several=True)

    def _groups(self, several: bool) -> dict[ServerSet, int]:
        amounts = self._functions.amounts
        return {group: n for group, n in amounts.items() if (group.bit_count() > 1) == several}

    def decoded(self, cut: CutColumn) -> Fraction:
        """The functions whose reducers are all among a cut's servers, and not all senders."""
        inside = self._functions.inside
        return Fraction(inside(cut.servers) - inside(cut.senders), self._functions.unit)

    def with_placement(self, rule: RuleColumn) -> Fraction:
        if isinstance(rule, CutColumn):
            return self.decoded(rule) * Fraction(self._input.inside(rule.senders), self._input.unit)
        if isinstance(rule, CountColumn):
            return self._counted(rule.servers, self._input.amounts) / self._input.unit
        return Fraction()

    def by_mappers(self, rule: RuleColumn) -> dict[ServerSet, Fraction]:
        """The gain if all of the input had these mappers, for each set that gives one."""
        if isinstance(rule, CutColumn) and (decoded := self.decoded(rule)):
            return dict.fromkeys(subsets(rule.senders), decoded)
        if isinstance(rule, CountColumn):
            gains = {on: self._counted(rule.servers, {on: 1}) for on in subsets(rule.servers)}
            return {on: gain for on, gain in gains.items() if gain}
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
        return sum((Fraction(top, low * unit) for low, top in by_denominator.items()), Fraction())
