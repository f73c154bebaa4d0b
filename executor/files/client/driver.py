"""Drive a run to its end, on the client's event loop.

    assign -> survey -> join -> sample -> begin -> rounds -> reduce -> commit
                 ^      (prove, meanwhile)                               |
                 +------- the recovery plan <--- a server is lost, at any point

A new attempt skips what is already done: survivors keep what they have mapped and decoded.
"""

import asyncio
from contextlib import suppress
from itertools import count
from math import inf

from design import Plan
from design.recovery import crews, with_one_replica
from executor.errors import ReplicasDisagree, RunFailed, ServerLost, TransportUnusable
from executor.files.client import start
from executor.files.client.attempt import Attempt
from executor.files.client.briefing import Briefing
from executor.files.client.joining import Joining
from executor.files.client.recovery import Losses
from executor.files.client.reducing import Reduces
from executor.files.client.state import Run
from executor.files.client.stragglers import Stragglers
from executor.files.client.supervisor import Supervisor
from executor.files.client.wire import Wire
from executor.files.protocol import Close, End
from executor.jobs.values import JobValue
from executor.notices import notice
from executor.planning.assignment import Assignment
from executor.planning.programs import Programs, proved, true_load
from executor.planning.survey import Surveys
from executor.waiting import Background, first, in_thread, together, within

CLOSING = 5.0  # seconds to wait for the scheduler at the end


