"""Read whole records from ranges of files. The client makes a reader, and workers use it.

Most files can be entered anywhere: a reader seeks to the range, and on to the start of a record.
One that is compressed, or in an encoding with state, or CSV, must be read from its beginning. There
a *cursor* stays open from one round to the next, and positions count what the file unpacks or
decodes to. So the file may end before its last range begins, and that range runs to its end.
"""

import codecs
import io
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from math import ceil
from typing import BinaryIO, ClassVar, NamedTuple, Self, TextIO, TypeVar, cast

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from design import InputError
from executor.exchange import buffers
from executor.io.compression import ByteStream, codec, must_be_unpacked, unpacked
from executor.io.ranges import FileRange, FileRanges, InputRecords, Text, length, split
from executor.io.storage import LONG_READ_AHEAD, SHORT_READ_AHEAD, InputFile, open_input
from executor.io.tables import CSV, Header, count_lines, read_lines

T = TypeVar("T")

SAMPLE_WINDOW = 32_000  # bytes that a sample reads in one place
STEP = 1 << 20  # what a cursor passes over at a time
MOST_OPEN = 128  # files that one job keeps open between rounds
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
        return TextReader(encoding)
    if isinstance(input_format, CSV):
        return RowReader(encoding, input_format)
    if str(input_format).lower() == "csv":
        return RowReader(encoding, CSV())
    raise InputError(f'input_format must be "csv" or an executor.CSV; got {input_format!r}')


class _Bookmark(NamedTuple):
    """Where the first record at or after `asked` begins, and the lines before it."""

    asked: int = 0
    position: int = 0
    lines: int = 0


class _Cursor:
    """A file that is open at a bookmark."""

    text: TextIO  # set by `decode`

    def __init__(self, file_range: FileRange, stamp: str | None, read_ahead: int) -> None:
        self.path = file_range.name
        self.bookmark = _Bookmark()
        self._stored = InputFile(file_range.name, file_range.size, stamp, private=True)
        self.file = unpacked(self._stored.buffered(read_ahead), file_range.name)

    def decode(self, encoding: str, newline: str | None) -> Self:
        self.text = io.TextIOWrapper(cast(BinaryIO, self.file), encoding, newline=newline)
        return self

    def read(self, file_range: FileRange, take: Callable[["_Cursor", int | None], T]) -> T:
        """`take(cursor, stop)` reads the records that begin before `stop`, or with None all."""
        with self._stored.reading():
            while self.bookmark.asked < file_range.start:
                take(self, min(self.bookmark.asked + STEP, file_range.start))
            return take(self, None if file_range.is_last else file_range.stop)

    def take_text(self, stop: int | None, read: Callable[[TextIO, int | None], str]) -> str:
        """`read(file, count)` reads the records that begin within `count` characters, or all."""
        _, position, lines = self.bookmark
        text = ""
        with _decoding(self.path, self.text.encoding, self.file):
            if stop is None:
                text = read(self.text, None)
            elif stop > position:
                text = read(self.text, stop - position)
        self.bookmark = _Bookmark(stop or 0, position + len(text), lines + count_lines(text))
        return text

    def close(self) -> None:
        self._stored.close()


class _OpenFiles:
    """What one reader keeps on a worker from round to round. None of it is pickled."""

    def __init__(self) -> None:
        self.headers: dict[str, Header] = {}
        self.bookmarks: dict[str, set[_Bookmark]] = {}
        self._idle: list[_Cursor] = []
        self._room = MOST_OPEN
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return _OpenFiles, ()

    def borrow(self, file_range: FileRange) -> _Cursor | None:
        """The idle cursor that is nearest to the range, without being past its start."""
        with self._lock:
            in_file = [cursor for cursor in self._idle if cursor.path == file_range.name]
            able = [cursor for cursor in in_file if cursor.bookmark.asked <= file_range.start]
            nearest = max(able, key=lambda cursor: cursor.bookmark, default=None)
            if nearest:
                self._idle.remove(nearest)
            return nearest

    def keep(self, cursor: _Cursor) -> bool:
        """False if there is no room for it."""
        with self._lock:
            if len(self._idle) >= self._room:
                return False
            self._idle.append(cursor)
            return True

    def close(self) -> None:
        with self._lock:
            self._room = 0
            while self._idle:
                self._idle.pop().close()


