"""Fit a plan to a cluster: fill in the parameters left out, and give each server a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from distributed import Client

from design import InputError, Plan, exact
from design.cli import PlanChoice
from executor.client.cluster import Crew, Member, members, named
from executor.client.planning import speeds
from executor.client.progress import notice

MOST_LOCAL_WORKERS = 128

# Timings are noisy. Keeping them gives a client's jobs the same plan on the same workers, without
# which two shuffled frames could not be merged.
_KNOWN_SPEEDS: WeakKeyDictionary[Client, Mapping[Member, float]] = WeakKeyDictionary()


def is_whole(choice: PlanChoice) -> bool:
    """Whether the choice makes a plan without a look at the cluster."""
    return bool(choice.plan_file or (choice.K and (choice.lam or choice.r or choice.pda)))


def for_local_cluster(choice: PlanChoice) -> PlanChoice:
    """Local workers are all alike, so there is nothing to measure."""
    if is_whole(choice):
        return choice
    if choice.K is None and (choice.lam or choice.r or choice.pda):
        raise InputError("give --K, the number of local workers to start")
    K = exact.whole(choice.K or 5, "K", MOST_LOCAL_WORKERS, least=2)
    notice(f"no λ given: {(K + 1) // 2} of the {K} local workers are taken as fast")
    return replace(choice, K=str(K), lam=f"{(K + 1) // 2}/{K}")


class Casting:
    def __init__(self, client: Client, fast: Sequence[str]) -> None:
        self._client, self._fast = client, fast
        self._speeds = _KNOWN_SPEEDS.get(client, {})

    async def complete(self, choice: PlanChoice) -> PlanChoice:
        """K is the cluster's size, and λ follows from the fast workers, named or measured."""
        workers = await members(self._client, 2)
        K = exact.whole(choice.K or len(workers), "K", 10**6, least=2)
        choice = replace(choice, K=str(K))
        if is_whole(choice):
            return choice
        if self._fast:
            return replace(choice, lam=f"{len(self._fast)}/{K}")
        measured = await self._measured(await members(self._client, K))
        found = speeds.suggest({w: measured[w] for w in speeds.fastest_first(measured)[:K]})
        choice = replace(choice, lam=str(found.lam))
        if not (choice.beta or choice.r_star) and choice.scheme != "resolvable":
            choice = replace(choice, r_star=str(found.r_star))
        notice(
            f"by their speeds, the fast workers are {', '.join(w.name for w in found.fast)}: "
            f"λ = {found.lam} and β = {round(found.beta, 1):g}, which suggest r* = {found.r_star}"
        )
        return choice

    async def crew(self, plan: Plan) -> Crew:
        """The fast servers go in order on the fast workers, and the slow ones on the next."""
        workers = await members(self._client, len(plan.servers))
        fast, slow = ([s.name for s in plan.servers if s.role == r] for r in ("fast", "slow"))
        if self._fast:
            first = named(workers, self._fast, "--fast")
            if len(first) != len(fast):
                raise InputError(
                    f"the plan has {len(fast)} fast servers; --fast names {len(first)}"
                )
        elif {worker.name for worker in workers}.issuperset(fast + slow):
            first = named(workers, fast + slow, "the plan")
        else:
            first = speeds.fastest_first(await self._measured(workers))
        order = dict.fromkeys([*first, *workers])
        return Crew(self._client, dict(zip(fast + slow, order, strict=False)))

    async def _measured(self, workers: Sequence[Member]) -> Mapping[Member, float]:
        if list(self._speeds) != list(workers):
            self._speeds = await speeds.measure(self._client, workers)
            if all(self._speeds.values()):  # one that did not answer is asked again next time
                _KNOWN_SPEEDS[self._client] = self._speeds
        return self._speeds
