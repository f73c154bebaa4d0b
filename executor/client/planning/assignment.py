"""Fit a plan to a cluster: fill in the parameters left out, and give each server a worker."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client

from design import InputError, Plan, build, exact, parameters
from executor.client.cluster import Member, members, named
from executor.client.planning import speeds
from executor.client.progress import notice
from executor.client.state import Submission
from executor.io.source import Source
from executor.protocol.requests import Findings

MOST_LOCAL_WORKERS = 128

Given = Plan | Mapping[str, Any]

# Timings are noisy. Keeping them gives a client's jobs the same plan on the same workers, without
# which two shuffled frames could not be merged.
_KNOWN_SPEEDS: WeakKeyDictionary[Client, Mapping[Member, float]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Assignment:
    """What is to run, and where."""

    plan: Plan
    #: The worker of each server, and of each standby.
    workers: Mapping[str, Member]
    transport: str
    #: The pieces of input in each batch, or None to cut the input by the batches' shares.
    source: Source | None = None
    #: For each batch, the others that could map it if all its mappers are lost.
    standbys: Sequence[Sequence[str]] = ()
    #: The bytes a second that a sender can count on, if known. A slow link repays compression.
    link_rate: float | None = None
    predicted: float | None = None
    why: str | None = None


def for_local_cluster(given: Given) -> tuple[Given, list[str]]:
    """Local workers are all alike, so there is nothing to measure. Also returns their names."""
    if not isinstance(given, Plan):
        missing = parameters.missing(given)
        if "K" in missing and "lam" not in missing:
            raise InputError("give `K`, the number of local workers to start")
        if "lam" in missing:
            K = exact.whole(given.get("K", 5), "K", MOST_LOCAL_WORKERS, least=2)
            notice(f"no λ given: {(K + 1) // 2} of the {K} local workers are taken as fast")
            given = {**given, "K": K, "lam": f"{(K + 1) // 2}/{K}"}
        given = build(**given)
    return given, [server.name for server in given.servers]


async def assign(
    client: Client,
    submission: Submission,
    given: Given,
    survey: Callable[[Member], Awaitable[Findings]],
) -> Assignment:
    fast = submission.settings.fast_names()
    plan = given if isinstance(given, Plan) else build(**await _complete(client, given, fast))
    workers = await members(client, len(plan.servers))
    if submission.workers:
        chosen = named(workers, submission.workers.values(), "the plan")
        found = dict(zip(submission.workers, chosen, strict=True))
    else:
        found = await _workers(client, plan, workers, fast)
    return Assignment(plan, found, submission.settings.transport.replace("auto", "multicast"))


async def _complete(client: Client, given: Mapping[str, Any], fast: Sequence[str]) -> Any:
    """K is the cluster's size, and λ follows from the fast workers, named or measured."""
    if "K" in parameters.missing(given):
        given = {**given, "K": len(await members(client, 2))}
    if "lam" not in parameters.missing(given):
        return given
    K = exact.whole(given["K"], "K", 10**6, least=2)
    if fast:
        return {**given, "lam": f"{len(fast)}/{K}"}
    measured = await _measured(client, await members(client, K))
    found = speeds.suggest({w: measured[w] for w in speeds.fastest_first(measured)[:K]})
    given = {**given, "lam": str(found.lam)}
    if not given.keys() & {"beta", "r_star"} and given.get("scheme") != "resolvable":
        given["r_star"] = str(found.r_star)
    notice(
        f"by their speeds, the fast workers are {', '.join(w.name for w in found.fast)}: "
        f"λ = {found.lam} and β = {round(found.beta, 1):g}, which suggest r* = {found.r_star}"
    )
    return given


async def _workers(
    client: Client, plan: Plan, workers: Sequence[Member], wanted: Sequence[str]
) -> dict[str, Member]:
    """The fast servers go in order on the fast workers, and the slow ones on the next."""
    fast = list(plan.fast)
    slow = [server.name for server in plan.servers if server.role == "slow"]
    if wanted:
        first = named(workers, wanted, "`fast`")
        if len(first) != len(fast):
            raise InputError(f"the plan has {len(fast)} fast servers; `fast` names {len(first)}")
    elif {worker.name for worker in workers}.issuperset(fast + slow):
        first = named(workers, fast + slow, "the plan")
    else:
        first = speeds.fastest_first(await _measured(client, workers))
    return dict(zip(fast + slow, dict.fromkeys([*first, *workers]), strict=False))


async def _measured(client: Client, workers: Sequence[Member]) -> Mapping[Member, float]:
    known = _KNOWN_SPEEDS.get(client, {})
    if list(known) != list(workers):
        known = await speeds.measure(client, workers)
        if all(known.values()):  # one that did not answer is asked again next time
            _KNOWN_SPEEDS[client] = known
    return known
