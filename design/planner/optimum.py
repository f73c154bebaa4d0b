"""The plan of least load: for each server's storage, or for a placement that is given.

A small problem is solved exactly. The best one-shot plan comes first, then the bound, and pools
only if those leave a gap. A large problem gets a plan by rule of thumb, and the bound beside it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm
from typing import Literal

import numpy as np
from msgspec.structs import replace

from design import limits, parse
from design.errors import InputError, notice
from design.parse import Number
from design.plan import Message, Plan
from design.plan.standing import Bound, Standing
from design.plan.validate import validate
from design.planner.bitsets import members
from design.planner.bounds import WeightedBound, best_bound, certificate
from design.planner.built_in import scheme_of_least_load
from design.planner.cluster import Cluster, Node
from design.planner.greedy import greedy_shuffle
from design.planner.linear import Programme, Solution, TooLarge, Unsolved
from design.planner.messages import one_shot_messages
from design.planner.one_shot import (
    FunctionShare,
    PlacedShare,
    add_messages,
    add_share_choice,
    best_one_shot,
    one_shot_programme,
)
from design.planner.patterns import pool_messages
from design.planner.placement import (
    EXACT_SERVERS,
    FixedShares,
    Functions,
    NumericBatch,
    NumericPlan,
    Problem,
    deal_functions,
    number_functions,
    reducers_of,
    wrap_around,
)
from design.planner.pools import Sent, pools_programme
from design.planner.reports import PlanReport

MOST_SERVERS = 1_000
#: Values are batches times functions: the aim where the planner places the input, and the limit.
TYPICAL_VALUES = 60_000
MOST_VALUES = 2_000_000
#: How often the functions' shares and the placement are each chosen to suit the other.
MOST_ITERATIONS = 3
#: Loads that differ by less are equal, as far as floats can tell.
TIE = 1e-7

#: The widest kind of plan that was searched in full.
Searched = Literal["pools", "one-shot", "nothing"]

_NOT_OPTIMAL = {
    "pools": "No plan by pools has a lower load.",
    "one-shot": "Pools were not searched: past 6 servers, only a small problem is.",
    "nothing": "The plan is from a rule of thumb, in place of the one-shot programme and pools.",
}


@dataclass(frozen=True)
class Optimum:
    """A plan, and what is known of how good it is for its reducers."""

    plan: Plan
    standing: Standing
    searched: Searched

    @property
    def bound(self) -> Fraction:
        """No shuffle of any kind has a lower load, with this storage or this placement."""
        return self.standing.bound.load

    @property
    def optimal(self) -> bool:
        """Whether the plan meets the bound. Its `scheme` has a certificate that says why."""
        return self.optimal_over == "all"

    @property
    def optimal_over(self) -> Literal["all", "one-shot"] | None:
        return self.standing.optimal_over

    @property
    def over(self) -> Literal["storage", "placement"]:
        """What was held fixed."""
        return "placement" if self.standing.bound.storage is None else "storage"

    @property
    def report(self) -> PlanReport:
        remarks = self.standing.sentences()
        if not self.optimal:
            remarks.append(_NOT_OPTIMAL[self.searched])
        remarks.append("The bound assumes independent values, an uncoded placement and no sums.")
        return PlanReport(self.plan, self.standing.as_json() | {"searched": self.searched}, remarks)

    def _repr_html_(self) -> str:
        return self.report.as_html()


def least_load(
    storage: Sequence[Number] | Cluster,
    reduces: Sequence[Number | None] | None = None,
    *,
    reducers: Sequence[Sequence[str]] | None = None,
) -> Optimum:
    """The placement and shuffle for servers that can each store that share of the input.

    `reduces` has each server's share of the functions. Those left out are chosen by a search.
    Or `reducers` names the servers that reduce each function: w1, w2… unless a cluster names them.

    >>> least_load(["2/3", "2/3", "2/3", "1/2", "1/2"], ["1/3", "1/3", "1/3", 0, 0]).plan.load
    Fraction(1, 9)
    """
    cluster = _as_cluster(storage, reduces)
    names = cluster.names
    if len(names) > MOST_SERVERS:
        raise InputError(
            f"the least load is for up to {MOST_SERVERS:,} servers; got {len(names):,}"
        )
    storage = cluster.storage_shares()
    fixed = [node.reduces for node in cluster.servers]
    named = None if reducers is None else _functions_of(cluster, reducers)
    if len(names) <= EXACT_SERVERS:
        functions = named or number_functions(_chosen_counts(storage, fixed))
        if one_shot := best_one_shot(Problem.within(storage, functions)):
            placement = _placement_from(names, functions, one_shot)
            # A built-in scheme numbers the functions in its own way.
            return _exact(placement, storage, one_shot, try_schemes=named is None)
    if named:
        plan = _scattered_plan(names, storage, named)
    else:
        plan = min(_large_plans(names, storage, fixed), key=lambda plan: plan.load)
    return _with_bound(plan, storage)


def best_shuffle(placement: Plan) -> Optimum:
    """The messages of least load for a plan's servers and batches. Its own are not used."""
    _check_placement(placement)
    placement = Plan(placement.servers, placement.batches, ())
    if one_shot := best_one_shot(Problem.of(placement)):
        return _exact(placement, None, one_shot)
    plan = replace(placement, messages=greedy_shuffle(placement), scheme={"name": "greedy"})
    return _with_bound(plan, None)


