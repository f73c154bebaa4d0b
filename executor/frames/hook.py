"""Hook into Dask's optimiser. Only this module imports private names of Dask's.

Dask has no registry of shuffles, so `Optimiser` wraps its optimiser. Our shuffles go in last, when
columns and filters have been pushed down and Dask has settled every partitioning. `check` raises if
this version of Dask has changed what we rely on.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, Final, NamedTuple, cast

import numpy as np
import pandas as pd
from dask.task_spec import GraphNode, Task, TaskRef
from dask.typing import Key
from distributed import Client
from fsspec.implementations.local import LocalFileSystem

from executor.errors import RunFailed


def _unsupported(cause: object) -> RunFailed:
    return RunFailed(f"coded shuffles cannot hook into Dask {version('dask')}: {cause}")


try:
    import dask._expr as core
    from dask._collections import new_collection
    from dask._expr import optimize_until as _optimize_until
    from dask._task_spec import _execute_subgraph, convert_legacy_graph
    from dask.dataframe.dask_expr._expr import (
        Blockwise,
        BlockwiseHead,
        DelayedsExpr,
        Expr,
        Filter,
        Fused,
        Partitions,
        PartitionsFiltered,
        _DelayedExpr,
    )
    from dask.dataframe.dask_expr._expr import is_valid_blockwise_op as can_fuse
    from dask.dataframe.dask_expr._merge import BroadcastJoin, HashJoinP2P
    from dask.dataframe.dask_expr._reductions import Chunk
    from dask.dataframe.dask_expr._shuffle import (
        AssignPartitioningIndex,
        P2PShuffle,
        SimpleShuffle,
        _is_numeric_cast_type,
        _select_columns_or_index,
    )
    from dask.dataframe.dask_expr.io import BlockwiseIO, FromGraph, FusedIO
    from dask.dataframe.dask_expr.io.io import FromMap
    from dask.dataframe.dask_expr.io.parquet import ReadParquet
    from dask.dataframe.io.csv import _read_csv
    from dask.dataframe.multi import merge_chunk
    from dask.dataframe.shuffle import partitioning_index
    from distributed.client import _current_client
    from pandas.core.dtypes.cast import find_common_type
except ImportError as error:
    raise _unsupported(error) from error

__all__ = [
    "AssignPartitioningIndex", "Blockwise", "BlockwiseHead", "BlockwiseIO", "BroadcastJoin",
    "Chunk", "Expr", "Filter", "FromGraph", "Fused", "HashJoinP2P", "P2PShuffle",
    "Partitions", "PartitionsFiltered", "SimpleShuffle", "can_fuse", "convert_legacy_graph",
    "merge_chunk", "new_collection",
]  # fmt: skip

_PHYSICAL: Final = "simplified-physical"
_PARAMETERS: dict[Any, set[str]] = {
    SimpleShuffle: {"frame", "partitioning_index", "npartitions_out", "_partitions"},
    HashJoinP2P: {"left", "right", "shuffle_left_on", "shuffle_right_on", "_npartitions"},
    AssignPartitioningIndex: {"frame", "partitioning_index", "index_shuffle"},
    FromGraph: {"layer", "_meta", "divisions", "keys", "name_prefix"},
}

#: Takes a query, and whether to fuse its expressions.
Optimise = Callable[[Expr, bool], Expr]


class Optimiser:
    """Stands in for Dask's optimiser for as long as any thread has a function for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._original = core.optimize_until
        #: By thread, or None for all threads. The last is that of the innermost `with`.
        self._functions: dict[int | None, list[Optimise]] = {}

    @contextmanager
    def replaced(self, optimise: Optimise, thread: int | None) -> Iterator[None]:
        with self._lock:
            if not self._functions:
                self._original = core.optimize_until
                core.optimize_until = self._optimize_until
            self._functions.setdefault(thread, []).append(optimise)
        try:
            yield
        finally:
            with self._lock:
                self._functions[thread].remove(optimise)
                if not self._functions[thread]:
                    del self._functions[thread]
                if not self._functions:
                    core.optimize_until = self._original

    def _optimize_until(self, expr: core.Expr, stage: core.OptimizerStage) -> core.Expr:
        functions = self._functions.get(threading.get_ident()) or self._functions.get(None)
        if not functions or stage not in (_PHYSICAL, "fused"):
            return self._original(expr, stage)
        return functions[-1](cast(Expr, expr), stage == "fused")


optimiser = Optimiser()


def check() -> None:
    for kind, names in _PARAMETERS.items():
        if missing := names.difference(kind._parameters):
            raise _unsupported(f"{kind.__name__} has no {min(missing)}")
    seen: list[Expr] = []

    def note(query: Expr, fuse: bool) -> Expr:
        seen.append(query)
        return query

    with optimiser.replaced(note, threading.get_ident()):
        core.LLGExpr({}).optimize()
    if not seen:
        raise _unsupported("queries no longer pass through optimize_until")


