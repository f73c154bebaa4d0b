r"""Read a table of stars and labels, as pasted from a paper or saved from a spreadsheet.

    Table 2: an array            a title, which is left out
         & 1    & 2    \\        a header, which is left out
    W_1  & \ast & 1    \\        rows, with their names in the first column
    W_2  & 1    & \ast \\

The text is stripped of its markup, and cut into lines of *fields*. The lines with a star show how
wide the table is and what its labels look like. Those that fit are the rows.

To leave out a row would be to prove another array than the user's. So all that is left out gets a
notice, and a line that could be a badly typed row is an error.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, zip_longest
from statistics import mode
from typing import NamedTuple

from design.display import counted, shortened
from design.errors import InputError, notice
from design.fileio import StrPath, read_text

#: A star is None. A label is an integer, or the text of a letter, a set or a tuple.
StarOrLabel = int | str | None
Grid = list[list[StarOrLabel]]

MAX_BYTES = 10_000_000

_INTEGER = re.compile(r"(-?\d{1,18})(?:\.0*)?")
#: Such as a, s_12, \alpha or a set. Four letters in a row are a word, and \dots is no label.
_LABEL = re.compile(r"(?!.*dots)(?:\\[A-Za-z]{2,10})?(?!.*[^\W\d_]{4})[\w｛｝（），′]{0,200}")
_TWO_LETTERS = r"[^\W\d_]{2}"
_WORD = re.compile(r"[^\W\d_]{3}")


def read_table(path: StrPath) -> Grid:
    """Read a table. Titles, headers, row labels and notes around it are left out, with a notice."""
    text = read_text(path, MAX_BYTES, "use a smaller array")
    lines = _without_alignment(list(_lines(text)))
    cells = _Cells(lines)
    try:
        _check_named_columns(lines)
        lines = _without_row_labels(lines, cells)
        return _grid(_rows(lines, cells), cells)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def format_table(table: Grid) -> str:
    """A table as text that `read_table` reads back."""
    rows = []
    for row in table:
        rows.append(["*" if entry is None else str(entry) for entry in row])
    width = max(map(len, chain(*rows)))
    lines = []
    for cells in rows:
        lines.append(" ".join(cell.rjust(width) for cell in cells) + "\n")
    return "".join(lines)


def counts_up(entries: Sequence[StarOrLabel]) -> bool:
    """Whether these could be row or column numbers."""
    from_0 = list(range(len(entries)))
    from_1 = list(range(1, len(entries) + 1))
    return len(entries) > 1 and list(entries) in (from_0, from_1)


# From text to lines of fields

#: From % or # to the end of the line. A spreadsheet's #REF! or #N/A stands for a cell.
_COMMENT = re.compile(r"(?:%|#(?![A-Z/0]{3,5}[!?]|N/A)).*")
_ROW_END = re.compile(
    r"\\\\(?:\[[-\d. ]{0,9}\\?[a-z]{2,20}\])?|\\cr\b|\\tabularnewline\b"  # \\ or \\[2pt]
    r"|\\begin\{(?:array|tabular)\}(?:\[\w{0,9}\])? ?\{(?:[^{}]|\{[^{}]{0,40}\}){0,400}\}"
    r"|\\(?:begin|end)\{[^}]{0,30}\}(?:\[[\w!]{0,9}\])?"
    r"|\] ?,? ?\["  # between nested lists
)
#: As in P = [
_ASSIGNMENT = re.compile(r"^\s{0,20}\w{1,20} ?= ?(?=\[)")
_STAR = re.compile(r"\\(?:ast|star|bigstar|textasteriskcentered|\*)(?![a-z])|[∗⋆★☆✱⁎]")
_SUBSCRIPT = re.compile(r"(?<=_)\{(\w{1,20})\}")
_PRIME = re.compile(r"(?<!['\w])(\w{1,20})('{1,3})")
_MEMBER = r"[\w｛｝（），]{1,80}"
_SET_OR_TUPLE = re.compile(rf"\\?([{{(]) ?({_MEMBER}(?: ?, ?{_MEMBER}){{1,40}}) ?\\?[}})]")
_MARKUP = re.compile(
    r"\\(?:cline|label|color|textcolor|cellcolor)\{[^}]{0,60}\}"
    r"|\\(?:hline|hdashline|\w{1,6}rule|left|right|centering|quad)\b"
    r"|\\(?:math\w{2,3}|text\w{0,2}|bf|bm|boldsymbol|boxed|underline)\b"
    r"|\\[][(){},;! ]"
    r"|[][(){}$\"'“”⎛-⎦\u200b\ufeff]"  # brackets, quotes and invisible characters
)
#: A line with nothing but separators, such as |---|---|
_RULING = re.compile(r"[-+=:,;&|\s]*")
_SEPARATOR = re.compile(r"[,;&|]")


class _Line(NamedTuple):
    number: int
    #: Some may be empty.
    fields: list[str]
    separator: str

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.fields))

    @property
    def has_star(self) -> bool:
        return "*" in self.fields


def _lines(text: str) -> Iterator[_Line]:
    """One line of LaTeX may give several lines here, which keep its number."""
    for number, line in enumerate(_plain(text).splitlines(), 1):
        for row in _ROW_END.split(_COMMENT.sub("", line)):
            row = _ASSIGNMENT.sub("", row)
            row = _STAR.sub(" * ", row)
            row = _with_labels_joined(row)
            row = _MARKUP.sub(" ", row)
            if not _RULING.fullmatch(row):
                found = _SEPARATOR.search(row) or re.search("\t", row)
                yield _Line(number, _fields(row), found[0] if found else " ")


def _with_labels_joined(row: str) -> str:
    """Respell labels such as {1, 2}, (a, {1, 2}), s_{12} and a' so that each is one word.

    Their brackets and commas become wide ones, which are neither markup nor separators.
    """
    row = _SUBSCRIPT.sub(r"\1", row)
    row = _PRIME.sub(lambda found: found[1] + "′" * len(found[2]), row)
    if _SET_OR_TUPLE.fullmatch(row.strip(" \t,;")):
        return row  # The brackets are around a whole row.
    inner_joined = _SET_OR_TUPLE.sub(_as_word, row)
    return _SET_OR_TUPLE.sub(_as_word, inner_joined)


def _as_word(found: re.Match[str]) -> str:
    members = re.split(" ?, ?", found[2])
    if found[1] == "(":
        return f"（{'，'.join(members)}）"
    members.sort(key=lambda member: (len(member), member))
    return f"｛{'，'.join(members)}｝"


def _plain(text: str) -> str:
    """With wide and other unusual forms of characters as the usual ones."""
    return unicodedata.normalize("NFKC", text)


def _fields(row: str) -> list[str]:
    if "&" in row:
        fields = row.split("&")
    elif _SEPARATOR.search(row):
        fields = _SEPARATOR.split(row)
    else:
        fields = row.split("\t")
    fields = list(map(str.strip, fields))
    filled = [field for field in fields if field]
    words = " ".join(filled).split()
    # Bars may also just divide a row of spaced cells into blocks.
    in_blocks = "|" in row and all(word == "*" or _LABEL.fullmatch(word) for word in words)
    if len(words) > len(filled) and (len(filled) == 1 or in_blocks):
        return words
    return fields


def _without_alignment(lines: list[_Line]) -> list[_Line]:
    """Drop the blanks in runs of tabs, unless they are a spreadsheet's empty cells.

    A spreadsheet gives every row as many fields, and does not double every tab.
    """
    rows = [line for line in lines if line.separator == "\t" and line.has_star]
    gaps = set()
    for row in rows:
        gaps.update(re.findall("\t+", "\t".join(row.fields).strip()))
    equally_long = len({len(row.fields) for row in rows}) <= 1
    if equally_long and gaps != {"\t\t"}:
        return lines
    tidied = []
    for line in lines:
        if line.separator == "\t":
            line = line._replace(fields=line.filled)
        tidied.append(line)
    return tidied


# What the cells of this table look like


class _Cells:
    """A table's labels are all integers, or else they look like those beside its stars."""

    def __init__(self, lines: list[_Line]) -> None:
        self.is_label = cache(self._is_label)
        rows = [line.filled for line in lines if line.has_star]
        if not any(row[0] == "*" for row in rows):  # The first column may name the rows.
            rows = [row[1:] for row in rows]
        beside_stars = [field for field in chain(*rows) if field != "*"]
        lettered = [field for field in beside_stars if _is_lettered(field)]
        #: Empty if the labels are integers.
        self._forms: set[str] = set()
        if 2 * len(lettered) > len(beside_stars):
            self._forms = set(map(_form, lettered))
        # A set of one member has lost its braces with the markup.
        if any(form.startswith("｛") for form in self._forms):
            self._forms |= {_form(field) for field in beside_stars if field.isdigit()}

    def _is_label(self, field: str) -> bool:
        if self._forms:
            return bool(_LABEL.fullmatch(field)) and _form(field) in self._forms
        return bool(_INTEGER.fullmatch(field))

    def __contains__(self, field: str) -> bool:
        return field == "*" or self.is_label(field)


