"""Notice essential servers that are dead, frozen, out of memory or far too slow.

`Supervisor` asks the scheduler how the workers are. `Stragglers` keeps the times of their tasks, to
tell a server that straggles from one that has an honestly long task.
"""

import asyncio
import pickle
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from statistics import median, median_low
from typing import Literal, NoReturn

from design import Plan
from executor.errors import RunFailed, ServerLost
from executor.files.client.cutting import mapped_shares
from executor.files.client.state import BRIEF_WAIT, Run
from executor.files.protocol import ReadHealth, WorkerHealth
from executor.waiting import within

POLL = 0.2  # seconds between looks at the workers
BRIEF_PAUSE = 3.0  # seconds for which a worker may be paused, if the job can go on without it
LONGEST_PAUSE = 15.0  # and if it cannot
OVERDUE = 1.5  # seconds of silence after which a server is not counted on to send
NEARLY_FULL = 0.7  # of a worker's memory limit

GRACE = 2.0  # seconds of delay that are put down to chance
SLOW_IN_A_ROW = 2  # rounds before the current one that halve GRACE
NOTICEABLE = 0.1  # seconds of delay that make a round slow
HEARTBEATS = 3.0  # seconds of silence that a healthy worker may keep

Phase = Literal["map", "reduce"]


class Supervisor:
    """`can_spare(server)` says whether the job could go on without it."""

    def __init__(
        self, run: Run, stragglers: "Stragglers", can_spare: Callable[[str], Awaitable[bool]]
    ) -> None:
        self._run = run
        self._stragglers = stragglers
        self._can_spare = can_spare
        #: The latest report on each worker, even if it has died since.
        self._health: dict[str, WorkerHealth] = {}
        self._latencies: deque[float] = deque(maxlen=25)  # of the scheduler's last few answers
        self._paused_at: dict[str, float] = {}

    async def alive(self, seconds: float) -> dict[str, WorkerHealth]:
        """The workers that are still in the cluster. `seconds` is the scheduler's timeout."""
        run = self._run
        try:
            found = pickle.loads(await within(seconds, run.ask_scheduler(ReadHealth())))
        except TimeoutError:
            raise RunFailed("the scheduler does not answer") from None
        alive = {}
        for name, worker in run.workers.items():
            if worker.address in found:
                alive[name] = found[worker.address]
        self._health.update(alive)
        return alive

    def with_memory_use(self, loss: ServerLost) -> ServerLost:
        """Add it to the reason if it was high: a nanny kills such a worker, and tells nobody."""
        last = self._health.get(loss.server)
        if last is None or last.memory <= NEARLY_FULL:
            return loss
        return ServerLost(loss.server, f"{loss.reason}, at {last.memory:.0%} of its memory limit")

    async def watch(self) -> NoReturn:
        """Raise ServerLost as soon as a server that the job needs should be given up."""
        run = self._run
        while True:
            due = run.stats.now() + POLL
            await asyncio.sleep(POLL)
            alive = await self.alive(run.settings.dead_after)
            self._latencies.append(run.stats.now() - due)
            self._find_dead(alive)
            needed = {server: alive[server] for server in run.needed}
            await self._find_paused(needed)
            slack = _heartbeat_slack(len(alive))
            silence = {server: health.silence - slack for server, health in alive.items()}
            run.silent = {name for name in run.servers if silence.get(name, inf) > OVERDUE}
            await self._find_late({server: silence[server] for server in needed})

    def _find_dead(self, alive: Mapping[str, WorkerHealth]) -> None:
        run = self._run
        for name in run.leases.keys() - {*run.needed}:
            if name not in alive or alive[name].silence > BRIEF_WAIT + len(alive) / 50:
                run.unresponsive.add(name)
        for server in run.servers:
            if server not in alive:
                if server in run.needed:
                    raise ServerLost(server, "died")
                run.note_loss(ServerLost(server, "died"))

    async def _find_paused(self, needed: Mapping[str, WorkerHealth]) -> None:
        settings = self._run.settings
        now = self._run.stats.now()
        paused = [server for server, health in needed.items() if health.is_paused]
        self._paused_at = {server: self._paused_at.get(server, now) for server in paused}
        for server, since in self._paused_at.items():
            hopeless = now - since > min(LONGEST_PAUSE, settings.dead_after)
            late = now - since > BRIEF_PAUSE and settings.patience < inf
            if hopeless or (late and await self._can_spare(server)):
                raise ServerLost(server, "was paused by Dask for lack of memory")

    async def _find_late(self, silence: Mapping[str, float]) -> None:
        for server, seconds in silence.items():
            if seconds > self._run.settings.dead_after:
                raise ServerLost(server, f"was silent for {seconds:.0f} s")
        self._stragglers.advance(self._run.stats.now())
        # A suspect may yet finish, so it is dropped only if the job can go on without it.
        for suspect in list(self._stragglers.suspects(silence, median(self._latencies))):
            if suspect.server in self._run.needed and await self._can_spare(suspect.server):
                raise suspect


def _heartbeat_slack(workers: int) -> float:
    """The seconds by which Dask's heartbeats are further apart in a cluster of this size."""
    seconds = workers / 100
    if workers > 10:
        seconds += 1
    return seconds


@dataclass
class _Timings:
    """Of one server's maps or reduces. An item is a map's round, or a reduce task's hash."""

    begun: set[int] = field(default_factory=set)
    spent: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    pending: set[int] = field(default_factory=set)
    #: The longest that each item has taken in any attempt: a repeat may find it all cached.
    took: dict[int, float] = field(default_factory=dict)
    delay: float = 0.0
    counted: int = 0  # the items below this are in `delay`
    slow_items: int = 0  # of those, how many in a row have added to it


