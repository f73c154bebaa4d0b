"""Drive a run to its end, on the client's event loop.

    assign -> survey -> join -> sample -> begin -> rounds -> reduce -> commit
                 ^      (prove, meanwhile)                               |
                 +------- the recovery plan <--- a server is lost, at any point

A new attempt skips what is already done: survivors keep what they have mapped and decoded.
"""

import asyncio
from contextlib import suppress
from itertools import count
from typing import Any

from design import Plan, Unrecoverable
from executor.errors import ReplicasDisagree, RunFailed, ServerLost, TransportUnusable
from executor.files.client import recovery, start
from executor.files.client.attempt import Attempt
from executor.files.client.reducing import Reduces
from executor.files.client.state import Run
from executor.files.client.stragglers import Stragglers
from executor.files.client.supervisor import Supervisor
from executor.files.protocol import Close, End
from executor.notices import notice
from executor.planning import schedule
from executor.planning.assignment import Assignment
from executor.planning.proof import proved
from executor.planning.survey import Surveys
from executor.waiting import in_thread, together, within

CLOSING = 5.0  # seconds to wait for the scheduler at the end


class Driver:
    def __init__(self, run: Run, assignment: Assignment, surveys: Surveys) -> None:
        self.layout: start.Layout | None = None
        self._run, self._assignment, self._surveys = run, assignment, surveys
        self._stragglers = Stragglers(run.plan, run.submission.settings.patience)
        self._supervisor = Supervisor(run, self._stragglers, self._can_spare)
        self._reduces = Reduces(run, self._stragglers)
        self._lineage = recovery.Lineage(run.plan, run.functions)
        self._recoveries: dict[tuple[str, ...], tuple[recovery.Lineage, Plan]] = {}
        self._unspared: set[tuple[str, ...]] = set()
        self._joined: dict[str, tuple[int, ...]] = {}  # the batches that each server has been given
        self._prepared: tuple[bytes | None, bool] | None = None
        self._background: list[asyncio.Future[Any]] = []

    async def drive(self) -> list[Any] | None:
        """Returns the results, if there is no output folder."""
        try:
            self._programs = self._meanwhile(self._prove(self._run.plan, "the plan"))
            await self._supervisor.start()
            await self._attempts()
            return await self._reduces.results()
        except ReplicasDisagree as error:
            batch, servers, same_input = error.args
            raise ReplicasDisagree(batch, [*map(self._run.name, servers)], same_input) from None
        finally:
            await self._close()

    def _meanwhile(self, work: Any) -> asyncio.Future[Any]:
        self._background.append(asyncio.ensure_future(work))
        return self._background[-1]

    async def _prove(self, plan: Plan, what: str) -> schedule.Programs:
        run = self._run
        run.progress("prove", 0, 1)
        with run.journal.timing("prove"):
            programs = await in_thread(proved, plan, run.submission.settings.proof_timeout, what)
        run.progress("prove", 1, 1)
        return programs

    async def _attempts(self) -> None:
        run = self._run
        for number in count():
            run.needed = set(run.servers)
            self._stragglers.restart(run.plan)
            try:
                return await self._supervisor.guard(self._attempt(number))
            except TransportUnusable as error:
                notice(f"{run.transport} does not get through ({error}); going on by unicast")
                run.transport = "unicast"
            except ServerLost as loss:
                with run.journal.timing("recover"):
                    await self._recover(self._supervisor.explained(loss))
        return None

    async def _attempt(self, number: int) -> None:
        run = self._run
        with run.journal.timing("recover" if run.journal.losses else "start"):
            programs, (layout, prepared) = await together(
                [asyncio.shield(self._programs), self._start()]
            )
            attempt = Attempt(run, layout, number, self._stragglers)
            await attempt.begin(programs, *prepared)
        *early, last = range(layout.shape.waves)

        async def reduce_early() -> None:
            for wave in early:
                await attempt.decoded(wave)
                await self._reduces.run(number, wave)

        reducing = asyncio.ensure_future(reduce_early())
        await together([reducing, self._shuffle(attempt, reducing)])
        with run.journal.timing("reduce"):
            await self._reduces.run(number, last)
            await self._reduces.commit()

    async def _shuffle(self, attempt: Attempt, reducing: asyncio.Future[None]) -> None:
        with self._run.journal.timing("shuffle"):
            await attempt.shuffle()
        self._run.needed = set(self._reduces.writers)
        with self._run.journal.timing("reduce"):
            await asyncio.wait([reducing])

    async def _start(self) -> Any:
        """Do whatever part of the start an earlier attempt has not."""
        run = self._run
        start.lease(run, run.servers)
        self.layout = self.layout or await start.lay_out(run, self._surveys, self._assignment)
        await start.survey(run, self._surveys)
        changed = {s: own for s, own in run.plan.mapped.items() if self._joined.get(s) != own}
        joining = [start.join(run, self.layout, changed)]
        if run.submission.folder and not self._joined:
            joining.append(start.join_the_others(run))
        await together(joining)
        self._joined.update(changed)
        await together([self._reduces.open(), self._prepare(self.layout)])
        return self.layout, self._prepared

    async def _prepare(self, layout: start.Layout) -> None:
        if self._prepared is None:
            self._prepared = await start.prepare(self._run, layout, self._assignment.link_rate)

    async def _plan_without(self, server: str) -> tuple[recovery.Lineage, Plan]:
        run = self._run
        lost = (*run.journal.losses, server)
        if lost not in self._recoveries:
            heirs = [name for name in run.plan.fast if name not in lost]
            spread = bool(self.layout and self.layout.can_cut)
            spread = spread and self._reduces.share_a_disk(heirs)
            self._recoveries[lost] = await in_thread(
                recovery.without, self._lineage, lost, self._assignment.standbys, spread
            )
        return self._recoveries[lost]

    async def _can_spare(self, server: str) -> bool:
        lost = (*self._run.journal.losses, server)
        if lost not in self._unspared:
            try:
                await self._plan_without(server)
            except Unrecoverable as error:
                self._unspared.add(lost)
                notice(f"{self._run.name(server)} is late; waiting, because {error}")
        return lost not in self._unspared

    async def _recover(self, loss: ServerLost) -> None:
        run = self._run
        what = f"{run.name(loss.server)} {loss.reason}"
        await self._programs  # the first plan may be refuted
        try:
            self._lineage, run.plan = await self._plan_without(loss.server)
        except Unrecoverable as error:
            raise RunFailed(f"{what}, and the job cannot go on: {error}") from None
        had_sections = run.has_sections
        run.functions, run.needed = self._lineage.functions, set(run.servers)
        if run.has_sections and not (had_sections or run.submission.job.sample_bytes):
            self._prepared = None  # it now needs a sample, to find where to cut
        self._give_up(loss.server)
        self._programs = self._meanwhile(self._prove(run.plan, "the recovery plan"))
        load = schedule.load(run.plan, run.functions)
        run.note_loss(loss, load)
        notice(f"{what}; going on with a recovery plan, L = {load}")

    def _give_up(self, server: str) -> None:
        """Stop a server that is only slow. It stays in the run if its disk may hold old output."""
        run = self._run
        shared = any(self._reduces.share_a_disk([server, other]) for other in run.servers)
        if shared or server not in self._joined:
            run.leases.pop(server).release()
        else:
            self._meanwhile(start.join_idle(run, server))

    async def _close(self) -> None:
        """Fetch the workers' counts for the report. Those that do not answer clean up as well,
        when their leases are released.
        """
        run = self._run
        self._reduces.release()
        run.needed = ()
        try:
            for work in self._background:
                work.cancel()
            await asyncio.gather(*self._background, return_exceptions=True)
            with suppress(RunFailed, OSError):  # the scheduler is gone
                if self._supervisor.started:
                    await self._dismiss(set(await self._supervisor.alive(CLOSING)))
                    await within(CLOSING, run.ask_scheduler(End()))
        finally:
            for lease in run.leases.values():
                lease.release()

    async def _dismiss(self, alive: set[str]) -> None:
        run = self._run
        totals = await run.ask_each({name: Close() for name in run.present if name in alive})
        for server, found in totals.items():
            run.journal.counts[server] = found.counts
            if server not in run.journal.losses:
                run.journal.reduced.update(found.reduced)
        for server in run.servers:
            if server not in totals:
                reason = "did not answer at the end" if server in alive else "died"
                run.note_loss(ServerLost(server, reason))
