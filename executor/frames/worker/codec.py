"""A frame's rows as an Arrow record batch and a *schema*, from which they come back unchanged.

The schema describes the partition's own columns, so nothing depends on its having the dtypes that
Dask's meta gives it.
"""

import io
import pickle
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

import cloudpickle
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.dataframe.utils import UNKNOWN_CATEGORIES
from msgspec import msgpack

from design import InputError
from executor.frames.worker import columns


def encode(frame: pd.DataFrame, keep_index: bool, order: pa.Array) -> tuple[bytes, pa.RecordBatch]:
    """The schema, and a batch of the rows in that order."""
    levels = []
    if keep_index:
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    descriptions = []
    arrays = []
    for column in [*(column for _, column in frame.items()), *levels]:
        with _naming(column.name):
            description, array = columns.encode(columns.values_of(column))
        descriptions.append(_alike(description))
        arrays.append(array)
    arrays = arrays or [pa.nulls(len(frame))]  # a batch with no columns has no length
    batch = pa.record_batch(arrays, [str(number) for number in range(len(arrays))])
    is_plain = type(frame) is pd.DataFrame and not frame.attrs
    model = None if is_plain else frame.iloc[:0]
    names = [level.name for level in levels]
    schema = msgpack.encode(
        [descriptions, _alike(names), cloudpickle.dumps(model), _stream_head(batch)]
    )
    return schema, pc.take(batch, order, boundscheck=False)


def read(schema: bytes, data: memoryview) -> pa.RecordBatch:
    """The batch that these bytes hold."""
    parsed = _parsed(schema)
    if parsed.has_dictionaries:  # only a stream can read those
        return [*pa.ipc.open_stream(b"".join([parsed.head, data]))][-1]
    return pa.ipc.read_record_batch(pa.py_buffer(data), parsed.types)


def decode(parts: Sequence[tuple[bytes, pa.RecordBatch]], meta: pd.DataFrame) -> pd.DataFrame:
    """The rows of batches, each with its schema. Where they differ in a dtype, it is widened."""
    schemas = []
    batches = []
    for schema, alike in groupby(parts, itemgetter(0)):  # Arrow joins far faster than pandas
        schemas.append(_parsed(schema))
        batches.append(pa.concat_batches([batch for _, batch in alike]))
    names = schemas[0].index_names
    if any(len(schema.index_names) != len(names) for schema in schemas):
        raise InputError("the partitions' indexes have different numbers of levels")
    arrays = []
    for number, name in enumerate([*meta.columns, *names]):
        pieces = []
        for parsed, batch in zip(schemas, batches, strict=True):
            pieces.append(columns.decode(parsed.descriptions[number], batch.column(number)))
        with _naming(name):
            arrays.append(columns.concat(pieces))
    width = meta.shape[1]
    frame = _frame(arrays[:width], meta.columns, sum(map(len, batches)))
    indexes = list(map(columns.as_index, arrays[width:], names))
    if indexes:
        frame.index = pd.MultiIndex.from_arrays(indexes) if len(indexes) > 1 else indexes[0]
    return _like(frame, [schema.model for schema in schemas])


def _frame(arrays: Sequence[columns.Values], labels: pd.Index, rows: int) -> pd.DataFrame:
    data = {}
    for number, array in enumerate(arrays):
        data[number] = columns.as_series(array) if array.dtype == object else array
    frame = pd.DataFrame(data, pd.RangeIndex(rows), copy=False)
    frame.columns = labels
    return frame


def _like(frame: pd.DataFrame, models: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """With the class and the attributes that `pandas.concat` would keep."""
    if any(model is None for model in models):
        return frame
    model = models[0] if len(models) == 1 else pd.concat(models)
    return model._constructor(frame).__finalize__(model)


class _Schema:
    def __init__(self, schema: bytes) -> None:
        descriptions, names, model, self.head = msgpack.decode(schema)
        self.descriptions = list(map(pickle.loads, descriptions))
        self.index_names = pickle.loads(names)
        #: A frame with no rows, if the partition is of a subclass or has `attrs`.
        self.model = pickle.loads(model)
        messages = [*pa.ipc.MessageReader.open_stream(self.head)]
        self.types = pa.ipc.read_schema(messages[0])
        self.has_dictionaries = len(messages) > 2


#: Cleared when a shuffle ends, since categories may be large.
_parsed = lru_cache(maxsize=1024)(_Schema)
forget_schemas = _parsed.cache_clear


def _alike(description: object) -> bytes:
    """A pickle that does not depend on which of its parts are one object, so replicas agree."""
    pickler = cloudpickle.Pickler(file := io.BytesIO())
    pickler.fast = True
    try:
        pickler.dump(description)
    except (ValueError, RecursionError, pickle.PicklingError):  # it refers to itself
        return bytes(cloudpickle.dumps(description))
    return file.getvalue()


def _stream_head(batch: pa.RecordBatch) -> bytes:
    """What an Arrow stream holds before its batches: the types, and any dictionaries."""
    sink = pa.BufferOutputStream()
    no_rows = batch.take(pa.array([], pa.int8()))  # an empty slice is written with all its text
    pa.ipc.new_stream(sink, batch.schema).write_batch(no_rows)
    head: bytes = sink.getvalue().to_pybytes()
    return head


def aligned(frame: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
    """The frame with the meta's columns in the meta's order, which schemas rely on."""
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


def empty(meta: pd.DataFrame) -> pd.DataFrame:
    """The meta, less the placeholder that Dask puts where categories are unknown."""
    frame = meta.iloc[:0].copy()
    for number, (_, column) in enumerate(meta.items()):
        if _has_placeholder(column.dtype):
            frame.isetitem(number, column.array.remove_unused_categories())
    if _has_placeholder(frame.index.dtype):
        frame.index = frame.index.remove_unused_categories()
    return frame


def _has_placeholder(dtype: object) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and UNKNOWN_CATEGORIES in dtype.categories


@contextmanager
def _naming(column: Hashable) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, pickle.PickleError) as error:
        what = "the index" if column is None else f"column {column!r}"
        raise InputError(f"{what} cannot be shuffled: {error}") from None
