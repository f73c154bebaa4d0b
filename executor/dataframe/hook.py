"""Everything that relies on what is private to Dask. `check` says if this version has changed it.

Dask has no registry of shuffles, so `optimising` wraps its optimiser. Ours come in last, when
columns and filters have been pushed down and Dask has settled every partitioning.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, Final

from executor.errors import RunFailed


def _unsupported(cause: object) -> RunFailed:
    return RunFailed(f"coded shuffles cannot hook into Dask {version('dask')}: {cause}")


try:
    import dask._expr as core
    from dask._collections import new_collection
    from dask._expr import optimize_until as _optimize_until
    from dask._task_spec import convert_legacy_graph
    from dask.dataframe.dask_expr._expr import Blockwise, Expr, Fused, PartitionsFiltered
    from dask.dataframe.dask_expr._expr import optimize_blockwise_fusion as fuse
    from dask.dataframe.dask_expr._merge import BlockwiseMerge, BroadcastJoin, HashJoinP2P
    from dask.dataframe.dask_expr._shuffle import (
        AssignPartitioningIndex,
        P2PShuffle,
        RearrangeByColumn,
        SimpleShuffle,
    )
    from dask.dataframe.dask_expr.io import BlockwiseIO, FromGraph
    from distributed.client import _current_client
except ImportError as error:
    raise _unsupported(error) from error

__all__ = [
    "AssignPartitioningIndex",
    "Blockwise", "BlockwiseIO", "BlockwiseMerge", "BroadcastJoin", "Expr", "FromGraph",
    "HashJoinP2P", "P2PShuffle", "PartitionsFiltered", "RearrangeByColumn", "SimpleShuffle",
    "convert_legacy_graph", "fuse", "new_collection",
]  # fmt: skip

P2P_BARRIER, DISK_BARRIER = "shuffle-barrier-", "zpartd-"
_PHYSICAL: Final = "simplified-physical"
_PARAMETERS: dict[Any, set[str]] = {
    SimpleShuffle: {"frame", "partitioning_index", "npartitions_out", "ignore_index"},
    HashJoinP2P: {"left", "right", "shuffle_left_on", "shuffle_right_on", "left_index"},
    AssignPartitioningIndex: {"frame", "partitioning_index", "index_shuffle"},
    FromGraph: {"layer", "_meta", "divisions", "keys", "name_prefix"},
}

_lock = threading.Lock()
_thread = threading.local()
_originals: list[Any] = []  # Dask's optimiser, once for each block that is open in any thread


@contextmanager
def optimising(optimise: Callable[[Any], Any]) -> Iterator[None]:
    """Have `optimise` stand in for Dask's optimiser, in this thread."""
    with _lock:
        _originals.append(_originals[0] if _originals else core.optimize_until)
        core.optimize_until = _wrapped(_originals[0])
    outer, _thread.optimise = getattr(_thread, "optimise", None), optimise
    try:
        yield
    finally:
        _thread.optimise = outer
        with _lock:
            original = _originals.pop()
            if not _originals:
                core.optimize_until = original


def _wrapped(original: Any) -> Any:
    def optimize_until(expr: Any, stage: str) -> Any:
        optimise = getattr(_thread, "optimise", None)
        if optimise is None or stage not in (_PHYSICAL, "fused"):
            return original(expr, stage)
        return optimise(expr).fuse() if stage == "fused" else optimise(expr)

    return optimize_until


def physical(query: Any, join_files: bool = True) -> Any:
    """The query with all of Dask's optimisations but fusion."""
    if join_files:
        return _optimize_until(query, _PHYSICAL)
    return query.simplify().lower_completely().simplify()


def transform(query: Any, change: Callable[[Any], Any], leave: tuple[type, ...] = ()) -> Any:
    """Change each step after its sources. Fused steps are taken apart, if any step changes."""
    done: dict[str, Any] = {}

    def visit(step: Any) -> Any:
        if step._name not in done:
            done[step._name] = step if isinstance(step, leave) else changed(step)
        return done[step._name]

    def changed(step: Any) -> Any:
        if isinstance(step, Fused):
            inner = visit(step.exprs[0])
            return step if inner._name == step.exprs[0]._name else inner
        new = {old._name: visit(old) for old in step.dependencies()}
        if any(name != source._name for name, source in new.items()):
            names = (isinstance(op, core.Expr) and op._name for op in step.operands)
            step = type(step)(*map(new.get, names, step.operands))
        return change(step)

    return visit(query)


@contextmanager
def as_current(client: Any) -> Iterator[None]:
    """Like `Client.as_current`, which also changes the scheduler of every other thread."""
    token = _current_client.set(client)
    try:
        yield
    finally:
        _current_client.reset(token)


def check() -> None:
    for kind, names in _PARAMETERS.items():
        if missing := names.difference(kind._parameters):
            raise _unsupported(f"{kind.__name__} has no {min(missing)}")
    if not hasattr(core, "optimize_until"):
        raise _unsupported("its optimiser has no optimize_until")
    seen: list[Any] = []
    with optimising(seen.append):
        core.LLGExpr({}).optimize()
    if not seen:
        raise _unsupported("queries no longer pass through optimize_until")


def dasks_targets(frame: Any, keys: Any, meta: Any, outputs: int) -> Any:
    """The output partition to which Dask's hash of these columns sends each row."""
    assign: Any = AssignPartitioningIndex.operation
    return assign(frame, list(keys), "_partitions", outputs, meta, False)["_partitions"].to_numpy()


def p2p_bytes(barriers: list[str], dask_worker: Any) -> int:
    """What a worker has received in the P2P shuffles that have these barriers."""
    runs = dask_worker.extensions["shuffle"].heartbeat()
    return sum(run["comm"]["read"] for id, run in runs.items() if P2P_BARRIER + id in barriers)


def files_read(item: Any, remote: bool = False) -> Iterator[tuple[str, bool]]:
    """The Parquet and text files that a task reads, and whether each is remote."""
    kind = type(item).__name__
    if kind == "OpenFile":
        yield item.path, "file" not in item.fs.protocol
    elif kind == "FragmentWrapper":
        yield item.fragment.path, item.fragment.filesystem.type_name != "local"
    elif kind == "dict" and "piece" in item:
        yield item["piece"] if isinstance(item["piece"], str) else item["piece"][0], remote
    elif kind == "DataNode":
        yield from files_read(item.value, remote)
    elif kind in ("list", "tuple") or hasattr(type(item), "kwargs"):
        if type(reader := getattr(item, "func", None)).__name__ == "ParquetFunctionWrapper":
            remote = "file" not in reader.fs.protocol  # type: ignore[union-attr]
        for inner in item if kind in ("list", "tuple") else [*item.args, *item.kwargs.values()]:
            yield from files_read(inner, remote)
