"""Read whole records from byte ranges of files."""

import codecs
import io
import lzma
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor import buffers
from executor.io.listing import file_system, is_url
from executor.io.source import Chunk, Piece, Pieces, Reader, length, split

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
ARCHIVES = (".zip", ".tar", ".tgz", *(".tar" + ending for ending in COMPRESSIONS))
SAMPLE_WINDOW = 32_000  # bytes read in one place


def file_reader(record_size: int | None, encoding: str) -> "FileReader":
    """A reader of binary records of that size, or of lines in that encoding."""
    if record_size is not None:
        if not isinstance(record_size, int) or record_size < 1:
            raise InputError(f"record_size must be a positive integer; got {record_size!r}")
        return RecordReader(record_size)
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"encoding must be a text encoding; got {encoding!r}") from None
    return LineReader(codecs.lookup(encoding).name.removesuffix("-sig"))


def compression(path: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(_own_name(path))[1])


def _own_name(path: str) -> str:
    """In lower case, and without the archive or cache that a URL finds it in."""
    return (path.partition("::")[0] if is_url(path) else path).lower()


@contextmanager
def opened(path: str) -> Iterator[Any]:
    try:
        if is_url(path) or compression(path):
            fs, inner = file_system(path)
            with fs.open(inner, "rb", compression=compression(path)) as file:
                yield file
        else:  # fsspec's wrapper costs more than a small read does
            with open(path, "rb") as file:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


class FileReader(Reader):
    """A file that cannot be entered in the middle belongs to the piece with its first byte."""

    def splittable(self, path: str) -> bool:
        return compression(path) is None

    def needed(self, pieces: Iterable[Piece]) -> Pieces:
        """The pieces for which a file must be opened."""
        return tuple(p for p in pieces if p.start == 0 or self.splittable(p.name))

    def check_size(self, path: str, size: int) -> None:
        """Raise InputError if no valid file has that name and size."""
        if _own_name(path).endswith(ARCHIVES):  # its headers would be mapped as data
            raise InputError(f"{path} is an archive: unpack it first")

    def check(self, pieces: Iterable[Piece]) -> None:
        for path in dict.fromkeys(piece.name for piece in self.needed(pieces)):
            with opened(path):
                pass

    def sample(self, pieces: Iterable[Pieces], share: float) -> Chunk:
        chosen: list[Piece] = []
        for batch in pieces:
            count = ceil(length(batch) * share / SAMPLE_WINDOW)
            width = Fraction(share) / max(count, 1)
            starts = (Fraction(window, count) for window in range(count))
            windows = split(batch, [(start, start + width) for start in starts])
            chosen += (p for window in windows for p in window if self.splittable(p.name))
            chosen += (p for p in self.needed(batch) if not self.splittable(p.name))
        return self._read(tuple(chosen), share)

    def read(self, pieces: Pieces) -> Chunk:
        return self._read(self.needed(pieces), 1)

    def _read(self, pieces: Pieces, share: float) -> Chunk:
        """Of a compressed file, only about the first `share` is read."""
        raise NotImplementedError


@dataclass(frozen=True)
class RecordReader(FileReader):
    """Records of one size, as a `memoryview`."""

    size: int

    def check_size(self, path: str, size: int) -> None:
        super().check_size(path, size)
        if self.splittable(path):
            self._check_whole(path, size)

    def _check_whole(self, path: str, size: int) -> None:
        if size % self.size:
            raise InputError(f"{path} has {size} bytes: not whole {self.size}-byte records")

    def _read(self, pieces: Pieces, share: float) -> Chunk:
        arrays = [self._records(piece, share) for piece in pieces]
        data = arrays[0] if len(arrays) == 1 else buffers.join(arrays)
        return Chunk(data.data, digest(data), lambda line: describe(pieces))

    def _records(self, piece: Piece, share: float) -> Any:
        with opened(piece.name) as file:
            if not self.splittable(piece.name):
                data = file.read(self._up(ceil(piece.size * share)) if share < 1 else -1)
                self._check_whole(piece.name, len(data))
                return np.frombuffer(data, np.uint8)
            records = buffers.empty(self._up(piece.stop) - self._up(piece.start))
            file.seek(self._up(piece.start))
            if file.readinto(records.data) != len(records):
                raise EOFError("it has shrunk since the job began")
            return records

    def _up(self, offset: int) -> int:
        return -(-offset // self.size) * self.size


@dataclass(frozen=True)
class LineReader(FileReader):
    """Lines, as a `str` in which each ends in "\\n"."""

    encoding: str

    def splittable(self, path: str) -> bool:
        return super().splittable(path) and "\n".encode(self.encoding) == b"\n"

    def _read(self, pieces: Pieces, share: float) -> Chunk:
        hasher, texts, offsets = xxh3_64(), [], []
        for piece in pieces:
            offset, raw = self._lines(piece, share)
            hasher.update(raw)
            texts.append(self._decoded(raw, piece.name, offset))
            offsets.append(offset)
        locate = partial(self._locate, pieces, offsets, texts)
        return Chunk("".join(texts), hasher.intdigest(), locate)

    def _lines(self, piece: Piece, share: float) -> tuple[int, bytes]:
        with opened(piece.name) as file:
            if not self.splittable(piece.name):
                if share < 1 and self.splittable(""):
                    return 0, file.read(ceil(piece.size * share)) + file.readline()
                return 0, file.read()
            if piece.start:  # the line under way belongs to an earlier piece
                file.seek(piece.start - 1)
                _skip_line(file, piece.stop)
            offset = file.tell()
            raw: bytes = file.read(max(piece.stop - offset, 0))
            return offset, raw + file.readline() if raw and raw[-1:] != b"\n" else raw

    def _decoded(self, raw: bytes, path: str, offset: int) -> str:
        encoding = "utf-8-sig" if self.encoding == "utf-8" and offset == 0 else self.encoding
        try:
            text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
        except UnicodeError as error:
            near = offset + getattr(error, "start", 0)
            raise InputError(
                f"{path} is not {self.encoding} text near byte {near}; give its --encoding"
            ) from None
        return text + "\n" if text and text[-1] != "\n" else text

    def _locate(
        self, pieces: Pieces, offsets: Sequence[int], texts: Sequence[str], line: int | None
    ) -> str:
        if line is not None:
            for piece, offset, text in zip(pieces, offsets, texts, strict=True):
                if line < text.count("\n"):
                    return f"{piece.name}, line {_lines_before(piece.name, offset) + line + 1}"
                line -= text.count("\n")
        return describe(pieces)


def _skip_line(file: Any, stop: int) -> None:
    """Pass the next line end, but never scan beyond `stop`: a line may be very long."""
    while (room := stop - file.tell()) > 0 and (data := file.read(min(room, 4096))):
        if (end := data.find(b"\n")) >= 0:
            file.seek(end + 1 - len(data), os.SEEK_CUR)
            return


def _lines_before(path: str, offset: int) -> int:
    with opened(path) as file:
        sizes = (min(1 << 20, offset - start) for start in range(0, offset, 1 << 20))
        return sum(file.read(size).count(b"\n") for size in sizes)


def describe(pieces: Pieces) -> str:
    shown = [f"{p.name}, bytes {p.start} to {p.stop}" for p in islice(pieces, 3)]
    return "; ".join(shown + [f"{len(pieces) - 3} more files"] * (len(pieces) > 3))
