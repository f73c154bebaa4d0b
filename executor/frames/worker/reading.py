"""Fetch the rows of a worker's outputs, in groups of neighbours and ahead of their tasks."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from executor.exchange.store import Shelf, Stored
from executor.frames.protocol import Fetch, OutputsMoved, RowBlock, RowLayout
from executor.frames.worker import blocks
from executor.waiting import together

#: Bytes of rows that are asked for at once, unless one output has more.
GROUP = 8_000_000
#: Groups that are on their way at once, so that the link stays busy while one is put together.
AT_ONCE = 3


class Fetched(NamedTuple):
    blocks: list[RowBlock]
    sender: str
    #: The bytes that crossed the network.
    size: int


@dataclass(eq=False)
class _Group:
    outputs: range
    size: int
    #: Each (side, output) that has rows and has not been read.
    unread: set[tuple[int, int]]
    #: The tasks that are waiting for it.
    readers: int = 0
    fetching: asyncio.Task[list[RowBlock]] | None = None
    kept: list[Stored] = field(default_factory=list)


class Reader:
    """It lives on the worker's event loop, for one attempt."""

    def __init__(
        self,
        layout: RowLayout,
        worker: str,
        fetch: Callable[[Fetch], Awaitable[Fetched]],
        shelf: Shelf,
    ) -> None:
        self._layout = layout
        self._worker = worker
        self._fetch_from = fetch
        self._shelf = shelf
        self._fetched_bytes: Counter[str] = Counter()
        #: By output.
        self._groups: dict[int, _Group] = {}
        #: Those that have not been asked for, in their order, and those that are on their way.
        self._waiting: deque[_Group] = deque()
        self._coming: set[_Group] = set()
        self._expect(layout.outputs_of.get(worker, ()))

    async def read(self, side: int, output: int) -> list[RowBlock]:
        """Any worker may read any output, and more than once."""
        outputs = range(output, output + 1)
        group = self._groups.get(output)
        if group and (side, output) in group.unread:
            fetching = self._start(group)
            self._fetch_ahead()
            group.readers += 1
            try:
                found = await asyncio.shield(fetching)
            finally:
                group.readers -= 1
            self._mark_read(group, side, output)
            self._fetch_ahead()
        else:
            found = await self._fetch(outputs)
        return blocks.select([block for block in found if block.side == side], outputs)

    def change(self, move: OutputsMoved) -> None:
        for output in (*move.removed, *move.added):
            if group := self._groups.get(output):
                for side in range(blocks.SIDES):
                    self._mark_read(group, side, output)
        self._expect(move.added)
        self._fetch_ahead()

    def take_fetched_bytes(self) -> dict[str, int]:
        """What has come from each other worker since the last call."""
        fetched = dict(self._fetched_bytes)
        self._fetched_bytes.clear()
        return fetched

    def close(self) -> None:
        self._waiting.clear()
        for group in set(self._groups.values()):
            self._drop(group)

    def _expect(self, outputs: Sequence[int]) -> None:
        """They are in the order in which their tasks will run."""
        for group in self._grouped(sorted(set(outputs))):
            self._groups.update(dict.fromkeys(group.outputs, group))
        self._waiting.extend(dict.fromkeys(self._groups[output] for output in outputs))

    def _mark_read(self, group: _Group, side: int, output: int) -> None:
        group.unread.discard((side, output))
        if not (group.unread or group.readers):
            self._drop(group)

    def _grouped(self, outputs: Sequence[int]) -> Iterator[_Group]:
        """Neighbouring outputs that have the same holders."""
        layout = self._layout
        group: _Group | None = None
        for output in outputs:
            rows = layout.rows[:, output].tolist()
            size = int(sum(rows) * layout.width)
            if group and not self._can_join(group, output, size):
                yield group
                group = None
            group = group or _Group(range(output, output), 0, set())
            group.outputs = range(group.outputs.start, output + 1)
            group.size += size
            group.unread.update((side, output) for side, count in enumerate(rows) if count)
        if group:
            yield group

    def _can_join(self, group: _Group, output: int, size: int) -> bool:
        if output != group.outputs.stop or group.size + size > GROUP:
            return False
        return self._deliverer(output) == self._deliverer(group.outputs.start)

    def _deliverer(self, output: int) -> str | None:
        """The worker to ask for the rows that a plan has brought."""
        if not self._layout.delivered:
            return None
        workers = self._layout.delivered[output]
        return self._worker if self._worker in workers else workers[0]

    def _start(self, group: _Group) -> asyncio.Task[list[RowBlock]]:
        def arrived(fetching: asyncio.Task[list[RowBlock]]) -> None:
            self._coming.discard(group)
            if not fetching.cancelled() and not fetching.exception():
                self._fetch_ahead()

        if group.fetching is None:
            group.fetching = asyncio.create_task(self._fetch_and_keep(group))
            group.fetching.add_done_callback(arrived)
            self._coming.add(group)
        return group.fetching

    def _fetch_ahead(self) -> None:
        while self._waiting and len(self._coming) < AT_ONCE:
            size = sum(group.size for group in {*self._coming, self._waiting[0]})
            if not self._shelf.store.has_room(size, "passing"):
                return
            group = self._waiting.popleft()
            if group.unread:
                self._start(group)

    def _drop(self, group: _Group) -> None:
        if group.fetching:
            group.fetching.cancel()
            group.fetching = None
        while group.kept:
            self._shelf.drop(group.kept.pop())

    async def _fetch_and_keep(self, group: _Group) -> list[RowBlock]:
        def kept(block: RowBlock) -> RowBlock:
            if isinstance(block.data, Stored):  # the worker's own
                return block
            group.kept.append(self._shelf.keep(block.data, "passing"))
            return replace(block, data=group.kept[-1])

        found = await self._fetch(group.outputs)
        return await asyncio.to_thread(lambda: list(map(kept, blocks.tidied(found))))

    async def _fetch(self, outputs: range) -> list[RowBlock]:
        layout = self._layout
        holders = set(layout.holders)
        if deliverer := self._deliverer(outputs.start):
            holders.add(deliverer)
        requests = []
        for holder in holders:
            requests.append(
                Fetch(layout.attempt, holder, outputs, holder == deliverer, layout.compress)
            )
        found = []
        for fetched in await together(map(self._fetch_from, requests)):
            found += fetched.blocks
            if fetched.size:
                self._fetched_bytes[fetched.sender] += fetched.size
        return found
