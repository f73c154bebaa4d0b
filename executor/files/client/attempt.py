"""One attempt at the shuffle: take the essential servers through its rounds.

    essential servers   map --> send --+--> decode      ... and after a wave: reduce
    optional servers    map --> send --+
                         or a backup --+

`slow_servers` sees to the lower two rows. Several rounds are under way at once, so that mapping and
sending overlap. In most plans a round has one *hop* of sending and decoding. If servers forward
what they have received, each decode is followed by the next hop's send.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from math import ceil, inf

from dask.typing import Key

from design.planner.costs import WINDOW
from executor.exchange.protocol import Hop
from executor.files import protocol
from executor.files.client.attempt_setup import AttemptSetup
from executor.files.client.state import PinnedTask, Run, TaskFuture, fetch, finished
from executor.files.client.supervisor import Stragglers
from executor.transports import Pacer
from executor.waiting import together

#: Seconds of an idle link that the next sender may make up for, since a timer is never exact.
CREDIT = 0.02

#: The essential servers' maps of one group.
_Maps = Mapping[str, asyncio.Future[protocol.Mapped]]


@dataclass(eq=False)
class RoundGroup:
    """Rounds that are mapped, sent and decoded together. As a rule it is one round."""

    rounds: range
    wave: int
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    opened_at: float = inf
    #: When the last essential server had mapped it.
    mapped_at: float = inf
    essentials_sent: bool = False
    #: For each `CrewRound` of the optional servers, by its number, an event for when it has come.
    arrivals: dict[int, asyncio.Event] = field(default_factory=dict)
    #: Those of them that came by the backup plan.
    backed_up: set[int] = field(default_factory=set)
    #: Set when only late servers are left. The group then gives up its place in the window.
    nearly_done: asyncio.Event = field(default_factory=asyncio.Event)
    decoded: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_mapped(self) -> bool:
        return self.mapped_at < inf


def _groups(division: protocol.WorkDivision) -> list[RoundGroup]:
    """The rounds of a second wave are small, so several of them make a group."""
    groups = [RoundGroup(range(round, round + 1), wave=0) for round in range(division.rounds)]
    second_wave = range(division.rounds, division.all_rounds)
    size = ceil(2 / protocol.SECOND_WAVE)  # a group has the values of two whole rounds
    for start in range(0, len(second_wave), size):
        groups.append(RoundGroup(second_wave[start : start + size], wave=1))
    return groups


class Attempt:
    """Runs all rounds under one plan."""

    def __init__(self, run: Run, setup: AttemptSetup, stragglers: Stragglers) -> None:
        self.setup = setup
        self.wire = Wire(run, setup.rate)
        self.groups = _groups(setup.run_spec.division)
        #: The groups that are opened, and not yet decoded.
        self.under_way: list[RoundGroup] = []
        self._run = run
        self._stragglers = stragglers
        self._oldest = 0  # the number of the first group that is not decoded
        self._groups_done: Counter[str] = Counter()  # by phase
        #: The tasks that wait to be submitted, by their round, and those that have been.
        self._unsent: dict[int, dict[Key, PinnedTask]] = defaultdict(dict)
        self._submitted: dict[Key, TaskFuture] = {}

    async def run_rounds(self) -> None:
        """Open the groups in order, under two limits. That is the back-pressure.

        At most WINDOW are at full work. A group that waits only for a late server is not one of
        those, but holds memory, so at most `backlog` are open in all: one for each `run_groups`.
        """
        window = asyncio.Semaphore(WINDOW)
        waiting = iter(self.groups)

        async def leave_window(group: RoundGroup) -> None:
            await group.nearly_done.wait()
            window.release()

        async def run_groups() -> None:
            for group in waiting:
                await window.acquire()
                await together([self._run_group(group), leave_window(group)])

        backlog = min(self.setup.run_spec.backlog, len(self.groups))
        await together(run_groups() for _ in range(backlog))

    async def decoded(self, wave: int) -> None:
        """Wait until every reducer has all its values of the wave."""
        for group in self.groups:
            if group.wave == wave:
                await group.decoded.wait()

    async def map(self, server: str, group: RoundGroup, rounds: Sequence[int]) -> protocol.Mapped:
        """Have the server map those of the group's rounds."""
        now = self._run.stats.now
        decoded_before = self.groups[self._oldest].rounds[0]
        request = protocol.Map(self.setup.number, rounds, decoded_before)
        self._stragglers.started("map", server, group.rounds[0], now())
        async with self._task_done(server, request, hop=0) as task:
            self._stragglers.finished("map", server, group.rounds[0], now())
            if not self._sends(server, group, 0):
                return protocol.Mapped({}, 0)
            mapped: protocol.Mapped = await fetch(task, server)
            return mapped

    async def _run_group(self, group: RoundGroup) -> None:
        group.opened_at = self._run.stats.now()
        group.opened.set()
        self.under_way.append(group)
        maps = {}
        for server in self._run.essential:
            if self._has_work(server, group):
                maps[server] = asyncio.ensure_future(self.map(server, group, group.rounds))
        await together([*maps.values(), self._mapped(group, maps), self._exchange(group, maps)])
        group.nearly_done.set()
        group.decoded.set()
        self.under_way.remove(group)
        last = len(self.groups) - 1
        while self._oldest < last and self.groups[self._oldest].decoded.is_set():
            self._oldest += 1
        self._show("decode")

    async def _mapped(self, group: RoundGroup, maps: _Maps) -> None:
        await together(map(asyncio.shield, maps.values()))
        group.mapped_at = self._run.stats.now()
        self._show("map")

    async def _exchange(self, group: RoundGroup, maps: _Maps) -> None:
        """Send and decode, a hop at a time."""
        hops = 1
        for round in group.rounds:
            for schedule in self.setup.schedules[round].values():
                hops = max(hops, len(schedule.hops))
        for hop in range(hops):
            senders = [server for server in maps if self._sends(server, group, hop)]
            await together(self._send(server, group, hop, maps[server]) for server in senders)
            group.essentials_sent = True
            for arrival in group.arrivals.values():
                await arrival.wait()
            is_last = hop == hops - 1
            if is_last:
                self._show("send")
            await self._decode(group, hop, maps, is_last)

    async def _send(
        self, server: str, group: RoundGroup, hop: int, mapping: Awaitable[protocol.Mapped]
    ) -> None:
        number = self.setup.number
        sizes = (await asyncio.shield(mapping)).sizes
        if hop > 0:  # the map has encoded only the first
            sizes = await self._run.ask(server, protocol.Encode(number, group.rounds, hop))
        async with self.wire.turn(server):
            self.wire.book(sum(sizes.values()))
        await self.wire.send(server, number, sizes, hop)

    async def _decode(self, group: RoundGroup, hop: int, maps: _Maps, is_last: bool) -> None:
        request = protocol.Decode(self.setup.number, group.rounds, hop, sorted(group.backed_up))
        receivers = [server for server in maps if self._decodes(server, group, hop)]
        late = set(receivers)

        async def decode(server: str) -> None:
            await asyncio.shield(maps[server])
            async with self._task_done(server, request, hop):
                late.remove(server)
            only_one_is_late = len(late) == 1 and len(receivers) > 2
            if is_last and only_one_is_late:
                group.nearly_done.set()

        await together(map(decode, receivers))

    @asynccontextmanager
    async def _task_done(
        self, server: str, request: protocol.Map | protocol.Decode, hop: int
    ) -> AsyncIterator[TaskFuture]:
        """Run the request as a task. Gives the finished task, and releases it after the block.

        The tasks of one round that are asked for at one time go in one graph. That costs far less
        than a graph for each. Dask runs earlier graphs first, and so the rounds in their order.
        """
        round = request.rounds[0]
        pinned = self._run.task(server, request, hop, round, request.attempt)
        key = pinned.task.key
        unsent = self._unsent[round]
        unsent[key] = pinned
        try:
            await asyncio.sleep(0)  # for the others to add theirs
            if key in unsent:
                self._submitted |= self._run.submit(unsent.values())
                unsent.clear()
            await finished(self._submitted[key])
            yield self._submitted[key]
        finally:
            unsent.pop(key, None)
            if future := self._submitted.pop(key, None):
                future.release()

    def _has_work(self, server: str, group: RoundGroup) -> bool:
        schedules = [self.setup.schedules[round][server] for round in group.rounds]
        return self._run.may_back_up(server) or any(own.wanted or own.hops for own in schedules)

    def _sends(self, server: str, group: RoundGroup, hop: int) -> bool:
        return any(own.contents for own in self._hops(server, group, hop))

    def _decodes(self, server: str, group: RoundGroup, hop: int) -> bool:
        has_steps = any(own.steps for own in self._hops(server, group, hop))
        return has_steps or self._run.may_back_up(server)

    def _hops(self, server: str, group: RoundGroup, number: int) -> list[Hop]:
        """The server's part in that hop of each of the group's rounds that has one."""
        schedules = [self.setup.schedules[round][server] for round in group.rounds]
        return [own.hops[number] for own in schedules if number < len(own.hops)]

    def _show(self, phase: str) -> None:
        self._groups_done[phase] += 1
        self._run.progress(phase, self._groups_done[phase], len(self.groups))


