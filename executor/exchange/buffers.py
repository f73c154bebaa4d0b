"""Large buffers, used again once nothing refers to them.

Dask's nannies make malloc hand every large block back to the kernel, so each new array is faulted
in page by page. That costs a sort more than its sorting does.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

SMALLEST = 64 << 10  # below this, malloc recycles
MOST_IDLE = 48 << 20

Bytes = NDArray[np.uint8]
#: Bytes, or a contiguous array.
Buffer = bytes | bytearray | memoryview | np.ndarray


class StoredValue(Protocol):
    """The bytes that one block gave one function. They may be on disk: slice to read."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...


class _IdleBuffers(defaultdict[int, list[memoryview]]):
    """By their capacity. It has no lock, since a finalizer may run at any moment."""

    total_bytes = 0


_idle = _IdleBuffers(list)
_most_idle = MOST_IDLE


def empty(count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Like `numpy.empty`, for a flat array."""
    size = int(count) * np.dtype(dtype).itemsize
    if not SMALLEST <= size <= _most_idle // 2:
        return np.empty(count, dtype)
    step = 1 << (size.bit_length() - 2)  # two sizes for each power of two
    capacity = -(-size // step) * step
    idle = _idle
    try:
        memory = idle[capacity].pop()
        idle.total_bytes -= capacity
    except IndexError:
        memory = np.empty(capacity, np.uint8).data
    # Every view of this array refers to it, and not to the memory, so it is the last to go.
    array = np.frombuffer(memory, dtype, count)
    weakref.finalize(array, _put_back, idle, memory).atexit = False
    return array


def join(parts: Sequence[Buffer]) -> Bytes:
    """Flat buffers of bytes, end to end."""
    size = sum(map(len, parts))
    if size < SMALLEST:
        return np.frombuffer(bytearray().join(parts), np.uint8)  # type: ignore[arg-type]
    out = empty(size)
    view = out.data
    at = 0
    for part in filter(len, parts):
        view[at : at + len(part)] = part  # type: ignore[assignment]
        at += len(part)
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
    global _idle
    old = _idle
    _idle = _IdleBuffers(list)
    old.clear()


def _put_back(idle: _IdleBuffers, memory: memoryview) -> None:
    capacity = len(memory)
    if idle is _idle and idle.total_bytes + capacity <= _most_idle:
        idle.total_bytes += capacity
        idle[capacity].append(memory)
