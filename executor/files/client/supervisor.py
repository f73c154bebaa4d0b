"""Notice servers that are dead, frozen, out of memory or far too slow."""

import asyncio
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from statistics import median
from typing import NoReturn

from design import InputError
from executor.errors import RunFailed, ServerLost
from executor.files.client.state import BRIEF_WAIT, Run
from executor.files.client.stragglers import Stragglers
from executor.files.entry import attend
from executor.files.protocol import ReadVitals, Vitals
from executor.waiting import within

POLL = 0.2  # seconds between looks at the workers
BRIEF_PAUSE = 3.0  # seconds for which a worker may be paused, if the job can go on without it
LONGEST_PAUSE = 15.0  # and if it cannot
OVERDUE = 1.5  # seconds of silence after which a server is not counted on to send
NEARLY_FULL = 0.7  # of a worker's memory limit


class Supervisor:
    def __init__(
        self, run: Run, stragglers: Stragglers, can_spare: Callable[[str], Awaitable[bool]]
    ) -> None:
        self.started = False
        self._run = run
        self._stragglers = stragglers
        self._can_spare = can_spare
        #: The latest of each worker that is in the cluster, or was.
        self._vitals: dict[str, Vitals] = {}
        self._lags: deque[float] = deque(maxlen=25)  # how late the last few looks were answered
        self._paused_at: dict[str, float] = {}

    async def start(self) -> None:
        client = self._run.client
        try:
            await client.run_on_scheduler(attend, self._run.submission.name, client.id)
        except ImportError as error:
            raise InputError(
                f"the scheduler lacks a package that the client has: {error}"
            ) from None
        self.started = True

    async def alive(self, patience: float) -> dict[str, Vitals]:
        """The vitals of those still in the cluster."""
        run = self._run
        try:
            found = pickle.loads(await within(patience, run.ask_scheduler(ReadVitals())))
        except TimeoutError:
            raise RunFailed("the scheduler does not answer") from None
        alive = {server: found[at] for server, at in run.addresses.items() if at in found}
        self._vitals.update(alive)
        return alive

    def explained(self, loss: ServerLost) -> ServerLost:
        """A nanny kills a worker that passes its memory limit, and tells nobody why."""
        last = self._vitals.get(loss.server)
        if last is None or last.memory <= NEARLY_FULL:
            return loss
        return ServerLost(loss.server, f"{loss.reason}, at {last.memory:.0%} of its memory limit")

    async def patrol(self) -> NoReturn:
        """Raise ServerLost as soon as a server that the job needs should be given up."""
        run = self._run
        while True:
            due = run.journal.now() + POLL
            await asyncio.sleep(POLL)
            alive = await self.alive(run.submission.settings.dead_after)
            self._lags.append(run.journal.now() - due)
            self._find_dead(alive)
            needed = {server: alive[server] for server in run.needed}
            await self._find_paused(needed)
            slack = _heartbeat_slack(len(alive))
            silence = {server: vitals.silence - slack for server, vitals in alive.items()}
            run.unheard = {name for name in run.servers if silence.get(name, inf) > OVERDUE}
            await self._find_late({server: silence[server] for server in needed})

    def _find_dead(self, alive: Mapping[str, Vitals]) -> None:
        run = self._run
        for name in run.leases.keys() - {*run.needed}:
            if name not in alive or alive[name].silence > BRIEF_WAIT + len(alive) / 50:
                run.absent.add(name)
        for server in run.servers:
            if server not in alive:
                if server in run.needed:
                    raise ServerLost(server, "died")
                run.note_loss(ServerLost(server, "died"))

    async def _find_paused(self, needed: Mapping[str, Vitals]) -> None:
        settings = self._run.submission.settings
        now = self._run.journal.now()
        stalled = [server for server, vitals in needed.items() if vitals.stalled]
        self._paused_at = {server: self._paused_at.get(server, now) for server in stalled}
        for server, since in self._paused_at.items():
            hopeless = now - since > min(LONGEST_PAUSE, settings.dead_after)
            late = now - since > BRIEF_PAUSE and settings.patience < inf
            if hopeless or (late and await self._can_spare(server)):
                raise ServerLost(server, "was paused by Dask for lack of memory")

    async def _find_late(self, silence: Mapping[str, float]) -> None:
        for server, seconds in silence.items():
            if seconds > self._run.submission.settings.dead_after:
                raise ServerLost(server, f"was silent for {seconds:.0f} s")
        self._stragglers.advance(self._run.journal.now())
        # A suspect may yet finish, so it is dropped only if the job can go on without it.
        for suspect in list(self._stragglers.suspects(silence, median(self._lags))):
            if suspect.server in self._run.needed and await self._can_spare(suspect.server):
                raise suspect


def _heartbeat_slack(workers: int) -> float:
    """The seconds by which Dask's heartbeats are further apart in a cluster of this size."""
    seconds = workers / 100
    if workers > 10:
        seconds += 1
    return seconds