def _is_lettered(field: str) -> bool:
    """Whether it could be a label that is no integer."""
    return bool(_LABEL.fullmatch(field)) and not _INTEGER.fullmatch(field)


def _form(label: str) -> str:
    """What a label looks like: W12 like f3, and {1,2} like {2,4} but not like {1,2,3}."""
    return _without_numbers(re.sub(r"\\?[^\W\d_]+′*", "a", label))


def _without_numbers(label: str) -> str:
    return re.sub(r"\d+", "0", label)


def _width(lines: list[_Line]) -> int:
    """How many cells the table's rows have."""
    rows = [line for line in lines if line.has_star] or lines
    if not rows:
        return 0
    return mode(len(line.filled) for line in rows)


def _columns(rows: list[_Line]) -> list[tuple[str | None, ...]]:
    return list(zip_longest(*(row.fields for row in rows)))


def _entry(field: str) -> StarOrLabel:
    if field == "*":
        return None
    if integer := _INTEGER.fullmatch(field):
        return int(integer[1])
    return _plain(field)


def _are_numbering(fields: Sequence[str]) -> bool:
    return counts_up([_entry(field) for field in fields])


# The names of columns and rows


def _check_named_columns(lines: list[_Line]) -> None:
    """A blank column at the edge is a margin, unless the header names it."""
    rows = [line for line in lines if line.has_star]
    if not rows or rows[0] is lines[0]:
        return
    header = lines[lines.index(rows[0]) - 1]
    in_use = [any(column) for column in _columns(rows)]
    names_every_column = all(name for name, used in zip_longest(header.fields, in_use) if used)
    if not names_every_column:
        return
    for name, used in zip(header.fields, in_use, strict=False):
        if name and not used:
            raise InputError(
                f"the column under {_plain(name)[:20]!r} on line {header.number} is empty: "
                "write each star as *, or delete that column"
            )


