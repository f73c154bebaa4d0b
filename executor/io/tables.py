"""CSV files: their header, where their rows end, and each row by column name."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, TextIO

from design import InputError

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ",;\t|"
LONGEST_ROW = 1 << 24  # characters
_LINES_LOOKED_AT = 50
#: A quote or a line end cannot be one.
_POSSIBLE_DELIMITER = re.compile(r"[\x01-\t -!#-~]")
_EXCELS_DELIMITER = re.compile(r'"?sep=(.)"?[\r\n]*', re.IGNORECASE)
_TITLE_HINT = "If a title stands above the header, give executor.CSV(skip=N) as the input_format"


@dataclass(frozen=True)
class CSV:
    """The `input_format` of a job that takes rows. Each file has its own header."""

    #: By default, whichever of comma, semicolon, tab and bar the header has.
    delimiter: str | None = None
    #: The lines above the header.
    skip: int = 0

    def __post_init__(self) -> None:
        if self.delimiter is not None and not _POSSIBLE_DELIMITER.fullmatch(str(self.delimiter)):
            raise InputError(f"`delimiter` must be one ASCII character; got {self.delimiter!r}")
        if type(self.skip) is not int or self.skip < 0:
            raise InputError(f"`skip` must be a number of lines; got {self.skip!r}")


class Row(dict[str, str]):
    """A row's text by column name. A name is also found in another case."""

    __slots__ = ()

    def _spelled(self, name: object) -> str | None:
        """The name as the header spells it, if exactly one column has it."""
        wanted = str(name).strip().casefold()
        found = [column for column in self if column.casefold() == wanted]
        return found[0] if len(found) == 1 else None

    def __missing__(self, name: str) -> str:
        if column := self._spelled(name):
            return self[column]
        error = KeyError(name)
        error.add_note(f"The columns are {', '.join(map(repr, self))}. {_TITLE_HINT}.")
        raise error

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._spelled(name) is not None

    def get(self, name: str, default: object = None) -> object:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)


