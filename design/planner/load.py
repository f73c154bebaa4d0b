"""The plan of least load: for each server's storage, or for a placement that is given."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from math import lcm
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from design import exact, limits
from design.errors import InputError
from design.exact import Number
from design.parameters import notice
from design.plan import Message, Plan
from design.plan.validate import validate
from design.planner import families
from design.planner import programme as shuffles
from design.planner.bounds import storage_bound
from design.planner.cluster import Cluster, Node
from design.planner.greedy import greedy_messages
from design.planner.lanes import Functions, Multicasts, assemble, columns, numbered
from design.planner.linear import Amount, Programme, Solution, Unsolved
from design.planner.programme import Lack
from design.planner.report import Report, legible
from design.planner.sets import Servers, members, set_of, subsets
from design.planner.shares import Given, deal_functions
from design.planner.uncoded import wrapped
from design.planner.workload import Holding, Stretch

#: The optimum is exact up to this many servers, and for a placement with as few needs as they have.
EXACT_SERVERS = 8
EXACT_NEEDS = 2_400
MOST_SERVERS = 1_000
#: Batches times functions. Where the planner places the input, it aims for the first.
TYPICAL_VALUES = 60_000
MOST_VALUES = 2_000_000
MOST_TURNS = 3
#: Loads that differ by less are equal, as far as floats can tell.
TIE = 1e-7


@dataclass(frozen=True)
class Optimum:
    """A plan, and what is known of how good it is for its shares of the functions."""

    plan: Plan
    #: No shuffle of any kind has a lower load, with this storage or this placement.
    bound: Fraction
    #: Whether no one-shot XOR plan has. If so, `plan.scheme` has a certificate that says why.
    optimal: bool
    #: What was held fixed.
    over: Literal["storage", "placement"]

    @property
    def report(self) -> Report:
        gap = self.plan.load - self.bound
        optimal = self.optimal or not gap
        figures = {"L_lower_bound": str(self.bound), "gap": str(gap), "optimal": optimal}
        return Report(self.plan, figures, self._remarks())

    def _remarks(self) -> list[str]:
        load = self.plan.load
        fixed = (
            "this placement" if self.over == "placement" else "any placement within this storage"
        )
        scope = f"with {fixed} and these shares of the functions"
        if load == self.bound:
            return [f"Optimal: {scope}, no shuffle of any kind has a lower load."]
        bound = f"no shuffle of any kind has L < {legible(self.bound)}"
        if self.bound:
            bound += f"; this plan's is {float(load / self.bound):.3g} times that"
        if self.optimal:
            return [f"Optimal: {scope}, no one-shot XOR plan has a lower load.", f"Bound: {bound}."]
        return [f"Bound: {scope}, {bound}."]

    def _repr_html_(self) -> str:
        return self.report.as_html()


def least_load(
    storage: Sequence[Number] | Cluster, reduces: Sequence[Number | None] | None = None
) -> Optimum:
    """The placement and shuffle for servers that can each store that share of the input.

    `reduces` has each server's share of the functions. Those left out are chosen by a search.

    >>> least_load(["2/3", "2/3", "2/3", "1/2", "1/2"], ["1/3", "1/3", "1/3", 0, 0]).plan.load
    Fraction(1, 9)
    """
    cluster = _as_cluster(storage, reduces)
    names, rooms = cluster.names, cluster.storage_shares()
    given = [node.reduces for node in cluster.servers]
    if len(names) > MOST_SERVERS:
        raise InputError(
            f"the least load is for up to {MOST_SERVERS:,} servers; got {len(names):,}"
        )
    least = None
    if len(names) <= EXACT_SERVERS:
        with _or_rule_of_thumb():
            least = _exact_plan(names, rooms, _chosen_functions(rooms, given))
    plan = least or min(_large_plans(names, rooms, given), key=lambda plan: plan.load)
    validate(plan)
    shares = [Fraction(len(server.reduces), plan.functions) for server in plan.servers]
    return Optimum(plan, storage_bound(rooms, shares), least is not None, "storage")


def best_shuffle(placement: Plan) -> Optimum:
    """The messages of least load for a plan's servers and batches. Its own are not used."""
    _check_placement(placement)
    names = [server.name for server in placement.servers]
    number = {name: k for k, name in enumerate(names)}.__getitem__
    unit = lcm(*(batch.share.denominator for batch in placement.batches))
    batches = [
        Stretch(int(b.share * unit), set_of(map(number, b.mappers))) for b in placement.batches
    ]
    messages, found = _shuffle(names, batches, [server.reduces for server in placement.servers])
    plan = Plan(placement.servers, placement.batches, messages, _record(names, found))
    validate(plan)
    return Optimum(plan, plan.lower_bound, found is not None, "placement")


