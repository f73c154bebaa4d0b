"""Carry out one server's part in one attempt at a shuffle, over one transport.

Encoding and decoding happen in threads. Sending and receiving happen on the worker's event loop,
beside them.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

from executor import transports
from executor.errors import ServerLost
from executor.exchange.calls import Ask
from executor.exchange.coding import Coder, Encoded, ServerValues
from executor.exchange.protocol import (
    Deliver,
    ExchangeSpec,
    Hop,
    RoundDelivery,
    Servers,
    ToTransport,
)
from executor.waiting import together


class Exchange:
    def __init__(self, spec: ExchangeSpec, values: ServerValues, host: str, ask: Ask) -> None:
        self._attempt = spec.attempt
        self.schedules = spec.schedules
        self._compress = spec.compress
        self._may_back_up = spec.may_back_up
        self._values = values
        self._ask = ask
        self._coders: dict[int, Coder] = {}
        self._encoded: dict[tuple[int, int], Encoded] = {}  # by round and hop, until it is sent
        self._sending: set[asyncio.Task[None]] = set()
        self._transfers = count()  # numbers the calls of `transport.send`
        self._delivering: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = threading.RLock()
        self._closed = False
        receiver_sets: set[Servers] = set()
        for schedule in spec.schedules:
            for hop in schedule.hops:
                receiver_sets.update(hop.bundles)
        link = transports.Link(
            network=spec.network,
            server=values.name,
            host=host,
            receiver_sets=sorted(receiver_sets),
            rate=spec.rate,
            buffer_limit=values.worker_store.budget,
            call=lambda server, method, *args: ask(
                server, ToTransport(self._attempt, method, args)
            ),
            counters=values.counters,
        )
        self.transport = transports.find(spec.network.transport)(link)

    # In a thread

    def encode(self, rounds: Sequence[int], hop: int) -> dict[int, int]:
        """Get ready to `send`. Returns each round's bytes on the wire, if it has any to deliver."""
        sizes = {}
        for round in rounds:
            own = self._hop(round, hop)
            if own.contents:
                with self._values.counters.timing("encode"):
                    encoded = self._coder(round).encode(hop)
                self._encoded[round, hop] = encoded
                sizes[round] = self.transport.wire_bytes(encoded.bundles)
            if not (own.steps or self._may_back_up):
                self._finish_if_idle(round, hop + 1)
        return sizes

    def decode(self, rounds: Sequence[int], hop: int, whole: bool = True) -> None:
        """Unless `whole`, some senders' messages may be missing, and their values are left out."""
        for round in rounds:
            has_steps = bool(self._hop(round, hop).steps)
            if has_steps:
                with self._values.counters.timing("decode"):
                    if whole:
                        self._coder(round).decode(hop)
                    else:
                        self._coder(round).salvage()
            if has_steps or self._may_back_up:
                self._finish_if_idle(round, hop + 1)

    def forget(self, before: int) -> None:
        """Drop what was never sent, or came too late, of the rounds before this one."""
        with self._lock:
            for round in list(self._coders):
                if round < before:
                    del self._coders[round]
            for round, hop in list(self._encoded):
                if round < before:
                    self._encoded.pop((round, hop), None)

    def _hop(self, round: int, number: int) -> Hop:
        hops = self.schedules[round].hops
        return hops[number] if number < len(hops) else Hop()

    def _finish_if_idle(self, round: int, hop: int) -> None:
        """Let go of the round if there is nothing to do from this hop on."""
        if not any(later.steps or later.contents for later in self.schedules[round].hops[hop:]):
            with self._lock:
                self.check_open()  # or the next attempt may be using the round
                self._coders.pop(round, None)
                self._values.finish(round)

    def _coder(self, round: int) -> Coder:
        with self._lock:
            self.check_open()
            if round not in self._coders:
                self._coders[round] = Coder(
                    self._values, round, self.schedules[round], self._compress
                )
            return self._coders[round]

    def check_open(self) -> None:
        if self._closed:
            raise ServerLost(self._values.name, "left the run")

    # On the event loop

    async def send(self, rounds: Sequence[int], hop: int) -> None:
        """Send what `encode` made, and wait until every receiver has it."""
        self.check_open()
        ready = [round for round in rounds if (round, hop) in self._encoded]
        encoded = {round: self._encoded.pop((round, hop)) for round in ready}
        sending = asyncio.create_task(self._push(encoded))
        self._sending.add(sending)
        try:
            await sending
        except asyncio.CancelledError:
            self.check_open()
            raise
        finally:
            self._sending.discard(sending)

    async def _push(self, encoded: Mapping[int, Encoded]) -> None:
        """Each receiver gets one request, however many rounds there are."""
        for one in encoded.values():
            self._values.counters.add(**one.counts)
        transfers = [next(self._transfers) for _ in encoded]
        bundles = (one.bundles for one in encoded.values())
        sent = await together(map(self.transport.send, transfers, bundles))
        deliveries: dict[str, list[RoundDelivery]] = defaultdict(list)
        for (round, one), payloads in zip(encoded.items(), sent, strict=True):
            for receiver, header in one.headers.items():
                deliveries[receiver].append(RoundDelivery(round, header, payloads.get(receiver)))
        await together(map(self._deliver, deliveries, deliveries.values()))
        for transfer in transfers:
            self.transport.forget(transfer)

    async def _deliver(self, receiver: str, rounds: Sequence[RoundDelivery]) -> None:
        async with self._delivering[receiver]:  # one at a time, so that the first ends early
            await self._ask(receiver, Deliver(self._attempt, self._values.name, rounds))

    async def answer(self, request: Deliver | ToTransport) -> object:
        """Answer another server of this attempt."""
        if isinstance(request, Deliver):
            await self._receive(request)
            return None
        return await request.method(self.transport, *request.args)

    async def _receive(self, delivery: Deliver) -> None:
        for round, header, payload in delivery.rounds:
            self._values.compare(header.replica_digests)
            if payload is not None:
                data = await self.transport.collect(delivery.sender, payload)
                if header.messages:
                    self._coder(round).receive(header, data)

    def close(self) -> list[Coder]:
        """Stop sending. Returns the rounds that were under way."""
        with self._lock:
            self._closed = True
            self.transport.close()
            self._encoded.clear()
            for sending in self._sending:
                sending.cancel()
            return list(self._coders.values())