def _certified(
    plan: Plan,
    problem: Problem,
    weighted: WeightedBound,
    one_shot: Solution[Fraction] | None,
    searched: Searched,
) -> Optimum:
    data = certificate(plan, problem, weighted, one_shot)
    plan = replace(plan, scheme={**(plan.scheme or {}), "certificate": data})
    validate(plan)
    storage = None if problem.storage is None else tuple(problem.storage)
    among_one_shot = Bound(one_shot.cost, storage) if one_shot else None
    standing = Standing(plan.load, Bound(weighted.bound, storage), among_one_shot, weighted.method)
    return Optimum(plan, standing, searched)


# Small problems


def _exact(
    placement: Plan,
    storage: Sequence[Fraction] | None,
    one_shot: Solution[Fraction],
    try_schemes: bool = False,
) -> Optimum:
    """The one-shot plan, or a better one by pools, with the bound."""
    problem = Problem.of(placement, storage)
    weighted = best_bound(problem, enough=one_shot.cost)
    searched: Searched = "one-shot"
    plan = None
    if weighted.bound < one_shot.cost:
        try:
            plan = _by_pools(placement, problem, below=one_shot.cost)
            searched = "pools"
        except TooLarge:
            pass
        except Unsolved as error:
            notice(f"{error}: the one-shot plan is used in place of pools")
    if plan is None:
        plan = replace(placement, messages=_messages(placement, one_shot))
        if storage is not None and try_schemes:
            plan = _or_built_in(plan, storage)
        if plan.load > one_shot.cost:  # its messages had to be greedy ones
            searched = "nothing"
    plan = replace(plan, scheme={"name": "least load"})
    return _certified(plan, problem, weighted, one_shot, searched)


def _by_pools(placement: Plan, problem: Problem, below: Fraction) -> Plan | None:
    """The best plan by pools, if its load is `below` that. On a tie, one-shot is cheaper to run."""
    found = pools_programme(problem).solve_exactly()
    if sum(found.values_of(Sent).values()) >= below:
        return None
    if problem.storage is not None:  # pools have chosen a placement of their own
        names, functions, _ = NumericPlan.of(placement)
        placement = _placement_from(names, functions, found)
    return replace(placement, messages=pool_messages(NumericPlan.of(placement), found))


def _messages(placement: Plan, one_shot: Solution[Fraction]) -> tuple[Message, ...]:
    numeric = NumericPlan.of(placement)
    if all(len(reducers) == 1 for reducers in placement.reducers):
        all_values = numeric.all_values
        times = lcm(*((size * all_values).denominator for size in one_shot.values.values()))
        return one_shot_messages(numeric.finer(times), one_shot)
    # A value may now be in several messages, and lanes would cut it differently in each.
    try:
        return pool_messages(numeric, one_shot)
    except Unsolved as error:
        notice(f"{error}: a rule of thumb is used in place of the one-shot programme")
        return greedy_shuffle(placement)


