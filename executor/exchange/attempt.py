"""One server's part in one attempt at the shuffle: a plan's duties, over one transport.

Tasks map and decode in Dask's threads. Sending and receiving happen on the worker's event loop,
beside them.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from itertools import count
from typing import Any

from distributed import secede

from executor import transports
from executor.errors import ServerLost
from executor.exchange.coding import Coder, Encoded
from executor.exchange.duties import Manifest
from executor.files.protocol import Begin, Deliver, Request, ToTransport
from executor.files.worker.node import Node
from executor.waiting import together

#: ask(server, request) has another worker answer the request.
Ask = Callable[[str, Request[Any]], Awaitable[Any]]


class WorkerAttempt:
    def __init__(self, begin: Begin, node: Node, host: str, ask: Ask) -> None:
        self.number = begin.attempt
        self._duties, self._node, self._ask = begin.duties, node, ask
        self._loop = asyncio.get_running_loop()
        self._coders: dict[int, Coder] = {}
        self._sending: dict[tuple[int, int], Future[None]] = {}
        self._transfers = count()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = threading.RLock()
        self._closed = False
        sets = {to for duties in begin.duties for stage in duties.stages for to in stage.bundles}
        link = transports.Link(
            network=begin.network,
            server=node.name,
            host=host,
            receiver_sets=sorted(sets),
            rate=begin.rate,
            buffer_limit=node.store.budget,
            call=lambda server, method, *args: ask(server, ToTransport(self.number, method, args)),
            counters=node.counters,
        )
        self.transport = transports.find(begin.network.transport)(link)

    # In a task's thread

    def map(self, rounds: Sequence[int]) -> int:
        """Returns the bytes that it has started to send."""
        for round in rounds:
            self._check_open()
            self._node.map(round, self._duties[round].wanted)
        return self._start_sending(rounds, 0)

    def send(self, rounds: Sequence[int], stage: int) -> None:
        if stage:
            self._start_sending(rounds, stage)
        secede()  # the worker's thread can map or decode meanwhile
        try:
            if sending := self._sending.get((rounds[0], stage)):
                sending.result()
        except CancelledError:
            self._check_open()
            raise

    def decode(self, rounds: Sequence[int], stage: int) -> None:
        for round in rounds:
            stages = self._duties[round].stages[stage:]
            if stages and stages[0].steps:
                with self._node.counters.timing("decode"):
                    self._coder(round).decode(stage)
                self._finish_if_idle(round, stage + 1)

    def _start_sending(self, rounds: Sequence[int], stage: int) -> int:
        encoded = {}
        for round in rounds:
            stages = self._duties[round].stages[stage:]
            if stages and stages[0].contents:
                with self._node.counters.timing("encode"):
                    encoded[round] = self._coder(round).encode(stage)
            if stages and not stages[0].steps:
                self._finish_if_idle(round, stage + 1)
        if encoded:
            self._sending[rounds[0], stage] = self._spawn(self._push(encoded))
        return sum(len(bundle) for one in encoded.values() for bundle in one.bundles.values())

    def _finish_if_idle(self, round: int, stage: int) -> None:
        """Let go of the round if there is nothing to do from this stage on."""
        if not any(later.steps or later.contents for later in self._duties[round].stages[stage:]):
            with self._lock:
                self._check_open()  # or the next attempt may be using the round
                self._coders.pop(round, None)
                self._node.store.finish(round)

    def _coder(self, round: int) -> Coder:
        with self._lock:
            self._check_open()
            if round not in self._coders:
                self._coders[round] = Coder(self._node, round, self._duties[round])
            return self._coders[round]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        with self._lock:
            if self._closed:
                work.close()
            self._check_open()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _check_open(self) -> None:
        if self._closed:
            raise ServerLost(self._node.name, "left the run")

    # On the event loop

    async def _push(self, encoded: Mapping[int, Encoded]) -> None:
        """Each receiver gets one request, however many rounds there are."""
        self._check_open()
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
            await self._ask(receiver, Deliver(self.number, self._node.name, rounds))

    async def receive(self, delivery: Deliver) -> None:
        for round, manifest, payload in delivery.rounds:
            self._node.compare(manifest.fingerprints)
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
