"""The evidence that a plan's load is least, as JSON data for its file."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from design.errors import notice
from design.plan import Plan
from design.plan.standing import BoundMethod
from design.planner import programme as shuffles
from design.planner.bounds import WeightedBound, converse
from design.planner.cut_sets import EXACT_SERVERS
from design.planner.cuts import CountColumn, CutColumn, RuleColumn
from design.planner.linear import Programme, Solution, Unsolved
from design.planner.problem import Problem, RoomLeft
from design.planner.programme import Need, TooLarge
from design.planner.sets import ServerSet, lowest, members

#: The one-shot programme is solved for a placement with as few needs as eight servers have,
EXACT_NEEDS = 2_400
#: and with this many columns of a kind, which eight servers with any reducers are within.
MOST_COLUMNS = 60_000


class Evidence(NamedTuple):
    certificate: dict[str, object]
    method: BoundMethod


def find_evidence(plan: Plan, storage: Sequence[Fraction] | None) -> Evidence:
    """For any plan with no sums: the best bound for its placement, or for that storage."""
    problem = Problem.of(plan, storage)
    proof = converse(problem, enough=plan.load)
    one_shot = best_one_shot(problem) if proof.bound < plan.load else None
    return Evidence(written(plan, problem, proof, one_shot), proof.method)


def one_shot_programme(problem: Problem) -> Programme:
    """Its least cost is the least load of a one-shot XOR plan. Raises TooLarge past the limits."""
    if problem.storage is not None and problem.K > EXACT_SERVERS:
        raise TooLarge
    if shuffles.count_needs(problem.placement, problem.reducing, EXACT_NEEDS) > EXACT_NEEDS:
        raise TooLarge
    programme = Programme()
    xors = shuffles.meet(programme, problem.lacks(programme), MOST_COLUMNS)
    programme.costs = dict.fromkeys(xors, 1)
    return programme


def best_one_shot(problem: Problem) -> Solution[Fraction] | None:
    """None if the programme is too large, or is not solved in time."""
    try:
        return one_shot_programme(problem).solve_exactly()
    except TooLarge:
        return None
    except Unsolved as error:
        notice(f"{error}: the best one-shot plan is not known")
        return None


def written(
    plan: Plan, problem: Problem, proof: WeightedBound, one_shot: Solution[Fraction] | None
) -> dict[str, object]:
    names = [server.name for server in plan.servers]
    rules = [_rule(names, rule, weight) for rule, weight in proof.weights.items()]
    over_all: dict[str, object] = {"rules": rules}
    certificate: dict[str, object] = {"converse": over_all}
    if problem.storage is not None and proof.rents is not None:
        certificate["storage"] = _by_name(names, problem.storage)
        over_all["rents"] = _by_name(names, proof.rents)
    if one_shot:
        certificate["prices"] = _prices(names, one_shot)
    if one_shot and problem.storage is not None:
        rents = [one_shot.prices.get(RoomLeft(k), Fraction()) for k in range(problem.K)]
        certificate["rents"] = _by_name(names, rents)
    return certificate


def _rule(names: Sequence[str], rule: RuleColumn, weight: Fraction) -> dict[str, object]:
    kind = {CountColumn: "count", CutColumn: "cut"}.get(type(rule), "fall")
    data = {"rule": kind, "weight": str(weight), "servers": _named(names, rule.servers)}
    if kind != "count":
        data["senders"] = _named(names, rule.senders)
    if kind == "fall":
        data["within"] = _named(names, rule.within)
    return dict(data)


def _prices(names: Sequence[str], one_shot: Solution[Fraction]) -> list[object]:
    prices = one_shot.prices_of(Need)
    entries: list[object] = []
    for need in sorted(prices, key=lambda need: (need.wanters, need.holders)):
        several = need.wanters.bit_count() > 1
        wanters = _named(names, need.wanters) if several else names[lowest(need.wanters)]
        entries.append([wanters, _named(names, need.holders), str(prices[need])])
    return entries


def _named(names: Sequence[str], servers: ServerSet) -> list[str]:
    return [names[k] for k in members(servers)]


def _by_name(names: Sequence[str], amounts: Sequence[Fraction]) -> dict[str, str]:
    return dict(zip(names, map(str, amounts), strict=True))
