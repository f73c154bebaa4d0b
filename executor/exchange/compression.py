"""Compress values before they are XORed. Every replica makes the same choice and the same bytes.

Columns of 64-bit numbers compress better, and several times as fast, as eight *planes*: the first
byte of every word, then the second, and so on.
"""

import threading

import numpy as np
import zstandard

from executor.exchange import buffers

#: One of these begins each compressed value. So a value that begins with one is always compressed.
IN_ORDER = zstandard.FRAME_HEADER
IN_PLANES = b"\xb5\x2fpl"
MARKS = IN_ORDER, IN_PLANES
TRIAL = 2_000  # bytes, from each of three places in a value
WORTHWHILE = 0.9
WORD = 8

_codecs = threading.local()  # a codec serves one thread at a time


def pays(data: memoryview) -> bool:
    return _best_form(data) is not None


def pack(value: memoryview) -> memoryview:
    """The value compressed, or as it is if that would gain little."""
    if value[:4] in MARKS:
        return _compressed(value, IN_ORDER)
    form = _best_form(value)
    if form is None:
        return value
    packed = _compressed(value, form)
    return packed if len(packed) < WORTHWHILE * len(value) else value


def unpack(packed: memoryview) -> memoryview:
    if packed[:4] == IN_PLANES:
        return _from_planes(zstandard.decompress(packed[4:]))
    if packed[:4] == IN_ORDER:
        return memoryview(zstandard.decompress(packed))
    return packed


def _best_form(data: memoryview) -> bytes | None:
    """The form in which samples of the data shrink most, or None if they hardly shrink."""
    width = min(len(data) // 16, TRIAL) // WORD * WORD
    if width < 100:  # too small to sample
        return IN_ORDER
    starts = (len(data) * eighths // 8 // WORD * WORD for eighths in (1, 4, 7))
    trial = b"".join(data[start : start + width] for start in starts)
    size, form = min((len(_compressed(trial, form)), form) for form in MARKS)
    return form if size < WORTHWHILE * len(trial) else None


def _compressed(data: bytes | memoryview, form: bytes) -> memoryview:
    if not hasattr(_codecs, "compressor"):
        _codecs.compressor = zstandard.ZstdCompressor(level=1)
    if form == IN_PLANES:
        return memoryview(form + _codecs.compressor.compress(_in_planes(data)))
    return memoryview(_codecs.compressor.compress(data))


def _in_planes(data: bytes | memoryview) -> memoryview:
    """The bytes after the last whole word stay at the end."""
    source = np.frombuffer(data, np.uint8)
    planes = buffers.empty(len(source))
    end = len(source) // WORD * WORD
    planes[:end].reshape(WORD, -1)[:] = source[:end].reshape(-1, WORD).T
    planes[end:] = source[end:]
    return planes.data


def _from_planes(data: bytes) -> memoryview:
    source = np.frombuffer(data, np.uint8)
    words = buffers.empty(len(source))
    end = len(source) // WORD * WORD
    for number, plane in enumerate(source[:end].reshape(WORD, -1)):  # quicker than a transpose
        words[number:end:WORD] = plane
    words[end:] = source[end:]
    return words.data
