"""Which plan a run goes on with when it loses a server, and whether it can spare one.

`design.recover` makes that plan. Before it is called, the job's first plan is amended in two ways:

- A batch with no mapper left goes to a fallback mapper: another worker that can read its files.
- The lost server's functions go to the fast servers that are left. If there are more of those than
  functions, each function is cut in key ranges.
"""

import pickle
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import chain, permutations
from math import gcd
from typing import NamedTuple

from msgspec.structs import replace

from design import Plan, Server, Unrecoverable, recover
from design.errors import notice
from design.recovery import crews
from executor.errors import RunFailed, ServerLost
from executor.exchange.protocol import Function, KeyRange
from executor.files.client.state import Run
from executor.files.client.supervisor import Stragglers
from executor.files.protocol import Activity, ReadActivities
from executor.waiting import in_thread

MOST_KEY_RANGES = 6  # of one function


class BasePlan(NamedTuple):
    """The job's first plan, as amended for the losses so far. Each recovery starts from it."""

    plan: Plan
    #: What each of its function numbers stands for.
    functions: list[Function]


class RecoveryPlan(NamedTuple):
    base: BasePlan
    plan: Plan


class Recovery:
    """Makes a run's recovery plans, each once."""

    def __init__(self, run: Run, stragglers: Stragglers) -> None:
        self._run = run
        self._stragglers = stragglers
        self._base = BasePlan(run.plan, run.functions)
        #: The servers that have been seen to straggle. They inherit no functions.
        self._straggled: set[str] = set()
        self._plans: dict[Hashable, RecoveryPlan] = {}
        self._unrecoverable: set[tuple[str, ...]] = set()

    async def can_spare(self, server: str) -> bool:
        """Whether the job would do better without this late server."""
        run = self._run
        self._note_stragglers()
        lost = (*run.stats.losses, server)
        if lost in self._unrecoverable:
            return False
        try:
            recovery = await self._without(lost)
        except Unrecoverable as error:
            self._unrecoverable.add(lost)
            notice(f"{run.name(server)} is late; waiting, because {error}")
            return False
        # Nothing is gained if the job would then wait for a slow server that is later still.
        late = run.lagging | run.silent.intersection(run.optional)
        return not late.difference(lost, *crews(recovery.plan))

    async def accept(self, loss: ServerLost) -> RecoveryPlan:
        """The plan to go on with. Raises RunFailed if the job cannot do without the server."""
        run = self._run
        self._note_stragglers()
        lost = tuple(dict.fromkeys([*run.stats.losses, loss.server]))
        try:
            recovery = await self._without(lost)
        except Unrecoverable as error:
            what = f"{run.name(loss.server)} {loss.reason}, and the job cannot go on: {error}"
            raise RunFailed(what + _blame(await self._activities(lost))) from None
        self._base = recovery.base
        return recovery

    def _note_stragglers(self) -> None:
        self._straggled.update(self._stragglers.delayed(), self._run.silent)

    async def _without(self, lost: tuple[str, ...]) -> RecoveryPlan:
        straggled = frozenset(self._straggled)
        key = lost, straggled
        if key not in self._plans:
            new_reducers = [name for name in self._base.plan.fast if name not in lost]
            can_cut = self._run.can_cut and self._run.share_a_disk(new_reducers)
            fallback_mappers = await self._safe_fallback_mappers(lost)
            self._plans[key] = await in_thread(
                without, self._base, lost, fallback_mappers, can_cut, straggled
            )
        return self._plans[key]

    async def _safe_fallback_mappers(self, lost: Collection[str]) -> Sequence[Sequence[str]]:
        """The fallback mappers, less those for work that may have crashed two servers already."""
        fallback_mappers = list(self._run.assignment.fallback_mappers)
        for activity in _deadly(await self._activities(lost)):
            if activity.doing in ("combining", "reducing"):
                raise Unrecoverable("no further worker is risked")
            if activity.batch is None:
                return ()
            if fallback_mappers:
                fallback_mappers[activity.batch] = ()
        return fallback_mappers

    async def _activities(self, lost: Collection[str]) -> list[set[Activity]]:
        """What the job's own code was doing on each of these servers, if it was running there."""
        run = self._run
        by_address = pickle.loads(await run.ask_scheduler(ReadActivities()))
        found = [set(by_address.get(run.workers[server].address, ())) for server in lost]
        if run.assignment.lost_in_trial:
            found.append({Activity("trying", "the job")})
        return [activities for activities in found if activities]


