"""Regroup the rows of pandas frames by key."""

from collections.abc import Hashable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor.jobs import canonical
from executor.jobs.base import Block, BlockJob, Value

Hashes = NDArray[np.uint64]


class Regroup(BlockJob):
    """A block is a frame, a value is an Arrow stream, and a function's one result is a frame."""

    def __init__(self, meta: pd.DataFrame, on: Sequence[Hashable]) -> None:
        self.meta, self.on = meta, on

    def map(self, block: Block) -> dict[int, Any]:
        functions = key_hashes(block.data, self.on) % np.uint64(block.functions)
        order = np.argsort(functions, kind="stable")
        groups = np.split(order, np.searchsorted(functions[order], range(1, block.functions)))
        table = pa.table({str(n): _to_arrow(c) for n, c in enumerate(_columns(block.data))})
        return {f: _stream(table.take(groups[f])) for f in block.wanted if len(groups[f])}

    def reduce(self, values: Sequence[Value]) -> Iterator[pd.DataFrame]:
        yield concat([self._frame(value) for value in values] or [self.meta])

    def _frame(self, value: Value) -> pd.DataFrame:
        table, meta = pa.ipc.open_stream(bytes(value[:])).read_all(), self.meta
        columns = list(map(_from_arrow, table.columns, (c.dtype for c in _columns(meta))))
        data, levels = columns[: meta.shape[1]], columns[meta.shape[1] :]
        frame = pd.DataFrame(dict(enumerate(data))).set_axis(meta.columns, axis=1)
        if len(levels) > 1:
            return frame.set_axis(pd.MultiIndex.from_arrays(levels, names=meta.index.names))
        return frame.set_axis(pd.Index(levels[0]).rename(meta.index.name))


def concat(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Unlike pandas' own, Dask's keeps a categorical whose categories differ between frames."""
    from dask.dataframe.dispatch import concat  # too slow to import on a worker's event loop

    if len(frames) == 1:
        return frames[0]
    # A column of nulls has no categories, and so not the others' type of category.
    typed = {name: dtype for frame in frames for name, dtype in _categoricals(frame, empty=False)}
    fixes = [{n: typed.get(n, own) for n, own in _categoricals(f, empty=True)} for f in frames]
    return concat(
        [f.astype(fix) if fix else f for f, fix in zip(frames, fixes, strict=True)], uniform=True
    )


def _categoricals(frame: pd.DataFrame, *, empty: bool) -> Iterator[tuple[Hashable, Any]]:
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype) and dtype.categories.empty == empty:
            yield name, dtype


def _columns(frame: pd.DataFrame) -> list[pd.Series]:
    levels = (frame.index.get_level_values(n).to_series() for n in range(frame.index.nlevels))
    return [*(column for _, column in frame.items()), *levels]


def _to_arrow(column: pd.Series) -> Any:
    if column.dtype == object:  # Arrow would give the values one type, or refuse them
        try:
            return pa.array([_object_bytes(value) for value in column], pa.large_binary())
        except TypeError as error:
            raise InputError(f"column {column.name!r} cannot be shuffled: {error}") from None
    return pa.array(column, from_pandas=True)


def _object_bytes(value: Any) -> bytes | None:
    return None if value is pd.NA or value is pd.NaT else canonical.dumps(_plain(value))


def _plain(value: Any) -> Any:
    return value.to_pydatetime() if isinstance(value, pd.Timestamp) else value


def _from_arrow(column: Any, dtype: Any) -> pd.Series:
    if hasattr(dtype, "__from_arrow__"):
        return pd.Series(dtype.__from_arrow__(column))
    if column.type == pa.large_binary():
        items = [pd.NA if item is None else canonical.loads(item) for item in column.to_pylist()]
        return pd.Series(items, dtype=object)
    return column.to_pandas()


def _stream(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def key_hashes(frame: pd.DataFrame, on: Sequence[Hashable]) -> Hashes:
    """Equal for equal keys, in any process, whichever dtype holds them. All nulls are equal."""
    combined = np.zeros(len(frame), np.uint64)
    for name in on:
        key = frame[name] if name in frame.columns else frame.index.get_level_values(name)
        codes, distinct = pd.factorize(key)  # a null's code is -1
        hashes = np.append(_distinct_hashes(pd.Index(distinct)), np.uint64(1))[codes]
        combined = pd.util.hash_array(combined ^ hashes)
    return combined


def _distinct_hashes(keys: pd.Index) -> Hashes:
    if isinstance(keys.dtype, pd.CategoricalDtype):
        keys = keys.astype(keys.dtype.categories.dtype)
    if keys.dtype.kind in "biuf":
        return _number_hashes(keys.to_numpy(np.float64))
    if keys.dtype.kind in "Mm":
        times = pd.DatetimeIndex(keys) if keys.dtype.kind == "M" else pd.TimedeltaIndex(keys)
        return np.asarray(pd.util.hash_array(times.as_unit("us").asi8))
    if isinstance(keys.dtype, pd.PeriodDtype | pd.IntervalDtype):
        return np.asarray(pd.util.hash_pandas_object(keys))
    return np.fromiter(map(_object_hash, keys.tolist()), np.uint64, len(keys))


def _number_hashes(numbers: NDArray[np.float64]) -> Hashes:
    return np.asarray(pd.util.hash_array(numbers + 0.0))  # adding 0.0 turns -0.0 into 0.0


def _object_hash(key: Any) -> int:
    if isinstance(key, Real):
        return int(_number_hashes(np.array([key], np.float64))[0])
    return digest(canonical.key_bytes(_plain(key)))
