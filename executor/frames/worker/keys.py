"""Hashes of keys that are equal for equal keys, in any process and whichever dtype holds them.

Each key first becomes a 64-bit word: a number's bits as a float, a time's nanoseconds, a string's
digest. A whole column and a single object of the same value give the same word.
"""

import datetime as dt
import struct
from collections.abc import Hashable, Sequence
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor.frames.worker.columns import Values, values_of
from executor.frames.worker.hashing import Words
from executor.jobs.values import key_bytes

_NULL = 1
_WORD = 1 << 64
_MIXER = 0x9E3779B97F4A7C15  # odd, so multiplying by it loses nothing
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = dt.datetime(1970, 1, 1)


def key_hashes(frame: pd.DataFrame, on: Sequence[Hashable]) -> Words:
    """A hash for each row, from columns or levels of the index. All nulls are equal."""
    combined = np.zeros(len(frame), np.uint64)
    for name in on:
        key = frame[name] if name in frame.columns else frame.index.get_level_values(name)
        try:
            combined = pd.util.hash_array(combined ^ _words(values_of(key)))
        except TypeError as error:
            raise InputError(f"column {name!r} cannot be a key: {error}") from None
    return combined


def _words(values: Values) -> Words:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _by_code(values.codes, values_of(values.categories))
    if isinstance(dtype, pd.SparseDtype):
        return _words(np.asarray(values))
    if dtype.kind in "biuf":
        return _number_words(pd.Series(values, copy=False).to_numpy(np.float64, na_value=np.nan))
    if isinstance(dtype, pd.ArrowDtype) or getattr(dtype, "storage", "python") != "python":
        return _arrow_words(values)
    if dtype.kind in "Mm":
        times = pd.array(values, copy=False)
        words = times.asi8.view(np.uint64) * np.uint64(_NANOSECONDS[times.unit])
        return np.where(times.isna(), np.uint64(_NULL), words)
    return np.fromiter(map(_word, np.asarray(values, object)), np.uint64, len(values))


def _arrow_words(values: Values) -> Words:
    """Each distinct key is hashed once. pandas would do this wrongly for objects that hold NULs."""
    try:
        codes, distinct = values.factorize()
    except NotImplementedError:  # lists and structs
        codes, distinct = np.arange(len(values)), values
    return _by_code(codes, np.fromiter(distinct.tolist(), object, len(distinct)))


def _by_code(codes: np.ndarray, distinct: Values) -> Words:
    words: Words = np.append(_words(distinct), np.uint64(_NULL))[codes]  # a null's code is -1
    return words


def _number_words(numbers: NDArray[np.float64]) -> Words:
    words = (numbers + 0.0).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
    words[np.isnan(numbers)] = _NULL
    return words


def _word(key: object) -> int:
    if isinstance(key, str):
        return digest(key.encode("utf-8", "surrogatepass"))
    if isinstance(key, tuple | list | np.ndarray):
        return reduce(lambda word, item: (word * _MIXER + _word(item)) % _WORD, key, len(key))
    if isinstance(key, frozenset | set | dict):
        return sum(map(_word, key.items() if isinstance(key, dict) else key)) % _WORD
    if pd.isna(key):
        return _NULL
    if isinstance(key, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        return _nanoseconds(key) % _WORD
    if isinstance(key, Number | np.bool_):
        return _number_word(key)
    if isinstance(key, pd.Interval):
        return _word((key.left, key.right))
    if isinstance(key, dt.time):
        return _word(dt.datetime.combine(_EPOCH, key))
    return digest(key_bytes(key))


def _number_word(key: Any) -> int:
    if isinstance(key, complex | np.complexfloating):
        return _word((key.real, key.imag) if key.imag else key.real)
    try:
        return int(struct.unpack("Q", struct.pack("d", float(key) + 0.0))[0])
    except OverflowError:
        return _number_word(float("inf" if key > 0 else "-inf"))


def _nanoseconds(time: Any) -> int:
    """Since 1970 in UTC, or the length of a duration."""
    if isinstance(time, np.datetime64 | np.timedelta64):
        time = pd.Timestamp(time) if isinstance(time, np.datetime64) else pd.Timedelta(time)
    if isinstance(time, pd.Timestamp | pd.Timedelta):
        return int(time.asm8.astype(np.int64)) * _NANOSECONDS[time.unit]
    if isinstance(time, dt.datetime):
        time = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or dt.timedelta())
    elif isinstance(time, dt.date):
        time = time - _EPOCH.date()
    return int(time // dt.timedelta(microseconds=1)) * 1000
