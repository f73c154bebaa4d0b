"""Which workers could compute each partition of a shuffle's input.

A plan has several workers compute one partition. Each must then have the files that it is made
from, or a copy of a placed frame's partition, and its steps must be safe to run more than once.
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
from executor.frames.client import rewriting
from executor.frames.expressions import (
    CodedOutputs,
    FramePlacement,
    Gate,
    PlacedFrame,
    ReadWhereHeld,
    Recipes,
    ancestors,
)
from executor.frames.hook import Expr
from executor.planning.survey import HeldFile, locate
from executor.settings import Settings

#: Guesses, since optimising runs no task: bytes in memory for each byte of a file, and the share
#: of the rows that a filter and a partial aggregation each leave.
EXPANSION, FILTERED, AGGREGATED = 1.5, 0.5, 0.25
#: What a partition is taken to weigh if nothing shows its size.
PARTITION_BYTES = 32_000_000


class NoPlan(Exception):
    """Each partition is to be computed once, and each row sent once. The message says why."""


# Files


@dataclass(frozen=True)
class Disks:
    """Which workers have the files that a query reads."""

    #: By the name of each step that reads local files.
    reads: Mapping[str, hook.Read] = field(default_factory=dict)
    files: Mapping[str, HeldFile] = field(default_factory=dict)
    workers: frozenset[str] = frozenset()

    @cached_property
    def private(self) -> dict[str, int]:
        """The sizes of the files that some workers have and others lack."""
        partly = range(1, len(self.workers))
        return {path: file.size for path, file in self.files.items() if len(file.holders) in partly}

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

        def pinned(step: Expr, rebuilt: Expr) -> Expr:
            paths = self.reads[step._name].paths if step._name in self.reads else []
            files = list(map(self.private_among, paths))
            if not any(files):
                return rebuilt
            holders = [sorted(self.holders(some)) for some in files]
            token = tokenize(step._name, holders)
            return ReadWhereHeld(token, (step,), files, Gate(token, holders))

        return rewriting.rewritten(query, pinned) if self.private else query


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


def _reads(query: Expr) -> dict[str, hook.Read]:
    reads = {step._name: hook.local_read(step) for step in rewriting.steps(query)}
    return {name: read for name, read in reads.items() if read}


# Steps


class PartitionSources(NamedTuple):
    """What one partition is made from."""

    size: int
    files: Sequence[str]
    #: For each partition of a placed frame that it reads, the keys of the copies.
    copies: Mapping[Key, Sequence[Key]]


class OriginalSide(NamedTuple):
    """One side of a shuffle as Dask had it, before we changed any step."""

    frame: Expr
    #: The steps that ours replace: the shuffle, and then any that only prepares for it.
    replaced: Sequence[Expr]


def check_steps(
    side: OriginalSide, other_sides: Sequence[OriginalSide], users: Mapping[str, Collection[str]]
) -> None:
    """Raise NoPlan for what the steps alone show. `users` are those of each step in the query."""
    steps, _ = _own_steps(side.frame)
    for step in steps:
        if isinstance(step, hook.SimpleShuffle | hook.HashJoinP2P | CodedOutputs):
            raise NoPlan("it comes from another shuffle")
        if type(step) is hook.FromGraph:
            raise NoPlan("it is held on the cluster, with one copy of each partition")
    inside = {step._name for step in (*steps, *side.replaced)}
    other_frames = {other.frame._name for other in other_sides}
    for step in (*steps, *side.replaced[1:]):
        is_shared = step._name in other_frames or not inside.issuperset(users[step._name])
        if is_shared and not isinstance(step, PlacedFrame):
            raise NoPlan("other parts of the query use its steps, which run only once")


@dataclass
class ShuffleInput:
    """A frame that has passed `check_steps`."""

    frame: Expr
    disks: Disks
    #: The steps that hold graphs of their own, such as those of `from_delayed`, in all the query.
    graphs: Sequence[Expr]

    def __post_init__(self) -> None:
        self.steps, self.tables = _own_steps(self.frame)
        self.recipes = Recipes(self.steps, [table._name for table in self.tables])
        self.placed = [step for step in self.steps if isinstance(step, PlacedFrame)]

    @property
    def placements(self) -> list[FramePlacement]:
        return [step.placement for step in self.placed]

    def is_local(self) -> bool:
        """Whether all its data is known to be on the workers' own disks, or in their memory."""
        for step in self.steps:
            if not step.dependencies() and not isinstance(step, PlacedFrame):
                read = self.disks.reads.get(step._name)
                if read is None or not all(map(self.disks.are_own, read.paths)):
                    return False
        return True

    def size(self) -> int:
        """A guess at the bytes that it reads."""
        return sum(source.size for source in self._sources.values())

    def value_ratio(self) -> float:
        """A guess at the bytes that are shuffled, for each byte of its partitions."""
        ratio = 1.0
        for step in self.steps:
            if isinstance(step, hook.Filter):
                ratio *= FILTERED
            elif isinstance(step, hook.Chunk):
                ratio *= AGGREGATED
        return ratio

    def check_tasks(self) -> None:
        """Raise NoPlan for what only the tasks show."""
        _ = self.partitions

    @cached_property
    def partitions(self) -> list[PartitionSources]:
        graph = self.recipes.graph()
        sources = self._sources
        tables: set[Key] = set()
        for table in self.tables:
            tables.update(table.__dask_keys__())
        held: set[Key] = set()
        for placed in self.placed:
            held.update(placed.operand("layer"), placed._layer())
        taken = self._keys_used_elsewhere()
        partitions = []
        for last in self.frame.__dask_keys__():
            keys = [key for key in ancestors(graph, last) if key not in tables]
            for key in keys:
                if key in held or isinstance(graph.get(key), DataNode):
                    continue
                if key not in graph:
                    raise NoPlan("it is held on the cluster, with one copy of each part")
                if key in taken:
                    raise NoPlan("some of its tasks have several users, and run only once")
                taken.add(key)
            partitions.append(_together([sources[key] for key in keys if key in sources]))
        return partitions

    @cached_property
    def _sources(self) -> dict[Key, PartitionSources]:
        """The partitions of its readers and of its placed frames."""
        sources: dict[Key, PartitionSources] = {}
        for placed in self.placed:
            for number, key in enumerate(placed.__dask_keys__()):
                copies = {key: placed.placement.copies[number]}
                sources[key] = PartitionSources(placed.placement.sizes[number], (), copies)
        for step in self.steps:
            if read := self.disks.reads.get(step._name):
                readers = Counter(chain(*read.paths))
                for key, paths in zip(step.__dask_keys__(), read.paths, strict=True):
                    stored = sum(self.disks.files[path].size / readers[path] for path in paths)
                    sources[key] = PartitionSources(int(stored * read.share * EXPANSION), paths, {})
        return sources

    def _keys_used_elsewhere(self) -> set[Key]:
        if not any(map(hook.has_own_graph, self.steps)):
            return set()
        own = {step._name for step in self.steps}
        keys: set[Key] = set()
        for step in self.graphs:
            if step._name not in own:
                keys.update(step._layer())
        return keys


def _own_steps(frame: Expr) -> tuple[list[Expr], list[Expr]]:
    """The steps that make a frame's partitions, and the small tables that all of them use."""
    steps: dict[str, Expr] = {}
    tables: dict[str, Expr] = {}
    stack = [frame]
    while stack:
        step = rewriting.unfused(stack.pop())
        if step._name not in steps:
            steps[step._name] = step
            for source in step.dependencies():
                if _is_broadcast(step, source):
                    tables[source._name] = source
                else:
                    stack.append(source)
    return list(steps.values()), list(tables.values())


def _together(sources: Sequence[PartitionSources]) -> PartitionSources:
    if not sources:
        return PartitionSources(PARTITION_BYTES, (), {})
    files: list[str] = []
    copies: dict[Key, Sequence[Key]] = {}
    for source in sources:
        files += source.files
        copies.update(source.copies)
    return PartitionSources(sum(source.size for source in sources), files, copies)


def _is_broadcast(step: Expr, source: Expr) -> bool:
    if isinstance(step, hook.BroadcastJoin):
        return bool(source._name == getattr(step, step.broadcast_side)._name)
    return isinstance(step, hook.Blockwise) and source.npartitions == 1 < step.npartitions
