"""Decompress input on a worker. Any damage, in any stream of a file, is an error."""

import io
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from executor.io.storage import LONG_READ_AHEAD, FileInfo, once_a_version, open_input
from executor.io.urls import is_url, split_url

if TYPE_CHECKING:
    from bz2 import BZ2Decompressor
    from lzma import LZMADecompressor

    from _typeshed import WriteableBuffer

ByteStream = io.BufferedIOBase
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")
_OTHER_CODECS = (".snappy", ".lzo", ".deflate")


def _gzip(file: ByteStream) -> ByteStream:
    import gzip

    return gzip.open(file)


def _bz2(file: ByteStream) -> ByteStream:
    import bz2

    return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))


def _xz(file: ByteStream) -> ByteStream:
    import lzma

    return io.BufferedReader(_Streams(file, lzma.LZMADecompressor))


def _zstd(file: ByteStream) -> ByteStream:
    # Not the `zstandard` package, whose reader takes a truncated file for a whole one.
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.open(file)


def _lz4(file: ByteStream) -> ByteStream:
    import lz4.frame

    content: ByteStream = lz4.frame.open(file)
    return content


_CODECS: dict[str, Callable[[ByteStream], ByteStream]] = {
    ".gz": _gzip,
    ".gzip": _gzip,
    ".bz2": _bz2,
    ".xz": _xz,
    ".lzma": _xz,
    ".zst": _zstd,
    ".zstd": _zstd,
    ".lz4": _lz4,
}


def _own_name(path: str) -> str:
    """In lower case, without the rest of a chain of URLs, or a web address's query."""
    if is_url(path):
        path = split_url(path).link
    name = path.lower()
    if name.startswith(("http://", "https://")):
        return name.partition("?")[0]
    return name


@lru_cache(maxsize=16)  # each read of a block asks several times
def codec(path: str) -> Callable[[ByteStream], ByteStream] | None:
    """What turns the open file into one of its content, if its name says that it is compressed."""
    return _CODECS.get(os.path.splitext(_own_name(path))[1])


def unpacked(stored: ByteStream, path: str) -> ByteStream:
    """The content of the open file, whether or not it is compressed."""
    decompress = codec(path)
    return decompress(stored) if decompress else stored


@once_a_version
def unpacked_size(path: str, info: FileInfo) -> int:
    """Counted, since what a format states is absent, or only of one stream, or wraps at 4 GB."""
    total = 0
    with open_input(path, info.size, info.stamp, LONG_READ_AHEAD) as stored:
        file = unpacked(stored, path)
        while data := file.read(1 << 18):
            total += len(data)
    return total


def must_be_unpacked(path: str) -> str | None:
    """Why the file cannot be read as it is, if so. An archive's headers would pass for data."""
    name = _own_name(path)
    is_compressed_tar = codec(path) and os.path.splitext(name)[0].endswith(".tar")
    if name.endswith(_ARCHIVES) or is_compressed_tar:
        return "is an archive"
    if name.endswith(_OTHER_CODECS):
        return "is compressed in a format that is not supported"
    return None


class _Streams(io.RawIOBase):
    """Compressed streams end to end. `bz2.open` and `lzma.open` drop a damaged later one."""

    def __init__(
        self, file: ByteStream, decompressor: type["BZ2Decompressor | LZMADecompressor"]
    ) -> None:
        self._file = file
        self._decompressor = decompressor
        self._stream = decompressor()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer)
        content = b""
        while not content:
            if self._stream.eof:
                if not (data := self._next_start()):
                    return 0
                self._stream = self._decompressor()
            elif not self._stream.needs_input:
                data = b""
            elif not (data := self._file.read(1 << 16)):
                raise EOFError("the compressed file ends too soon")
            content = self._stream.decompress(data, len(view))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _next_start(self) -> bytes:
        """The first bytes of the next stream. Zeros after a stream are padding."""
        data: bytes = self._stream.unused_data.lstrip(b"\0")
        while not data and (more := self._file.read(1 << 16)):
            data = more.lstrip(b"\0")
        return data
