"""One attempt at the shuffle: take the essential servers through its rounds.

    essential servers   map --> send --+--> decode      ... and after a wave: reduce
    optional servers    map --> send --+
                          or a cover --+

`slow_servers` sees to the lower two rows. Several rounds are under way at once, so that mapping and
sending overlap. In most plans a round has one *stage* of sending and decoding. If servers forward
what they have received, each decode is followed by the next stage's send.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from math import ceil, inf

from dask.typing import Key

from design.planner.costs import WINDOW
from executor.exchange.protocol import Stage
from executor.files import protocol
from executor.files.client.orders import AttemptOrders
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
    #: Those of them that came by the cover plan.
    covered: set[int] = field(default_factory=set)
    #: Set when only late servers are left. The group then gives up its place in the window.
    nearly_done: asyncio.Event = field(default_factory=asyncio.Event)
    decoded: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_mapped(self) -> bool:
        return self.mapped_at < inf


def _groups(shape: protocol.WorkShape) -> list[RoundGroup]:
    """The rounds of a second wave are small, so several of them make a group."""
    groups = [RoundGroup(range(round, round + 1), wave=0) for round in range(shape.rounds)]
    second_wave = range(shape.rounds, shape.all_rounds)
    size = ceil(2 / protocol.SECOND_WAVE)  # a group has the values of two whole rounds
    for start in range(0, len(second_wave), size):
        groups.append(RoundGroup(second_wave[start : start + size], wave=1))
    return groups


class Attempt:
    """Runs all rounds under one plan."""

    def __init__(self, run: Run, orders: AttemptOrders, stragglers: Stragglers) -> None:
        self.orders = orders
        self.wire = Wire(run, orders.rate)
        self.groups = _groups(orders.layout.shape)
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

        backlog = min(self.orders.layout.backlog, len(self.groups))
        await together(run_groups() for _ in range(backlog))

    async def decoded(self, wave: int) -> None:
        """Wait until every reducer has all its values of the wave."""
        for group in self.groups:
            if group.wave == wave:
                await group.decoded.wait()

    async def map(self, server: str, group: RoundGroup, rounds: Sequence[int]) -> protocol.Mapped:
        """Have the server map those of the group's rounds."""
        now = self._run.journal.now
        decoded_before = self.groups[self._oldest].rounds[0]
        request = protocol.Map(self.orders.number, rounds, decoded_before)
        self._stragglers.started("map", server, group.rounds[0], now())
        async with self._task_done(server, request, stage=0) as task:
            self._stragglers.finished("map", server, group.rounds[0], now())
            if not self._sends(server, group, 0):
                return protocol.Mapped({}, 0)
            mapped: protocol.Mapped = await fetch(task, server)
            return mapped

    async def _run_group(self, group: RoundGroup) -> None:
        group.opened_at = self._run.journal.now()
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
        group.mapped_at = self._run.journal.now()
        self._show("map")

    async def _exchange(self, group: RoundGroup, maps: _Maps) -> None:
        """Send and decode, a stage at a time."""
        stages = 1
        for round in group.rounds:
            for duties in self.orders.schedules[round].values():
                stages = max(stages, len(duties.stages))
        for stage in range(stages):
            senders = [server for server in maps if self._sends(server, group, stage)]
            await together(self._send(server, group, stage, maps[server]) for server in senders)
            group.essentials_sent = True
            for arrival in group.arrivals.values():
                await arrival.wait()
            is_last = stage == stages - 1
            if is_last:
                self._show("send")
            await self._decode(group, stage, maps, is_last)

    async def _send(
        self, server: str, group: RoundGroup, stage: int, mapping: Awaitable[protocol.Mapped]
    ) -> None:
        number = self.orders.number
        sizes = (await asyncio.shield(mapping)).sizes
        if stage > 0:  # the map has encoded only the first
            sizes = await self._run.ask(server, protocol.Encode(number, group.rounds, stage))
        async with self.wire.turn(server):
            self.wire.book(sum(sizes.values()))
        await self.wire.send(server, number, sizes, stage)

    async def _decode(self, group: RoundGroup, stage: int, maps: _Maps, is_last: bool) -> None:
        request = protocol.Decode(self.orders.number, group.rounds, stage, sorted(group.covered))
        receivers = [server for server in maps if self._decodes(server, group, stage)]
        late = set(receivers)

        async def decode(server: str) -> None:
            await asyncio.shield(maps[server])
            async with self._task_done(server, request, stage):
                late.remove(server)
            only_one_is_late = len(late) == 1 and len(receivers) > 2
            if is_last and only_one_is_late:
                group.nearly_done.set()

        await together(map(decode, receivers))

    @asynccontextmanager
    async def _task_done(
        self, server: str, request: protocol.Map | protocol.Decode, stage: int
    ) -> AsyncIterator[TaskFuture]:
        """Run the request as a task. Gives the finished task, and releases it after the block.

        The tasks of one round that are asked for at one time go in one graph. That costs far less
        than a graph for each. Dask runs earlier graphs first, and so the rounds in their order.
        """
        round = request.rounds[0]
        pinned = self._run.task(server, request, stage, round, request.attempt)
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
        duties = [self.orders.schedules[round][server] for round in group.rounds]
        return self._run.may_cover(server) or any(own.wanted or own.stages for own in duties)

    def _sends(self, server: str, group: RoundGroup, stage: int) -> bool:
        return any(own.contents for own in self._stages(server, group, stage))

    def _decodes(self, server: str, group: RoundGroup, stage: int) -> bool:
        has_steps = any(own.steps for own in self._stages(server, group, stage))
        return has_steps or self._run.may_cover(server)

    def _stages(self, server: str, group: RoundGroup, number: int) -> list[Stage]:
        """The server's part in that stage of each of the group's rounds that has one."""
        duties = [self.orders.schedules[round][server] for round in group.rounds]
        return [own.stages[number] for own in duties if number < len(own.stages)]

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
        self.active_at = self._run.journal.now()
        self._first_send_at = min(self._first_send_at, self.active_at)
        self.pacer.book(size)

    async def send(self, sender: str, exchange: int, sizes: protocol.Sizes, stage: int = 0) -> None:
        """Have the rounds that were booked sent, and wait until they have arrived."""
        journal = self._run.journal
        size = sum(sizes.values())
        journal.unconfirmed[sender] += size
        counts = await self._run.ask(sender, protocol.SendMessages(exchange, list(sizes), stage))
        journal.note_counts(sender, counts)
        journal.unconfirmed[sender] -= size
        self.active_at = journal.now()
        self._arrived_bytes += size
        self._throughput = self._arrived_bytes / (self.active_at - self._first_send_at)

    def seconds_for(self, size: int) -> float | None:
        """How long these bytes would take at the pace so far, if any have arrived yet."""
        return size / self._throughput if self._throughput else None
