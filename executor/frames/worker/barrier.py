"""What a barrier does: choose the rows that count, run the plan if there is one, and check them."""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from math import ceil
from typing import Any

import numpy as np
from dask.typing import Key
from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from design.display import readable_size
from design.planner.costs import WINDOW
from executor.errors import RunFailed, TransportUnusable
from executor.exchange.protocol import Orders, Request
from executor.frames import protocol
from executor.frames.protocol import (
    Coding,
    InputPartition,
    Receipt,
    RowLayout,
    ShuffleOutcome,
    Spec,
)
from executor.frames.worker import blocks
from executor.frames.worker.holding import HeldRows
from executor.waiting import together

#: Bytes of rows that the busiest server codes in one round, if it has the memory.
ROUND = 16_000_000
#: Fewer bytes than this say nothing of the network's rate.
SMALLEST_SAMPLE = 1_000_000
#: An output is in memory as fetched, as one Arrow batch, and in pandas.
COPIES = 3


class BarrierWork:
    def __init__(self, spec: Spec, receipts: Sequence[Receipt]) -> None:
        self._spec = spec
        self._replicas: dict[InputPartition, list[Receipt]] = defaultdict(list)
        for receipt in receipts:
            if receipt.source is not None and receipt.digest is not None:
                self._replicas[receipt.source].append(receipt)
        if {receipt.source for receipt in receipts} - {None, *self._replicas}:
            raise RunFailed("no replica of one of a shuffle's partitions was computed")
        self._chosen = _one_of_each(self._replicas.values())
        #: By side and output: all rows so far, and those that each worker serves as they lie.
        self._rows = np.zeros((blocks.SIDES, spec.outputs), int)
        self._sealed: dict[str, np.ndarray] = {}
        self._holders: list[str] = []
        self._seconds_per_byte = 0.0
        self._coding = spec.coding
        self.outcome = ShuffleOutcome(spec.token, value_bytes=sum(r.size for r in self._chosen))
        if spec.coding:
            self.give_up_plan(self._objection(spec.coding, {r.worker for r in receipts}))

    def give_up_plan(self, why: str | None) -> None:
        if self._coding and why:
            self._coding = None
            self.outcome.setback = why

    def digest(self) -> int:
        """Of all the rows, and where they go."""
        return xxh3_64_intdigest(msgpack.encode([receipt.digest for receipt in self._chosen]))

    def planned_workers(self) -> list[str] | None:
        return [workers[0] for workers in self._delivered()] if self._coding else None

    async def run(self, holding: HeldRows, begun: protocol.Begun) -> None:
        """Have the workers count the rows, and carry out the plan."""
        seals = {}
        for worker, receipts in self._held(begun.heirs).items():
            seals[worker] = protocol.Seal(begun.attempt, worker, receipts, self._spec.outputs)
        self._holders = [worker for worker, seal in seals.items() if seal.receipts]
        self._sealed = await _ask_each(holding, seals)
        self._rows += sum(self._sealed.values())
        if self._coding:
            start = time.monotonic()
            self._rows += await self._run_plan(holding, self._coding, begun.attempt)
            sent = sum(counts.get("wire", 0) for counts in self.outcome.counts.values())
            self._seconds_per_byte = (time.monotonic() - start) / max(sent, SMALLEST_SAMPLE)

    def assignment(self, key: Key, begun: protocol.Begun) -> protocol.Assign:
        mapped: Counter[str] = Counter()
        for receipt in chain(*self._replicas.values()):
            mapped[receipt.worker] += receipt.size
        return protocol.Assign(
            token=self._spec.token,
            key=key,
            attempt=begun.attempt,
            sizes=self._sizes().tolist(),
            mapped=mapped,
            planned=self.planned_workers(),
            seconds_per_byte=self._seconds_per_byte,
        )

    def too_large(self, memory: float) -> str | None:
        """A warning, if some output cannot be put together within this memory limit."""
        sizes = self._sizes()
        number = int(sizes.argmax())
        if sizes[number] * COPIES <= memory:
            return None
        partition = self._spec.wanted[number] if self._spec.wanted else number
        rows = self._rows[:, number].sum()
        return (
            f"partition {partition} of a shuffle has {rows:,} rows and about "
            f"{readable_size(int(sizes[number]))}. Putting it together takes up to {COPIES} times "
            f"that, and the workers' memory limit is {readable_size(int(memory))}, so it may kill "
            "them. Use more partitions or, if one key is very common, handle that key apart."
        )

    def layout(self, begun: protocol.Begun, assigned: protocol.Assigned) -> RowLayout:
        self.outcome.moved = _moved(self._sealed, assigned.turns)
        return replace(
            self.carried_layout(),
            attempt=begun.attempt,
            holders=self._holders,
            delivered=self._delivered(),
            turns=assigned.turns,
        )

    def carried_layout(self) -> RowLayout:
        """With a local scheduler this is all, since the rows have come with their receipts.

        The rows that the outputs will get must be those that the splits had.
        """
        carried = [receipt.block for receipt in self._chosen if receipt.block]
        carried = list(map(blocks.portable, blocks.tidied(carried)))
        rows = self._rows + blocks.count(carried, self._spec.outputs)
        expected = sum(receipt.rows for receipt in self._chosen)
        if rows.sum() != expected:
            raise RunFailed(f"{expected:,} rows went into a shuffle, and it has {rows.sum():,}")
        width = self.outcome.value_bytes / max(expected, 1)
        return RowLayout(self._spec.token, rows, width, carried, compress=self._spec.compress)

    def _sizes(self) -> np.ndarray:
        """About how many bytes each output takes in pandas."""
        memory = np.zeros(blocks.SIDES)
        for (side, _), replicas in self._replicas.items():
            memory[side] += replicas[0].memory
        widths = memory / np.maximum(self._rows.sum(axis=1), 1)
        return np.asarray(widths @ self._rows, int)

    def _held(self, heirs: Mapping[str, str]) -> dict[str, list[str]]:
        """By worker, the receipts whose rows the outputs fetch as they lie."""
        held: dict[str, list[str]] = defaultdict(list)
        planned = set()
        if self._coding:
            held.update({worker: [] for worker in self._coding.network.addresses.values()})
            planned = {piece.source for pieces in self._coding.batches for piece in pieces}
        for receipt in self._chosen:
            if receipt.source not in planned and not receipt.block:
                held[heirs.get(receipt.worker, receipt.worker)].append(receipt.id)
        return held

    # The plan

    def _objection(self, coding: Coding, present: set[str]) -> str | None:
        for replicas in self._replicas.values():
            if len({receipt.digest for receipt in replicas}) > 1:
                return "the replicas of a partition differ, so only one of each was used"
        for server, worker in coding.network.addresses.items():
            if worker not in present or None in self._receipts(coding, server).values():
                return "its partitions could not all be computed on the plan's workers"
        return None

    def _receipts(self, coding: Coding, server: str) -> dict[InputPartition, Any]:
        """The server's own receipt for each source that it maps, or None."""
        worker = coding.network.addresses[server]
        receipts = {}
        for batch in _numbers(coding.mappers, server):
            for piece in coding.batches[batch]:
                own = [r for r in self._replicas[piece.source] if r.worker == worker]
                receipts[piece.source] = own[0] if own else None
        return receipts

    def _delivered(self) -> list[list[str]]:
        delivered: list[list[str]] = []
        if coding := self._coding:
            for outputs, servers in zip(coding.outputs, coding.reducers, strict=True):
                delivered += [[coding.network.addresses[s] for s in servers]] * len(outputs)
        return delivered

    async def _run_plan(self, holding: HeldRows, coding: Coding, attempt: int) -> np.ndarray:
        """Returns the rows that it has brought, by side and output."""
        addresses = coding.network.addresses

        async def ask(servers: Iterable[str], request: Request[Any]) -> dict[str, Any]:
            return await _ask_each(holding, {addresses[server]: request for server in servers})

        async def one_round(round: int) -> None:
            async with window:
                for stage in range(max(len(own.stages) for own in coding.duties.values())):
                    await ask(coding.duties, protocol.SendRound(attempt, round, stage))
                    await ask(coding.duties, protocol.DecodeRound(attempt, round, stage))

        try:
            await self._enlist(holding, coding, attempt)
            await ask(coding.duties, protocol.CheckTransport(attempt))
        except TransportUnusable:
            unicast = replace(coding.network, transport="unicast")
            coding = replace(coding, network=unicast, rates={})
            await self._enlist(holding, coding, attempt)
        window = asyncio.Semaphore(WINDOW)
        await together(map(one_round, range(self.outcome.rounds)))
        finished = await ask(coding.duties, protocol.Finish(attempt, self._spec.outputs))
        self.outcome.counts = {worker: own.counts for worker, own in finished.items()}
        return np.asarray(np.maximum.reduce([own.rows for own in finished.values()]))

    async def _enlist(self, holding: HeldRows, coding: Coding, attempt: int) -> None:
        receipts = {server: self._receipts(coding, server) for server in coding.duties}
        busiest = max(sum(receipt.size for receipt in own.values()) for own in receipts.values())
        rounds = coding.rounds or ceil(max(busiest, 1) / min(ROUND, coding.budget / WINDOW))
        network = replace(coding.network, secret=secrets.token_bytes(32))
        self.outcome.rounds = rounds
        self.outcome.transport = network.transport
        requests = {}
        for server, duties in coding.duties.items():
            rate = coding.rates.get(server)
            requests[network.addresses[server]] = protocol.Enlist(
                server,
                Orders(attempt, [duties] * rounds, network, rate, self._spec.compress),
                coding.batches,
                coding.outputs,
                frozenset(_numbers(coding.mappers, server)),
                _numbers(coding.reducers, server),
                {source: receipt.id for source, receipt in receipts[server].items()},
            )
        await _ask_each(holding, requests)


