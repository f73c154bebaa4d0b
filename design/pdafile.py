"""A table of stars and integers, as pasted from a paper or saved from a spreadsheet."""

import re

from design.errors import InputError
from design.storage import StrPath, read_text

# A star is None.
Table = list[list[int | None]]


def read_table(path: StrPath) -> Table:
    text = read_text(path, 10**7, "use a smaller array")
    rows = [re.findall(r"[*∗]|\d{1,18}", line) for line in text.splitlines()]
    table = [[int(cell) if cell.isdigit() else None for cell in row] for row in rows if row]
    if len({len(row) for row in table}) != 1:
        raise InputError(f"{path} is not a table")
    return table
