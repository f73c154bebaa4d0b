"""A table of stars and labels, as pasted from a paper or saved from a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from statistics import mode
from typing import NamedTuple

from design.display import counted, shortened
from design.errors import InputError, notice
from design.fileio import StrPath, read_text

# A star is None. A label is an integer, or the text of a letter, a set or a tuple.
StarOrLabel = int | str | None
Grid = list[list[StarOrLabel]]

MAX_BYTES = 10_000_000

# A spreadsheet's #REF! or #N/A stands for a cell.
_COMMENT = re.compile(r"(?:%|#(?![A-Z/0]{3,5}[!?]|N/A)).*")
_STAR = re.compile(r"\\(?:ast|star|bigstar|textasteriskcentered|\*)(?![a-z])|[∗⋆★☆✱⁎]")
_ROW_END = re.compile(
    r"\\\\(?:\[[-\d. ]{0,9}\\?[a-z]{2,20}\])?|\\cr\b|\\tabularnewline\b"
    r"|\\begin\{(?:array|tabular)\}(?:\[\w{0,9}\])? ?\{(?:[^{}]|\{[^{}]{0,40}\}){0,400}\}"
    r"|\\(?:begin|end)\{[^}]{0,30}\}(?:\[[\w!]{0,9}\])?"
    r"|\] ?,? ?\["
)
# A set or a tuple is one label. It is respelt in wide signs, which separate no cells.
_MEMBER = r"[\w｛｝（），]{1,80}"
_GROUP = re.compile(rf"\\?([{{(]) ?({_MEMBER}(?: ?, ?{_MEMBER}){{1,40}}) ?\\?[}})]")
_SUBSCRIPT = re.compile(r"(?<=_)\{(\w{1,20})\}")
_PRIME = re.compile(r"(?<!['\w])(\w{1,20})('{1,3})")
_LABEL = re.compile(r"(?!.*dots)(?:\\[A-Za-z]{2,10})?(?!.*[^\W\d_]{4})[\w｛｝（），′]{0,200}")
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

IsLabel = Callable[[str], bool]

_TWO_LETTERS = r"[^\W\d_]{2}"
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


class _KnownField(str):
    """A field that can be an entry of this table."""


class _Line(NamedTuple):
    number: int
    fields: list[str]
    separator: str

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.fields))

    @property
    def has_star(self) -> bool:
        return "*" in self.fields


def read_table(path: StrPath) -> Grid:
    """Read a table. Titles, headers, row labels and notes around it are left out, with a notice."""
    lines = _without_alignment(list(_lines(read_text(path, MAX_BYTES, "use a smaller array"))))
    is_label = _label_test(lines)
    try:
        lines = _with_cells_marked(lines, is_label)
        _check_named_columns(lines)
        return _table(_body(_without_labels(lines), is_label))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def format_table(table: Grid) -> str:
    """A table as text that `read_table` reads back."""
    cells = [["*" if entry is None else str(entry) for entry in row] for row in table]
    width = max(len(cell) for row in cells for cell in row)
    return "".join(" ".join(cell.rjust(width) for cell in row) + "\n" for row in cells)


def _lines(text: str) -> Iterator[_Line]:
    for number, line in enumerate(unicodedata.normalize("NFKC", text).splitlines(), 1):
        for row in _ROW_END.split(_COMMENT.sub("", line)):
            plain = _LAYOUT.sub(" ", _with_labels_joined(_STAR.sub(" * ", _NAME.sub("", row))))
            if not _RULE.fullmatch(plain):
                found = _SEPARATOR.search(plain) or re.search("\t", plain)
                yield _Line(number, _fields(plain), found[0] if found else " ")


def _with_labels_joined(row: str) -> str:
    """Respell labels such as {1, 2}, (a, {1, 2}), s_{12} and a' so that each is one word."""
    row = _PRIME.sub(lambda found: found[1] + "′" * len(found[2]), _SUBSCRIPT.sub(r"\1", row))
    if _GROUP.fullmatch(row.strip(" \t,;")):
        return row  # The brackets are around a whole row.
    return _GROUP.sub(_as_word, _GROUP.sub(_as_word, row))


