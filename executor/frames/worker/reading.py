"""Fetch the rows of a worker's outputs, in groups of neighbours and ahead of their tasks."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from executor.exchange import compression
from executor.exchange.requests import Request
from executor.exchange.store import Shelf
from executor.frames.protocol import Block, Fetch, Layout
from executor.frames.worker import blocks
from executor.waiting import together

#: Bytes of rows that are asked for at once, unless one output has more.
GROUP = 8_000_000
#: Groups that are on their way at once: one keeps the link busy while the other is put together.
AT_ONCE = 2


@dataclass(eq=False)
class _Group:
    outputs: range
    size: int
    #: Each (side, output) that has rows and has not been read.
    unread: set[tuple[int, int]]
    fetching: asyncio.Task[list[Block]] | None = None


class Reader:
    """It lives on the worker's event loop, for one attempt."""

    def __init__(
        self,
        layout: Layout,
        worker: str,
        ask: Callable[[str, Request[Any]], Awaitable[Any]],
        shelf: Shelf,
    ) -> None:
        self._layout = layout
        self._worker = worker
        self._ask = ask
        self._shelf = shelf
        #: Bytes from each other worker that no task has yet told the scheduler of.
        self._untold: Counter[str] = Counter()
        turns = layout.turns.get(worker, ())
        self._groups = {n: group for group in self._grouped(turns) for n in group.outputs}
        self._waiting = deque(dict.fromkeys(self._groups[output] for output in turns))
        self._coming: set[_Group] = set()

    async def read(self, side: int, output: int) -> list[Block]:
        """Any worker may read any output, and more than once."""
        outputs = range(output, output + 1)
        group = self._groups.get(output)
        if group and (side, output) in group.unread:
            fetching = self._start(group)
            self._fetch_ahead()
            found = await asyncio.shield(fetching)
            group.unread.discard((side, output))
            if not group.unread:
                self._drop(group)
                self._fetch_ahead()
        else:
            found = await self._fetch(outputs)
        return blocks.select([block for block in found if block.side == side], outputs)

    def take_untold(self) -> dict[str, int]:
        untold = dict(self._untold)
        self._untold.clear()
        return untold

    def close(self) -> None:
        self._waiting.clear()
        for group in set(self._groups.values()):
            self._drop(group)

    def _grouped(self, turns: Sequence[int]) -> Iterator[_Group]:
        """Neighbouring outputs that have the same holders."""
        layout = self._layout
        group: _Group | None = None
        for output in sorted(turns):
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

    def _start(self, group: _Group) -> asyncio.Task[list[Block]]:
        def arrived(fetching: asyncio.Task[list[Block]]) -> None:
            self._coming.discard(group)
            if not fetching.cancelled() and not fetching.exception():
                self._fetch_ahead()

        if group.fetching is None:
            group.fetching = asyncio.create_task(self._fetch_and_keep(group.outputs))
            group.fetching.add_done_callback(arrived)
            self._coming.add(group)
        return group.fetching

    def _fetch_ahead(self) -> None:
        while self._waiting and len(self._coming) < AT_ONCE:
            size = sum(group.size for group in {*self._coming, self._waiting[0]})
            if not self._shelf.store.has_room(size, "passing"):
                return
            if (group := self._waiting.popleft()).unread:
                self._start(group)

    def _drop(self, group: _Group) -> None:
        fetching = group.fetching
        group.fetching = None
        if fetching and not fetching.cancel() and not fetching.exception():
            for block in fetching.result():
                self._shelf.drop(block.data)

    async def _fetch_and_keep(self, outputs: range) -> list[Block]:
        def kept(found: Sequence[Block]) -> list[Block]:
            keep = self._shelf.keep
            return [replace(b, data=keep(b.data, "passing")) for b in blocks.tidied(found)]

        return await asyncio.to_thread(kept, await self._fetch(outputs))

    async def _fetch(self, outputs: range) -> list[Block]:
        deliverer = self._deliverer(outputs.start)
        holders = {*self._layout.holders, *filter(None, [deliverer])}
        found = await together(self._fetch_from(w, outputs, w == deliverer) for w in holders)
        return [block for some in found for block in some]

    async def _fetch_from(self, holder: str, outputs: range, delivered: bool) -> list[Block]:
        is_remote = holder != self._worker
        compress = self._layout.compress and is_remote
        found = await self._ask(holder, Fetch(self._layout.attempt, outputs, delivered, compress))
        found = [replace(block, data=memoryview(block.data)) for block in found]
        if is_remote:
            self._untold[holder] += sum(map(blocks.size, found))
        return await asyncio.to_thread(_decompressed, found) if compress else found


def _decompressed(found: Sequence[Block]) -> list[Block]:
    return [replace(block, data=compression.unpack(block.data)) for block in found]