@dataclass(frozen=True)
class FileReader(ABC):
    """Turns ranges into records."""

    #: The version of each file that this worker listed. Any other is refused.
    stamps: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    _open_files: _OpenFiles = field(
        default_factory=_OpenFiles, init=False, compare=False, repr=False
    )

    def expecting(self, stamps: Mapping[str, str]) -> Self:
        """A reader that refuses any other version of these files."""
        return replace(self, stamps=stamps)

    def splittable(self, path: str) -> bool:
        """Whether several batches can share the file. Any file can be cut into rounds."""
        return codec(path) is None

    def seekable(self, path: str) -> bool:
        """Whether a range of the file can be read without reading what comes before it."""
        return self.splittable(path)

    def owned(self, ranges: Iterable[FileRange]) -> FileRanges:
        """A batch's ranges, given that a file that cannot be shared goes with its first byte."""
        owned = []
        for file_range in ranges:
            if self.splittable(file_range.name):
                owned.append(file_range)
            elif file_range.start == 0:
                owned.append(file_range._replace(stop=file_range.size))
        return tuple(owned)

    def check_size(self, path: str, size: int) -> None:
        """Raise InputError if no valid file has that name and size."""
        if reason := must_be_unpacked(path):
            raise InputError(f"{path} {reason}: unpack it first")

    @abstractmethod
    def read(self, ranges: FileRanges) -> InputRecords:
        """The records that the ranges own."""

    def check(self, ranges: Iterable[FileRange]) -> None:
        """Raise InputError if this machine cannot read the ranges."""
        for file_range in {file_range.name: file_range for file_range in ranges}.values():
            with self._open(file_range):
                pass

    def close(self) -> None:
        """Close the files that are open between rounds."""
        self._open_files.close()

    def sample(self, batches: Iterable[FileRanges], share: float) -> InputRecords:
        """About that share of the records, from all over each batch."""
        chosen: list[FileRange] = []
        for batch in batches:
            count = ceil(length(batch) * share / SAMPLE_WINDOW)
            width = Fraction(share) / max(count, 1)
            starts = (Fraction(window, count) for window in range(count))
            for window in split(batch, [(start, start + width) for start in starts]):
                chosen += [file_range for file_range in window if self.splittable(file_range.name)]
            for file_range in batch:
                if not self.splittable(file_range.name):  # only its start is cheap to read
                    chosen.append(file_range._replace(stop=ceil(file_range.stop * share)))
        with closing(replace(self)) as reader:  # the rounds have no use for its cursors
            return reader.read(tuple(chosen))

    def _open(self, file_range: FileRange) -> AbstractContextManager[io.BufferedReader]:
        return open_input(
            file_range.name, file_range.size, self.stamps.get(file_range.name), SHORT_READ_AHEAD
        )

    def _new_cursor(self, file_range: FileRange) -> _Cursor:
        return _Cursor(file_range, self.stamps.get(file_range.name), LONG_READ_AHEAD)

    def _read_on(self, file_range: FileRange, take: Callable[[_Cursor, int | None], T]) -> T:
        """Read with a cursor, and keep it for the file's next range."""
        cursor = self._open_files.borrow(file_range) or self._new_cursor(file_range)
        is_kept = False
        try:
            records = cursor.read(file_range, take)
            is_kept = not file_range.is_last and self._open_files.keep(cursor)
            return records
        finally:
            if not is_kept:
                cursor.close()


