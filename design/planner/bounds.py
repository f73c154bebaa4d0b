"""A load below which no shuffle can go, and the certificate from which `verify` checks it.

The bound is a weighted sum of the rules in `nested_cuts`. The best single rule is quick to find
for any number of servers, so it comes first. The programme is solved only if that leaves a gap.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import lcm
from typing import NamedTuple

from design.errors import notice
from design.plan import Plan
from design.plan.standing import BoundMethod
from design.planner.bitsets import ServerSet, lowest, members
from design.planner.linear import Programme, Solution, Unsolved
from design.planner.nested_cuts import (
    CountColumn,
    CutColumn,
    FallColumn,
    Rent,
    RuleColumn,
    RuleConstants,
    cuts_programme,
    is_small_enough,
)
from design.planner.one_shot import Demand, StorageLeft, best_one_shot
from design.planner.placement import EXACT_SERVERS, Problem

#: The programme that finds rents for the counting bound has about this many columns at most.
MOST_COLUMNS = 3_000
#: How often the rules are reweighted, in search of a proof with fewer.
SHORTENINGS = 2


@dataclass(frozen=True)
class WeightedBound:
    """A bound, and the weights that prove it."""

    bound: Fraction
    weights: Mapping[RuleColumn, Fraction]
    #: For a storage: the Lagrange multiplier of each server's limit.
    rents: Sequence[Fraction] | None
    method: BoundMethod


def best_bound(problem: Problem, enough: Fraction | None = None) -> WeightedBound:
    """The highest bound that is found. No programme is solved if one rule gives `enough`."""
    simple = _best_single_rule(problem)
    if simple.bound == enough or not is_small_enough(problem):
        return simple
    try:
        nested = _by_programme(problem)
    except Unsolved as error:
        notice(f"{error}: the counting bound is used in place of nested cuts")
        return simple
    if nested.bound > simple.bound:
        return nested
    return replace(simple, method=nested.method)


def estimate(problem: Problem) -> float:
    """The same bound in floats, with no proof, for a chart."""
    simple = float(_best_single_rule(problem).bound)
    if not is_small_enough(problem):
        return simple
    return max(simple, -cuts_programme(problem).solve().cost)


# By many rules


def _by_programme(problem: Problem) -> WeightedBound:
    programme = cuts_programme(problem)
    best = programme.solve_exactly()
    found = _shortened(programme, best)
    rents = None
    if problem.storage is not None:
        rents = [found.values.get(Rent(k), Fraction()) for k in range(problem.K)]
    method: BoundMethod = "nested cuts" if problem.K <= EXACT_SERVERS else "restricted cuts"
    return WeightedBound(-best.cost, _merged(found), rents, method)


def _shortened(programme: Programme, best: Solution[Fraction]) -> Solution[Fraction]:
    """An optimum with few rules. Those that had little weight cost more at each try."""
    optima = programme.among_optima(best)
    rules = [column for column in optima.columns if isinstance(column, RuleColumn)]
    optima.costs = dict.fromkeys(rules, 1)
    for _ in range(SHORTENINGS):
        weights = optima.solve().values
        optima.costs = {rule: round(100 / (weights.get(rule, 0) + 0.1)) for rule in rules}
    return min(optima.solve_exactly(), best, key=lambda found: len(_merged(found)))


def _merged(found: Solution[Fraction]) -> dict[RuleColumn, Fraction]:
    """Each rule's weight. Falls that differ only in their sender are joined, to be fewer."""
    merged: dict[RuleColumn, Fraction] = defaultdict(Fraction)
    falls: dict[tuple[ServerSet, ServerSet], dict[ServerSet, Fraction]] = defaultdict(dict)
    for rule, weight in found.values_of(RuleColumn).items():
        if isinstance(rule, FallColumn):
            falls[rule.servers, rule.within][rule.senders] = weight
        else:
            merged[rule] += weight
    for (servers, within), by_sender in falls.items():
        given = Fraction()
        for level in sorted(set(by_sender.values())):
            senders = sum(sender for sender, weight in by_sender.items() if weight >= level)
            merged[FallColumn(servers, senders, within)] += level - given
            given = level
    return {rule: merged[rule] for rule in sorted(merged, key=_reading_order)}


def _reading_order(rule: RuleColumn) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return -rule.servers.bit_count(), members(rule.servers), members(rule.senders)


# By one rule


def _best_single_rule(problem: Problem) -> WeightedBound:
    """The greater of the counting bound, and of what one server must receive."""
    constants = RuleConstants(problem)
    options = []
    # With several reducers, the cheapest mappers for the counting bound are not found by sorting.
    if problem.storage is None or not problem.has_several_reducers:
        options.append(_counting(problem, constants))
    if problem.K > 1:
        options += [_receiving(problem, constants, k) for k in members(problem.reducing)]
    return max(options, key=lambda option: option.bound)


def _by_rule(
    rule: RuleColumn, bound: Fraction, rents: list[Fraction] | None = None
) -> WeightedBound:
    return WeightedBound(bound, {rule: Fraction(1)}, rents, "counting")


def _receiving(problem: Problem, constants: RuleConstants, k: int) -> WeightedBound:
    """The bound by what server k must receive."""
    others = problem.everyone ^ (1 << k)
    cut = CutColumn(problem.everyone, others, others)
    if problem.storage is None:
        return _by_rule(cut, constants.with_placement(cut))
    share = constants.decoded(cut)
    rents = [Fraction()] * problem.K
    rents[k] = share
    return _by_rule(cut, share * (1 - problem.storage[k]), rents)


