"""Tables for notebooks and the terminal."""

from collections.abc import Collection, Iterable, Sequence
from html import escape

# These classes keep MathJax from reading a $ in a name as mathematics.
NO_MATHJAX = 'class="tex2jax_ignore mathjax_ignore"'


def html_table(
    header: Sequence[object], rows: Sequence[Sequence[object]], total: int | None = None
) -> str:
    """Escaped HTML. The header may be empty. If `rows` are the first of `total`, it says so."""
    head = f"<thead>{_row('th', header)}</thead>" if header else ""
    body = "".join(_row("td", row) for row in rows)
    if total is not None and total > len(rows):
        body += f'<tr><td colspan="{len(header) or 1}">and {total - len(rows):,} more</td></tr>'
    return f"<table {NO_MATHJAX}>{head}<tbody>{body}</tbody></table>"


def _row(tag: str, cells: Iterable[object]) -> str:
    items = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)
    return f'<tr style="text-align:left">{items}</tr>'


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
