"""Ranges of bytes in the input files, and the records that are read from them.

The client cuts the input into ranges by bytes alone. A worker finds where the records begin.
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


class FileRange(NamedTuple):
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


FileRanges = tuple[FileRange, ...]


def whole_files(sizes: Mapping[str, int]) -> FileRanges:
    return tuple(FileRange(name, size, 0, size) for name, size in sizes.items() if size)


def length(ranges: Iterable[FileRange]) -> int:
    return sum(file_range.stop - file_range.start for file_range in ranges)


def split(ranges: FileRanges, spans: Iterable[tuple[Fraction, Fraction]]) -> list[FileRanges]:
    """For each span, given as shares of the ranges laid end to end, the ranges that fill it."""
    offsets = list(
        accumulate((file_range.stop - file_range.start for file_range in ranges), initial=0)
    )
    total = offsets[-1]
    result = []
    for low, high in spans:
        position = floor(total * low)
        end = floor(total * high)
        number = bisect_right(offsets, position) - 1
        inside = []
        while position < end:
            file_range = ranges[number]
            shift = file_range.start - offsets[number]
            stop = min(end, offsets[number + 1])
            inside.append(file_range._replace(start=position + shift, stop=stop + shift))
            position = stop
            number += 1
        result.append(tuple(inside))
    return result


class Text(NamedTuple):
    """The lines of one range."""

    content: str
    #: Counts the file's earlier lines, which only an error needs.
    lines_before: Callable[[], int]
    header: Header | None = None


@dataclass(frozen=True)
class InputRecords:
    """The records of some ranges. Its lines are numbered from 0, through all the ranges."""

    data: str | memoryview
    #: Of what was read, so that two mappers can compare their copies.
    digest: int
    ranges: FileRanges
    #: One for each range, unless the records are binary.
    texts: Sequence[Text] = ()
    has_rows: bool = False

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each row of CSV files, after the number of its line."""
        for text, first in zip(self.texts, self.first_lines(), strict=False):
            assert text.header
            for line, row in text.header.rows(text.content, text.lines_before()):
                yield first + line, row

    def first_lines(self) -> list[int]:
        """The number of the line with which each range begins."""
        return list(accumulate((count_lines(text.content) for text in self.texts[:-1]), initial=0))

    def locate(self, line: int | None) -> str:
        """Where in the input the line is or, for None, all the records."""
        if line is None:
            described = [f"{one.name}, bytes {one.start} to {one.stop}" for one in self.ranges]
            return _some_of(described)
        first_lines = self.first_lines()
        number = bisect_right(first_lines, line) - 1
        in_file = self.texts[number].lines_before() + line - first_lines[number]
        return f"{self.ranges[number].name}, line {in_file + 1}"

    def file_names(self) -> str:
        return _some_of(list(dict.fromkeys(str(file_range.name) for file_range in self.ranges)))


def _some_of(files: Sequence[str]) -> str:
    named = "; ".join(files[:MOST_NAMED])
    more = len(files) - MOST_NAMED
    return f"{named}; {more} more files" if more > 0 else named
