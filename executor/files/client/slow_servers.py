"""Take what the slow servers give, and wait for none.

A *crew* is an optional server, or a few that depend on each other. A *delivery* is what one crew
has to send in one round. Each crew maps and sends its deliveries in order. When one lags and the
wire would be idle, the essential servers cover a delivery: they send its values by the cover plan.

    round        0      1      2      3      4      5
    s1         sent   sent   sent   sent   sent   sent       keeps up
    s2         sent   COVER  COVER  sent   COVER  COVER      a third of the speed
    s3         COVER  COVER  COVER  COVER  COVER  COVER      frozen

They cover a delivery that its crew is at work on only when there is no other. If the crew has
already sent it, the copy that arrives first counts.

So two kinds of loop run side by side. Each crew has its own, `_keep_mapping` and `_keep_sending`,
which move its deliveries through their states. `_keep_covering` watches those states.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from math import ceil, inf

from executor.errors import ServerLost
from executor.exchange.protocol import Servers
from executor.files import protocol
from executor.files.client.attempt import Attempt, RoundGroup
from executor.files.client.layout import mapped_shares
from executor.files.client.state import Delivered, Run
from executor.waiting import together

POLL = 0.01  # seconds between looks at the wire
# A delay is put down to chance up to these seconds, plus this share of what the others took.
LEEWAY = 0.1
TOLERANCE = 0.25
#: The sends that a crew has under way, and the covers: one, and the next to follow without a gap.
AT_ONCE = 2
#: Seconds before the end of a turn on the wire at which a cover is begun, as it must be encoded.
HEAD_START = 0.05
#: One cover stands in for up to this share of the crews. Small covers cost too many calls.
COVER_SHARE = 1 / 4
#: A crew that is stopped for more of its time is given no turns on a limited link. It would leave
#: them empty and send in the turns of others, which costs more than it saves.
MOST_STOPPED = 1 / 8


@dataclass(eq=False)
class Crew:
    """Optional servers whose messages are of use only together. As a rule it is one server."""

    number: int
    servers: Servers
    #: How many times as much it maps as the busiest essential server, or 1 if that is more.
    burden: float
    #: Whether it is behind the essential servers in mapping.
    is_behind: bool = False
    has_been_behind: bool = False
    #: Whether it has ever gone silent, failed, or let the wire fall idle under one of its sends.
    has_stalled: bool = False
    #: The deliveries that it has mapped and not yet queued for the wire, a group at a time.
    mapped: "asyncio.Queue[list[Delivery]]" = field(default_factory=asyncio.Queue)

    @property
    def lags(self) -> bool:
        return self.is_behind or self.has_stalled

    def judge(self, is_behind: bool) -> None:
        self.is_behind = is_behind
        self.has_been_behind = self.has_been_behind or is_behind


class CrewState(IntEnum):
    """How far a crew has come with a delivery, in the order of what a cover would waste."""

    UNTOUCHED = 0
    #: Mapped, and held up by the crew's earlier sends.
    READY = 1
    MAPPING = 2
    #: Waiting for its turn on the wire.
    QUEUED = 3
    SENT = 4


@dataclass(eq=False)
class Delivery:
    """What one crew has to send in one round."""

    number: int
    crew: Crew
    round: int
    group: RoundGroup
    state: CrewState = CrewState.UNTOUCHED
    #: Whether the crew will not send it: it missed the first wave, or could not use a turn.
    is_passed_over: bool = False
    #: Whether the essential servers have set about covering it.
    is_taken: bool = False
    #: Once it is mapped, the bytes that each of the crew's servers has to send of it.
    sizes: dict[str, int] = field(default_factory=dict)
    #: When its turn on the wire ends.
    turn_ends: float = 0.0
    arrived: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def is_open(self) -> bool:
        """Whether the job still counts on the crew for it."""
        return not (self.is_taken or self.arrived.is_set())

    @property
    def is_to_be_mapped(self) -> bool:
        is_unmapped = self.state in (CrewState.UNTOUCHED, CrewState.MAPPING)
        return is_unmapped and not self.is_passed_over


class SlowServers:
    """Decides who sends each delivery of one attempt.

    `began_at` is when the attempt's start began, on the journal's clock. `admitted(server)` returns
    once that optional server has joined the run.
    """

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        began_at: float,
        admitted: Callable[[str], Awaitable[None]],
    ) -> None:
        self._run = run
        self._now = run.journal.now
        self._attempt = attempt
        self._briefing = attempt.briefing
        self._shape = attempt.briefing.layout.shape
        self._wire = attempt.wire
        self._began_at = began_at
        self._admitted = admitted
        self._crews = _crews(run)
        #: By their numbers.
        self._deliveries: dict[int, Delivery] = {}
        for group in attempt.groups:
            self._add_deliveries(group)

    async def deliver(self) -> None:
        """Get every delivery of the groups under way to arrive, until cancelled."""
        busy = {delivery.crew for delivery in self._deliveries.values()}
        loops = [self._work(crew) for crew in self._crews if crew in busy]
        if loops:
            loops += [self._keep_covering() for _ in range(AT_ONCE)]
        await together(loops)
        await asyncio.Future()

    def _number(self, crew: Crew, round: int) -> int:
        return round * len(self._crews) + crew.number

    def _add_deliveries(self, group: RoundGroup) -> None:
        """An earlier attempt may have left a crew nothing to send in some rounds."""
        for round in group.rounds:
            schedule = self._briefing.schedules[round]
            for crew in self._crews:
                if any(schedule[server].stages for server in crew.servers):
                    delivery = Delivery(self._number(crew, round), crew, round, group)
                    self._deliveries[delivery.number] = delivery
                    group.arrivals[delivery.number] = delivery.arrived

    def _of_group(self, group: RoundGroup) -> list[Delivery]:
        return [self._deliveries[number] for number in group.arrivals]

    def _arrive(self, delivery: Delivery, is_covered: bool) -> None:
        """Only the first copy counts."""
        if delivery.arrived.is_set():
            return
        delivery.arrived.set()
        crew = delivery.crew
        weight = self._shape.share_of_wave(delivery.group.wave) / self._shape.rounds
        extra_load = Fraction()
        if is_covered:
            delivery.group.covered.add(delivery.number)
            extra_load = weight * self._briefing.extra_loads[crew.number] / len(crew.servers)
        for server in crew.servers:
            noted = self._run.journal.delivered[server]
            noted[delivery.round] = Delivered(is_covered, weight, extra_load)

    # A crew's own work

    async def _work(self, crew: Crew) -> None:
        """If one of the crew is lost, the rest of its deliveries are left to be covered."""

        async def begin(server: str) -> None:
            await self._admitted(server)
            await self._briefing.begin_optional(server)

        try:
            await together(map(begin, crew.servers))
            senders = [self._keep_sending(crew) for _ in range(AT_ONCE)]
            await together([self._keep_mapping(crew), *senders])
        except ServerLost as loss:
            if loss.server not in crew.servers:
                raise
            self._run.note_loss(loss)
            crew.has_stalled = True
            own = [delivery for delivery in self._deliveries.values() if delivery.crew is crew]
            _advance(own, CrewState.UNTOUCHED)

    async def _keep_mapping(self, crew: Crew) -> None:
        for group in self._attempt.groups:
            await group.opened.wait()
            own = [delivery for delivery in self._of_group(group) if delivery.crew is crew]
            if wanted := [one for one in own if one.is_open and one.is_to_be_mapped]:
                await self._map(crew, group, wanted)

    async def _map(self, crew: Crew, group: RoundGroup, deliveries: list[Delivery]) -> None:
        _advance(deliveries, CrewState.MAPPING)
        rounds = [delivery.round for delivery in deliveries]
        replies = await together(self._attempt.map(name, group, rounds) for name in crew.servers)
        crew.judge(is_behind=self._now() > self._due(crew, group))
        is_often_stopped = any(reply.stopped > MOST_STOPPED for reply in replies)
        if self._briefing.rate and crew.has_been_behind and is_often_stopped:
            _advance(deliveries, CrewState.UNTOUCHED)
            for delivery in deliveries:
                delivery.is_passed_over = True
            return
        for delivery in deliveries:
            for server, reply in zip(crew.servers, replies, strict=True):
                if delivery.round in reply.sizes:
                    delivery.sizes[server] = reply.sizes[delivery.round]
        _advance(deliveries, CrewState.READY)
        crew.mapped.put_nowait(deliveries)

    async def _keep_sending(self, crew: Crew) -> None:
        while True:
            await self._send(crew, await crew.mapped.get())

    async def _send(self, crew: Crew, mapped: Sequence[Delivery]) -> None:
        _advance(mapped, CrewState.QUEUED)
        async with self._wire.turn(crew.servers[0]):
            deliveries = [delivery for delivery in mapped if delivery.is_open]
            for delivery in deliveries:
                self._wire.book(delivery.size)
                delivery.turn_ends = self._now() + self._wire.timetable.free_in()
        _advance(deliveries, CrewState.SENT)
        sends = []
        for server in crew.servers:
            sizes = {one.round: one.sizes[server] for one in deliveries if server in one.sizes}
            if sizes:
                sends.append(self._wire.send(server, self._briefing.number, sizes))
        await together(sends)
        for delivery in deliveries:
            self._arrive(delivery, is_covered=False)

    # Covers

    async def _keep_covering(self) -> None:
        while True:
            self._find_laggards()
            if self._is_cover_likely():
                await self._briefing.begin_cover()
            if self._to_cover():
                await self._briefing.begin_cover()
                await self._cover(self._to_cover())  # the first time, much may have changed by now
            else:
                await asyncio.sleep(POLL)

    async def _cover(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            delivery.is_taken = True
            # The crew would have to map the same input again for the next wave.
            in_next_wave = self._number(delivery.crew, delivery.round + self._shape.rounds)
            if delivery.state is CrewState.UNTOUCHED and in_next_wave in self._deliveries:
                self._deliveries[in_next_wave].is_passed_over = True
        await together(self._send_cover(server, deliveries) for server in self._run.essential)
        for delivery in deliveries:
            self._arrive(delivery, is_covered=True)

    async def _send_cover(self, server: str, deliveries: Sequence[Delivery]) -> None:
        """Have one essential server send its part of their cover."""
        exchange = protocol.cover_number(self._briefing.number)
        numbers = []
        for delivery in deliveries:
            stages = self._briefing.cover_schedules[delivery.number][server].stages
            if stages and stages[0].contents:
                numbers.append(delivery.number)
        if not numbers:
            return
        sizes = await self._run.ask(server, protocol.Encode(exchange, numbers, 0))
        async with self._wire.turn(server):
            for delivery in deliveries:
                if delivery.arrived.is_set():  # the crew's own copy has come after all
                    sizes.pop(delivery.number, None)
            self._wire.book(sum(sizes.values()))
        if sizes:
            await self._wire.send(server, exchange, sizes)

    # Who lags

    def _open_deliveries(self) -> list[Delivery]:
        found = []
        for group in self._attempt.under_way:
            found += [delivery for delivery in self._of_group(group) if delivery.is_open]
        return found

    def _due(self, crew: Crew, group: RoundGroup) -> float:
        """When the crew should have mapped the group, to judge by the essential servers."""
        if not group.is_mapped:
            return inf
        took = group.mapped_at - group.opened_at
        expected = group.opened_at + crew.burden * took
        first = self._attempt.groups[0]
        if group is first:  # the crew may still be catching up with the start
            return expected + LEEWAY + TOLERANCE * (group.mapped_at - self._began_at)
        return max(expected + LEEWAY + TOLERANCE * took, self._due(crew, first))

    def _find_laggards(self) -> None:
        """A crew lags if it is silent, late in mapping, or has let the wire fall idle."""
        now = self._now()
        on_the_wire = []
        for delivery in self._open_deliveries():
            crew = delivery.crew
            if not self._run.unheard.isdisjoint(crew.servers):
                crew.has_stalled = True
            if delivery.state is CrewState.SENT:
                on_the_wire.append(delivery)
            elif delivery.is_to_be_mapped and now > self._due(crew, delivery.group):
                crew.judge(is_behind=True)
        needed = self._wire.seconds_for(sum(delivery.size for delivery in on_the_wire))
        if needed is not None and now > self._wire.active_at + LEEWAY + (1 + TOLERANCE) * needed:
            for delivery in on_the_wire:
                delivery.crew.has_stalled = True
        self._run.lagging = set()
        for crew in self._crews:
            if crew.lags:
                self._run.lagging.update(crew.servers)

    # When to cover, and what

    def _is_cover_likely(self) -> bool:
        """Whether a crew has not begun on the first round, which the others have mapped."""
        first = self._attempt.groups[0]
        is_untouched = any(
            delivery.state is CrewState.UNTOUCHED for delivery in self._of_group(first)
        )
        return first.is_mapped and is_untouched

    def _to_cover(self) -> list[Delivery]:
        """The deliveries to cover now, if any. They are of one group, and in one state."""
        if not self._is_wire_idle():
            return []
        late = [delivery for delivery in self._open_deliveries() if self._may_cover(delivery)]
        if not late:
            return []
        best = min(late, key=lambda one: (one.group.wave, one.state, one.round))
        would_waste_work = best.state >= CrewState.MAPPING
        if would_waste_work and self._look_further(best.group.wave):
            return []
        alike = [one for one in late if one.group is best.group and one.state is best.state]
        crews = list(dict.fromkeys(one.crew for one in alike))
        chosen = crews[: ceil(COVER_SHARE * len(self._crews))]
        return [one for one in alike if one.crew in chosen]

    def _is_wire_idle(self) -> bool:
        """Whether only covers, if anything, can be counted on to use it."""
        if any(group.is_mapped and not group.essentials_sent for group in self._attempt.under_way):
            return False
        soon = self._now() + HEAD_START
        for delivery in self._open_deliveries():
            if delivery.state is CrewState.QUEUED:
                return False
            is_counted_on = delivery.turn_ends > soon or not delivery.crew.lags
            if delivery.state is CrewState.SENT and is_counted_on:
                return False
        return True

    def _may_cover(self, delivery: Delivery) -> bool:
        is_late = delivery.crew.lags or delivery.is_passed_over
        if not (is_late and delivery.group.is_mapped):
            return False
        if delivery.state is not CrewState.SENT:
            return True
        # To wait for as long as a cover would take loses no more than that, and may save it.
        wait = self._wire.seconds_for(delivery.size) or 0
        return self._now() > delivery.turn_ends + LEEWAY + wait

    def _look_further(self, wave: int) -> bool:
        """Whether the wave will soon have later deliveries to cover. Opens a group if need be."""
        under_way = self._attempt.under_way
        if any(group.wave == wave and not group.is_mapped for group in under_way):
            return True
        if all(group.opened.is_set() for group in self._attempt.groups if group.wave == wave):
            return False
        for group in under_way:
            if not group.nearly_done.is_set():
                group.nearly_done.set()
                return True
        return False  # the backlog is as long as memory allows


def _crews(run: Run) -> list[Crew]:
    shares = mapped_shares(run.plan)
    busiest = max(shares[server] for server in run.essential)
    crews = []
    for number, servers in enumerate(run.crews):
        burden = max(shares[server] for server in servers) / busiest
        crews.append(Crew(number, servers, max(burden, 1)))
    return crews


def _advance(deliveries: Iterable[Delivery], state: CrewState) -> None:
    for delivery in deliveries:
        delivery.state = state