def _as_word(group: re.Match[str]) -> str:
    members = re.split(" ?, ?", group[2])
    if group[1] == "(":
        return f"（{'，'.join(members)}）"
    return f"｛{'，'.join(sorted(members, key=lambda member: (len(member), member)))}｝"


def _plain(field: str) -> str:
    return unicodedata.normalize("NFKC", field)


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


def _label_test(lines: list[_Line]) -> IsLabel:
    """Labels are all integers, or else they look like those beside the stars."""
    rows = [line.filled for line in lines if line.has_star]
    if not any(row[0] == "*" for row in rows):  # the first column may name the rows
        rows = [row[1:] for row in rows]
    inner = [field for field in chain(*rows) if field != "*"]
    labels = [field for field in inner if _LABEL.fullmatch(field) and not _INTEGER.fullmatch(field)]
    forms: set[str] = set()
    if 2 * len(labels) > len(inner):
        forms = set(map(_form, labels))
    # A set of one member has lost its braces with the markup.
    if any(form.startswith("｛") for form in forms):
        forms |= {_form(field) for field in inner if field.isdigit()}

    def is_label(field: str) -> bool:
        if forms:
            return bool(_LABEL.fullmatch(field)) and _form(field) in forms
        return bool(_INTEGER.fullmatch(field))

    return is_label


def _with_cells_marked(lines: list[_Line], is_label: IsLabel) -> list[_Line]:
    def marked(field: str) -> str:
        return _KnownField(field) if field == "*" or is_label(field) else field

    return [line._replace(fields=list(map(marked, line.fields))) for line in lines]


def _form(label: str) -> str:
    """What a label looks like: W12 like f3, and {1,2} like {2,4} but not like {1,2,3}."""
    return re.sub(r"\d+", "0", re.sub(r"\\?[^\W\d_]+′*", "a", label))


def _is_cell(field: str) -> bool:
    return isinstance(field, _KnownField)


def _width(lines: list[_Line]) -> int:
    """How many cells the table's rows have."""
    rows = [line for line in lines if line.has_star] or lines
    if not rows:
        return 0
    return mode(len(line.filled) for line in rows)


def counts_up(entries: Sequence[StarOrLabel]) -> bool:
    """Whether these could be row or column numbers."""
    from_0 = list(range(len(entries)))
    from_1 = list(range(1, len(entries) + 1))
    return len(entries) > 1 and list(entries) in (from_0, from_1)


def _without_labels(lines: list[_Line]) -> list[_Line]:
    """Without a first column that names or numbers the rows, and the column numbers beside it."""
    width = _width(lines)
    starred = [line for line in lines if line.has_star and len(line.filled) == width]
    firsts = [line.filled[0] for line in starred]
    if len(starred) < 2 or any("*" in first for first in firsts):
        return lines
    numbered = any(_is_cell(first) and _INTEGER.fullmatch(first) for first in firsts)
    rows = [line for line in lines if len(line.filled) == width]
    if numbered:
        rows = [row for row in rows if _is_cell(row.filled[0])]
    header = _header(lines, rows[0] if numbered else starred[0], width)
    # What could be entries are labels only if a header sets their column apart.
    if numbered and not (header and counts_up([_entry(row.filled[0]) for row in rows])):
        return lines
    if not header and any(map(_is_cell, firsts)):
        _check_first_column_is_entries(starred)
        return lines
    notice(f"the first column ({_plain(firsts[0])[:20]!r}, …) is taken as row labels")
    if header and counts_up([_entry(field) for field in header.filled[1 - width :]]):
        notice(f"line {header.number} is taken as column numbers")
        lines = [line for line in lines if line is not header]
    return [_without_first(line) if len(line.filled) == width else line for line in lines]


