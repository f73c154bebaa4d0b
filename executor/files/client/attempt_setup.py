"""What each server is told at the start of an attempt, and before the attempt's first backup.

The plan's proof becomes a schedule for each round: what each server maps, sends and decodes. After
a loss, the schedules leave out the values that a server already has.
"""

import asyncio
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import chain

from design import recover
from executor import transports
from executor.exchange.protocol import ExchangeSpec, Function, ReplicaDigests, check_replicas
from executor.files import protocol
from executor.files.client.cutting import RunSpec
from executor.files.client.start import Prepared
from executor.files.client.state import Run
from executor.planning.assignment import LINK_SHARE
from executor.planning.programs import Held, Programs, backups, proved
from executor.planning.schedule import Schedules, make_schedules, merge_sets, network
from executor.waiting import in_thread, together


class AttemptSetup:
    """Makes the servers' specs for the attempt with this number, and hands them out."""

    def __init__(self, run: Run, number: int, run_spec: RunSpec, prepared: Prepared) -> None:
        self.number = number
        self.run_spec = run_spec
        #: The bytes a second at which a server sends, if there is a limit.
        self.rate = run.rate * LINK_SHARE if run.rate else None
        #: The plan's schedule in each round, and the backup plan's for each crew in each round.
        self.schedules: Sequence[Schedules] = ()
        self.backup_schedules: Sequence[Schedules] = ()
        #: For each crew, by how much the load rises if it is backed up throughout.
        self.extra_loads: Sequence[Fraction] = ()
        self._run = run
        self._prepared = prepared
        self._transport = transports.find(run.transport)
        #: What earlier attempts have left each essential server.
        self._inventories: dict[str, protocol.Inventory] = {}
        self._begins: dict[str, protocol.BeginAttempt] = {}
        self._backing_up = asyncio.Lock()

    async def begin(self, programs: Programs) -> None:
        """End the last attempt on the essential servers, and begin this one."""
        run = self._run
        functions: dict[str, list[Function]] = {}
        for one in run.plan.servers:
            functions[one.name] = [run.functions[number] for number in one.reduces]
        if self.number > 0:
            ends = {server: protocol.EndAttempt(functions[server]) for server in run.essential}
            self._inventories = await run.ask_each(ends)
        # Survivors must agree with each other, and with what a lost server has sent them.
        known: ReplicaDigests = {}
        for inventory in self._inventories.values():
            check_replicas(known, inventory.replica_digests)
        job = self._prepared.job
        for server, spec in (await in_thread(self._plan_specs, programs)).items():
            mapped = set(run.plan.mapped[server])
            seen = {(round, batch): one for (round, batch), one in known.items() if batch in mapped}
            self._begins[server] = protocol.BeginAttempt(spec, functions[server], job, seen)
        await run.ask_each({server: self._begins[server] for server in run.essential})
        await together(self._probe(name, self.number, self.schedules) for name in run.essential)

    async def begin_optional(self, server: str) -> None:
        await self._run.ask(server, self._begins[server])
        await self._probe(server, self.number, self.schedules)

    async def begin_backup(self) -> None:
        """Prove and hand out the *backup plan*, the recovery plan without any optional server.

        That is put off until it is needed, since it is several times the size of the plan.
        """
        run = self._run
        async with self._backing_up:
            if self.backup_schedules:
                return
            with run.stats.timing("prove"):
                schedules, specs = await in_thread(self._backup_specs)
            begins = {}
            for server, own in specs.items():
                begins[server] = protocol.BeginBackup(self.number, own, len(run.crews))
            await run.ask_each(begins)
            number = protocol.backup_number(self.number)
            await together(self._probe(server, number, schedules) for server in specs)
            self.backup_schedules = schedules

    def _plan_specs(self, programs: Programs) -> dict[str, ExchangeSpec]:
        run = self._run

        def make(held: Held | None) -> list[Schedules]:
            return [make_schedules(run.plan, programs, run.functions, held, optional=run.optional)]

        self.schedules = self._by_round(make)
        return self._by_server(self.number, self.schedules)

    def _backup_specs(self) -> tuple[list[Schedules], dict[str, ExchangeSpec]]:
        run = self._run
        plan = recover(run.plan, run.optional)
        programs = proved(plan, run.settings.proof_timeout, "the backup plan")
        by_crew = backups(run.plan, run.crews, plan, programs, run.functions)
        self.extra_loads = [one.extra_load for one in by_crew]

        def make(held: Held | None) -> list[Schedules]:
            return [
                make_schedules(plan, one.programs, run.functions, held or {}, batches=one.batches)
                for one in by_crew
            ]

        schedules = self._by_round(make)
        return schedules, self._by_server(protocol.backup_number(self.number), schedules)

    def _by_round(self, make: Callable[[Held | None], list[Schedules]]) -> list[Schedules]:
        """What `make` gives for each round, end to end. It gets the values that are held."""
        made = {}
        schedules = []
        for round in range(self.run_spec.division.all_rounds):
            held = {}
            for server, inventory in self._inventories.items():
                held[server] = inventory.values.get(round, frozenset())
            key = tuple(held.values())
            if key not in made:  # most rounds are alike, and share their schedules
                made[key] = make(held if any(key) else None)
            schedules += made[key]
        return schedules

    def _by_server(self, exchange: int, schedules: Sequence[Schedules]) -> dict[str, ExchangeSpec]:
        run = self._run
        servers = list(schedules[0])
        receiver_sets = []
        if most := self._transport.MOST_SETS:
            distinct = {id(one): one for one in schedules}
            receiver_sets = merge_sets(list(distinct.values()), servers, most)
        addresses = {server: run.workers[server].address for server in servers}
        shared = network(run.settings, run.transport, addresses, receiver_sets, self.run_spec.mtu)
        compress = self._prepared.compress
        specs = {}
        for server in servers:
            by_round = [one[server] for one in schedules]
            may_back_up = exchange == self.number and run.may_back_up(server)
            specs[server] = ExchangeSpec(
                exchange, by_round, shared, self.rate, compress, may_back_up
            )
        return specs

    async def _probe(self, server: str, exchange: int, schedules: Sequence[Schedules]) -> None:
        """If the server sends, and the transport may not get through, find out now."""
        can_fail = self._transport.probe is not transports.Transport.probe
        hops = chain.from_iterable(one[server].hops for one in schedules)
        if can_fail and any(hop.bundles for hop in hops):
            await self._run.ask(server, protocol.Probe(exchange))