def physical(query: Expr, join_files: bool = True) -> Expr:
    """The query with all of Dask's optimisations but fusion."""
    if join_files:
        return cast(Expr, _optimize_until(query, _PHYSICAL))
    return cast(Expr, query.simplify().lower_completely().simplify())


def has_own_graph(expr: Expr) -> bool:
    """Whether it wraps a graph, such as `dask.delayed` makes, whose tasks others may share."""
    foreign = core.HLGExpr | core.LLGExpr | core._HLGExprSequence
    return isinstance(expr, foreign | DelayedsExpr | _DelayedExpr)


def as_one_task(graph: Mapping[Key, GraphNode], key: Key) -> Task:
    """Like `Task.fuse`, which fails if a task's own key is not the one that it has in the graph."""
    needs: set[Key] = set()
    for task in graph.values():
        needs.update(task.dependencies)
    outside = tuple(sorted(needs.difference(graph), key=str))
    return Task(None, _execute_subgraph, graph, key, outside, *map(TaskRef, outside))


@contextmanager
def as_current(client: Client) -> Iterator[None]:
    """Like `Client.as_current`, which also changes the scheduler of every other thread."""
    token = _current_client.set(client)
    try:
        yield
    finally:
        _current_client.reset(token)


# What Dask's P2P does to rows


def shuffle_targets(
    frame: pd.DataFrame, on: object, on_index: bool, outputs: int, meta: pd.DataFrame
) -> np.ndarray:
    """The output partition to which Dask's shuffle sends each row."""
    assign: Any = AssignPartitioningIndex.operation
    return np.asarray(assign(frame, on, "_partitions", outputs, meta, on_index)["_partitions"])


def join_targets(frame: pd.DataFrame, on: object, on_index: bool, outputs: int) -> np.ndarray:
    """The output partition to which Dask's P2P join sends each row."""
    if on_index:
        keys = frame[[]].assign(_index=frame.index)
    else:
        keys = _select_columns_or_index(frame, on)
    numbers = [name for name, dtype in keys.dtypes.items() if _is_numeric_cast_type(dtype)]
    keys = keys.astype(dict.fromkeys(numbers, np.float64), errors="ignore")
    return np.asarray(partitioning_index(keys, outputs))


def widened(frame: pd.DataFrame, meta: pd.DataFrame) -> pd.DataFrame:
    """Each column in a dtype that holds both its own and the meta's, as P2P gives it back."""
    for number, (actual, expected) in enumerate(zip(frame.dtypes, meta.dtypes, strict=True)):
        are_categories = all(isinstance(one, pd.CategoricalDtype) for one in (actual, expected))
        if actual == expected or are_categories:
            continue
        column = frame.iloc[:, number].infer_objects()  # as Arrow would
        is_text = pd.api.types.infer_dtype(column) in ("string", "empty")
        if not (is_text and isinstance(expected, pd.StringDtype)):
            expected = find_common_type([column.dtype, expected])
        frame.isetitem(number, column.astype(expected))
    return frame


# What Dask's readers read


class LocalRead(NamedTuple):
    #: For each partition, its files.
    paths: list[list[str]]
    #: The share of their columns that is wanted.
    share: float


def local_read(expr: Expr) -> LocalRead | None:
    """What a reader of Parquet or CSV takes from the workers' file systems, if it is one."""
    reader = expr.operand("_expr") if isinstance(expr, FusedIO) else expr
    if isinstance(reader, ReadParquet):
        stored = reader._dataset_info["all_columns"]
        share = max(len(reader.columns), 1) / max(len(stored), len(reader.columns), 1)
    elif isinstance(reader, FromMap) and reader.operand("func") is _read_csv:
        share = 1.0
    else:
        return None
    paths = []
    for number in range(expr.npartitions):
        files = dict(_files(expr._task((expr._name, number), number)))
        if not files or not all(files.values()):
            return None
        paths.append(list(files))
    return LocalRead(paths, share)


def _files(argument: object, is_local: bool = True) -> Iterator[tuple[str, bool]]:
    """The files that a task or its arguments name, and whether each is on the worker's machine."""
    item: Any = argument  # Dask's private classes are known here only by their names
    kind = type(item).__name__
    if kind == "OpenFile":
        yield item.path, type(item.fs) is LocalFileSystem
    elif kind == "FragmentWrapper":
        yield item.fragment.path, item.fragment.filesystem.type_name == "local"
    elif kind == "dict" and "piece" in item:
        yield item["piece"] if isinstance(item["piece"], str) else item["piece"][0], is_local
    elif kind == "DataNode":
        yield from _files(item.value, is_local)
    elif kind in ("list", "tuple"):
        for inner in item:
            yield from _files(inner, is_local)
    elif hasattr(type(item), "kwargs"):
        if type(reader := getattr(item, "func", None)).__name__ == "ParquetFunctionWrapper":
            is_local = type(reader.fs) is LocalFileSystem  # type: ignore[union-attr]
        yield from _files([*item.args, *item.kwargs.values()], is_local)
