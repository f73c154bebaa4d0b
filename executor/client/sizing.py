"""How many rounds a job takes, and how many may be under way at once."""

from collections import defaultdict
from math import ceil

from design import Plan
from design.planner.timing import overlapping_rounds

#: Of a worker's memory limit, for each of: its own values, values for coding, and datagrams.
STORE_SHARE = 0.2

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
    pairs = {(message.sender, to) for message in plan.messages for to in message.receivers}
    return max(needed, overlapping_rounds(busiest, size, len(plan.batches), len(pairs)))


def window(plan: Plan, size: int, memory: int, rounds: int) -> int:
    """The back-pressure: a round starts only when the one this far before it is decoded."""
    a_round = max(size * max(mapped_shares(plan).values()) / rounds, 1)
    return max(2, min(WIDEST_WINDOW, int(memory * STORE_SHARE / a_round) - 1))
