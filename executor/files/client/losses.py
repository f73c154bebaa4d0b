"""Which plan a run goes on with when it loses a server, and whether it can spare one."""

import pickle
from collections.abc import Collection, Sequence

from design import Plan, Unrecoverable
from design.crews import crews
from executor.errors import RunFailed, ServerLost
from executor.files.client import recovery
from executor.files.client.state import Run
from executor.files.protocol import SAMPLING, Place, ReadPlaces
from executor.notices import notice
from executor.waiting import in_thread


class Losses:
    """In its methods, `spread` says whether a lost server's functions may be cut in sections."""

    def __init__(self, run: Run, standbys: Sequence[Sequence[str]]) -> None:
        self.lineage = recovery.Lineage(run.plan, run.functions)
        #: The servers that have been seen to straggle. They inherit no functions.
        self.stragglers: set[str] = set()
        self._run = run
        self._standbys = standbys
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
            raise RunFailed(what + _blame(await self._places(lost))) from None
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
        """Input that has cost two servers is not given to a third that the plan did not name."""
        if not self._standbys:
            return ()
        batches = {place.batch for place in recovery.deadly(await self._places(lost))}
        return [
            () if number in batches or SAMPLING in batches else able
            for number, able in enumerate(self._standbys)
        ]

    async def _places(self, lost: Collection[str]) -> list[Place]:
        """Where the mappers of these servers were, if they were mapping."""
        run = self._run
        places = pickle.loads(await run.ask_scheduler(ReadPlaces()))
        addresses = [run.workers[server].address for server in lost]
        return [places[address] for address in addresses if address in places]


def _blame(places: Sequence[Place]) -> str:
    if deadly := recovery.deadly(places):
        file = deadly[0].file
        count = sum(place.file == file for place in places)
        return f". {count} workers were lost while mapping {file}: the mapper may crash on it"
    if places:
        files = ", ".join(dict.fromkeys(place.file for place in places))
        return f". The loss came while mapping {files}"
    return ""
