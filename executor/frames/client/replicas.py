"""Whether several workers may each compute a frame's partitions, and what that would take."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dask.task_spec import DataNode
from dask.typing import Key

from executor.frames import hook
from executor.frames.client import rewriting
from executor.frames.client.disks import Disks
from executor.frames.expressions import (
    CodedOutputs,
    FramePlacement,
    PlacedFrame,
    Recipes,
    ancestors,
)
from executor.frames.hook import Expr

#: Guesses, since optimising runs no task: bytes in memory for each byte of a file, and the share
#: of the rows that a filter and a partial aggregation each leave.
EXPANSION, FILTERED, AGGREGATED = 1.5, 0.5, 0.25
#: What a partition is taken to weigh if nothing shows its size.
PARTITION_BYTES = 32_000_000


class NotReplicable(Exception):
    """The message says why."""


class Partition(NamedTuple):
    size: int
    files: Sequence[str]
    #: For each partition of a placed frame that it reads, the keys of the copies.
    copies: Mapping[Key, Sequence[Key]]


def own_steps(frame: Expr) -> tuple[list[Expr], list[Expr]]:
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


def check_steps(
    frame: Expr,
    users: Mapping[str, Collection[str]],
    shuffle: Sequence[Expr],
    others: Sequence[Expr],
) -> None:
    """Raise NotReplicable for what the steps alone show.

    `shuffle` are the steps that are replaced, the last first, and `others` its other sides.
    """
    steps, _ = own_steps(frame)
    inside = {step._name for step in (*steps, *shuffle)}
    for step in steps:
        if isinstance(step, hook.SimpleShuffle | hook.HashJoinP2P | CodedOutputs):
            raise NotReplicable("it comes from another shuffle")
        if type(step) is hook.FromGraph:
            raise NotReplicable("it is held on the cluster, with one copy of each partition")
    sides = {other._name for other in others}
    for step in (*steps, *shuffle[1:]):
        is_shared = step._name in sides or not inside.issuperset(users[step._name])
        if is_shared and not isinstance(step, PlacedFrame):
            raise NotReplicable("other parts of the query use its steps, which run only once")


@dataclass
class Replicable:
    """A frame that has passed `check_steps`."""

    frame: Expr
    disks: Disks
    #: The steps that hold graphs of their own, such as those of `from_delayed`, in all the query.
    graphs: Sequence[Expr]

    def __post_init__(self) -> None:
        self.steps, self.tables = own_steps(self.frame)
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
        _ = self.partitions

    @cached_property
    def partitions(self) -> list[Partition]:
        """Raises NotReplicable for what only the tasks show."""
        graph = self.recipes.graph()
        sources = self._sources
        tables = {key for table in self.tables for key in table.__dask_keys__()}
        held = {key for step in self.placed for key in (*step.operand("layer"), *step._layer())}
        taken = self._keys_used_elsewhere()
        partitions = []
        for last in self.frame.__dask_keys__():
            keys = [key for key in ancestors(graph, last) if key not in tables]
            for key in keys:
                if key in held or isinstance(graph.get(key), DataNode):
                    continue
                if key not in graph:
                    raise NotReplicable("it is held on the cluster, with one copy of each part")
                if key in taken:
                    raise NotReplicable("some of its tasks have several users, and run only once")
                taken.add(key)
            partitions.append(_together([sources[key] for key in keys if key in sources]))
        return partitions

    @cached_property
    def _sources(self) -> dict[Key, Partition]:
        """The partitions of its readers and of its placed frames."""
        sources: dict[Key, Partition] = {}
        for placed in self.placed:
            for number, key in enumerate(placed.__dask_keys__()):
                copies = {key: placed.placement.copies[number]}
                sources[key] = Partition(placed.placement.sizes[number], (), copies)
        for step in self.steps:
            if read := self.disks.reads.get(step._name):
                readers = Counter(path for paths in read.paths for path in paths)
                for key, paths in zip(step.__dask_keys__(), read.paths, strict=True):
                    stored = sum(self.disks.files[path].size / readers[path] for path in paths)
                    sources[key] = Partition(int(stored * read.share * EXPANSION), paths, {})
        return sources

    def _keys_used_elsewhere(self) -> set[Key]:
        if not any(map(hook.has_own_graph, self.steps)):
            return set()
        own = {step._name for step in self.steps}
        return {key for step in self.graphs if step._name not in own for key in step._layer()}


def _together(sources: Sequence[Partition]) -> Partition:
    if not sources:
        return Partition(PARTITION_BYTES, (), {})
    return Partition(
        sum(source.size for source in sources),
        [path for source in sources for path in source.files],
        {key: copies for source in sources for key, copies in source.copies.items()},
    )


def _is_broadcast(step: Expr, source: Expr) -> bool:
    if isinstance(step, hook.BroadcastJoin):
        return bool(source._name == getattr(step, step.broadcast_side)._name)
    return isinstance(step, hook.Blockwise) and source.npartitions == 1 < step.npartitions
