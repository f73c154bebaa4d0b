"""The steps that replace Dask's shuffles in an optimised query.

The client makes them, and the scheduler turns them into tasks. A step's name follows from its
token and its sources' names alone, so one query always has the same names.

    with no plan    frame --> Split --> Barrier --> CodedOutputs --> Joined, for a join
    with a plan     Gate --> Replicas --> Barrier --> CodedOutputs
    left to Dask    its shuffle, Announcement --> Reported
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from design import Plan
from executor.frames import hook
from executor.frames.hook import Expr
from executor.frames.protocol import BARRIER, GATE, SPLIT, InputPartition, Replica
from executor.frames.worker import tasks


class _ShuffleStep(hook.Expr):
    #: How the keys of its tasks begin.
    prefix = ""
    #: The operands that tell it from other steps with the same token and sources.
    named_by: tuple[str, ...] = ()

    @cached_property
    def _name(self) -> str:
        return f"{self.prefix}-{self.deterministic_token}"

    def __dask_tokenize__(self) -> str:
        own = [self.operand(name) for name in ("token", *self.named_by)]
        return str(tokenize(type(self).__name__, own, [dep._name for dep in self.dependencies()]))

    def __str__(self) -> str:
        return type(self).__name__

    def _tree_repr_argument_construction(self, i: int, op: object, header: str) -> str:
        shown = i < len(self._parameters) and self._parameters[i] in ("routing", "side", "how")
        return f"{header} {self._parameters[i]}={op!r}" if shown else header

    def _node_label_args(self) -> list[Expr]:
        return list(self.dependencies())

    @property
    def _meta(self) -> object:
        return 0

    def _divisions(self) -> tuple[object, ...]:
        return None, None


class Split(_ShuffleStep, hook.Blockwise):
    """Blockwise, so that it is fused to the steps that make the partition."""

    _parameters = ["frame", "token", "routing", "side"]  # noqa: RUF012
    prefix = SPLIT
    named_by = ("side",)

    def _divisions(self) -> tuple[object, ...]:
        return (None,) * int(self.frame.npartitions + 1)

    def _broadcast_dep(self, dep: Expr) -> bool:
        return False

    def _task(self, name: Key, index: int) -> Task:
        key = self.frame._name, index
        if isinstance(self.frame, hook.FromGraph):  # Dask would run a task just to rename it
            key = self.frame.operand("keys")[index]
        partition = InputPartition(self.side, index)
        return Task(name, tasks.split, TaskRef(key), self.token, self.routing, partition)


class Gate(_ShuffleStep):
    """Pins the nth task that waits for it to one of the nth workers."""

    _parameters = ["token", "workers"]  # noqa: RUF012
    prefix = GATE

    def _task(self, name: Key, index: int) -> Task:
        return Task(name, tasks.pin, self.workers)


class Recipes(NamedTuple):
    """How each partition of a frame is computed."""

    #: The frame's own steps, out of the sight of Dask's optimiser.
    steps: Sequence[Expr]
    #: For each small table that they use, its name when they were cut from the query.
    tables: Sequence[str]

    def graph(self) -> dict[Key, GraphNode]:
        graph: dict[Key, GraphNode] = {}
        for step in self.steps:
            graph.update(step._layer())
        keys = set(graph)
        for step in self.steps:
            keys.update(_keys_of_sources(step))
        converted: dict[Key, GraphNode] = hook.convert_legacy_graph(graph, keys)
        return converted


class Replicas(_ShuffleStep):
    """Splits of which each computes its partition itself. Further operands are small tables."""

    _parameters = ["token", "routing", "side", "frame_name", "recipes", "replicas", "gate"]  # noqa: RUF012
    prefix = "coded-replica"
    named_by = ("side",)

    def _divisions(self) -> tuple[object, ...]:
        return (None,) * (len(self.replicas) + 1)

    def _layer(self) -> dict[Key, GraphNode]:
        graph = self.recipes.graph()
        for known, table in zip(self.recipes.tables, self.dependencies()[1:], strict=True):
            if known != table._name:  # it has been fused since
                for number, key in enumerate(_keys(table)):
                    graph[known, number] = Alias((known, number), key)
        replicas = dict(zip(_keys(self), self.replicas, strict=True))
        of_partition = defaultdict(list)
        for name, replica in replicas.items():
            of_partition[replica.partition].append(name)
        layer: dict[Key, GraphNode] = {}
        for name, replica in replicas.items():
            others = [other for other in of_partition[replica.partition] if other != name]
            layer[name] = self._replica(name, replica, others, graph)
        return layer

    def _replica(
        self, name: Key, replica: Replica, others: Sequence[Key], graph: Mapping[Key, GraphNode]
    ) -> Task:
        gate = TaskRef((self.gate._name, 0))
        if replica.partition is None:
            return Task(name, tasks.last, gate, Task(None, tasks.attend, self.token))
        key = self.frame_name, replica.partition.number
        steps = {need: graph[need] for need in ancestors(graph, key) if need in graph}
        steps.update({need: Alias(need, copy) for need, copy in replica.copies.items()})
        frame = hook.as_one_task(steps, key)
        split = Task(None, tasks.split, frame, self.token, self.routing, replica.partition)
        inputs = sorted(split.dependencies, key=str)
        work = tasks.ReplicatedSplit(replica, split, inputs, others)
        return Task(name, tasks.last, gate, Task(None, work.run, *map(TaskRef, inputs)))


class Barrier(_ShuffleStep, hook.PartitionsFiltered):
    """Further operands are the splits of each side.

    Dask's `set_index` takes its divisions from the `_partitions` of the nearest step that has any.
    """

    _parameters = ["token", "spec"]  # noqa: RUF012
    _filtered = False

    @property
    def _partitions(self) -> list[int] | range:
        return list(self.spec.wanted) if self.spec.wanted else range(self.spec.outputs)

    @cached_property
    def _name(self) -> str:
        return f"{BARRIER}-{self.token}-{self.deterministic_token}"

    def _task(self, name: Key, index: int) -> Task:
        receipts = map(TaskRef, _keys_of_sources(self))
        return Task(name, tasks.barrier, self.spec, *receipts)


class CodedOutputs(_ShuffleStep, hook.BlockwiseIO):
    """Blockwise, so that the next steps are fused to it and run where the rows arrive."""

    _parameters = ["barrier", "token", "routing", "side"]  # noqa: RUF012
    prefix = "codedoutput"
    named_by = ("side",)

    @property
    def _meta(self) -> object:
        return self.routing.meta

    def _divisions(self) -> tuple[object, ...]:
        return (None,) * int(self.barrier.spec.outputs + 1)

    def _broadcast_dep(self, dep: Expr) -> bool:
        return True

    def _task(self, name: Key, index: int) -> Task:
        layout = TaskRef((self.barrier._name, 0))
        return Task(name, tasks.output, layout, self.routing, self.side, index)


class Joined(_ShuffleStep, hook.Blockwise):
    """The last step of Dask's P2P join: each pair of shuffled partitions, merged."""

    _parameters = ["left", "right", "token", "meta", "how"]  # noqa: RUF012
    prefix = "merge"

    @property
    def _meta(self) -> object:
        return self.meta

    def _divisions(self) -> tuple[object, ...]:
        return tuple(self.left.divisions)

    def _task(self, name: Key, index: int) -> Task:
        sides = TaskRef((self.left._name, index)), TaskRef((self.right._name, index))
        return Task(name, hook.merge_chunk, *sides, result_meta=self.meta, **self.how)


