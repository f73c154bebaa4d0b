"""What each server is told at the start of an attempt, and before the attempt's first cover.

The plan's proof becomes a schedule for each round: what each server maps, sends and decodes. After
a loss, the schedules leave out the values that a server already has.
"""

import asyncio
from collections.abc import Callable, Sequence
from fractions import Fraction

from design import recover
from executor import transports
from executor.errors import check_replicas
from executor.exchange.protocol import Fingerprints, Orders, ValueKey
from executor.files import protocol
from executor.files.client.start import Layout
from executor.files.client.state import Run
from executor.planning.programs import Held, Programs, covers, proved
from executor.planning.schedule import Schedule, merge_sets, network, schedule
from executor.waiting import in_thread, together

#: For each essential server in turn, the values that earlier attempts have left it in a round.
_HeldInRound = tuple[frozenset[ValueKey], ...]


class Briefing:
    """The orders of one attempt. `job` is the job as its samples have made it, if it took any."""

    def __init__(
        self,
        run: Run,
        layout: Layout,
        number: int,
        job: bytes | None,
        compress: bool,
        rate: float | None,
    ) -> None:
        self.number = number
        #: The plan's schedule in each round, and the cover plan's for each piece.
        self.schedules: Sequence[Schedule] = ()
        self.cover_schedules: Sequence[Schedule] = ()
        #: For each crew, by how much the load rises if it is covered throughout.
        self.extra_loads: Sequence[Fraction] = ()
        self._run = run
        self._layout = layout
        self._job = job
        self._compress = compress
        self._rate = rate
        self._transport = transports.find(run.transport)
        self._held_by_round: list[_HeldInRound] = []
        self._begins: dict[str, protocol.Begin] = {}
        self._covering = asyncio.Lock()

    async def begin(self, programs: Programs) -> None:
        """End the last attempt on the essential servers, and begin this one."""
        run = self._run
        functions = run.own_functions()
        halts = {server: protocol.Halt(functions[server]) for server in run.essential}
        inventories: list[protocol.Inventory] = []
        if self.number > 0:
            inventories += (await run.ask_each(halts)).values()
        # Survivors must agree with each other, and with what a lost server has sent them.
        known: Fingerprints = {}
        for inventory in inventories:
            check_replicas(known, inventory.fingerprints)
        self._held_by_round = []
        for round in range(self._layout.shape.all_rounds):
            held = tuple(inventory.values.get(round, frozenset()) for inventory in inventories)
            self._held_by_round.append(held)
        for server, orders in (await in_thread(self._own_orders, programs)).items():
            mapped = set(run.plan.mapped[server])
            seen = {block: prints for block, prints in known.items() if block[1] in mapped}
            self._begins[server] = protocol.Begin(orders, functions[server], self._job, seen)
        await run.ask_each({server: self._begins[server] for server in run.essential})
        await together(self._probe(s, self.number, self.schedules) for s in run.essential)

    async def begin_late(self, server: str) -> None:
        """Begin the attempt on an optional server."""
        await self._run.ask(server, self._begins[server])
        await self._probe(server, self.number, self.schedules)

    async def begin_cover(self) -> None:
        """Make and prove the cover plan, and hand it out, unless that is done.

        It is several times the size of the plan, and most jobs never need it.
        """
        run = self._run
        async with self._covering:
            if self.cover_schedules:
                return
            with run.journal.timing("prove"):
                schedules, orders = await in_thread(self._cover_orders)
            crews = len(run.crews)
            await run.ask_each(
                {s: protocol.BeginCover(self.number, own, crews) for s, own in orders.items()}
            )
            number = protocol.cover_number(self.number)
            await together(self._probe(server, number, schedules) for server in orders)
            self.cover_schedules = schedules

    def _own_orders(self, programs: Programs) -> dict[str, Orders]:
        run = self._run

        def make(held: Held | None) -> list[Schedule]:
            return [schedule(run.plan, programs, run.functions, held, optional=run.optional)]

        self.schedules = self._by_round(make)
        return self._orders(self.number, self.schedules)

    def _cover_orders(self) -> tuple[list[Schedule], dict[str, Orders]]:
        run = self._run
        plan = recover(run.plan, run.optional)
        programs = proved(plan, run.submission.settings.proof_timeout, "the cover plan")
        by_crew = covers(run.plan, run.crews, plan, programs, run.functions)
        self.extra_loads = [one.extra_load for one in by_crew]

        def make(held: Held | None) -> list[Schedule]:
            return [
                schedule(plan, one.programs, run.functions, held or {}, batches=one.batches)
                for one in by_crew
            ]

        schedules = self._by_round(make)
        return schedules, self._orders(protocol.cover_number(self.number), schedules)

    def _by_round(self, make: Callable[[Held | None], list[Schedule]]) -> list[Schedule]:
        """Each round's schedules in turn. Rounds in which the same is held share theirs."""
        made = {}
        for held in set(self._held_by_round):
            by_server = None
            if any(held):
                by_server = dict(zip(self._run.essential, held, strict=True))
            made[held] = make(by_server)
        schedules = []
        for held in self._held_by_round:
            schedules += made[held]
        return schedules

    def _orders(self, exchange: int, schedules: Sequence[Schedule]) -> dict[str, Orders]:
        run = self._run
        servers = list(schedules[0])
        most = self._transport.MOST_SETS
        sets = merge_sets(_distinct(schedules), servers, most) if most else []
        addresses = {server: run.workers[server].address for server in servers}
        shared = network(run.submission.settings, run.transport, addresses, sets, self._layout.mtu)
        orders = {}
        for server in servers:
            duties = [one[server] for one in schedules]
            on_call = exchange == self.number and run.is_on_call(server)
            orders[server] = Orders(exchange, duties, shared, self._rate, self._compress, on_call)
        return orders

    async def _probe(self, server: str, exchange: int, schedules: Sequence[Schedule]) -> None:
        can_fail = self._transport.probe is not transports.Transport.probe
        if can_fail and any(stage.bundles for one in schedules for stage in one[server].stages):
            await self._run.ask(server, protocol.Probe(exchange))


def _distinct(schedules: Sequence[Schedule]) -> list[Schedule]:
    return list({id(one): one for one in schedules}.values())
