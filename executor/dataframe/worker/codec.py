"""The rows of a partition as bytes that describe themselves, and are the same on every worker.

A partition is sorted once by where its rows go. Any run of those rows can then be written as a
*segment*, an Arrow record batch. Segments are read with their partition's *schema*, which describes
its columns, so nothing depends on a partition having the dtypes that Dask's meta gives it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.dataframe.utils import UNKNOWN_CATEGORIES
from numpy.typing import NDArray
from xxhash import xxh3_64

from design import InputError
from executor.dataframe.worker import columns
from executor.jobs import canonical

#: A schema, and the bytes of a record batch.
Segment = tuple[bytes, Any]


class Stretch(NamedTuple):
    """One segment for several outputs, and how many of its rows each has."""

    data: memoryview
    counts: list[int]


class SortedRows:
    """A partition's rows in the order of their output partitions, and then in their own."""

    def __init__(
        self, frame: pd.DataFrame, targets: NDArray[Any], outputs: int, keep_index: bool = True
    ) -> None:
        targets = targets.astype(np.min_scalar_type(outputs), copy=False)
        order = pc.array_sort_indices(pa.array(targets))  # stable, and linear for few outputs
        ends = np.arange(outputs + 1, dtype=targets.dtype)
        self._starts = np.searchsorted(targets, ends, sorter=order.to_numpy().view(int)).tolist()
        levels = [frame.index.get_level_values(n) for n in range(frame.index.nlevels * keep_index)]
        descriptions, arrays = [], []
        for column in [*(column for _, column in frame.items()), *levels]:
            with _naming(column.name):
                description, array = columns.encode(columns.values_of(column))
                descriptions.append(canonical.dumps(description))
                arrays.append(array.take(order))
        arrays = arrays or [pa.nulls(len(frame))]  # a batch with no columns has no length
        self._batch = pa.record_batch(arrays, [str(n) for n in range(len(arrays))])
        names = [level.name for level in levels]
        self.schema = canonical.dumps([descriptions, names, _stream_head(self._batch)])
        self.nbytes: int = self._batch.nbytes

    def segment(self, output: int) -> memoryview:
        """An output's rows. No rows take no bytes."""
        return self.stretch(range(output, output + 1)).data

    def stretch(self, outputs: range, start: int = 0, stop: int = 1, whole: int = 1) -> Stretch:
        """The rows from start/whole to stop/whole of those that these outputs have together."""
        starts = self._starts[outputs.start : outputs.stop + 1]
        low, high = (starts[0] + (starts[-1] - starts[0]) * at // whole for at in (start, stop))
        counts = np.diff(np.clip(starts, low, high)).tolist()
        return Stretch(_as_bytes(self._batch.slice(low, high - low)), counts)

    def digest(self) -> int:
        """Of everything that any segment depends on."""
        sink = _Hashing(self.schema + canonical.dumps(self._starts))
        with pa.ipc.new_stream(sink, self._batch.schema) as writer:
            writer.write_batch(self._batch)
        return sink.state.intdigest()


def by_output(schema: bytes, stretches: Sequence[Stretch]) -> list[memoryview]:
    """One segment for each output, of its rows in all the stretches."""
    batches = _read(canonical.loads(schema)[-1], [stretch.data for stretch in stretches])
    outputs: list[list[Any]] = [[] for _ in stretches[0].counts]
    for batch, (_, counts) in zip(batches, stretches, strict=True):
        for own, start, count in zip(outputs, accumulate(counts, initial=0), counts, strict=False):
            if count:
                own.append(batch.slice(start, count))
    return [_as_bytes(pa.concat_batches(own) if own else ()) for own in outputs]


def _as_bytes(batch: Any) -> memoryview:
    return memoryview(batch.serialize() if len(batch) else b"").cast("B")


def _read(head: bytes, segments: Sequence[Any]) -> list[Any]:
    messages = [*pa.ipc.MessageReader.open_stream(head)]
    if len(messages) > 2:  # the batches refer to dictionaries, which only a stream can read
        return [*pa.ipc.open_stream(b"".join([head, *segments]))][1:]
    types = pa.ipc.read_schema(messages[0])
    return [pa.ipc.read_record_batch(pa.py_buffer(data), types) for data in segments]


class _Hashing:
    """A file that keeps only the digest of what is written to it."""

    closed = False

    def __init__(self, first: bytes) -> None:
        self.state = xxh3_64(first)
        self.write = self.state.update


def _stream_head(batch: Any) -> bytes:
    """What an Arrow stream holds before its batches: the types, and any dictionaries."""
    sink = pa.BufferOutputStream()
    no_rows = batch.take(pa.array([], pa.int8()))  # an empty slice is written with all its text
    pa.ipc.new_stream(sink, batch.schema).write_batch(no_rows)
    head: bytes = sink.getvalue().to_pybytes()
    return head


def aligned(frame: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
    """The frame with the meta's columns in the meta's order, which segments rely on."""
    if frame.columns.equals(labels):
        return frame
    for name in labels.difference(frame.columns, sort=False):
        raise InputError(f"a partition lacks the column {name!r}, which the frame's meta has")
    for name in frame.columns.difference(labels, sort=False):
        raise InputError(f"a partition has the column {name!r}, which the frame's meta lacks")
    for names in (labels, frame.columns):
        for name in names[names.duplicated()]:
            raise InputError(f"a partition differs from the meta, and {name!r} names two columns")
    return frame.iloc[:, frame.columns.get_indexer(labels)]


def decode(segments: Sequence[Segment], meta: pd.DataFrame) -> pd.DataFrame:
    """The segments' rows, in order. Where partitions differ in a dtype, it is widened."""
    if not segments:
        return empty(meta)
    runs = [
        _Run(schema, [batch for _, batch in same])
        for schema, same in groupby(segments, itemgetter(0))
    ]
    names = runs[0].index_names
    if any(len(run.index_names) != len(names) for run in runs):
        raise InputError("the partitions' indexes have different numbers of levels")
    arrays = []
    for number, name in enumerate([*meta.columns, *names]):
        with _naming(name):
            arrays.append(columns.concat([run.column(number) for run in runs]))
    data, levels = arrays[: meta.shape[1]], arrays[meta.shape[1] :]
    rows = pd.RangeIndex(sum(run.rows for run in runs))
    frame = pd.DataFrame(dict(enumerate(map(columns.as_series, data))), rows, copy=False)
    frame.columns = meta.columns
    indexes = list(map(columns.as_index, levels, names))
    if indexes:
        frame.index = pd.MultiIndex.from_arrays(indexes) if len(indexes) > 1 else indexes[0]
    return frame


class _Run:
    """Consecutive segments with one schema, which Arrow joins far faster than pandas would."""

    def __init__(self, schema: bytes, batches: Sequence[Any]) -> None:
        self._descriptions, self.index_names, head = canonical.loads(schema)
        self._table = pa.Table.from_batches(_read(head, batches))
        self.rows: int = self._table.num_rows

    def column(self, number: int) -> Any:
        array = pa.concat_arrays(self._table.column(number).chunks)
        return columns.decode(canonical.loads(self._descriptions[number]), array)


def empty(meta: pd.DataFrame) -> pd.DataFrame:
    """The meta, less the placeholder that Dask puts where categories are unknown."""
    frame = meta.iloc[:0].copy()
    for number, (_, column) in enumerate(meta.items()):
        if _has_placeholder(column.dtype):
            frame.isetitem(number, column.array.remove_unused_categories())
    if _has_placeholder(frame.index.dtype):
        frame.index = frame.index.remove_unused_categories()
    return frame


def _has_placeholder(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and UNKNOWN_CATEGORIES in dtype.categories


@contextmanager
def _naming(column: Hashable) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        what = "the index" if column is None else f"column {column!r}"
        raise InputError(f"{what} cannot be shuffled: {error}") from None
