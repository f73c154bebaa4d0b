"""Dask's hash partitioning of rows, done in place where the keys are numbers or text.

Dask's own makes a dozen temporary arrays and a Python object for each string, which costs more
than all the rest of a shuffle. Ours is used only if it gives Dask's answers on a sample.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from executor.exchange import buffers
from executor.frames import hook

Words = NDArray[np.uint64]

_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)  # SplitMix64's finaliser
#: Python strings that are made at once. More would take fresh memory, which is slow.
_STRINGS = 4_000
#: If more than this part of them are distinct, finding the repeats costs more than it saves.
_VARIED = 0.9
_NULL = np.iinfo(np.uint64).max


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
    ours = targets([frame.a, frame.b, frame.c], 10_007)
    return np.array_equal(ours, hook.join_targets(frame, ["a", "b", "c"], False, 10_007))


def targets(keys: Sequence[pd.Series], outputs: int) -> np.ndarray:
    """The output partition that Dask gives each row. Keys are combined as a tuple's items were."""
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
    for shift, multiplier in _STEPS:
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
        words[text.is_null().to_numpy(zero_copy_only=False)] = _NULL
