"""Notice servers that are dead, frozen or far too slow."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import NoReturn

from executor.client.state import Run
from executor.client.waiting import first, within
from executor.client.watch import Watch
from executor.errors import RunFailed, ServerLost

POLL = 0.2  # seconds between looks at the list of workers
HEARTBEAT_POLLS = 3  # heartbeats are dearer to fetch


class Supervisor:
    def __init__(self, run: Run, watch: Watch, can_spare: Callable[[str], Awaitable[bool]]) -> None:
        #: The servers that still have work to do. The loss of any other is only noted.
        self.needed: Collection[str] = run.servers
        self._run, self._watch, self._can_spare = run, watch, can_spare

    async def guard(self, work: Awaitable[None]) -> None:
        """Await the work, unless a server is lost first."""
        await first(work, self._patrol())

    async def _patrol(self) -> NoReturn:
        while True:
            for _ in range(HEARTBEAT_POLLS):
                await asyncio.sleep(POLL)
                await self._find_dead()
                await self._find_late({})
            await self._find_late(await self._from_scheduler(self._run.crew.silence()))

    async def _from_scheduler(self, answer: Awaitable[dict[str, float]]) -> dict[str, float]:
        try:
            return await within(self._run.request.settings.dead_after, answer)
        except OSError:
            raise RunFailed("the scheduler does not answer") from None

    async def _find_dead(self) -> None:
        run = self._run
        alive = await self._from_scheduler(run.crew.threads())
        for server in run.servers:
            if server not in alive:
                if server in self.needed:
                    raise ServerLost(server, "died")
                run.note_loss(ServerLost(server, "died"))

    async def _find_late(self, silence: dict[str, float]) -> None:
        silence = {server: silence[server] for server in self.needed if server in silence}
        for server, seconds in silence.items():
            if seconds > self._run.request.settings.dead_after:
                raise ServerLost(server, f"was silent for {seconds:.0f} s")
        self._watch.advance(self._run.journal.now())
        # A suspect may yet finish, so it is dropped only if the job can go on without it.
        for suspect in list(self._watch.suspects(silence)):
            if suspect.server in self.needed and await self._can_spare(suspect.server):
                raise suspect