class Wire:
    """The network as the client shares it out: no server sends until it is told to.

    With a limit on the rate, senders take turns, each at the full rate. A turn lasts for as long
    as its bytes need, whether or not they arrive, so that a stalled sender holds up no other.
    """

    def __init__(self, run: Run, rate: float | None) -> None:
        self.pacer = Pacer(rate, CREDIT)
        #: When a send last began or ended.
        self.active_at = 0.0
        self._run = run
        self._turn = asyncio.Lock()
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._first_send_at = inf
        self._arrived_bytes = 0
        self._throughput = 0.0

    @asynccontextmanager
    async def turn(self, sender: str) -> AsyncIterator[None]:
        """Wait until the link is free to `book`. A sender queues for one turn at a time."""
        async with self._queues[sender], self._turn:
            if (wait := self.pacer.free_in()) > 0:
                await asyncio.sleep(wait)
            yield

    def book(self, size: int) -> None:
        self.active_at = self._run.stats.now()
        self._first_send_at = min(self._first_send_at, self.active_at)
        self.pacer.book(size)

    async def send(self, sender: str, exchange: int, sizes: protocol.Sizes, hop: int = 0) -> None:
        """Have the rounds that were booked sent, and wait until they have arrived."""
        stats = self._run.stats
        size = sum(sizes.values())
        stats.unconfirmed[sender] += size
        counts = await self._run.ask(sender, protocol.SendMessages(exchange, list(sizes), hop))
        stats.note_counts(sender, counts)
        stats.unconfirmed[sender] -= size
        self.active_at = stats.now()
        self._arrived_bytes += size
        self._throughput = self._arrived_bytes / (self.active_at - self._first_send_at)

    def seconds_for(self, size: int) -> float | None:
        """How long these bytes would take at the pace so far, if any have arrived yet."""
        return size / self._throughput if self._throughput else None
