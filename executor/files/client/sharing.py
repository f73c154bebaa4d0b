"""Take what the slow servers give, and wait for none.

Each crew maps and sends its pieces in order, and skips those that are taken. When a crew lags and
the wire would be idle, the essential servers take a piece and send it by the cover plan:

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
from math import ceil
from typing import NoReturn

from executor.errors import ServerLost
from executor.files import protocol
from executor.files.client import sizing
from executor.files.client.briefing import Briefing
from executor.files.client.pieces import Crew, Group, Piece, Progress
from executor.files.client.state import Delivery, Run
from executor.files.client.wire import Wire
from executor.files.protocol import LAST_WAVE
from executor.waiting import together

POLL = 0.01  # seconds between looks at the wire
#: A delay is put down to chance up to these seconds, plus this share of what the others took.
LEEWAY, TOLERANCE = 0.1, 0.25
#: The sends that a crew has under way, and the covers: one, and the next to follow without a gap.
AT_ONCE = 2
#: Seconds before the end of a turn on the wire at which a cover is begun, as it must be encoded.
HEAD_START = 0.05
#: One cover stands in for up to this share of the crews. Small covers cost too many calls.
COVER_SHARE = 1 / 4
#: A crew that is stopped for more of its time is given no turns on a limited link. It would leave
#: them empty and send in the turns of others, which costs more than it saves.
MOST_STOPPED = 1 / 8

Mapper = Callable[[str, Group, Sequence[int]], Awaitable[protocol.Mapped]]
#: Pieces of one group that a crew has mapped, and what each of its servers has to send of them.
_Mapped = tuple[list[Piece], dict[str, protocol.Sizes]]


class Sharing:
    def __init__(
        self,
        run: Run,
        briefing: Briefing,
        wire: Wire,
        groups: Sequence[Group],
        admitted: Callable[[str], Awaitable[None]],
        mapper: Mapper,
    ) -> None:
        self._run = run
        self._briefing = briefing
        self._wire = wire
        self._groups = groups
        self._admitted = admitted
        self._mapper = mapper
        self._open: list[Group] = []
        self._opened = 0
        self._slices = sum(len(group.rounds) for group in groups if group.wave == 0)
        last = Fraction(LAST_WAVE).limit_denominator() if groups[-1].wave else Fraction(0)
        self._weights = 1 - last, last
        shares = sizing.mapped_shares(run.plan)
        most = max(shares[server] for server in run.essential)
        self._crews = [
            Crew(number, servers, max(1, *(shares[server] / most for server in servers)))
            for number, servers in enumerate(run.crews)
        ]
        self._pieces: dict[tuple[Crew, int], Piece] = {}
        for group in groups:
            self._add_pieces(group)

    def open(self, group: Group) -> None:
        group.opened_at = self._run.journal.now()
        group.opened.set()
        self._open.append(group)
        self._opened += 1

    def close(self, group: Group) -> None:
        self._open.remove(group)

    async def share(self) -> NoReturn:
        """Get every piece of the open groups delivered, until cancelled."""
        crews = {piece.crew for piece in self._pieces.values()}
        covering = [self._keep_covering() for _ in range(AT_ONCE if crews else 0)]
        await together([*(self._work(crew) for crew in self._crews if crew in crews), *covering])
        await asyncio.Event().wait()
        raise AssertionError("nothing sets the event")

    def _add_pieces(self, group: Group) -> None:
        """An earlier attempt may have left a crew nothing to send in some rounds."""
        for round in group.rounds:
            schedule = self._briefing.schedules[round]
            for crew in self._crews:
                if any(schedule[server].stages for server in crew.servers):
                    number = round * len(self._crews) + crew.number
                    piece = self._pieces[crew, round] = Piece(number, crew, round, group)
                    group.pieces.append(piece)

    def _arrive(self, piece: Piece, is_covered: bool) -> None:
        if piece.arrived.is_set():
            return
        piece.is_covered = is_covered
        piece.arrived.set()
        weight = self._weights[piece.group.wave] / self._slices
        extra = self._briefing.extra_loads[piece.crew.number] if is_covered else 0
        for server in piece.crew.servers:
            delivery = Delivery(is_covered, weight, weight * extra / len(piece.crew.servers))
            self._run.journal.pieces[server][piece.round] = delivery

    # A crew's own work

    async def _work(self, crew: Crew) -> None:
        mapped: asyncio.Queue[_Mapped] = asyncio.Queue()

        async def keep_sending() -> None:
            while True:
                await self._send(*await mapped.get())

        try:
            await together(map(self._enlist, crew.servers))
            await together([self._map(crew, mapped), *(keep_sending() for _ in range(AT_ONCE))])
        except ServerLost as loss:
            if loss.server not in crew.servers:
                raise
            self._run.note_loss(loss)
            crew.has_stalled = True
            for piece in self._pieces.values():
                if piece.crew is crew:
                    piece.progress = Progress.UNTOUCHED

    async def _enlist(self, server: str) -> None:
        await self._admitted(server)
        await self._briefing.begin_late(server)

    async def _map(self, crew: Crew, mapped: asyncio.Queue[_Mapped]) -> None:
        for group in self._groups:
            await group.opened.wait()
            own = [piece for piece in group.pieces if piece.crew is crew]
            pieces = [piece for piece in own if piece.is_open and piece.is_to_be_mapped]
            if not pieces:
                continue
            _advance(pieces, Progress.MAPPING)
            rounds = [piece.round for piece in pieces]
            replies = await together(self._mapper(server, group, rounds) for server in crew.servers)
            _advance(pieces, Progress.READY)
            crew.judge(is_behind=self._run.journal.now() > self._due(crew, group))
            is_fitful = max(reply.stopped for reply in replies) > MOST_STOPPED
            if self._wire.rate and crew.has_been_behind and is_fitful:
                _advance(pieces, Progress.UNTOUCHED)
                for piece in pieces:
                    piece.is_passed_over = True
            else:
                sizes = (reply.sizes for reply in replies)
                mapped.put_nowait((pieces, dict(zip(crew.servers, sizes, strict=True))))

    async def _send(self, pieces: list[Piece], sizes: dict[str, protocol.Sizes]) -> None:
        _advance(pieces, Progress.QUEUED)
        async with self._wire.turn(pieces[0].crew.servers[0]):
            pieces = [piece for piece in pieces if piece.is_open]
            for piece in pieces:
                piece.size = sum(own.get(piece.round, 0) for own in sizes.values())
                self._wire.book(piece.size)
                piece.turn_ends = self._wire.free_at
        _advance(pieces, Progress.SENT)
        sends = []
        for server, own in sizes.items():
            if rounds := [piece.round for piece in pieces if piece.round in own]:
                request = protocol.Send(self._briefing.number, rounds, 0)
                sends.append(self._wire.send(server, request, sum(own[r] for r in rounds)))
        await together(sends)
        for piece in pieces:
            self._arrive(piece, is_covered=False)

    # Covers

    async def _keep_covering(self) -> NoReturn:
        while True:
            self._find_laggards()
            if self._is_cover_likely():
                await self._briefing.begin_cover()
            if self._is_idle() and self._choose():
                await self._briefing.begin_cover()
                await self._cover(self._choose() if self._is_idle() else [])
            else:
                await asyncio.sleep(POLL)

    async def _cover(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            piece.is_taken = True
            later = self._pieces.get((piece.crew, piece.round + self._slices))
            if later and piece.progress is Progress.UNTOUCHED:
                later.is_passed_over = True
        await together(self._send_cover(server, pieces) for server in self._run.essential)
        for piece in pieces:
            self._arrive(piece, is_covered=True)

    async def _send_cover(self, server: str, pieces: Sequence[Piece]) -> None:
        exchange = protocol.cover_number(self._briefing.number)
        own = {}
        for piece in pieces:
            stages = self._briefing.cover_schedules[piece.number][server].stages
            if stages and stages[0].contents:
                own[piece.number] = piece
        if not own:
            return
        sizes = await self._run.ask(server, protocol.Encode(exchange, list(own), 0))
        async with self._wire.turn(server):
            needed = [number for number in sizes if not own[number].arrived.is_set()]
            size = sum(sizes[number] for number in needed)
            self._wire.book(size)
        if needed:
            await self._wire.send(server, protocol.Send(exchange, needed, 0), size)

    # When to cover, and what

    def _unfinished(self) -> Iterator[Piece]:
        return (piece for group in self._open for piece in group.pieces if piece.is_open)

    def _due(self, crew: Crew, group: Group) -> float:
        """When the crew should have mapped the group, to judge by the essential servers."""
        if not group.is_mapped:
            return group.mapped_at
        # While the first rounds are mapped, a crew is still catching up with the start.
        since = self._run.began_at if group is self._groups[0] else group.opened_at
        expected = group.opened_at + crew.burden * (group.mapped_at - group.opened_at)
        due = expected + LEEWAY + TOLERANCE * (group.mapped_at - since)
        return due if group is self._groups[0] else max(due, self._due(crew, self._groups[0]))

    def _find_laggards(self) -> None:
        run, now = self._run, self._run.journal.now()
        sent = []
        for piece in self._unfinished():
            crew = piece.crew
            if not run.unheard.isdisjoint(crew.servers):
                crew.has_stalled = True
            if piece.progress is Progress.SENT:
                sent.append(piece)
            elif piece.is_to_be_mapped and now > self._due(crew, piece.group):
                crew.judge(is_behind=True)
        enough = self._wire.seconds_for(sum(piece.size for piece in sent))
        if enough is not None and now > self._wire.active_at + LEEWAY + (1 + TOLERANCE) * enough:
            for piece in sent:
                piece.crew.has_stalled = True
        run.lagging = {server for crew in self._crews if crew.lags for server in crew.servers}

    def _is_cover_likely(self) -> bool:
        """Whether a crew has not begun on the first round, which the others have mapped."""
        first = self._groups[0]
        return first.is_mapped and any(p.progress is Progress.UNTOUCHED for p in first.pieces)

    def _is_idle(self) -> bool:
        """Whether only covers, if anything, can be counted on to use the wire."""
        if any(group.is_mapped and not group.essentials_sent for group in self._open):
            return False
        soon = self._run.journal.now() + HEAD_START
        for piece in self._unfinished():
            is_sent = piece.progress is Progress.SENT
            if piece.progress is Progress.QUEUED or (is_sent and piece.turn_ends > soon):
                return False
            if is_sent and not piece.crew.lags:
                return False
        return True

    def _choose(self) -> list[Piece]:
        """The pieces to cover next, if any. They are of one group, and alike in progress."""
        able = [piece for piece in self._unfinished() if self._may_cover(piece)]
        if not able:
            return []
        best = min(able, key=lambda piece: (piece.group.wave, piece.progress, piece.round))
        if best.progress >= Progress.MAPPING and self._can_go_on(best.group):
            return []
        alike = [p for p in able if p.group is best.group and p.progress is best.progress]
        crews = list(dict.fromkeys(piece.crew for piece in alike))
        chosen = crews[: ceil(COVER_SHARE * len(self._crews))]
        return [piece for piece in alike if piece.crew in chosen]

    def _may_cover(self, piece: Piece) -> bool:
        if not piece.group.is_mapped or not (piece.crew.lags or piece.is_passed_over):
            return False
        if piece.progress is not Progress.SENT:
            return True
        # To wait for as long as a cover would take loses no more than that, and may save it.
        wait = self._wire.seconds_for(piece.size) or 0
        return self._run.journal.now() > piece.turn_ends + LEEWAY + wait

    def _can_go_on(self, held_up: Group) -> bool:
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


def _advance(pieces: Sequence[Piece], progress: Progress) -> None:
    for piece in pieces:
        piece.progress = progress
