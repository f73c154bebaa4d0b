"""How a job is cut into rounds and waves, and how many may be under way at once."""

from collections import defaultdict
from math import ceil, inf

from design import Plan
from design.planner.rounds import SMALLEST_VALUE, WINDOW, Extent, rounds_to_fit
from executor.files.protocol import LAST_WAVE, WorkShape
from executor.io.extents import length
from executor.io.inputs import Source
from executor.io.readers import TextReader

#: Split into Python's words or fields, a block of text takes about this many times its size.
TEXT_GROWTH = 12


def mapped_shares(plan: Plan) -> dict[str, float]:
    """The share of the input that each server maps."""
    shares: dict[str, float] = defaultdict(float)
    for batch in plan.batches:
        for name in batch.mappers:
            shares[name] += float(batch.share) / plan.jobs
    return shares


class Sizing:
    """`budget` is the bytes that the smallest worker can spare."""

    def __init__(self, plan: Plan, source: Source, budget: int) -> None:
        size = source.unpacked_size
        lengths = {number: length(extents) for number, extents in source.batches.items()}
        bundles = {(message.sender, message.receivers) for message in plan.messages}
        self._plan = plan
        self._budget = budget
        self._largest_batch = max(lengths.values())
        self._growth = TEXT_GROWTH if isinstance(source.reader, TextReader) else 1
        self._extent = Extent(
            size,
            busiest=max(sum(map(lengths.__getitem__, own)) for own in plan.mapped.values()),
            batches=len(plan.batches),
            functions=plan.functions,
            pairs=len({(sender, to) for sender, receivers in bundles for to in receivers}),
            bundle=float(plan.load) * size / len(bundles) if bundles else inf,
        )

    def rounds(self, planned: int | None) -> int:
        """As many as the planner chose, or the usual number; and more if memory is short."""
        wished = planned or self._extent.usual_rounds()
        to_hold = rounds_to_fit(self._extent.busiest, self._budget)
        to_map = ceil(self._largest_batch * self._growth / self._budget)
        return max(wished, to_hold, to_map)

    def backlog(self, rounds: int) -> int:
        """The rounds by which one server may fall behind."""
        return max(WINDOW, int(self._budget / max(self._extent.busiest / rounds, 1)))

    def shape(self, rounds: int, in_waves: bool) -> WorkShape:
        plan = self._plan
        extent = self._extent
        jobs = [batch.job for batch in plan.batches]
        if plan.sums:  # each round would send a whole sum again
            return WorkShape(plan.functions, jobs, sums=True, rounds=1, blocks=rounds)
        value = min(extent.size / (extent.batches * extent.functions), extent.bundle)
        is_large = LAST_WAVE * value / rounds >= SMALLEST_VALUE
        fits = LAST_WAVE * extent.busiest < self._budget / 2  # the last wave waits in memory
        pays = plan.messages and rounds > 1 and is_large and fits
        waves = 2 if in_waves and pays else 1
        return WorkShape(plan.functions, jobs, sums=False, rounds=rounds, waves=waves)


def groups(shape: WorkShape) -> list[range]:
    """The rounds that each task graph covers. Those of the last wave are small, and share one."""
    later = range(shape.rounds, shape.all_rounds)
    count = ceil(2 / LAST_WAVE)
    first = [range(round, round + 1) for round in range(shape.rounds)]
    last = [later[start : start + count] for start in range(0, len(later), count)]
    return first + last
