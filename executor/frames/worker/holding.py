"""The rows of one shuffle that one worker holds, and its answers to the other workers.

Rows are never written to another worker's holding, except by a plan, into the state of one
numbered attempt. So an attempt that the scheduler has given up cannot add to the next.
"""

import asyncio
import pickle
import secrets
import threading
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import singledispatchmethod
from typing import Any, TypeVar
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
from executor.exchange.store import open_shelf
from executor.frames import protocol, scheduler
from executor.frames.protocol import NAME, RowBlock
from executor.frames.worker import blocks, codec
from executor.frames.worker.coding import PlanServer
from executor.frames.worker.reading import Fetched, Reader
from executor.waiting import first

T = TypeVar("T")

#: Bytes of small partitions that are sorted together at once.
LARGEST_MERGE = 16_000_000


class GivenUp(Exception):
    """The scheduler has ended the attempt, or the whole shuffle."""


@dataclass
class _AttemptState:
    over: asyncio.Event = field(default_factory=asyncio.Event)
    #: What the barrier has sealed, for the outputs to fetch, by the holder that it named.
    seals: dict[str, protocol.Seal] = field(default_factory=dict)
    served: dict[str, list[RowBlock]] = field(default_factory=dict)
    #: Those that came before the reader was needed.
    moves: list[protocol.Turns] = field(default_factory=list)
    server: PlanServer | None = None
    reader: Reader | None = None

    def end(self) -> None:
        self.over.set()
        for part in (self.server, self.reader):
            if part:
                part.close()
        self.seals.clear()
        self.served.clear()
        self.server = self.reader = None


class HeldRows:
    def __init__(self, worker: Worker, token: str) -> None:
        self.worker = worker
        self._token = token
        self._name = protocol.handler_name(token)
        self._shelf = open_shelf(worker)
        self._peers = calls.Peers(worker, self._name, worker.address, {})
        self._heirs: dict[str, str] = {}
        #: By the ids of their receipts. A merged block has several.
        self._blocks: dict[frozenset[str], RowBlock] = {}
        self._attempts: dict[int, _AttemptState] = {}
        self._sealing = threading.Lock()
        self._closed = False
        calls.listen(worker, self._name, self._answer)

    def keep(self, block: RowBlock, partition: int) -> str:
        """Returns the id for its receipt."""
        receipt = f"{partition}-{secrets.token_hex(8)}"
        self._blocks[frozenset([receipt])] = self._stored(block)
        return receipt

    # On the event loop

    async def ask(self, worker: str, request: Request[Reply]) -> Reply:
        if worker != self.worker.address:
            return await self._peers.ask(worker, request)
        reply: Reply = await self._answer(request)
        return reply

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
            attempt.reader = Reader(layout, self.worker.address, self._fetch_from, self._shelf)
            for move in attempt.moves:
                attempt.reader.change(move)
        return attempt.reader

    def hear(self, news: protocol.News) -> None:
        match news:
            case protocol.Ended(int(number)):
                self._attempt(number).end()
            case protocol.Heirs(heirs):
                self._heirs.update(heirs)
            case protocol.Turns(number) if reader := self._attempt(number).reader:
                reader.change(news)
            case protocol.Turns(number):
                self._attempt(number).moves.append(news)

    async def _fetch_from(self, request: protocol.Fetch) -> Fetched:
        """From the holder or, once that has retired, from its heir."""
        worker = self._heirs.get(request.holder, request.holder)
        if worker == self.worker.address:
            return Fetched(self._rows(request), worker, 0)
        try:
            packed = (await self._peers.ask(worker, request)).data
        except ServerLost:
            if self._heirs.get(request.holder, worker) == worker:
                raise
            return await self._fetch_from(request)
        size = len(packed)
        if request.compress:
            packed = await asyncio.to_thread(compression.unpack, packed)
        return Fetched(blocks.unpack(packed), worker, size)

    def close(self) -> None:
        self._closed = True
        self.worker.handlers.pop(self._name, None)
        for attempt in list(self._attempts.values()):
            attempt.end()
        self._blocks.clear()
        self._shelf.close()
        codec.forget_schemas()

    def _attempt(self, number: int) -> _AttemptState:
        if number not in self._attempts:
            self._attempts[number] = _AttemptState()
            if self._closed:
                self._attempts[number].end()
        return self._attempts[number]

    def _server(self, attempt: int) -> PlanServer:
        if server := self._attempt(attempt).server:
            return server
        raise ServerLost(self.worker.address, "has left the attempt")

    @singledispatchmethod
    async def _answer(self, request: Request[Any]) -> Any:
        raise NotImplementedError(type(request))

    @_answer.register
    async def _seal(self, request: protocol.Seal) -> np.ndarray:
        served = await asyncio.to_thread(self._merged, frozenset(request.receipts))
        attempt = self._attempt(request.attempt)
        if not attempt.over.is_set():
            attempt.seals[request.holder] = request
            attempt.served[request.holder] = served
        return blocks.count(served, request.outputs)

    @_answer.register
    async def _fetch(self, request: protocol.Fetch) -> Bytes:
        return await asyncio.to_thread(_packed, self._rows(request), request.compress)

    @_answer.register
    async def _hand_over(self, request: protocol.HandOver) -> None:
        worker = self.worker
        deadline = time.monotonic() + request.seconds
        while worker.state.all_running_tasks and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        enrol = {"function": pickle.dumps(_enrol), "args": pickle.dumps([self._token])}
        await worker.rpc(request.heir).run(**enrol)
        for receipts, block in await asyncio.to_thread(self._all_blocks):
            packed = await asyncio.to_thread(_packed, [block], False)
            await self._peers.ask(request.heir, protocol.Keep(receipts, packed))
        for attempt in list(self._attempts.values()):
            for seal in list(attempt.seals.values()):
                await self._peers.ask(request.heir, seal)

    @_answer.register
    async def _keep(self, request: protocol.Keep) -> None:
        (block,) = blocks.unpack(request.packed.data)
        self._blocks[request.receipts] = await asyncio.to_thread(self._stored, block)

    @_answer.register
    async def _enlist(self, request: protocol.Enlist) -> None:
        own = {source: self._block(receipt) for source, receipt in request.receipts.items()}
        attempt = self._attempt(request.orders.attempt)
        if attempt.server:  # its transport did not get through
            attempt.server.close()
        if not attempt.over.is_set():
            addresses = request.orders.network.addresses
            peers = calls.Peers(self.worker, self._name, request.server, addresses)
            attempt.server = PlanServer(request, own, self._shelf, peers)

    @_answer.register
    async def _for_server(
        self,
        request: protocol.CheckTransport
        | protocol.SendRound
        | protocol.DecodeRound
        | protocol.Finish,
    ) -> Any:
        return await self._server(request.attempt).answer(request)

    @_answer.register
    async def _from_server(self, request: Deliver | ToTransport) -> Any:
        return await self._server(request.attempt).exchange.answer(request)

    def _rows(self, request: protocol.Fetch) -> list[RowBlock]:
        served = self._attempt(request.attempt).served.get(request.holder)
        if served is None:
            raise ServerLost(self.worker.address, "no longer has its rows")
        if request.delivered:
            served = [*served, *self._server(request.attempt).delivered]
        return blocks.select(served, request.outputs)

    def _block(self, receipt: str) -> RowBlock:
        try:
            return self._blocks[frozenset([receipt])]
        except KeyError:
            raise ServerLost(self.worker.address, "no longer has its rows") from None

    # In a thread

    def _stored(self, block: RowBlock) -> RowBlock:
        return replace(block, data=self._shelf.keep(block.data, "lasting"))

    def _all_blocks(self) -> list[tuple[frozenset[str], RowBlock]]:
        with self._sealing:
            return list(self._blocks.items())

    def _part(self, receipts: frozenset[str], some: frozenset[str]) -> None:
        merged = self._blocks.pop(receipts)
        for ids in (some, receipts - some):
            partitions = [int(receipt.partition("-")[0]) for receipt in ids]
            self._blocks[ids] = self._stored(blocks.of_partitions(merged, partitions))
        self._shelf.drop(merged.data)

    def _merged(self, receipts: frozenset[str]) -> list[RowBlock]:
        """The rows of just these receipts. Small partitions are merged, once for all outputs."""
        with self._sealing:
            for ids in list(self._blocks):
                if ids & receipts and ids - receipts:  # some of its splits have run again since
                    self._part(ids, ids & receipts)
            names = [ids for ids in list(self._blocks) if ids <= receipts]
            if sum(map(len, names)) < len(receipts):
                raise ServerLost(self.worker.address, "no longer has its rows")
            own = {ids: self._blocks[ids] for ids in names}
            for bunch in blocks.bunches(list(own.values()), LARGEST_MERGE):
                members = [names[number] for number in bunch]
                merged = blocks.merge([own[ids] for ids in members])
                for ids in members:
                    self._blocks.pop(ids, None)
                    self._shelf.drop(own.pop(ids).data)
                ids = frozenset().union(*members)
                own[ids] = self._blocks[ids] = self._stored(merged)
            return list(own.values())


