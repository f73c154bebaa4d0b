"""Tell an essential server that straggles or is frozen from one that has an honestly long task.

A server is judged only against others that have mapped the same round. Whatever it takes beyond
`patience` times their time is its debt, quick rounds pay debt off, and past GRACE it is late.
Optional servers are never judged, since nothing waits for them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median, median_low

from design import Plan
from executor.errors import ServerLost
from executor.files.client.sizing import mapped_shares

GRACE = 2.0  # seconds of debt that are put down to chance
HEARTBEATS = 3.0  # seconds of silence that a healthy worker may keep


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


class Stragglers:
    """Tracks are "map" and "reduce"."""

    def __init__(self, plan: Plan, patience: float) -> None:
        self._patience = patience
        self._tracks: dict[str, dict[str, Track]] = defaultdict(lambda: defaultdict(Track))
        self._now: float | None = None
        self.restart(plan)

    def restart(self, plan: Plan, optional: Collection[str] = ()) -> None:
        """Begin an attempt."""
        self._shares = mapped_shares(plan)
        self._judged = self._shares.keys() - set(optional)
        self._partners: dict[str, set[frozenset[str]]] = defaultdict(set)
        for batch in plan.batches:
            for name in batch.mappers:
                self._partners[name].add(frozenset(batch.mappers) - {name})
        for name, track in list(self._tracks["map"].items()):
            self._tracks["map"][name] = Track(took=track.took)
        for tracks in self._tracks.values():
            for name in tracks.keys() - {server.name for server in plan.servers}:
                del tracks[name]

    def started(self, kind: str, server: str, item: int, now: float) -> None:
        self.advance(now)
        track = self._tracks[kind][server]
        track.pending.add(item)
        track.begun.add(item)

    def finished(self, kind: str, server: str, item: int, now: float) -> None:
        self.advance(now)
        track = self._tracks[kind][server]
        track.pending.discard(item)
        track.took[item] = max(track.spent[item], track.took.get(item, 0))

    def busy(self, kind: str, server: str) -> bool:
        return server in self._tracks[kind] and bool(self._tracks[kind][server].pending)

    def advance(self, now: float) -> None:
        """Charge the time to each track's oldest item, unless a reduce is in a map's way."""
        elapsed = 0 if self._now is None else now - self._now
        self._now = now
        for kind, tracks in list(self._tracks.items()):
            for name, track in tracks.items():
                if track.pending and not (kind == "map" and self.busy("reduce", name)):
                    track.spent[min(track.pending)] += elapsed

    def in_debt(self, seconds: float = 0) -> list[str]:
        """The servers that have taken this much longer to map than patience allows."""
        tracks = self._tracks["map"]
        judged = [name for name in tracks if name in self._judged]
        return [name for name in judged if self._debt(name, tracks[name]) > seconds]

    def suspects(self, silence: Mapping[str, float], lag: float = 0) -> Iterator[ServerLost]:
        """The servers that the job would finish sooner without.

        `lag` is how long the scheduler takes to answer. On an overloaded cluster all are erratic.
        """
        usual = max(median_low(silence.values() or [0]), lag)
        for name, seconds in silence.items():
            if seconds > HEARTBEATS + self._patience * max(self._excuse(name), usual, 1e-9):
                yield ServerLost(name, f"was silent for {seconds:.0f} s")
        for name in self.in_debt(GRACE + 3 * lag):
            if self.busy("map", name):
                yield ServerLost(name, "was far slower to map than its peers")

    def _excuse(self, server: str) -> float:
        """How long a task may fairly silence the server, by holding Python's lock."""
        if self.busy("reduce", server):
            tracks = self._tracks["reduce"].values()
            return max((t for track in tracks for t in track.took.values()), default=float("inf"))
        # A frozen mapper is caught by its debt, once others have mapped the same batches.
        return float("inf") if self.busy("map", server) else 0

    def _debt(self, server: str, track: Track) -> float:
        debt = track.debt
        current = min(track.pending, default=max(track.begun, default=-1) + 1)
        for item in range(track.settled, current + 1):
            if item in track.begun:
                usual = self._usual(server, item)
                if usual is not None:
                    debt = max(debt + track.spent[item] - self._patience * max(usual, 1e-9), 0)
                elif item == current:
                    return 0
            if item < current:
                track.debt = debt
                track.settled = item + 1
        return debt

    def _usual(self, server: str, item: int) -> float | None:
        """The time that others suggest for the item, or None if too few have finished it."""
        tracks = self._tracks["map"]
        others = [name for name in tracks if name != server and name in self._shares]
        peers = {name for name in others if name in self._judged and item in tracks[name].begun}
        # Their times are made longer where the server has more to map than they had.
        times = {
            name: tracks[name].took[item] * max(1, self._shares[server] / self._shares[name])
            for name in others
            if item in tracks[name].took
        }
        ahead = [times[name] for name in peers if name in times]
        if 2 * len(ahead) < len(peers):
            return None
        usual = median(ahead or [0])
        for partners in self._partners[server]:
            shown = [times[name] for name in partners if name in times]
            if not shown:
                return None  # nobody has shown that this batch can be mapped faster
            usual = max(usual, min(shown))
        return usual
