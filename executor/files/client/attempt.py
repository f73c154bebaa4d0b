"""One attempt at the shuffle: give each server its duties, then feed the cluster its rounds."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Future

from design.planner.rounds import WINDOW
from executor import transports
from executor.errors import check_replicas
from executor.exchange.duties import Fingerprints, Servers
from executor.exchange.requests import Orders
from executor.files import protocol
from executor.files.client import sizing
from executor.files.client.graph import Graph, Role, fetch, finished
from executor.files.client.start import Layout
from executor.files.client.state import Run
from executor.files.client.stragglers import Stragglers
from executor.files.work import LAST_WAVE
from executor.planning.network import network, rates
from executor.planning.schedule import Programs, Schedule, merge_sets, schedule
from executor.waiting import in_thread, together


class Attempt:
    def __init__(self, run: Run, layout: Layout, number: int, stragglers: Stragglers) -> None:
        self._run, self._layout, self._number, self._stragglers = run, layout, number, stragglers
        self._schedules: Sequence[Schedule] = ()
        self._groups = sizing.groups(layout.shape)
        self._decoded = {rounds: asyncio.Event() for rounds in self._groups}
        self._done: Counter[str] = Counter()
        shares = sizing.mapped_shares(run.plan)
        self._hub = min(run.servers, key=shares.__getitem__)  # whose threads are free soonest

    async def begin(self, programs: Programs, job: bytes | None, compress: bool) -> None:
        run, transport = self._run, transports.find(self._run.transport)
        functions = run.own_functions()
        halts = {server: protocol.Halt(functions[server]) for server in run.servers}
        holdings = await run.ask_each(halts) if self._number else {}
        known = self._fingerprints(holdings)
        sets = await in_thread(self._schedule, programs, holdings, transport.MOST_SETS)
        addresses = {server: run.workers[server].address for server in run.servers}
        shared = network(run.submission.settings, run.transport, addresses, sets, self._layout.mtu)
        begins = {}
        for server, rate in self._rates().items():
            duties, mapped = [one[server] for one in self._schedules], {*run.plan.mapped[server]}
            own = {block: seen for block, seen in known.items() if block[1] in mapped}
            orders = Orders(self._number, duties, shared, rate, compress)
            begins[server] = protocol.Begin(orders, functions[server], job, own)
        await run.ask_each(begins)
        if transport.probe is not transports.Transport.probe:
            await run.ask_each(dict.fromkeys(run.plan.senders, protocol.Probe(self._number)))

    def _fingerprints(self, holdings: Mapping[str, protocol.Holdings]) -> Fingerprints:
        """Survivors must agree with each other, and with what a lost server has sent them."""
        known: Fingerprints = {}
        for holding in holdings.values():
            check_replicas(known, holding.fingerprints)
        return known

    def _schedule(
        self, programs: Programs, holdings: Mapping[str, protocol.Holdings], most_sets: int | None
    ) -> list[Servers]:
        """Rounds in which the servers hold the same values share one schedule."""
        run = self._run
        states = [
            tuple(holding.values.get(round, frozenset()) for holding in holdings.values())
            for round in range(self._layout.shape.rounds)
        ]
        distinct = {}
        for state in set(states):
            held = dict(zip(holdings, state, strict=True)) if any(state) else None
            distinct[state] = schedule(run.plan, programs, run.functions, held)
        self._schedules = [distinct[state] for state in states]
        return merge_sets(distinct.values(), run.servers, most_sets) if most_sets else []

    def _rates(self) -> dict[str, float | None]:
        rate, shape = self._run.rate, self._layout.shape
        weights = (1 - LAST_WAVE, LAST_WAVE)
        loads = dict.fromkeys(self._run.servers, 0.0)
        for round, one in enumerate(self._schedules):
            for server in loads:
                loads[server] += one[server].load * weights[round // shape.slices]
        return rates(rate, loads)

    async def shuffle(self) -> None:
        """Keep a window of rounds under way. That is the back-pressure.

        One late receiver does not hold the others back, for as long as its backlog fits its memory.
        """
        window, backlog = asyncio.Semaphore(WINDOW), iter(self._groups)

        async def take_turns() -> None:
            for rounds in backlog:
                await window.acquire()
                await self._run_group(rounds, window.release)

        await together(take_turns() for _ in range(min(self._layout.backlog, len(self._groups))))

    async def decoded(self, wave: int) -> None:
        """Wait until every reducer has all its values of the wave."""
        for rounds, event in self._decoded.items():
            if rounds[0] // self._layout.shape.slices == wave:
                await event.wait()

    async def _run_group(self, rounds: range, make_room: Callable[[], None]) -> None:
        run = self._run
        graph = Graph(run.submission.name, run.addresses)
        schedules = [self._schedules[round] for round in rounds]
        futures = graph.submit(run.client, graph.round(self._number, rounds, schedules, self._hub))
        run.journal.tasks += len(graph.tasks)
        pending, receivers = set(futures), sum(role.phase == "decode" for role in futures)
        sending = {role for role in futures if role.phase in ("send", "barrier")}
        nearly_done = asyncio.Event()

        async def follow(role: Role) -> None:
            await self._follow(rounds[0], role, futures)
            pending.remove(role)
            late = {other.server for other in pending}
            if not late or (receivers > 2 and len(late) == 1 and pending.isdisjoint(sending)):
                nearly_done.set()

        async def release() -> None:
            if pending:
                await nearly_done.wait()
            make_room()

        try:
            await together([*map(follow, futures), release()])
        finally:
            for future in futures.values():
                future.release()
        self._decoded[rounds].set()

    async def _follow(self, round: int, role: Role, futures: Mapping[Role, Future[Any]]) -> None:
        """Wait for a task. A server is timed in its map, and from there in its first send."""
        journal, server = self._run.journal, role.server
        if role.phase == "map":
            await self._timed("map", server, round, futures[role])
            if send := futures.get(Role("send", server)):
                await self._timed("send", server, round, send, await fetch(futures[role], server))
        else:
            await finished(futures[role])
        if role.phase == "barrier":
            journal.counts.update(await fetch(futures[role], server))
        else:
            self._done[role.phase] += 1
            total = len(self._groups) * sum(other.phase == role.phase for other in futures)
            self._run.progress(role.phase, self._done[role.phase], total)

    async def _timed(
        self, kind: str, server: str, round: int, future: Future[Any], size: int = 1
    ) -> None:
        self._stragglers.started(kind, server, round, self._run.journal.now(), size)
        await finished(future)
        self._stragglers.finished(kind, server, round, self._run.journal.now())
