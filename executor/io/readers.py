"""Read whole records from extents of files. The client makes a reader; workers use it."""

import codecs
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from math import ceil
from typing import BinaryIO, Self, cast

import numpy as np
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as digest

from design import InputError
from executor.exchange import buffers
from executor.io import cursors
from executor.io.compression import codec, must_be_unpacked
from executor.io.cursors import OpenFiles
from executor.io.extents import Chunk, Extent, Extents, Text, length, split
from executor.io.storage import SHORT_READ_AHEAD, open_input
from executor.io.tables import CSV, Header

SAMPLE_WINDOW = 32_000  # bytes read in one place
#: In these encodings, what follows a line end decodes alike whatever came before it.
_STATELESS = re.compile(r"utf-8|ascii|iso8859|cp\d|mac-|koi8|euc_|gb|big5|shift_jis|tis-")


def file_reader(
    record_size: int | None, encoding: str, input_format: str | CSV | None = None
) -> "FileReader":
    """A reader of binary records of that size, or else of lines or rows in that encoding."""
    if record_size is not None:
        if not isinstance(record_size, int) or record_size < 1:
            raise InputError(f"record_size must be a positive integer; got {record_size!r}")
        if input_format is not None:
            raise InputError("a job has either a record_size or an input_format, not both")
        return RecordReader(record_size)
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"`encoding` must be a text encoding; got {encoding!r}") from None
    encoding = codecs.lookup(encoding).name.removesuffix("-sig")
    if input_format is None:
        return LineReader(encoding)
    if isinstance(input_format, CSV):
        return RowReader(encoding, input_format)
    if str(input_format).lower() == "csv":
        return RowReader(encoding, CSV())
    raise InputError(f'input_format must be "csv" or an executor.CSV; got {input_format!r}')


@dataclass(frozen=True)
class FileReader(ABC):
    """Turns extents into records."""

    #: The version of each file that this worker listed. Any other is refused.
    stamps: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    _open_files: OpenFiles = field(default_factory=OpenFiles, init=False, compare=False, repr=False)

    def expecting(self, stamps: Mapping[str, str]) -> Self:
        """A reader that refuses any other version of these files."""
        return replace(self, stamps=stamps)

    def splittable(self, path: str) -> bool:
        """Whether several batches can share the file. Any file can be cut into rounds."""
        return codec(path) is None

    def seekable(self, path: str) -> bool:
        """Whether an extent of the file can be read without reading what comes before it."""
        return self.splittable(path)

    def owned(self, extents: Iterable[Extent]) -> Extents:
        """A batch's extents, given that a file that cannot be shared goes with its first byte."""
        owned = []
        for extent in extents:
            if self.splittable(extent.name):
                owned.append(extent)
            elif extent.start == 0:
                owned.append(extent._replace(stop=extent.size))
        return tuple(owned)

    def check_size(self, path: str, size: int) -> None:
        """Raise InputError if no valid file has that name and size."""
        if reason := must_be_unpacked(path):
            raise InputError(f"{path} {reason}: unpack it first")

    @abstractmethod
    def read(self, extents: Extents) -> Chunk:
        """The records that the extents own."""

    def check(self, extents: Iterable[Extent]) -> None:
        """Raise InputError if this machine cannot read the extents."""
        for extent in {extent.name: extent for extent in extents}.values():
            with self._open(extent):
                pass

    def close(self) -> None:
        """Close the files that are open between rounds."""
        self._open_files.close()

    def _open(self, extent: Extent) -> AbstractContextManager[io.BufferedReader]:
        return open_input(extent.name, extent.size, self.stamps.get(extent.name), SHORT_READ_AHEAD)

    def sample(self, extents: Iterable[Extents], share: float) -> Chunk:
        """About that share of the records, from all over each batch."""
        chosen: list[Extent] = []
        for batch in extents:
            count = ceil(length(batch) * share / SAMPLE_WINDOW)
            width = Fraction(share) / max(count, 1)
            starts = (Fraction(window, count) for window in range(count))
            for window in split(batch, [(start, start + width) for start in starts]):
                chosen += [extent for extent in window if self.splittable(extent.name)]
            for extent in batch:
                if not self.splittable(extent.name):  # only its start is cheap to read
                    chosen.append(extent._replace(stop=ceil(extent.stop * share)))
        with closing(replace(self)) as reader:  # the rounds have no use for its cursors
            return reader.read(tuple(chosen))


