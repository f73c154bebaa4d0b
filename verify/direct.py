"""Find, in one pass, the components that nearly all schemes are made of. This file is trusted.

A term is *direct* when its reducer receives a message in which it lacks that term alone. The
shape of that, and of a sender that has mapped all of a message, depends only on the number of
terms. Sets of servers are bit masks here, so a message costs one step a term, not one for each
term and receiver.
"""

from functools import cache
from typing import NamedTuple

from design.plan import Plan, Term


class Scan(NamedTuple):
    """Each server's direct terms with a message for each, and the messages with a bad sender."""

    direct: dict[str, dict[Term, int]]
    unsendable: list[int]


def scan(plan: Plan) -> Scan:
    """Read a valid plan once."""
    bit = {server.name: 1 << place for place, server in enumerate(plan.servers)}
    # A valid plan lists no server twice, so a sum of bits is their union.
    mask = cache(lambda names: sum(map(bit.__getitem__, names)))
    everyone = mask(tuple(bit))
    lacks = [everyone ^ mask(batch.mappers) for batch in plan.batches]
    result = Scan({name: {} for name in bit}, [])
    reducer = {f: bit[server.name] for server in plan.servers for f in server.reduces}
    found = {f: result.direct[server.name] for server in plan.servers for f in server.reduces}
    for number, message in enumerate(plan.messages):
        lack_any = lack_several = 0
        for term in message.terms:
            lacking = lacks[term.batch]
            lack_several |= lack_any & lacking
            lack_any |= lacking
        if lack_any & bit[message.sender]:
            result.unsendable.append(number)
        able = mask(message.receivers) & ~lack_several
        for term in message.terms:
            if able & reducer[term.function] & lacks[term.batch]:
                found[term.function].setdefault(term, number)
    return result