class Header:
    """What a file's first lines say about the rest."""

    def __init__(self, path: str, file: TextIO, options: CSV) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        self._path = path
        #: The lines up to the header's end.
        self.lines = sum(1 for _ in islice(file, options.skip))
        delimiter = options.delimiter
        head = []  # the header's first line, and some that follow it
        for line in file:
            if self.lines == 0:
                line = line.removeprefix("\ufeff")
            if stated := _EXCELS_DELIMITER.fullmatch(line):
                delimiter = delimiter or stated[1]
            elif line.strip(DELIMITERS + ' "\r\n'):
                head = [line, *islice(file, _LINES_LOOKED_AT)]
                break
            self.lines += 1
        self._delimiter = delimiter or self._guess(head)
        # Files typed by hand have a space after each delimiter, even before a quote.
        self._is_spaced = bool(head) and f"{self._delimiter} " in re.sub('"[^"]*"', "", head[0])
        reader = self._reader(head)
        try:
            self._names = _trimmed([name.strip() for name in next(reader, [])])
        except csv.Error as error:
            raise self._bad_line(self.lines + 1, f"the header is not CSV: {error}") from None
        for name in filter(None, self._names):
            if self._names.count(name) > 1:
                raise self._bad_line(self.lines + 1, f"two columns are named {name!r}")
        self.lines += reader.line_num
        self._whole_rows = _rows_pattern(self._delimiter, self._is_spaced)

    def __repr__(self) -> str:
        return self._delimiter.join(self._names)

    def _guess(self, head: Sequence[str]) -> str:
        """The delimiter that splits the header, and best of all gives every row as many fields."""
        widths = {sign: _widths(head, sign) for sign in DELIMITERS}
        splitting = [sign for sign, found in widths.items() if found and found[0] > 1]
        fitting = [sign for sign in splitting if len(set(widths[sign])) == 1]
        if len(fitting) > 1:
            either = " or ".join(map(repr, fitting))
            raise self._bad_line(
                self.lines + 1,
                f"the delimiter may be {either}; give executor.CSV(delimiter=...) as the "
                "input_format",
            )
        if splitting:
            return max(fitting or splitting, key=lambda sign: widths[sign][0])
        last_rows = [found[1:][-3:] for found in widths.values()]
        if any(some and min(some) > 1 for some in last_rows):
            raise self._bad_line(
                self.lines + 1,
                f"the header has one column, and later lines have more. {_TITLE_HINT}; if there "
                "is one column, give its delimiter",
            )
        return ","

    def _reader(self, lines: Iterable[str]) -> "Reader":
        return csv.reader(
            lines, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True
        )

    def read_rows(self, file: TextIO, count: int | None, lines_before: int) -> str:
        """From a row's start, the rows that begin within `count` characters, or all."""
        text = read_lines(file, count)
        if '"' not in text:
            return text
        ends = self._end_of_rows(text)
        done = text[:ends]
        unfinished = text[ends:]
        while unfinished and (more := _up_to_a_quote(file)):
            unfinished += more
            if self._end_of_rows(unfinished):
                break
            if len(unfinished) > LONGEST_ROW:
                line = lines_before + count_lines(done) + 1
                raise self._bad_line(
                    line, f"a quote is still open after {LONGEST_ROW:,} characters"
                )
        return done + unfinished

    def _end_of_rows(self, text: str) -> int:
        found = self._whole_rows.match(text)
        return found.end() if found else 0

    def rows(self, text: str, lines_before: int) -> Iterator[tuple[int, Row]]:
        """Each row, after the number of lines of the text that come before it."""
        names = self._names
        reader = self._reader(io.StringIO(text, newline=""))
        line = 0
        try:
            for fields in reader:
                if "".join(fields).strip() and not self._is_header(fields):
                    if len(fields) != len(names):
                        self._check_width(fields, lines_before + line + 1)
                    row = Row(zip(names, fields, strict=False))
                    row.pop("", None)
                    yield line, row
                line = reader.line_num
        except csv.Error as error:
            cause = f"a quote is not closed, or text follows it ({error})"
            raise self._bad_line(lines_before + line + 1, cause) from None

    def _is_header(self, fields: list[str]) -> bool:
        """Files that were joined end to end repeat it. In one column it may well be a value."""
        names = self._names
        if len(names) < 2 or len(fields) < len(names):
            return False
        if fields[len(names) - 1].strip() != names[-1]:
            return False
        return _trimmed([field.strip('\ufeff" \t') for field in fields]) == names

    def _check_width(self, fields: list[str], line: int) -> None:
        width = len(self._names)
        if len(fields) < width or "".join(fields[width:]).strip():
            cause = f"the row has {len(fields)} fields, and the header names {width}"
            is_near_the_top = line <= self.lines + 3
            if is_near_the_top and len(fields) > width:
                cause += f". {_TITLE_HINT}"
            raise self._bad_line(line, cause)

    def _bad_line(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {cause}")


def read_lines(file: TextIO, count: int | None) -> str:
    """The lines that begin within `count` characters, or all."""
    if count is None:
        return file.read()
    return file.read(count - 1) + file.readline()


def count_lines(text: str) -> int:
    """Of text that has the file's own line ends."""
    if "\r" not in text:
        return text.count("\n")
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _trimmed(names: list[str]) -> list[str]:
    while names and not names[-1]:
        names.pop()
    return names


def _widths(head: Sequence[str], delimiter: str) -> list[int]:
    """The number of fields in each row that is not empty."""
    rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True, strict=True)
    widths = []
    with suppress(csv.Error):  # the wrong delimiter, or the lines end within a row
        for row in rows:
            if "".join(row).strip(DELIMITERS + " "):
                widths.append(len(row))
    return widths


def _rows_pattern(delimiter: str, is_spaced: bool) -> re.Pattern[str]:
    """Matches as many whole rows as there are. A quote opens a field only at its start."""
    sign = re.escape(delimiter)
    spaces = " *+" if is_spaced else ""
    field = rf'{spaces}(?:"(?:[^"]++|"")*+"|(?!"))[^{sign}\r\n]*+'
    return re.compile(rf"(?:{field}(?:{sign}{field})*+(?:\r\n|\r|\n))*+")


def _up_to_a_quote(file: TextIO) -> str:
    """The next lines, up to the first that could close a field."""
    lines = []
    length = 0
    while length <= LONGEST_ROW and (line := file.readline()):
        lines.append(line)
        length += len(line)
        if '"' in line:
            break
    return "".join(lines)
