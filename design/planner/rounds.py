"""Into how many rounds a job is cut. The planner prices them, and the executor runs them."""

from math import ceil, inf
from typing import NamedTuple

#: Bytes of input that the busiest server maps in a round: as a rule, and at most.
USUAL_ROUND = 24_000_000
LARGEST_ROUND = 64_000_000
FEWEST_ROUNDS = 4  # for mapping, sending and decoding to overlap
WINDOW = 3  # rounds under way at once
# Below these sizes in a round, padding and Python's overhead begin to tell.
SMALLEST_BLOCK = 256_000
SMALLEST_VALUE = 16_000
SMALLEST_BUNDLE = 100_000
PAIR_BYTES = 1_000_000  # of input, for each sender and receiver


class Extent(NamedTuple):
    """The sizes of a job under a plan, over all rounds. Amounts are in bytes."""

    size: int
    #: What the busiest server maps.
    busiest: float
    batches: float
    functions: int
    #: Of a sender and one of its receivers.
    pairs: float
    #: What a sender has for one set of receivers, on average.
    bundle: float = inf

    def usual_rounds(self) -> int:
        """More rounds overlap better, for as long as blocks and messages stay large."""
        wished = min(ceil(self.busiest / USUAL_ROUND), self.size / max(self.pairs, 1) / PAIR_BYTES)
        block = max(SMALLEST_BLOCK, self.functions * SMALLEST_VALUE)
        most = min(self.size / self.batches / block, self.bundle / SMALLEST_BUNDLE)
        return max(1, int(min(max(wished, FEWEST_ROUNDS), most)))

    def options(self) -> list[int]:
        """The usual number, and fewer for a job in which overheads matter more than overlap."""
        usual = self.usual_rounds()
        fewest = self.busiest / LARGEST_ROUND
        fewer = (usual * eighths // 8 for eighths in (6, 4, 2))
        return [usual, *sorted({n for n in fewer if n and n >= fewest}, reverse=True)]


def rounds_to_fit(mapped: float, budget: float) -> int:
    """Enough that a window of them fits in a server's memory."""
    return ceil(WINDOW * mapped / budget)
