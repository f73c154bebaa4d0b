"""Where each round of an attempt stands, and how far the optional servers have come with it.

These are the records that `sharing` keeps. Its opening has a picture of crews and their pieces.
"""

import asyncio
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf

from executor.exchange.protocol import Servers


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
    #: Whether the wire has ever fallen idle under one of its sends, or it has failed.
    has_stalled: bool = False

    @property
    def lags(self) -> bool:
        return self.is_behind or self.has_stalled

    def judge(self, is_behind: bool) -> None:
        self.is_behind = is_behind
        self.has_been_behind = self.has_been_behind or is_behind


class PieceState(IntEnum):
    """How far a crew has come with a piece, in the order of what a cover would waste."""

    UNTOUCHED = 0
    #: Mapped, and held up by the crew's earlier sends.
    READY = 1
    MAPPING = 2
    #: Waiting for its turn on the wire.
    QUEUED = 3
    SENT = 4


@dataclass(eq=False)
class CrewPiece:
    """What one crew has to send in one round."""

    number: int
    crew: Crew
    round: int
    group: "RoundGroup"
    state: PieceState = PieceState.UNTOUCHED
    #: Whether the crew will not send it: it missed the first wave, or could not use a turn.
    is_passed_over: bool = False
    #: The bytes that the crew has put on the wire, and when their turn there ends.
    size: int = 0
    turn_ends: float = 0.0
    #: Whether the essential servers have set about sending it, and whether theirs came first.
    is_taken: bool = False
    is_covered: bool = False
    arrived: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_open(self) -> bool:
        return not (self.is_taken or self.arrived.is_set())

    @property
    def is_to_be_mapped(self) -> bool:
        is_unmapped = self.state in (PieceState.UNTOUCHED, PieceState.MAPPING)
        return is_unmapped and not self.is_passed_over


@dataclass(eq=False)
class RoundGroup:
    """Rounds that are mapped, sent and decoded together. Only in a last wave are there several."""

    rounds: range
    wave: int
    pieces: list[CrewPiece] = field(default_factory=list)
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    opened_at: float = inf
    #: When the last essential server had mapped it.
    mapped_at: float = inf
    essentials_sent: bool = False
    #: Set when only late servers are left, so that another group may open.
    nearly_done: asyncio.Event = field(default_factory=asyncio.Event)
    decoded: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_mapped(self) -> bool:
        return self.mapped_at < inf

    async def delivered(self) -> list[int]:
        """Wait for every piece, and return the numbers of those that were covered."""
        for piece in self.pieces:
            await piece.arrived.wait()
        return [piece.number for piece in self.pieces if piece.is_covered]
