"""An *extent* is a range of one input file, and a *chunk* has the records of some extents.

The client cuts the input into extents by bytes alone. A worker finds where the records begin.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from math import floor
from typing import NamedTuple

from executor.io.tables import Header, Row, count_lines

MOST_NAMED = 3  # files in one message


class Extent(NamedTuple):
    """A range of one file. It owns the records whose first byte lies in the range."""

    #: The file's path or URL, and its whole size as stored.
    name: str
    size: int
    start: int
    stop: int
    #: For a compressed file that has been measured, the size of its content. The range is of that.
    unpacked: int = 0

    @property
    def is_last(self) -> bool:
        return self.stop == (self.unpacked or self.size)


Extents = tuple[Extent, ...]


def whole_files(sizes: Mapping[str, int]) -> Extents:
    return tuple(Extent(name, size, 0, size) for name, size in sizes.items() if size)


def length(extents: Iterable[Extent]) -> int:
    return sum(extent.stop - extent.start for extent in extents)


def split(extents: Extents, spans: Iterable[tuple[Fraction, Fraction]]) -> list[Extents]:
    """For each span, given as shares of the extents laid end to end, the extents that fill it."""
    offsets = list(accumulate((extent.stop - extent.start for extent in extents), initial=0))
    total = offsets[-1]
    result = []
    for low, high in spans:
        position = floor(total * low)
        end = floor(total * high)
        number = bisect_right(offsets, position) - 1
        inside = []
        while position < end:
            extent = extents[number]
            shift = extent.start - offsets[number]
            stop = min(end, offsets[number + 1])
            inside.append(extent._replace(start=position + shift, stop=stop + shift))
            position = stop
            number += 1
        result.append(tuple(inside))
    return result


class Text(NamedTuple):
    """The lines of one extent."""

    content: str
    #: Counts the file's earlier lines, which only an error needs.
    lines_before: Callable[[], int]
    header: Header | None = None


@dataclass(frozen=True)
class Chunk:
    """The records of some extents. Its lines are numbered from 0, through all the extents."""

    data: str | memoryview
    #: Of what was read, so that two mappers can compare their copies.
    digest: int
    extents: Extents
    #: One for each extent, unless the records are binary.
    texts: Sequence[Text] = ()
    has_rows: bool = False

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each row of CSV files, after the number of its line."""
        for text, first in zip(self.texts, self.first_lines(), strict=False):
            assert text.header
            for line, row in text.header.rows(text.content, text.lines_before()):
                yield first + line, row

    def first_lines(self) -> list[int]:
        """The number of the line with which each extent begins."""
        return list(accumulate((count_lines(text.content) for text in self.texts[:-1]), initial=0))

    def locate(self, line: int | None) -> str:
        """Where in the input the line is or, for None, the whole chunk."""
        if line is None:
            ranges = [f"{one.name}, bytes {one.start} to {one.stop}" for one in self.extents]
            return _some_of(ranges)
        first_lines = self.first_lines()
        number = bisect_right(first_lines, line) - 1
        in_file = self.texts[number].lines_before() + line - first_lines[number]
        return f"{self.extents[number].name}, line {in_file + 1}"

    def file_names(self) -> str:
        return _some_of(list(dict.fromkeys(str(extent.name) for extent in self.extents)))


def _some_of(files: Sequence[str]) -> str:
    named = "; ".join(files[:MOST_NAMED])
    more = len(files) - MOST_NAMED
    return f"{named}; {more} more files" if more > 0 else named
