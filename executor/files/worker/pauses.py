"""How much of its time a worker is stopped, as a container at its processor quota is."""

import asyncio
import time

from executor.transports._pacing import LATENESS

TICK = 0.02  # seconds


class Pauses:
    """Times the event loop. A pause counts only for what a paced sender could not make up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._since = self._ticked_at = time.monotonic()
        self._lost = 0.0
        self._timer = self._loop.call_later(TICK, self._tick)

    def share(self) -> float:
        """The share of the time that was lost since the last call."""
        now = time.monotonic()
        share = self._lost / max(now - self._since, TICK)
        self._since = now
        self._lost = 0.0
        return share

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        now = time.monotonic()
        self._lost += max(now - self._ticked_at - TICK - LATENESS, 0)
        self._ticked_at = now
        self._timer = self._loop.call_later(TICK, self._tick)
