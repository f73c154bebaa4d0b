"""What the other servers send in the place of a crew of optional ones.

The *cover plan* is the recovery plan without any optional server. No value is in the messages of
two crews, so each crew's values can come by the plan or by the cover plan, whichever way the
others' come. For each value, a reducer runs the steps of the one proof or of the other.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from design import Plan
from design.recovery import value_of
from executor.exchange.protocol import Function, Servers
from executor.planning.programs import Operation, Programs, uses_by_message
from executor.planning.schedule import load
from verify import Send


class Cover(NamedTuple):
    """The part of the cover plan that stands in for one crew."""

    programs: Programs
    batches: set[int]
    #: By how much the load rises, if all of the crew's values come this way.
    extra_load: Fraction


def covers(
    plan: Plan,
    crews: Sequence[Servers],
    cover_plan: Plan,
    programs: Programs,
    functions: Sequence[Function],
) -> list[Cover]:
    """Divide the cover plan's proved `programs` between the crews."""
    found = []
    for crew, own in zip(crews, _divided(plan, crews, programs), strict=True):
        planned = tuple(message for message in plan.messages if message.sender in crew)
        instead = tuple(cover_plan.messages[number] for number in uses_by_message(own))
        batches: set[int] = set()
        for message in instead:
            for term in message.terms:
                batches.update(term.batches)
        planned_load = load(replace(plan, messages=planned), functions)
        cover_load = load(replace(cover_plan, messages=instead), functions)
        found.append(Cover(own, batches, cover_load - planned_load))
    return found


def _divided(plan: Plan, crews: Sequence[Servers], programs: Programs) -> Sequence[Programs]:
    """For each crew, the operations that give the values which the plan has it send."""
    crew_of_server = {server: number for number, crew in enumerate(crews) for server in crew}
    crew_of_value = {}
    for message in plan.messages:
        if message.sender in crew_of_server:
            for term in message.terms:
                crew_of_value[value_of(plan, term)] = crew_of_server[message.sender]
    divided: list[dict[str, list[Operation]]] = [{} for _ in crews]
    for server, program in programs.items():
        for operation in program:
            assert not isinstance(operation, Send), "a plan that forwards has no crews"
            crew = crew_of_value.get(value_of(plan, operation.target))
            if crew is not None:
                divided[crew].setdefault(server, []).append(operation)
    return divided
