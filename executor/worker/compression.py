"""Compress values before they are XORed. Every replica makes the same choice and the same bytes."""

import threading
from typing import Any

import zstandard

#: Begins every compressed value, so a value that begins with it must be compressed too.
MAGIC = zstandard.FRAME_HEADER
TRIAL = 2_000  # bytes, from each of three places in a value
WORTHWHILE = 0.9

_codecs = threading.local()  # a codec serves one thread at a time


def pays(data: memoryview) -> bool:
    """Whether a few stretches of the data compress well. Small data is simply tried whole."""
    width = min(len(data) // 16, TRIAL)
    if width < 100:
        return True
    starts = (len(data) * eighths // 8 for eighths in (1, 4, 7))
    trial = b"".join(data[start : start + width] for start in starts)
    return len(_compressed(trial)) < WORTHWHILE * len(trial)


def pack(value: memoryview) -> memoryview:
    """The value compressed, or as it is if that would gain little."""
    if value[:4] == MAGIC:
        return _compressed(value)
    packed = _compressed(value) if pays(value) else value
    return packed if len(packed) < WORTHWHILE * len(value) else value


def unpack(packed: memoryview) -> memoryview:
    return memoryview(zstandard.decompress(packed)) if packed[:4] == MAGIC else packed


def _compressed(data: Any) -> memoryview:
    if not hasattr(_codecs, "compressor"):
        _codecs.compressor = zstandard.ZstdCompressor(level=1)
    return memoryview(_codecs.compressor.compress(data))
