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
from executor.files.client.layout import mapped_shares
from executor.files.client.state import BRIEF_WAIT, Run
from executor.files.protocol import ReadVitals, Vitals
from executor.waiting import within

POLL = 0.2  # seconds between looks at the workers
BRIEF_PAUSE = 3.0  # seconds for which a worker may be paused, if the job can go on without it
LONGEST_PAUSE = 15.0  # and if it cannot
OVERDUE = 1.5  # seconds of silence after which a server is not counted on to send
NEARLY_FULL = 0.7  # of a worker's memory limit

GRACE = 2.0  # seconds of debt that are put down to chance
SEVERAL = 2  # rounds, before the one that it is at
NOTICEABLE = 0.1  # seconds of debt that make a round slow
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
        #: The latest of each worker that is in the cluster, or was.
        self._vitals: dict[str, Vitals] = {}
        self._lags: deque[float] = deque(maxlen=25)  # how late the last few looks were answered
        self._paused_at: dict[str, float] = {}

    async def alive(self, seconds: float) -> dict[str, Vitals]:
        """The vitals of those still in the cluster. The scheduler has so long to answer."""
        run = self._run
        try:
            found = pickle.loads(await within(seconds, run.ask_scheduler(ReadVitals())))
        except TimeoutError:
            raise RunFailed("the scheduler does not answer") from None
        alive = {}
        for name, worker in run.workers.items():
            if worker.address in found:
                alive[name] = found[worker.address]
        self._vitals.update(alive)
        return alive

    def explained(self, loss: ServerLost) -> ServerLost:
        """A nanny kills a worker that passes its memory limit, and tells nobody why."""
        last = self._vitals.get(loss.server)
        if last is None or last.memory <= NEARLY_FULL:
            return loss
        return ServerLost(loss.server, f"{loss.reason}, at {last.memory:.0%} of its memory limit")

    async def patrol(self) -> NoReturn:
        """Raise ServerLost as soon as a server that the job needs should be given up."""
        run = self._run
        while True:
            due = run.journal.now() + POLL
            await asyncio.sleep(POLL)
            alive = await self.alive(run.settings.dead_after)
            self._lags.append(run.journal.now() - due)
            self._find_dead(alive)
            needed = {server: alive[server] for server in run.needed}
            await self._find_paused(needed)
            slack = _heartbeat_slack(len(alive))
            silence = {server: vitals.silence - slack for server, vitals in alive.items()}
            run.unheard = {name for name in run.servers if silence.get(name, inf) > OVERDUE}
            await self._find_late({server: silence[server] for server in needed})

    def _find_dead(self, alive: Mapping[str, Vitals]) -> None:
        run = self._run
        for name in run.leases.keys() - {*run.needed}:
            if name not in alive or alive[name].silence > BRIEF_WAIT + len(alive) / 50:
                run.absent.add(name)
        for server in run.servers:
            if server not in alive:
                if server in run.needed:
                    raise ServerLost(server, "died")
                run.note_loss(ServerLost(server, "died"))

    async def _find_paused(self, needed: Mapping[str, Vitals]) -> None:
        settings = self._run.settings
        now = self._run.journal.now()
        stalled = [server for server, vitals in needed.items() if vitals.stalled]
        self._paused_at = {server: self._paused_at.get(server, now) for server in stalled}
        for server, since in self._paused_at.items():
            hopeless = now - since > min(LONGEST_PAUSE, settings.dead_after)
            late = now - since > BRIEF_PAUSE and settings.patience < inf
            if hopeless or (late and await self._can_spare(server)):
                raise ServerLost(server, "was paused by Dask for lack of memory")

    async def _find_late(self, silence: Mapping[str, float]) -> None:
        for server, seconds in silence.items():
            if seconds > self._run.settings.dead_after:
                raise ServerLost(server, f"was silent for {seconds:.0f} s")
        self._stragglers.advance(self._run.journal.now())
        # A suspect may yet finish, so it is dropped only if the job can go on without it.
        for suspect in list(self._stragglers.suspects(silence, median(self._lags))):
            if suspect.server in self._run.needed and await self._can_spare(suspect.server):
                raise suspect


def _heartbeat_slack(workers: int) -> float:
    """The seconds by which Dask's heartbeats are further apart in a cluster of this size."""
    seconds = workers / 100
    if workers > 10:
        seconds += 1
    return seconds


@dataclass
class Track:
    """One server's progress through its maps or its reduces. An item is a round, or a task."""

    begun: set[int] = field(default_factory=set)
    spent: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    pending: set[int] = field(default_factory=set)
    #: The longest that each item has taken in any attempt: a repeat may find it all cached.
    took: dict[int, float] = field(default_factory=dict)
    debt: float = 0.0
    settled: int = 0  # the items below this are in `debt`
    slow_items: int = 0  # of those, how many in a row have added to it


