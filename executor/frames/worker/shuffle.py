"""One shuffle on one worker: the rows that it holds, and its answers to the other workers.

The rows of splits outlast an attempt, and are known by their receipts. What a plan delivers belongs
to one numbered attempt. So an attempt that the scheduler has given up cannot add rows to the next.
"""

import asyncio
import pickle
import secrets
import threading
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
from dask.typing import Key
from distributed import Worker
from msgspec import msgpack
from msgspec.structs import replace

from executor.errors import ServerLost
from executor.exchange import calls, compression
from executor.exchange.buffers import Bytes
from executor.exchange.protocol import Deliver, Reply, Request, ToTransport
from executor.exchange.store import Shelf, open_shelf
from executor.frames import protocol, scheduler
from executor.frames.protocol import NAME, ReceiptId, RowBlock
from executor.frames.worker import blocks, codec
from executor.frames.worker.plan import PlanServer
from executor.frames.worker.reading import Fetched, Reader
from executor.waiting import first

T = TypeVar("T")
#: The receipts whose rows are in one block. A merged block has several.
ReceiptIds = frozenset[ReceiptId]

#: Bytes of small partitions that are sorted together at once.
LARGEST_MERGE = 16_000_000


class GivenUp(Exception):
    """The scheduler has ended the attempt, or the whole shuffle."""


class HeldRows:
    """The rows of the splits that have run on a worker, or that it has inherited."""

    def __init__(self, shelf: Shelf, address: str) -> None:
        self._shelf = shelf
        self._address = address
        #: Other threads add to it without the lock, so every loop is over a copy.
        self._blocks: dict[ReceiptIds, RowBlock] = {}
        self._merging = threading.Lock()

    def add_split(self, block: RowBlock, partition: int) -> ReceiptId:
        receipt = ReceiptId(partition, secrets.token_hex(8))
        self.add(frozenset([receipt]), block)
        return receipt

    def add(self, receipts: ReceiptIds, block: RowBlock) -> RowBlock:
        stored = replace(block, data=self._shelf.keep(block.data, "lasting"))
        self._blocks[receipts] = stored
        return stored

    def of_split(self, receipt: ReceiptId) -> RowBlock:
        try:
            return self._blocks[frozenset([receipt])]
        except KeyError:
            raise _rows_lost(self._address) from None

    def all(self) -> dict[ReceiptIds, RowBlock]:
        with self._merging:
            return dict(self._blocks)

    def merged(self, wanted: ReceiptIds) -> list[RowBlock]:
        """The rows of just these receipts. Small partitions are merged, once for all outputs."""
        with self._merging:
            for receipts in list(self._blocks):
                if receipts & wanted and receipts - wanted:  # some of its splits have run again
                    self._divide(receipts, receipts & wanted)
            keys = [receipts for receipts in list(self._blocks) if receipts <= wanted]
            if sum(map(len, keys)) < len(wanted):
                raise _rows_lost(self._address)
            found = {receipts: self._blocks[receipts] for receipts in keys}
            for numbers in blocks.worth_merging(list(found.values()), LARGEST_MERGE):
                members = [keys[number] for number in numbers]
                merged = blocks.merge([found[receipts] for receipts in members])
                for receipts in members:
                    self._blocks.pop(receipts, None)
                    self._shelf.drop(found.pop(receipts).data)
                together = ReceiptIds().union(*members)
                found[together] = self.add(together, merged)
            return list(found.values())

    def clear(self) -> None:
        self._blocks.clear()

    def _divide(self, receipts: ReceiptIds, some: ReceiptIds) -> None:
        merged = self._blocks.pop(receipts)
        for subset in (some, receipts - some):
            partitions = [receipt.partition for receipt in subset]
            self.add(subset, blocks.of_partitions(merged, partitions))
        self._shelf.drop(merged.data)


@dataclass
class _AttemptState:
    over: asyncio.Event = field(default_factory=asyncio.Event)
    #: What the barrier has asked it to serve to the outputs, and those rows, by their holder.
    requests: dict[str, protocol.Serve] = field(default_factory=dict)
    served: dict[str, list[RowBlock]] = field(default_factory=dict)
    #: The news of moves that came before there was a reader.
    moves: list[protocol.OutputsMoved] = field(default_factory=list)
    server: PlanServer | None = None
    reader: Reader | None = None

    def end(self) -> None:
        self.over.set()
        if self.server:
            self.server.close()
        if self.reader:
            self.reader.close()
        self.requests.clear()
        self.served.clear()
        self.server = self.reader = None


