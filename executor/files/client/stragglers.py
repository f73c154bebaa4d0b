"""Tell a straggler or a frozen server from one that has an honestly long task.

A server is judged only against others that have finished like work. Whatever it takes beyond
`patience` times their time is its debt, quick rounds pay debt off, and past GRACE it is late.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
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

    work: dict[int, float] = field(default_factory=dict)
    spent: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    pending: set[int] = field(default_factory=set)
    #: The longest that each item has taken in any attempt: a repeat may find it all cached.
    took: dict[int, float] = field(default_factory=dict)
    debt: float = 0.0
    settled: int = 0  # the items below this are in `debt`

    def mean(self) -> float:
        return sum(self.took.values()) / len(self.took)


class Stragglers:
    """Tracks are "map", "send" (from mapped until delivered everywhere) and "reduce"."""

    def __init__(self, plan: Plan, patience: float) -> None:
        self._patience = patience
        self._tracks: dict[str, dict[str, Track]] = defaultdict(lambda: defaultdict(Track))
        self._now: float | None = None
        self.restart(plan)

    def restart(self, plan: Plan) -> None:
        """Begin an attempt."""
        self._roles = {server.name: server.role for server in plan.servers}
        self._shares = mapped_shares(plan)
        self._reducers = {server.name for server in plan.servers if server.reduces}
        self._partners: dict[str, set[frozenset[str]]] = defaultdict(set)
        for batch in plan.batches:
            for name in batch.mappers:
                self._partners[name].add(frozenset(batch.mappers) - {name})
        self._tracks.pop("send", None)
        for name, track in list(self._tracks["map"].items()):
            self._tracks["map"][name] = Track(took=track.took)
        for tracks in self._tracks.values():
            for name in tracks.keys() - {server.name for server in plan.servers}:
                del tracks[name]

    def started(self, kind: str, server: str, item: int, now: float, work: float = 1) -> None:
        self.advance(now)
        track = self._tracks[kind][server]
        track.pending.add(item)
        track.work[item] = max(work, 1)

    def finished(self, kind: str, server: str, item: int, now: float) -> None:
        self.advance(now)
        track = self._tracks[kind][server]
        track.pending.discard(item)
        track.took[item] = max(track.spent[item], track.took.get(item, 0))

    def busy(self, kind: str, server: str) -> bool:
        return server in self._tracks[kind] and bool(self._tracks[kind][server].pending)

    def advance(self, now: float) -> None:
        """Charge the time to each track's oldest item, unless other work may be in its way."""
        elapsed, self._now = now - (now if self._now is None else self._now), now
        held_up = any(self._computing(name) for name in self._reducers)
        for kind, tracks in list(self._tracks.items()):
            for name, track in tracks.items():
                waits = {
                    "map": self.busy("reduce", name),
                    "send": held_up or self._computing(name),
                }
                if track.pending and not waits.get(kind):
                    track.spent[min(track.pending)] += elapsed

    def _computing(self, server: str) -> bool:
        return self.busy("map", server) or self.busy("reduce", server)

    def suspects(self, silence: Mapping[str, float], lag: float = 0) -> Iterator[ServerLost]:
        """The servers that the job would finish sooner without.

        `lag` is how long the scheduler takes to answer. On an overloaded cluster all are erratic.
        """
        usual = max(median_low(silence.values() or [0]), lag)
        for name, seconds in silence.items():
            if seconds > HEARTBEATS + self._patience * max(self._excuse(name), usual, 1e-9):
                yield ServerLost(name, f"was silent for {seconds:.0f} s")
        for kind in ("map", "send"):
            for name, track in list(self._tracks[kind].items()):
                if track.pending and self._debt(kind, name, track) > GRACE + 3 * lag:
                    yield ServerLost(name, f"was far slower to {kind} than its peers")

    def _excuse(self, server: str) -> float:
        """How long a task may fairly silence the server, by holding Python's lock."""
        if self.busy("reduce", server):
            tracks = self._tracks["reduce"].values()
            return max((t for track in tracks for t in track.took.values()), default=float("inf"))
        # A frozen mapper is caught by its debt, once others have mapped the same batches.
        return float("inf") if self.busy("map", server) else 0

    def _debt(self, kind: str, server: str, track: Track) -> float:
        debt, current = track.debt, min(track.pending)
        for item in range(track.settled, current + 1):
            if item in track.work:
                usual = self._usual(kind, server, item)
                if usual is not None:
                    debt = max(debt + track.spent[item] - self._patience * max(usual, 1e-9), 0)
                elif item == current:
                    return 0
            if item < current:
                track.debt, track.settled = debt, item + 1
        return debt

    def _usual(self, kind: str, server: str, item: int) -> float | None:
        """The time that others suggest for the item, or None if too few have finished it."""
        tracks = self._tracks[kind]
        if kind == "map":  # a server that maps nothing shows nothing about mapping
            tracks = {name: track for name, track in tracks.items() if self._shares[name]}
            if server not in tracks:
                return None
        peers = [
            name
            for name, track in tracks.items()
            if name != server and item in track.work and self._roles[name] == self._roles[server]
        ]
        done = {name for name, track in tracks.items() if item in track.took} - {server}
        ahead = done.intersection(peers)
        if 2 * len(ahead) < len(peers):
            return None
        if kind == "send":
            if not ahead:
                return None
            sizes = {name: tracks[name].work[item] for name in (server, *peers)}
            this_round = median(_scaled(tracks, item, ahead, sizes, server))
            # Rounds that share a link end together, so one of them may seem to have taken no time.
            return max(this_round, median(tracks[name].mean() for name in ahead))
        if not all(partners & done for partners in self._partners[server]):
            return None  # nobody has shown that its batches can be mapped faster
        times = list(_scaled(tracks, item, ahead, self._shares, server))
        quickest_holders = (
            min(_scaled(tracks, item, partners & done, self._shares, server))
            for partners in self._partners[server]
        )
        return max([median(times or [0]), *quickest_holders])


def _scaled(
    tracks: Mapping[str, Track],
    item: int,
    others: Iterable[str],
    sizes: Mapping[str, float],
    server: str,
) -> Iterator[float]:
    """The others' times, made longer where the server has more to do than they had."""
    for name in others:
        yield tracks[name].took[item] * max(1, sizes[server] / sizes[name])
