"""Short texts for pictures, notebooks and the terminal."""

from collections.abc import Collection, Sequence
from typing import Any


def summary(plan: Any) -> str:
    return str(plan.summary)


def counted(n: int, one: str, many: str) -> str:
    return f"{n:,} {one if n == 1 else many}"


term = str


def span(files: range) -> str:
    return f"{files[0]}–{files[-1]}" if files[1:] else str(files[0])


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], left: Collection[int]) -> list[str]:
    """A line for each row. Columns are set to the right, but for those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()
        for cells in rows
    ]