class WorkerShuffle:
    """`take_part` makes it, in a task's thread. It then runs on the worker's event loop."""

    def __init__(self, worker: Worker, token: str) -> None:
        self._worker = worker
        self._token = token
        self._name = protocol.handler_name(token)
        self._shelf = open_shelf(worker)
        self.rows = HeldRows(self._shelf, worker.address)
        self._peers = calls.Peers(worker, self._name, worker.address, {})
        self._heirs: dict[str, str] = {}
        self._attempts: dict[int, _AttemptState] = {}
        self._closed = False
        calls.listen(worker, self._name, self._answer)

    # For the worker's own tasks

    async def ask(self, worker: str, request: Request[Reply]) -> Reply:
        if worker == self._worker.address:
            return cast(Reply, await self._answer(request))
        return await self._peers.ask(worker, request)

    async def during(self, attempt: int, work: Awaitable[T]) -> T:
        """Raises GivenUp as soon as the attempt is over, even if a dead worker holds it up."""
        over = self._attempt(attempt).over

        async def given_up() -> T:
            await over.wait()
            raise GivenUp

        return await first(given_up(), work)

    def reader(self, layout: protocol.RowLayout) -> Reader:
        attempt = self._attempt(layout.attempt)
        if attempt.over.is_set():
            raise GivenUp
        if attempt.reader is None:
            attempt.reader = Reader(layout, self._worker.address, self._fetch, self._shelf)
            for move in attempt.moves:
                attempt.reader.change(move)
        return attempt.reader

    async def _fetch(self, request: protocol.Fetch) -> Fetched:
        """From the holder or, once that has retired, from its heir."""
        worker = self._heirs.get(request.holder, request.holder)
        if worker == self._worker.address:
            return Fetched(self._selected(request), worker, 0)
        try:
            packed = (await self._peers.ask(worker, request)).data
        except ServerLost:
            if self._heirs.get(request.holder, worker) == worker:
                raise
            return await self._fetch(request)
        size = len(packed)
        if request.compress:
            packed = await asyncio.to_thread(compression.unpack, packed)
        return Fetched(blocks.unpack(packed), worker, size)

    # From the scheduler

    def hear(self, news: protocol.News) -> None:
        match news:
            case protocol.Ended(int(number)):
                self._attempt(number).end()
            case protocol.Heirs(heirs):
                self._heirs.update(heirs)
            case protocol.OutputsMoved(number):
                attempt = self._attempt(number)
                if attempt.reader:
                    attempt.reader.change(news)
                else:
                    attempt.moves.append(news)

    def close(self) -> None:
        self._closed = True
        self._worker.handlers.pop(self._name, None)
        for attempt in list(self._attempts.values()):
            attempt.end()
        self.rows.clear()
        self._shelf.close()
        codec.forget_schemas()

    # Requests

    async def _answer(self, request: Request[object]) -> object:
        match request:
            case protocol.Fetch():
                return await asyncio.to_thread(_packed, self._selected(request), request.compress)
            case protocol.Serve():
                return await self._serve(request)
            case protocol.HandOver():
                await self._hand_over(request)
            case protocol.Inherit(receipts, packed):
                (block,) = blocks.unpack(packed.data)
                await asyncio.to_thread(self.rows.add, receipts, block)
            case protocol.BeginPlan():
                self._begin_plan(request)
            case protocol.CheckTransport(attempt):
                await self._server(attempt).exchange.transport.probe()
            case protocol.SendRound(attempt, round, stage):
                await self._server(attempt).send(round, stage)
            case protocol.DecodeRound(attempt, round, stage):
                await self._server(attempt).decode(round, stage)
            case protocol.FinishPlan(attempt, outputs):
                return await self._server(attempt).finish_plan(outputs)
            case Deliver(attempt) | ToTransport(attempt):
                return await self._server(attempt).exchange.answer(request)
            case _:
                raise NotImplementedError(type(request))
        return None

    async def _serve(self, request: protocol.Serve) -> np.ndarray:
        served = await asyncio.to_thread(self.rows.merged, frozenset(request.receipts))
        attempt = self._attempt(request.attempt)
        if not attempt.over.is_set():
            attempt.requests[request.holder] = request
            attempt.served[request.holder] = served
        return blocks.count(served, request.outputs)

    def _selected(self, request: protocol.Fetch) -> list[RowBlock]:
        served = self._attempt(request.attempt).served.get(request.holder)
        if served is None:
            raise _rows_lost(self._worker.address)
        if request.delivered:
            served = [*served, *self._server(request.attempt).delivered]
        return blocks.select(served, request.outputs)

    async def _hand_over(self, request: protocol.HandOver) -> None:
        worker = self._worker
        deadline = time.monotonic() + request.seconds
        while worker.state.all_running_tasks and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        function = pickle.dumps(_take_part_as_heir)
        await worker.rpc(request.heir).run(function=function, args=pickle.dumps([self._token]))
        held = await asyncio.to_thread(self.rows.all)
        for receipts, block in held.items():
            packed = await asyncio.to_thread(_packed, [block], False)
            await self._peers.ask(request.heir, protocol.Inherit(receipts, packed))
        for attempt in list(self._attempts.values()):
            for serve in list(attempt.requests.values()):
                await self._peers.ask(request.heir, serve)

    def _begin_plan(self, request: protocol.BeginPlan) -> None:
        own = {}
        for partition, receipt in request.receipts.items():
            own[partition] = self.rows.of_split(receipt)
        attempt = self._attempt(request.orders.attempt)
        if attempt.server:  # its transport did not get through
            attempt.server.close()
        if not attempt.over.is_set():
            addresses = request.orders.network.addresses
            peers = calls.Peers(self._worker, self._name, request.server, addresses)
            attempt.server = PlanServer(request, own, self._shelf, peers)

    def _attempt(self, number: int) -> _AttemptState:
        if number not in self._attempts:
            self._attempts[number] = _AttemptState()
            if self._closed:
                self._attempts[number].end()
        return self._attempts[number]

    def _server(self, attempt: int) -> PlanServer:
        if server := self._attempt(attempt).server:
            return server
        raise ServerLost(self._worker.address, "has left the attempt")


