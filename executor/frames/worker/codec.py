"""A frame's rows as an Arrow record batch and a *schema*, from which they come back unchanged.

Arrow's own conversion guesses: it gives objects one type, turns NaN into null, and refuses some
dtypes. Here Arrow only carries the rows, and the schema has a description of each column. Those are
of the partition's own columns, so nothing depends on its having the dtypes of Dask's meta.
"""

import datetime as dt
import io
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.dataframe.utils import UNKNOWN_CATEGORIES
from distributed.protocol.pickle import dumps
from msgspec import msgpack
from pandas.api.types import union_categoricals

from design import InputError

#: What is behind a column: an extension array, or a numpy array where the dtype is numpy's.
Values: TypeAlias = pd.api.extensions.ExtensionArray
#: The name of a kind of column, and then whatever else its decoder needs.
ColumnType = list[Any]
EncodedColumn = tuple[ColumnType, pa.Array]

_MASKED = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
#: Objects of one of these types, with or without None, skip the slow encoding of each in turn.
_UNIFORM = {str: pa.large_string(), bytes: pa.large_binary(), dt.date: pa.date32()}


# A frame


def encode(frame: pd.DataFrame, keep_index: bool, order: pa.Array) -> tuple[bytes, pa.RecordBatch]:
    """The schema, and a batch of the rows in that order."""
    levels = []
    if keep_index:
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    descriptions = []
    arrays = []
    columns = [column for _, column in frame.items()]
    for column in [*columns, *levels]:
        with _errors_naming(column.name):
            description, array = _encode_column(values_of(column))
        descriptions.append(_pickled_by_value(description))
        arrays.append(array)
    arrays = arrays or [pa.nulls(len(frame))]  # a batch with no columns has no length
    batch = pa.record_batch(arrays, [str(number) for number in range(len(arrays))])
    is_plain = type(frame) is pd.DataFrame and not frame.attrs
    template = None if is_plain else frame.iloc[:0]
    names = [level.name for level in levels]
    schema = msgpack.encode(
        [descriptions, _pickled_by_value(names), cloudpickle.dumps(template), _stream_head(batch)]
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
        stretches = []
        for parsed, batch in zip(schemas, batches, strict=True):
            stretches.append(_decode_column(parsed.descriptions[number], batch.column(number)))
        with _errors_naming(name):
            arrays.append(_concat(stretches))
    width = meta.shape[1]
    frame = _frame(arrays[:width], meta.columns, sum(map(len, batches)))
    indexes = list(map(_as_index, arrays[width:], names))
    if indexes:
        frame.index = pd.MultiIndex.from_arrays(indexes) if len(indexes) > 1 else indexes[0]
    return _like(frame, [schema.template for schema in schemas])


def _frame(arrays: Sequence[Values], labels: pd.Index, rows: int) -> pd.DataFrame:
    data = {}
    for number, array in enumerate(arrays):
        data[number] = _as_series(array) if array.dtype == object else array
    frame = pd.DataFrame(data, pd.RangeIndex(rows), copy=False)
    frame.columns = labels
    return frame


def _like(frame: pd.DataFrame, templates: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """With the class and the attributes that `pandas.concat` would keep."""
    if any(template is None for template in templates):
        return frame
    template = templates[0] if len(templates) == 1 else pd.concat(templates)
    return template._constructor(frame).__finalize__(template)


class _Schema:
    def __init__(self, schema: bytes) -> None:
        descriptions, names, template, self.head = msgpack.decode(schema)
        self.descriptions = list(map(pickle.loads, descriptions))
        self.index_names = pickle.loads(names)
        #: A frame with no rows, if the partition is of a subclass or has `attrs`.
        self.template = pickle.loads(template)
        messages = [*pa.ipc.MessageReader.open_stream(self.head)]
        self.types = pa.ipc.read_schema(messages[0])
        self.has_dictionaries = len(messages) > 2


#: Cleared when a shuffle ends, since categories may be large.
_parsed = lru_cache(maxsize=1024)(_Schema)
forget_schemas = _parsed.cache_clear


def _pickled_by_value(description: object) -> bytes:
    """A pickle that does not depend on which of its parts are one object, so replicas agree."""
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)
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
def _errors_naming(column: Hashable) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, pickle.PickleError) as error:
        what = "the index" if column is None else f"column {column!r}"
        raise InputError(f"{what} cannot be shuffled: {error}") from None


