"""How a job is cut into rounds, and how many may be under way at once."""

from collections import defaultdict
from math import ceil

from design import Plan
from executor.protocol.requests import LAST_WAVE, Shape

ROUND_BYTES = 24_000_000  # input that the busiest server maps in a round
FEWEST_ROUNDS = 4  # for mapping, sending and decoding to overlap
WINDOW = 3  # rounds under way at once
# Below these sizes in a round, padding and Python's overhead begin to tell.
SMALLEST_BLOCK = 256_000
SMALLEST_VALUE = 16_000
SMALLEST_BUNDLE = 100_000
PAIR_BYTES = 1_000_000  # of input, for each sender and receiver


def mapped_shares(plan: Plan) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for batch in plan.batches:
        for name in batch.mappers:
            shares[name] += float(batch.share) / plan.jobs
    return shares


def _bundle_bytes(plan: Plan, size: int) -> float:
    """What a sender has for one set of receivers over all rounds, on average."""
    bundles = {(message.sender, message.receivers) for message in plan.messages}
    return float(plan.load) * size / len(bundles) if bundles else float("inf")


def count_slices(plan: Plan, size: int, budget: int) -> int:
    """Enough that a window of rounds fits in memory, and more while blocks stay large."""
    busiest = size * max(mapped_shares(plan).values())
    pairs = {(message.sender, to) for message in plan.messages for to in message.receivers}
    wished = min(ceil(busiest / ROUND_BYTES), size // (max(len(pairs), 1) * PAIR_BYTES))
    most = size // len(plan.batches) // max(SMALLEST_BLOCK, plan.functions * SMALLEST_VALUE)
    most = int(min(most, _bundle_bytes(plan, size) / SMALLEST_BUNDLE))
    return max(1, ceil(WINDOW * busiest / budget), min(max(wished, FEWEST_ROUNDS), most))


def backlog(plan: Plan, size: int, budget: int, slices: int) -> int:
    """The rounds by which one server may fall behind."""
    a_round = size * max(mapped_shares(plan).values()) / slices
    return max(WINDOW, int(budget / max(a_round, 1)))


def shape(plan: Plan, size: int, budget: int, slices: int, in_waves: bool) -> Shape:
    jobs = [batch.job for batch in plan.batches]
    if plan.sums:  # each round would send a whole sum again
        return Shape(plan.functions, jobs, True, slices=1, blocks=slices)
    value = min(size / (len(plan.batches) * plan.functions), _bundle_bytes(plan, size))
    last_value = LAST_WAVE * value / slices
    last_wave = LAST_WAVE * size * max(mapped_shares(plan).values())  # it waits in memory
    pays = plan.messages and slices > 1 and last_value >= SMALLEST_VALUE and last_wave < budget / 2
    return Shape(plan.functions, jobs, False, slices, waves=2 if in_waves and pays else 1)


def groups(shape: Shape) -> list[range]:
    """The rounds that each task graph covers. Those of the last wave are small, and share one."""
    later, count = range(shape.slices, shape.rounds), ceil(2 / LAST_WAVE)
    first = [range(round, round + 1) for round in range(shape.slices)]
    return first + [later[start : start + count] for start in range(0, len(later), count)]
