"""One server's part in one attempt: the plan's exchange, and the backup plan's if one is needed."""

import asyncio
import threading
import time
from collections.abc import Iterable, Sequence

from executor.exchange.attempt import Exchange
from executor.exchange.buffers import StoredValue
from executor.exchange.calls import Peers
from executor.exchange.coding import Coder
from executor.exchange.protocol import ExchangeSpec, ReplicaDigests, ValueKey
from executor.files import protocol
from executor.files.worker.server import ServerState
from executor.transports import LATENESS


class ServerAttempt:
    """The backup's exchange has a round for each crew in each round: see `protocol.BeginBackup`."""

    def __init__(self, spec: ExchangeSpec, state: ServerState, peers: Peers) -> None:
        self.number = spec.attempt
        self._state = state
        self._peers = peers
        self._own = Exchange(spec, state, peers.worker.ip, peers.ask)
        self._backup: Exchange | None = None
        self._crews = 0
        #: Both, by their numbers.
        self.exchanges = {self.number: self._own}
        # If the slow server's own copy arrives after all, a round is decoded as its backup is made.
        self._locks = [threading.Lock() for _ in spec.schedules]
        self._decoded: set[int] = set()
        self._throttling = _Throttling()

    def begin_backup(self, spec: ExchangeSpec, crews: int) -> None:
        holder = _ByCrewRound(self._state, crews)
        self._crews = crews
        self._backup = Exchange(spec, holder, self._peers.worker.ip, self._peers.ask)
        self.exchanges[spec.attempt] = self._backup

    def map(self, request: protocol.Map) -> protocol.Mapped:
        self._own.forget(request.decoded_before)
        if self._backup:
            self._backup.forget(request.decoded_before * self._crews)
        for round in request.rounds:
            self._own.check_open()
            self._state.map(round, self._own.schedules[round].wanted)
        return protocol.Mapped(self._own.encode(request.rounds, 0), self._throttling.share())

    def encode(self, request: protocol.Encode) -> protocol.Sizes:
        if request.exchange == self.number:
            return self._own.encode(request.rounds, request.hop)
        sizes: protocol.Sizes = {}
        for crew_round in request.rounds:
            round = crew_round // self._crews
            with self._locks[round]:
                if round not in self._decoded:
                    sizes |= self._ready_for(crew_round).encode([crew_round], 0)
        return sizes

    def decode(self, request: protocol.Decode) -> None:
        for round in request.rounds:
            backed_up = [number for number in request.backed_up if number // self._crews == round]
            with self._locks[round]:
                for crew_round in backed_up:
                    self._ready_for(crew_round).decode([crew_round], 0)
                self._own.decode([round], request.hop, whole=not backed_up)
                self._decoded.add(round)

    def close(self) -> list[Coder]:
        """Stop sending. Returns the rounds that were under way."""
        self._throttling.close()
        unfinished = []
        for exchange in self.exchanges.values():
            unfinished += exchange.close()
        return unfinished

    def _ready_for(self, crew_round: int) -> Exchange:
        """The backup's exchange, once those values are mapped. As a rule they already are."""
        assert self._backup
        self._backup.check_open()
        self._state.map(crew_round // self._crews, self._backup.schedules[crew_round].wanted)
        return self._backup


class _ByCrewRound:
    """The server's values for the backup's exchange, whose round numbers this turns into ours."""

    def __init__(self, state: ServerState, crews: int) -> None:
        self.name = state.name
        self.counters = state.counters
        self.worker_store = state.worker_store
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

    def replica_digests_of(self, round: int, batches: Iterable[int]) -> ReplicaDigests:
        return self._state.replica_digests_of(round // self._crews, batches)

    def compare(self, replica_digests: ReplicaDigests) -> None:
        self._state.compare(replica_digests)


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
