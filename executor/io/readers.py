"""Read whole records from byte ranges of files. The client makes a reader; workers use it."""

import codecs
import io
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from math import ceil
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor.exchange import buffers
from executor.io.compression import codec, must_be_unpacked
from executor.io.source import Chunk, Piece, Pieces, Reader, length, split
from executor.io.storage import open_input

SAMPLE_WINDOW = 32_000  # bytes read in one place
# Bytes fetched from a URL beyond what is asked for: within a file, and when it is read whole.
SHORT_READ_AHEAD, LONG_READ_AHEAD = 64 << 10, 8 << 20


def file_reader(record_size: int | None, encoding: str) -> "FileReader":
    """A reader of binary records of that size, or of lines in that encoding."""
    if record_size is not None:
        if not isinstance(record_size, int) or record_size < 1:
            raise InputError(f"record_size must be a positive integer; got {record_size!r}")
        return RecordReader(record_size)
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"`encoding` must be a text encoding; got {encoding!r}") from None
    return LineReader(codecs.lookup(encoding).name.removesuffix("-sig"))


@dataclass(frozen=True)
class FileReader(Reader):
    """A file that cannot be entered in the middle belongs to the piece with its first byte."""

    #: The version of each file that this worker listed. Any other is refused.
    stamps: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def expecting(self, stamps: Mapping[str, str]) -> Self:
        return replace(self, stamps=stamps)

    def splittable(self, path: str) -> bool:
        return codec(path) is None

    def needed(self, pieces: Iterable[Piece]) -> Pieces:
        """The pieces for which a file must be opened."""
        return tuple(p for p in pieces if p.start == 0 or self.splittable(p.name))

    def check_size(self, path: str, size: int) -> None:
        """Raise InputError if no valid file has that name and size."""
        if reason := must_be_unpacked(path):
            raise InputError(f"{path} {reason}: unpack it first")

    def check(self, pieces: Iterable[Piece]) -> None:
        for piece in {piece.name: piece for piece in self.needed(pieces)}.values():
            with self._open(piece):
                pass

    @contextmanager
    def _open(self, piece: Piece) -> Iterator[Any]:
        """The file's content, decompressed if need be."""
        decompress = codec(piece.name)
        ahead = LONG_READ_AHEAD if decompress else SHORT_READ_AHEAD
        with open_input(piece.name, piece.size, self.stamps.get(piece.name), ahead) as file:
            yield decompress(file) if decompress else file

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

    @abstractmethod
    def _read(self, pieces: Pieces, share: float) -> Chunk:
        """Of a compressed file, only about the first `share` is read."""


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
        return Chunk(data.data, digest(data.data), lambda line: _describe(pieces))

    def _records(self, piece: Piece, share: float) -> Any:
        with self._open(piece) as file:
            if not self.splittable(piece.name):
                data = file.read(self._round_up(ceil(piece.size * share)) if share < 1 else -1)
                self._check_whole(piece.name, len(data))
                return np.frombuffer(data, np.uint8)
            records = buffers.empty(self._round_up(piece.stop) - self._round_up(piece.start))
            file.seek(self._round_up(piece.start))
            if file.readinto(records.data) != len(records):
                raise EOFError("it is shorter than its listed size")
            return records

    def _round_up(self, offset: int) -> int:
        return -(-offset // self.size) * self.size


@dataclass(frozen=True)
class LineReader(FileReader):
    """Lines, as a `str` in which each ends in "\\n"."""

    encoding: str

    def splittable(self, path: str) -> bool:
        return super().splittable(path) and self._has_plain_line_ends()

    def _has_plain_line_ends(self) -> bool:
        """Whether the byte 0A always ends a line, as it does not in UTF-16."""
        return "\n".encode(self.encoding) == b"\n"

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
        with self._open(piece) as file:
            if not self.splittable(piece.name):
                if share < 1 and self._has_plain_line_ends():
                    return 0, file.read(ceil(piece.size * share)) + file.readline()
                return 0, file.read()
            if piece.start:  # the line under way belongs to an earlier piece
                file.seek(piece.start - 1)
                _skip_line(file, piece.stop)
            offset = file.tell()
            raw: bytes = file.read(max(piece.stop - offset, 0))
            return offset, raw + file.readline() if raw and raw[-1:] != b"\n" else raw

    def _decoded(self, raw: bytes, path: str, offset: int) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(raw), self.encoding).read()
        except UnicodeError as error:
            raise self._not_text(path, offset + getattr(error, "start", 0)) from None
        if offset == 0:
            if text.startswith("\ufffe"):  # a byte-order mark, in the other byte order
                raise self._not_text(path, 0)
            text = text.removeprefix("\ufeff")
        return text + "\n" if text and text[-1] != "\n" else text

    def _not_text(self, path: str, near: int) -> InputError:
        return InputError(
            f"{path} is not {self.encoding} text near byte {near}; give its `encoding`"
        )

    def _locate(
        self, pieces: Pieces, offsets: Sequence[int], texts: Sequence[str], line: int | None
    ) -> str:
        if line is not None:
            for piece, offset, text in zip(pieces, offsets, texts, strict=True):
                if line < text.count("\n"):
                    return f"{piece.name}, line {self._lines_before(piece, offset) + line + 1}"
                line -= text.count("\n")
        return _describe(pieces)

    def _lines_before(self, piece: Piece, offset: int) -> int:
        with self._open(piece) as file:
            sizes = (min(1 << 20, offset - start) for start in range(0, offset, 1 << 20))
            return sum(file.read(size).count(b"\n") for size in sizes)


def _skip_line(file: Any, stop: int) -> None:
    """Pass the next line end, but never scan beyond `stop`: a line may be very long."""
    while (room := stop - file.tell()) > 0 and (data := file.read(min(room, 4096))):
        if (end := data.find(b"\n")) >= 0:
            file.seek(end + 1 - len(data), os.SEEK_CUR)
            return


def _describe(pieces: Pieces) -> str:
    shown = [f"{p.name}, bytes {p.start} to {p.stop}" for p in pieces[:3]]
    return "; ".join(shown + [f"{len(pieces) - 3} more files"] * (len(pieces) > 3))