def _or_built_in(plan: Plan, storage: Sequence[Fraction]) -> Plan:
    """The plan, or a built-in scheme of the same load, whose equal pieces are easier to read."""
    names = [server.name for server in plan.servers]
    shares = [Fraction(len(server.reduces), plan.functions) for server in plan.servers]
    built_in = scheme_of_least_load(names, storage, shares, most_terms=TYPICAL_VALUES)
    return built_in if built_in and built_in.load == plan.load else plan


def _placement_from(names: Sequence[str], functions: Functions, found: Solution[Fraction]) -> Plan:
    """The placement that a solution chose, with no messages yet."""
    shares = {placed.mappers: share for placed, share in found.values_of(PlacedShare).items()}
    _check_values(len(shares), len(reducers_of(functions)))
    unit = lcm(*(share.denominator for share in shares.values()))
    batches = []
    for mappers in sorted(shares, key=members):
        batches.append(NumericBatch(int(shares[mappers] * unit), mappers))
    return NumericPlan(names, functions, batches).plan()


# How many functions each server of a small problem gets. The search goes by one-shot loads.


def _chosen_counts(storage: Sequence[Fraction], fixed: FixedShares) -> list[int]:
    free = fixed.count(None)
    equal = _on_the_largest(storage, fixed, free)
    if free < 2:
        return equal
    starts = [_on_the_largest(storage, fixed, count) for count in range(free, 0, -1)]
    try:
        return _alternate(storage, fixed, starts)
    except Unsolved as error:
        notice(f"{error}: the shares of the functions are equal, and not chosen")
        return equal


def _on_the_largest(storage: Sequence[Fraction], fixed: FixedShares, count: int) -> list[int]:
    """Equal shares of the functions that are not fixed, for that many of the largest servers."""
    free = [k for k, share in enumerate(fixed) if share is None]
    weights = [0] * len(storage)
    for k in sorted(free, key=lambda k: -storage[k])[:count]:
        weights[k] = 1
    return deal_functions(weights, fixed, overload=1 + TIE)


def _alternate(
    storage: Sequence[Fraction], fixed: FixedShares, starts: Sequence[list[int]]
) -> list[int]:
    """From the best two starts, choose the placement and the shares by turns."""
    tried: dict[tuple[int, ...], Solution[float]] = {}

    def best_placement(counts: Sequence[int]) -> Solution[float]:
        if tuple(counts) not in tried:
            problem = Problem.within(storage, number_functions(counts))
            tried[tuple(counts)] = one_shot_programme(problem).solve()
        return tried[tuple(counts)]

    for counts in sorted(starts, key=lambda counts: best_placement(counts).cost)[:2]:
        for _ in range(MOST_ITERATIONS):
            placed = best_placement(counts)
            shared = _best_shares(placed, fixed)
            weights = [shared.values.get(FunctionShare(k), 0) for k in range(len(storage))]
            counts = deal_functions(weights, fixed, overload=1 + TIE)
            to_beat = placed.cost - TIE
            if shared.cost > to_beat or best_placement(counts).cost > to_beat:
                break
    least = min(found.cost for found in tried.values())
    return next(list(counts) for counts, found in tried.items() if found.cost < least + TIE)


def _best_shares(found: Solution[float], fixed: FixedShares) -> Solution[float]:
    """The best shares of the functions, for the placement that this solution chose."""
    placement = {placed.mappers: share for placed, share in found.values_of(PlacedShare).items()}
    programme = Programme()
    xors = add_messages(programme, add_share_choice(programme, placement, fixed))
    programme.costs = dict.fromkeys(xors, 1)
    return programme.solve()


# Large problems


def _with_bound(plan: Plan, storage: Sequence[Fraction] | None) -> Optimum:
    problem = Problem.of(plan, storage)
    return _certified(plan, problem, best_bound(problem, enough=plan.load), None, "nothing")


def _large_plans(
    names: Sequence[str], storage: Sequence[Fraction], fixed: FixedShares
) -> Iterator[Plan]:
    """The best built-in scheme, and random placements in which all or only the largest reduce."""
    if built_in := scheme_of_least_load(names, storage, fixed, most_terms=2 * TYPICAL_VALUES):
        yield built_in
    free = fixed.count(None)
    starts = set()
    for reducers in free, free // 3, free // 9:
        starts.add(tuple(_on_the_largest(storage, fixed, max(reducers, 1))))
    for counts in sorted(starts):
        yield _scattered_plan(names, storage, number_functions(counts), tries=len(starts))


