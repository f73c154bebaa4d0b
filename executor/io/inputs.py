"""The input as the client knows it, and how its files are dealt to a plan's batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, chain, islice, pairwise
from typing import TypeVar

from design import Plan
from design.errors import notice
from executor.io.listing import Listing, list_files, merge
from executor.io.ranges import FileRange, FileRanges, InputRecords, length, split, whole_files
from executor.io.readers import FileReader

T = TypeVar("T")
#: The size of each file.
FileSizes = dict[str, int]


@dataclass(frozen=True)
class Source:
    """The ranges of each of a plan's batches, and what reads them."""

    reader: FileReader
    batches: Mapping[int, FileRanges]

    @property
    def size(self) -> int:
        """In bytes as they are stored."""
        return sum(
            file_range.size if file_range.unpacked else file_range.stop - file_range.start
            for file_range in self.ranges()
        )

    @property
    def unpacked_size(self) -> int:
        return length(self.ranges())

    def ranges(self) -> Iterator[FileRange]:
        for ranges in self.batches.values():
            yield from ranges

    def with_unpacked(self, sizes: Mapping[str, int]) -> "Source":
        """The same batches, in which these compressed files count by their content."""

        def measured(file_range: FileRange) -> FileRange:
            size = sizes.get(file_range.name)
            return file_range._replace(stop=size, unpacked=size) if size else file_range

        batches = {number: tuple(map(measured, some)) for number, some in self.batches.items()}
        return replace(self, batches=batches)

    def held_by(self, server: str, plan: Plan, stamps: Mapping[str, str]) -> "Source":
        """What the server maps. `stamps` has the version of each file that it listed."""
        held = replace(self, batches={batch: self.batches[batch] for batch in plan.mapped[server]})
        paths = {file_range.name for file_range in held.ranges()}
        needed = {path: stamps[path] for path in paths if path in stamps}
        return replace(held, reader=self.reader.expecting(needed))

    def read(self, batch: int, part: int, parts: int) -> InputRecords:
        """One of the batch's equal parts."""
        ranges = self.batches[batch]
        if parts > 1:
            (ranges,) = split(ranges, [(Fraction(part, parts), Fraction(part + 1, parts))])
        return self.reader.read(ranges)


class Files:
    """The input is whatever the client or any worker finds, so none needs to hold all of it."""

    def __init__(self, patterns: Sequence[str], reader: FileReader) -> None:
        self.patterns = patterns
        self.reader = reader
        #: What the client finds.
        self.here = list_files(patterns, on_client=True)

    def check_here(self) -> None:
        """Raise InputError for what is plainly wrong, given that the workers will be local."""
        if not all(self.here):
            list_files(self.patterns)  # it names a forbidden folder as the cause
        self.sizes()

    def sizes(self, *copies: Listing) -> FileSizes:
        """Every file once: in the order of the patterns, then by name."""
        return in_one(self._sizes_by_pattern(copies))

    def cut(self, plan: Plan, copies: Sequence[Listing] = ()) -> Source:
        """The plan's batches, given what some workers found. It reads as the client would."""
        batches = _deal(self._sizes_by_pattern(copies), plan)
        owned = {number: self.reader.owned(batches[number]) for number in sorted(batches)}
        stamps = {path: info.stamp for path, info in in_one(self.here).items()}
        return Source(self.reader.expecting(stamps), owned)

    def _sizes_by_pattern(self, copies: Sequence[Listing]) -> list[FileSizes]:
        by_pattern = merge(self.patterns, self.here, copies)
        for path, size in in_one(by_pattern).items():
            self.reader.check_size(path, size)
        return by_pattern


def in_one(by_pattern: Sequence[Mapping[str, T]]) -> dict[str, T]:
    """What was found for all the patterns. A file that several match comes once."""
    merged: dict[str, T] = {}
    for found in by_pattern:
        merged.update(found)
    return merged


def _deal(by_pattern: list[FileSizes], plan: Plan) -> dict[int, FileRanges]:
    """Each batch's ranges.

    A plan of sums has several jobs. Each gets one pattern's files if there are as many patterns,
    and otherwise an equal part of the input.
    """
    batches_by_job: list[list[int]] = [[] for _ in range(plan.jobs)]
    for number, batch in enumerate(plan.batches):
        batches_by_job[batch.job].append(number)
    has_one_each = len(by_pattern) == plan.jobs
    inputs = by_pattern if has_one_each else [in_one(by_pattern)]

    batches: dict[int, FileRanges] = {}
    if planned_files := plan.files:
        M = sum(len(planned_files[number]) for number in batches_by_job[0])
        counts = [len(sizes) for sizes in inputs]
        if counts in ([M] * plan.jobs, [M * plan.jobs]):
            files = chain.from_iterable(sizes.items() for sizes in inputs)
            for number in chain.from_iterable(batches_by_job):
                batches[number] = whole_files(dict(islice(files, len(planned_files[number]))))
            return batches
        each = " for each job" if plan.jobs > 1 else ""
        notice(
            f"the plan is for M = {M:,} files{each}, but the input has {sum(counts):,}; "
            "it is cut by bytes, so batches are not whole files"
        )

    by_job = [whole_files(sizes) for sizes in inputs]
    if not has_one_each:
        by_job = _in_shares(by_job[0], [Fraction(1, plan.jobs)] * plan.jobs)
    for ranges, numbers in zip(by_job, batches_by_job, strict=True):
        shares = [plan.batches[number].share for number in numbers]
        batches.update(zip(numbers, _in_shares(ranges, shares), strict=True))
    return batches


def _in_shares(ranges: FileRanges, shares: Sequence[Fraction]) -> list[FileRanges]:
    ends = accumulate(shares, initial=Fraction())
    return split(ranges, pairwise(ends))