@dataclass(frozen=True)
class RecordReader(FileReader):
    """Records of one size, as a `memoryview`."""

    size: int

    def check_size(self, path: str, size: int) -> None:
        super().check_size(path, size)
        if self.splittable(path):
            self._check_whole(path, size)

    def read(self, ranges: FileRanges) -> InputRecords:
        arrays = [self._records(file_range) for file_range in ranges]
        data = arrays[0] if len(arrays) == 1 else buffers.join(arrays)
        return InputRecords(data.data, xxh3_64_intdigest(data.data), ranges)

    def _records(self, file_range: FileRange) -> buffers.Bytes:
        if not self.seekable(file_range.name):
            return np.frombuffer(self._read_on(file_range, self._take), np.uint8)
        start = self._next_record(file_range.start)
        records = buffers.empty(self._next_record(file_range.stop) - start)
        with self._open(file_range) as file:
            file.seek(start)
            file.readinto(records.data)
        return records

    def _take(self, cursor: _Cursor, stop: int | None) -> bytes:
        position = cursor.bookmark.position
        data = cursor.file.read(-1 if stop is None else self._next_record(stop) - position)
        position += len(data)
        self._check_whole(cursor.path, position)
        cursor.bookmark = _Bookmark(stop or 0, position)
        return data

    def _next_record(self, offset: int) -> int:
        """Where the first record at or after the offset begins."""
        return offset + -offset % self.size

    def _check_whole(self, path: str, size: int) -> None:
        if size % self.size:
            raise InputError(f"{path} has {size} bytes: not whole {self.size}-byte records")


@dataclass(frozen=True)
class TextReader(FileReader):
    """Lines, as a `str` in which each ends in "\\n"."""

    encoding: str
    _NEWLINE: ClassVar[str | None] = None  # as for `open`

    def splittable(self, path: str) -> bool:
        is_plain = _STATELESS.match(self.encoding) and "\n".encode(self.encoding) == b"\n"
        return bool(is_plain) and super().splittable(path)

    def read(self, ranges: FileRanges) -> InputRecords:
        hasher = xxh3_64()
        texts = [self._text(file_range, hasher) for file_range in ranges]
        data = "".join(text.content for text in texts)
        return InputRecords(data, hasher.intdigest(), ranges, texts, isinstance(self, RowReader))

    def _text(self, file_range: FileRange, hasher: xxh3_64) -> Text:
        """The range's records. What they were read from is added to the hasher."""
        if not self.seekable(file_range.name):
            text = self._read_on(file_range, self._take)
            hasher.update(text.content.encode(errors="surrogatepass"))
            return text
        with self._open(file_range) as file:
            if file_range.start:  # the line under way belongs to an earlier range
                file.seek(file_range.start - 1)
                _skip_line(file, file_range.stop)
            offset = file.tell()
            raw = file.read(max(file_range.stop - offset, 0))
            if raw and not raw.endswith(b"\n"):
                raw += file.readline()
        hasher.update(raw)
        try:
            content = io.TextIOWrapper(io.BytesIO(raw), self.encoding).read()
        except UnicodeDecodeError as error:
            raise _not_text(file_range.name, self.encoding, offset + error.start) from None
        content = self._tidied(content, file_range.name, offset)
        return Text(content, partial(self._lines_before, file_range, offset))

    def _new_cursor(self, file_range: FileRange) -> _Cursor:
        return super()._new_cursor(file_range).decode(self.encoding, self._NEWLINE)

    def _take(self, cursor: _Cursor, stop: int | None) -> Text:
        before = cursor.bookmark
        content = cursor.take_text(stop, read_lines)
        return Text(self._tidied(content, cursor.path, before.position), lambda: before.lines)

    def _tidied(self, content: str, path: str, position: int) -> str:
        """With no byte-order mark, and with an end to its last line."""
        if position == 0:
            if content.startswith("\ufffe"):  # the mark, in the other byte order
                raise _not_text(path, self.encoding, 0)
            content = content.removeprefix("\ufeff")
        return _with_last_end(content)

    def _lines_before(self, file_range: FileRange, offset: int) -> int:
        with self._open(file_range) as file:
            sizes = (min(1 << 20, offset - start) for start in range(0, offset, 1 << 20))
            return sum(file.read(size).count(b"\n") for size in sizes)