def _rows_lost(worker: str) -> ServerLost:
    return ServerLost(worker, "no longer has its rows")


def _packed(found: Sequence[RowBlock], compress: bool) -> Bytes:
    """In one array, since Dask takes longer over each array than over a megabyte."""
    packed = blocks.pack(found)
    if compress:
        packed = compression.pack(packed)
    return np.frombuffer(packed, np.uint8)


# Taking part


class _AllShuffles:
    """The shuffles in which one worker takes part."""

    def __init__(self) -> None:
        self.by_token: dict[str, WorkerShuffle] = {}
        self.lock = threading.Lock()
        self.has_had_any = False

    def hear(self, token: str, news: bytes) -> None:
        shuffle = self.by_token.get(token)  # once, since a task's thread may remove it
        if shuffle is None:
            return
        told = msgpack.decode(news, type=protocol.News)
        if told == protocol.Ended(None):
            self.by_token.pop(token, shuffle).close()
        else:
            shuffle.hear(told)


_workers: WeakKeyDictionary[Worker, _AllShuffles] = WeakKeyDictionary()


def take_part(worker: Worker, token: str, task: Key) -> WorkerShuffle | None:
    """The shuffle on this worker, or None if its scheduler runs no such shuffle."""
    shuffles = _workers.setdefault(worker, _AllShuffles())
    with shuffles.lock:
        if shuffle := shuffles.by_token.get(token):
            return shuffle
        # News comes over the same stream as the scheduler's tasks, and so in order with them.
        worker.stream_handlers[NAME] = shuffles.hear
        shuffle = shuffles.by_token[token] = WorkerShuffle(worker, token)
        request = protocol.TakePart(token, worker.address, task, not shuffles.has_had_any)
        shuffles.has_had_any = True
        missed = ask_scheduler(worker, request)
        if missed is None:
            shuffles.by_token.pop(token, shuffle).close()
            return None
        for news in missed:
            worker.loop.add_callback(shuffle.hear, news)
        return shuffle


async def _take_part_as_heir(token: str, dask_worker: Worker) -> None:
    """An heir may have run none of the shuffle's tasks."""
    await asyncio.to_thread(take_part, dask_worker, token, "")


def ask_scheduler(worker: Worker, request: Request[Reply]) -> Reply:
    """From a task's thread."""
    function = pickle.dumps(scheduler.serve)
    asking = worker.scheduler.run_function(function=function, args=pickle.dumps([request]))
    reply: Reply = pickle.loads(calls.wait(worker, asking)["result"])
    return reply
