"""What a barrier does: choose the rows that count, run the plan if there is one, and check them."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from design.planner.rounds import WINDOW
from executor.errors import RunFailed, TransportUnusable
from executor.exchange.requests import Orders, Request
from executor.frames import protocol
from executor.frames.protocol import Coding, Layout, Outcome, Receipt, Source, Spec
from executor.frames.worker import blocks
from executor.frames.worker.holding import Holding
from executor.waiting import together

#: Bytes of rows that the busiest server codes in one round, if it has the memory.
ROUND = 16_000_000


class Barrier:
    def __init__(self, spec: Spec, receipts: Sequence[Receipt]) -> None:
        self._spec = spec
        self._replicas: dict[Source, list[Receipt]] = defaultdict(list)
        for receipt in receipts:
            if receipt.source is not None:
                self._replicas[receipt.source].append(receipt)
        self._chosen = _one_of_each(self._replicas.values())
        self._coding = spec.coding
        self.outcome = Outcome(spec.token, value_bytes=sum(r.size for r in self._chosen))
        if spec.coding:
            self.give_up_plan(self._objection(spec.coding, {r.worker for r in receipts}))

    def give_up_plan(self, why: str | None) -> None:
        if self._coding and why:
            self._coding = None
            self.outcome.setback = why

    def routes(self) -> int:
        """A digest of where all the rows go."""
        return xxh3_64_intdigest(msgpack.encode([receipt.routes for receipt in self._chosen]))

    def planned_workers(self) -> list[str] | None:
        return [workers[0] for workers in self._delivered()] if self._coding else None

    def carried_layout(self) -> Layout:
        """With a local scheduler, all rows have come with their receipts."""
        return self._checked(np.zeros((blocks.SIDES, self._spec.outputs), int))

    async def run(self, holding: Holding, begun: protocol.Begun) -> Layout:
        held = self._held()
        seals = {
            w: protocol.Seal(begun.attempt, ids, self._spec.outputs) for w, ids in held.items()
        }
        sealed = await _ask_each(holding, seals)
        rows = sum(sealed.values(), np.zeros((blocks.SIDES, self._spec.outputs), int))
        self.outcome.moved = _moved(sealed, begun.turns)
        if self._coding:
            rows += await self._run_plan(holding, self._coding, begun.attempt)
        return replace(
            self._checked(rows),
            attempt=begun.attempt,
            holders=[worker for worker, receipts in held.items() if receipts],
            delivered=self._delivered(),
            turns=begun.turns,
        )

    def _checked(self, rows: NDArray[Any]) -> Layout:
        """The rows that the outputs will get must be those that the splits had."""
        carried = [receipt.block for receipt in self._chosen if receipt.block]
        carried = list(map(blocks.portable, blocks.tidied(carried)))
        rows = rows + blocks.count(carried, self._spec.outputs)
        expected = sum(receipt.rows for receipt in self._chosen)
        if rows.sum() != expected:
            raise RunFailed(f"{expected:,} rows went into a shuffle, and it has {rows.sum():,}")
        width = self.outcome.value_bytes / max(expected, 1)
        return Layout(self._spec.token, rows, width, carried, compress=self._spec.compress)

    def _held(self) -> dict[str, list[str]]:
        """By worker, the receipts whose rows the outputs fetch as they lie."""
        held: dict[str, list[str]] = defaultdict(list)
        planned = set()
        if self._coding:
            held.update({worker: [] for worker in self._coding.network.addresses.values()})
            planned = {piece.source for pieces in self._coding.batches for piece in pieces}
        for receipt in self._chosen:
            if receipt.source not in planned and not receipt.block:
                held[receipt.worker].append(receipt.id)
        return held

    # The plan

    def _objection(self, coding: Coding, present: set[str]) -> str | None:
        for replicas in self._replicas.values():
            if len({receipt.content for receipt in replicas}) > 1:
                return "the replicas of a partition differ, so only one of each was used"
        for server, worker in coding.network.addresses.items():
            if worker not in present or None in self._receipts(coding, server).values():
                return "its partitions could not all be computed on the plan's workers"
        return None

    def _receipts(self, coding: Coding, server: str) -> dict[Source, Any]:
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

    async def _run_plan(self, holding: Holding, coding: Coding, attempt: int) -> NDArray[Any]:
        """Returns the rows that it has brought, by side and output."""
        addresses = coding.network.addresses

        async def ask(servers: Iterable[str], request: Request[Any]) -> dict[str, Any]:
            return await _ask_each(holding, {addresses[server]: request for server in servers})

        async def one_round(round: int) -> None:
            async with window:
                for stage in range(max(len(own.stages) for own in coding.duties.values())):
                    await ask(coding.duties, protocol.Send(attempt, round, stage))
                    await ask(coding.duties, protocol.Decode(attempt, round, stage))

        try:
            await self._enlist(holding, coding, attempt)
            await ask(coding.duties, protocol.Probe(attempt))
        except TransportUnusable:
            unicast = replace(coding.network, transport="unicast")
            coding = replace(coding, network=unicast, rates={})
            await self._enlist(holding, coding, attempt)
        window = asyncio.Semaphore(WINDOW)
        await together(map(one_round, range(self.outcome.rounds)))
        finished = await ask(coding.duties, protocol.Finish(attempt, self._spec.outputs))
        self.outcome.counts = {worker: own.counts for worker, own in finished.items()}
        return np.asarray(np.maximum.reduce([own.rows for own in finished.values()]))

    async def _enlist(self, holding: Holding, coding: Coding, attempt: int) -> None:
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


def _moved(
    sealed: Mapping[str, NDArray[Any]], turns: Mapping[str, Sequence[int]]
) -> tuple[int, int]:
    total = sum(int(rows.sum()) for rows in sealed.values())
    staying = sum(int(rows[:, list(turns.get(w, ()))].sum()) for w, rows in sealed.items())
    return total - staying, max(total, 1)


async def _ask_each(holding: Holding, requests: Mapping[str, Request[Any]]) -> dict[str, Any]:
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
