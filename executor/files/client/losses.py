"""Which plan a run goes on with when it loses a server, and whether it can spare one."""

import pickle
from collections.abc import Collection, Sequence
from itertools import permutations

from design import Plan, Unrecoverable
from design.crews import crews
from executor.errors import RunFailed, ServerLost
from executor.files.client import recovery
from executor.files.client.state import Run
from executor.files.protocol import Activity, ReadActivities
from executor.notices import notice
from executor.planning.assignment import Assignment
from executor.waiting import in_thread


class Losses:
    """In its methods, `spread` says whether a lost server's functions may be cut in sections."""

    def __init__(self, run: Run, assignment: Assignment) -> None:
        self.lineage = recovery.Lineage(run.plan, run.functions)
        #: The servers that have been seen to straggle. They inherit no functions.
        self.stragglers: set[str] = set()
        self._run = run
        self._standbys = assignment.standbys
        self._lost_in_trial = assignment.lost_in_trial
        self._plans: dict[object, tuple[recovery.Lineage, Plan]] = {}
        self._unspared: set[tuple[str, ...]] = set()

    async def can_spare(self, server: str, spread: bool) -> bool:
        run = self._run
        lost = (*run.journal.losses, server)
        if lost in self._unspared:
            return False
        try:
            _, plan = await self._without(lost, spread)
        except Unrecoverable as error:
            self._unspared.add(lost)
            notice(f"{run.name(server)} is late; waiting, because {error}")
            return False
        # Nothing is gained if the job would then wait for a slow server that is later still.
        optional = {name for crew in crews(plan) for name in crew}
        late = run.lagging | run.unheard.intersection(run.optional)
        return late.difference(lost) <= optional

    async def accept(self, loss: ServerLost, spread: bool) -> Plan:
        """The recovery plan. Raises RunFailed if there is none."""
        run = self._run
        lost = tuple(dict.fromkeys([*run.journal.losses, loss.server]))
        try:
            self.lineage, plan = await self._without(lost, spread)
        except Unrecoverable as error:
            what = f"{run.name(loss.server)} {loss.reason}, and the job cannot go on: {error}"
            raise RunFailed(what + _blame(await self._activities(lost))) from None
        return plan

    async def _without(self, lost: tuple[str, ...], spread: bool) -> tuple[recovery.Lineage, Plan]:
        stragglers = frozenset(self.stragglers)
        key = lost, stragglers
        if key not in self._plans:
            standbys = await self._safe_standbys(lost)
            self._plans[key] = await in_thread(
                recovery.without, self.lineage, lost, standbys, spread, stragglers
            )
        return self._plans[key]

    async def _safe_standbys(self, lost: Collection[str]) -> Sequence[Sequence[str]]:
        """Work that has cost two servers is not given to a third that the plan did not name."""
        standbys = list(self._standbys)
        for activity in _deadly(await self._activities(lost)):
            if activity.doing in ("combining", "reducing"):
                raise Unrecoverable("no further worker is risked")
            if activity.batch is None:
                return ()
            if standbys:
                standbys[activity.batch] = ()
        return standbys

    async def _activities(self, lost: Collection[str]) -> list[set[Activity]]:
        """What the job's own code was doing on each of these servers, if it was running there."""
        run = self._run
        by_address = pickle.loads(await run.ask_scheduler(ReadActivities()))
        found = [set(by_address.get(run.workers[server].address, ())) for server in lost]
        if self._lost_in_trial:
            found.append({Activity("trying", "the job")})
        return [activities for activities in found if activities]


def _deadly(last_activities: Sequence[set[Activity]]) -> list[Activity]:
    """Those that may have cost two servers. A trial or a sample may have met any of the input."""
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
    doings = sorted({str(activity) for own in last_activities for activity in own})
    return f". The loss came while {' and '.join(doings)}" if doings else ""
