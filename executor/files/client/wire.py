"""The network as the client shares it out: no server sends until it is told to."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

from executor.files import protocol
from executor.files.client.state import Run
from executor.planning.assignment import LINK_SHARE

#: Seconds of an idle link that the next sender may make up for, since a timer is never exact.
CREDIT = 0.02


class Wire:
    """With a limit on the rate, senders take turns at all of it, so that it never waits for one.

    A turn lasts for as long as its bytes need, whether or not they have arrived by then.
    """

    def __init__(self, run: Run) -> None:
        #: The bytes a second at which a server sends, if there is a limit.
        self.rate = run.rate * LINK_SHARE if run.rate else None
        #: When the last turn ends.
        self.free_at = 0.0
        #: When a send last began or ended.
        self.active_at = 0.0
        self._run = run
        self._turn = asyncio.Lock()
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._first_at = inf
        self._delivered = 0
        self._throughput = 0.0

    @asynccontextmanager
    async def turn(self, sender: str) -> AsyncIterator[None]:
        """The link is free in this block, in which the sender may `book` it."""
        async with self._queues[sender], self._turn:
            if (wait := self.free_at - self._run.journal.now()) > 0:
                await asyncio.sleep(wait)
            yield

    def book(self, size: int) -> None:
        now = self._run.journal.now()
        self.active_at = now
        self._first_at = min(self._first_at, now)
        self.free_at = max(self.free_at, now - CREDIT) + size / (self.rate or inf)

    async def send(self, sender: str, exchange: int, sizes: protocol.Sizes, stage: int = 0) -> None:
        """Have the rounds that were booked sent, and wait until they have arrived."""
        journal = self._run.journal
        size = sum(sizes.values())
        journal.unconfirmed[sender] += size
        counts = await self._run.ask(sender, protocol.SendMessages(exchange, list(sizes), stage))
        journal.note_counts(sender, counts)
        journal.unconfirmed[sender] -= size
        self.active_at = journal.now()
        self._delivered += size
        self._throughput = self._delivered / (self.active_at - self._first_at)

    def seconds_for(self, size: int) -> float | None:
        """How long these bytes would take at the pace so far, if any have arrived yet."""
        return size / self._throughput if self._throughput else None