def _deadly(last_activities: Sequence[set[Activity]]) -> list[Activity]:
    """Those that may have crashed two servers. A trial or a sample may read any input."""
    deadly = []
    for own, others in permutations(last_activities, 2):
        is_anywhere = any(activity.doing in ("trying", "sampling") for activity in others)
        for activity in sorted(own, key=str):
            if activity.doing != "trying" and (is_anywhere or activity in others):
                deadly.append(activity)
    return deadly


def _blame(last_activities: Sequence[set[Activity]]) -> str:
    if deadly := _deadly(last_activities):
        return f". Several workers were lost while {deadly[0]}: the job may crash on it"
    doings = sorted(set(map(str, chain.from_iterable(last_activities))))
    return f". The loss came while {' and '.join(doings)}" if doings else ""


def without(
    base: BasePlan,
    lost: Sequence[str],
    fallback_mappers: Sequence[Sequence[str]],
    can_cut: bool,
    stragglers: Collection[str] = (),
) -> RecoveryPlan:
    """The plan for the servers that are left. Raises Unrecoverable.

    `lost` is in the order of the losses. `fallback_mappers` are the others that could map each
    batch, if any. With `can_cut`, a lost server's functions may be cut in key ranges, so that all
    the new reducers share them. `stragglers` inherit nothing, unless no other fast server is left.
    """
    if fallback_mappers:
        base = BasePlan(_with_fallback_mappers(base.plan, lost, fallback_mappers), base.functions)
    left = [name for name in base.plan.fast if name not in lost]
    new_reducers = [name for name in left if name not in stragglers] or left
    if can_cut:
        base = _with_key_ranges(base, lost[-1], min(len(new_reducers), MOST_KEY_RANGES))
    servers = []
    for server in base.plan.servers:
        inherits_nothing = server.name in left and server.name not in new_reducers
        servers.append(replace(server, role="slow") if inherits_nothing else server)
    return RecoveryPlan(base, recover(replace(base.plan, servers=tuple(servers)), lost))


def _with_fallback_mappers(
    plan: Plan, lost: Sequence[str], fallback_mappers: Sequence[Sequence[str]]
) -> Plan:
    """Give each batch that has no mapper left a new one, and the job a reducer if it has none."""
    batches = list(plan.batches)
    added: Counter[str] = Counter()
    for number, batch in enumerate(batches):
        able = [name for name in fallback_mappers[number] if name not in lost]
        if able and all(name in lost for name in batch.mappers):
            name = min(able, key=added.__getitem__)
            added[name] += 1
            batches[number] = replace(batch, mappers=(*batch.mappers, name))
    known = {server.name for server in plan.servers}
    servers = [*plan.servers, *(Server(name, "slow") for name in added if name not in known)]
    if all(name in lost for name in plan.fast):
        servers = [replace(server, role="fast") for server in servers]
    return replace(plan, servers=tuple(servers), batches=tuple(batches))


def _with_key_ranges(base: BasePlan, last: str, new_reducers: int) -> BasePlan:
    """Cut the functions of the server lost last. Those of earlier ones may be half reduced.

    Each key range becomes a function of that server, and `design.recover` then deals them out.
    """
    plan = base.plan
    functions = list(base.functions)
    own = next((server.reduces for server in plan.servers if server.name == last), ())
    are_whole = all(functions[one] == one and len(plan.reducers[one]) == 1 for one in own)
    if not are_whole or len(own) >= new_reducers:
        return base
    key_ranges = new_reducers // gcd(new_reducers, len(own))
    reduces = list(own)
    for function in own:
        functions[function] = KeyRange(function, 0, key_ranges)
        for number in range(1, key_ranges):
            reduces.append(len(functions))
            functions.append(KeyRange(function, number, key_ranges))
    servers = []
    for server in plan.servers:
        servers.append(replace(server, reduces=tuple(reduces)) if server.name == last else server)
    return BasePlan(replace(plan, servers=tuple(servers)), functions)
