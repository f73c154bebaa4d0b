"""Carry out a proved plan on a shuffle's rows. The barrier leads, and each worker is a server.

    PlanLeader                                  each PlanServer
    BeginPlan, CheckTransport            -->    opens its end of the transport
    SendRound, DecodeRound, ...          -->    XORs, sends and decodes
    FinishPlan                           -->    counts the rows of its own outputs

The value of (batch, function) is the rows that the batch's pieces have for the function's outputs.
Each round takes an equal share of every piece. A server makes a value when the coder asks for it.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import ceil
from typing import cast

import numpy as np
from msgspec.structs import replace

from design.planner.costs import WINDOW
from executor.errors import TransportUnusable
from executor.exchange.attempt import Exchange
from executor.exchange.calls import Ask, Peers
from executor.exchange.counters import Counters
from executor.exchange.protocol import ExchangeSpec, ReplicaDigests, Reply, Request, ValueKey
from executor.exchange.store import ShuffleStore
from executor.frames import protocol
from executor.frames.protocol import (
    InputPartition,
    PlanSpec,
    ShardTable,
    ShuffleOutcome,
    ShuffleSpec,
    SplitResult,
)
from executor.frames.worker import tables
from executor.waiting import together

#: Bytes of rows that the busiest server codes in one round, if it has the memory.
ROUND_BYTES = 16_000_000


class PlanLeader:
    """Runs a plan from the barrier. `replicas` has the results of each partition's splits."""

    def __init__(
        self,
        spec: ShuffleSpec,
        plan_spec: PlanSpec,
        replicas: Mapping[InputPartition, Sequence[SplitResult]],
    ) -> None:
        self._spec = spec
        self._plan_spec = plan_spec
        self._replicas = replicas
        #: The address of each server's worker.
        self.workers = plan_spec.network.addresses
        #: The partitions whose rows the plan moves. One side of a join may go without it.
        self.partitions = {piece.partition for piece in chain(*plan_spec.batches)}
        #: For each server, the partitions that it maps, and those that its worker has split.
        self._mapped = {server: self._mapped_partitions(server) for server in self.workers}
        self._splits = {server: self._own_splits(server) for server in self.workers}

    def why_it_cannot_run(self, present: set[str]) -> str | None:
        """None if it can. `present` are the workers that have run splits."""
        for replicas in self._replicas.values():
            if len({result.digest for result in replicas}) > 1:
                return "the replicas of a partition differ, so only one of each was used"
        for server, worker in self.workers.items():
            has_its_rows = self._splits[server].keys() == self._mapped[server]
            if worker not in present or not has_its_rows:
                return "its partitions could not all be computed on the plan's workers"
        return None

    def receivers(self) -> list[list[str]]:
        """For each output, the workers to which the plan delivers its rows."""
        receivers = []
        for outputs, servers in zip(self._plan_spec.outputs, self._plan_spec.reducers, strict=True):
            workers = [self.workers[server] for server in servers]
            receivers += [workers] * len(outputs)
        return receivers

    async def run(self, ask: Ask, attempt: int, outcome: ShuffleOutcome) -> np.ndarray:
        """Returns the rows that it has delivered, by side and output. Its costs go in `outcome`."""
        plan_spec = self._plan_spec
        hops = max(len(schedule.hops) for schedule in plan_spec.schedules.values())
        window = asyncio.Semaphore(WINDOW)

        async def ask_all(request: Request[Reply]) -> dict[str, Reply]:
            return await ask_each(
                ask, {self.workers[server]: request for server in plan_spec.schedules}
            )

        async def run_round(round: int) -> None:
            async with window:
                for hop in range(hops):
                    await ask_all(protocol.SendRound(attempt, round, hop))
                    await ask_all(protocol.DecodeRound(attempt, round, hop))

        outcome.rounds = plan_spec.rounds or self._rounds_needed()
        try:
            await ask_each(ask, self._begin_requests(plan_spec, attempt, outcome.rounds))
            await ask_all(protocol.CheckTransport(attempt))
        except TransportUnusable:
            unicast = replace(plan_spec.network, transport="unicast")
            plan_spec = replace(plan_spec, network=unicast, rates={})
            await ask_each(ask, self._begin_requests(plan_spec, attempt, outcome.rounds))
        outcome.transport = plan_spec.network.transport
        await together(map(run_round, range(outcome.rounds)))
        finished = await ask_all(protocol.FinishPlan(attempt, self._spec.outputs))
        outcome.counts = {worker: own.counts for worker, own in finished.items()}
        return np.asarray(np.maximum.reduce([own.rows for own in finished.values()]))

    def _rounds_needed(self) -> int:
        busiest = 1
        for server in self._plan_spec.schedules:
            busiest = max(busiest, sum(one.size for one in self._splits[server].values()))
        return ceil(busiest / min(ROUND_BYTES, self._plan_spec.budget / WINDOW))

    def _begin_requests(
        self, plan_spec: PlanSpec, attempt: int, rounds: int
    ) -> dict[str, protocol.BeginPlan]:
        network = replace(plan_spec.network, secret=secrets.token_bytes(32))
        requests = {}
        for server, schedule in plan_spec.schedules.items():
            rate = plan_spec.rates.get(server)
            results = self._splits[server]
            requests[self.workers[server]] = protocol.BeginPlan(
                server=server,
                spec=ExchangeSpec(attempt, [schedule] * rounds, network, rate, self._spec.compress),
                batches=plan_spec.batches,
                outputs=plan_spec.outputs,
                mapped=frozenset(_numbers_with(server, plan_spec.mappers)),
                functions=_numbers_with(server, plan_spec.reducers),
                split_ids={partition: one.id for partition, one in results.items() if one.id},
            )
        return requests

    def _mapped_partitions(self, server: str) -> set[InputPartition]:
        partitions: set[InputPartition] = set()
        for batch in _numbers_with(server, self._plan_spec.mappers):
            partitions.update(piece.partition for piece in self._plan_spec.batches[batch])
        return partitions

    def _own_splits(self, server: str) -> dict[InputPartition, SplitResult]:
        results: dict[InputPartition, SplitResult] = {}
        for partition in self._mapped[server]:
            for result in self._replicas[partition]:
                if result.worker == self.workers[server]:
                    results.setdefault(partition, result)
        return results


