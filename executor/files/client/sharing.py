"""Take what the slow servers give, and wait for none.

A *crew* is an optional server, or a few that depend on each other, and a *piece* is what it has to
send in one round. Each crew maps and sends its pieces in order. When one lags and the wire would
be idle, the essential servers take a piece from it and send that by the cover plan:

    round        0      1      2      3      4      5
    s1         sent   sent   sent   sent   sent   sent       keeps up
    s2         sent   COVER  COVER  sent   COVER  COVER      a third of the speed
    s3         COVER  COVER  COVER  COVER  COVER  COVER      frozen

They take a piece that its crew is at work on only when there is no other. If the crew has already
sent it, the copy that arrives first counts.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from fractions import Fraction
from math import ceil, inf
from typing import NamedTuple

from executor.errors import ServerLost
from executor.files import protocol
from executor.files.client import sizing
from executor.files.client.briefing import Briefing
from executor.files.client.pieces import Crew, CrewPiece, PieceState, RoundGroup
from executor.files.client.state import Delivery, Run
from executor.files.client.wire import Wire
from executor.files.protocol import LAST_WAVE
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

#: map(server, group, rounds) has the server map those of the group's rounds.
MapRounds = Callable[[str, RoundGroup, Sequence[int]], Awaitable[protocol.Mapped]]


class _Ready(NamedTuple):
    """Pieces of one group that a crew has mapped."""

    pieces: list[CrewPiece]
    #: What each of the crew's servers has to send of them.
    sizes: dict[str, protocol.Sizes]


class Sharing:
    """Decides who sends each piece of one attempt.

    `admitted(server)` returns once that optional server has joined the run.
    """

    def __init__(
        self,
        run: Run,
        shape: protocol.WorkShape,
        briefing: Briefing,
        wire: Wire,
        groups: Sequence[RoundGroup],
        admitted: Callable[[str], Awaitable[None]],
        map_rounds: MapRounds,
    ) -> None:
        self._run = run
        self._shape = shape
        self._briefing = briefing
        self._wire = wire
        self._groups = groups
        self._admitted = admitted
        self._map_rounds = map_rounds
        #: The groups that are under way, and the number that have been opened so far.
        self._open: list[RoundGroup] = []
        self._opened = 0
        self._crews = _crews(run)
        #: By their numbers.
        self._pieces: dict[int, CrewPiece] = {}
        for group in groups:
            self._add_pieces(group)

    def open(self, group: RoundGroup) -> None:
        group.opened_at = self._run.journal.now()
        group.opened.set()
        self._open.append(group)
        self._opened += 1

    def close(self, group: RoundGroup) -> None:
        self._open.remove(group)

    async def share(self) -> None:
        """Get every piece of the open groups delivered, until cancelled."""
        busy = {piece.crew for piece in self._pieces.values()}
        work = [self._work(crew) for crew in self._crews if crew in busy]
        if work:
            work += [self._keep_covering() for _ in range(AT_ONCE)]
        await together(work)
        await asyncio.Future()

    def _number(self, crew: Crew, round: int) -> int:
        return round * len(self._crews) + crew.number

    def _add_pieces(self, group: RoundGroup) -> None:
        """An earlier attempt may have left a crew nothing to send in some rounds."""
        for round in group.rounds:
            schedule = self._briefing.schedules[round]
            for crew in self._crews:
                if any(schedule[server].stages for server in crew.servers):
                    piece = CrewPiece(self._number(crew, round), crew, round, group)
                    self._pieces[piece.number] = piece
                    group.pieces.append(piece)

    def _arrive(self, piece: CrewPiece, is_covered: bool) -> None:
        if piece.arrived.is_set():
            return
        piece.is_covered = is_covered
        piece.arrived.set()
        weight = self._share_of_wave(piece.group.wave) / self._shape.rounds
        servers = piece.crew.servers
        extra_load = Fraction()
        if is_covered:
            extra_load = weight * self._briefing.extra_loads[piece.crew.number] / len(servers)
        for server in servers:
            self._run.journal.pieces[server][piece.round] = Delivery(is_covered, weight, extra_load)

    def _share_of_wave(self, wave: int) -> Fraction:
        if self._shape.waves == 1:
            return Fraction(1)
        last = Fraction(LAST_WAVE).limit_denominator()
        return last if wave else 1 - last

    # A crew's own work

    async def _work(self, crew: Crew) -> None:
        ready: asyncio.Queue[_Ready] = asyncio.Queue()

        async def keep_sending() -> None:
            while True:
                await self._send(crew, await ready.get())

        try:
            await together(map(self._enlist, crew.servers))
            await together([self._map(crew, ready), *(keep_sending() for _ in range(AT_ONCE))])
        except ServerLost as loss:
            if loss.server not in crew.servers:
                raise
            self._run.note_loss(loss)
            crew.has_stalled = True
            own = [piece for piece in self._pieces.values() if piece.crew is crew]
            _advance(own, PieceState.UNTOUCHED)

    async def _enlist(self, server: str) -> None:
        await self._admitted(server)
        await self._briefing.begin_late(server)

    async def _map(self, crew: Crew, ready: asyncio.Queue[_Ready]) -> None:
        for group in self._groups:
            await group.opened.wait()
            own = [piece for piece in group.pieces if piece.crew is crew]
            pieces = [piece for piece in own if piece.is_open and piece.is_to_be_mapped]
            if not pieces:
                continue
            _advance(pieces, PieceState.MAPPING)
            rounds = [piece.round for piece in pieces]
            replies = await together(self._map_rounds(name, group, rounds) for name in crew.servers)
            crew.judge(is_behind=self._run.journal.now() > self._due(crew, group))
            is_often_stopped = any(reply.stopped > MOST_STOPPED for reply in replies)
            if self._wire.rate and crew.has_been_behind and is_often_stopped:
                _advance(pieces, PieceState.UNTOUCHED)
                for piece in pieces:
                    piece.is_passed_over = True
            else:
                _advance(pieces, PieceState.READY)
                sizes = [reply.sizes for reply in replies]
                ready.put_nowait(_Ready(pieces, dict(zip(crew.servers, sizes, strict=True))))

    async def _send(self, crew: Crew, ready: _Ready) -> None:
        _advance(ready.pieces, PieceState.QUEUED)
        async with self._wire.turn(crew.servers[0]):
            pieces = [piece for piece in ready.pieces if piece.is_open]
            for piece in pieces:
                piece.size = sum(sizes.get(piece.round, 0) for sizes in ready.sizes.values())
                self._wire.book(piece.size)
                piece.turn_ends = self._wire.free_at
        _advance(pieces, PieceState.SENT)
        sends = []
        for server, sizes in ready.sizes.items():
            own = {piece.round: sizes[piece.round] for piece in pieces if piece.round in sizes}
            if own:
                sends.append(self._wire.send(server, self._briefing.number, own))
        await together(sends)
        for piece in pieces:
            self._arrive(piece, is_covered=False)

    # Covers

    async def _keep_covering(self) -> None:
        while True:
            self._find_laggards()
            if self._is_cover_likely():
                await self._briefing.begin_cover()
            if not self._to_cover():
                await asyncio.sleep(POLL)
                continue
            await self._briefing.begin_cover()  # the first time, much may change meanwhile
            await self._cover(self._to_cover())

    async def _cover(self, pieces: Sequence[CrewPiece]) -> None:
        for piece in pieces:
            piece.is_taken = True
            # The crew would have to map the same input again for the next wave.
            later = self._pieces.get(self._number(piece.crew, piece.round + self._shape.rounds))
            if later and piece.state is PieceState.UNTOUCHED:
                later.is_passed_over = True
        await together(self._send_cover(server, pieces) for server in self._run.essential)
        for piece in pieces:
            self._arrive(piece, is_covered=True)

    async def _send_cover(self, server: str, pieces: Sequence[CrewPiece]) -> None:
        exchange = protocol.cover_number(self._briefing.number)
        numbers = []
        for piece in pieces:
            stages = self._briefing.cover_schedules[piece.number][server].stages
            if stages and stages[0].contents:
                numbers.append(piece.number)
        if not numbers:
            return
        sizes = await self._run.ask(server, protocol.Encode(exchange, numbers, 0))
        async with self._wire.turn(server):
            needed = {n: size for n, size in sizes.items() if not self._pieces[n].arrived.is_set()}
            self._wire.book(sum(needed.values()))
        if needed:
            await self._wire.send(server, exchange, needed)

    # When to cover, and what

    def _unfinished(self) -> Iterator[CrewPiece]:
        return (piece for group in self._open for piece in group.pieces if piece.is_open)

    def _due(self, crew: Crew, group: RoundGroup) -> float:
        """When the crew should have mapped the group, to judge by the essential servers."""
        if not group.is_mapped:
            return inf
        took = group.mapped_at - group.opened_at
        expected = group.opened_at + crew.burden * took
        first = self._groups[0]
        if group is first:  # the crew may still be catching up with the start
            return expected + LEEWAY + TOLERANCE * (group.mapped_at - self._run.began_at)
        return max(expected + LEEWAY + TOLERANCE * took, self._due(crew, first))

    def _find_laggards(self) -> None:
        """A crew lags if it is silent, late in mapping, or has let the wire fall idle."""
        run = self._run
        now = run.journal.now()
        on_the_wire = []
        for piece in self._unfinished():
            crew = piece.crew
            if not run.unheard.isdisjoint(crew.servers):
                crew.has_stalled = True
            if piece.state is PieceState.SENT:
                on_the_wire.append(piece)
            elif piece.is_to_be_mapped and now > self._due(crew, piece.group):
                crew.judge(is_behind=True)
        needed = self._wire.seconds_for(sum(piece.size for piece in on_the_wire))
        if needed is not None:
            due = self._wire.active_at + LEEWAY + (1 + TOLERANCE) * needed
            if now > due:
                for piece in on_the_wire:
                    piece.crew.has_stalled = True
        run.lagging = {server for crew in self._crews if crew.lags for server in crew.servers}

    def _is_cover_likely(self) -> bool:
        """Whether a crew has not begun on the first round, which the others have mapped."""
        first = self._groups[0]
        is_untouched = any(piece.state is PieceState.UNTOUCHED for piece in first.pieces)
        return first.is_mapped and is_untouched

    def _to_cover(self) -> list[CrewPiece]:
        """The pieces to cover now, if any. They are of one group, and in one state."""
        if not self._is_wire_idle():
            return []
        able = [piece for piece in self._unfinished() if self._may_cover(piece)]
        if not able:
            return []
        best = min(able, key=lambda piece: (piece.group.wave, piece.state, piece.round))
        if best.state >= PieceState.MAPPING and self._can_go_on(best.group):
            return []
        alike = [piece for piece in able if piece.group is best.group and piece.state is best.state]
        crews = list(dict.fromkeys(piece.crew for piece in alike))
        chosen = crews[: ceil(COVER_SHARE * len(self._crews))]
        return [piece for piece in alike if piece.crew in chosen]

    def _is_wire_idle(self) -> bool:
        """Whether only covers, if anything, can be counted on to use it."""
        if any(group.is_mapped and not group.essentials_sent for group in self._open):
            return False
        soon = self._run.journal.now() + HEAD_START
        for piece in self._unfinished():
            if piece.state is PieceState.QUEUED:
                return False
            if piece.state is PieceState.SENT and (piece.turn_ends > soon or not piece.crew.lags):
                return False
        return True

    def _may_cover(self, piece: CrewPiece) -> bool:
        is_late = piece.crew.lags or piece.is_passed_over
        if not (is_late and piece.group.is_mapped):
            return False
        if piece.state is not PieceState.SENT:
            return True
        # To wait for as long as a cover would take loses no more than that, and may save it.
        wait = self._wire.seconds_for(piece.size) or 0
        return self._run.journal.now() > piece.turn_ends + LEEWAY + wait

    def _can_go_on(self, held_up: RoundGroup) -> bool:
        """Whether the wave has later pieces to cover first. Opens their group if need be."""
        if any(group.wave == held_up.wave and not group.is_mapped for group in self._open):
            return True
        if self._opened == len(self._groups) or self._groups[self._opened].wave != held_up.wave:
            return False
        for group in self._open:
            if not group.nearly_done.is_set():
                group.nearly_done.set()
                return True
        return False  # the backlog is as long as memory allows


def _crews(run: Run) -> list[Crew]:
    shares = sizing.mapped_shares(run.plan)
    busiest = max(shares[server] for server in run.essential)
    crews = []
    for number, servers in enumerate(run.crews):
        burden = max(shares[server] for server in servers) / busiest
        crews.append(Crew(number, servers, max(burden, 1)))
    return crews


def _advance(pieces: Sequence[CrewPiece], state: PieceState) -> None:
    for piece in pieces:
        piece.state = state
