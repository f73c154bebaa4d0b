"""Prefetch the rows of a worker's outputs, several neighbouring outputs at a time."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from executor.exchange.store import ShuffleStore, Stored
from executor.frames.protocol import Fetch, OutputsMoved, RowLocations, ShardTable
from executor.frames.worker import tables
from executor.waiting import together

#: Bytes of rows that are asked for at once, unless one output has more.
PREFETCH_BYTES = 8_000_000
#: Prefetches that are in flight at once, so that the link stays busy while one is put together.
AT_ONCE = 3


class Fetched(NamedTuple):
    tables: list[ShardTable]
    sender: str
    #: The bytes that crossed the network.
    size: int


@dataclass(eq=False)
class _Prefetch:
    """Neighbouring outputs that have the same holders, and are fetched together."""

    outputs: range
    size: int
    #: Each (side, output) that has rows and has not been read.
    unread: set[tuple[int, int]]
    #: The tasks that are waiting for it.
    readers: int = 0
    fetching: asyncio.Task[list[ShardTable]] | None = None
    kept: list[Stored] = field(default_factory=list)


class Reader:
    """It lives on the worker's event loop, for one attempt."""

    def __init__(
        self,
        locations: RowLocations,
        worker: str,
        fetch: Callable[[Fetch], Awaitable[Fetched]],
        store: ShuffleStore,
    ) -> None:
        self._locations = locations
        self._worker = worker
        self._fetch_from = fetch
        self._store = store
        self._fetched_bytes: Counter[str] = Counter()
        #: By output.
        self._prefetches: dict[int, _Prefetch] = {}
        #: Those that have not been started, in the order in which they will be read.
        self._waiting: deque[_Prefetch] = deque()
        self._in_flight: set[_Prefetch] = set()
        self._expect(locations.outputs_of.get(worker, ()))

    async def read(self, side: int, output: int) -> list[ShardTable]:
        """Any worker may read any output, and more than once."""
        outputs = range(output, output + 1)
        prefetch = self._prefetches.get(output)
        if prefetch and (side, output) in prefetch.unread:
            fetching = self._start(prefetch)
            self._start_waiting()
            prefetch.readers += 1
            try:
                found = await asyncio.shield(fetching)
            finally:
                prefetch.readers -= 1
            self._mark_read(prefetch, side, output)
            self._start_waiting()
        else:
            found = await self._fetch(outputs)
        return tables.select([table for table in found if table.side == side], outputs)

    def change(self, move: OutputsMoved) -> None:
        for output in (*move.removed, *move.added):
            if prefetch := self._prefetches.get(output):
                for side in range(tables.SIDES):
                    self._mark_read(prefetch, side, output)
        self._expect(move.added)
        self._start_waiting()

    def take_fetched_bytes(self) -> dict[str, int]:
        """What has come from each other worker since the last call."""
        fetched = dict(self._fetched_bytes)
        self._fetched_bytes.clear()
        return fetched

    def close(self) -> None:
        self._waiting.clear()
        for prefetch in set(self._prefetches.values()):
            self._drop(prefetch)

    def _expect(self, outputs: Sequence[int]) -> None:
        """Queue the prefetches of outputs, which are in the order in which they will run."""
        for prefetch in self._new_prefetches(sorted(set(outputs))):
            self._prefetches.update(dict.fromkeys(prefetch.outputs, prefetch))
        self._waiting.extend(dict.fromkeys(self._prefetches[output] for output in outputs))

    def _mark_read(self, prefetch: _Prefetch, side: int, output: int) -> None:
        prefetch.unread.discard((side, output))
        if not (prefetch.unread or prefetch.readers):
            self._drop(prefetch)

    def _new_prefetches(self, outputs: Sequence[int]) -> list[_Prefetch]:
        prefetches: list[_Prefetch] = []
        for output in outputs:
            rows = self._locations.rows[:, output].tolist()
            size = int(sum(rows) * self._locations.width)
            if not (prefetches and self._can_join(prefetches[-1], output, size)):
                prefetches.append(_Prefetch(range(output, output), 0, set()))
            last = prefetches[-1]
            last.outputs = range(last.outputs.start, output + 1)
            last.size += size
            last.unread.update((side, output) for side, count in enumerate(rows) if count)
        return prefetches

    def _can_join(self, prefetch: _Prefetch, output: int, size: int) -> bool:
        if output != prefetch.outputs.stop or prefetch.size + size > PREFETCH_BYTES:
            return False
        return self._delivered_to(output) == self._delivered_to(prefetch.outputs.start)

    def _delivered_to(self, output: int) -> str | None:
        """The worker to ask for the rows that a plan has delivered."""
        if not self._locations.delivered:
            return None
        workers = self._locations.delivered[output]
        return self._worker if self._worker in workers else workers[0]

    def _start(self, prefetch: _Prefetch) -> asyncio.Task[list[ShardTable]]:
        def arrived(fetching: asyncio.Task[list[ShardTable]]) -> None:
            self._in_flight.discard(prefetch)
            if not fetching.cancelled() and not fetching.exception():
                self._start_waiting()

        if prefetch.fetching is None:
            prefetch.fetching = asyncio.create_task(self._fetch_and_keep(prefetch))
            prefetch.fetching.add_done_callback(arrived)
            self._in_flight.add(prefetch)
        return prefetch.fetching

    def _start_waiting(self) -> None:
        while self._waiting and len(self._in_flight) < AT_ONCE:
            size = sum(prefetch.size for prefetch in {*self._in_flight, self._waiting[0]})
            if not self._store.worker_store.has_room(size, "temporary"):
                return
            prefetch = self._waiting.popleft()
            if prefetch.unread:
                self._start(prefetch)

    def _drop(self, prefetch: _Prefetch) -> None:
        if prefetch.fetching:
            prefetch.fetching.cancel()
            prefetch.fetching = None
        while prefetch.kept:
            self._store.drop(prefetch.kept.pop())

    async def _fetch_and_keep(self, prefetch: _Prefetch) -> list[ShardTable]:
        def kept(table: ShardTable) -> ShardTable:
            if isinstance(table.data, Stored):  # the worker's own
                return table
            prefetch.kept.append(self._store.keep(table.data, "temporary"))
            return replace(table, data=prefetch.kept[-1])

        found = await self._fetch(prefetch.outputs)
        return await asyncio.to_thread(lambda: list(map(kept, tables.merge_small(found))))

    async def _fetch(self, outputs: range) -> list[ShardTable]:
        locations = self._locations
        holders = set(locations.holders)
        if delivered_to := self._delivered_to(outputs.start):
            holders.add(delivered_to)
        requests = []
        for holder in holders:
            with_delivered = holder == delivered_to
            requests.append(
                Fetch(locations.attempt, holder, outputs, with_delivered, locations.compress)
            )
        found = []
        for fetched in await together(map(self._fetch_from, requests)):
            found += fetched.tables
            if fetched.size:
                self._fetched_bytes[fetched.sender] += fetched.size
        return found
