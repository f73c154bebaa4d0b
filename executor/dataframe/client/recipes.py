"""Cut a frame's graph into a recipe for each partition, which any mapper can follow alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from executor.dataframe import hook
from executor.dataframe.expressions import Outputs, Placed, ReadWhereHeld, Reported, Start
from executor.dataframe.protocol import Placement, Recipe, Routing
from executor.dataframe.worker.copies import read_copy

#: How many partitions may read the same data: `map_overlap` makes it 3.
MOST_REREADS = 3
_SHUFFLES = hook.SimpleShuffle, hook.HashJoinP2P, Outputs, Reported
_AFTER_SHUFFLE = "it comes from another shuffle"


class NotMappable(Exception):
    """Several workers cannot each compute the frame's partitions. The message says why."""


@dataclass(frozen=True)
class Partition:
    recipe: Recipe
    #: The files that it reads from the worker's own file system.
    files: tuple[str, ...]
    #: Whether it reads any over the network.
    remote: bool
    #: The partitions of placed frames that it reads.
    placed: tuple[tuple[Placement, int], ...]


@dataclass(frozen=True)
class MappedInput:
    """An input of a shuffle whose mappers compute it."""

    routing: Routing
    partitions: list[Partition]


class Cutter:
    """Raises NotMappable. A small table that every partition needs is left for Dask to compute."""

    def __init__(self, frame: Any) -> None:
        self.tables: dict[str, Any] = {}
        #: The token of each placed frame among the sources.
        self.held: list[Any] = []
        self._frame = frame
        self._graph: dict[Key, Any] = {}
        self._placed: dict[Key, tuple[Placement, int]] = {}
        for step in self._steps():
            self._graph.update(self._layer(step))
        self._table_keys = {key for table in self.tables.values() for key in table.__dask_keys__()}
        self._graph = hook.convert_legacy_graph(self._graph, {*self._graph, *self._table_keys})
        self._needs = self._split()

    def partitions(self) -> list[Partition]:
        return [self._partition(key, needs) for key, needs in self._needs.items()]

    def _steps(self) -> Iterator[Any]:
        stack, seen = [self._frame], set()
        while stack:
            step = stack.pop()
            if step._name in seen:
                continue
            seen.add(step._name)
            if isinstance(step, _SHUFFLES):
                raise NotMappable(_AFTER_SHUFFLE)
            yield step
            for source in step.dependencies():
                if _is_broadcast(step, source):
                    self.tables[source._name] = source
                else:
                    stack.append(source)

    def _layer(self, step: Any) -> dict[Key, Any]:
        if isinstance(step, ReadWhereHeld):
            return {key: step.plain_task(key, n) for n, key in enumerate(step.__dask_keys__())}
        if not isinstance(step, Placed):
            return dict(step._layer())
        placement, layer = step.placement, {}
        self.held.append(step.operand("layer")[placement.token])
        for number, key in enumerate(step.__dask_keys__()):
            layer[key] = Task(key, read_copy, placement.copies[number])
            self._placed[key] = placement, number
        return layer

    def _split(self) -> dict[Key, set[Key]]:
        """For each partition, the keys of all the tasks that lead to it."""
        sources = {key for key, task in self._graph.items() if _is_source(task)}
        allowed = MOST_REREADS * max(len(sources), self._frame.npartitions)
        needs = {}
        for key in self._frame.__dask_keys__():
            needs[key] = self._ancestors(key)
            allowed -= len(needs[key] & sources)
            if allowed < 0:
                raise NotMappable("each of its partitions depends on many others")
        return needs

    def _ancestors(self, key: Key) -> set[Key]:
        stack, found = [key], {key}
        while stack:
            key = stack.pop()
            if key in self._table_keys:
                continue
            task = self._graph.get(key)
            if task is None or isinstance(task, TaskRef) or key in task.dependencies:
                raise NotMappable("it is held on the cluster, with one copy of each partition")
            name = key[0] if isinstance(key, tuple) else key
            if str(name).startswith((hook.P2P_BARRIER, hook.DISK_BARRIER, Start.prefix)):
                raise NotMappable(_AFTER_SHUFFLE)
            stack.extend(task.dependencies - found)
            found.update(task.dependencies)
        return found

    def _partition(self, key: Key, needs: set[Key]) -> Partition:
        tasks = {need: self._graph[need] for need in needs - self._table_keys}
        files = dict(found for task in tasks.values() for found in hook.files_read(task))
        embedded = sum(sizeof(task.value) for task in tasks.values() if isinstance(task, DataNode))
        return Partition(
            Recipe(cloudpickle.dumps((tasks, key)), tuple(needs & self._table_keys), embedded),
            tuple(path for path, remote in files.items() if not remote),
            any(files.values()),
            tuple(self._placed[need] for need in needs if need in self._placed),
        )


def _is_broadcast(step: Any, source: Any) -> bool:
    if isinstance(step, hook.BroadcastJoin):
        return bool(source._name == getattr(step, step.broadcast_side)._name)
    return isinstance(step, hook.Blockwise) and source.npartitions == 1 < step.npartitions


def _is_source(task: Any) -> bool:
    return isinstance(task, Task) and not task.dependencies