# One column


def values_of(column: pd.Series | pd.Index) -> Values:
    """The numpy or extension array behind a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _as_series(values: Values) -> pd.Series:
    """Without the dtype, pandas would turn objects that look like times or strings into those."""
    return pd.Series(values, dtype=values.dtype, copy=False)


def _as_index(values: Values, name: Hashable = None) -> pd.Index:
    return pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)


def _encode_column(values: Values) -> EncodedColumn:
    """What Arrow cannot hold exactly is pickled, value by value."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype):
        return _objects(values) if dtype.kind == "O" else _numpy(values)
    if isinstance(values, _MASKED):
        data = values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return ["masked", dtype.numpy_dtype.str], _struct(_raw(data), _raw(values.isna()))
    if isinstance(dtype, pd.StringDtype):
        return _strings(values)
    if isinstance(dtype, pd.ArrowDtype):
        return _arrow(_unchunked(pa.array(values)))
    if isinstance(dtype, pd.CategoricalDtype):
        return ["categorical", dtype, values.codes.dtype.str], _raw(values.codes)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", dtype.unit, dtype.tz], _raw(values.asi8)
    if isinstance(dtype, pd.PeriodDtype):
        return ["period", dtype.name], _raw(values.asi8)
    if isinstance(dtype, pd.IntervalDtype):
        ends, left = _encode_column(values_of(values.left))
        _, right = _encode_column(values_of(values.right))
        return ["interval", ends, values.closed], _struct(left, right)
    if isinstance(dtype, pd.SparseDtype):
        dense, array = _encode_column(np.asarray(values, dtype.subtype))
        return ["sparse", dense, dtype.fill_value, values.kind], array
    if hasattr(dtype, "__from_arrow__"):
        return ["extension", dtype], _unchunked(pa.array(values))
    scalars, array = _objects(np.fromiter(values, object, len(values)))
    return ["scalars", scalars, dtype], array


def _decode_column(description: ColumnType, array: pa.Array) -> Values:
    kind, *facts = description
    return _DECODERS[kind](array, *facts)


def _numpy(values: Values) -> EncodedColumn:
    """Most 64-bit integers, and nearly every index, can travel in half the bytes."""
    if values.dtype == np.int64:
        with suppress(pa.ArrowInvalid):
            return ["narrowed"], pa.array(values).cast(pa.int32())
    return ["numpy", values.dtype.str], _raw(values)


def _arrow(array: pa.Array) -> EncodedColumn:
    """Arrow cannot reorder views of text."""
    without_views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if array.type in without_views:
        return ["cast", array.type], array.cast(without_views[array.type])
    return ["arrow"], array


def _unchunked(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def _raw(values: Values) -> pa.Array:
    """The same bits, which Arrow will not interpret."""
    values = np.ascontiguousarray(values)
    if values.itemsize <= 8:
        return pa.array(values.view(f"u{values.itemsize}"))
    buffers = [None, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), buffers)


