"""Sort 100-byte records in unsigned byte order."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from executor.exchange import buffers
from executor.jobs.base import Block, BlockJob, StoredValue

Records = NDArray[np.bytes_]

SIZE = 100
RECORD = np.dtype(f"S{SIZE}")  # numpy compares these as unsigned bytes
_LEADING = np.dtype({"names": ["word"], "formats": [">u8"], "itemsize": SIZE})
QUANTILES = 16  # in a sample's summary, for each function
STEPS, MOST_CUT_FUNCTIONS = 48, 100
MERGE_RECORDS = 20_000  # sorted at once in the reduce; small enough to stay in the cache
MIN_PAGE = 64  # records: fewer would cost more in calls than they save in memory


class Sort(BlockJob):
    """Function f gets the f-th range of records. Each value is a sorted run."""

    record_size = SIZE
    sample_bytes = 8_000_000
    deterministic = True
    _ordered = False

    def __init__(self, boundaries: Records | None = None) -> None:
        #: Records that cut every function's range in STEPS even steps.
        self.cuts: Records | None = None
        self.boundaries = np.empty(0, RECORD) if boundaries is None else boundaries

    def sample(self, block: Block) -> tuple[int, Records]:
        records = np.frombuffer(block.data, RECORD)
        steps = QUANTILES * block.functions
        return len(records), records[argsort(records)[np.arange(1, steps) * len(records) // steps]]

    def prepare(self, samples: Sequence[tuple[int, Records]], functions: int) -> "Sort":
        if not samples:
            return self
        points = np.concatenate([points for _, points in samples])
        weights = np.concatenate([np.full(len(points), count) for count, points in samples])
        order = argsort(points)
        below = np.cumsum(weights[order])
        # A summary lists where its intervals end, so aim half an interval early.
        interval = sum(count for count, _ in samples)
        steps = STEPS if functions <= MOST_CUT_FUNCTIONS else 1
        targets = (np.arange(functions * steps) * QUANTILES / steps - 0.5) * interval
        cuts = points[order[np.searchsorted(below[:-1], targets)]]
        job = copy(self)
        job.boundaries, job.cuts = cuts[steps::steps], cuts if steps > 1 else None
        return job

    def map(self, block: Block) -> dict[int, Records]:
        records = np.frombuffer(block.data, RECORD)
        order = argsort(records)
        ends = [0, *records.searchsorted(self.boundaries, sorter=order).tolist(), len(order)]
        wanted = (f for f in block.wanted if f <= len(self.boundaries))
        return {f: buffers.take(records, order[ends[f] : ends[f + 1]]) for f in wanted}

    def _section(self, value: memoryview, function: int, low: float, high: float) -> Records:
        records = np.frombuffer(value, RECORD)

        def position(share: float) -> int:
            step = round(share * STEPS)
            if step in (0, STEPS) or self.cuts is None:
                return len(records) if step else 0
            return int(records.searchsorted(self.cuts[function * STEPS + step]))

        return records[position(low) : position(high)]

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[Records]:
        """Merge the runs in bounded memory, however the keys are skewed.

        Pages of the runs are read in the order of their first records. Whatever sorts at or
        before the next unread page is final, and at most one page a run is carried over.
        """
        page = SIZE * max(MIN_PAGE, MERGE_RECORDS // (4 * len(values) or 1))
        counts = [-(-len(value) // page) for value in values]
        runs = np.repeat(np.arange(len(values)), counts)
        offsets = (np.arange(len(runs)) - (np.cumsum(counts, dtype=int) - counts)[runs]) * page
        firsts = np.frombuffer(b"".join(_firsts(value, page) for value in values), RECORD)
        queue = argsort(firsts)
        step = max(MERGE_RECORDS * SIZE // page, len(values))
        carried: Records = np.empty(0, RECORD)
        for start in range(0, len(queue), step):
            pages = queue[start : start + step]
            chosen = zip(runs[pages].tolist(), offsets[pages].tolist(), strict=True)
            loaded = [carried.view(np.uint8), *(values[run][at : at + page] for run, at in chosen)]
            records = buffers.join(loaded).view(RECORD)
            records = buffers.take(records, argsort(records))
            limit = firsts[queue[start + step : start + step + 1]]
            final = np.searchsorted(records, limit, "right")[0] if len(limit) else len(records)
            yield records[:final]
            carried = records[final:]

    def format(self, result: Records) -> Any:
        return result


def _firsts(value: StoredValue, page: int) -> bytes:
    return np.frombuffer(value[:], RECORD)[:: page // SIZE].tobytes()


def argsort(records: Records) -> NDArray[np.int64]:
    """The order of the records.

    Sorting words of (leading bits, position) is several times as fast as numpy's argsort.
    Only records that tie on those bits are compared whole.
    """
    position = np.uint64((1 << len(records).bit_length()) - 1)
    words = records.view(_LEADING)["word"].astype(np.uint64)
    words &= ~position
    words |= np.arange(len(records), dtype=np.uint64)
    words.sort()
    ties = ((words[1:] ^ words[:-1]) <= position).nonzero()[0]
    words &= position
    order: NDArray[np.int64] = words.view(np.int64)
    if len(ties):
        tied = np.zeros(len(records), bool)
        tied[ties] = tied[ties + 1] = True
        rows = order[tied]
        order[tied] = rows[np.argsort(records.take(rows), kind="stable")]
    return order
