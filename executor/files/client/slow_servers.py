"""Take what the slow servers give, and wait for none.

A *crew* is an optional server, or a few that depend on each other. Each crew maps and sends its
rounds in order. When one lags and the wire would be idle, the essential servers back up one of its
rounds: they send those values by the backup plan. MapReduce's backup tasks are the same idea.

    round      0       1       2       3       4       5
    s1         sent    sent    sent    sent    sent    sent    keeps up
    s2         sent    BACKUP  BACKUP  sent    BACKUP  BACKUP  a third of the speed
    s3         BACKUP  BACKUP  BACKUP  BACKUP  BACKUP  BACKUP  frozen

They back up a round that its crew is at work on only when there is no other. If the crew has
already sent it, the copy that arrives first counts.

So two kinds of loop run side by side. Each crew has its own, `_keep_mapping` and `_keep_sending`,
which move each `CrewRound` through its states. `_keep_backing_up` watches those states.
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
from executor.files.client.cutting import mapped_shares
from executor.files.client.state import RoundOutcome, Run
from executor.waiting import together

POLL = 0.01  # seconds between looks at the wire
# A delay is put down to chance up to these seconds, plus this share of what the others took.
LEEWAY = 0.1
TOLERANCE = 0.25
#: The sends that a crew has under way, and the backups: one, and the next to follow without a gap.
AT_ONCE = 2
#: Seconds before the end of a turn on the wire at which a backup is begun, as it must be encoded.
HEAD_START = 0.05
#: One backup stands in for up to this share of the crews. Small backups cost too many calls.
BACKUP_SHARE = 1 / 4
#: A crew that is throttled for more of its time is given no turns on a limited link. It would leave
#: them empty and send in the turns of others, which costs more than it saves.
MOST_THROTTLED = 1 / 8


@dataclass(eq=False)
class Crew:
    """How one of `Run.crews` is keeping up. As a rule it is one server."""

    number: int
    servers: Servers
    #: How many times as much it maps as the busiest essential server, or 1 if that is more.
    work_ratio: float
    #: Whether it is behind the essential servers in mapping.
    is_behind: bool = False
    has_been_behind: bool = False
    #: Whether it has ever gone silent, failed, or let the wire fall idle under one of its sends.
    has_stalled: bool = False
    #: The rounds that it has mapped and not yet queued for the wire, a group at a time.
    mapped: "asyncio.Queue[list[CrewRound]]" = field(default_factory=asyncio.Queue)

    @property
    def lags(self) -> bool:
        return self.is_behind or self.has_stalled

    def note_behind(self, is_behind: bool) -> None:
        self.is_behind = is_behind
        self.has_been_behind = self.has_been_behind or is_behind


class CrewState(IntEnum):
    """How far a crew has come with a round, in the order of what a backup would waste."""

    UNTOUCHED = 0
    #: Mapped, and held up by the crew's earlier sends.
    READY = 1
    MAPPING = 2
    #: Waiting for its turn on the wire.
    QUEUED = 3
    SENT = 4


@dataclass(eq=False)
class CrewRound:
    """What one crew has to send in one round."""

    number: int
    crew: Crew
    round: int
    group: RoundGroup
    state: CrewState = CrewState.UNTOUCHED
    #: Whether it is left to a backup: the crew is throttled, or did not map this input in wave 0.
    is_skipped: bool = False
    is_being_backed_up: bool = False
    #: Once it is mapped, the bytes that each of the crew's servers has to send of it.
    sizes: dict[str, int] = field(default_factory=dict)
    #: When its turn on the wire ends.
    turn_ends: float = 0.0
    arrived: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def is_awaited(self) -> bool:
        """Whether the job still counts on the crew for it."""
        return not (self.is_being_backed_up or self.arrived.is_set())

    @property
    def is_to_be_mapped(self) -> bool:
        is_unmapped = self.state in (CrewState.UNTOUCHED, CrewState.MAPPING)
        return is_unmapped and not self.is_skipped


class SlowServers:
    """Decides who sends each `CrewRound` of one attempt.

    `began_at` is when the attempt's start began, on the clock of `RunStats`. `joined(server)`
    returns once that optional server has joined the run.
    """

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        began_at: float,
        joined: Callable[[str], Awaitable[None]],
    ) -> None:
        self._run = run
        self._now = run.stats.now
        self._attempt = attempt
        self._setup = attempt.setup
        self._division = attempt.setup.run_spec.division
        self._wire = attempt.wire
        self._began_at = began_at
        self._joined = joined
        self._crews = _crews(run)
        #: By their numbers.
        self._crew_rounds: dict[int, CrewRound] = {}
        for group in attempt.groups:
            self._add_crew_rounds(group)

    async def run(self) -> None:
        """See that every crew's rounds arrive, by the crew or by a backup, until cancelled."""
        busy = {one.crew for one in self._crew_rounds.values()}
        loops = [self._run_crew(crew) for crew in self._crews if crew in busy]
        if loops:
            loops += [self._keep_backing_up() for _ in range(AT_ONCE)]
        await together(loops)
        await asyncio.Future()  # there was nothing to do

    def _number(self, crew: Crew, round: int) -> int:
        return round * len(self._crews) + crew.number

    def _add_crew_rounds(self, group: RoundGroup) -> None:
        """An earlier attempt may have left a crew nothing to send in some rounds."""
        for round in group.rounds:
            schedule = self._setup.schedules[round]
            for crew in self._crews:
                if any(schedule[server].hops for server in crew.servers):
                    crew_round = CrewRound(self._number(crew, round), crew, round, group)
                    self._crew_rounds[crew_round.number] = crew_round
                    group.arrivals[crew_round.number] = crew_round.arrived

    def _of_group(self, group: RoundGroup) -> list[CrewRound]:
        return [self._crew_rounds[number] for number in group.arrivals]

    def _arrive(self, crew_round: CrewRound, is_backed_up: bool) -> None:
        """Only the first copy counts."""
        if crew_round.arrived.is_set():
            return
        crew_round.arrived.set()
        crew = crew_round.crew
        weight = self._division.share_of_wave(crew_round.group.wave) / self._division.rounds
        extra_load = Fraction()
        if is_backed_up:
            crew_round.group.backed_up.add(crew_round.number)
            extra_load = weight * self._setup.extra_loads[crew.number] / len(crew.servers)
        for server in crew.servers:
            noted = self._run.stats.slow_rounds.setdefault(server, {})
            noted[crew_round.round] = RoundOutcome(is_backed_up, weight, extra_load)

    # A crew's own work

    async def _run_crew(self, crew: Crew) -> None:
        """If one of the crew is lost, the rest of its rounds are left to be backed up."""

        async def begin(server: str) -> None:
            await self._joined(server)
            await self._setup.begin_optional(server)

        try:
            await together(map(begin, crew.servers))
            senders = [self._keep_sending(crew) for _ in range(AT_ONCE)]
            await together([self._keep_mapping(crew), *senders])
        except ServerLost as loss:
            if loss.server not in crew.servers:
                raise
            self._run.note_loss(loss)
            crew.has_stalled = True
            own = [one for one in self._crew_rounds.values() if one.crew is crew]
            _set_state(own, CrewState.UNTOUCHED)

    async def _keep_mapping(self, crew: Crew) -> None:
        for group in self._attempt.groups:
            await group.opened.wait()
            own = [one for one in self._of_group(group) if one.crew is crew]
            if wanted := [one for one in own if one.is_awaited and one.is_to_be_mapped]:
                await self._map(crew, group, wanted)

    async def _map(self, crew: Crew, group: RoundGroup, crew_rounds: list[CrewRound]) -> None:
        _set_state(crew_rounds, CrewState.MAPPING)
        rounds = [one.round for one in crew_rounds]
        replies = await together(self._attempt.map(name, group, rounds) for name in crew.servers)
        crew.note_behind(self._now() > self._due(crew, group))
        is_throttled = any(reply.throttled > MOST_THROTTLED for reply in replies)
        if self._setup.rate and crew.has_been_behind and is_throttled:
            _set_state(crew_rounds, CrewState.UNTOUCHED)
            for crew_round in crew_rounds:
                crew_round.is_skipped = True
            return
        for crew_round in crew_rounds:
            for server, reply in zip(crew.servers, replies, strict=True):
                if crew_round.round in reply.sizes:
                    crew_round.sizes[server] = reply.sizes[crew_round.round]
        _set_state(crew_rounds, CrewState.READY)
        crew.mapped.put_nowait(crew_rounds)

    async def _keep_sending(self, crew: Crew) -> None:
        while True:
            await self._send(crew, await crew.mapped.get())

    async def _send(self, crew: Crew, mapped: Sequence[CrewRound]) -> None:
        _set_state(mapped, CrewState.QUEUED)
        async with self._wire.turn(crew.servers[0]):
            crew_rounds = [one for one in mapped if one.is_awaited]
            for crew_round in crew_rounds:
                self._wire.book(crew_round.size)
                crew_round.turn_ends = self._now() + self._wire.pacer.free_in()
        _set_state(crew_rounds, CrewState.SENT)
        sends = []
        for server in crew.servers:
            sizes = {one.round: one.sizes[server] for one in crew_rounds if server in one.sizes}
            if sizes:
                sends.append(self._wire.send(server, self._setup.number, sizes))
        await together(sends)
        for crew_round in crew_rounds:
            self._arrive(crew_round, is_backed_up=False)

    # Backups

    async def _keep_backing_up(self) -> None:
        while True:
            self._find_laggards()
            if self._is_backup_likely():
                await self._setup.begin_backup()
            if self._to_back_up():
                await self._setup.begin_backup()
                await self._back_up(self._to_back_up())  # anew, as the proof may have taken long
            else:
                await asyncio.sleep(POLL)

    async def _back_up(self, crew_rounds: Sequence[CrewRound]) -> None:
        for crew_round in crew_rounds:
            crew_round.is_being_backed_up = True
            # What the crew has not mapped in this wave, it need not map for the next one alone.
            in_next_wave = self._number(crew_round.crew, crew_round.round + self._division.rounds)
            if crew_round.state is CrewState.UNTOUCHED and in_next_wave in self._crew_rounds:
                self._crew_rounds[in_next_wave].is_skipped = True
        await together(self._send_backup(server, crew_rounds) for server in self._run.essential)
        for crew_round in crew_rounds:
            self._arrive(crew_round, is_backed_up=True)

    async def _send_backup(self, server: str, crew_rounds: Sequence[CrewRound]) -> None:
        """Have one essential server send its part of their backup."""
        exchange = protocol.backup_number(self._setup.number)
        numbers = []
        for crew_round in crew_rounds:
            hops = self._setup.backup_schedules[crew_round.number][server].hops
            if hops and hops[0].contents:
                numbers.append(crew_round.number)
        if not numbers:
            return
        sizes = await self._run.ask(server, protocol.Encode(exchange, numbers, 0))
        async with self._wire.turn(server):
            for crew_round in crew_rounds:
                if crew_round.arrived.is_set():  # the crew's own copy has come after all
                    sizes.pop(crew_round.number, None)
            self._wire.book(sum(sizes.values()))
        if sizes:
            await self._wire.send(server, exchange, sizes)

    # Who lags

    def _awaited(self) -> list[CrewRound]:
        found = []
        for group in self._attempt.under_way:
            found += [one for one in self._of_group(group) if one.is_awaited]
        return found

    def _due(self, crew: Crew, group: RoundGroup) -> float:
        """When the crew should have mapped the group, to judge by the essential servers."""
        if not group.is_mapped:
            return inf
        took = group.mapped_at - group.opened_at
        expected = group.opened_at + crew.work_ratio * took
        first = self._attempt.groups[0]
        if group is first:  # the crew may still be catching up with the start
            return expected + LEEWAY + TOLERANCE * (group.mapped_at - self._began_at)
        return max(expected + LEEWAY + TOLERANCE * took, self._due(crew, first))

    def _find_laggards(self) -> None:
        """A crew lags if it is silent, late in mapping, or has let the wire fall idle."""
        now = self._now()
        on_the_wire = []
        for crew_round in self._awaited():
            crew = crew_round.crew
            if not self._run.silent.isdisjoint(crew.servers):
                crew.has_stalled = True
            if crew_round.state is CrewState.SENT:
                on_the_wire.append(crew_round)
            elif crew_round.is_to_be_mapped and now > self._due(crew, crew_round.group):
                crew.note_behind(is_behind=True)
        needed = self._wire.seconds_for(sum(one.size for one in on_the_wire))
        if needed is not None and now > self._wire.active_at + LEEWAY + (1 + TOLERANCE) * needed:
            for crew_round in on_the_wire:
                crew_round.crew.has_stalled = True
        self._run.lagging = set().union(*(crew.servers for crew in self._crews if crew.lags))

    # When to back up, and what

    def _is_backup_likely(self) -> bool:
        """Whether a crew has not begun on the first round, which the others have mapped."""
        first = self._attempt.groups[0]
        is_untouched = any(one.state is CrewState.UNTOUCHED for one in self._of_group(first))
        return first.is_mapped and is_untouched

    def _to_back_up(self) -> list[CrewRound]:
        """What to back up now, if anything. All of it is of one group, and in one state."""
        if not self._is_wire_idle():
            return []
        late = [one for one in self._awaited() if self._is_overdue(one)]
        if not late:
            return []
        best = min(late, key=lambda one: (one.group.wave, one.state, one.round))
        would_waste_work = best.state >= CrewState.MAPPING
        if would_waste_work and self._has_later_rounds(best.group.wave):
            return []
        alike = [one for one in late if one.group is best.group and one.state is best.state]
        crews = list(dict.fromkeys(one.crew for one in alike))
        chosen = crews[: ceil(BACKUP_SHARE * len(self._crews))]
        return [one for one in alike if one.crew in chosen]

    def _is_wire_idle(self) -> bool:
        """Whether it has nothing to carry, but for backups and the overdue sends of laggards."""
        if any(group.is_mapped and not group.essentials_sent for group in self._attempt.under_way):
            return False
        soon = self._now() + HEAD_START
        for crew_round in self._awaited():
            if crew_round.state is CrewState.QUEUED:
                return False
            is_counted_on = crew_round.turn_ends > soon or not crew_round.crew.lags
            if crew_round.state is CrewState.SENT and is_counted_on:
                return False
        return True

    def _is_overdue(self, crew_round: CrewRound) -> bool:
        is_late = crew_round.crew.lags or crew_round.is_skipped
        if not (is_late and crew_round.group.is_mapped):
            return False
        if crew_round.state is not CrewState.SENT:
            return True
        # It is on its way. Waiting for as long as a backup would take may save that backup.
        wait = self._wire.seconds_for(crew_round.size) or 0
        return self._now() > crew_round.turn_ends + LEEWAY + wait

    def _has_later_rounds(self, wave: int) -> bool:
        """Whether the wave has later rounds to back up first. Lets a group open if need be."""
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
        work_ratio = max(shares[server] for server in servers) / busiest
        crews.append(Crew(number, servers, max(work_ratio, 1)))
    return crews


def _set_state(crew_rounds: Iterable[CrewRound], state: CrewState) -> None:
    for crew_round in crew_rounds:
        crew_round.state = state
