"""What is known before any search: how few messages there can be, and an array to start from."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from math import ceil

from design import schemes
from design.formats.pda import violations
from design.formats.pdafile import Grid
from design.scheme import Array, RowColumn
from design.setting import Setting


def count_messages(table: Grid) -> int:
    return len({entry for row in table for entry in row} - {None})


def counting_bound(fast: int, rows: int, stars: int) -> int:
    """A number of messages that no array goes below: solvers are slow at such pigeonholes."""
    # A cell in a row of t stars shares its message with at most t others. That cost is convex
    # in t, so it is least when the rows have equally many stars, give or take one.
    t, fuller = divmod(fast * stars, rows)
    by_rows = (rows - fuller) * Fraction(fast - t, t + 1) + fuller * Fraction(fast - t - 1, t + 2)
    # Some row has at least the mean number of integers. None of them comes again in their
    # columns, which without that row are an array of their own.
    by_peeling = 0
    columns = fast
    for left in range(rows, stars, -1):
        columns = ceil(Fraction(columns * (left - stars), left))
        by_peeling += columns
    return max(ceil(by_rows), by_peeling)


def best_known(fast: int, rows: int, stars: int) -> Grid:
    """An array to improve on, so that a search is never worse than the schemes that we have."""
    return min([_greedy(fast, rows, stars), *_tilings(fast, rows, stars)], key=count_messages)


def _tilings(fast: int, rows: int, stars: int) -> Iterator[Grid]:
    """The schemes' arrays that fill this shape when repeated across and down."""
    for scheme, width in product(schemes.every(), range(1, fast + 1)):
        r_star, rest = divmod(width * stars, rows)
        if rest or fast % width or not scheme.slow_servers_send:
            continue
        if r_star not in scheme.levels(width):
            continue
        height = Setting(scheme, width, 1, Fraction(r_star)).size.batches
        if rows % height:
            continue
        table = _tiled(scheme.array(width, r_star), width, fast, rows)
        even = all(column.count(None) == stars for column in zip(*table, strict=True))
        if even and not any(violations(table)):
            yield table


def _tiled(array: Array, width: int, fast: int, rows: int) -> Grid:
    table: Grid = [[None] * fast for _ in range(rows)]
    corners = product(range(0, rows, len(array.rows)), range(0, fast, width))
    for integer, ((top, left), clique) in enumerate(product(corners, array.cliques), 1):
        for i, k in clique:
            table[top + i][left + k] = integer
    return table


def _greedy(fast: int, rows: int, stars: int) -> Grid:
    """An array of any shape: stars dealt round the rows, and the first integer that fits."""
    table: Grid = [[None] * fast for _ in range(rows)]
    cells_with: dict[int, list[RowColumn]] = defaultdict(list)
    for i, k in product(range(rows), range(fast)):
        is_star = (i - k * stars) % rows < stars
        if not is_star:
            table[i][k] = 0

    def fits(integer: int, i: int, k: int) -> bool:
        return all(table[i][m] is None and table[j][k] is None for j, m in cells_with[integer])

    for i, k in product(range(rows), range(fast)):
        if table[i][k] is not None:
            integer = 1
            while not fits(integer, i, k):
                integer += 1
            table[i][k] = integer
            cells_with[integer].append((i, k))
    return table
