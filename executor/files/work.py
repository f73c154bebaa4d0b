"""What a server is given to map, and how that is cut into rounds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from executor.exchange.requests import Request
from executor.planning.trials import JobCosts

if TYPE_CHECKING:
    from executor.io.readers import FileReader
    from executor.io.source import Pieces, Source

#: The share of each function's keys that the last of two waves carries.
LAST_WAVE = 1 / 6


class Shape(Struct, frozen=True):
    """How the work is cut. Round w·slices + s carries wave w of slice s of every batch."""

    functions: int
    #: The job that each batch belongs to.
    jobs: Sequence[int]
    sums: bool
    slices: int
    waves: int = 1
    #: The blocks in which a slice is mapped. Their values are added up, so only sums have several.
    blocks: int = 1

    @property
    def rounds(self) -> int:
        return self.slices * self.waves

    def inputs(self) -> list[int | tuple[int, ...]]:
        """What a reducer needs a value of: each batch or, for sums, all the batches of each job."""
        if not self.sums:
            return list(range(len(self.jobs)))
        members: dict[int, list[int]] = {}
        for batch, job in enumerate(self.jobs):
            members.setdefault(job, []).append(batch)
        return [tuple(some) if len(some) > 1 else some[0] for _, some in sorted(members.items())]


class Work(Struct, frozen=True):
    job: bytes
    source: "Source"
    shape: Shape


class Sampled(Struct, frozen=True):
    #: The job's summary, unless there were no records.
    summaries: list[Any]
    compressible: bool


class Sample(Request[Sampled], frozen=True):
    batches: Sequence[int]
    share: float


class TryJob(Request[JobCosts | None], frozen=True):
    """Map and reduce a little of the input, in about this time. None says that it failed."""

    job: bytes
    reader: "FileReader"
    pieces: "Pieces"
    functions: int
    seconds: float
