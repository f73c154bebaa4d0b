"""How fast a sender may go: at a rate that the user gave, or one that its receivers show."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass

# Seconds that a sender may make up for in a burst: of having had nothing to send, and of having
# been kept off the CPU. A container at its CPU quota is stopped for a tenth of a second at a time.
# More would overflow a switch's queue when all senders are late at once.
IDLENESS = 0.04
LATENESS = 0.085


class FixedRate:
    """At most `rate` bytes a second, or no limit for None."""

    def __init__(self, rate: float | None) -> None:
        #: Whether the sender has had data waiting since it last sent.
        self.backlog = False
        self._rate = rate or float("inf")
        self._free_at = 0.0
        self._lock = threading.Lock()

    def charge(self, size: int) -> float:
        """Book time on the link, and return how long it is until that time begins."""
        with self._lock:
            now = time.monotonic()
            start = max(self._free_at, now - (LATENESS if self.backlog else IDLENESS))
            self._free_at = start + size / self._rate
        return start - now


@dataclass
class _Poll:
    receiver: str
    sent: int
    answer: Future[int]
    asked_at: float
    answered_at: float | None = None

    def stamp(self, _: object) -> None:
        self.answered_at = time.monotonic()


class Feedback(FixedRate):
    """Keep two portions of data in flight, and size them by what the receivers say.

    After each portion a receiver is asked how many bytes it has had. The question queues behind
    the data, so its answers clock the sender to the slowest link. A portion shrinks with loss or
    a long queue and grows otherwise. Random loss only keeps it small, which on a short round
    trip still fills the link. A given rate is only a ceiling, as a busy receiver may not keep up.
    """

    SMALLEST = 32_000
    LARGEST = 2_000_000
    TARGET_DELAY = 0.06
    TOLERATED_LOSS = 0.05
    PATIENCE = 1.0  # seconds to wait for an answer: a frozen receiver must not stop the others

    def __init__(self, rate: float | None, ask: Callable[[str], Future[int]]) -> None:
        super().__init__(rate)
        self.portion: float = self.LARGEST if rate else 2 * self.SMALLEST
        # Below a given rate no queue builds up, and a late answer only shows a busy processor.
        self._target_delay = float("inf") if rate else self.TARGET_DELAY
        self._closed = threading.Event()
        self._ask = ask
        self._in_portion = 0
        self._latest: Sequence[str] = ()
        self._polls: deque[_Poll] = deque()
        self._sent: Counter[str] = Counter()
        # The bytes that had been sent to each receiver, and lost, by its last answer.
        self._answered: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    @property
    def burst(self) -> float:
        """The bytes that may go out at once without filling a switch's queue."""
        return min(self.portion, max(self._rate * 0.02, 9_000))

    def close(self) -> None:
        self._closed.set()

    def wait(self, size: int, receivers: Sequence[str]) -> None:
        """Block until these bytes may be sent."""
        if self._closed.wait(self.charge(size)):
            raise CancelledError
        if self._in_portion + size > self.portion and self._latest:
            self._poll()
            if len(self._polls) > 1:
                self._adapt(self._polls.popleft())
        self._in_portion += size
        self._latest = receivers
        self._sent.update(dict.fromkeys(receivers, size))

    def _poll(self) -> None:
        receiver = max(self._latest, key=lambda name: self._sent[name] - self._answered[name])
        poll = _Poll(receiver, self._sent[receiver], self._ask(receiver), time.monotonic())
        poll.answer.add_done_callback(poll.stamp)
        self._polls.append(poll)
        self._in_portion = 0

    def _adapt(self, poll: _Poll) -> None:
        loss = self._loss(poll) if wait([poll.answer], self.PATIENCE).done else 1.0
        delay = (poll.answered_at or time.monotonic()) - poll.asked_at
        factor = min(1.25, (self._target_delay / max(delay, 1e-6)) ** 0.5)
        if loss > self.TOLERATED_LOSS:
            factor = min(factor, 1 - loss)
        self.portion = min(max(self.portion * max(factor, 0.5), self.SMALLEST), self.LARGEST)

    def _loss(self, poll: _Poll) -> float:
        """The share that was lost since the receiver's last answer."""
        receiver = poll.receiver
        sent = poll.sent - self._answered[receiver]
        lost = max(poll.sent - poll.answer.result() - self._lost[receiver], 0)
        self._answered[receiver] = poll.sent
        self._lost[receiver] += lost
        return lost / max(sent, 1)


class Pauses:
    """How much of its time a worker is stopped, as a container at its processor quota is.

    It times the event loop. A pause counts only for what a paced sender could not make up.
    """

    TICK = 0.02  # seconds

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._since = self._ticked_at = time.monotonic()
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
