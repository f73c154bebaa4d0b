"""Which slow servers a plan can do without, and what the others then send in their place.

A slow server is *optional* if all that it does is to send values which fast servers map too.
The *cover plan* is the recovery plan without any optional server.

Servers whose messages share a value make a *crew*; in the core scheme each is a crew by itself. No
value is in the messages of two crews, so each crew's values can come by the plan or by the cover
plan, whichever way the others' come. A reducer runs the steps of the one proof or of the other.
"""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

import verify
from design import Plan, Term
from executor.exchange.duties import Function, Servers
from executor.planning import schedule
from executor.planning.schedule import Operation, Programs


class Cover(NamedTuple):
    """The part of the cover plan that stands in for one crew."""

    programs: Programs
    batches: set[int]
    #: By how much the load rises, if all of the crew's values come this way.
    extra_load: Fraction


def crews(plan: Plan) -> list[Servers]:
    """The optional servers, in their crews."""
    able = _only_sending(plan)
    if not able:
        return []
    crew_of = {server.name: frozenset([server.name]) for server in plan.servers}
    first_sender: dict[Hashable, str] = {}
    for message in plan.messages:
        for term in message.terms:
            other = first_sender.setdefault(_value(plan, term), message.sender)
            if other not in crew_of[message.sender]:
                joined = crew_of[other] | crew_of[message.sender]
                crew_of.update(dict.fromkeys(joined, joined))
    distinct = dict.fromkeys(crew_of.values())
    return [tuple(sorted(crew)) for crew in distinct if crew <= able]


def covers(
    plan: Plan,
    optional: Sequence[Servers],
    cover_plan: Plan,
    programs: Programs,
    functions: Sequence[Function],
) -> list[Cover]:
    """Divide the cover plan's proved `programs` between the `optional` crews."""
    number_of = {server: number for number, crew in enumerate(optional) for server in crew}
    owner = {
        _value(plan, term): number_of[message.sender]
        for message in plan.messages
        if message.sender in number_of
        for term in message.terms
    }
    divided: list[dict[str, list[Operation]]] = [{} for _ in optional]
    for server, program in programs.items():
        for op in program:
            assert not isinstance(op, verify.Send)
            number = owner.get(_value(plan, op.target))
            if number is not None:
                divided[number].setdefault(server, []).append(op)
    found = []
    for crew, own in zip(optional, divided, strict=True):
        used = {n for ops in own.values() for op in ops for n in getattr(op, "messages", ())}
        instead = replace(cover_plan, messages=tuple(cover_plan.messages[n] for n in used))
        planned = replace(plan, messages=tuple(m for m in plan.messages if m.sender in crew))
        batches = {batch for m in instead.messages for term in m.terms for batch in term.batches}
        extra = schedule.load(instead, functions) - schedule.load(planned, functions)
        found.append(Cover(own, batches, extra))
    return found


def _only_sending(plan: Plan) -> set[str]:
    """The slow servers that reduce and receive nothing, and map only what a fast one does."""
    if plan.forwarding:
        return set()
    able = {server.name for server in plan.servers if server.role == "slow" and not server.reduces}
    for receivers in {message.receivers for message in plan.messages}:
        able.difference_update(receivers)
    fast = set(plan.fast)
    for batch in plan.batches:
        if fast.isdisjoint(batch.mappers):
            able.difference_update(batch.mappers)
    return able


def _value(plan: Plan, term: Term) -> Hashable:
    """With sums, any value may be added to any other, so they all count as one."""
    return None if plan.sums else (term.batch, term.function)