def _from_raw(array: pa.Array, dtype: str) -> Values:
    if not len(array):
        return np.empty(0, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    values = np.frombuffer(array.buffers()[1], dtype, len(array), start)
    return values if values.flags.writeable and values.flags.aligned else values.copy()


def _struct(first: pa.Array, second: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([first, second], ["first", "second"])


def _objects(values: Values) -> EncodedColumn:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {Decimal}:  # Arrow's own decimals would give them all one scale
        texts = [None if value is None else str(value) for value in values]
        return ["decimals"], _unchunked(pa.array(texts, pa.large_string()))
    if len(kinds) == 1 and (uniform := _UNIFORM.get(kinds.pop())):
        with suppress(UnicodeEncodeError):  # a lone surrogate
            return ["uniform objects"], _unchunked(pa.array(values, uniform))
    distinct = {id(value): value for value in values}
    pickles = {identity: dumps(value) for identity, value in distinct.items()}
    return ["objects"], _unchunked(pa.array([pickles[id(v)] for v in values], pa.large_binary()))


def _from_objects(array: pa.Array) -> Values:
    return np.fromiter(map(pickle.loads, array.to_pylist()), object, len(array))


def _from_decimals(array: pa.Array) -> Values:
    return np.fromiter((text and Decimal(text) for text in array.to_pylist()), object, len(array))


def _strings(values: Values) -> EncodedColumn:
    dtype = values.dtype
    if dtype.storage == "python":
        inner, array = _objects(values.to_numpy(object, na_value=None))
    else:
        inner = None
        array = _unchunked(pa.array(values)).cast(pa.large_string())
    return ["string", dtype.storage, dtype.na_value is pd.NA, inner], array


def _from_strings(array: pa.Array, storage: str, has_na: bool, inner: ColumnType | None) -> Values:
    dtype = pd.StringDtype(storage) if has_na else pd.StringDtype(storage, np.nan)
    return pd.array(_decode_column(inner, array), dtype) if inner else dtype.__from_arrow__(array)


def _from_masked(array: pa.Array, dtype: str) -> Values:
    integers, floats, booleans = _MASKED
    kind = {"f": floats, "b": booleans}.get(np.dtype(dtype).kind, integers)
    return kind(_from_raw(array.field(0), dtype), _from_raw(array.field(1), "?"))


def _from_categorical(array: pa.Array, dtype: pd.CategoricalDtype, codes: str) -> Values:
    return pd.Categorical.from_codes(_from_raw(array, codes), dtype=dtype, validate=False)


def _from_zoned(array: pa.Array, unit: str, zone: dt.tzinfo) -> Values:
    return pd.array(_from_raw(array, f"M8[{unit}]")).tz_localize("UTC").tz_convert(zone)


def _from_interval(array: pa.Array, ends: ColumnType, closed: str) -> Values:
    left, right = (_decode_column(ends, end) for end in array.flatten())
    return pd.arrays.IntervalArray.from_arrays(left, right, closed)


def _from_sparse(array: pa.Array, dense: ColumnType, fill: object, kind: str) -> Values:
    values = _decode_column(dense, array)
    return pd.arrays.SparseArray(values, kind=kind, dtype=pd.SparseDtype(values.dtype, fill))


_DECODERS: dict[str, Callable[..., Values]] = {
    "numpy": _from_raw,
    "narrowed": lambda array: _from_raw(array.cast(pa.int64()), "i8"),
    "objects": _from_objects,
    "decimals": _from_decimals,
    "uniform objects": lambda array: array.to_numpy(zero_copy_only=False).astype(object),
    "masked": _from_masked,
    "string": _from_strings,
    "arrow": pd.arrays.ArrowExtensionArray,
    "categorical": _from_categorical,
    "zoned": _from_zoned,
    "period": lambda array, name: pd.arrays.PeriodArray(_from_raw(array, "i8"), name),
    "interval": _from_interval,
    "sparse": _from_sparse,
    "extension": lambda array, dtype: dtype.__from_arrow__(array),
    "scalars": lambda array, scalars, dtype: pd.array(_decode_column(scalars, array), dtype),
    "cast": lambda array, kind: pd.arrays.ArrowExtensionArray(array.cast(kind)),
}


# Columns whose dtypes may differ


def _concat(parts: Sequence[Values]) -> Values:
    """Arrays end to end, in a dtype that holds them all. Raises TypeError if there is none."""
    if len(parts) == 1:
        return parts[0]
    parts = _nulls_retyped(parts)
    if all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
        if len({part.categories.dtype for part in parts}) > 1:
            kind = pd.concat([_as_series(values_of(part.categories)) for part in parts]).dtype
            parts = [part.rename_categories(part.categories.astype(kind)) for part in parts]
        united = union_categoricals(parts, ignore_order=True)
        return united.as_ordered() if all(part.ordered for part in parts) else united
    return values_of(pd.concat(map(_as_series, parts), ignore_index=True))


def _nulls_retyped(parts: Sequence[Values]) -> Sequence[Values]:
    """Nothing in a part that is all nulls shows its type, so it takes that of the others."""
    if all(part.dtype == parts[0].dtype for part in parts):
        return parts
    are_null = [bool(pd.isna(part).all()) for part in parts]
    if all(are_null):
        return parts
    template = parts[are_null.index(False)]
    if isinstance(template.dtype, np.dtype) and template.dtype.kind in "biuO":
        return parts
    retyped = []
    for part, is_null in zip(parts, are_null, strict=True):
        if is_null:
            part = pd.api.extensions.take(template, np.full(len(part), -1), allow_fill=True)
        retyped.append(part)
    return retyped
