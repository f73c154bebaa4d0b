"""The input as the client knows it, and how its files are dealt to a plan's batches."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TypeVar

from design import Plan
from executor.io.listing import Listing, list_files, merge
from executor.io.readers import FileReader
from executor.io.source import (
    Pieces,
    Source,
    batches_by_job,
    cut_by_shares,
    equal_slices,
    whole_files,
)
from executor.notices import notice

T = TypeVar("T")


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

    def sizes(self, *copies: Listing) -> dict[str, int]:
        """Every file once, with its size: in the order of the patterns, then by name."""
        return in_one(self._sizes_by_pattern(copies))

    def _sizes_by_pattern(self, copies: Sequence[Listing]) -> list[dict[str, int]]:
        by_pattern = merge(self.patterns, self.here, copies)
        for path, size in in_one(by_pattern).items():
            self.reader.check_size(path, size)
        return by_pattern

    def cut(self, plan: Plan) -> Source:
        """The batches, to be read on this machine."""
        stamps = {path: info.stamp for path, info in in_one(self.here).items()}
        return Source(self.reader.expecting(stamps), self._deal(plan, ()))

    def source(self, plan: Plan, copies: Sequence[Listing]) -> Source:
        """The batches, given what some workers found."""
        return Source(self.reader, self._deal(plan, copies))

    def _deal(self, plan: Plan, copies: Sequence[Listing]) -> dict[int, Pieces]:
        batches = self._deal_bytes(plan, copies)
        return {number: self.reader.owned(pieces) for number, pieces in batches.items()}

    def _deal_bytes(self, plan: Plan, copies: Sequence[Listing]) -> dict[int, Pieces]:
        by_pattern = self._sizes_by_pattern(copies)
        sizes = in_one(by_pattern)
        one_each = len(by_pattern) == plan.jobs
        if ranges := plan.files:
            M = sum(len(ranges[number]) for number in batches_by_job(plan)[0])
            counts = [len(files) for files in (by_pattern if one_each else [sizes])]
            if counts in ([M] * plan.jobs, [M * plan.jobs]):
                return _deal_whole_files(by_pattern if one_each else [sizes], ranges, plan)
            each = " for each job" * (plan.jobs > 1)
            notice(
                f"the plan is for M = {M:,} files{each}, but the input has {sum(counts):,}; "
                "it is cut by bytes, so batches are not whole files"
            )
        if one_each:
            return cut_by_shares([whole_files(files) for files in by_pattern], plan)
        return cut_by_shares(equal_slices(whole_files(sizes), plan.jobs), plan)


def in_one(by_pattern: Sequence[Mapping[str, T]]) -> dict[str, T]:
    return {path: entry for found in by_pattern for path, entry in found.items()}


def _deal_whole_files(
    inputs: Sequence[Mapping[str, int]], ranges: Sequence[range], plan: Plan
) -> dict[int, Pieces]:
    files = (file for sizes in inputs for file in sizes.items())
    batches = {}
    for numbers in batches_by_job(plan):
        for number in numbers:
            batches[number] = whole_files(dict(islice(files, len(ranges[number]))))
    return dict(sorted(batches.items()))
