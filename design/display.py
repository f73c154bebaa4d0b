"""Write for people: short phrases, and reports of notes and tables as text, HTML or LaTeX.

A string is always text here, and never markup.
"""

import html
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import NamedTuple


def counted(n: int, one: str, many: str) -> str:
    return f"{n:,} {one if n == 1 else many}"


def readable(count: int) -> str:
    """A count in full while that is legible, and then as a power of ten."""
    return f"{count:,}" if count < 10**12 else f"{Decimal(count):.2e}"


def readable_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def span(files: range) -> str:
    if files[0] == files[-1]:
        return str(files[0])
    return f"{files[0]}–{files[-1]}"


def shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return text[: most - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], left: Collection[int]) -> list[str]:
    """A line for each row. Columns are set to the right, but for those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            if column in left:
                cells.append(cell.ljust(widths[column]))
            else:
                cells.append(cell.rjust(widths[column]))
        lines.append("  ".join(cells).rstrip())
    return lines


# These classes keep MathJax from reading a $ in a name as mathematics.
NO_MATHJAX = 'class="tex2jax_ignore mathjax_ignore"'


class Math(NamedTuple):
    """A formula in plain text and in LaTeX."""

    text: str
    latex: str


Cell = str | int | Fraction | Math


class Note(NamedTuple):
    """A line of words and formulas. A verdict's line has a colour."""

    parts: Sequence[Cell]
    colour: str | None = None


class Table(NamedTuple):
    """Rows under a header."""

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]


Paragraph = Sequence[Note | Table]


def note(*parts: Cell) -> Note:
    return Note(parts)


def text_of(*cells: Cell) -> str:
    return "".join(map(_text, cells))


def _text(cell: Cell) -> str:
    if isinstance(cell, Math):
        return cell.text
    if isinstance(cell, int):
        return f"{cell:,}"
    return str(cell)


def as_text(paragraphs: Iterable[Paragraph]) -> str:
    """Text for stdout. In a pipe or a file, lines are not wrapped."""
    # rich is slow to import, and --json does without it.
    from rich import console, table, text

    def drawn(block: Note | Table) -> console.RenderableType:
        if isinstance(block, Note):
            return text.Text(text_of(*block.parts), block.colour or "")
        columns = (table.Column(text.Text(text_of(c)), overflow="fold") for c in block.header)
        grid = table.Table(*columns, box=None, pad_edge=False)
        for row in block.rows:
            grid.add_row(*(text.Text(text_of(cell)) for cell in row))
        return grid

    screen = console.Console(width=None if sys.stdout.isatty() else 100_000)
    with screen.capture() as captured:
        for paragraph in filter(None, paragraphs):
            screen.print(*map(drawn, paragraph), "", sep="\n")
    return "\n".join(line.rstrip() for line in captured.get().rstrip().split("\n"))


def as_html(paragraphs: Iterable[Paragraph]) -> str:
    """A fragment for a notebook."""
    blocks = map(_html, chain(*paragraphs))
    return f"<div {NO_MATHJAX}>{''.join(blocks)}</div>"


def _html(block: Note | Table) -> str:
    if isinstance(block, Table):
        rows = [list(map(_text, row)) for row in block.rows]
        return html_table(list(map(_text, block.header)), rows)
    style = ""
    if block.colour:
        style = f' style="border-left: 4px solid {block.colour}; padding-left: 8px"'
    return f"<p{style}>{html.escape(text_of(*block.parts))}</p>"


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
    items = "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells)
    return f'<tr style="text-align:left">{items}</tr>'


_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    # Brackets and stars are braced because `\\` takes them as its own arguments.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "⊕": r"$\oplus$",
        "…": r"\dots{}",
        "–": r"\textendash{}",
    }
)


def as_latex(paragraphs: Iterable[Paragraph]) -> str:
    """Fragments for a paper, each of which stands alone. They need only amsmath."""
    return "\n\n".join("\n".join(_latex_lines(block)) for block in chain(*paragraphs))


def _latex_lines(block: Note | Table) -> Iterator[str]:
    if isinstance(block, Note):
        yield "".join(map(_latex, block.parts))
        return
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (block.header, *block.rows))
    yield rf"\begin{{tabular}}{{{'l' * len(block.header)}}}"
    yield from (r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}")


def _latex(cell: Cell) -> str:
    if isinstance(cell, Math):
        return f"${cell.latex}$"
    if isinstance(cell, Fraction) and cell.denominator > 1:
        return rf"$\frac{{{cell.numerator}}}{{{cell.denominator}}}$"
    # Braces keep two hyphens from joining into a dash.
    return re.sub("-(?=-)", "-{}", text_of(cell).translate(_LATEX))