def _without_row_labels(lines: list[_Line], cells: _Cells) -> list[_Line]:
    """Without a first column that names or numbers the rows, and the column numbers beside it."""
    width = _width(lines)
    full = [line for line in lines if len(line.filled) == width]
    starred = [line for line in full if line.has_star]
    firsts = [line.filled[0] for line in starred]
    if len(starred) < 2 or any("*" in first for first in firsts):
        return lines
    # What could be entries are labels only if a header sets their column apart.
    if any(first in cells and _INTEGER.fullmatch(first) for first in firsts):
        rows = [line for line in full if line.filled[0] in cells]
        header = _header(lines, rows[0], width)
        if not header or not _are_numbering([row.filled[0] for row in rows]):
            return lines
    else:
        header = _header(lines, starred[0], width)
        if not header and any(first in cells for first in firsts):
            _check_first_column_is_entries(starred)
            return lines
    notice(f"the first column ({_plain(firsts[0])[:20]!r}, …) is taken as row labels")
    if header and _are_numbering(header.filled[1 - width :]):
        notice(f"line {header.number} is taken as column numbers")
        lines = [line for line in lines if line is not header]
    return [_without_first(line) if len(line.filled) == width else line for line in lines]


def _header(lines: list[_Line], first_row: _Line, width: int) -> _Line | None:
    """The line above, if its corner is empty, or is like neither its neighbour nor a row's name."""
    top = lines.index(first_row)
    if top == 0 or width < 2:
        return None
    above = lines[top - 1]
    names = above.filled
    names_are_alike = len(set(map(_form, names[1 - width :]))) <= 1
    if above.has_star or len(names) not in (width - 1, width) or not names_are_alike:
        return None
    if len(names) == width - 1:
        return above
    corner = names[0]
    like_a_row = _form(corner) == _form(first_row.filled[0]) and not _WORD.search(corner)
    like_a_column = _without_numbers(corner) == _without_numbers(names[1])
    all_letters = all(len(name) == 1 and name.isalpha() for name in names)
    if like_a_row or like_a_column or all_letters:
        return None
    return above


