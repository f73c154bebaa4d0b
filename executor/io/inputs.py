"""The input as the client knows it, and how its files are dealt to a plan's batches."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from design import InputError, Plan
from executor.errors import RunFailed
from executor.io.listing import FileInfo, Listing, list_files, merge
from executor.io.readers import FileReader
from executor.io.source import (
    Piece,
    Pieces,
    Source,
    batches_by_job,
    cut_by_shares,
    equal_slices,
    whole_files,
)
from executor.notices import notice

T = TypeVar("T")


class Intake(ABC):
    """A job's input before there is a plan to cut it by: files, or a DataFrame."""

    #: What each worker should look for on its own disk.
    patterns: Sequence[str] = ()
    #: The packages whose versions decide the bytes of a block.
    packages: Sequence[str] = ()
    #: Whether the source's size is in real bytes.
    sized = True

    @abstractmethod
    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        """The batches, given what each server found. `name` names a server's worker."""

    def check_here(self) -> None:  # noqa: B027 (optional)
        """Raise InputError for what is plainly wrong, given that the workers will be local."""


class Files(Intake):
    """The input is whatever the client or any worker finds, so none needs to hold all of it."""

    def __init__(self, patterns: Sequence[str], reader: FileReader) -> None:
        self.patterns, self.reader = patterns, reader
        self._here = list_files(patterns, on_client=True)
        self._batches: dict[int, Pieces] | None = None

    def with_batches(self, batches: Sequence[Sequence[Piece]]) -> "Files":
        """The same input, for a plan whose batches are these pieces."""
        files = copy.copy(self)
        files._batches = dict(enumerate(map(tuple, batches)))
        return files

    def check_here(self) -> None:
        self.sizes()

    def sizes(self, *copies: Listing) -> dict[str, int]:
        """Every file once, with its size: in the order of the patterns, then by name."""
        return _together(self._sizes_by_pattern(copies))

    def _sizes_by_pattern(self, copies: Sequence[Listing]) -> list[dict[str, int]]:
        by_pattern = merge(self.patterns, self._here, copies)
        for path, size in _together(by_pattern).items():
            self.reader.check_size(path, size)
        return by_pattern

    def cut(self, plan: Plan, *copies: Listing) -> Source:
        """The batches, to be read on this machine."""
        stamps = {path: info.stamp for path, info in _together(self._here).items()}
        return Source(self.reader.expecting(stamps), self._deal(plan, copies))

    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        batches = self._deal(plan, list(copies.values()))
        held = {server: _together(listing) for server, listing in copies.items()}
        for number, batch in enumerate(plan.batches):
            for piece in self.reader.needed(batches[number]):
                for server in batch.mappers:
                    _check_copy(piece, number, server, held, name)
        stamps = {}
        for server, files in held.items():
            stamps[server] = {path: info.stamp for path, info in files.items()}
        return Source(self.reader, batches, stamps)

    def _deal(self, plan: Plan, copies: Sequence[Listing]) -> dict[int, Pieces]:
        by_pattern = self._sizes_by_pattern(copies)
        sizes = _together(by_pattern)
        if self._batches is not None:
            _check_covered(sizes, self._batches)
            return self._batches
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


def _together(by_pattern: Sequence[Mapping[str, T]]) -> dict[str, T]:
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


def _check_covered(sizes: Mapping[str, int], batches: Mapping[int, Pieces]) -> None:
    """The batches were made from an earlier listing, which may be out of date."""
    dealt: Counter[str] = Counter()
    for pieces in batches.values():
        for piece in pieces:
            dealt[piece.name] += piece.stop - piece.start
    for path, size in sizes.items():
        if dealt[path] != size:
            raise RunFailed(f"{path} has {size} bytes, but the job was planned for {dealt[path]}")


def _check_copy(
    piece: Piece,
    batch: int,
    server: str,
    held: Mapping[str, Mapping[str, FileInfo]],
    name: Callable[[str], str],
) -> None:
    if piece.name not in held[server]:
        raise InputError(
            f"{name(server)} cannot read {piece.name}, which it must map in batch {batch}; "
            "`python -m executor files` lists what each server needs"
        )
    if held[server][piece.name].size != piece.size:
        told = ", ".join(
            f"{files[piece.name].size} bytes on {name(holder)}"
            for holder, files in held.items()
            if piece.name in files
        )
        raise RunFailed(f"replicas of batch {batch} disagree: {piece.name} has {told}")