class Stragglers:
    """Judges each essential server against the others that have mapped the same round.

    Whatever it takes beyond `patience` times their time adds to its delay, and quick rounds make up
    for that. It is late once the delay passes GRACE, or half of that after several slow rounds in a
    row. Reduces are timed too, but only to know how long a silence they can explain.
    """

    def __init__(self, plan: Plan, patience: float) -> None:
        self._patience = patience
        #: By phase and server.
        self._timings: dict[Phase, dict[str, _Timings]] = defaultdict(lambda: defaultdict(_Timings))
        self._now: float | None = None
        self.restart(plan)

    def restart(self, plan: Plan, optional: Collection[str] = ()) -> None:
        """Begin an attempt."""
        self._shares = mapped_shares(plan)
        self._judged = self._shares.keys() - set(optional)
        #: For each server, the other mappers of each of its batches.
        self._partners: dict[str, set[frozenset[str]]] = defaultdict(set)
        for batch in plan.batches:
            for name in batch.mappers:
                self._partners[name].add(frozenset(batch.mappers) - {name})
        for name, timings in list(self._timings["map"].items()):
            self._timings["map"][name] = _Timings(took=timings.took)
        for by_server in self._timings.values():
            for name in by_server.keys() - {server.name for server in plan.servers}:
                del by_server[name]

    def started(self, phase: Phase, server: str, item: int, now: float) -> None:
        self.advance(now)
        timings = self._timings[phase][server]
        timings.pending.add(item)
        timings.begun.add(item)

    def finished(self, phase: Phase, server: str, item: int, now: float) -> None:
        self.advance(now)
        timings = self._timings[phase][server]
        timings.pending.discard(item)
        timings.took[item] = max(timings.spent[item], timings.took.get(item, 0))

    def _is_busy(self, phase: Phase, server: str) -> bool:
        return server in self._timings[phase] and bool(self._timings[phase][server].pending)

    def advance(self, now: float) -> None:
        """Add the time to each server's oldest pending item, unless a reduce holds up a map."""
        elapsed = 0 if self._now is None else now - self._now
        self._now = now
        for phase, by_server in list(self._timings.items()):
            for name, timings in by_server.items():
                is_held_up = phase == "map" and self._is_busy("reduce", name)
                if timings.pending and not is_held_up:
                    timings.spent[min(timings.pending)] += elapsed

    def delayed(self) -> list[str]:
        """The servers that have taken longer to map than patience allows."""
        by_server = self._timings["map"]
        judged = [name for name in by_server if name in self._judged]
        return [name for name in judged if self._delay(name, by_server[name]) > 0]

    def suspects(self, silence: Mapping[str, float], latency: float = 0) -> Iterator[ServerLost]:
        """The servers that the job would finish sooner without.

        `latency` is how long the scheduler takes to answer. An overloaded cluster is erratic.
        """
        usual = max(median_low(silence.values() or [0]), latency)
        for name, seconds in silence.items():
            if seconds > HEARTBEATS + self._patience * max(self._fair_silence(name), usual, 1e-9):
                yield ServerLost(name, f"was silent for {seconds:.0f} s")
        for name in self.delayed():
            timings = self._timings["map"][name]
            grace = GRACE / 2 if timings.slow_items >= SLOW_IN_A_ROW else GRACE
            if timings.pending and self._delay(name, timings) > grace + 3 * latency:
                yield ServerLost(name, "was far slower to map than its peers")

    def _fair_silence(self, server: str) -> float:
        """For how long the server's task may stop its heartbeats, by holding the GIL."""
        if self._is_busy("reduce", server):
            reduces: list[float] = []
            for timings in self._timings["reduce"].values():
                reduces += timings.took.values()
            return max(reduces, default=inf)
        if self._is_busy("map", server):
            return inf  # a frozen one is found by its delay, once others have mapped the same
        return 0

    def _delay(self, server: str, timings: _Timings) -> float:
        """The delay of the finished items, which is added up only once, and of the current one."""
        current = min(timings.pending, default=max(timings.begun, default=-1) + 1)
        for item in range(timings.counted, current):
            excess = self._excess(server, timings, item)
            if excess is not None:
                timings.delay = max(timings.delay + excess, 0)
                timings.slow_items = timings.slow_items + 1 if excess > NOTICEABLE else 0
            timings.counted = item + 1
        if current not in timings.begun:
            return timings.delay
        excess = self._excess(server, timings, current)
        return 0 if excess is None else max(timings.delay + excess, 0)

    def _excess(self, server: str, timings: _Timings, item: int) -> float | None:
        """The seconds spent on the item beyond what patience allows, if that is known."""
        usual = self._usual(server, item) if item in timings.begun else None
        if usual is None:
            return None
        return timings.spent[item] - self._patience * max(usual, 1e-9)

    def _usual(self, server: str, item: int) -> float | None:
        """The time that the item should take, or None if too few others have finished it.

        It is their median, or more if a batch of the server's was slow for all its other mappers.
        """
        peers = []
        times = {}
        for name, timings in self._timings["map"].items():
            if name == server or name not in self._shares:
                continue
            if name in self._judged and item in timings.begun:
                peers.append(name)
            if item in timings.took:  # scaled up if the server has more to map
                times[name] = timings.took[item] * max(1, self._shares[server] / self._shares[name])
        finished = [times[name] for name in peers if name in times]
        if 2 * len(finished) < len(peers):
            return None
        usual = median(finished or [0])
        for partners in self._partners[server]:
            shown = [times[name] for name in partners if name in times]
            if not shown:
                return None  # nobody has shown that this batch can be mapped faster
            usual = max(usual, min(shown))
        return usual
