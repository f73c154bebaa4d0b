"""A table of stars and integers, as pasted from a paper or saved from a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from design.errors import InputError
from design.parameters import notice
from design.storage import StrPath, read_text

# A star is None.
Table = list[list[int | None]]

MAX_BYTES = 10_000_000

_COMMENT = re.compile(r"[%#].*")
_STAR = re.compile(r"\\(?:ast|star|bigstar|textasteriskcentered|\*)(?![a-z])|[∗⋆★☆✱⁎]")
_ROW_END = re.compile(r"\\\\(?:\[[^\]]{0,20}\])?|\\cr\b|\\tabularnewline\b")
_LAYOUT = re.compile(
    r"\\begin\{[^}]{0,30}\}(?:\[\w{0,9}\])?(?:\{[^&]{0,200}\})?"
    r"|\\(?:end|cline|label|color|textcolor|cellcolor)\{[^}]{0,60}\}"
    r"|\\(?:hline|\w{1,6}rule|left|right|centering|math\w{2,3}|text\w{0,2}|bf|bm|quad)\b"
    r"|\\[][(),;! ]"
    r"|[][(){}$\"'“”⎛-⎦\u200b\ufeff]"
)
_RULE = re.compile(r"[-+=:,;&|\s]*")
_SEPARATOR = re.compile(r"[,;&|]")
_INTEGER = re.compile(r"(-?\d{1,18})(?:\.0*)?")


class _Line(NamedTuple):
    number: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        return [field for field in self.fields if field]


def read_table(path: StrPath) -> Table:
    """Read a table. Titles, headers, row labels and notes around it are left out, with a notice."""
    lines = list(_lines(read_text(path, MAX_BYTES, "use a smaller array")))
    try:
        return _table(_body(_without_labels(lines)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def format_table(table: Table) -> str:
    """A table as text that `read_table` reads back."""
    cells = [["*" if entry is None else str(entry) for entry in row] for row in table]
    width = max(len(cell) for row in cells for cell in row)
    return "".join(" ".join(cell.rjust(width) for cell in row) + "\n" for row in cells)


def _lines(text: str) -> Iterator[_Line]:
    for number, line in enumerate(unicodedata.normalize("NFKC", text).splitlines(), 1):
        for row in _ROW_END.split(_COMMENT.sub("", line)):
            plain = _LAYOUT.sub(" ", _STAR.sub("*", row))
            if not _RULE.fullmatch(plain):
                yield _Line(number, _fields(plain))


def _fields(row: str) -> list[str]:
    fields = [field.strip() for field in _SEPARATOR.split(row)]
    if len(fields) == 1:
        fields = [field.strip() for field in row.split("\t")]
        if "*" in fields:
            # Beside real stars, a run of tabs is alignment and not a blank cell.
            fields = [field for field in fields if field]
    filled = [field for field in fields if field]
    return filled[0].split() if len(filled) == 1 else fields


def _is_cell(field: str) -> bool:
    return field == "*" or _INTEGER.fullmatch(field) is not None


def _width(lines: list[_Line]) -> int:
    """How many cells the table's rows have."""
    rows = [line for line in lines if "*" in line.fields] or lines
    return Counter(len(line.filled) for line in rows).most_common(1)[0][0] if rows else 0


def _without_labels(lines: list[_Line]) -> list[_Line]:
    width = _width(lines)
    starred = [line for line in lines if "*" in line.fields and len(line.filled) == width]
    if len(starred) < 2 or any(_is_cell(line.filled[0]) for line in starred):
        return lines
    notice(f"the first column ({starred[0].filled[0][:20]!r}, …) is taken as row labels")
    return [
        _Line(line.number, line.fields[line.fields.index(line.filled[0]) + 1 :])
        if len(line.filled) == width
        else line
        for line in lines
    ]


def _body(lines: list[_Line]) -> list[_Line]:
    """From the first row to the last."""
    width = _width(lines)
    rows = [i for i, line in enumerate(lines) if _is_row(line.filled, width)]
    if not rows:
        raise InputError("found no table of * and integers, with one row a line")
    if around := [*lines[: rows[0]], *lines[rows[-1] + 1 :]]:
        numbers = ", ".join(str(line.number) for line in around[:10])
        notice(f"left out of the array, as a title, header or note: line {numbers}")
    return lines[rows[0] : rows[-1] + 1]


def _is_row(fields: list[str], width: int) -> bool:
    """Two signs of three will do, so that a mistyped row is reported and not taken for a title."""
    cells = sum(map(_is_cell, fields))
    signs = ("*" in fields) + (len(fields) == width) + (2 * cells > len(fields))
    return cells == len(fields) or (signs >= 2 and 2 * cells >= len(fields))


def _table(rows: list[_Line]) -> Table:
    width = _width(rows)
    for row in rows:
        if bad := [field for field in row.filled if not _is_cell(field)]:
            raise InputError(f"line {row.number}: {bad[0][:30]!r} is neither * nor an integer")
        if len(row.filled) != width:
            raise InputError(
                f"line {row.number} has {len(row.filled)} cells, where other rows have {width}"
            )
    _check_no_gaps(rows)
    return [[_entry(field) for field in row.filled] for row in rows]


def _check_no_gaps(rows: list[_Line]) -> None:
    """Skipping a blank would shift the cells after it into other columns."""
    for column in zip_longest(*(row.fields for row in rows)):
        if any(column) and not all(column):
            number = next(row.number for row, f in zip(rows, column, strict=True) if not f)
            raise InputError(f"line {number} has an empty cell: write each star as *")


def _entry(field: str) -> int | None:
    integer = _INTEGER.fullmatch(field)
    return int(integer[1]) if integer else None
