"""Try a job on a little of its input, to learn what it costs."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from executor.io.source import length
from executor.jobs.base import Block, BlockJob
from executor.protocol.trials import JobCosts, TryJob

#: Bytes. The first block is small because a mapper may take seconds for a line.
SMALLEST, LARGEST = 256, 2_000_000
GROWTH = 8


def rehearse(request: TryJob) -> JobCosts | None:
    """The costs on the largest block that there is time for."""
    costs, size, total = None, SMALLEST, length(request.pieces)
    with suppress(Exception, SystemExit):  # the run itself will meet the fault, and name its place
        job, start = pickle.loads(request.job), time.monotonic()
        while True:
            began = time.monotonic()
            costs = _on_a_sample(job, request, min(size / total, 1)) or costs
            now = time.monotonic()
            growth = min((start + request.seconds - now) / (now - began), GROWTH)
            if growth < 2 or size >= min(LARGEST, total):
                break
            size = min(int(size * growth), LARGEST)
    return costs


def _on_a_sample(job: BlockJob, request: TryJob, share: float) -> JobCosts | None:
    data = request.reader.sample([request.pieces], share).data
    if not len(data):
        return None
    block = partial(Block, data, request.functions, frozenset(range(request.functions)))
    if job.sample_bytes:
        job = job.prepare([job.sample(block())], request.functions)
    mapped, mapping = _timed(job.map, block())
    values = [memoryview(value).cast("B") for value in mapped.values() if len(value)]
    _, reducing = _timed(_reduce, job, values)
    size = max(sum(map(len, values)), 1)
    return JobCosts(size / len(data), len(data) / mapping, size / reducing)


def _reduce(job: BlockJob, values: list[memoryview]) -> None:
    for value in values:
        for result in job.reduce([value]):
            job.format(result)


def _timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The seconds include what the job sleeps, but not its waits for a busy processor."""
    start = time.perf_counter() - _seconds_queued()
    result = function(*args)
    return result, max(time.perf_counter() - _seconds_queued() - start, 1e-6)


def _seconds_queued() -> float:
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
