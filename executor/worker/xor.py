"""XOR coding of values that differ in length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from executor.jobs.base import Value

Bytes = NDArray[np.uint8]
#: (batch, function, part, parts). Plain tuples travel to workers much faster than classes do.
TermKey = tuple[int, int, int, int]

digest: Callable[..., int] = xxh3_64_intdigest


def as_bytes(buffer: Any) -> memoryview:
    """A flat view of any contiguous buffer."""
    return np.frombuffer(buffer, np.uint8).data


def part_span(length: int, part: int, parts: int) -> slice:
    """Where a part lies in its value. Parts differ in length by one byte at most."""
    return slice(length * part // parts, length * (part + 1) // parts)


def part_of(value: Value, part: int, parts: int) -> memoryview:
    return value[part_span(len(value), part, parts)]


def xor_into(out: Bytes, buffers: Sequence[Any]) -> Bytes:
    """Fill `out` with the XOR of the buffers, each cut or padded with zeros to its length."""
    arrays = [np.frombuffer(buffer, np.uint8)[: len(out)] for buffer in buffers]
    longest, *others = sorted(arrays, key=len, reverse=True)
    done = 0
    if others:  # the first XOR also serves as the copy
        second = others.pop(0)
        done = len(second)
        np.bitwise_xor(longest[:done], second, out=out[:done])
    out[done : len(longest)] = longest[done:]
    out[len(longest) :] = 0
    for array in others:
        out[: len(array)] ^= array
    return out
