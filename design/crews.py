"""Which slow servers a plan can do without.

A slow server is *optional* if all that it does is to send values which fast servers map too.
Servers whose messages share a value make a *crew*, and are optional only together. In the
asymmetric scheme each slow server is a crew by itself.
"""

from collections.abc import Hashable

from design.plan import Plan, Term


def crews(plan: Plan) -> list[tuple[str, ...]]:
    """The optional servers, in their crews."""
    able = _only_sending(plan)
    if not able:
        return []
    crew_of = {server.name: frozenset([server.name]) for server in plan.servers}
    first_sender: dict[Hashable, str] = {}
    for message in plan.messages:
        for term in message.terms:
            other = first_sender.setdefault(value_of(plan, term), message.sender)
            if other not in crew_of[message.sender]:
                joined = crew_of[other] | crew_of[message.sender]
                crew_of.update(dict.fromkeys(joined, joined))
    distinct = dict.fromkeys(crew_of.values())
    return [tuple(sorted(crew)) for crew in distinct if crew <= able]


def value_of(plan: Plan, term: Term) -> Hashable:
    """With sums, any value may be added to any other, so they all count as one."""
    return None if plan.sums else (term.batch, term.function)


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
