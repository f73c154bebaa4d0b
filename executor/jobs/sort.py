"""Sort 100-byte records in unsigned byte order."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from executor.exchange import buffers
from executor.exchange.buffers import StoredValue
from executor.jobs.base import Block, BlockJob

Records = NDArray[np.bytes_]

SIZE = 100
RECORD = np.dtype(f"S{SIZE}")  # numpy compares these as unsigned bytes
_LEADING = np.dtype({"names": ["word"], "formats": [">u8"], "itemsize": SIZE})
QUANTILES = 16  # in a sample's summary, for each function
STEPS = 48  # in which each function's range can be cut
MOST_CUT_FUNCTIONS = 100
MERGE_RECORDS = 20_000  # sorted at once in the reduce; small enough to stay in the cache
MIN_PAGE = 64  # records: fewer would cost more in calls than they save in memory


class Summary(NamedTuple):
    """One server's sample, cut into intervals that have equally many records."""

    size: int
    #: The records at which the intervals end.
    points: Records


class Sort(BlockJob):
    """Function f gets the f-th range of records. Each value is a sorted run."""

    record_size = SIZE
    sample_bytes = 8_000_000
    deterministic = True
    _ordered = False

    def __init__(self, boundaries: Records | None = None) -> None:
        #: Records that cut every function's range in STEPS even steps.
        self.cuts: Records | None = None
        #: The record at which each function's range begins, but for the first function's.
        self.boundaries = np.empty(0, RECORD) if boundaries is None else boundaries

    def sample(self, block: Block) -> Summary:
        records = np.frombuffer(block.data, RECORD)
        intervals = QUANTILES * block.functions
        ranks = np.arange(1, intervals) * len(records) // intervals
        return Summary(len(records), records[argsort(records)[ranks]])

    def prepare(self, samples: Sequence[Summary], functions: int) -> "Sort":
        if not samples:
            return self
        points = np.concatenate([sample.points for sample in samples])
        weights = np.concatenate([np.full(len(sample.points), sample.size) for sample in samples])
        order = argsort(points)
        below = np.cumsum(weights[order])
        # A summary lists where its intervals end, so aim half an interval early.
        interval = sum(sample.size for sample in samples)
        steps = STEPS if functions <= MOST_CUT_FUNCTIONS else 1
        targets = (np.arange(functions * steps) * QUANTILES / steps - 0.5) * interval
        cuts = points[order[np.searchsorted(below[:-1], targets)]]
        job = copy(self)
        job.boundaries = cuts[steps::steps]
        job.cuts = cuts if steps > 1 else None
        return job

    def map(self, block: Block) -> dict[int, Records]:
        records = np.frombuffer(block.data, RECORD)
        order = argsort(records)
        ends = [0, *records.searchsorted(self.boundaries, sorter=order).tolist(), len(order)]
        runs = {}
        for function in block.wanted:
            if function <= len(self.boundaries):
                runs[function] = buffers.take(records, order[ends[function] : ends[function + 1]])
        return runs

    def _key_range(self, value: memoryview, function: int, low: float, high: float) -> Records:
        records = np.frombuffer(value, RECORD)

        def position(share: float) -> int:
            step = round(share * STEPS)
            if step == 0:
                return 0
            if step == STEPS or self.cuts is None:
                return len(records)
            return int(records.searchsorted(self.cuts[function * STEPS + step]))

        return records[position(low) : position(high)]

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[Records]:
        """Merge the runs in bounded memory, however the keys are skewed.

        Pages of the runs are read in the order of their first records. Whatever sorts at or
        before the next unread page is final, and at most one page a run is carried over.
        """
        page_size = SIZE * max(MIN_PAGE, MERGE_RECORDS // (4 * len(values) or 1))
        pages: list[tuple[StoredValue, int]] = []
        for run in values:
            pages += [(run, start) for start in range(0, len(run), page_size)]
        firsts = np.frombuffer(b"".join(_firsts(run, page_size) for run in values), RECORD)
        queue = argsort(firsts).tolist()
        at_once = max(MERGE_RECORDS * SIZE // page_size, len(values))
        carried: Records = np.empty(0, RECORD)
        for done in range(0, len(queue), at_once):
            loaded = [carried.view(np.uint8).data]
            for number in queue[done : done + at_once]:
                run, start = pages[number]
                loaded.append(run[start : start + page_size])
            records = buffers.join(loaded).view(RECORD)
            records = buffers.take(records, argsort(records))
            final = len(records)
            if done + at_once < len(queue):
                next_unread = firsts[[queue[done + at_once]]]
                final = records.searchsorted(next_unread, "right")[0]
            yield records[:final]
            carried = records[final:]

    def format(self, result: Records) -> Records:
        return result


def _firsts(value: StoredValue, page_size: int) -> bytes:
    """The first record of each page."""
    return np.frombuffer(value[:], RECORD)[:: page_size // SIZE].tobytes()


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
