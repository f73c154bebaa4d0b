"""Dask's hash partitioning of rows by numeric columns, done in place.

Dask's own makes a dozen temporary arrays, which costs as much as reading the partition, and a
coded shuffle would pay that on every replica.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from executor.dataframe import hook
from executor.exchange import buffers

_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)  # SplitMix64's finaliser


def is_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def targets(frame: pd.DataFrame, keys: Sequence[Any], meta: Any, outputs: int) -> NDArray[Any]:
    """The output partition that Dask gives each row."""
    columns = [frame[key] for key in keys]
    if all(is_number(column.dtype) for column in columns) and _agrees_with_dask():
        return _targets([column.to_numpy() for column in columns], outputs)
    return np.asarray(hook.dasks_targets(frame, keys, meta, outputs))


def _targets(columns: Sequence[NDArray[Any]], outputs: int) -> NDArray[Any]:
    combined, words, spare = (buffers.empty(len(columns[0]), np.uint64) for _ in range(3))
    combined[:], factor = 0x345678, 1_000_003  # columns are combined as the items of a tuple were
    for left, column in zip(range(len(columns), 0, -1), columns, strict=True):
        floats = words.view(np.float64)
        floats[:] = column
        if column.dtype.kind == "f":  # one spelling of zero, and one of NaN
            floats += 0.0
            floats[np.isnan(floats)] = np.nan
        for shift, multiplier in _STEPS:
            words ^= np.right_shift(words, shift, out=spare)
            words *= np.uint64(multiplier)
        combined ^= words
        combined *= np.uint64(factor)
        factor += 82_520 + 2 * left
    combined += np.uint64(97_531)
    # numpy divides by a constant far faster than it takes the remainder.
    np.floor_divide(combined, outputs, out=spare)
    spare *= np.uint64(outputs)
    combined -= spare
    return combined


@cache
def _agrees_with_dask() -> bool:
    frame = pd.DataFrame({"a": [0.0, -0.0, np.nan, -np.nan, 1.5], "b": [0, 1, -1, 2**53 + 1, 7]})
    ours = _targets([frame.a.to_numpy(), frame.b.to_numpy()], 10_007)
    return np.array_equal(ours, hook.dasks_targets(frame, ["a", "b"], frame, 10_007))
