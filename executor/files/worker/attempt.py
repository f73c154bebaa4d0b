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
    """The cover's exchange has a round for each crew in each round: see `protocol.BeginCover`."""

    def __init__(self, orders: Orders, state: ServerState, peers: Peers) -> None:
        self.number = orders.attempt
        self._state = state
        self._peers = peers
        self._own = Exchange(orders, state, peers.worker.ip, peers.ask)
        self._cover: Exchange | None = None
        self._crews = 0
        #: Both, by their numbers.
        self.exchanges = {self.number: self._own}
        # If the slow server's own copy arrives after all, a round is decoded as its cover is made.
        self._locks = [threading.Lock() for _ in orders.duties]
        self._decoded: set[int] = set()
        self._throttling = _Throttling()

    def begin_cover(self, orders: Orders, crews: int) -> None:
        holder = _ByCrewRound(self._state, crews)
        self._crews = crews
        self._cover = Exchange(orders, holder, self._peers.worker.ip, self._peers.ask)
        self.exchanges[orders.attempt] = self._cover

    def map(self, request: protocol.Map) -> protocol.Mapped:
        self._own.forget(request.decoded_before)
        if self._cover:
            self._cover.forget(request.decoded_before * self._crews)
        for round in request.rounds:
            self._own.check_open()
            self._state.map(round, self._own.duties[round].wanted)
        return protocol.Mapped(self._own.encode(request.rounds, 0), self._throttling.share())

    def encode(self, request: protocol.Encode) -> protocol.Sizes:
        if request.exchange == self.number:
            return self._own.encode(request.rounds, request.stage)
        sizes: protocol.Sizes = {}
        for crew_round in request.rounds:
            round = crew_round // self._crews
            with self._locks[round]:
                if round not in self._decoded:
                    sizes |= self._ready_for(crew_round).encode([crew_round], 0)
        return sizes

    def decode(self, request: protocol.Decode) -> None:
        for round in request.rounds:
            covered = [number for number in request.covered if number // self._crews == round]
            with self._locks[round]:
                for crew_round in covered:
                    self._ready_for(crew_round).decode([crew_round], 0)
                self._own.decode([round], request.stage, whole=not covered)
                self._decoded.add(round)

    def close(self) -> list[Coder]:
        """Stop sending. Returns the rounds that were under way."""
        self._throttling.close()
        unfinished = []
        for exchange in self.exchanges.values():
            unfinished += exchange.close()
        return unfinished

    def _ready_for(self, crew_round: int) -> Exchange:
        """The cover's exchange, once those values are mapped. As a rule they already are."""
        assert self._cover
        self._cover.check_open()
        self._state.map(crew_round // self._crews, self._cover.duties[crew_round].wanted)
        return self._cover


class _ByCrewRound:
    """The server's values for the cover's exchange, whose round numbers this turns into ours."""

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


class _Throttling:
    """How much of its time a worker is kept off the processor, as a container at its quota is.

    It times the event loop, and counts only the delays that a paced sender could not make up for.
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