def _header(lines: list[_Line], first_row: _Line, width: int) -> _Line | None:
    """The line above, if its corner is empty, or is like neither its neighbour nor a row's name."""
    top = lines.index(first_row)
    if not top or width < 2 or lines[top - 1].has_star:
        return None
    names = lines[top - 1].filled
    if len(names) not in (width - 1, width) or len(set(map(_form, names[1 - width :]))) > 1:
        return None
    if len(names) == width - 1:
        return lines[top - 1]
    corner = names[0]
    like_a_row = _form(corner) == _form(first_row.filled[0]) and not _WORD.search(corner)
    like_a_column = re.sub(r"\d+", "0", corner) == re.sub(r"\d+", "0", names[1])
    lettered = all(len(name) == 1 and name.isalpha() for name in names)
    if like_a_row or like_a_column or lettered:
        return None
    return lines[top - 1]


def _check_first_column_is_entries(rows: list[_Line]) -> None:
    """A starless column of letters is surely entries only if one of them is used again."""
    counts = Counter(field for row in rows for field in row.filled)
    if all(counts[row.filled[0]] == 1 for row in rows):
        raise InputError(
            f"the first column ({_plain(rows[0].filled[0])[:20]!r}, …) has no star, and could be "
            "row labels or entries: delete it, or move it to the right"
        )


def _without_first(line: _Line) -> _Line:
    return line._replace(fields=line.fields[line.fields.index(line.filled[0]) + 1 :])


def _body(lines: list[_Line], is_label: IsLabel) -> list[_Line]:
    """From the first row to the last."""
    width = _width(lines)
    rows = [i for i, line in enumerate(lines) if _is_row(line.filled, width)]
    if not rows:
        raise InputError(
            "found no table: write each cell as * or a label, with a space, tab, comma, "
            "semicolon or & between cells, and one row a line"
        )
    above = lines[: rows[0]]
    below = lines[rows[-1] + 1 :]
    for line in above:
        if not _numbers_columns(line):
            _check_not_a_row(line, width, is_label, above=True)
    for line in below:
        _check_not_a_row(line, width, is_label, above=False)
    if around := above + below:
        numbers = ", ".join(str(line.number) for line in around[:10])
        notice(f"left out of the array, as a title, header or note: line {numbers}")
    return lines[rows[0] : rows[-1] + 1]


def _numbers_columns(line: _Line) -> bool:
    """Whether it is a header such as `server 1 2 3 4`."""
    return counts_up([_entry(field) for field in line.filled[1:]]) and line.filled[0].isalpha()


def _check_not_a_row(line: _Line, width: int, is_label: IsLabel, *, above: bool) -> None:
    text = " ".join(line.filled)
    if _could_be_row(text, width, is_label, above=above):
        raise InputError(
            f"line {line.number}, {shortened(_plain(text), 50)!r}, could hold a row of the array: "
            f"write a row as {counted(width, 'separate cell', 'separate cells')} and nothing else, "
            "and put # before a title or a remark"
        )


def _is_row(fields: list[str], width: int) -> bool:
    """Two signs of three will do, so that a mistyped row is reported and not taken for a title."""
    if "*" not in fields and any(map(_WORD.search, fields)):
        return False
    cells = sum(map(_is_cell, fields))
    if cells == len(fields):
        return True
    signs = ["*" in fields, len(fields) == width, 2 * cells > len(fields)]
    return signs.count(True) >= 2 and 2 * cells >= len(fields)


def _table(rows: list[_Line]) -> Grid:
    width = _width(rows)
    if len({len(row.fields) for row in rows}) == 1:
        _check_no_gaps(rows)
    for row in rows:
        if bad := [field for field in row.filled if not _is_cell(field)]:
            raise InputError(
                f"line {row.number}: {_plain(bad[0])[:30]!r} is neither * nor a label like the rest"
            )
        if len(row.filled) != width:
            cells = counted(len(row.filled), "cell", "cells")
            raise InputError(f"line {row.number} has {cells}, where other rows have {width}")
    _check_no_gaps(rows)
    if all(row.separator in ",;\t" and "" in row.fields for row in rows):
        notice("an empty column at the edge is left out; if it stands for stars, write each as *")
    return [[_entry(field) for field in row.filled] for row in rows]


