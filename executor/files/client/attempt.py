"""One attempt at the shuffle: take the servers through its rounds.

    essential servers   map --> send --+--> decode      ... and after a wave: reduce
    optional servers    map --> send --+
                          or a cover --+

Most plans have one *stage* of sending and decoding. If servers forward what they have received,
each decode is followed by the next stage's send.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

from design.planner.rounds import WINDOW
from executor.exchange.protocol import Stage
from executor.files import protocol
from executor.files.client import sizing
from executor.files.client.briefing import Briefing
from executor.files.client.graph import Steps, fetch
from executor.files.client.pieces import RoundGroup
from executor.files.client.sharing import Sharing
from executor.files.client.start import Layout
from executor.files.client.state import Run
from executor.files.client.stragglers import Stragglers
from executor.files.client.wire import Wire
from executor.waiting import first, together

#: The essential servers' maps of one group.
_Maps = Mapping[str, asyncio.Future[protocol.Mapped]]


class Attempt:
    """Runs all rounds under one plan.

    `admitted(server)` returns once that optional server has joined the run.
    """

    def __init__(
        self,
        run: Run,
        layout: Layout,
        briefing: Briefing,
        wire: Wire,
        stragglers: Stragglers,
        admitted: Callable[[str], Awaitable[None]],
    ) -> None:
        self._run = run
        self._layout = layout
        self._briefing = briefing
        self._wire = wire
        self._stragglers = stragglers
        self._steps = Steps(run)
        self._groups: list[RoundGroup] = []
        for rounds in sizing.groups(layout.shape):
            self._groups.append(RoundGroup(rounds, wave=rounds[0] // layout.shape.rounds))
        self._settled = 0  # the groups before this one are decoded
        self._done: Counter[str] = Counter()
        self._sharing = Sharing(
            run, layout.shape, briefing, wire, self._groups, admitted, self._map
        )

    async def shuffle(self) -> None:
        await first(self._run_groups(), self._sharing.share())

    async def decoded(self, wave: int) -> None:
        """Wait until every reducer has all its values of the wave."""
        for group in self._groups:
            if group.wave == wave:
                await group.decoded.wait()

    async def _run_groups(self) -> None:
        """Keep a window of rounds under way. That is the back-pressure.

        One late server does not hold the others back, for as long as their backlog fits in memory.
        """
        window = asyncio.Semaphore(WINDOW)
        waiting = iter(self._groups)

        async def make_room(group: RoundGroup) -> None:
            await group.nearly_done.wait()
            window.release()

        async def take_turns() -> None:
            for group in waiting:
                await window.acquire()
                await together([self._run_group(group), make_room(group)])

        most_unfinished = min(self._layout.backlog, len(self._groups))
        await together(take_turns() for _ in range(most_unfinished))

    async def _run_group(self, group: RoundGroup) -> None:
        self._sharing.open(group)
        maps = {}
        for server in self._run.essential:
            if self._has_work(server, group):
                maps[server] = asyncio.ensure_future(self._map(server, group, group.rounds))
        await together([*maps.values(), self._mapped(group, maps), self._exchange(group, maps)])
        group.nearly_done.set()
        group.decoded.set()
        self._sharing.close(group)
        last = len(self._groups) - 1
        while self._settled < last and self._groups[self._settled].decoded.is_set():
            self._settled += 1
        self._show("decode")

    async def _map(self, server: str, group: RoundGroup, rounds: Sequence[int]) -> protocol.Mapped:
        now = self._run.journal.now
        settled = self._groups[self._settled].rounds[0]
        request = protocol.Map(self._briefing.number, rounds, settled)
        self._stragglers.started("map", server, group.rounds[0], now())
        async with self._steps.done(server, request) as task:
            self._stragglers.finished("map", server, group.rounds[0], now())
            if not self._sends(server, group, 0):
                return protocol.Mapped({}, 0)
            mapped: protocol.Mapped = await fetch(task, server)
            return mapped

    async def _mapped(self, group: RoundGroup, maps: _Maps) -> None:
        await together(map(asyncio.shield, maps.values()))
        group.mapped_at = self._run.journal.now()
        self._show("map")

    async def _exchange(self, group: RoundGroup, maps: _Maps) -> None:
        """Send and decode, a stage at a time."""
        stages = 1
        for round in group.rounds:
            for duties in self._briefing.schedules[round].values():
                stages = max(stages, len(duties.stages))
        for stage in range(stages):
            senders = [server for server in maps if self._sends(server, group, stage)]
            await together(self._send(server, group, stage, maps[server]) for server in senders)
            group.essentials_sent = True
            covered = await group.delivered()
            is_last = stage == stages - 1
            if is_last:
                self._show("send")
            request = protocol.Decode(self._briefing.number, group.rounds, stage, covered)
            await self._decode(group, request, maps, is_last)

    async def _send(
        self, server: str, group: RoundGroup, stage: int, mapping: Awaitable[protocol.Mapped]
    ) -> None:
        number = self._briefing.number
        sizes = (await asyncio.shield(mapping)).sizes
        if stage > 0:  # the map has encoded only the first
            sizes = await self._run.ask(server, protocol.Encode(number, group.rounds, stage))
        async with self._wire.turn(server):
            self._wire.book(sum(sizes.values()))
        await self._wire.send(server, number, sizes, stage)

    async def _decode(
        self,
        group: RoundGroup,
        request: protocol.Decode,
        maps: _Maps,
        is_last: bool,
    ) -> None:
        receivers = [server for server in maps if self._decodes(server, group, request.stage)]
        late = set(receivers)

        async def decode(server: str) -> None:
            await asyncio.shield(maps[server])
            async with self._steps.done(server, request):
                late.remove(server)
            only_one_is_late = len(late) == 1 and len(receivers) > 2
            if is_last and only_one_is_late:
                group.nearly_done.set()

        await together(map(decode, receivers))

    def _has_work(self, server: str, group: RoundGroup) -> bool:
        duties = [self._briefing.schedules[round][server] for round in group.rounds]
        return self._run.is_on_call(server) or any(own.wanted or own.stages for own in duties)

    def _sends(self, server: str, group: RoundGroup, stage: int) -> bool:
        return any(own.contents for own in self._stages(server, group, stage))

    def _decodes(self, server: str, group: RoundGroup, stage: int) -> bool:
        has_steps = any(own.steps for own in self._stages(server, group, stage))
        return has_steps or self._run.is_on_call(server)

    def _stages(self, server: str, group: RoundGroup, number: int) -> list[Stage]:
        """The server's part in that stage of each of the group's rounds that has one."""
        duties = [self._briefing.schedules[round][server] for round in group.rounds]
        return [own.stages[number] for own in duties if number < len(own.stages)]

    def _show(self, phase: str) -> None:
        self._done[phase] += 1
        self._run.progress(phase, self._done[phase], len(self._groups))
