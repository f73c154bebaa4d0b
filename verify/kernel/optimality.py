"""What a certificate shows of a proved plan: a bound on all shuffles, or on one-shot plans.

Both kinds give each set T of mappers a worth, and L is at least the mean worth of the input.

For a claim about every placement within a storage, each server also has a rent ≥ 0. Adding the
rent for what is stored, and taking off the rent for all the storage, cannot raise that mean. The
result is at least what it would be with all the input on the cheapest T.

Nothing here comes from the planner or its solver but the numbers, and any numbers that pass
give a true bound.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Literal, NamedTuple

import msgspec

from design.plan import Plan
from design.plan.planfile import private_copy
from design.plan.standing import Bound, BoundMethod, Standing
from verify.kernel.bounds import (
    Names,
    NestedCuts,
    PriceEntry,
    Prices,
    Rejected,
    Rule,
    common_denominator,
    number,
)

#: Up to this many servers, a claim about every placement is checked for each set of them.
MOST_SERVERS = 12
MOST_WORK = 50_000_000

Find = Callable[[Plan, Sequence[Fraction] | None], tuple[object, BoundMethod]]
"""Proposes a certificate for a plan's placement or for a storage, and says how it was found."""


class _WrittenConverse(msgspec.Struct, forbid_unknown_fields=True):
    rules: list[Rule]
    rents: dict[str, str] = {}


class _WrittenCertificate(msgspec.Struct, forbid_unknown_fields=True):
    storage: dict[str, str] | None = None
    converse: _WrittenConverse | None = None
    #: For one-shot plans, with the rents that go with them.
    prices: list[PriceEntry] | None = None
    rents: dict[str, str] = {}


class Converse(NamedTuple):
    """A checked proof that no shuffle of any kind is below `bound`."""

    bound: Bound
    nested_cuts: NestedCuts
    #: Empty unless the bound is for a storage.
    rents: Mapping[str, Fraction]


class _Shown(NamedTuple):
    """What a checked certificate shows, and for which storage, if for one."""

    converse: Converse | None = None
    one_shot: Bound | None = None
    storage: tuple[Fraction, ...] | None = None


@dataclass(frozen=True)
class Optimality:
    """What the certificate in a plan's file shows."""

    #: bounded: the certificate is valid, but its bound is below the plan's load.
    verdict: Literal["optimal", "bounded", "rejected"]
    #: The shuffles that the verdict and the bound are about.
    over: Literal["all", "one-shot"] | None
    bound: Fraction | None
    statement: str

    def as_json(self) -> dict[str, str | None]:
        return vars(self) | {"bound": None if self.bound is None else str(self.bound)}


@dataclass(frozen=True)
class Assessment:
    """All that has been checked of how good a proved plan is."""

    standing: Standing
    #: The proof of the standing's bound. None for the counting bound of the plan itself.
    converse: Converse | None
    certificate: Optimality | None
    #: Whether no shuffle is better for the plan's own placement, whatever the storage allows.
    best_for_placement: bool


def assess(plan: Plan, find: Find | None = None) -> Assessment:
    """Check a proved plan's certificate. If that leaves a gap, check one that `find` proposes."""
    certificate, shown = _check_file(plan)
    method = None
    if find and not plan.sums and not _is_met(plan, shown.converse):
        proposal, method = find(private_copy(plan), shown.storage)
        shown = _best_of(shown, _check_proposal(plan, proposal, shown.storage))
    converse = shown.converse
    bound = Bound(plan.lower_bound)
    if converse and (converse.bound.storage is not None or converse.bound.load >= bound.load):
        bound = converse.bound
    else:
        converse = None
    best_for_placement = plan.load in (bound.load, plan.lower_bound)
    if find and bound.storage is not None and not best_for_placement:
        proposal, _ = find(private_copy(plan), None)
        best_for_placement = _is_met(plan, _check_proposal(plan, proposal, None).converse)
    standing = Standing(plan.load, bound, shown.one_shot, method)
    return Assessment(standing, converse, certificate, best_for_placement)


def _is_met(plan: Plan, converse: Converse | None) -> bool:
    return converse is not None and converse.bound.load == plan.load


def _best_of(old: _Shown, new: _Shown) -> _Shown:
    converses = filter(None, [old.converse, new.converse])
    one_shots = filter(None, [old.one_shot, new.one_shot])
    return _Shown(
        max(converses, key=lambda converse: converse.bound.load, default=None),
        max(one_shots, key=lambda bound: bound.load, default=None),
        old.storage,
    )


def _check_proposal(plan: Plan, proposal: object, storage: Sequence[Fraction] | None) -> _Shown:
    """A proposal that fails, or that answers another question, shows nothing."""
    try:
        shown = _check(plan, proposal)
    except Rejected:
        return _Shown()
    return shown if shown.storage == storage else _Shown()


