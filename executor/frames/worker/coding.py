"""One worker as a server of a plan: its rows are the values that the coder XORs.

The value of (batch, function) in round r is the rth slice of each of the batch's pieces, for the
function's outputs. It is made from the worker's blocks when the coder asks for it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from executor.exchange.attempt import Exchange
from executor.exchange.calls import Peers
from executor.exchange.counters import Counters
from executor.exchange.protocol import Fingerprints, Request, ValueKey
from executor.exchange.store import Shelf
from executor.frames import protocol
from executor.frames.protocol import InputPartition, RowBlock
from executor.frames.worker import blocks


class PlanServer:
    def __init__(
        self,
        enlist: protocol.Enlist,
        own: Mapping[InputPartition, RowBlock],
        shelf: Shelf,
        peers: Peers,
    ) -> None:
        self.name = enlist.server
        self.counters = Counters()
        self.store = shelf.store
        #: The rows of its own functions.
        self.delivered: list[RowBlock] = []
        self._enlist = enlist
        self._own = own
        self._shelf = shelf
        self._rounds = len(enlist.orders.duties)
        self._order = {piece: n for n, piece in enumerate(sorted(chain(*enlist.batches)))}
        self._values: dict[int, dict[ValueKey, memoryview]] = defaultdict(dict)
        self._decoded: list[RowBlock] = []
        self.exchange = Exchange(enlist.orders, self, peers.worker.ip, peers.ask)

    async def answer(self, request: Request[Any]) -> Any:
        """Answer the barrier."""
        exchange = self.exchange
        match request:
            case protocol.CheckTransport():
                await exchange.transport.probe()
            case protocol.SendRound(_, round, stage):
                await asyncio.to_thread(exchange.encode, [round], stage)
                await exchange.send([round], stage)
            case protocol.DecodeRound(_, round, stage):
                await asyncio.to_thread(exchange.decode, [round], stage)
            case protocol.Finish(_, outputs):
                exchange.close()
                return await asyncio.to_thread(self._finished, outputs)
        return None

    def close(self) -> None:
        self.exchange.close()
        for block in self._decoded:
            self._shelf.drop(block.data)

    def _finished(self, outputs: int) -> protocol.Finished:
        self.delivered = list(self._decoded)
        for batch in self._enlist.mapped:
            for function in self._enlist.functions:
                self.delivered += self._slices(batch, function, 0, 1)
        counts = {**self.counters.read(), "spilled": self._shelf.spilled_bytes}
        return protocol.Finished(blocks.count(self.delivered, outputs), counts)

    def _slices(self, batch: int, function: int, round: int, rounds: int) -> Iterator[RowBlock]:
        for piece in self._enlist.batches[batch]:
            length = piece.stop - piece.start
            start = piece.start * rounds + length * round
            place = self._order[piece] * self._rounds + round
            for block in blocks.select([self._own[piece.source]], self._enlist.outputs[function]):
                share = blocks.share(block, start, start + length, piece.whole * rounds, place)
                if blocks.rows(share):
                    yield share

    # What the coder needs

    def value(self, round: int, key: Any) -> memoryview:
        values = self._values[round]
        if key not in values:
            batch, function = key
            slices = list(self._slices(batch, function, round, self._rounds))
            values[key] = blocks.pack(blocks.tidied(slices))
        return values[key]

    def put(self, round: int, key: Any, data: memoryview, copy: bool = True) -> None:
        batch, function = key
        if key in self._values[round] or batch in self._enlist.mapped:
            return
        self._values[round][key] = data
        if function in self._enlist.functions:
            for block in blocks.unpack(data):
                stored = self._shelf.keep(block.data, "lasting", copy)
                self._decoded.append(replace(block, data=stored))

    def finish(self, round: int) -> None:
        self._values.pop(round, None)

    def add(self, values: Sequence[object]) -> memoryview:
        raise NotImplementedError("rows cannot be summed")

    def fingerprints_of(self, round: int, batches: Iterable[int]) -> Fingerprints:
        """None are needed: the barrier has compared the replicas."""
        return {}

    def compare(self, fingerprints: Fingerprints) -> None:
        pass