def _counting(problem: Problem, constants: RuleConstants) -> WeightedBound:
    count = CountColumn(problem.everyone, problem.everyone, 0)
    if problem.storage is None:
        return _by_rule(count, constants.with_placement(count))
    shares = [problem.reducers.get(1 << k, Fraction()) for k in range(problem.K)]
    rents = _counting_rents(problem.storage, shares)
    refund = sum(rent * room for rent, room in zip(rents, problem.storage, strict=True))
    return _by_rule(count, _cheapest(shares, rents) - refund, rents)


def _cheapest(shares: Sequence[Fraction], rents: Sequence[Fraction]) -> Fraction:
    """The least, over sets T of t mappers, of (1 − T's share of the functions)/t + T's rents."""
    unit = lcm(*(amount.denominator for amount in (*shares, *rents)))
    servers = []
    for rent, share in zip(rents, shares, strict=True):
        servers.append((int(rent * unit), int(share * unit)))
    costs = []
    for t in range(1, len(servers) + 1):
        each = sorted([t * rent - share for rent, share in servers])
        costs.append(Fraction(unit + sum(each[:t]), t * unit))
    return min(costs)


def _counting_rents(storage: Sequence[Fraction], shares: Sequence[Fraction]) -> list[Fraction]:
    """Any rents give a true bound. These give the best, or nearly so in a large cluster.

    They are the prices of storage in a programme that places the input for the least count. Its
    column t is the input that has t copies, and its column (t, k) how much of that k stores.
    """
    K = len(storage)
    mean = int(sum(storage))
    reach = max(MOST_COLUMNS // (2 * K), 1)
    programme = Programme()
    programme.require("input", 1, exactly=True)
    for t in range(max(mean - reach, 1), min(mean + reach, K) + 1):
        programme.put("input", t, 1)
        programme.costs[t] = 1 / t
        programme.require(("copies", t), 0, exactly=True)
        programme.put(("copies", t), t, -t)
        for k in range(K):
            programme.costs[t, k] = -shares[k] / t
            programme.put(("copies", t), (t, k), 1)
            programme.put(("storage", k), (t, k), -1)
            programme.put(("one copy", t, k), (t, k), -1)
            programme.put(("one copy", t, k), t, 1)
    for k, room in enumerate(storage):
        programme.require(("storage", k), -room)
    try:
        prices = programme.solve().prices
    except Unsolved:
        prices = {}
    return [_short_fraction(max(prices.get(("storage", k), 0), 0)) for k in range(K)]


def _short_fraction(price: float) -> Fraction:
    """The fraction that it evidently is, or else a decimal, to keep denominators small."""
    fraction = Fraction(price).limit_denominator(10**4)
    return fraction if abs(fraction - price) < 1e-12 else Fraction(round(price * 1e9), 10**9)


# The certificate, as JSON data for the plan's file


class FoundCertificate(NamedTuple):
    certificate: dict[str, object]
    method: BoundMethod


def find_certificate(plan: Plan, storage: Sequence[Fraction] | None) -> FoundCertificate:
    """For any plan with no sums: the best bound for its placement, or for that storage."""
    problem = Problem.of(plan, storage)
    weighted = best_bound(problem, enough=plan.load)
    one_shot = best_one_shot(problem) if weighted.bound < plan.load else None
    return FoundCertificate(certificate(plan, problem, weighted, one_shot), weighted.method)


def certificate(
    plan: Plan, problem: Problem, weighted: WeightedBound, one_shot: Solution[Fraction] | None
) -> dict[str, object]:
    """The bound's weights and, if it was solved, the prices of the one-shot programme."""
    names = [server.name for server in plan.servers]
    rules = [_rule(names, rule, weight) for rule, weight in weighted.weights.items()]
    over_all: dict[str, object] = {"rules": rules}
    data: dict[str, object] = {"converse": over_all}
    if problem.storage is not None and weighted.rents is not None:
        data["storage"] = _by_name(names, problem.storage)
        over_all["rents"] = _by_name(names, weighted.rents)
    if one_shot:
        data["prices"] = _prices(names, one_shot)
    if one_shot and problem.storage is not None:
        rents = [one_shot.prices.get(StorageLeft(k), Fraction()) for k in range(problem.K)]
        data["rents"] = _by_name(names, rents)
    return data


def _rule(names: Sequence[str], rule: RuleColumn, weight: Fraction) -> dict[str, object]:
    servers = {"weight": str(weight), "servers": _named(names, rule.servers)}
    if isinstance(rule, CountColumn):
        return {"rule": "count", **servers}
    senders = _named(names, rule.senders)
    if isinstance(rule, CutColumn):
        return {"rule": "cut", **servers, "senders": senders}
    return {"rule": "fall", **servers, "senders": senders, "within": _named(names, rule.within)}


def _prices(names: Sequence[str], one_shot: Solution[Fraction]) -> list[object]:
    prices = one_shot.prices_of(Demand)
    entries: list[object] = []
    for demand in sorted(prices, key=lambda demand: (demand.wanters, demand.holders)):
        several = demand.wanters.bit_count() > 1
        wanters = _named(names, demand.wanters) if several else names[lowest(demand.wanters)]
        entries.append([wanters, _named(names, demand.holders), str(prices[demand])])
    return entries


def _named(names: Sequence[str], servers: ServerSet) -> list[str]:
    return [names[k] for k in members(servers)]


def _by_name(names: Sequence[str], amounts: Sequence[Fraction]) -> dict[str, str]:
    return dict(zip(names, map(str, amounts), strict=True))