@contextmanager
def _or_rule_of_thumb() -> Iterator[None]:
    """Leave the block if a programme is not solved."""
    try:
        yield
    except Unsolved as error:
        notice(f"{error}: a rule of thumb is used in place of the programme")


def _as_cluster(
    storage: Sequence[Number] | Cluster, reduces: Sequence[Number | None] | None
) -> Cluster:
    if isinstance(storage, Cluster):
        if reduces is not None:
            raise InputError("a cluster has its own shares of the functions: leave out `reduces`")
        return storage
    reduces = [None] * len(storage) if reduces is None else reduces
    if len(reduces) != len(storage):
        raise InputError(f"`reduces` must have {len(storage)} shares; got {len(reduces)}")
    nodes = []
    for k, (room, share) in enumerate(zip(storage, reduces, strict=True), 1):
        if (stored := exact.read(room, "a share in `storage`").value) > 1:
            raise InputError(f"a share in `storage` must be at most 1; got {room}")
        reduced = None if share is None else exact.read(share, "a share in `reduces`").value
        nodes.append(Node(f"w{k}", storage=stored, reduces=reduced))
    return Cluster(tuple(nodes))


def _check_placement(plan: Plan) -> None:
    validate(plan)
    if plan.sums or any(len(reducers) > 1 for reducers in plan.reducers):
        raise InputError("the planner takes one reducer for each function, and no sums")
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


def _for_load(programme: Programme, lacks: Sequence[Lack]) -> Programme:
    programme.costs = {("send", *send): 1 for send in shuffles.meet(programme, lacks)}
    return programme


def storage_programme(rooms: Sequence[Fraction], shares: Sequence[Amount]) -> Programme:
    """Its least cost is the least load of a one-shot XOR plan."""
    anywhere = Holding(set_of(range(len(rooms))))
    options = [*subsets(anywhere.servers)]
    programme, lacks = shuffles.choosing_mappers({anywhere: (1, options)}, shares)
    for mappers in options:
        for k in members(mappers):
            programme.put(("storage", k), ("map", anywhere, mappers), -1)
    for k, room in enumerate(rooms):
        programme.require(("storage", k), -room)
    return _for_load(programme, lacks)


def _shares(counts: Sequence[int]) -> list[Fraction]:
    total = sum(counts)
    return [Fraction(count, total) for count in counts]


def _placement(found: Solution) -> dict[Servers, Amount]:
    return {mappers: share for (_, _, mappers), share in columns(found.values, "map")}


def _on_the_largest(rooms: Sequence[Fraction], given: Given, count: int) -> list[int]:
    """Equal shares of the functions that are not given, for that many of the largest servers."""
    free = sorted((k for k, share in enumerate(given) if share is None), key=lambda k: -rooms[k])
    chosen = set(free[:count])
    return deal_functions([k in chosen for k in range(len(rooms))], given, overload=1 + TIE)


def _chosen_functions(rooms: Sequence[Fraction], given: Given) -> list[int]:
    """Start from equal shares, and choose shares and placement by turns from the best two."""
    tried: dict[tuple[int, ...], Solution] = {}

    def load(counts: Sequence[int]) -> float:
        if tuple(counts) not in tried:
            tried[tuple(counts)] = storage_programme(rooms, _shares(counts)).solve()
        return float(tried[tuple(counts)].cost)

    starts = [_on_the_largest(rooms, given, n) for n in range(given.count(None) or 1, 0, -1)]
    if given.count(None) < 2:
        return starts[0]
    for counts in sorted(starts, key=load)[:2]:
        for _ in range(MOST_TURNS):
            before, placement = load(counts), _placement(tried[tuple(counts)])
            better = _for_load(*shuffles.choosing_shares(placement, given)).solve()
            weights = [better.values.get(("reduce", k), 0) for k in range(len(rooms))]
            counts = deal_functions(weights, given, overload=1 + TIE)
            if better.cost > before - TIE or load(counts) > before - TIE:
                break
    least = min(map(load, tried))
    return next(list(counts) for counts in tried if load(counts) < least + TIE)


