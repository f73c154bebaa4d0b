"""The expressions that replace Dask's shuffles in an optimised query.

    with no plan    frame --> Split ----+--> Barrier --> CodedOutputs --> Joined, for a join
    with a plan     Pin --> Replicas ---+
    left to Dask    its shuffle, Announcement --> Reported

The client makes them, and the scheduler turns them into tasks. Their names are made from tokens and
the names of their dependencies, and not from all operands, so one query always has the same names.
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
from executor.frames.protocol import BARRIER, PIN, SPLIT, InputPartition, Replica
from executor.frames.worker import tasks


class _ShuffleExpr(hook.Expr):
    #: How the keys of its tasks begin.
    prefix = ""
    #: The operands that tell it from others with the same token and dependencies.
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


class Split(_ShuffleExpr, hook.Blockwise):
    """Blockwise, so that it is fused with the expressions that make the partition."""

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


class Pin(_ShuffleExpr):
    """Pins the nth task that waits for it to one of the nth workers."""

    _parameters = ["token", "workers"]  # noqa: RUF012
    prefix = PIN

    def _task(self, name: Key, index: int) -> Task:
        return Task(name, tasks.pin, self.workers)


class Subquery(NamedTuple):
    """What replicas compute for themselves. In a tuple, Dask's optimiser cannot see it."""

    exprs: Sequence[Expr]
    #: The names, when it was cut from the query, of the small frames that are broadcast to it.
    broadcasts: Sequence[str]

    def graph(self) -> dict[Key, GraphNode]:
        graph: dict[Key, GraphNode] = {}
        needed: set[Key] = set()
        for expr in self.exprs:
            graph.update(expr._layer())
            needed.update(_keys_of_dependencies(expr))
        converted: dict[Key, GraphNode] = hook.convert_legacy_graph(graph, needed.union(graph))
        return converted


class Replicas(_ShuffleExpr):
    """Splits that each compute their own partition. Further operands are broadcast frames."""

    _parameters = ["token", "routing", "side", "frame_name", "subquery", "replicas", "pin"]  # noqa: RUF012
    prefix = "coded-replica"
    named_by = ("side",)

    def _divisions(self) -> tuple[object, ...]:
        return (None,) * (len(self.replicas) + 1)

    def _layer(self) -> dict[Key, GraphNode]:
        graph = self.subquery.graph()
        _, *broadcasts = self.dependencies()
        for old_name, broadcast in zip(self.subquery.broadcasts, broadcasts, strict=True):
            if old_name != broadcast._name:  # it has been fused since
                for number, key in enumerate(broadcast.__dask_keys__()):
                    graph[old_name, number] = Alias((old_name, number), key)
        replicas = dict(zip(self.__dask_keys__(), self.replicas, strict=True))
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
        pin = TaskRef((self.pin._name, 0))
        if replica.partition is None:
            return Task(name, tasks.last, pin, Task(None, tasks.take_part_only, self.token))
        key = self.frame_name, replica.partition.number
        needed = {need: graph[need] for need in ancestors(graph, key) if need in graph}
        needed.update({need: Alias(need, copy) for need, copy in replica.copies.items()})
        frame = hook.as_one_task(needed, key)
        split = Task(None, tasks.split, frame, self.token, self.routing, replica.partition)
        inputs = sorted(split.dependencies, key=str)
        work = tasks.ReplicatedSplit(replica, split, inputs, others)
        return Task(name, tasks.last, pin, Task(None, work.run, *map(TaskRef, inputs)))


class Barrier(_ShuffleExpr, hook.PartitionsFiltered):
    """Further operands are the splits of each side.

    Dask's `set_index` takes its divisions from the nearest expression that has `_partitions`.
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
        results = map(TaskRef, _keys_of_dependencies(self))
        return Task(name, tasks.barrier, self.spec, *results)


class CodedOutputs(_ShuffleExpr, hook.BlockwiseIO):
    """Blockwise, so that what follows is fused with it and runs where the rows arrive."""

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
        locations = TaskRef((self.barrier._name, 0))
        return Task(name, tasks.output, locations, self.routing, self.side, index)


class Joined(_ShuffleExpr, hook.Blockwise):
    """Each pair of shuffled partitions merged, as at the end of Dask's P2P join."""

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


class FusedExprs(hook.Fused):
    """Unlike Dask's, it still works if optimising the query again renames its dependencies."""

    @classmethod
    def of(cls, exprs: Sequence[Expr]) -> "FusedExprs":
        return cls(exprs, *_outside_dependencies(exprs))

    def _task(self, name: Key, index: int) -> Task:
        task = super()._task(name, index)
        new_names = {}
        for old, new in zip(_outside_dependencies(self.exprs), self.dependencies(), strict=True):
            if old._name != new._name:
                new_names[old._name] = new._name
        if not new_names:
            return task
        new_keys: dict[Key, Key | GraphNode] = {}
        for key in task.dependencies:
            if isinstance(key, tuple) and key[0] in new_names:
                new_keys[key] = new_names[key[0]], key[1]
        return task.substitute(new_keys)


class Announcement(_ShuffleExpr):
    """Tells the clients that one of Dask's own shuffles is running."""

    _parameters = ["token"]  # noqa: RUF012
    prefix = "coded-report"

    def _task(self, name: Key, index: int) -> Task:
        return Task(name, tasks.announce, self.token)


class _LikeItsFrame(_ShuffleExpr):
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
    """Reads files that only some workers have. A tuple hides `reader` from Dask's optimiser."""

    _parameters = ["token", "reader", "files", "pin"]  # noqa: RUF012
    prefix = "read"

    @property
    def frame(self) -> Expr:
        reader: Expr = self.reader[0]
        return reader

    def _task(self, name: Key, index: int) -> Task:
        check = Task(None, tasks.require, self.files[index])
        read = self.frame._task(name, index)
        return Task(name, tasks.last, TaskRef((self.pin._name, 0)), check, read)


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


def _outside_dependencies(exprs: Sequence[Expr]) -> list[Expr]:
    inside = {expr._name for expr in exprs}
    outside = []
    for expr in exprs:
        outside += [other for other in expr.dependencies() if other._name not in inside]
    return outside


def _keys_of_dependencies(expr: Expr) -> list[Key]:
    return list(chain.from_iterable(other.__dask_keys__() for other in expr.dependencies()))
