"""Try a job on a little of its input, to learn what it costs."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from math import ceil
from pathlib import Path

from executor.exchange import buffers
from executor.files.protocol import TryJob
from executor.io.ranges import InputRecords, length, split
from executor.jobs.base import Block, BlockJob
from executor.jobs.runner import JobThread, as_bytes
from executor.jobs.shipping import shipped_job
from executor.planning.estimates import JobCosts

# Bytes in a block. The first is small because a mapper may take seconds for a line.
SMALLEST = 256
LARGEST = 2_000_000
#: Each block is up to this many times the last.
GROWTH = 16
#: The places in the input that a block is read from.
STRETCHES = 2
#: A job that takes this many times its processor time is waiting for something.
MOSTLY_WAITING = 20
#: The last block is tried again, unless it took this many times the time allowed.
TOO_LONG = 2
#: Seconds after which a job is stopped. The client no longer waits for its costs.
LONGEST = 3.0


def try_job(request: TryJob, folder: str) -> JobCosts | None:
    """The costs on the largest block that there is time for."""
    trial = _JobTrial(request, folder)
    # The run itself will meet any fault, and name its place.
    with closing(JobThread()) as thread, suppress(Exception, SystemExit):
        thread.call(shipped_job(request.job), trial.run)
    buffers.release()
    return trial.costs


class _JobTrial:
    def __init__(self, request: TryJob, folder: str) -> None:
        self.costs: JobCosts | None = None
        self._request = request
        self._folder = folder
        self._deadline = time.monotonic() + LONGEST
        #: What each phase of the latest try took.
        self._seconds: dict[str, float] = {}

    def run(self, job: BlockJob) -> None:
        total = length(self._request.ranges)
        size = SMALLEST
        while True:
            share = min(size / total, 1)
            self.costs = self._try(job, share) or self.costs
            growth = min(self._request.seconds / sum(self._seconds.values()), GROWTH)
            if growth < 2 or size >= min(LARGEST, total):
                break
            size = min(int(size * growth), LARGEST)
        # The first block of a size is slow, as it has to get its memory from the system.
        if self.costs and growth > 1 / TOO_LONG and (again := self._try(job, share)):
            self.costs = JobCosts(
                self.costs.value_ratio,
                max(self.costs.map_speed, again.map_speed),
                max(self.costs.reduce_speed, again.reduce_speed),
            )

    def _try(self, job: BlockJob, share: float) -> JobCosts | None:
        """None if that share of the input has no records."""
        functions = self._request.functions
        self._seconds = {}
        with self._timing("read"):
            records = _read(self._request, share)
        if not len(records.data):
            return None
        block = Block.of(records, functions, frozenset(range(functions)), on_line=self._check_time)
        if job.sample_bytes:
            job = job.prepare([job.sample(block)], functions)
        with self._timing("map"):
            mapped = job.map(block)
            values = [as_bytes(value) for value in mapped.values()]
        with tempfile.TemporaryFile(dir=self._folder) as output, self._timing("reduce"):
            for value in filter(len, values):
                for result in job.reduce([value]):
                    output.write(job.format(result))  # type: ignore[arg-type]
        value_bytes = max(sum(map(len, values)), 1)
        return JobCosts(
            value_ratio=value_bytes / len(records.data),
            map_speed=len(records.data) / (self._seconds["read"] + self._seconds["map"]),
            reduce_speed=value_bytes / self._seconds["reduce"],
        )

    def _check_time(self, line: int | None) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        """Note the processor time, which other work on the machine hardly changes."""
        clock_before = time.perf_counter() - _seconds_queued()
        used_before = time.thread_time()
        yield
        took = time.perf_counter() - _seconds_queued() - clock_before
        used = time.thread_time() - used_before
        is_waiting = took > max(MOSTLY_WAITING * used, 0.02)
        self._seconds[phase] = took if is_waiting else max(used, 1e-6)


def _read(request: TryJob, share: float) -> InputRecords:
    """A few long stretches, as a run reads; or the start of each file, if one cannot seek."""
    ranges = request.ranges
    with closing(request.reader.expecting({})) as reader:
        if all(reader.seekable(file_range.name) for file_range in ranges):
            starts = [Fraction(number, STRETCHES) for number in range(STRETCHES)]
            stretches = split(ranges, [(at, at + Fraction(share) / STRETCHES) for at in starts])
            return reader.read(tuple(chain.from_iterable(stretches)))
        heads = []
        for file_range in ranges:
            # Short of the end, since a last range would be all that the file unpacks to.
            heads.append(
                file_range._replace(stop=min(ceil(file_range.size * share), file_range.size - 1))
            )
        return reader.read(tuple(heads))


def _seconds_queued() -> float:
    """The time for which this thread has been ready to run, but had no processor."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
