"""The plan to go on with once servers are lost."""

from collections import Counter
from collections.abc import Collection, Sequence
from math import gcd
from typing import NamedTuple

from msgspec.structs import replace

from design import Plan, Server, recover
from executor.exchange.duties import Function, Section

MOST_SECTIONS = 6


class Lineage(NamedTuple):
    """The job's first plan, as amended for the losses so far. Each recovery starts from it."""

    plan: Plan
    #: What each of its function numbers stands for.
    functions: list[Function]


def without(
    lineage: Lineage,
    lost: Sequence[str],
    standbys: Sequence[Sequence[str]],
    spread: bool,
    stragglers: Collection[str] = (),
) -> tuple[Lineage, Plan]:
    """The amended lineage and the recovery plan. Raises Unrecoverable.

    `lost` is in the order of the losses.
    `standbys` are the others that could map each batch, if any. With `spread`, a lost server's
    functions may be cut in sections, so that all the heirs share them. `stragglers` inherit
    nothing, unless no other fast server is left.
    """
    if standbys:
        lineage = Lineage(_with_standbys(lineage.plan, lost, standbys), lineage.functions)
    left = [name for name in lineage.plan.fast if name not in lost]
    heirs = [name for name in left if name not in stragglers] or left
    if spread:
        lineage = _with_sections(lineage, lost[-1], min(len(heirs), MOST_SECTIONS))
    passed_over = set(left).difference(heirs)
    servers = [
        replace(s, role="slow") if s.name in passed_over else s for s in lineage.plan.servers
    ]
    return lineage, recover(replace(lineage.plan, servers=tuple(servers)), lost)


def _with_standbys(plan: Plan, lost: Sequence[str], standbys: Sequence[Sequence[str]]) -> Plan:
    """Give each batch that has no mapper left a new one, and the job a reducer if it has none."""
    batches, added = list(plan.batches), Counter[str]()
    for number, batch in enumerate(batches):
        able = [name for name in standbys[number] if name not in lost]
        if able and all(name in lost for name in batch.mappers):
            name = min(able, key=added.__getitem__)
            added[name] += 1
            batches[number] = replace(batch, mappers=(*batch.mappers, name))
    known = {server.name for server in plan.servers}
    servers = [*plan.servers, *(Server(name, "slow") for name in added if name not in known)]
    if all(name in lost for name in plan.fast):
        servers = [replace(server, role="fast") for server in servers]
    return replace(plan, servers=tuple(servers), batches=tuple(batches))


def _with_sections(lineage: Lineage, last: str, heirs: int) -> Lineage:
    """Cut the functions of the server lost last. Those of earlier ones may be half reduced.

    Each section becomes a function of that server, and `design.recover` then deals them out.
    """
    plan, functions = lineage.plan, list(lineage.functions)
    servers = []
    for server in plan.servers:
        reduces = list(server.reduces)
        whole = all(functions[f] == f and len(plan.reducers[f]) == 1 for f in reduces)
        if server.name == last and whole and len(reduces) < heirs:
            count = heirs // gcd(heirs, len(reduces))
            for function in server.reduces if count > 1 else ():
                functions[function] = Section(function, 0, count)
                reduces += range(len(functions), len(functions) + count - 1)
                functions += [Section(function, number, count) for number in range(1, count)]
        servers.append(replace(server, reduces=tuple(reduces)))
    return Lineage(replace(plan, servers=tuple(servers)), functions)
