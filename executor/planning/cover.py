"""What the other servers send in the place of a crew of optional ones.

The *cover plan* is the recovery plan without any optional server. No value is in the messages of
two crews, so each crew's values can come by the plan or by the cover plan, whichever way the
others' come. For each value, a reducer runs the steps of the one proof or of the other.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

import verify
from design import Plan
from design.crews import value_of
from executor.exchange.duties import Function, Servers
from executor.planning import schedule
from executor.planning.schedule import Operation, Programs


class Cover(NamedTuple):
    """The part of the cover plan that stands in for one crew."""

    programs: Programs
    batches: set[int]
    #: By how much the load rises, if all of the crew's values come this way.
    extra_load: Fraction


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
        value_of(plan, term): number_of[message.sender]
        for message in plan.messages
        if message.sender in number_of
        for term in message.terms
    }
    divided: list[dict[str, list[Operation]]] = [{} for _ in optional]
    for server, program in programs.items():
        for op in program:
            assert not isinstance(op, verify.Send)
            number = owner.get(value_of(plan, op.target))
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
