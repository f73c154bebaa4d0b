"""Bring workers into a run: essential servers at once, and all others in their own time.

A worker outside the plan joins too, with no work, to look for an earlier output on its disk.
"""

import asyncio
from contextlib import suppress

from design import InputError
from executor.errors import ServerLost
from executor.files import protocol
from executor.files.client import start
from executor.files.client.reducing import Reduces
from executor.files.client.state import Run
from executor.planning.survey import Surveys
from executor.planning.workers import members
from executor.waiting import Background

#: Seconds from the opening of the output until a commit stops waiting for those that write nothing.
LOOK_WAIT = 1.0


class Joining:
    def __init__(self, run: Run, surveys: Surveys, background: Background) -> None:
        self._run = run
        self._surveys = surveys
        self._background = background
        #: The batches that each server has been given.
        self._joined: dict[str, tuple[int, ...]] = {}
        self._surveying: dict[str, asyncio.Task[None]] = {}
        self._admissions: dict[str, asyncio.Task[None]] = {}
        self._looks: list[asyncio.Task[None]] = []
        self._looks_end: float | None = None

    def survey_optional(self) -> None:
        """Ask the optional servers what they have, while the essential ones are asked."""
        for server in self._run.optional:
            if server not in self._surveying:
                self._surveying[server] = self._background.start(self._survey(server))

    async def join(self, layout: start.Layout, afresh: bool) -> None:
        """Give each server its batches. With `afresh`, it first drops all that it has."""
        run = self._run
        for server in run.optional:
            if server not in self._admissions and server not in self._joined:
                self._admissions[server] = self._background.start(self._admit(layout, server))
        for server in run.essential:
            await self.admitted(server)  # a loss may have made an optional server essential
        if afresh:
            await run.ask_each({server: self._idle(server) for server in run.essential})
            self._joined.clear()
        mapped = run.plan.mapped
        changed = [server for server in run.essential if self._joined.get(server) != mapped[server]]
        await start.join(run, layout, changed)
        self._joined.update({server: mapped[server] for server in changed})

    async def admitted(self, server: str) -> None:
        if server in self._admissions:
            await asyncio.shield(self._admissions[server])

    async def look_for_old_output(self, reduces: Reduces) -> None:
        """Begin to ask the workers that write nothing, since their disks may hold some."""
        run = self._run
        if self._looks_end is not None or not run.submission.folder:
            return
        names = {worker: name for name, worker in run.workers.items()}
        found = {names.get(worker, worker.address): worker for worker in await members(run.client)}
        run.workers.update(found)
        others = [name for name in found if name not in run.essential]
        start.lease(run, others)
        self._looks = [self._background.start(self._look(reduces, name)) for name in others]
        self._looks_end = run.journal.now() + LOOK_WAIT

    async def end_looks(self) -> None:
        """Only a very short job waits here. A later look would find the job's own output."""
        if self._looks and self._looks_end:
            left = max(self._looks_end - self._run.journal.now(), 0)
            done, late = await asyncio.wait(self._looks, timeout=left)
            self._looks = []
            for look in late:
                look.cancel()
            for look in done:
                look.result()

    def dismiss(self, server: str, shares_a_disk: bool) -> None:
        """Stop a server that is only slow. It stays in the run if its disk may hold old output."""
        run = self._run
        if shares_a_disk or server not in self._joined:
            run.leases.pop(server).release()
        else:
            self._background.start(run.ask(server, self._idle(server)))

    async def _survey(self, server: str) -> None:
        with suppress(OSError):  # its admission finds that out
            await self._surveys(self._run.workers[server])

    async def _admit(self, layout: start.Layout, server: str) -> None:
        batches = self._run.plan.mapped[server]
        await self._surveying[server]
        await start.admit(self._run, self._surveys, layout, server)
        self._joined[server] = batches

    async def _look(self, reduces: Reduces, name: str) -> None:
        with suppress(ServerLost):
            if name in self._admissions:
                await self.admitted(name)
            else:
                try:
                    await self._run.ask(name, self._idle(name))
                except InputError:  # it lacks this package
                    return
            await reduces.look_at(name)

    def _idle(self, name: str) -> protocol.Join:
        return protocol.Join(name, self._run.submission.folder, None)
