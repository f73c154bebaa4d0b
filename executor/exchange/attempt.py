"""One server's part in one attempt at the shuffle: a plan's duties, over one transport.

Encoding and decoding happen in threads. Sending and receiving happen on the worker's event loop,
beside them.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from itertools import count
from typing import Any

from executor import transports
from executor.errors import ServerLost
from executor.exchange.coding import Coder, Encoded, Holder
from executor.exchange.duties import Manifest
from executor.exchange.requests import Deliver, Orders, Request, ToTransport
from executor.waiting import together

#: ask(server, request) has another worker answer the request.
Ask = Callable[[str, Request[Any]], Awaitable[Any]]


class Exchange:
    def __init__(self, orders: Orders, holder: Holder, host: str, ask: Ask) -> None:
        self.number = orders.attempt
        self.duties = orders.duties
        self._compress = orders.compress
        self._holder = holder
        self._ask = ask
        self._loop = asyncio.get_running_loop()
        self._coders: dict[int, Coder] = {}
        self._sending: dict[tuple[int, int], Future[None]] = {}
        self._transfers = count()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = threading.RLock()
        self._closed = False
        sets = {to for duties in orders.duties for stage in duties.stages for to in stage.bundles}
        link = transports.Link(
            network=orders.network,
            server=holder.name,
            host=host,
            receiver_sets=sorted(sets),
            rate=orders.rate,
            buffer_limit=holder.store.budget,
            call=lambda server, method, *args: ask(server, ToTransport(self.number, method, args)),
            counters=holder.counters,
        )
        self.transport = transports.find(orders.network.transport)(link)

    # In a thread

    def await_sent(self, rounds: Sequence[int], stage: int) -> None:
        """Wait until every receiver has what `start_sending` began."""
        try:
            if sending := self._sending.get((rounds[0], stage)):
                sending.result()
        except CancelledError:
            self.check_open()
            raise

    def decode(self, rounds: Sequence[int], stage: int) -> None:
        for round in rounds:
            stages = self.duties[round].stages[stage:]
            if stages and stages[0].steps:
                with self._holder.counters.timing("decode"):
                    self._coder(round).decode(stage)
                self._finish_if_idle(round, stage + 1)

    def start_sending(self, rounds: Sequence[int], stage: int) -> int:
        """Encode, and return the bytes of the messages that are now on their way."""
        encoded = {}
        for round in rounds:
            stages = self.duties[round].stages[stage:]
            if stages and stages[0].contents:
                with self._holder.counters.timing("encode"):
                    encoded[round] = self._coder(round).encode(stage)
            if stages and not stages[0].steps:
                self._finish_if_idle(round, stage + 1)
        if encoded:
            self._sending[rounds[0], stage] = self._spawn(self._push(encoded))
        return sum(len(bundle) for one in encoded.values() for bundle in one.bundles.values())

    def _finish_if_idle(self, round: int, stage: int) -> None:
        """Let go of the round if there is nothing to do from this stage on."""
        if not any(later.steps or later.contents for later in self.duties[round].stages[stage:]):
            with self._lock:
                self.check_open()  # or the next attempt may be using the round
                self._coders.pop(round, None)
                self._holder.finish(round)

    def _coder(self, round: int) -> Coder:
        with self._lock:
            self.check_open()
            if round not in self._coders:
                self._coders[round] = Coder(self._holder, round, self.duties[round], self._compress)
            return self._coders[round]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        with self._lock:
            if self._closed:
                work.close()
            self.check_open()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def check_open(self) -> None:
        if self._closed:
            raise ServerLost(self._holder.name, "left the run")

    # On the event loop

    async def _push(self, encoded: Mapping[int, Encoded]) -> None:
        """Each receiver gets one request, however many rounds there are."""
        self.check_open()
        transfers = [next(self._transfers) for _ in encoded]
        bundles = (one.bundles for one in encoded.values())
        sent = await together(map(self.transport.send, transfers, bundles))
        deliveries = defaultdict(list)
        for (round, one), payloads in zip(encoded.items(), sent, strict=True):
            for receiver, manifest in one.manifests.items():
                deliveries[receiver].append((round, manifest, payloads.get(receiver)))
        await together(map(self._deliver, deliveries, deliveries.values()))
        for transfer in transfers:
            self.transport.forget(transfer)

    async def _deliver(self, receiver: str, rounds: Sequence[tuple[int, Manifest, Any]]) -> None:
        async with self._turns[receiver]:  # one at a time, so that the first ends early
            await self._ask(receiver, Deliver(self.number, self._holder.name, rounds))

    async def answer(self, request: Deliver | ToTransport) -> Any:
        """Answer another server of this attempt."""
        if isinstance(request, Deliver):
            return await self._receive(request)
        return await request.method(self.transport, *request.args)

    async def _receive(self, delivery: Deliver) -> None:
        for round, manifest, payload in delivery.rounds:
            self._holder.compare(manifest.fingerprints)
            if payload is not None:
                data = await self.transport.collect(delivery.sender, payload)
                if manifest.messages:
                    self._coder(round).receive(manifest, data)

    def close(self) -> list[Coder]:
        """Stop sending. Returns the rounds that were under way."""
        with self._lock:
            self._closed = True
            self.transport.close()
            for sending in list(self._sending.values()):
                sending.cancel()
            return list(self._coders.values())
