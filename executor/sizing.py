"""How many rounds a job takes, and how many may be under way at once."""

from collections import defaultdict
from math import ceil

from design import Plan

#: Of a worker's memory limit, for each of: its own values, values for coding, and datagrams.
STORE_SHARE = 0.2

ROUND_BYTES = 24_000_000  # input that the busiest server maps in a round
SMALLEST_BLOCK = 256_000  # below this, padding and Python's overhead begin to tell
FEWEST_ROUNDS = 4  # for mapping, sending and decoding to overlap
WIDEST_WINDOW = 4
MAX_ROUNDS = 1_000_000


def mapped_shares(plan: Plan) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for batch in plan.batches:
        for name in batch.mappers:
            shares[name] += float(batch.share)
    return shares


def count_rounds(plan: Plan, size: int, memory: int) -> int:
    """Enough that three rounds fit in memory, and more while blocks stay large."""
    busiest = size * max(mapped_shares(plan).values())
    needed = ceil(3 * busiest / (memory * STORE_SHARE))
    wished = max(FEWEST_ROUNDS, ceil(busiest / ROUND_BYTES))
    return max(1, needed, min(wished, size // (len(plan.batches) * SMALLEST_BLOCK)))


def window(plan: Plan, size: int, memory: int, rounds: int) -> int:
    """The back-pressure: a round starts only when the one this far before it is decoded."""
    a_round = max(size * max(mapped_shares(plan).values()) / rounds, 1)
    return max(2, min(WIDEST_WINDOW, int(memory * STORE_SHARE / a_round) - 1))
