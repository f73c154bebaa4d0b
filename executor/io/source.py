"""The input, cut into batches and rounds. The client cuts it, and workers read it."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from design import Plan


class Piece(NamedTuple):
    """A range of one file. It owns the records whose first byte lies in the range."""

    name: str
    size: int
    start: int
    stop: int


Pieces = tuple[Piece, ...]


class Chunk(NamedTuple):
    """The records of some pieces. `locate` names a line of them, or all, for an error."""

    data: Any
    digest: int
    locate: Callable[[int | None], str]
    #: Bytes that came from other workers to make this chunk.
    fetched: int = 0


class Reader(ABC):
    """Turns pieces into records, on a worker."""

    @abstractmethod
    def read(self, pieces: Pieces) -> Chunk:
        """The records that the pieces own."""

    def sample(self, pieces: Iterable[Pieces], share: float) -> Chunk:
        """About that share of the records, from all over each batch."""
        return self.read(tuple(piece for batch in pieces for piece in batch))

    def check(self, pieces: Iterable[Piece]) -> None:  # noqa: B027 (optional)
        """Raise InputError if this machine cannot read the pieces."""

    def only(self, pieces: Iterable[Piece]) -> "Reader":
        """A reader of these pieces alone, if that is less to send."""
        return self

    def expecting(self, stamps: Mapping[str, str]) -> "Reader":
        """A reader that refuses any other version of these files."""
        return self


@dataclass(frozen=True)
class Source:
    """The pieces of each of a plan's batches, and what reads them."""

    reader: Reader
    batches: Mapping[int, Pieces]
    #: For each server, the version of each file that it listed.
    stamps: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def cut(cls, reader: Reader, sizes: Mapping[str, int], plan: Plan) -> "Source":
        """Batches that follow each other through the input, so that each needs few files."""
        return cls(reader, cut_by_shares(equal_slices(whole_files(sizes), plan.jobs), plan))

    @property
    def size(self) -> int:
        return sum(map(length, self.batches.values()))

    def pieces(self) -> Iterable[Piece]:
        return (piece for pieces in self.batches.values() for piece in pieces)

    def held_by(self, server: str, plan: Plan) -> "Source":
        held = {n: self.batches[n] for n, b in enumerate(plan.batches) if server in b.mappers}
        pieces = [piece for batch in held.values() for piece in batch]
        reader = self.reader.only(pieces)
        if listed := self.stamps.get(server):
            reader = reader.expecting({p.name: listed[p.name] for p in pieces if p.name in listed})
        return Source(reader, held)

    def read(self, batch: int, round: int, rounds: int) -> Chunk:
        pieces = self.batches[batch]
        if rounds > 1:
            (pieces,) = split(pieces, [(Fraction(round, rounds), Fraction(round + 1, rounds))])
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
            inside.append(Piece(piece.name, piece.size, low + shift, stop + shift))
            low = stop
        result.append(tuple(inside))
    return result
