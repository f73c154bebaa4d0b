"""Read an extent of a file that cannot be entered in the middle, going on from the last extent.

Such a file is compressed, or in an encoding with state, or CSV. A position in it counts what it
unpacks or decodes to. So it may end before its last extent begins, and that extent runs to its end.
"""

import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TextIO, TypeVar

from design import InputError
from executor.io.compression import ByteStream, codec
from executor.io.extents import Extent, Text
from executor.io.storage import LONG_READ_AHEAD, SHORT_READ_AHEAD, InputFile
from executor.io.tables import Header, count_lines

T = TypeVar("T")

STEP = 1 << 20  # what is passed over at a time
MOST_OPEN = 128  # files that one job keeps open between rounds


class Bookmark(NamedTuple):
    """Where the first record at or after `asked` begins."""

    asked: int = 0
    position: int = 0
    lines: int = 0


class Cursor(ABC, Generic[T]):
    _READ_AHEAD = LONG_READ_AHEAD

    def __init__(self, extent: Extent, stamp: str | None) -> None:
        self.path = extent.name
        self.bookmark = Bookmark()
        self._stored = InputFile(extent.name, extent.size, stamp, private=True)
        self._file: Any = self._stored.buffered(self._READ_AHEAD)
        if decompress := codec(extent.name):
            self._file = decompress(self._file)

    def read(self, extent: Extent) -> T:
        with self._stored.reading():
            while self.bookmark.asked < extent.start:
                self._take(min(self.bookmark.asked + STEP, extent.start))
            return self._take(None if extent.is_last else extent.stop)

    @abstractmethod
    def _take(self, stop: int | None) -> T:
        """The records that begin before `stop`, or all that are left."""

    def close(self) -> None:
        self._stored.close()


class RecordCursor(Cursor[bytes]):
    def __init__(self, extent: Extent, stamp: str | None, record_size: int) -> None:
        super().__init__(extent, stamp)
        self._size = record_size

    def _take(self, stop: int | None) -> bytes:
        position = self.bookmark.position
        count = -1 if stop is None else round_up(stop, self._size) - position
        data: bytes = self._file.read(count)
        position += len(data)
        check_whole(self.path, position, self._size)
        self.bookmark = Bookmark(stop or 0, position)
        return data


def round_up(offset: int, record_size: int) -> int:
    return -(-offset // record_size) * record_size


def check_whole(path: str, size: int, record_size: int) -> None:
    if size % record_size:
        raise InputError(f"{path} has {size} bytes: not whole {record_size}-byte records")


class LineCursor(Cursor[Text]):
    """Every line ends in "\\n"."""

    _NEWLINE: str | None = None

    def __init__(self, extent: Extent, stamp: str | None, encoding: str) -> None:
        super().__init__(extent, stamp)
        self._encoding = encoding
        self._text: TextIO = io.TextIOWrapper(self._file, encoding, newline=self._NEWLINE)

    def _take(self, stop: int | None) -> Text:
        before = self.bookmark
        count = None if stop is None else stop - before.position
        with decoding(self.path, self._encoding, self._file):
            text = self._lines(count) if count is None or count > 0 else ""
        self.bookmark = Bookmark(
            stop or 0, before.position + len(text), before.lines + count_lines(text)
        )
        return self._finished(text, before)

    def _lines(self, count: int | None) -> str:
        if count is None:
            return self._text.read()
        return self._text.read(count - 1) + self._text.readline()

    def _finished(self, text: str, before: Bookmark) -> Text:
        if before.position == 0:
            text = without_mark(text, self.path, self._encoding)
        return Text(with_last_end(text), lambda: before.lines)


class RowCursor(LineCursor):
    """Lines keep their own ends, since a quoted one is part of a value."""

    _NEWLINE = ""

    def __init__(self, extent: Extent, stamp: str | None, encoding: str, header: Header) -> None:
        super().__init__(extent, stamp, encoding)
        self._header = header
        self._is_past_header = False

    def _take(self, stop: int | None) -> Text:
        if not self._is_past_header:
            self._is_past_header = True
            length = sum(len(self._text.readline()) for _ in range(self._header.lines))
            self.bookmark = Bookmark(0, length, self._header.lines)
        return super()._take(stop)

    def _lines(self, count: int | None) -> str:
        return self._header.read_rows(self._text, count, self.bookmark.lines)

    def _finished(self, text: str, before: Bookmark) -> Text:
        return Text(with_last_end(text), lambda: before.lines, self._header)


class SeekingRowCursor(RowCursor):
    """For a file in which a byte is a quote or a line end wherever it stands.

    Its positions are bytes, so it can begin at any bookmark that an earlier cursor has noted.
    """

    _READ_AHEAD = SHORT_READ_AHEAD

    def __init__(
        self,
        extent: Extent,
        stamp: str | None,
        encoding: str,
        header: Header,
        bookmarks: set[Bookmark],
    ) -> None:
        super().__init__(extent, stamp, "latin-1", header)
        self._true_encoding = encoding
        self._bookmarks = bookmarks
        if earlier := [mark for mark in bookmarks.copy() if mark.asked <= extent.start]:
            self.bookmark = max(earlier)
            self._file.seek(self.bookmark.position)
            self._is_past_header = True

    def _finished(self, text: str, before: Bookmark) -> Text:
        if self.bookmark.asked:
            self._bookmarks.add(self.bookmark)
        try:
            text = text.encode("latin-1").decode(self._true_encoding)
        except UnicodeDecodeError as error:
            raise not_text(self.path, self._true_encoding, before.position + error.start) from None
        return super()._finished(text, before)


@contextmanager
def decoding(path: str, encoding: str, file: ByteStream) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        unread = len(getattr(error, "object", b"")) - getattr(error, "start", 0)
        raise not_text(path, encoding, file.tell() - unread) from None


def not_text(path: str, encoding: str, near: int) -> InputError:
    return InputError(f"{path} is not {encoding} text near byte {near}; give its `encoding`")


def without_mark(text: str, path: str, encoding: str) -> str:
    """The start of a file, less its byte-order mark."""
    if text.startswith("\ufffe"):  # the mark, in the other byte order
        raise not_text(path, encoding, 0)
    return text.removeprefix("\ufeff")


def with_last_end(text: str) -> str:
    return text + "\n" if text and text[-1] != "\n" else text


class OpenFiles:
    """What one reader keeps on a worker from round to round."""

    def __init__(self) -> None:
        self.headers: dict[str, Header] = {}
        self.bookmarks: dict[str, set[Bookmark]] = {}
        self._idle: list[Cursor[Any]] = []
        self._room = MOST_OPEN
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return OpenFiles, ()

    def read(self, extent: Extent, new_cursor: Callable[[], Cursor[T]]) -> T:
        cursor: Cursor[T] = self._nearest(extent) or new_cursor()
        is_kept = False
        try:
            content = cursor.read(extent)
            is_kept = not extent.is_last and self._keep(cursor)
            return content
        finally:
            if not is_kept:
                cursor.close()

    def _nearest(self, extent: Extent) -> Cursor[Any] | None:
        with self._lock:
            able = [
                c for c in self._idle if c.path == extent.name and c.bookmark.asked <= extent.start
            ]
            cursor = max(able, key=lambda cursor: cursor.bookmark, default=None)
            if cursor:
                self._idle.remove(cursor)
            return cursor

    def _keep(self, cursor: Cursor[Any]) -> bool:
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