class FusedSteps(hook.Fused):
    """Unlike Dask's, it still works if optimising the query again renames its sources."""

    @classmethod
    def of(cls, steps: Sequence[Expr]) -> "FusedSteps":
        return cls(steps, *_sources(steps))

    def _task(self, name: Key, index: int) -> Task:
        task = super()._task(name, index)
        new_names = {}
        for old, new in zip(_sources(self.exprs), self.dependencies(), strict=True):
            if old._name != new._name:
                new_names[old._name] = new._name
        if not new_names:
            return task
        new_keys: dict[Key, Key | GraphNode] = {}
        for key in task.dependencies:
            if isinstance(key, tuple) and key[0] in new_names:
                new_keys[key] = new_names[key[0]], key[1]
        return task.substitute(new_keys)


class Announcement(_ShuffleStep):
    """Tells the clients that one of Dask's own shuffles is running."""

    _parameters = ["token"]  # noqa: RUF012
    prefix = "coded-report"

    def _task(self, name: Key, index: int) -> Task:
        return Task(name, tasks.announce, self.token)


class _LikeItsFrame(_ShuffleStep):
    @property
    def _meta(self) -> object:
        return self.frame._meta

    def _divisions(self) -> tuple[object, ...]:
        return tuple(self.frame.divisions)


class Reported(_LikeItsFrame):
    """One of Dask's own shuffles, whose outputs wait until the clients have been told of it."""

    _parameters = ["frame", "announcement", "token"]  # noqa: RUF012
    prefix = "shuffled"

    def _task(self, name: Key, index: int) -> Task:
        needs = TaskRef((self.announcement._name, 0)), TaskRef((self.frame._name, index))
        return Task(name, tasks.last, *needs)


class ReadWhereHeld(_LikeItsFrame):
    """A reader of files that only some workers have. It is in a tuple, out of Dask's sight."""

    _parameters = ["token", "reader", "files", "gate"]  # noqa: RUF012
    prefix = "read"

    @property
    def frame(self) -> Expr:
        reader: Expr = self.reader[0]
        return reader

    def _task(self, name: Key, index: int) -> Task:
        check = Task(None, tasks.require, self.files[index])
        read = self.frame._task(name, index)
        return Task(name, tasks.last, TaskRef((self.gate._name, 0)), check, read)


class FramePlacement(NamedTuple):
    """Where `place` has put a frame."""

    plan: Plan
    #: The address of each server's worker.
    workers: Mapping[str, str]
    #: For each partition, its bytes and the keys of its copies.
    sizes: Sequence[int]
    copies: Sequence[Sequence[Key]]


class PlacedFrame(hook.FromGraph):
    """A persisted frame whose partitions have further copies on the cluster."""

    _parameters = [*hook.FromGraph._parameters, "placement"]  # noqa: RUF012

    def __dask_tokenize__(self) -> str:
        return str(tokenize(self.operand("keys")))

    def _tree_repr_lines(self, indent: int = 0, recursive: bool = True) -> list[str]:
        return [" " * indent + "Placed"]


def ancestors(graph: Mapping[Key, GraphNode], key: Key) -> list[Key]:
    """The key, and those of all the tasks that lead to it."""
    found = {key: None}
    stack = [key]
    while stack:
        if task := graph.get(stack.pop()):
            new = sorted(task.dependencies.difference(found), key=str)
            found.update(dict.fromkeys(new))
            stack += new
    return list(found)


def _sources(steps: Sequence[Expr]) -> list[Expr]:
    inside = {step._name for step in steps}
    sources = []
    for step in steps:
        sources += [source for source in step.dependencies() if source._name not in inside]
    return sources


def _keys_of_sources(step: Expr) -> list[Key]:
    return list(chain.from_iterable(map(_keys, step.dependencies())))


def _keys(step: Expr) -> list[Key]:
    return list(step.__dask_keys__())