def _check_first_column_is_entries(rows: list[_Line]) -> None:
    """A starless column of letters is surely entries only if one of them is used again."""
    counts = Counter(chain.from_iterable(row.filled for row in rows))
    if all(counts[row.filled[0]] == 1 for row in rows):
        raise InputError(
            f"the first column ({_plain(rows[0].filled[0])[:20]!r}, …) has no star, and could be "
            "row labels or entries: delete it, or move it to the right"
        )


def _without_first(line: _Line) -> _Line:
    first = line.fields.index(line.filled[0])
    return line._replace(fields=line.fields[first + 1 :])


# The rows


def _rows(lines: list[_Line], cells: _Cells) -> list[_Line]:
    """The lines from the first row to the last."""
    width = _width(lines)
    places = [place for place, line in enumerate(lines) if _is_row(line.filled, width, cells)]
    if not places:
        raise InputError(
            "found no table: write each cell as * or a label, with a space, tab, comma, "
            "semicolon or & between cells, and one row a line"
        )
    above = lines[: places[0]]
    below = lines[places[-1] + 1 :]
    for line in above:
        name, *rest = line.filled
        numbers_columns = name.isalpha() and _are_numbering(rest)  # as in: server 1 2 3 4
        if not numbers_columns:
            _check_not_a_row(line, width, cells, above=True)
    for line in below:
        _check_not_a_row(line, width, cells, above=False)
    if around := above + below:
        numbers = ", ".join(str(line.number) for line in around[:10])
        notice(f"left out of the array, as a title, header or note: line {numbers}")
    return lines[places[0] : places[-1] + 1]


def _is_row(fields: list[str], width: int, cells: _Cells) -> bool:
    """Two signs of three will do, so that a mistyped row is reported and not taken for a title."""
    if "*" not in fields and any(map(_WORD.search, fields)):
        return False
    fitting = len([field for field in fields if field in cells])
    if fitting == len(fields):
        return True
    signs = ["*" in fields, len(fields) == width, 2 * fitting > len(fields)]
    return signs.count(True) >= 2 and 2 * fitting >= len(fields)


def _grid(rows: list[_Line], cells: _Cells) -> Grid:
    width = _width(rows)
    if len({len(row.fields) for row in rows}) == 1:
        _check_no_gaps(rows)  # A spreadsheet's empty cell is the cause of a short row.
    grid = []
    for row in rows:
        for field in row.filled:
            if field not in cells:
                shown = repr(_plain(field)[:30])
                raise InputError(
                    f"line {row.number}: {shown} is neither * nor a label like the rest"
                )
        if len(row.filled) != width:
            has = counted(len(row.filled), "cell", "cells")
            raise InputError(f"line {row.number} has {has}, where other rows have {width}")
        grid.append([_entry(field) for field in row.filled])
    _check_no_gaps(rows)
    if all(row.separator in ",;\t" and "" in row.fields for row in rows):
        notice("an empty column at the edge is left out; if it stands for stars, write each as *")
    return grid