def _check_file(plan: Plan) -> tuple[Optimality | None, _Shown]:
    scheme = plan.scheme or {}
    if "certificate" not in scheme:
        return None, _Shown()
    try:
        shown = _check(plan, scheme["certificate"])
    except Rejected as error:
        statement = f"The certificate of optimality is rejected: {error}."
        return Optimality("rejected", None, None, statement), _Shown()
    one_shot_is_met = shown.one_shot and shown.one_shot.load == plan.load
    over: Literal["all", "one-shot"]
    if shown.converse and (_is_met(plan, shown.converse) or not one_shot_is_met):
        over = "all"
        bound = shown.converse.bound
        what = "shuffle of any kind"
    else:
        assert shown.one_shot
        over = "one-shot"
        bound = shown.one_shot
        what = "one-shot XOR plan"
    statement = f"With {bound.scope}, no {what} has L < {bound.load}."
    verdict: Literal["optimal", "bounded"] = "optimal" if bound.load == plan.load else "bounded"
    return Optimality(verdict, over, bound.load, statement), shown


def _check(plan: Plan, data: object) -> _Shown:
    try:
        certificate = msgspec.convert(data, _WrittenCertificate)
    except msgspec.ValidationError as error:
        raise Rejected(error) from None
    if plan.sums:
        raise Rejected("it holds only for independent values, and this plan has sums")
    storage = _storage(plan, certificate.storage)
    converse = None
    one_shot = None
    if certificate.converse is not None:
        nested_cuts = NestedCuts(plan, certificate.converse.rules)
        rents = _rents(plan, storage, certificate.converse.rents)
        converse = Converse(_bound(plan, nested_cuts, storage, rents), nested_cuts, rents)
    if certificate.prices is not None:
        prices = Prices(plan, certificate.prices)
        one_shot = _bound(plan, prices, storage, _rents(plan, storage, certificate.rents))
    main = converse.bound if converse else one_shot
    if main is None:
        raise Rejected("it has neither `converse` nor `prices`")
    if main.load > plan.load:
        raise Rejected(f"L is below its bound of {main.load}, so it is not about such a plan")
    return _Shown(converse, one_shot, storage)


def _storage(plan: Plan, written: Mapping[str, str] | None) -> tuple[Fraction, ...] | None:
    if written is None:
        return None
    rooms = _of_each_server(plan, written)
    for name, room in rooms.items():
        if room > 1:
            raise Rejected(f"the storage of {name!r} is more than the input")
        if (mapped := plan.stored[name]) > room:
            raise Rejected(f"{name!r} maps {mapped} of the input, and can store only {room}")
    return tuple(rooms.values())


def _rents(
    plan: Plan, storage: Sequence[Fraction] | None, written: Mapping[str, str]
) -> dict[str, Fraction]:
    return {} if storage is None else _of_each_server(plan, written)


def _of_each_server(plan: Plan, written: Mapping[str, str]) -> dict[str, Fraction]:
    names = [server.name for server in plan.servers]
    if set(written) != set(names):
        raise Rejected("it must give the storage and the rent of each server, and of no other")
    amounts = {name: number(written[name]) for name in names}
    common_denominator(amounts.values())
    return amounts


def placement_of(plan: Plan) -> dict[Names, Fraction]:
    """The share of the input that each set of servers maps."""
    placement: dict[Names, Fraction] = defaultdict(Fraction)
    for batch in plan.batches:
        placement[frozenset(batch.mappers)] += batch.share
    return placement


def _bound(
    plan: Plan,
    checked: NestedCuts | Prices,
    storage: tuple[Fraction, ...] | None,
    rents: Mapping[str, Fraction],
) -> Bound:
    if storage is None:
        placement = placement_of(plan)
        if frozenset() in placement:
            raise Rejected("no server maps one of the batches")
        _check_work(len(placement) * checked.work)
        worths = [share * checked.worth(mappers) for mappers, share in placement.items()]
        return Bound(sum(worths, Fraction()))
    refund = sum(rent * room for rent, room in zip(rents.values(), storage, strict=True))
    return Bound(max(_cheapest(checked, rents) - refund, Fraction()), storage)


def _cheapest(checked: NestedCuts | Prices, rents: Mapping[str, Fraction]) -> Fraction:
    """The least that any set of mappers is worth, with its rents."""
    if len(rents) > MOST_SERVERS:
        if isinstance(checked, NestedCuts):
            return checked.cheapest_by_sorting(rents)
        raise Rejected(f"prices for every placement are for up to {MOST_SERVERS} servers")
    _check_work(checked.work * 2 ** len(rents))
    costs = []
    for size in range(1, len(rents) + 1):
        for mappers in combinations(rents, size):
            costs.append(checked.worth(frozenset(mappers)) + sum(rents[k] for k in mappers))
    return min(costs)


def _check_work(steps: int) -> None:
    if steps > MOST_WORK:
        raise Rejected(f"it would take over {MOST_WORK:,} steps to check")
