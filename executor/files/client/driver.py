"""Drive a run to its end, on the client's event loop, and report on it.

    start -> set up -> rounds -> reduce -> commit         (the plan is proved during the start)
      ^                                      |
      +--- the recovery plan <--- a server is lost, at any point

A new attempt skips what is already done: survivors keep what they have mapped and decoded.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from fractions import Fraction
from itertools import count
from math import inf

from design import InputError, Plan
from design.errors import notice
from design.recovery import crews, with_one_replica
from executor import transports
from executor.errors import ReplicasDisagree, RunFailed, ServerLost, TransportUnusable
from executor.files import protocol
from executor.files.client.attempt import Attempt
from executor.files.client.attempt_setup import AttemptSetup
from executor.files.client.cutting import RunSpec
from executor.files.client.recovery import Recovery
from executor.files.client.reducing import Reduces
from executor.files.client.slow_servers import SlowServers
from executor.files.client.start import Start
from executor.files.client.state import LostServer, RoundOutcome, Run, RunStats
from executor.files.client.supervisor import Stragglers, Supervisor
from executor.jobs.values import JobValue
from executor.planning.programs import Programs, proved, true_load
from executor.report import WALL, WORK, Report, byte_details, plan_details, total
from executor.waiting import Background, first, in_thread, together, within

CLOSING = 5.0  # seconds to wait for the scheduler at the end


class Driver:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._background = Background(tolerated=ServerLost)
        self._stragglers = Stragglers(run.plan, run.settings.patience)
        self._recovery = Recovery(run, self._stragglers)
        self._supervisor = Supervisor(run, self._stragglers, self._recovery.can_spare)
        self._reduces = Reduces(run, self._stragglers)
        self._start = Start(run, self._reduces, self._background)
        self._has_scheduler_plugin = False
        #: Whether each batch keeps only one mapper, since they ordered its values differently.
        self._one_replica = False

    async def drive(self) -> Report:
        run = self._run
        try:
            self._adopt(run.plan, "the plan")
            await self._add_scheduler_plugin()
            await self._attempts()
            results = self._reduces.results()
        except ReplicasDisagree as error:
            batch, servers, same_input = error.args
            workers = [run.name(server) for server in servers]
            raise ReplicasDisagree(batch, workers, same_input) from None
        finally:
            await self._close()
        return _report(run, self._start.run_spec.result(), results)

    def _adopt(self, plan: Plan, what: str) -> None:
        """Put the plan in force, and begin its proof."""
        run = self._run
        run.plan = with_one_replica(plan) if self._one_replica else plan
        run.crews = crews(run.plan) if run.settings.patience < inf else ()
        run.lagging = set()
        self._programs = self._background.start(self._prove(run.plan, what))

    async def _prove(self, plan: Plan, what: str) -> Programs:
        run = self._run
        run.progress("prove", 0, 1)
        with run.stats.timing("prove"):
            programs = await in_thread(proved, plan, run.settings.proof_timeout, what)
        run.progress("prove", 1, 1)
        return programs

    async def _add_scheduler_plugin(self) -> None:
        run = self._run
        try:
            add = protocol.add_scheduler_plugin
            await run.client.run_on_scheduler(add, run.submission.name, run.client.id)
        except ImportError as error:
            raise InputError(
                f"the scheduler lacks a package that the client has: {error}"
            ) from None
        self._has_scheduler_plugin = True

    async def _attempts(self) -> None:
        run = self._run
        for number in count():
            run.needed = set(run.essential)
            self._stragglers.restart(run.plan, run.optional)
            try:
                await first(
                    self._attempt(number), self._background.failure(), self._supervisor.watch()
                )
                return
            except TransportUnusable as error:
                notice(f"{run.transport} does not get through ({error}); going on by unicast")
                run.transport = "unicast"
                run.rate = run.settings.rate()  # drop any rate that was measured for multicast
            except ReplicasDisagree as error:
                if not error.only_order:
                    raise
                self._keep_one_replica()
            except ServerLost as loss:
                with run.stats.timing("recover"):
                    await self._recover(self._supervisor.with_memory_use(loss))

    async def _attempt(self, number: int) -> None:
        run = self._run
        start = self._start
        began_at = run.stats.now()
        with run.stats.timing("recover" if run.stats.losses else "start"):
            # With one replica, a batch may change its mapper. Their values must never be mixed.
            starting = start.complete(drop_values=self._one_replica)
            await together([asyncio.shield(self._programs), starting])
            assert start.prepared
            run_spec = start.run_spec.result()
            setup = AttemptSetup(run, number, run_spec, start.prepared)
            await setup.begin(self._programs.result())
        attempt = Attempt(run, setup, self._stragglers)
        slow_servers = SlowServers(run, attempt, began_at, start.joined)
        *early_waves, last_wave = range(run_spec.division.waves)

        async def reduce_early_waves() -> None:
            for wave in early_waves:
                await attempt.decoded(wave)
                await self._reduces.run(number, wave)

        async def shuffle() -> None:
            with run.stats.timing("shuffle"):
                await first(attempt.run_rounds(), slow_servers.run())
            run.needed = set(self._reduces.writers)
            with run.stats.timing("reduce"):  # for what outlasts the shuffle
                await asyncio.wait([reducing])

        reducing = asyncio.ensure_future(reduce_early_waves())
        await together([reducing, shuffle()])
        with run.stats.timing("reduce"):
            await self._reduces.run(number, last_wave)
            await start.end_checks()
            await self._reduces.commit()

    def _keep_one_replica(self) -> None:
        run = self._run
        self._one_replica = True
        self._adopt(run.plan, "the plan with one replica")
        load = true_load(run.plan, run.functions)
        run.stats.one_replica_load = load
        run.stats.slow_rounds.clear()
        notice(
            "the mapper gives its values in another order on each worker, so they cannot be coded; "
            f"going on with one replica of each batch, L = {load}"
        )

    async def _recover(self, loss: ServerLost) -> None:
        run = self._run
        await self._programs  # a refuted plan is an error, and no basis for a recovery
        base, plan = await self._recovery.accept(loss)
        run.functions = base.functions
        self._adopt(plan, "the recovery plan")
        self._start.give_up(loss.server)
        load = true_load(run.plan, run.functions)
        run.note_loss(loss, load)
        notice(f"{run.name(loss.server)} {loss.reason}; going on with a recovery plan, L = {load}")

    async def _close(self) -> None:
        """Releasing the leases makes every worker clean up, even those that were not asked to."""
        run = self._run
        self._reduces.release()
        run.needed = ()
        try:
            await self._background.stop()
            if self._has_scheduler_plugin:
                with suppress(RunFailed, OSError):  # the scheduler is gone
                    await self._close_workers()
                    await within(CLOSING, run.ask_scheduler(protocol.RemovePlugin()))
        finally:
            for lease in run.leases.values():
                lease.release()

    async def _close_workers(self) -> None:
        """Fetch their counts for the report, and note any that were lost at the very end."""
        run = self._run
        alive = set(await self._supervisor.alive(CLOSING))
        asked = alive.intersection(run.leases, [*run.essential, *run.needed_for_commit])
        replies = await run.ask_each(dict.fromkeys(asked, protocol.Leave()))
        for server, reply in replies.items():
            run.stats.note_counts(server, reply.counts)
            if server not in run.stats.losses:
                run.stats.reduced.update(reply.reduced)
        for server in run.servers:
            if server not in alive:
                run.note_loss(ServerLost(server, "died"))
            elif server not in replies and server not in run.optional:
                run.note_loss(ServerLost(server, "did not answer at the end"))


# The report


def _report(run: Run, run_spec: RunSpec, results: list[JobValue] | None) -> Report:
    plan = run.assignment.plan
    stats = run.stats
    folder = run.submission.folder
    counts = stats.counts.values()
    value_bytes = sum(stats.reduced.values())
    sent_by = {}
    slow_servers = {}
    for server in [*plan.mapped, *run.servers]:
        sent_by[server] = round(stats.counts.get(server, {}).get("wire", 0))
        if server in stats.slow_rounds:
            slow_servers[server] = _work_done(stats.slow_rounds[server].values())
    predicted = run.assignment.predicted_seconds
    details = {
        **plan_details(plan),
        "transport": run.transport,
        "rounds": run_spec.division.rounds,
        "tasks": stats.tasks,
        "input_bytes": run_spec.source.size,
        "value_bytes": value_bytes,
        **byte_details(counts),
        "sent_by": sent_by,
        "workers": {server: run.workers[server].name for server in sent_by},
        "losses": [_loss(server, loss) for server, loss in stats.losses.items()],
        "L_run": str(_load_as_run(plan.load, stats)),
        "slow_servers": slow_servers,
        "one_replica": stats.one_replica_load is not None,
        "unconfirmed_bytes": stats.unconfirmed.total(),
        "output": folder and str(folder.path),
        "note": transports.find(run.transport).NOTE,
        "why": run.assignment.why,
        "predicted_seconds": predicted and round(predicted, 3),
    }
    return Report(
        L_planned=plan.load,
        L_measured=total(counts, "messages") / max(value_bytes, 1),
        wire_bytes=total(counts, "wire"),
        seconds=_seconds(stats),
        lost=list(stats.losses),
        results=results,
        _details=details,
    )


def _seconds(stats: RunStats) -> dict[str, float]:
    """Wall time by phase, and the busiest server's time for each kind of work."""
    wall = stats.seconds.read()
    seconds = {phase: wall.get(phase, 0) for phase in WALL}
    for phase in WORK:
        seconds[phase] = max((own.get(phase, 0) for own in stats.counts.values()), default=0)
    seconds["total"] = stats.now()
    return {phase: round(float(time), 3) for phase, time in seconds.items()}


def _load_as_run(planned: Fraction, stats: RunStats) -> Fraction:
    if stats.one_replica_load is not None:
        return stats.one_replica_load
    load = planned
    for rounds in stats.slow_rounds.values():
        load += sum(one.extra_load for one in rounds.values())
    return load


def _work_done(rounds: Collection[RoundOutcome]) -> dict[str, object]:
    sent = [one.weight for one in rounds if not one.is_backed_up]
    return {"pieces": len(rounds), "sent": len(sent), "share": round(float(sum(sent)), 4)}


def _loss(server: str, loss: LostServer) -> dict[str, object]:
    return {
        "server": server,
        "worker": loss.worker,
        "reason": loss.reason,
        "at_seconds": round(loss.seconds, 3),
        "L_recovery": None if loss.load is None else str(loss.load),
    }