def _exact_plan(names: Sequence[str], rooms: Sequence[Fraction], counts: Sequence[int]) -> Plan:
    found = storage_programme(rooms, _shares(counts)).solve_exactly()
    placement = sorted(_placement(found).items(), key=lambda item: members(item[0]))
    _check_values(len(placement), sum(counts))
    unit = lcm(*(share.denominator for _, share in placement))
    batches = [Stretch(int(share * unit), mappers) for mappers, share in placement]
    functions = numbered(counts)
    plan = assemble(names, functions, batches, _exact_messages(names, batches, functions, found))
    # A family that does as well has equal pieces, and is easier to read.
    family = families.least_load(names, rooms, _shares(counts), most_terms=TYPICAL_VALUES)
    plan = family if family and family.load == plan.load else plan
    return replace(plan, scheme=_record(names, found, rooms))


def _exact_messages(
    names: Sequence[str], batches: Sequence[Stretch], functions: Functions, found: Solution
) -> tuple[Message, ...]:
    unit = sum(batch.size for batch in batches) * sum(map(len, functions))
    grain = lcm(*((value * unit).denominator for value in found.values.values()))
    multicasts = Multicasts([Stretch(size * grain, on) for size, on in batches], functions)
    multicasts.follow(found.values, unit * grain)
    return multicasts.messages(names)


def _shuffle(
    names: Sequence[str], batches: Sequence[Stretch], functions: Functions
) -> tuple[tuple[Message, ...], Solution | None]:
    """The messages, and the programme's solution if it was small enough to solve."""
    sizes: dict[Servers, int] = defaultdict(int)
    for size, mappers in batches:
        sizes[mappers] += size
    reducers, total = set_of(k for k, own in enumerate(functions) if own), sum(sizes.values())
    if shuffles.count_needs(sizes, reducers, EXACT_NEEDS) <= EXACT_NEEDS:
        fixed = {Holding(on): (Fraction(size, total), [on]) for on, size in sizes.items()}
        programme = _for_load(*shuffles.choosing_mappers(fixed, _shares([*map(len, functions)])))
        with _or_rule_of_thumb():
            found = programme.solve_exactly()
            return _exact_messages(names, batches, functions, found), found
    return greedy_messages(names, batches, functions), None


def _record(
    names: Sequence[str], found: Solution | None, rooms: Sequence[Fraction] | None = None
) -> dict[str, Any]:
    """The plan's `scheme`. The certificate is the dual of the programme: docs/planner.md."""
    if found is None:
        return {"name": "greedy"}
    prices = [
        [names[k], [names[j] for j in members(holders)], str(price)]
        for (_, k, holders), price in sorted(columns(found.prices, "need"))
    ]
    certificate: dict[str, Any] = {"prices": prices}
    if rooms is not None:
        rents = (found.prices.get(("storage", k), 0) for k in range(len(names)))
        certificate |= {"storage": _by_name(names, rooms), "rents": _by_name(names, [*rents])}
    return {"name": "least load", "certificate": certificate}


def _by_name(names: Sequence[str], amounts: Sequence[Fraction]) -> Mapping[str, str]:
    return dict(zip(names, map(str, amounts), strict=True))


def _large_plans(names: Sequence[str], rooms: Sequence[Fraction], given: Given) -> Iterator[Plan]:
    """The best built-in family, and scattered input with all reducing or only the largest."""
    if family := families.least_load(names, rooms, given, most_terms=2 * TYPICAL_VALUES):
        yield family
    free = given.count(None)
    starts = {tuple(_on_the_largest(rooms, given, max(free // part, 1))) for part in (1, 3, 9)}
    for counts in sorted(starts):
        _check_values(len(names), sum(counts))
        batches = _scattered(rooms, max(TYPICAL_VALUES // len(starts) // sum(counts), len(names)))
        messages, _ = _shuffle(names, batches, numbered(counts))
        plan = assemble(names, numbered(counts), batches, messages)
        yield replace(plan, scheme={"name": "scattered"})


def _scattered(rooms: Sequence[Fraction], cells: int) -> list[Stretch]:
    """Cut the input in equal cells. Each server takes, at random, those with the fewest copies."""
    taken = [int(room * cells) for room in rooms]
    if sum(taken) < cells:  # too tight for whole cells
        unit = min(lcm(*(room.denominator for room in rooms)), 10 ** (limits.MAX_SHARE_DIGITS - 1))
        return wrapped({k: int(room * unit) for k, room in enumerate(rooms)}, unit)
    random, copies, mappers = np.random.default_rng(0), np.zeros(cells), [0] * cells
    for k, count in enumerate(taken):
        chosen = np.argsort(copies + random.random(cells))[:count]
        copies[chosen] += 1
        for cell in chosen.tolist():
            mappers[cell] |= 1 << k
    sizes: dict[Servers, int] = defaultdict(int)
    for on in sorted(mappers):
        sizes[on] += 1
    return [Stretch(size, on) for on, size in sizes.items()]