async def ask_each(ask: Ask, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
    """By the workers' addresses. TransportUnusable is raised only once all have answered."""
    unusable = []

    async def ask_one(worker: str) -> Reply | None:
        try:
            return await ask(worker, requests[worker])
        except TransportUnusable as error:
            unusable.append(error)
            return None

    replies = await together(map(ask_one, requests))
    if unusable:
        raise unusable[0]
    return dict(zip(requests, cast(list[Reply], replies), strict=True))


def _numbers_with(server: str, servers_by_number: Sequence[Sequence[str]]) -> list[int]:
    return [number for number, servers in enumerate(servers_by_number) if server in servers]


class PlanServer:
    """One worker as a server of a plan. `own` has the rows of each partition that it maps."""

    def __init__(
        self,
        request: protocol.BeginPlan,
        own: Mapping[InputPartition, ShardTable],
        store: ShuffleStore,
        peers: Peers,
    ) -> None:
        self.name = request.server
        self.counters = Counters()
        self.worker_store = store.worker_store
        #: The rows of its own functions.
        self.delivered: list[ShardTable] = []
        self._request = request
        self._own = own
        self._store = store
        self._rounds = len(request.spec.schedules)
        #: Each piece's number, in the order of the input.
        self._numbers = {piece: n for n, piece in enumerate(sorted(chain(*request.batches)))}
        self._values: dict[int, dict[ValueKey, memoryview]] = defaultdict(dict)
        self._decoded: list[ShardTable] = []
        self.exchange = Exchange(request.spec, self, peers.worker.ip, peers.ask)

    # What the barrier asks

    async def send(self, round: int, hop: int) -> None:
        await asyncio.to_thread(self.exchange.encode, [round], hop)
        await self.exchange.send([round], hop)

    async def decode(self, round: int, hop: int) -> None:
        await asyncio.to_thread(self.exchange.decode, [round], hop)

    async def finish_plan(self, outputs: int) -> protocol.Finished:
        self.exchange.close()
        return await asyncio.to_thread(self._finished, outputs)

    def close(self) -> None:
        self.exchange.close()
        for table in self._decoded:
            self._store.drop(table.data)

    def _finished(self, outputs: int) -> protocol.Finished:
        self.delivered = list(self._decoded)
        for batch in self._request.mapped:
            for function in self._request.functions:
                self.delivered += self._rows(batch, function, round=0, rounds=1)
        counts = {**self.counters.read(), "spilled": self._store.spilled_bytes}
        return protocol.Finished(tables.count(self.delivered, outputs), counts)

    def _rows(self, batch: int, function: int, round: int, rounds: int) -> Iterator[ShardTable]:
        """The rows of a value that it maps, in one of so many rounds."""
        outputs = self._request.outputs[function]
        for piece in self._request.batches[batch]:
            length = piece.stop - piece.start
            start = piece.start * rounds + length * round
            position = self._numbers[piece] * self._rounds + round
            for table in tables.select([self._own[piece.partition]], outputs):
                found = tables.piece(table, start, start + length, piece.whole * rounds, position)
                if tables.rows(found):
                    yield found

    # As the coder's `ServerValues`. No key is a sum or a key range, so each is two numbers.

    def value(self, round: int, key: ValueKey) -> memoryview:
        values = self._values[round]
        if key not in values:
            batch, function = cast(tuple[int, int], key)
            rows = list(self._rows(batch, function, round, self._rounds))
            values[key] = tables.pack(tables.merge_small(rows))
        return values[key]

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        batch, function = key
        if key in self._values[round] or batch in self._request.mapped:
            return
        self._values[round][key] = data
        if function in self._request.functions:
            for table in tables.unpack(data):
                stored = self._store.keep(table.data, "until reduced", copy)
                self._decoded.append(replace(table, data=stored))

    def finish(self, round: int) -> None:
        self._values.pop(round, None)

    def add(self, values: Sequence[object]) -> memoryview:
        raise NotImplementedError("rows cannot be summed")

    def replica_digests_of(self, round: int, batches: Iterable[int]) -> ReplicaDigests:
        """None are needed: the barrier has compared the replicas."""
        return {}

    def compare(self, replica_digests: ReplicaDigests) -> None:
        pass
