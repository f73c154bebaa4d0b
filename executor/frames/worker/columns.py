"""One pandas column as an Arrow array and a description, from which it comes back unchanged.

Arrow's own conversion guesses: it gives objects one type, turns NaN into null, and refuses some
dtypes. Here Arrow only carries the rows, and the description says what they are.
"""

import datetime as dt
import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from distributed.protocol.pickle import dumps
from pandas.api.types import union_categoricals

#: What is behind a column: an extension array, or a numpy array where the dtype is numpy's.
Values: TypeAlias = pd.api.extensions.ExtensionArray
#: The name of a kind of column, and then whatever else its decoder needs.
ColumnType = list[Any]
EncodedColumn = tuple[ColumnType, pa.Array]

_MASKED = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
#: Objects of one of these types, with or without None, skip the slow encoding of each in turn.
_UNIFORM = {str: pa.large_string(), bytes: pa.large_binary(), dt.date: pa.date32()}


def values_of(column: pd.Series | pd.Index) -> Values:
    """The numpy or extension array behind a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def as_series(values: Values) -> pd.Series:
    """Without the dtype, pandas would turn objects that look like times or strings into those."""
    return pd.Series(values, dtype=values.dtype, copy=False)


def as_index(values: Values, name: Hashable = None) -> pd.Index:
    return pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)


def encode(values: Values) -> EncodedColumn:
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
        return _arrow(_whole(pa.array(values)))
    if isinstance(dtype, pd.CategoricalDtype):
        return ["categorical", dtype, values.codes.dtype.str], _raw(values.codes)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", dtype.unit, dtype.tz], _raw(values.asi8)
    if isinstance(dtype, pd.PeriodDtype):
        return ["period", dtype.name], _raw(values.asi8)
    if isinstance(dtype, pd.IntervalDtype):
        (ends, left), (_, right) = (encode(values_of(end)) for end in (values.left, values.right))
        return ["interval", ends, values.closed], _struct(left, right)
    if isinstance(dtype, pd.SparseDtype):
        dense, array = encode(np.asarray(values, dtype.subtype))
        return ["sparse", dense, dtype.fill_value, values.kind], array
    if hasattr(dtype, "__from_arrow__"):
        return ["extension", dtype], _whole(pa.array(values))
    scalars, array = _objects(np.fromiter(values, object, len(values)))
    return ["scalars", scalars, dtype], array


def decode(description: ColumnType, array: pa.Array) -> Values:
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
    solid = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if array.type in solid:
        return ["cast", array.type], array.cast(solid[array.type])
    return ["arrow"], array


def _whole(array: pa.Array) -> pa.Array:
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
    buffer, size = array.buffers()[1], np.dtype(dtype).itemsize
    values = np.frombuffer(buffer, dtype, len(array), array.offset * size)
    return values if values.flags.writeable and values.flags.aligned else values.copy()


def _struct(first: pa.Array, second: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([first, second], ["first", "second"])


def _objects(values: Values) -> EncodedColumn:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {Decimal}:  # Arrow's own decimals would give them all one scale
        return ["decimals"], _whole(
            pa.array((v if v is None else str(v) for v in values), pa.large_string())
        )
    if len(kinds) == 1 and (uniform := _UNIFORM.get(kinds.pop())):
        try:
            return ["uniform objects"], _whole(pa.array(values, uniform))
        except UnicodeEncodeError:  # a lone surrogate
            pass
    distinct = {id(value): value for value in values}
    pickles = {identity: dumps(value) for identity, value in distinct.items()}
    return ["objects"], _whole(pa.array([pickles[id(v)] for v in values], pa.large_binary()))


def _from_objects(array: pa.Array) -> Values:
    return np.fromiter(map(pickle.loads, array.to_pylist()), object, len(array))


def _from_decimals(array: pa.Array) -> Values:
    return np.fromiter((text and Decimal(text) for text in array.to_pylist()), object, len(array))


def _strings(values: Values) -> EncodedColumn:
    dtype = values.dtype
    if dtype.storage == "python":
        inner, array = _objects(values.to_numpy(object, na_value=None))
    else:
        inner, array = None, _whole(pa.array(values)).cast(pa.large_string())
    return ["string", dtype.storage, dtype.na_value is pd.NA, inner], array


def _from_strings(array: pa.Array, storage: str, has_na: bool, inner: ColumnType | None) -> Values:
    dtype = pd.StringDtype(storage) if has_na else pd.StringDtype(storage, np.nan)
    return pd.array(decode(inner, array), dtype) if inner else dtype.__from_arrow__(array)


def _from_masked(array: pa.Array, dtype: str) -> Values:
    integers, floats, booleans = _MASKED
    kind = {"f": floats, "b": booleans}.get(np.dtype(dtype).kind, integers)
    return kind(_from_raw(array.field(0), dtype), _from_raw(array.field(1), "?"))


def _from_categorical(array: pa.Array, dtype: pd.CategoricalDtype, codes: str) -> Values:
    return pd.Categorical.from_codes(_from_raw(array, codes), dtype=dtype, validate=False)


def _from_zoned(array: pa.Array, unit: str, zone: dt.tzinfo) -> Values:
    return pd.array(_from_raw(array, f"M8[{unit}]")).tz_localize("UTC").tz_convert(zone)


def _from_interval(array: pa.Array, ends: ColumnType, closed: str) -> Values:
    left, right = (decode(ends, end) for end in array.flatten())
    return pd.arrays.IntervalArray.from_arrays(left, right, closed)


def _from_sparse(array: pa.Array, dense: ColumnType, fill: object, kind: str) -> Values:
    values = decode(dense, array)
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
    "scalars": lambda array, scalars, dtype: pd.array(decode(scalars, array), dtype),
    "cast": lambda array, kind: pd.arrays.ArrowExtensionArray(array.cast(kind)),
}


def concat(parts: Sequence[Values]) -> Values:
    """Arrays end to end, in a dtype that holds them all. Raises TypeError if there is none."""
    if len(parts) == 1:
        return parts[0]
    parts = _nulls_retyped(parts)
    if all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
        if len({part.categories.dtype for part in parts}) > 1:
            kind = pd.concat([as_series(values_of(part.categories)) for part in parts]).dtype
            parts = [part.rename_categories(part.categories.astype(kind)) for part in parts]
        united = union_categoricals(parts, ignore_order=True)
        return united.as_ordered() if all(part.ordered for part in parts) else united
    return values_of(pd.concat(map(as_series, parts), ignore_index=True))


def _nulls_retyped(parts: Sequence[Values]) -> Sequence[Values]:
    """Nothing in a part that is all nulls shows its type, so it takes that of the others."""
    if all(part.dtype == parts[0].dtype for part in parts):
        return parts
    blank = [bool(pd.isna(part).all()) for part in parts]
    model = next((part for part, null in zip(parts, blank, strict=True) if not null), None)
    if model is None or (isinstance(model.dtype, np.dtype) and model.dtype.kind in "biuO"):
        return parts
    return [
        pd.api.extensions.take(model, np.full(len(part), -1), allow_fill=True) if null else part
        for part, null in zip(parts, blank, strict=True)
    ]
