"""The input, cut into batches and rounds. The client cuts it, and workers read it."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from design import Plan
from executor.io.tables import Row

if TYPE_CHECKING:
    from executor.io.readers import FileReader


class Piece(NamedTuple):
    """A range of one file. It owns the records whose first byte lies in the range."""

    name: str
    size: int
    start: int
    stop: int
    #: For a compressed file that has been measured, the size of its content. The range is of that.
    unpacked: int = 0

    @property
    def is_last(self) -> bool:
        return self.stop == (self.unpacked or self.size)


Pieces = tuple[Piece, ...]


class Chunk(NamedTuple):
    """The records of some pieces. `locate` names a line of them, or all, for an error."""

    data: Any
    digest: int
    locate: Callable[[int | None], str]
    #: For CSV, gives each row after the number of its line.
    rows: Callable[[], Iterator[tuple[int, Row]]] | None = None
    #: The file of each piece and, for text, the number of the piece's first line.
    files: Sequence[str] = ()
    starts: Callable[[], Iterable[int]] = list


@dataclass(frozen=True)
class Source:
    """The pieces of each of a plan's batches, and what reads them."""

    reader: "FileReader"
    batches: Mapping[int, Pieces]

    @property
    def size(self) -> int:
        """In bytes as they are stored."""
        return sum(p.size if p.unpacked else p.stop - p.start for p in self.pieces())

    @property
    def unpacked_size(self) -> int:
        return length(self.pieces())

    def with_unpacked(self, sizes: Mapping[str, int]) -> "Source":
        """The same batches, in which these compressed files count by their content."""

        def measured(piece: Piece) -> Piece:
            size = sizes.get(piece.name)
            return piece._replace(stop=size, unpacked=size) if size else piece

        batches = {number: tuple(map(measured, some)) for number, some in self.batches.items()}
        return replace(self, batches=batches)

    def pieces(self) -> Iterable[Piece]:
        return (piece for pieces in self.batches.values() for piece in pieces)

    def held_by(self, server: str, plan: Plan, stamps: Mapping[str, str]) -> "Source":
        """`stamps` has the version of each file that the server listed."""
        held = {n: self.batches[n] for n, b in enumerate(plan.batches) if server in b.mappers}
        pieces = [piece for batch in held.values() for piece in batch]
        needed = {piece.name: stamps[piece.name] for piece in pieces if piece.name in stamps}
        return Source(self.reader.expecting(needed), held)

    def read(self, batch: int, part: int, parts: int) -> Chunk:
        pieces = self.batches[batch]
        if parts > 1:
            (pieces,) = split(pieces, [(Fraction(part, parts), Fraction(part + 1, parts))])
        return self.reader.read(pieces)


def whole_files(sizes: Mapping[str, int]) -> Pieces:
    return tuple(Piece(name, size, 0, size) for name, size in sizes.items() if size)


def equal_slices(pieces: Pieces, count: int) -> list[Pieces]:
    return split(pieces, [(Fraction(n, count), Fraction(n + 1, count)) for n in range(count)])


def batches_by_job(plan: Plan) -> list[list[int]]:
    numbers: list[list[int]] = [[] for _ in range(plan.jobs)]
    for number, batch in enumerate(plan.batches):
        numbers[batch.job].append(number)
    return numbers


def cut_by_shares(inputs: Sequence[Pieces], plan: Plan) -> dict[int, Pieces]:
    """Cut each job's input among that job's batches."""
    batches: dict[int, Pieces] = {}
    for pieces, numbers in zip(inputs, batches_by_job(plan), strict=True):
        ends = accumulate((plan.batches[n].share for n in numbers), initial=Fraction())
        batches.update(zip(numbers, split(pieces, list(pairwise(ends))), strict=True))
    return dict(sorted(batches.items()))


def length(pieces: Iterable[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def split(pieces: Pieces, spans: Sequence[tuple[Fraction, Fraction]]) -> list[Pieces]:
    """For each span, given as shares of the pieces laid end to end, the pieces that fill it."""
    starts = list(accumulate((piece.stop - piece.start for piece in pieces), initial=0))
    result = []
    for span in spans:
        low, high = (starts[-1] * share.numerator // share.denominator for share in span)
        inside = []
        number = bisect_right(starts, low) - 1
        while low < high:
            piece = pieces[number]
            shift = piece.start - starts[number]
            number += 1
            stop = min(high, starts[number])
            inside.append(Piece(piece.name, piece.size, low + shift, stop + shift, piece.unpacked))
            low = stop
        result.append(tuple(inside))
    return result