@dataclass(frozen=True)
class RecordReader(FileReader):
    """Records of one size, as a `memoryview`."""

    size: int

    def check_size(self, path: str, size: int) -> None:
        super().check_size(path, size)
        if self.splittable(path):
            cursors.check_whole(path, size, self.size)

    def read(self, extents: Extents) -> Chunk:
        arrays = [self._records(extent) for extent in extents]
        data = arrays[0] if len(arrays) == 1 else buffers.join(arrays)
        return Chunk(data.data, digest(data.data), extents)

    def _records(self, extent: Extent) -> buffers.Bytes:
        if not self.seekable(extent.name):
            cursor = partial(cursors.RecordCursor, extent, self.stamps.get(extent.name), self.size)
            return np.frombuffer(self._open_files.read(extent, cursor), np.uint8)
        start = cursors.round_up(extent.start, self.size)
        records = buffers.empty(cursors.round_up(extent.stop, self.size) - start)
        with self._open(extent) as file:
            file.seek(start)
            file.readinto(records.data)
        return records


@dataclass(frozen=True)
class TextReader(FileReader):
    """Text, as a `str` that ends in "\\n"."""

    encoding: str

    def splittable(self, path: str) -> bool:
        is_plain = _STATELESS.match(self.encoding) and "\n".encode(self.encoding) == b"\n"
        return bool(is_plain) and super().splittable(path)

    def read(self, extents: Extents) -> Chunk:
        hasher = xxh3_64()
        texts = [self._text(extent, hasher) for extent in extents]
        data = "".join(text.content for text in texts)
        return Chunk(data, hasher.intdigest(), extents, texts, isinstance(self, RowReader))

    @abstractmethod
    def _text(self, extent: Extent, hasher: xxh3_64) -> Text:
        """The extent's records. What they were read from is added to the hasher."""


@dataclass(frozen=True)
class LineReader(TextReader):
    def _text(self, extent: Extent, hasher: xxh3_64) -> Text:
        if not self.seekable(extent.name):
            cursor = partial(
                cursors.LineCursor, extent, self.stamps.get(extent.name), self.encoding
            )
            text = self._open_files.read(extent, cursor)
            hasher.update(text.content.encode(errors="surrogatepass"))
            return text
        offset, raw = self._lines(extent)
        hasher.update(raw)
        content = self._decoded(raw, extent.name, offset)
        return Text(content, partial(self._lines_before, extent, offset))

    def _lines(self, extent: Extent) -> tuple[int, bytes]:
        with self._open(extent) as file:
            if extent.start:  # the line under way belongs to an earlier extent
                file.seek(extent.start - 1)
                _skip_line(file, extent.stop)
            offset = file.tell()
            raw = file.read(max(extent.stop - offset, 0))
            if raw and not raw.endswith(b"\n"):
                raw += file.readline()
        return offset, raw

    def _decoded(self, raw: bytes, path: str, offset: int) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(raw), self.encoding).read()
        except UnicodeDecodeError as error:
            raise cursors.not_text(path, self.encoding, offset + error.start) from None
        if offset == 0:
            text = cursors.without_mark(text, path, self.encoding)
        return cursors.with_last_end(text)

    def _lines_before(self, extent: Extent, offset: int) -> int:
        with self._open(extent) as file:
            sizes = (min(1 << 20, offset - start) for start in range(0, offset, 1 << 20))
            return sum(file.read(size).count(b"\n") for size in sizes)


@dataclass(frozen=True)
class RowReader(TextReader):
    """The rows of CSV files, without their headers."""

    options: CSV

    def seekable(self, path: str) -> bool:
        """A line end may be within quotes."""
        return False

    def _text(self, extent: Extent, hasher: xxh3_64) -> Text:
        header = self._header(extent)
        given = extent, self.stamps.get(extent.name), self.encoding, header
        if self.splittable(extent.name):
            bookmarks = self._open_files.bookmarks.setdefault(extent.name, set())
            with closing(cursors.SeekingRowCursor(*given, bookmarks)) as cursor:
                text = cursor.read(extent)
        else:
            text = self._open_files.read(extent, partial(cursors.RowCursor, *given))
        hasher.update(f"{header}{text.content}".encode(errors="surrogatepass"))
        return text

    def _header(self, extent: Extent) -> Header:
        headers = self._open_files.headers
        if extent.name not in headers:
            with self._open(extent) as stored:
                decompress = codec(extent.name)
                file = decompress(stored) if decompress else stored
                text = io.TextIOWrapper(cast(BinaryIO, file), self.encoding, newline="")
                with cursors.decoding(extent.name, self.encoding, file):
                    headers[extent.name] = Header(extent.name, text, self.options)
        return headers[extent.name]


def _skip_line(file: io.BufferedReader, stop: int) -> None:
    """Pass the next line end, but never scan beyond `stop`: a line may be very long."""
    while (room := stop - file.tell()) > 0 and (data := file.read(min(room, 4096))):
        if (end := data.find(b"\n")) >= 0:
            file.seek(end + 1 - len(data), os.SEEK_CUR)
            return
