"""Which workers could compute each partition of a shuffle's input.

A plan has several workers compute one partition. Each must then have the files that it is made
from, or a copy of a placed frame's partition, and no other part of the query may share its tasks.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from dask.task_spec import DataNode
from dask.tokenize import tokenize
from dask.typing import Key
from distributed import Client

from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import traversal
from executor.frames.expressions import (
    CodedOutputs,
    FramePlacement,
    Pin,
    PlacedFrame,
    ReadWhereHeld,
    Subquery,
    ancestors,
)
from executor.frames.hook import Expr
from executor.frames.worker.routing import Routing
from executor.planning.survey import HeldFile, locate
from executor.settings import Settings

# Guesses, since optimising runs no task.
EXPANSION = 1.5  # bytes in memory for each byte of a file
FILTERED = 0.5  # the share of the rows that a filter leaves
AGGREGATED = 0.25  # and that a partial aggregation leaves
PARTITION_BYTES = 32_000_000  # if nothing shows a partition's size


class NoPlan(Exception):
    """Each partition is to be computed once, and each row sent once. The message says why."""


# Files


@dataclass(frozen=True)
class Disks:
    """Which workers have the files that a query reads."""

    #: By the name of each expression that reads local files.
    reads: Mapping[str, hook.LocalRead] = field(default_factory=dict)
    files: Mapping[str, HeldFile] = field(default_factory=dict)
    workers: frozenset[str] = frozenset()

    @cached_property
    def private(self) -> dict[str, int]:
        """The sizes of the files that some workers have and others lack."""
        sizes = {}
        for path, file in self.files.items():
            if 0 < len(file.holders) < len(self.workers):
                sizes[path] = file.size
        return sizes

    def private_among(self, paths: Iterable[str]) -> dict[str, int]:
        return {path: self.private[path] for path in paths if path in self.private}

    def holders(self, paths: Iterable[str]) -> frozenset[str]:
        """The addresses of the workers that can read all these files."""
        holders = self.workers
        for path in paths:
            holders &= {worker.address for worker in self.files[path].holders}
        return holders

    def are_own(self, paths: Iterable[str]) -> bool:
        """Whether the files are on their holders' own disks, and not on a network mount."""
        for path in paths:
            if not all(copy.own_disk for copy in self.files[path].holders.values()):
                return False
        return True

    def read_where_held(self, query: Expr) -> Expr:
        """The query, with each private file read by a worker that has it."""

        def pinned(expr: Expr, rebuilt: Expr) -> Expr:
            if expr._name not in self.reads:
                return rebuilt
            files = list(map(self.private_among, self.reads[expr._name].paths))
            if not any(files):
                return rebuilt
            holders = [sorted(self.holders(some)) for some in files]
            token = tokenize(expr._name, holders)
            return ReadWhereHeld(token, (expr,), files, Pin(token, holders))

        return traversal.rewritten(query, pinned) if self.private else query


def optimised(client: Client, settings: Settings, query: Expr) -> tuple[Expr, Disks]:
    """Dask's optimised query, and which workers have its files."""
    tuned = hook.physical(query)
    reads = _reads(tuned)
    if not reads or client.asynchronous:  # this may be its event loop, which must not wait
        return tuned, Disks()
    paths: list[str] = []
    for read in reads.values():
        paths += chain(*read.paths)
    found = on_loop(client, locate(client, list(dict.fromkeys(paths)), settings.dead_after))
    disks = Disks(reads, found.files, frozenset(worker.address for worker in found.workers))
    if not disks.private:
        return tuned, disks
    # Dask joins small files in one partition, though no one worker may have them all.
    apart = hook.physical(query, join_files=False)
    return apart, Disks(_reads(apart), disks.files, disks.workers)


def _reads(query: Expr) -> dict[str, hook.LocalRead]:
    reads = {expr._name: hook.local_read(expr) for expr in traversal.walk(query)}
    return {name: read for name, read in reads.items() if read}


# Expressions


class PartitionSources(NamedTuple):
    """What one partition is made from."""

    size: int
    files: Sequence[str]
    #: For each partition of a placed frame that it reads, the keys of the copies.
    copies: Mapping[Key, Sequence[Key]]


class Side(NamedTuple):
    """What is shuffled. A join has two."""

    frame: Expr
    routing: Routing
    #: The frame as Dask had it, before the shuffles that lead to it were replaced.
    original: Expr
    #: Dask's expressions that ours replace: the shuffle, and then any that only prepares for it.
    replaced: Sequence[Expr] = ()


def check_exprs(
    side: Side, other_sides: Sequence[Side], dependents: Mapping[str, Collection[str]]
) -> None:
    """Raise NoPlan if the side's expressions show that they may run only once."""
    exprs, _ = _exprs_and_broadcasts(side.original)
    for expr in exprs:
        if isinstance(expr, hook.SimpleShuffle | hook.HashJoinP2P | CodedOutputs):
            raise NoPlan("it comes from another shuffle")
        if type(expr) is hook.FromGraph:
            raise NoPlan("it is held on the cluster, with one copy of each partition")
    inside = {expr._name for expr in (*exprs, *side.replaced)}
    other_frames = {other.original._name for other in other_sides}
    for expr in (*exprs, *side.replaced[1:]):
        is_shared = expr._name in other_frames or not inside.issuperset(dependents[expr._name])
        if is_shared and not isinstance(expr, PlacedFrame):
            raise NoPlan("other parts of the query use its steps, which run only once")