class Driver:
    def __init__(self, run: Run, assignment: Assignment, surveys: Surveys) -> None:
        self.layout: start.Layout | None = None
        self._run = run
        self._assignment = assignment
        self._surveys = surveys
        self._background = Background(tolerated=ServerLost)
        self._joining = Joining(run, surveys, self._background)
        self._losses = Losses(run, assignment)
        self._stragglers = Stragglers(run.plan, run.submission.settings.patience)
        self._supervisor = Supervisor(run, self._stragglers, self._can_spare)
        self._reduces = Reduces(run, self._stragglers)
        self._prepared: start.Prepared | None = None
        #: Whether only one replica of each batch counts, since they differ in order.
        self._one_replica = False

    async def drive(self) -> list[JobValue] | None:
        """Returns the results, if there is no output folder."""
        try:
            self._adopt(self._run.plan, "the plan")
            await self._supervisor.start()
            await self._attempts()
            return await self._reduces.results()
        except ReplicasDisagree as error:
            batch, servers, same_input = error.args
            workers = [self._run.name(server) for server in servers]
            raise ReplicasDisagree(batch, workers, same_input) from None
        finally:
            await self._close()

    def _adopt(self, plan: Plan, what: str) -> None:
        """Put the plan in force, and begin its proof."""
        run = self._run
        run.plan = with_one_replica(plan) if self._one_replica else plan
        run.crews = crews(run.plan) if run.submission.settings.patience < inf else ()
        run.needed = set(run.essential)
        run.lagging = set()
        self._programs = self._background.start(self._prove(run.plan, what))

    async def _prove(self, plan: Plan, what: str) -> Programs:
        run = self._run
        run.progress("prove", 0, 1)
        with run.journal.timing("prove"):
            programs = await in_thread(proved, plan, run.submission.settings.proof_timeout, what)
        run.progress("prove", 1, 1)
        return programs

    async def _attempts(self) -> None:
        run = self._run
        for number in count():
            run.needed = set(run.essential)
            run.began_at = run.journal.now()
            self._stragglers.restart(run.plan, run.optional)
            try:
                await first(
                    self._attempt(number), self._background.failure(), self._supervisor.patrol()
                )
                return
            except TransportUnusable as error:
                notice(f"{run.transport} does not get through ({error}); going on by unicast")
                run.transport = "unicast"
                run.rate = run.submission.settings.rate()  # a measured pace was multicast's
            except ReplicasDisagree as error:
                if not error.only_order:
                    raise
                self._keep_one_replica()
            except ServerLost as loss:
                with run.journal.timing("recover"):
                    await self._recover(self._supervisor.explained(loss))

    async def _attempt(self, number: int) -> None:
        run = self._run
        wire = Wire(run)
        with run.journal.timing("recover" if run.journal.losses else "start"):
            await together([asyncio.shield(self._programs), self._start()])
            layout = self.layout
            assert layout
            assert self._prepared
            briefing = Briefing(run, layout, number, *self._prepared, wire.rate)
            await briefing.begin(self._programs.result())
        attempt = Attempt(run, layout, briefing, wire, self._stragglers, self._joining.admitted)
        *early, last = range(layout.shape.waves)

        async def reduce_early() -> None:
            for wave in early:
                await attempt.decoded(wave)
                await self._reduces.run(number, wave)

        reducing = asyncio.ensure_future(reduce_early())
        await together([reducing, self._shuffle(attempt, reducing)])
        with run.journal.timing("reduce"):
            await self._reduces.run(number, last)
            await asyncio.shield(self._confirming)
            await self._joining.end_looks()
            await self._reduces.commit()

    async def _shuffle(self, attempt: Attempt, reducing: asyncio.Future[None]) -> None:
        with self._run.journal.timing("shuffle"):
            await attempt.shuffle()
        self._run.needed = set(self._reduces.writers)
        with self._run.journal.timing("reduce"):
            await asyncio.wait([reducing])

    async def _start(self) -> None:
        """Do whatever part of the start an earlier attempt has not."""
        run = self._run
        start.lease(run, run.servers)
        self._joining.survey_optional()
        if self.layout is None:
            self.layout = await start.lay_out(run, self._surveys, self._assignment)
            self._confirming = self._background.start(
                start.confirm(run, self._surveys, self.layout)
            )
        # Values of two replicas must never meet, so with one replica nothing outlives an attempt.
        if self._one_replica:
            self._reduces.release()
            self._reduces = Reduces(run, self._stragglers)
        await self._joining.join(self.layout, afresh=self._one_replica)
        await together([self._open_output(), self._prepare(self.layout)])

    async def _open_output(self) -> None:
        await self._reduces.open()
        await self._joining.look_for_old_output(self._reduces)

    async def _prepare(self, layout: start.Layout) -> None:
        if self._prepared is None:
            self._prepared = await start.prepare(self._run, layout, self._assignment.link_rate)

    def _keep_one_replica(self) -> None:
        run = self._run
        self._one_replica = True
        self._adopt(run.plan, "the plan with one replica")
        load = true_load(run.plan, run.functions)
        run.journal.one_replica_load = load
        run.journal.pieces.clear()
        notice(
            "the mapper gives its values in another order on each worker, so they cannot be coded; "
            f"going on with one replica of each batch, L = {load}"
        )

    def _can_spread(self, lost: str) -> bool:
        """Whether the server's functions can be cut in sections for its heirs to share."""
        gone = {*self._run.journal.losses, lost}
        heirs = [name for name in self._losses.base.plan.fast if name not in gone]
        return bool(self.layout and self.layout.can_cut) and self._reduces.share_a_disk(heirs)

    def _note_stragglers(self) -> None:
        self._losses.stragglers.update(self._stragglers.in_debt(), self._run.unheard)

    async def _can_spare(self, server: str) -> bool:
        self._note_stragglers()
        return await self._losses.can_spare(server, self._can_spread(server))

    async def _recover(self, loss: ServerLost) -> None:
        run = self._run
        await self._programs  # the first plan may be refuted
        self._note_stragglers()
        plan = await self._losses.accept(loss, self._can_spread(loss.server))
        had_sections = run.has_sections
        run.functions = self._losses.base.functions
        self._adopt(plan, "the recovery plan")
        is_sampled = had_sections or run.submission.job.code.sample_bytes
        if run.has_sections and not is_sampled:
            self._prepared = None  # it now needs a sample, to find where to cut
        shared = any(self._reduces.share_a_disk([loss.server, other]) for other in run.servers)
        self._joining.dismiss(loss.server, shared)
        load = true_load(run.plan, run.functions)
        run.note_loss(loss, load)
        notice(f"{run.name(loss.server)} {loss.reason}; going on with a recovery plan, L = {load}")

    async def _close(self) -> None:
        """Fetch the essential servers' counts for the report. The others clean up as well, when
        their leases are released.
        """
        run = self._run
        self._reduces.release()
        run.needed = ()
        try:
            await self._background.stop()
            with suppress(RunFailed, OSError):  # the scheduler is gone
                if self._supervisor.started:
                    await self._dismiss(set(await self._supervisor.alive(CLOSING)))
                    await within(CLOSING, run.ask_scheduler(End()))
        finally:
            for lease in run.leases.values():
                lease.release()

    async def _dismiss(self, alive: set[str]) -> None:
        run = self._run
        asked = alive.intersection(run.leases).intersection([*run.essential, *run.present])
        totals = await run.ask_each(dict.fromkeys(asked, Close()))
        for server, found in totals.items():
            run.journal.note_counts(server, found.counts)
            if server not in run.journal.losses:
                run.journal.reduced.update(found.reduced)
        for server in run.servers:
            if server not in alive:
                run.note_loss(ServerLost(server, "died"))
            elif server not in totals and server not in run.optional:
                run.note_loss(ServerLost(server, "did not answer at the end"))
