"""A load below which no shuffle can go: the best weights for the rules of nested cuts.

Each R(everyone, k) starts with a credit of 1, since together they are at most L. A rule takes
its weight from the credits on its left, and gives it to those on its right. If none ends below 0,
the weighted gains are a bound. For a storage, they are taken at the set of mappers where they are
least, after each mapper has paid a rent; the rent for all the storage is then refunded.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import lcm

from design.errors import notice
from design.plan.standing import BoundMethod
from design.planner.cut_sets import EXACT_SERVERS, is_in_reach, sets_for
from design.planner.cuts import (
    CountColumn,
    CutColumn,
    FallColumn,
    Gains,
    Rent,
    RuleColumn,
    weights_programme,
)
from design.planner.linear import Programme, Solution, Unsolved
from design.planner.problem import Problem
from design.planner.sets import ServerSet, members

#: The programme that finds rents for the counting bound has about this many columns at most.
MOST_COLUMNS = 3_000
#: Tries at a shorter proof, before the last one.
SHORTENINGS = 2


@dataclass(frozen=True)
class WeightedBound:
    """A bound, and the weights that prove it."""

    bound: Fraction
    weights: Mapping[RuleColumn, Fraction]
    #: For a storage: what each server is charged for holding all of the input.
    rents: Sequence[Fraction] | None
    method: BoundMethod


def converse(problem: Problem, enough: Fraction | None = None) -> WeightedBound:
    """The highest bound that is found. One that is `enough` is taken at once, if it is short."""
    simple = _one_rule(problem)
    if simple.bound == enough or not is_in_reach(problem):
        return simple
    try:
        nested = _nested(problem)
    except Unsolved as error:
        notice(f"{error}: the counting bound is used in place of nested cuts")
        return simple
    return nested if nested.bound > simple.bound else replace(simple, method=nested.method)


def estimate(problem: Problem) -> float:
    """The same bound in floats, with no proof, for a chart."""
    simple = float(_one_rule(problem).bound)
    if not is_in_reach(problem):
        return simple
    return max(simple, -weights_programme(problem, sets_for(problem)).solve().cost)


def _nested(problem: Problem) -> WeightedBound:
    programme = weights_programme(problem, sets_for(problem))
    best = programme.solve_exactly()
    found = _shortened(programme, best)
    rents = None
    if problem.storage is not None:
        rents = [found.values.get(Rent(k), Fraction()) for k in range(problem.K)]
    method: BoundMethod = "nested cuts" if problem.K <= EXACT_SERVERS else "restricted cuts"
    return WeightedBound(-best.cost, _merged(found.values_of(RuleColumn)), rents, method)


def _shortened(programme: Programme, best: Solution[Fraction]) -> Solution[Fraction]:
    """An optimum with few rules. Those that had little weight cost more at each try."""
    optima = programme.among_optima(best)
    rules = [column for column in optima.columns if isinstance(column, RuleColumn)]
    optima.costs = dict.fromkeys(rules, 1)
    for _ in range(SHORTENINGS):
        weights = optima.solve().values
        optima.costs = {rule: round(100 / (weights.get(rule, 0) + 0.1)) for rule in rules}
    return min(
        optima.solve_exactly(), best, key=lambda found: len(_merged(found.values_of(RuleColumn)))
    )


def _merged(weights: Mapping[RuleColumn, Fraction]) -> dict[RuleColumn, Fraction]:
    """Falls between the same two sets become one, as far as their weights agree."""
    merged: dict[RuleColumn, Fraction] = defaultdict(Fraction)
    falls: dict[tuple[ServerSet, ServerSet], dict[ServerSet, Fraction]] = defaultdict(dict)
    for rule, weight in weights.items():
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


def _one_rule(problem: Problem) -> WeightedBound:
    """The greater of the counting bound, and of what one server must receive."""
    everyone = problem.everyone
    gains = Gains(problem.reducers, problem.placement)
    options = []
    # With several reducers, the cheapest mappers for the counting bound are not found by sorting.
    if problem.storage is None or not problem.has_several_reducers:
        options.append(_counting(problem, gains))
    for k in members(problem.reducing) if problem.K > 1 else ():
        others = everyone ^ 1 << k
        cut = CutColumn(everyone, others, others)
        if problem.storage is None:
            options.append(
                WeightedBound(gains.with_placement(cut), {cut: Fraction(1)}, None, "counting")
            )
        else:
            share = gains.decoded(cut)
            rents = [Fraction()] * problem.K
            rents[k] = share
            lacked = share * (1 - problem.storage[k])
            options.append(WeightedBound(lacked, {cut: Fraction(1)}, rents, "counting"))
    return max(options, key=lambda option: option.bound)


def _counting(problem: Problem, gains: Gains) -> WeightedBound:
    count = CountColumn(problem.everyone, problem.everyone, 0)
    if problem.storage is None:
        return WeightedBound(gains.with_placement(count), {count: Fraction(1)}, None, "counting")
    shares = [problem.reducers.get(1 << k, Fraction()) for k in range(problem.K)]
    rents = _counting_rents(problem.storage, shares)
    refund = sum(rent * room for rent, room in zip(rents, problem.storage, strict=True))
    return WeightedBound(_cheapest(shares, rents) - refund, {count: Fraction(1)}, rents, "counting")


def _cheapest(shares: Sequence[Fraction], rents: Sequence[Fraction]) -> Fraction:
    """Input that the t servers T map costs at least (1 − shares of T)/t, and their rents."""
    unit = lcm(*(amount.denominator for amount in (*shares, *rents)))
    servers = [(int(x * unit), int(w * unit)) for x, w in zip(rents, shares, strict=True)]
    costs = []
    for t in range(1, len(servers) + 1):
        each = sorted([t * rent - share for rent, share in servers])
        costs.append(Fraction(unit + sum(each[:t]), t * unit))
    return min(costs)


def _counting_rents(storage: Sequence[Fraction], shares: Sequence[Fraction]) -> list[Fraction]:
    """Any rents give a true bound. These give the best, or nearly so in a large cluster."""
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
        for k in range(K):  # of the input with t copies, how much k stores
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
    return [_simple(max(prices.get(("storage", k), 0), 0)) for k in range(K)]


def _simple(price: float) -> Fraction:
    """The fraction that it evidently is, or else a decimal, to keep denominators small."""
    fraction = Fraction(price).limit_denominator(10**4)
    return fraction if abs(fraction - price) < 1e-12 else Fraction(round(price * 1e9), 10**9)