@dataclass(frozen=True)
class RowReader(TextReader):
    """The rows of CSV files, without their headers.

    Lines keep their own ends, since a quoted one is part of a value. A splittable file is first
    read as Latin-1, which shows its quotes and line ends and makes every position a byte. A new
    cursor can then begin at any bookmark that an earlier one has noted.
    """

    options: CSV
    _NEWLINE = ""

    def seekable(self, path: str) -> bool:
        """A line end may be within quotes."""
        return False

    def _text(self, file_range: FileRange, hasher: xxh3_64) -> Text:
        header = self._header(file_range)
        if self.splittable(file_range.name):
            with closing(self._cursor_at_bookmark(file_range)) as cursor:
                text = cursor.read(file_range, self._take)
        else:
            text = self._read_on(file_range, self._take)
        hasher.update(f"{header}{text.content}".encode(errors="surrogatepass"))
        return text

    def _header(self, file_range: FileRange) -> Header:
        headers = self._open_files.headers
        if file_range.name not in headers:
            with self._open(file_range) as stored:
                file = unpacked(stored, file_range.name)
                text = io.TextIOWrapper(cast(BinaryIO, file), self.encoding, newline=self._NEWLINE)
                with _decoding(file_range.name, self.encoding, file):
                    headers[file_range.name] = Header(file_range.name, text, self.options)
        return headers[file_range.name]

    def _cursor_at_bookmark(self, file_range: FileRange) -> _Cursor:
        cursor = _Cursor(file_range, self.stamps.get(file_range.name), SHORT_READ_AHEAD)
        cursor.decode("latin-1", self._NEWLINE)
        noted = self._open_files.bookmarks.setdefault(file_range.name, set()).copy()
        if earlier := [bookmark for bookmark in noted if bookmark.asked <= file_range.start]:
            cursor.bookmark = max(earlier)
            cursor.file.seek(cursor.bookmark.position)
        return cursor

    def _take(self, cursor: _Cursor, stop: int | None) -> Text:
        header = self._open_files.headers[cursor.path]
        if cursor.bookmark == _Bookmark():
            skipped = sum(len(cursor.text.readline()) for _ in range(header.lines))
            cursor.bookmark = _Bookmark(0, skipped, header.lines)
        before = cursor.bookmark
        content = cursor.take_text(stop, partial(header.read_rows, lines_before=before.lines))
        if self.splittable(cursor.path):
            if stop:
                self._open_files.bookmarks[cursor.path].add(cursor.bookmark)
            try:
                content = content.encode("latin-1").decode(self.encoding)
            except UnicodeDecodeError as error:
                raise _not_text(cursor.path, self.encoding, before.position + error.start) from None
        return Text(_with_last_end(content), lambda: before.lines, header)


def _skip_line(file: io.BufferedReader, stop: int) -> None:
    """Pass the next line end, but never scan beyond `stop`: a line may be very long."""
    while (room := stop - file.tell()) > 0 and (data := file.read(min(room, 4096))):
        if (end := data.find(b"\n")) >= 0:
            file.seek(end + 1 - len(data), os.SEEK_CUR)
            return


def _with_last_end(text: str) -> str:
    if text and not text.endswith("\n"):
        return text + "\n"
    return text


@contextmanager
def _decoding(path: str, encoding: str, file: ByteStream) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        unread = len(getattr(error, "object", b"")) - getattr(error, "start", 0)
        raise _not_text(path, encoding, file.tell() - unread) from None


def _not_text(path: str, encoding: str, near: int) -> InputError:
    return InputError(f"{path} is not {encoding} text near byte {near}; give its `encoding`")
