"""Which sets of servers the nested cuts may use: all of them, or for many servers a good few.

The few start as some chains, each of which drops the server that lacks most, again and again.
Then they grow where that helps. In the programme's solution, a credit's price is the least that its
R can be by the rules so far. The sets to add are those to which a cut would show an R to be higher.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from design.planner.cuts import Credit, RuleColumn, weights_programme
from design.planner.problem import Problem
from design.planner.sets import ServerSet, singles, subsets

#: All sets are used up to this many servers.
EXACT_SERVERS = 8
#: Some are used up to this many: for a placement, and for a storage.
RESTRICTED_SERVERS = 40
RESTRICTED_STORAGE_SERVERS = 12
#: The few sets have this many members in all, at most.
MOST_CREDITS = 900
MOST_STORAGE_CREDITS = 300
#: Sets of mappers, times kinds of functions, times the sets chosen.
MOST_WORK = 2_000_000
CHAINS = 3
GROWTHS = 10
#: From each set in use, so many paths lead down, and so many sets are picked from each path.
PATHS = 2
PICKS = 4
#: Steps of arithmetic in all for that search. A call to numpy counts as `CALL` of them.
SCOUTING = 10**9
CALL = 10**5

_Rows = NDArray[np.float64]


def is_in_reach(problem: Problem) -> bool:
    if problem.storage is not None:
        return problem.K <= RESTRICTED_STORAGE_SERVERS
    if problem.K <= EXACT_SERVERS:
        return True
    return problem.K <= RESTRICTED_SERVERS and _most_sets(problem) > problem.K


def _most_sets(problem: Problem) -> int:
    kinds = 1 + sum(group.bit_count() > 1 for group in problem.reducers)
    return MOST_WORK // (len(problem.placement) * kinds)


def sets_for(problem: Problem) -> Collection[ServerSet]:
    """For a storage, the few are those that suit the problem's own placement."""
    if problem.K <= EXACT_SERVERS:
        return set(subsets(problem.everyone))
    placed = replace(problem, storage=None)
    scout = _Scout(placed)
    chosen = _first_few(problem, [problem.everyone, *scout.chains(problem.everyone)])
    for _ in range(GROWTHS):
        found = weights_programme(placed, chosen).solve()
        used = {problem.everyone: None}
        for rule in found.values_of(RuleColumn):
            used.update(dict.fromkeys(filter(None, (rule.servers, rule.within))))
        promising = scout.promising(used, chosen, found.prices_of(Credit))
        if not promising:
            break
        chosen = _first_few(problem, [*used, *promising, *chosen])
    return chosen


def _first_few(problem: Problem, sets: Iterable[ServerSet]) -> dict[ServerSet, None]:
    chosen: dict[ServerSet, None] = {}
    credits = 0
    most = MOST_CREDITS if problem.storage is None else MOST_STORAGE_CREDITS
    for servers in dict.fromkeys(sets):
        credits += servers.bit_count()
        if chosen and (credits > most or len(chosen) >= _most_sets(problem)):
            break
        chosen[servers] = None
    return chosen


class _Prospect(NamedTuple):
    #: How far a cut to these senders, and then a count, would exceed what they are known to send.
    excess: float
    senders: ServerSet


class _Scout:
    """Estimates gains in floats, for many sets at once. A set is a row of zeros and ones."""

    def __init__(self, problem: Problem) -> None:
        self._K = problem.K
        self._mappers = self._rows(problem.placement)
        self._reducers = self._rows(problem.reducers)
        self._input = np.array(list(problem.placement.values()), float)
        self._functions = np.array(list(problem.reducers.values()), float)
        t = self._mappers.sum(axis=1, keepdims=True)
        d = (1 - self._mappers) @ self._reducers.T
        self._counted = d / np.maximum(t + d - 1, 1)
        self._steps_left = SCOUTING

    def _rows(self, sets: Iterable[ServerSet]) -> _Rows:
        return np.array([[servers >> k & 1 for k in range(self._K)] for servers in sets], float)

    def chains(self, everyone: ServerSet) -> Iterator[ServerSet]:
        nothing = np.zeros(self._K)
        for link in self._less_one(everyone, everyone, nothing)[:CHAINS]:
            while link.excess > 0:
                yield link.senders
                lower = self._less_one(link.senders, link.senders, nothing)
                link = lower[0] if lower else _Prospect(0, 0)

    def promising(
        self, used: Iterable[ServerSet], known: Collection[ServerSet], least: Mapping[Credit, float]
    ) -> list[ServerSet]:
        """New subsets of the sets in use, from the best."""
        excess: dict[ServerSet, float] = {}
        for servers in used:
            prices = np.array([least.get(Credit(servers, k), 0.0) for k in range(self._K)])
            for start in self._less_one(servers, servers, prices)[:PATHS]:
                path = [start]
                while lower := self._less_one(servers, path[-1].senders, prices):
                    path.append(lower[0])
                new = [prospect for prospect in path if prospect.senders not in known]
                for pick in sorted(new, reverse=True)[:PICKS]:
                    excess[pick.senders] = max(pick.excess, excess.get(pick.senders, -inf))
        return sorted(excess, key=lambda senders: -excess[senders])

    def _less_one(self, servers: ServerSet, senders: ServerSet, prices: _Rows) -> list[_Prospect]:
        """The cuts from the servers to these senders without one of them, from the best."""
        if senders.bit_count() < 2 or self._steps_left < 0:
            return []
        smaller = [senders ^ gone for gone in singles(senders)]
        self._steps_left -= len(smaller) * (self._mappers.size + self._counted.size) + CALL
        rows = self._rows([servers, *smaller])
        held = ((1 - rows) @ self._mappers.T == 0) * self._input
        reduced = ((1 - rows) @ self._reducers.T == 0) * self._functions
        decoded = reduced[0].sum() - reduced.sum(axis=1)
        counted = ((held @ self._counted) * reduced).sum(axis=1)
        excess = held.sum(axis=1) * decoded + counted - rows @ prices
        return sorted(map(_Prospect, excess[1:].round(9).tolist(), smaller), reverse=True)
