"""Hash the keys of rows, in two ways.

`as_dask_does` is for the shuffles of a query, whose rows must go where Dask would send them. Dask's
own code makes a dozen temporary arrays and a Python object for each string, which costs more than
all the rest of a shuffle. Ours works in place, and is used only if it agrees with Dask on a sample.

`by_value` is for `executor.shuffle`, where equal keys must meet whichever dtypes hold them. Each
key first becomes a 64-bit word: a number's bits as a float, a time's nanoseconds, a string's
digest. A whole column and a single object of the same value give the same word.
"""

import datetime as dt
import struct
from collections.abc import Hashable, Sequence
from functools import cache
from numbers import Number
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor.exchange import buffers
from executor.frames import hook
from executor.frames.worker.codec import Values, values_of
from executor.jobs.values import key_bytes

Words = NDArray[np.uint64]

# As Dask does

_MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)  # SplitMix64's finaliser
#: Python strings that are made at once. More would take fresh memory, which is slow.
_STRINGS = 4_000
#: If more than this share of them are distinct, finding the repeats costs more than it saves.
_VARIED = 0.9
_DASKS_NULL = np.iinfo(np.uint64).max


def can_hash(dtype: object) -> bool:
    return _is_number(dtype) or (isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow")


@cache
def agrees_with_dask() -> bool:
    frame = pd.DataFrame(
        {
            "a": [0.0, -0.0, np.nan, -np.nan, 1.5],
            "b": [0, 1, -1, 2**53 + 1, 7],
            "c": pd.array(["", None, "é😀", "x" * 20, ""], "string[pyarrow]"),
        }
    )
    ours = as_dask_does([frame.a, frame.b, frame.c], 10_007)
    return np.array_equal(ours, hook.join_targets(frame, ["a", "b", "c"], False, 10_007))


def as_dask_does(keys: Sequence[pd.Series], outputs: int) -> np.ndarray:
    """The output partition that Dask gives each row. The constants are those of pandas' hash."""
    combined, words, spare = (buffers.empty(len(keys[0]), np.uint64) for _ in range(3))
    combined[:] = 0x345678
    factor = 1_000_003
    for number, key in enumerate(keys):
        if _is_number(key.dtype):
            _hash_numbers(key.to_numpy(), words, spare)
        else:
            _hash_text(pa.array(key.array), words)
        combined ^= words
        combined *= np.uint64(factor)
        factor += 82_520 + 2 * (len(keys) - number)
    combined += np.uint64(97_531)
    # numpy divides by a constant far faster than it takes the remainder.
    np.floor_divide(combined, outputs, out=spare)
    spare *= np.uint64(outputs)
    combined -= spare
    return combined


def _is_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _hash_numbers(numbers: np.ndarray, words: Words, spare: Words) -> None:
    floats = words.view(np.float64)
    floats[:] = numbers
    if numbers.dtype.kind == "f":  # one spelling of zero, and one of NaN
        floats += 0.0
        floats[np.isnan(floats)] = np.nan
    for shift, multiplier in _MIXING:
        words ^= np.right_shift(words, shift, out=spare)
        words *= np.uint64(multiplier)


def _hash_text(text: pa.Array | pa.ChunkedArray, words: Words) -> None:
    """Where strings repeat often, each distinct one is hashed once."""
    text = pa.chunked_array(text)
    sample = text[:_STRINGS]
    if len(sample.unique()) > _VARIED * len(sample):
        _hash_each(text, words)
        return
    encoded = text.combine_chunks().dictionary_encode(null_encoding="encode")
    hashes = buffers.empty(len(encoded.dictionary), np.uint64)
    _hash_each(encoded.dictionary, hashes)
    words[:] = pa.array(hashes).take(encoded.indices).to_numpy()


def _hash_each(text: pa.Array | pa.ChunkedArray, words: Words) -> None:
    filled = text.fill_null("") if text.null_count else text
    for start in range(0, len(text), _STRINGS):
        strings = filled[start : start + _STRINGS].to_numpy(zero_copy_only=False)
        words[start : start + len(strings)] = pd.util.hash_array(strings, categorize=False)
    if text.null_count:
        words[text.is_null().to_numpy(zero_copy_only=False)] = _DASKS_NULL


# By value

_NULL = 1
_WORD = 1 << 64
_MIXER = 0x9E3779B97F4A7C15  # odd, so multiplying by it loses nothing
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = dt.datetime(1970, 1, 1)


def by_value(frame: pd.DataFrame, on: Sequence[Hashable]) -> Words:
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
        codes = np.arange(len(values))
        distinct = values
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
        word = len(key)
        for item in key:
            word = (word * _MIXER + _word(item)) % _WORD
        return word
    if isinstance(key, frozenset | set | dict):
        return sum(map(_word, key.items() if isinstance(key, dict) else key)) % _WORD
    if pd.isna(key):
        return _NULL
    if isinstance(key, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        return _nanoseconds(key) % _WORD
    if isinstance(key, complex | np.complexfloating):
        return _word((key.real, key.imag) if key.imag else key.real)
    if isinstance(key, Number | np.bool_):
        return _number_word(cast(float, key))
    if isinstance(key, pd.Interval):
        return _word((key.left, key.right))
    if isinstance(key, dt.time):
        return _word(dt.datetime.combine(_EPOCH, key))
    return digest(key_bytes(key))


def _number_word(key: float) -> int:
    try:
        return int(struct.unpack("Q", struct.pack("d", float(key) + 0.0))[0])
    except OverflowError:
        return _number_word(float("inf" if key > 0 else "-inf"))


def _nanoseconds(time: dt.date | dt.timedelta | np.datetime64 | np.timedelta64) -> int:
    """Since 1970 in UTC, or the length of a duration."""
    if isinstance(time, np.datetime64):
        return _nanoseconds(pd.Timestamp(time))
    if isinstance(time, np.timedelta64):
        return _nanoseconds(pd.Timedelta(time))
    if isinstance(time, pd.Timestamp | pd.Timedelta):
        return int(time.asm8.astype(np.int64)) * _NANOSECONDS[time.unit]
    if isinstance(time, dt.datetime):
        time = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or dt.timedelta())
    elif isinstance(time, dt.date):
        time = time - _EPOCH.date()
    return time // dt.timedelta(microseconds=1) * 1000
