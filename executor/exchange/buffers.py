"""Large buffers, used again once nothing refers to them.

Dask's nannies make malloc hand every large block back to the kernel, so each new array is faulted
in page by page. That costs a sort more than its sorting does.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

SMALLEST = 64 << 10  # below this, malloc recycles
MOST_IDLE = 48 << 20

Bytes = NDArray[np.uint8]


class _Shelves(defaultdict[int, list[memoryview]]):
    """Idle buffers by their size. It has no lock, since a finalizer may run at any moment."""

    idle = 0


_shelves = _Shelves(list)
_most_idle = MOST_IDLE


def empty(count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Like `numpy.empty`, for a flat array."""
    size = int(count) * np.dtype(dtype).itemsize
    if not SMALLEST <= size <= _most_idle // 2:
        return np.empty(count, dtype)
    step = 1 << (size.bit_length() - 2)  # two sizes for each power of two
    capacity = -(-size // step) * step
    shelves = _shelves
    try:
        memory = shelves[capacity].pop()
        shelves.idle -= capacity
    except IndexError:
        memory = np.empty(capacity, np.uint8).data
    # Every view of this array refers to it, and not to the memory, so it is the last to go.
    array = np.frombuffer(memory, dtype, count)
    weakref.finalize(array, _shelve, shelves, memory).atexit = False
    return array


def join(pieces: Sequence[Any]) -> NDArray[np.uint8]:
    """Flat buffers of bytes, end to end."""
    size = sum(map(len, pieces))
    if size < SMALLEST:
        return np.frombuffer(bytearray().join(pieces), np.uint8)
    out = empty(size)
    view, at = out.data, 0
    for piece in filter(len, pieces):
        view[at : at + len(piece)] = piece
        at += len(piece)
    return out


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Like `array.take`, for rows that are known to exist."""
    if len(rows) * array.itemsize < SMALLEST:
        return array.take(rows, mode="clip")
    return array.take(rows, out=empty(len(rows), array.dtype), mode="clip")


def keep_at_most(size: int) -> None:
    """Limit the bytes of idle buffers, for a worker that has little memory."""
    global _most_idle
    if size < _most_idle:
        release()
    _most_idle = min(size, MOST_IDLE)


def release() -> None:
    """Free the idle buffers. Those still in use are freed when they are done with."""
    global _shelves
    old, _shelves = _shelves, _Shelves(list)
    old.clear()


def _shelve(shelves: _Shelves, memory: memoryview) -> None:
    capacity = len(memory)
    if shelves is _shelves and shelves.idle + capacity <= _most_idle:
        shelves.idle += capacity
        shelves[capacity].append(memory)
