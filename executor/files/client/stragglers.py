"""Tell an essential server that straggles or is frozen from one that has an honestly long task.

A server is judged only against others that have mapped the same round. Whatever it takes beyond
`patience` times their time is its debt, quick rounds pay debt off, and past GRACE it is late.
Half of that is enough if it has been slow in several rounds running, which chance is not.
Optional servers are never judged, since nothing waits for them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from statistics import median, median_low
from typing import Literal

from design import Plan
from executor.errors import ServerLost
from executor.files.client.sizing import mapped_shares

GRACE = 2.0  # seconds of debt that are put down to chance
SEVERAL = 2  # rounds, before the one that it is at
NOTICEABLE = 0.1  # seconds of debt that make a round slow
HEARTBEATS = 3.0  # seconds of silence that a healthy worker may keep

Phase = Literal["map", "reduce"]


@dataclass
class Track:
    """One server's progress through one kind of work, an item at a time."""

    begun: set[int] = field(default_factory=set)
    spent: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    pending: set[int] = field(default_factory=set)
    #: The longest that each item has taken in any attempt: a repeat may find it all cached.
    took: dict[int, float] = field(default_factory=dict)
    debt: float = 0.0
    settled: int = 0  # the items below this are in `debt`
    slow_items: int = 0  # of those, how many in a row have added to it


class Stragglers:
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