def _scattered_plan(
    names: Sequence[str], storage: Sequence[Fraction], functions: Functions, tries: int = 1
) -> Plan:
    """A random placement and its shuffle. Of several `tries`, each is smaller, to save time."""
    reduced = sum(map(len, functions))
    _check_values(len(names), reduced)
    cells = max(TYPICAL_VALUES // tries // reduced, len(names))
    placement = NumericPlan(names, functions, _scattered(storage, cells)).plan()
    one_shot = best_one_shot(Problem.of(placement))
    messages = _messages(placement, one_shot) if one_shot else greedy_shuffle(placement)
    return replace(placement, messages=messages, scheme={"name": "scattered"})


def _scattered(storage: Sequence[Fraction], cells: int) -> list[NumericBatch]:
    """Cut the input in equal cells. Each server takes, at random, those with the fewest copies."""
    taken = [int(room * cells) for room in storage]
    if sum(taken) < cells:  # too tight for whole cells
        finest = 10 ** (limits.MAX_SHARE_DIGITS - 1)
        unit = min(lcm(*(room.denominator for room in storage)), finest)
        return wrap_around({k: int(room * unit) for k, room in enumerate(storage)}, unit)
    random = np.random.default_rng(0)
    copies = np.zeros(cells)
    mappers = [0] * cells
    for k, count in enumerate(taken):
        chosen = np.argsort(copies + random.random(cells))[:count]
        copies[chosen] += 1
        for cell in chosen.tolist():
            mappers[cell] |= 1 << k
    return [NumericBatch(size, servers) for servers, size in sorted(Counter(mappers).items())]


# Checking the arguments


def _as_cluster(
    storage: Sequence[Number] | Cluster, reduces: Sequence[Number | None] | None
) -> Cluster:
    if isinstance(storage, Cluster):
        if reduces is not None:
            raise InputError("a cluster has its own shares of the functions: leave out `reduces`")
        return storage
    if reduces is None:
        reduces = [None] * len(storage)
    if len(reduces) != len(storage):
        raise InputError(f"`reduces` must have {len(storage)} shares; got {len(reduces)}")
    nodes = []
    for k, (room, share) in enumerate(zip(storage, reduces, strict=True), 1):
        if (stored := parse.number(room, "a share in `storage`").value) > 1:
            raise InputError(f"a share in `storage` must be at most 1; got {room}")
        reduced = None if share is None else parse.number(share, "a share in `reduces`").value
        nodes.append(Node(f"w{k}", storage=stored, reduces=reduced))
    return Cluster(tuple(nodes))


def _functions_of(cluster: Cluster, reducers: Sequence[Sequence[str]]) -> Functions:
    """From the servers of each function to the functions of each server."""
    if any(node.reduces is not None for node in cluster.servers):
        raise InputError("`reducers` says who reduces what, so give no server a share in reduces")
    if not reducers or any(isinstance(names, str) or not names for names in reducers):
        raise InputError("`reducers` must have a list of one or more servers for each function")
    functions: dict[str, list[int]] = {name: [] for name in cluster.names}
    for function, names in enumerate(reducers):
        for name, count in Counter(names).items():
            if name not in functions:
                raise InputError(f"`reducers` names {name!r}, which is not one of the servers")
            if count > 1:
                raise InputError(f"`reducers` names {name!r} twice for function {function}")
            functions[name].append(function)
    return list(functions.values())


def _check_placement(plan: Plan) -> None:
    validate(plan)
    if plan.sums:
        raise InputError("the planner takes no sums: its bound needs independent values")
    for number, batch in enumerate(plan.batches):
        if not batch.mappers:
            raise InputError(f"No server maps batch {number} - at `$.batches[{number}].mappers`")
    _check_values(len(plan.batches), plan.functions)


def _check_values(batches: int, functions: int) -> None:
    if batches * functions > MOST_VALUES:
        raise InputError(
            f"{batches:,} batches and {functions:,} functions make over {MOST_VALUES:,} values, "
            "the planner's limit; simpler shares of the functions need fewer of them"
        )
