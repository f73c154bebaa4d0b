"""An experiment's job with its input, and what every output must equal."""

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from distributed import Client

from design import InputError, Plan, display, parse
from design.fileio import StrPath
from executor.files.client.api import run
from executor.jobs import shipping
from executor.jobs.base import BlockJob
from executor.lab import records
from executor.report import Report
from executor.settings import Options

RECORDS_SIZE = "48MB"
#: A mapper of lines runs in Python, which is slower than the sort.
TEXT_SIZE = "2MB"
SMALLEST = 10_000
VOCABULARY = 50_000
WORDS_IN_A_LINE = 12

#: A count of records or lines, and the sum of their hashes.
Digest = tuple[int, int]


@dataclass(frozen=True)
class Timed:
    seconds: float
    report: Report


@dataclass(frozen=True)
class JobOnInput:
    #: From `portable`.
    job: str | bytes
    is_sort: bool
    inputs: Sequence[str]
    output: Path
    encoding: str
    #: The digest of a right output, if it is known without running the job.
    expected: Digest | None = None

    def with_made_up_input(self, path: Path, size: int, record_size: int | None) -> "JobOnInput":
        """Write random records of that size, or else random words."""
        if record_size:
            records.write_random(path, size - size % record_size, np.random.default_rng(0))
        else:
            _write_text(path, size)
        expected = records.fingerprint([path]) if self.is_sort else None
        return replace(self, inputs=[str(path)], encoding="utf-8", expected=expected)

    def run(self, plan: Plan, options: Options, client: Client) -> Timed:
        job = self.job if isinstance(self.job, str) else shipping.parcel_of(self.job).open()
        shutil.rmtree(self.output, ignore_errors=True)
        start = time.perf_counter()
        report = run(
            job,
            self.inputs,
            self.output,
            plan=plan,
            client=client,
            encoding=self.encoding,
            **options,
        )
        return Timed(time.perf_counter() - start, report)

    def digest(self) -> Digest:
        """Of the last run's output. A sort's must also be in order."""
        parts = list(self.output.glob("part-*"))
        if not self.is_sort:
            return _digest_of_lines(parts)
        records.check_order(parts)
        return records.fingerprint(parts)


def portable(job: BlockJob | StrPath) -> str | bytes:
    """A job's name or file as it is, or a job object packed with the user's own modules."""
    if isinstance(job, BlockJob):
        return shipping.pack(shipping.find_job(job), shipping.own_modules())
    return os.fspath(job)


def input_size(job: BlockJob, size: str | None, folder: str) -> int:
    """The bytes of input to make, if there is room in the folder for them and for an output."""
    if job.input_format:
        raise InputError("give the job an input: only lines of words and records can be made up")
    if size is None:
        size = RECORDS_SIZE if job.record_size else TEXT_SIZE
    count = int(parse.size(size, "`size`"))
    if count < SMALLEST:
        raise InputError(f"`size` must be at least {display.readable_size(SMALLEST)}; got {size}")
    free = shutil.disk_usage(folder).free
    if 2 * count > free:
        raise InputError(
            f"`size` is {size}, but {folder} has only {display.readable_size(free)} free for the "
            "input and the output; TMPDIR can name another folder"
        )
    return count


def _write_text(path: Path, size: int) -> None:
    """The n-th commonest word is 1/n as common as the first, as in real text."""
    random = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)])
    chances = 1 / np.arange(1, VOCABULARY + 1)
    chances /= chances.sum()
    with path.open("wb") as file:
        while file.tell() < size:
            lines = random.choice(words, (1000, WORDS_IN_A_LINE), p=chances).tolist()
            text = "".join(" ".join(line) + "\n" for line in lines)
            file.write(text[: size - file.tell()].encode())


def _digest_of_lines(parts: Sequence[Path]) -> Digest:
    count = 0
    total = 0
    for part in parts:
        with part.open("rb") as lines:
            for line in lines:
                count += 1
                total += xxhash.xxh3_64_intdigest(line)
    return count, total