def _check_no_gaps(rows: list[_Line]) -> None:
    """Skipping a blank would shift the cells after it into other columns."""
    columns = _columns(rows)
    used = [k for k, column in enumerate(columns) if any(column)]
    for column in columns[used[0] : used[-1] + 1]:
        for row, field in zip(rows, column, strict=True):
            if not field:
                advice = "write each star as *"
                if not any(column):
                    advice += ", or delete that column"
                raise InputError(f"line {row.number} has an empty cell: {advice}")


# Telling a title, header or note from a row that is badly typed
#
# Words cut a line into stretches, and no stretch may look like a row:
#
#     Table 2: a * marks 1 of 6 batches        [a *] [1] [6]     a caption
#     The array P = * * 2 1                    [* * 2 1]         a row

#: Markdown's *this* and **this**.
_EMPHASIS = re.compile(rf"(?:\*{{2,9}} ?|\*)({_TWO_LETTERS}[^*]{{0,200}})\*+")
#: Stars and numbers that belong to prose.
_PHRASE = re.compile(
    r"\b\w{1,20}\*? ?="  # r* =
    rf"|{_TWO_LETTERS}\.? \d{{1,9}}[.:](?!\d)"  # Table 2:
    rf"|\b\d{{1,9}} ?[x×] ?\d{{1,9}}(?= {_TWO_LETTERS})"  # 6 × 4 array
    r"|\b(?:\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b"  # a date
)
_TOKEN = re.compile(r"\*|[^\s*=:]+")
_ELLIPSIS = re.compile(r"\.\.|[⋮⋯⋱]|\\\w?dots")


def _check_not_a_row(line: _Line, width: int, cells: _Cells, *, above: bool) -> None:
    """For a line `above` or below a table whose rows have `width` cells."""
    text = " ".join(line.filled)
    stretches = _stretches(text, cells)
    if len(stretches) == 1:
        could_be_row = not _are_names(stretches[0], width, cells, above)
    else:
        fills_a_row = len(text.split()) == width
        could_be_row = any(_is_rowlike(tokens, width, cells, fills_a_row) for tokens in stretches)
    if could_be_row:
        raise InputError(
            f"line {line.number}, {shortened(_plain(text), 50)!r}, could hold a row of the array: "
            f"write a row as {counted(width, 'separate cell', 'separate cells')} and nothing else, "
            "and put # before a title or a remark"
        )


def _stretches(text: str, cells: _Cells) -> list[list[str]]:
    text = _EMPHASIS.sub(r" \1 ", text)
    text = _PHRASE.sub(" phrase ", text)
    stretches: list[list[str]] = [[]]
    for token in _TOKEN.findall(text):
        is_word = re.search(_TWO_LETTERS, _ELLIPSIS.sub("", token)) and not cells.is_label(token)
        if is_word:
            stretches.append([])
        else:
            stretches[-1].append(token)
    return stretches


def _are_names(tokens: Sequence[str], width: int, cells: _Cells, above: bool) -> bool:
    """Whether a line with no words is a stray sign, the array's name or its columns' names."""
    if any(token in cells or _ELLIPSIS.search(token) for token in tokens):
        return False
    if len(tokens) == 1:
        return not re.match(r"\W*\d", tokens[0])
    all_differ = len(set(tokens)) == len(tokens)
    return all_differ and (above or len(tokens) < width - 1)


def _is_rowlike(stretch: Sequence[str], width: int, cells: _Cells, fills_a_row: bool) -> bool:
    if "*" in stretch:
        entries = [token for token in stretch if re.search(r"[\w*]", token)]
        sure = [token for token in entries if token == "*" or token.isdigit()]
        return len(sure) >= 2 or len(entries) >= min(3, width)
    labels = len(list(filter(cells.is_label, stretch)))
    if labels < 2:
        return False
    return fills_a_row or len(stretch) >= width or labels >= max(3, width - 1)
