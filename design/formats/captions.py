"""Tell a title, header or note beside an array from a row of it that is badly typed.

To leave out a row would be to prove another array than the user's, so a doubtful line counts as
a row. Words cut a line into stretches, and no stretch may look like one:

    Table 2: a * marks 1 of 6 batches        [a *] [1] [6]     a caption
    The array P = * * 2 1                    [* * 2 1]         a row
"""

import re
from collections.abc import Callable, Sequence

IsLabel = Callable[[str], bool]

_WORD = r"[^\W\d_]{2}"
_EMPHASIS = re.compile(rf"(?:\*{{2,9}} ?|\*)({_WORD}[^*]{{0,200}})\*+")
#: Stars and numbers that belong to prose.
_PHRASE = re.compile(
    r"\b\w{1,20}\*? ?="  # r* =
    rf"|{_WORD}\.? \d{{1,9}}[.:](?!\d)"  # Table 2:
    rf"|\b\d{{1,9}} ?[x×] ?\d{{1,9}}(?= {_WORD})"  # 6 × 4 array
    r"|\b(?:\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b"  # a date
)
_TOKEN = re.compile(r"\*|[^\s*=:]+")
_ELLIPSIS = re.compile(r"\.\.|[⋮⋯⋱]|\\\w?dots")


def could_be_row(line: str, width: int, is_label: IsLabel, *, above: bool) -> bool:
    """For a line `above` or below a table whose rows have `width` cells."""
    tokens = _TOKEN.findall(_PHRASE.sub(" phrase ", _EMPHASIS.sub(r" \1 ", line)))
    stretches: list[list[str]] = [[]]
    for token in tokens:
        if re.search(_WORD, _ELLIPSIS.sub("", token)) and not is_label(token):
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
