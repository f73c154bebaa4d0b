"""A plan that the user gave, whole or in part: fill in the rest, and give each server a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from math import comb
from statistics import median
from typing import Any, NamedTuple

from distributed import Client

from design import InputError, Plan, build, parameters, parse
from design.errors import notice
from design.planner import Workload, predict
from executor.planning.assignment import Assignment, describe
from executor.planning.estimates import ALIKE_SPEEDS, tiers
from executor.planning.measuring import measured
from executor.planning.workers import WorkerInfo, wait_for_workers
from executor.settings import Settings
from executor.waiting import in_thread

#: Transports differ on the network, so they are compared on a job that is little else.
NETWORK_BOUND_JOB = Workload.unplaced(10**9, map_ratio=1000, reduce_ratio=1000)
MOST_BATCHES = 2_000  # in a plan that is suggested
MOST_BETA = 1000

#: Those arguments of `design.build` that the user has fixed.
Arguments = Mapping[str, Any]
Given = Plan | Arguments


def given_plan(plan: Plan | None) -> Given:
    if not isinstance(plan, Plan | None):
        raise InputError(f"`plan` must come from design.build or design.load; got {plan!r:.80}")
    return {} if plan is None else plan


class Suggestion(NamedTuple):
    """The asymmetric scheme's parameters, as the workers' speeds suggest them."""

    fast: Sequence[WorkerInfo]
    lam: Fraction
    #: The measured ratio of speeds, or 1 if the workers are alike.
    beta: float
    r_star: int


def fastest_first(speeds: Mapping[WorkerInfo, float]) -> list[WorkerInfo]:
    """Workers that are alike keep their order, so that an even cluster is always used alike."""
    return list(chain(*tiers(speeds, ALIKE_SPEEDS)))


def suggest(speeds: Mapping[WorkerInfo, float]) -> Suggestion:
    """Make `a` of the K workers fast and `b` slow: at the widest gap in speed, or else half."""
    K = len(speeds)
    ordered = sorted((max(speed, 1e-9) for speed in speeds.values()), reverse=True)
    a = (K + 1) // 2
    beta = 1.0
    widest = ALIKE_SPEEDS
    for count in reversed(range(1, K)):
        gap = ordered[count - 1] / ordered[count]
        if gap > widest:
            widest = gap
            a = count
            beta = min(median(ordered[:a]) / median(ordered[a:]), MOST_BETA)
    b = max(K - a, 1)
    r_star = min(max(round(beta * a / b), 1), a - 1)
    while r_star > 1 and b * comb(a, r_star) > MOST_BATCHES:
        r_star -= 1
    return Suggestion(fastest_first(speeds)[:a], Fraction(a, K), beta, r_star)


async def assign_workers(
    client: Client, given: Given, settings: Settings, fixed: Mapping[str, str] | None = None
) -> Assignment:
    """Build the plan if need be, and choose its workers, unless `fixed` names each server's."""
    fast = settings.fast_names()
    if isinstance(given, Plan):
        plan = given
    else:
        arguments = await _completed(client, given, fast)
        plan = await in_thread(lambda: build(**arguments))
    if fixed:
        chosen = (await wait_for_workers(client, 0)).named(list(fixed.values()), "the plan")
        workers = dict(zip(fixed, chosen, strict=True))
    else:
        workers = await _choose_workers(client, plan, fast)
    if settings.transport != "auto":
        return Assignment(plan, workers, settings.transport)
    return await _with_best_transport(client, plan, workers, settings)


async def _completed(client: Client, given: Arguments, fast: Sequence[str]) -> Arguments:
    """Add what is missing: K is the cluster's size, and λ follows from the fast workers."""
    arguments = dict(given)
    if "K" in parameters.missing(arguments):
        arguments["K"] = len((await wait_for_workers(client, 2)).running)
    if "lam" not in parameters.missing(arguments):
        return arguments
    K = parse.whole(arguments["K"], "K", 10**6, least=2)
    if fast:
        arguments["lam"] = f"{len(fast)}/{K}"
        return arguments
    speeds = await _speeds(client, (await wait_for_workers(client, K)).running)
    found = suggest({worker: speeds[worker] for worker in fastest_first(speeds)[:K]})
    arguments["lam"] = str(found.lam)
    has_r_star = "beta" in arguments or "r_star" in arguments
    if not has_r_star and arguments.get("scheme") != "resolvable":
        arguments["r_star"] = str(found.r_star)
    notice(
        f"by their speeds, the fast workers are {', '.join(w.name for w in found.fast)}: "
        f"λ = {found.lam} and β = {round(found.beta, 1):g}, which suggest r* = {found.r_star}"
    )
    return arguments


async def _choose_workers(client: Client, plan: Plan, fast: Sequence[str]) -> dict[str, WorkerInfo]:
    """The fast servers go in order on the fast workers, and the slow ones on the next."""
    workers = await wait_for_workers(client, len(plan.servers))
    names = {worker.name for worker in (*workers.running, *workers.paused)}
    servers = [*plan.fast, *(server.name for server in plan.servers if server.role == "slow")]
    if fast:
        first = workers.named(fast, "`fast`")
        if len(first) != len(plan.fast):
            raise InputError(
                f"the plan has {len(plan.fast)} fast servers; `fast` names {len(first)}"
            )
    elif names.issuperset(servers):
        first = workers.named(servers, "the plan")
    else:
        first = fastest_first(await _speeds(client, workers.running))
    in_order = dict.fromkeys([*first, *workers.running])
    return dict(zip(servers, in_order, strict=False))


async def _speeds(client: Client, workers: Sequence[WorkerInfo]) -> dict[WorkerInfo, float]:
    return (await measured(client, workers, network=None)).speeds(workers)


async def _with_best_transport(
    client: Client, plan: Plan, workers: Mapping[str, WorkerInfo], settings: Settings
) -> Assignment:
    found = await describe(client, settings)
    nodes = {node.name: node for node in found.cluster.servers}
    servers = [server.name for server in plan.servers]
    renamed = tuple(replace(nodes[workers[server].name], name=server) for server in servers)
    cluster = replace(found.cluster, servers=renamed)

    def seconds(transport: str) -> float:
        return predict(cluster, NETWORK_BOUND_JOB, plan, transport).seconds

    transport = await in_thread(lambda: min(found.transports, key=seconds))
    why = f"{transport}, the quickest for this plan of {', '.join(found.transports)}"
    notice(f"chose {why}")
    rate = found.link_rate([workers[server].name for server in servers])
    return Assignment(
        plan, workers, transport, link_rate=rate, medium_rate=found.medium_rate(transport), why=why
    )