def _packed(found: Sequence[RowBlock], compress: bool) -> Bytes:
    """In one array, since Dask takes longer over each array than over a megabyte."""
    packed = blocks.pack(found)
    return np.frombuffer(compression.pack(packed) if compress else packed, np.uint8)


class _HeldByToken(dict[str, HeldRows]):
    """One worker's, by their shuffles' tokens."""

    def __init__(self) -> None:
        self.joining = threading.Lock()
        self.has_joined = False

    def hear(self, token: str, news: bytes) -> None:
        told = msgpack.decode(news, type=protocol.News)
        if token in self and told == protocol.Ended(None):
            self.pop(token).close()
        elif token in self:
            self[token].hear(told)


_workers: WeakKeyDictionary[Worker, _HeldByToken] = WeakKeyDictionary()


def join(worker: Worker, token: str, task: Key) -> HeldRows | None:
    """This worker's part of a shuffle, or None if its scheduler runs no such shuffle."""
    holdings = _workers.setdefault(worker, _HeldByToken())
    with holdings.joining:
        if holding := holdings.get(token):
            return holding
        # These come with the scheduler's tasks, and so in order with them.
        worker.stream_handlers[NAME] = holdings.hear
        holding = holdings[token] = HeldRows(worker, token)
        request = protocol.TakePart(token, worker.address, task, not holdings.has_joined)
        holdings.has_joined = True
        missed = ask_scheduler(worker, request)
        if missed is None:
            holdings.pop(token, holding).close()
            return None
        for news in missed:
            worker.loop.add_callback(holding.hear, news)
        return holding


async def _enrol(token: str, dask_worker: Worker) -> None:
    """Have an heir take part, although it may have run none of the shuffle's tasks."""
    await asyncio.to_thread(join, dask_worker, token, "")


def ask_scheduler(worker: Worker, request: Request[Reply]) -> Reply:
    """From a task's thread."""
    function = pickle.dumps(scheduler.serve)
    asking = worker.scheduler.run_function(function=function, args=pickle.dumps([request]))
    reply: Reply = pickle.loads(calls.wait(worker, asking)["result"])
    return reply
