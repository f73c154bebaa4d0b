"""One server's part in one attempt: the plan's exchange, and the cover plan's if one is needed."""

import asyncio
import threading
import time
from collections.abc import Iterable, Sequence

from executor.exchange.attempt import Exchange
from executor.exchange.buffers import StoredValue
from executor.exchange.calls import Peers
from executor.exchange.coding import Coder
from executor.exchange.protocol import Fingerprints, Orders, ValueKey
from executor.files import protocol
from executor.files.worker.server import ServerState
from executor.transports import LATENESS


class ServerAttempt:
    """What the cover's exchange calls a round is one crew's delivery: see `protocol.BeginCover`."""

    def __init__(self, orders: Orders, state: ServerState, peers: Peers) -> None:
        self.number = orders.attempt
        self._state = state
        self._peers = peers
        self._own = Exchange(orders, state, peers.worker.ip, peers.ask)
        self._cover: Exchange | None = None
        self._crews = 0
        #: Both, by their numbers.
        self.exchanges = {self.number: self._own}
        # A cover that a slow server has overtaken may be encoded just as its round is decoded.
        self._locks = [threading.Lock() for _ in orders.duties]
        self._decoded: set[int] = set()
        self._pauses = _Pauses()

    def begin_cover(self, orders: Orders, crews: int) -> None:
        holder = _ByDelivery(self._state, crews)
        self._crews = crews
        self._cover = Exchange(orders, holder, self._peers.worker.ip, self._peers.ask)
        self.exchanges[orders.attempt] = self._cover

    def map(self, request: protocol.Map) -> protocol.Mapped:
        self._own.forget(request.settled)
        if self._cover:
            self._cover.forget(request.settled * self._crews)
        for round in request.rounds:
            self._own.check_open()
            self._state.map(round, self._own.duties[round].wanted)
        return protocol.Mapped(self._own.encode(request.rounds, 0), self._pauses.share())

    def encode(self, request: protocol.Encode) -> protocol.Sizes:
        if request.exchange == self.number:
            return self._own.encode(request.rounds, request.stage)
        sizes: protocol.Sizes = {}
        for delivery in request.rounds:
            round = delivery // self._crews
            with self._locks[round]:
                if round not in self._decoded:
                    sizes |= self._ready_for(delivery).encode([delivery], 0)
        return sizes

    def decode(self, request: protocol.Decode) -> None:
        for round in request.rounds:
            covered = [number for number in request.covered if number // self._crews == round]
            with self._locks[round]:
                for delivery in covered:
                    self._ready_for(delivery).decode([delivery], 0)
                self._own.decode([round], request.stage, whole=not covered)
                self._decoded.add(round)

    def close(self) -> list[Coder]:
        """Stop sending. Returns the rounds that were under way."""
        self._pauses.close()
        unfinished = []
        for exchange in self.exchanges.values():
            unfinished += exchange.close()
        return unfinished

    def _ready_for(self, delivery: int) -> Exchange:
        """The cover's exchange, once the delivery's values are mapped. As a rule they are."""
        assert self._cover
        self._cover.check_open()
        self._state.map(delivery // self._crews, self._cover.duties[delivery].wanted)
        return self._cover


class _ByDelivery:
    """The server as the cover's exchange sees it, with a delivery's number for its round's."""

    def __init__(self, state: ServerState, crews: int) -> None:
        self.name = state.name
        self.counters = state.counters
        self.store = state.store
        self._state = state
        self._crews = crews

    def value(self, round: int, key: ValueKey) -> StoredValue:
        return self._state.value(round // self._crews, key)

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        self._state.put(round // self._crews, key, data, copy)

    def add(self, values: Sequence[StoredValue]) -> memoryview:
        return self._state.add(values)

    def finish(self, round: int) -> None:
        """The round lasts until the plan's own exchange has finished it."""

    def fingerprints_of(self, round: int, batches: Iterable[int]) -> Fingerprints:
        return self._state.fingerprints_of(round // self._crews, batches)

    def compare(self, fingerprints: Fingerprints) -> None:
        self._state.compare(fingerprints)


class _Pauses:
    """How much of its time a worker is stopped, as a container at its processor quota is.

    It times the event loop. A pause counts only for what a paced sender could not make up.
    """

    TICK = 0.02  # seconds

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._since = time.monotonic()
        self._ticked_at = self._since
        self._lost = 0.0
        self._timer = self._loop.call_later(self.TICK, self._tick)

    def share(self) -> float:
        """The share of the time that was lost since the last call."""
        now = time.monotonic()
        share = self._lost / max(now - self._since, self.TICK)
        self._since = now
        self._lost = 0.0
        return share

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        now = time.monotonic()
        self._lost += max(now - self._ticked_at - self.TICK - LATENESS, 0)
        self._ticked_at = now
        self._timer = self._loop.call_later(self.TICK, self._tick)