def _check_no_gaps(rows: list[_Line]) -> None:
    """Skipping a blank would shift the cells after it into other columns."""
    columns = list(zip_longest(*(row.fields for row in rows)))
    used = [k for k, column in enumerate(columns) if any(column)]
    for column in columns[used[0] : used[-1] + 1]:
        if not all(column):
            row = rows[list(map(bool, column)).index(False)]
            advice = "write each star as *"
            if not any(column):
                advice += ", or delete that column"
            raise InputError(f"line {row.number} has an empty cell: {advice}")


def _check_named_columns(lines: list[_Line]) -> None:
    """A blank column at the edge is a margin, unless the header names it."""
    starred = [i for i, line in enumerate(lines) if line.has_star]
    if not starred or not starred[0]:
        return
    header = lines[starred[0] - 1]
    columns = [any(cells) for cells in zip_longest(*(lines[i].fields for i in starred))]
    pairs = list(zip_longest(header.fields, columns))
    if all(name for name, used in pairs if used):
        for name, used in pairs:
            if name and used is False:
                raise InputError(
                    f"the column under {_plain(name)[:20]!r} on line {header.number} is empty: "
                    "write each star as *, or delete that column"
                )


def _entry(field: str) -> StarOrLabel:
    if integer := _INTEGER.fullmatch(field):
        return int(integer[1])
    return None if field == "*" else _plain(field)


# Telling a title, header or note beside an array from a row of it that is badly typed
#
# To leave out a row would be to prove another array than the user's, so a doubtful line counts as
# a row. Words cut a line into stretches, and no stretch may look like one:
#
#     Table 2: a * marks 1 of 6 batches        [a *] [1] [6]     a caption
#     The array P = * * 2 1                    [* * 2 1]         a row


def _could_be_row(line: str, width: int, is_label: IsLabel, *, above: bool) -> bool:
    """For a line `above` or below a table whose rows have `width` cells."""
    tokens = _TOKEN.findall(_PHRASE.sub(" phrase ", _EMPHASIS.sub(r" \1 ", line)))
    stretches: list[list[str]] = [[]]
    for token in tokens:
        if re.search(_TWO_LETTERS, _ELLIPSIS.sub("", token)) and not is_label(token):
            stretches.append([])
        else:
            stretches[-1].append(token)
    if len(stretches) == 1:
        return not _are_names(tokens, width, is_label, above)
    fills_a_row = len(line.split()) == width
    return any(_is_rowlike(stretch, width, is_label, fills_a_row) for stretch in stretches)


def _are_names(tokens: Sequence[str], width: int, is_label: IsLabel, above: bool) -> bool:
    """Whether a line with no words is a stray sign, the array's name or its columns' names."""
    if any(token == "*" or is_label(token) or _ELLIPSIS.search(token) for token in tokens):
        return False
    if len(tokens) == 1:
        return not re.match(r"\W*\d", tokens[0])
    all_differ = len(set(tokens)) == len(tokens)
    return all_differ and (above or len(tokens) < width - 1)


def _is_rowlike(stretch: Sequence[str], width: int, is_label: IsLabel, fills_a_row: bool) -> bool:
    if "*" in stretch:
        entries = [token for token in stretch if re.search(r"[\w*]", token)]
        sure = [token for token in entries if token == "*" or token.isdigit()]
        return len(sure) >= 2 or len(entries) >= min(3, width)
    labels = sum(map(is_label, stretch))
    if labels < 2:
        return False
    return fills_a_row or len(stretch) >= width or labels >= max(3, width - 1)
