"""Doing without some servers, from any plan's data alone.

`recover` gives the plan for the survivors of a loss, and `crews` says which slow servers a job
need never wait for. This module decides who maps and reduces, and `messages` what is sent.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from fractions import Fraction
from itertools import islice

from msgspec.structs import replace

from design.errors import InputError, Unrecoverable
from design.plan import Batch, Plan, Server, Term
from design.plan.validate import validate
from design.recovery.messages import shuffle


def recover(plan: Plan, lost: Iterable[str]) -> Plan:
    """The plan for the servers that are left, with no new mapping.

    Batches and functions keep their numbers. Functions with no reducer left are spread evenly over
    the fast servers, in the order of `lost`: adding a server to its end moves only what that server
    reduced. Raises Unrecoverable when a batch has no holder left or no fast server is alive.
    """
    validate(plan)
    in_turn = [lost] if isinstance(lost, str) else list(dict.fromkeys(lost))
    gone = set(in_turn)
    unknown = gone.difference(server.name for server in plan.servers)
    if unknown:
        raise InputError(f"the plan has no server named {', '.join(sorted(map(repr, unknown)))}")
    if not gone:
        return plan
    names = [server.name for server in plan.servers if server.name in gone]
    batches = _surviving_batches(plan, gone, f"without {', '.join(names)}")
    if isinstance(lost, Set):  # it has no order of its own
        in_turn = names
    new_reducers = _new_reducers(plan, in_turn)
    scheme = {"name": "recovery", "without": names}
    servers = _surviving_servers(plan, gone, new_reducers)
    left = Plan(servers, batches, (), scheme, plan.sums, plan.forwarding)
    return replace(left, messages=shuffle(left, plan.messages, moved=new_reducers))


def with_one_replica(plan: Plan) -> Plan:
    """The plan in which one of each batch's mappers maps it, and every value is sent uncoded.

    Fast servers share the batches evenly where they can. Servers left with no work are dropped.
    """
    fast = set(plan.fast)
    mapped: dict[str, Fraction] = defaultdict(Fraction)
    batches = []
    for batch in plan.batches:
        mapper = min(batch.mappers, key=lambda name: (name not in fast, mapped.get(name, 0)))
        mapped[mapper] += batch.share
        batches.append(replace(batch, mappers=(mapper,)))
    servers = tuple(server for server in plan.servers if server.reduces or server.name in mapped)
    left = Plan(servers, tuple(batches), (), {"name": "one replica"}, plan.sums)
    return replace(left, messages=shuffle(left, (), moved=range(plan.functions)))


def _surviving_batches(plan: Plan, gone: set[str], without: str) -> tuple[Batch, ...]:
    if gone.issuperset(plan.fast):
        raise Unrecoverable(f"{without}, no fast server is alive")
    batches = []
    for number, batch in enumerate(plan.batches):
        mappers = tuple([name for name in batch.mappers if name not in gone])
        if not mappers:
            raise Unrecoverable(f"{without}, batch {number} has no holder")
        batches.append(Batch(batch.share, mappers, batch.job))
    return tuple(batches)


def _new_reducers(plan: Plan, lost: list[str]) -> dict[int, str]:
    """The new reducer of each function that has lost all of its own, one loss after another."""
    position = {server.name: i for i, server in enumerate(plan.servers)}
    own = {server.name: server.reduces for server in plan.servers}
    reducers_left = [len(names) for names in plan.reducers]
    inherited: dict[str, list[int]] = {name: [] for name in plan.fast}
    for name in lost:
        orphans = []
        for function in own[name]:
            reducers_left[function] -= 1
            if not reducers_left[function]:
                orphans.append(function)
        orphans += inherited.pop(name, [])
        if orphans:
            _deal(orphans, inherited, position[name], own)
    new_reducers = {}
    for name, functions in inherited.items():
        new_reducers.update(dict.fromkeys(functions, name))
    return new_reducers


def _deal(
    orphans: list[int],
    inherited: dict[str, list[int]],
    start: int,
    own: Mapping[str, Sequence[int]],
) -> None:
    """Even out what is `inherited`. Odd functions go to those with the fewest of their `own`."""
    new_reducers = list(inherited)
    start %= len(new_reducers)
    new_reducers = new_reducers[start:] + new_reducers[:start]
    each, odd = divmod(len(orphans) + sum(map(len, inherited.values())), len(new_reducers))
    due = dict.fromkeys(new_reducers, each)
    for name in sorted(new_reducers, key=lambda name: (-len(inherited[name]), len(own[name])))[
        :odd
    ]:
        due[name] += 1
    functions = iter(orphans)
    for name in new_reducers:
        inherited[name] += islice(functions, due[name] - len(inherited[name]))


def _surviving_servers(
    plan: Plan, gone: set[str], new_reducers: dict[int, str]
) -> tuple[Server, ...]:
    gained = defaultdict(list)
    for function, name in new_reducers.items():
        gained[name].append(function)
    return tuple(
        replace(server, reduces=(*server.reduces, *gained[server.name]))
        for server in plan.servers
        if server.name not in gone
    )


def crews(plan: Plan) -> list[tuple[str, ...]]:
    """The optional servers, in their crews.

    A slow server is *optional* if all that it does is to send values which fast servers map too.
    Servers whose messages share a value make a *crew*, and are optional only together. In the
    asymmetric scheme each slow server is a crew by itself.
    """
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
