"""A plan that the user gave, whole or in part: fill in the rest, and give each server a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client

from design import InputError, Plan, build, exact, parameters
from design.planner import Workload, predict
from executor.errors import RunFailed
from executor.notices import notice
from executor.planning import speeds
from executor.planning.assignment import Assignment, Given
from executor.planning.cluster import Member, named
from executor.planning.description import describe
from executor.planning.remembering import measured
from executor.planning.workers import running, short_of_memory
from executor.settings import Settings
from executor.waiting import in_thread

#: Transports differ on the network, so they are compared on a job that is little else.
ALL_NETWORK = Workload.unplaced(10**9, map_ratio=1000, reduce_ratio=1000)


async def fit(
    client: Client, given: Given, settings: Settings, fixed: Mapping[str, str] | None = None
) -> Assignment:
    """`fixed` has each server's worker, by name or address, if they are settled already."""
    fast = settings.fast_names()
    if not isinstance(given, Plan):
        arguments = await _completed(client, given, fast)
        given = await in_thread(lambda: build(**arguments))
    if fixed:
        able, paused = await running(client, 0)
        workers = dict(zip(fixed, _named(able, paused, [*fixed.values()], "the plan"), strict=True))
    else:
        workers = await _workers(client, given, fast)
    if settings.transport != "auto":
        return Assignment(given, workers, settings.transport)
    return await _with_best_transport(client, given, workers, settings)


async def _completed(
    client: Client, given: Mapping[str, Any], fast: Sequence[str]
) -> Mapping[str, Any]:
    """K is the cluster's size, and λ follows from the fast workers, named or measured."""
    if "K" in parameters.missing(given):
        given = {**given, "K": len((await running(client, 2))[0])}
    if "lam" not in parameters.missing(given):
        return given
    K = exact.whole(given["K"], "K", 10**6, least=2)
    if fast:
        return {**given, "lam": f"{len(fast)}/{K}"}
    known = await _speeds(client, (await running(client, K))[0])
    found = speeds.suggest({worker: known[worker] for worker in speeds.fastest_first(known)[:K]})
    given = {**given, "lam": str(found.lam)}
    if not given.keys() & {"beta", "r_star"} and given.get("scheme") != "resolvable":
        given["r_star"] = str(found.r_star)
    notice(
        f"by their speeds, the fast workers are {', '.join(w.name for w in found.fast)}: "
        f"λ = {found.lam} and β = {round(found.beta, 1):g}, which suggest r* = {found.r_star}"
    )
    return given


async def _workers(client: Client, plan: Plan, wanted: Sequence[str]) -> dict[str, Member]:
    """The fast servers go in order on the fast workers, and the slow ones on the next."""
    able, paused = await running(client, len(plan.servers))
    servers = [*plan.fast, *(server.name for server in plan.servers if server.role == "slow")]
    if wanted:
        first = _named(able, paused, wanted, "`fast`")
        if len(first) != len(plan.fast):
            raise InputError(
                f"the plan has {len(plan.fast)} fast servers; `fast` names {len(first)}"
            )
    elif {worker.name for worker in (*able, *paused)}.issuperset(servers):
        first = _named(able, paused, servers, "the plan")
    else:
        first = speeds.fastest_first(await _speeds(client, able))
    return dict(zip(servers, dict.fromkeys([*first, *able]), strict=False))


def _named(
    able: Sequence[Member], paused: Sequence[Member], names: Sequence[str], by: str
) -> list[Member]:
    chosen = named([*able, *paused], names, by)
    if stuck := [worker for worker in chosen if worker.paused]:
        raise RunFailed(f"{short_of_memory(stuck)}, and {by} names it")
    return chosen


async def _speeds(client: Client, workers: Sequence[Member]) -> dict[Member, float]:
    return (await measured(client, workers, network=None)).speeds(workers)


async def _with_best_transport(
    client: Client, plan: Plan, workers: Mapping[str, Member], settings: Settings
) -> Assignment:
    found = await describe(client, settings)
    nodes = {node.name: node for node in found.cluster.servers}
    used = [server.name for server in plan.servers]
    renamed = tuple(replace(nodes[workers[server].name], name=server) for server in used)
    cluster = replace(found.cluster, servers=renamed)

    def seconds(transport: str) -> float:
        return predict(cluster, ALL_NETWORK, plan, transport).seconds

    transport = await in_thread(lambda: min(found.transports, key=seconds))
    why = f"{transport}, the quickest for this plan of {', '.join(found.transports)}"
    notice(f"chose {why}")
    rate = found.link_rate([workers[server].name for server in used])
    return Assignment(plan, workers, transport, link_rate=rate, pace=found.pace(transport), why=why)
