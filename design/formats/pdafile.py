"""A table of stars and integers, as pasted from a paper or saved from a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from design.describe import counted
from design.errors import InputError
from design.parameters import notice
from design.storage import StrPath, read_text

# A star is None.
Table = list[list[int | None]]

MAX_BYTES = 10_000_000

_COMMENT = re.compile(r"[%#].*")
_STAR = re.compile(r"\\(?:ast|star|bigstar|textasteriskcentered|\*)(?![a-z])|[∗⋆★☆✱⁎]")
_ROW_END = re.compile(
    r"\\\\(?:\[[^\]]{0,20}\])?|\\cr\b|\\tabularnewline\b"
    r"|\\begin\{(?:array|tabular)\}(?:\[\w{0,9}\])? ?\{(?:[^{}]|\{[^{}]{0,40}\}){0,400}\}"
    r"|\\(?:begin|end)\{[^}]{0,30}\}(?:\[[\w!]{0,9}\])?"
    r"|\] ?,? ?\["
)
# Papers label a row with the set of servers that map it, and its commas separate no cells.
_SET = re.compile(r"\\?\{(\d{1,4}(?:, ?\d{1,4}){0,40})\\?\}(?=.{0,40}[*\d])")
_LAYOUT = re.compile(
    r"\\(?:cline|label|color|textcolor|cellcolor)\{[^}]{0,60}\}"
    r"|\\(?:hline|hdashline|\w{1,6}rule|left|right|centering|quad)\b"
    r"|\\(?:math\w{2,3}|text\w{0,2}|bf|bm|boldsymbol|boxed|underline)\b"
    r"|\\[][(){},;! ]"
    r"|[][(){}$\"'“”⎛-⎦\u200b\ufeff]"
)
_NAME = re.compile(r"^\s{0,20}\w{1,20} ?= ?(?=\[)")
_WORD = re.compile(r"[^\W\d_]{3}")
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
            plain = _LAYOUT.sub(" ", _SET.sub(_as_word, _STAR.sub(" * ", _NAME.sub("", row))))
            if not _RULE.fullmatch(plain):
                yield _Line(number, _fields(plain))


def _as_word(members: re.Match[str]) -> str:
    return re.sub(", ?", "_", members[0])


def _fields(row: str) -> list[str]:
    fields = [field.strip() for field in (row.split("&") if "&" in row else _SEPARATOR.split(row))]
    if len(fields) == 1:
        fields = [field.strip() for field in row.split("\t")]
        if "*" in fields:
            # Beside real stars, a run of tabs is alignment and not a blank cell.
            fields = [field for field in fields if field]
    filled = [field for field in fields if field]
    cells = " ".join(filled).split()
    # Bars may also just divide a row of spaced cells into blocks.
    blocks = "|" in row and len(cells) > len(filled) and all(map(_is_cell, cells))
    return cells if len(filled) == 1 or blocks else fields


def _is_cell(field: str) -> bool:
    return field == "*" or _INTEGER.fullmatch(field) is not None


def _width(lines: list[_Line]) -> int:
    """How many cells the table's rows have."""
    rows = [line for line in lines if "*" in line.fields] or lines
    return Counter(len(line.filled) for line in rows).most_common(1)[0][0] if rows else 0


def counts_up(entries: list[int | None]) -> bool:
    """Whether these could be row or column numbers."""
    return len(entries) > 1 and any(entries == [*range(n, n + len(entries))] for n in (0, 1))


def _without_labels(lines: list[_Line]) -> list[_Line]:
    width = _width(lines)
    starred = [line for line in lines if "*" in line.fields and len(line.filled) == width]
    if len(starred) < 2:
        return lines
    named = not any(_is_cell(line.filled[0]) for line in starred)
    rows = [ln for ln in lines if len(ln.filled) == width and (named or _is_cell(ln.filled[0]))]
    top = lines.index(rows[0])
    header = lines[top - 1].filled if top and "*" not in lines[top - 1].fields else []
    has_header = len(header) in (width - 1, width)
    # Numbers could be entries, so they are labels only beneath a header.
    if not named and not (has_header and counts_up([_entry(row.filled[0]) for row in rows])):
        return lines
    notice(f"the first column ({starred[0].filled[0][:20]!r}, …) is taken as row labels")
    if has_header and counts_up([_entry(field) for field in header[1 - width :]]):
        notice(f"line {lines[top - 1].number} is taken as column numbers")
        lines = [*lines[: top - 1], *lines[top:]]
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
        raise InputError(
            "found no table: write each cell as * or an integer, with a space, tab, comma, "
            "semicolon or & between cells, and one row a line"
        )
    if around := [*lines[: rows[0]], *lines[rows[-1] + 1 :]]:
        numbers = ", ".join(str(line.number) for line in around[:10])
        notice(f"left out of the array, as a title, header or note: line {numbers}")
    return lines[rows[0] : rows[-1] + 1]


def _is_row(fields: list[str], width: int) -> bool:
    """Two signs of three will do, so that a mistyped row is reported and not taken for a title."""
    if "*" not in fields and any(map(_WORD.search, fields)):
        return False
    cells = sum(map(_is_cell, fields))
    signs = ("*" in fields) + (len(fields) == width) + (2 * cells > len(fields))
    return cells == len(fields) or (signs >= 2 and 2 * cells >= len(fields))


def _table(rows: list[_Line]) -> Table:
    width = _width(rows)
    for row in rows:
        if bad := [field for field in row.filled if not _is_cell(field)]:
            raise InputError(f"line {row.number}: {bad[0][:30]!r} is neither * nor an integer")
        if len(row.filled) != width:
            cells = counted(len(row.filled), "cell", "cells")
            raise InputError(f"line {row.number} has {cells}, where other rows have {width}")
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
