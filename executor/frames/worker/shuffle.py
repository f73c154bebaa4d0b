"""One shuffle on one worker: the rows that it holds, and its answers to the other workers.

The rows of splits outlast an attempt, and are known by their ids. What a plan delivers belongs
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
from executor.exchange.store import ShuffleStore, open_store
from executor.frames import protocol, scheduler
from executor.frames.protocol import NAME, ShardTable, SplitId
from executor.frames.worker import codec, tables
from executor.frames.worker.plan import PlanServer
from executor.frames.worker.reading import Fetched, Reader
from executor.waiting import first

T = TypeVar("T")
#: The splits whose rows are in one table. A merged table has several.
SplitIds = frozenset[SplitId]

#: Bytes of small partitions that are sorted together at once.
LARGEST_MERGE = 16_000_000


class GivenUp(Exception):
    """The scheduler has ended the attempt, or the whole shuffle."""


class HeldRows:
    """The rows of the splits that have run on a worker, or that it has taken over."""

    def __init__(self, store: ShuffleStore, address: str) -> None:
        self._store = store
        self._address = address
        #: Other threads add to it without the lock, so every loop is over a copy.
        self._tables: dict[SplitIds, ShardTable] = {}
        self._merging = threading.Lock()

    def add_split(self, table: ShardTable, partition: int) -> SplitId:
        split_id = SplitId(partition, secrets.token_hex(8))
        self.add(frozenset([split_id]), table)
        return split_id

    def add(self, split_ids: SplitIds, table: ShardTable) -> ShardTable:
        stored = replace(table, data=self._store.keep(table.data, "until reduced"))
        self._tables[split_ids] = stored
        return stored

    def of_split(self, split_id: SplitId) -> ShardTable:
        try:
            return self._tables[frozenset([split_id])]
        except KeyError:
            raise _rows_lost(self._address) from None

    def all(self) -> dict[SplitIds, ShardTable]:
        with self._merging:
            return dict(self._tables)

    def merged(self, wanted: SplitIds) -> list[ShardTable]:
        """The rows of just these splits. Small partitions are merged, once for all outputs."""
        with self._merging:
            for split_ids in list(self._tables):
                if split_ids & wanted and split_ids - wanted:  # some of its splits have run again
                    self._divide(split_ids, split_ids & wanted)
            keys = [split_ids for split_ids in list(self._tables) if split_ids <= wanted]
            if sum(map(len, keys)) < len(wanted):
                raise _rows_lost(self._address)
            found = {split_ids: self._tables[split_ids] for split_ids in keys}
            for numbers in tables.worth_merging(list(found.values()), LARGEST_MERGE):
                members = [keys[number] for number in numbers]
                merged = tables.merge([found[split_ids] for split_ids in members])
                for split_ids in members:
                    self._tables.pop(split_ids, None)
                    self._store.drop(found.pop(split_ids).data)
                together = SplitIds().union(*members)
                found[together] = self.add(together, merged)
            return list(found.values())

    def clear(self) -> None:
        self._tables.clear()

    def _divide(self, split_ids: SplitIds, some: SplitIds) -> None:
        merged = self._tables.pop(split_ids)
        for subset in (some, split_ids - some):
            partitions = [split_id.partition for split_id in subset]
            self.add(subset, tables.of_partitions(merged, partitions))
        self._store.drop(merged.data)


@dataclass
class _AttemptState:
    over: asyncio.Event = field(default_factory=asyncio.Event)
    #: What the barrier has asked it to serve to the outputs, and those rows, by their holder.
    requests: dict[str, protocol.Serve] = field(default_factory=dict)
    served: dict[str, list[ShardTable]] = field(default_factory=dict)
    #: The moves that it was told of before there was a reader.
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
        self._store = open_store(worker)
        self.rows = HeldRows(self._store, worker.address)
        self._peers = calls.Peers(worker, self._name, worker.address, {})
        self._new_holders: dict[str, str] = {}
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

    def reader(self, locations: protocol.RowLocations) -> Reader:
        attempt = self._attempt(locations.attempt)
        if attempt.over.is_set():
            raise GivenUp
        if attempt.reader is None:
            attempt.reader = Reader(locations, self._worker.address, self._fetch, self._store)
            for move in attempt.moves:
                attempt.reader.change(move)
        return attempt.reader

    async def _fetch(self, request: protocol.Fetch) -> Fetched:
        """From the holder or, once that has retired, from the new one."""
        worker = self._new_holders.get(request.holder, request.holder)
        if worker == self._worker.address:
            return Fetched(self._selected(request), worker, 0)
        try:
            packed = (await self._peers.ask(worker, request)).data
        except ServerLost:
            if self._new_holders.get(request.holder, worker) == worker:
                raise
            return await self._fetch(request)
        size = len(packed)
        if request.compress:
            packed = await asyncio.to_thread(compression.unpack, packed)
        return Fetched(tables.unpack(packed), worker, size)

    # From the scheduler

    def hear(self, update: protocol.ShuffleUpdate) -> None:
        match update:
            case protocol.Ended(int(number)):
                self._attempt(number).end()
            case protocol.RowsMoved(new_holders):
                self._new_holders.update(new_holders)
            case protocol.OutputsMoved(number):
                attempt = self._attempt(number)
                if attempt.reader:
                    attempt.reader.change(update)
                else:
                    attempt.moves.append(update)

    def close(self) -> None:
        self._closed = True
        self._worker.handlers.pop(self._name, None)
        for attempt in list(self._attempts.values()):
            attempt.end()
        self.rows.clear()
        self._store.close()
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
            case protocol.TakeOver(split_ids, packed):
                (table,) = tables.unpack(packed.data)
                await asyncio.to_thread(self.rows.add, split_ids, table)
            case protocol.BeginPlan():
                self._begin_plan(request)
            case protocol.CheckTransport(attempt):
                await self._server(attempt).exchange.transport.probe()
            case protocol.SendRound(attempt, round, hop):
                await self._server(attempt).send(round, hop)
            case protocol.DecodeRound(attempt, round, hop):
                await self._server(attempt).decode(round, hop)
            case protocol.FinishPlan(attempt, outputs):
                return await self._server(attempt).finish_plan(outputs)
            case Deliver(attempt) | ToTransport(attempt):
                return await self._server(attempt).exchange.answer(request)
            case _:
                raise NotImplementedError(type(request))
        return None

    async def _serve(self, request: protocol.Serve) -> np.ndarray:
        served = await asyncio.to_thread(self.rows.merged, frozenset(request.split_ids))
        attempt = self._attempt(request.attempt)
        if not attempt.over.is_set():
            attempt.requests[request.holder] = request
            attempt.served[request.holder] = served
        return tables.count(served, request.outputs)

    def _selected(self, request: protocol.Fetch) -> list[ShardTable]:
        served = self._attempt(request.attempt).served.get(request.holder)
        if served is None:
            raise _rows_lost(self._worker.address)
        if request.delivered:
            served = [*served, *self._server(request.attempt).delivered]
        return tables.select(served, request.outputs)

    async def _hand_over(self, request: protocol.HandOver) -> None:
        worker = self._worker
        deadline = time.monotonic() + request.seconds
        while worker.state.all_running_tasks and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        function = pickle.dumps(_take_part_as_new_holder)
        await worker.rpc(request.new_holder).run(
            function=function, args=pickle.dumps([self._token])
        )
        held = await asyncio.to_thread(self.rows.all)
        for split_ids, table in held.items():
            packed = await asyncio.to_thread(_packed, [table], False)
            await self._peers.ask(request.new_holder, protocol.TakeOver(split_ids, packed))
        for attempt in list(self._attempts.values()):
            for serve in list(attempt.requests.values()):
                await self._peers.ask(request.new_holder, serve)

    def _begin_plan(self, request: protocol.BeginPlan) -> None:
        own = {}
        for partition, split_id in request.split_ids.items():
            own[partition] = self.rows.of_split(split_id)
        attempt = self._attempt(request.spec.attempt)
        if attempt.server:  # its transport did not get through
            attempt.server.close()
        if not attempt.over.is_set():
            addresses = request.spec.network.addresses
            peers = calls.Peers(self._worker, self._name, request.server, addresses)
            attempt.server = PlanServer(request, own, self._store, peers)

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


def _packed(found: Sequence[ShardTable], compress: bool) -> Bytes:
    """In one array, since Dask takes longer over each array than over a megabyte."""
    packed = tables.pack(found)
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

    def hear(self, token: str, update: bytes) -> None:
        shuffle = self.by_token.get(token)  # once, since a task's thread may remove it
        if shuffle is None:
            return
        told = msgpack.decode(update, type=protocol.ShuffleUpdate)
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
        # Updates come over the same stream as the scheduler's tasks, and so in order with them.
        worker.stream_handlers[NAME] = shuffles.hear
        shuffle = shuffles.by_token[token] = WorkerShuffle(worker, token)
        request = protocol.TakePart(token, worker.address, task, not shuffles.has_had_any)
        shuffles.has_had_any = True
        missed = ask_scheduler(worker, request)
        if missed is None:
            shuffles.by_token.pop(token, shuffle).close()
            return None
        for update in missed:
            worker.loop.add_callback(shuffle.hear, update)
        return shuffle


async def _take_part_as_new_holder(token: str, dask_worker: Worker) -> None:
    """A new holder may have run none of the shuffle's tasks."""
    await asyncio.to_thread(take_part, dask_worker, token, "")


def ask_scheduler(worker: Worker, request: Request[Reply]) -> Reply:
    """From a task's thread."""
    function = pickle.dumps(scheduler.serve)
    asking = worker.scheduler.run_function(function=function, args=pickle.dumps([request]))
    reply: Reply = pickle.loads(calls.wait(worker, asking)["result"])
    return reply