class Stragglers:
    """Judges each essential server against the others that have mapped the same round.

    Whatever it takes beyond `patience` times their time is its *debt*, which quick rounds pay off.
    With more debt than GRACE it is late. Half of that is enough if it has been slow in several
    rounds running, which chance is not. Reduces are timed too, but only to excuse silence.
    """

    def __init__(self, plan: Plan, patience: float) -> None:
        self._patience = patience
        #: By phase and server.
        self._tracks: dict[Phase, dict[str, Track]] = defaultdict(lambda: defaultdict(Track))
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
        for name, track in list(self._tracks["map"].items()):
            self._tracks["map"][name] = Track(took=track.took)
        for tracks in self._tracks.values():
            for name in tracks.keys() - {server.name for server in plan.servers}:
                del tracks[name]

    def started(self, phase: Phase, server: str, item: int, now: float) -> None:
        self.advance(now)
        track = self._tracks[phase][server]
        track.pending.add(item)
        track.begun.add(item)

    def finished(self, phase: Phase, server: str, item: int, now: float) -> None:
        self.advance(now)
        track = self._tracks[phase][server]
        track.pending.discard(item)
        track.took[item] = max(track.spent[item], track.took.get(item, 0))

    def _is_busy(self, phase: Phase, server: str) -> bool:
        return server in self._tracks[phase] and bool(self._tracks[phase][server].pending)

    def advance(self, now: float) -> None:
        """Charge the time to each track's oldest item, unless a reduce is in a map's way."""
        elapsed = 0 if self._now is None else now - self._now
        self._now = now
        for phase, tracks in list(self._tracks.items()):
            for name, track in tracks.items():
                is_held_up = phase == "map" and self._is_busy("reduce", name)
                if track.pending and not is_held_up:
                    track.spent[min(track.pending)] += elapsed

    def in_debt(self) -> list[str]:
        """The servers that have taken longer to map than patience allows."""
        tracks = self._tracks["map"]
        judged = [name for name in tracks if name in self._judged]
        return [name for name in judged if self._debt(name, tracks[name]) > 0]

    def suspects(self, silence: Mapping[str, float], lag: float = 0) -> Iterator[ServerLost]:
        """The servers that the job would finish sooner without.

        `lag` is how long the scheduler takes to answer. On an overloaded cluster all are erratic.
        """
        usual = max(median_low(silence.values() or [0]), lag)
        for name, seconds in silence.items():
            if seconds > HEARTBEATS + self._patience * max(self._excuse(name), usual, 1e-9):
                yield ServerLost(name, f"was silent for {seconds:.0f} s")
        for name in self.in_debt():
            track = self._tracks["map"][name]
            grace = GRACE / 2 if track.slow_items >= SEVERAL else GRACE
            if track.pending and self._debt(name, track) > grace + 3 * lag:
                yield ServerLost(name, "was far slower to map than its peers")

    def _excuse(self, server: str) -> float:
        """How long a task may fairly silence the server, by holding Python's lock."""
        if self._is_busy("reduce", server):
            reduces: list[float] = []
            for track in self._tracks["reduce"].values():
                reduces += track.took.values()
            return max(reduces, default=inf)
        if self._is_busy("map", server):
            return inf  # if it is frozen, its debt shows that once others have mapped the same
        return 0

    def _debt(self, server: str, track: Track) -> float:
        """With the item that it is at. The debt of earlier ones is settled, and kept."""
        current = min(track.pending, default=max(track.begun, default=-1) + 1)
        for item in range(track.settled, current):
            excess = self._excess(server, track, item)
            if excess is not None:
                track.debt = max(track.debt + excess, 0)
                track.slow_items = track.slow_items + 1 if excess > NOTICEABLE else 0
            track.settled = item + 1
        if current not in track.begun:
            return track.debt
        excess = self._excess(server, track, current)
        return 0 if excess is None else max(track.debt + excess, 0)

    def _excess(self, server: str, track: Track, item: int) -> float | None:
        """The seconds spent on the item beyond what patience allows, if that is known."""
        usual = self._usual(server, item) if item in track.begun else None
        if usual is None:
            return None
        return track.spent[item] - self._patience * max(usual, 1e-9)

    def _usual(self, server: str, item: int) -> float | None:
        """The time that others suggest for the item, or None if too few have finished it."""
        peers = []
        times = {}
        for name, track in self._tracks["map"].items():
            if name == server or name not in self._shares:
                continue
            if name in self._judged and item in track.begun:
                peers.append(name)
            if item in track.took:  # it is made longer if the server has more to map
                times[name] = track.took[item] * max(1, self._shares[server] / self._shares[name])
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