class ShuffleInput:
    """The frame of a side that has passed `check_exprs`, and what it is made from.

    `graphs` are those expressions of the whole query for which `hook.has_own_graph` holds.
    """

    def __init__(self, frame: Expr, disks: Disks, graphs: Sequence[Expr]) -> None:
        self.frame = frame
        self.disks = disks
        self._graphs = graphs
        self._exprs, self.broadcasts = _exprs_and_broadcasts(frame)
        self.subquery = Subquery(self._exprs, [broadcast._name for broadcast in self.broadcasts])
        self._placed = [expr for expr in self._exprs if isinstance(expr, PlacedFrame)]
        self.placements: list[FramePlacement] = [placed.placement for placed in self._placed]

    def is_local(self) -> bool:
        """Whether all its data is known to be on the workers' own disks, or in their memory."""
        for expr in self._exprs:
            if not expr.dependencies() and not isinstance(expr, PlacedFrame):
                read = self.disks.reads.get(expr._name)
                if read is None or not all(map(self.disks.are_own, read.paths)):
                    return False
        return True

    def size(self) -> int:
        """A guess at the bytes that it reads."""
        return sum(source.size for source in self._sources.values())

    def value_ratio(self) -> float:
        """A guess at the bytes that are shuffled, for each byte of its partitions."""
        ratio = 1.0
        for expr in self._exprs:
            if isinstance(expr, hook.Filter):
                ratio *= FILTERED
            elif isinstance(expr, hook.Chunk):
                ratio *= AGGREGATED
        return ratio

    @cached_property
    def partitions(self) -> list[PartitionSources]:
        """Raises NoPlan unless each task serves just one of them."""
        graph = self.subquery.graph()
        sources = self._sources
        broadcast_keys: set[Key] = set()
        for broadcast in self.broadcasts:
            broadcast_keys.update(broadcast.__dask_keys__())
        placed_keys: set[Key] = set()
        for placed in self._placed:
            placed_keys.update(placed.operand("layer"), placed._layer())
        used = self._keys_used_elsewhere()
        partitions = []
        for last in self.frame.__dask_keys__():
            keys = [key for key in ancestors(graph, last) if key not in broadcast_keys]
            for key in keys:
                if key in placed_keys or isinstance(graph.get(key), DataNode):
                    continue
                if key not in graph:
                    raise NoPlan("it is held on the cluster, with one copy of each part")
                if key in used:
                    raise NoPlan("some of its tasks have several users, and run only once")
                used.add(key)
            partitions.append(_together([sources[key] for key in keys if key in sources]))
        return partitions

    @cached_property
    def _sources(self) -> dict[Key, PartitionSources]:
        """The partitions of its readers and of its placed frames."""
        sources: dict[Key, PartitionSources] = {}
        for placed in self._placed:
            for number, key in enumerate(placed.__dask_keys__()):
                copies = {key: placed.placement.copies[number]}
                sources[key] = PartitionSources(placed.placement.sizes[number], (), copies)
        for expr in self._exprs:
            if read := self.disks.reads.get(expr._name):
                readers = Counter(chain(*read.paths))
                for key, paths in zip(expr.__dask_keys__(), read.paths, strict=True):
                    stored = sum(self.disks.files[path].size / readers[path] for path in paths)
                    sources[key] = PartitionSources(int(stored * read.share * EXPANSION), paths, {})
        return sources

    def _keys_used_elsewhere(self) -> set[Key]:
        if not any(map(hook.has_own_graph, self._exprs)):
            return set()
        own = {expr._name for expr in self._exprs}
        keys: set[Key] = set()
        for expr in self._graphs:
            if expr._name not in own:
                keys.update(expr._layer())
        return keys


def _exprs_and_broadcasts(frame: Expr) -> tuple[list[Expr], list[Expr]]:
    """The expressions that make a frame's partitions, and the small frames broadcast to them."""
    exprs: dict[str, Expr] = {}
    broadcasts: dict[str, Expr] = {}
    stack = [frame]
    while stack:
        expr = traversal.unfused(stack.pop())
        if expr._name not in exprs:
            exprs[expr._name] = expr
            for dependency in expr.dependencies():
                if _is_broadcast(expr, dependency):
                    broadcasts[dependency._name] = dependency
                else:
                    stack.append(dependency)
    return list(exprs.values()), list(broadcasts.values())


def _together(sources: Sequence[PartitionSources]) -> PartitionSources:
    if not sources:
        return PartitionSources(PARTITION_BYTES, (), {})
    files: list[str] = []
    copies: dict[Key, Sequence[Key]] = {}
    for source in sources:
        files += source.files
        copies.update(source.copies)
    return PartitionSources(sum(source.size for source in sources), files, copies)


def _is_broadcast(expr: Expr, dependency: Expr) -> bool:
    if isinstance(expr, hook.BroadcastJoin):
        return bool(dependency._name == getattr(expr, expr.broadcast_side)._name)
    return isinstance(expr, hook.Blockwise) and dependency.npartitions == 1 < expr.npartitions