def _one_of_each(partitions: Iterable[Sequence[Receipt]]) -> list[Receipt]:
    """One replica of each partition, spread over the workers."""
    loads: Counter[str] = Counter()
    chosen = []
    for replicas in partitions:
        chosen.append(min(replicas, key=lambda receipt: loads[receipt.worker]))
        loads[chosen[-1].worker] += chosen[-1].size
    return chosen


def _numbers(servers_by_number: Sequence[Sequence[str]], server: str) -> list[int]:
    return [number for number, servers in enumerate(servers_by_number) if server in servers]


def _moved(sealed: Mapping[str, np.ndarray], turns: Mapping[str, Sequence[int]]) -> tuple[int, int]:
    total = sum(int(rows.sum()) for rows in sealed.values())
    staying = sum(int(rows[:, list(turns.get(w, ()))].sum()) for w, rows in sealed.items())
    return total - staying, max(total, 1)


async def _ask_each(holding: HeldRows, requests: Mapping[str, Request[Any]]) -> dict[str, Any]:
    """By the workers' addresses. All have answered before another transport is tried."""

    async def ask(worker: str) -> Any:
        try:
            return await holding.ask(worker, requests[worker])
        except TransportUnusable as error:
            return error

    replies = await together(map(ask, requests))
    for reply in replies:
        if isinstance(reply, TransportUnusable):
            raise reply
    return dict(zip(requests, replies, strict=True))
