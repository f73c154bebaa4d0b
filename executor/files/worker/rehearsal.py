"""Try a job on a little of its input, to learn what it costs."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain
from math import ceil
from pathlib import Path

from msgspec.structs import astuple

from executor.exchange import buffers
from executor.files.work import TryJob
from executor.io.source import Chunk, length, split
from executor.jobs.base import Block, BlockJob
from executor.jobs.thread import JobThread
from executor.planning.trials import JobCosts

#: Bytes. The first block is small because a mapper may take seconds for a line.
SMALLEST, LARGEST = 256, 2_000_000
GROWTH, STRETCHES = 16, 2
#: A job that takes this many times its processor time is waiting for something.
MOSTLY_WAITING = 20
#: The last block is tried twice, unless it took so long that the time allowed is this share of it.
QUICK = 0.5


def rehearse(request: TryJob, folder: str) -> JobCosts | None:
    """The costs on the largest block that there is time for."""
    with closing(JobThread()) as thread:
        return thread.call(_rehearse, thread, request, folder)


def _rehearse(thread: JobThread, request: TryJob, folder: str) -> JobCosts | None:
    costs, size, total = None, SMALLEST, length(request.pieces)
    with suppress(Exception, SystemExit):  # the run itself will meet the fault, and name its place
        job = thread.load(request.job)
        while True:
            seconds: list[float] = []
            trial = partial(_on_a_sample, job, request, min(size / total, 1), folder)
            costs = trial(seconds) or costs
            growth = min(request.seconds / sum(seconds), GROWTH)
            if growth < 2 or size >= min(LARGEST, total):
                break
            size = min(int(size * growth), LARGEST)
        # The first block of a size is slow, as it has to get its memory from the system.
        if growth > QUICK and (again := trial([])) and costs:
            speeds = map(max, astuple(costs)[1:], astuple(again)[1:])
            costs = JobCosts(costs.value_ratio, *speeds)
    buffers.release()
    return costs


def _on_a_sample(
    job: BlockJob, request: TryJob, share: float, folder: str, seconds: list[float]
) -> JobCosts | None:
    with _timing(seconds):
        chunk = _read(request, share)
    data = chunk.data
    if not len(data):
        return None
    block = partial(Block.of, chunk, request.functions, frozenset(range(request.functions)))
    if job.sample_bytes:
        job = job.prepare([job.sample(block())], request.functions)
    with _timing(seconds):
        values = [memoryview(value).cast("B") for value in job.map(block()).values() if len(value)]
    with tempfile.TemporaryFile(dir=folder) as output, _timing(seconds):
        for value in values:
            output.writelines(map(job.format, job.reduce([value])))
    reading, mapping, reducing = seconds
    size = max(sum(map(len, values)), 1)
    return JobCosts(size / len(data), len(data) / (reading + mapping), size / reducing)


def _read(request: TryJob, share: float) -> Chunk:
    """A few long stretches, as a run reads; or the start of each file, if it cannot be entered."""
    pieces = request.pieces
    with closing(request.reader.expecting({})) as reader:
        if not all(reader.seekable(piece.name) for piece in pieces):
            # Short of the end, since a last piece would be all that the file unpacks to.
            stops = (min(ceil(piece.size * share), piece.size - 1) for piece in pieces)
            heads = (piece._replace(stop=stop) for piece, stop in zip(pieces, stops, strict=True))
            return reader.read(tuple(heads))
        starts = [Fraction(number, STRETCHES) for number in range(STRETCHES)]
        stretches = split(pieces, [(at, at + Fraction(share) / STRETCHES) for at in starts])
        return reader.read(tuple(chain.from_iterable(stretches)))


@contextmanager
def _timing(seconds: list[float]) -> Iterator[None]:
    """Note the processor time, which other work on the machine hardly changes."""
    start, used = time.perf_counter() - _seconds_queued(), time.thread_time()
    yield
    took, used = time.perf_counter() - _seconds_queued() - start, time.thread_time() - used
    seconds.append(took if took > max(MOSTLY_WAITING * used, 0.02) else max(used, 1e-6))


def _seconds_queued() -> float:
    """For which this thread has been ready to run, and had no processor."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
