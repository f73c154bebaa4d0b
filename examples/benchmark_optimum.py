"""How often the planner's plan meets its bound on seeded random placements, and how soon.

python -m examples.benchmark_optimum [K ...]
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import verify
from design import Batch, Plan, Server
from design.planner import best_shuffle
from design.planner.bounds import best_bound
from design.planner.placement import Problem

CASES = {3: 300, 4: 300, 5: 300, 6: 90, 7: 15, 8: 15}


class Trial(NamedTuple):
    met_by_counting: bool
    met_by_one_shot: bool
    met: bool
    gap: float
    bound_seconds: float
    seconds: float


def any_copies(rng: random.Random, K: int, files: int) -> list[int]:
    """Half of the placements have the same number of copies of every file."""
    if rng.random() < 0.5:
        return [rng.randint(1, K - 1)] * files
    return [rng.randint(1, K - 1) for _ in range(files)]


def few_copies(rng: random.Random, K: int, files: int) -> list[int]:
    return [rng.randint(2, 3) for _ in range(files)]


Copies = Callable[[random.Random, int, int], list[int]]


def placement(K: int, seed: int, copies: Copies) -> Plan:
    """By turns: equal files and shares, unequal ones, and several reducers for a function."""
    rng = random.Random(f"{K} {seed}")
    names = [f"w{k}" for k in range(K)]
    sizes = [1] * rng.randint(3, 2 * K)
    reducers = [[name] for name in names]
    if seed % 3 == 1:
        sizes = [rng.randint(1, 9) for _ in sizes]
        reducers = [[rng.choice(names)] for _ in range(2 * K)]
    elif seed % 3 == 2:
        reducers = [rng.sample(names, rng.randint(1, 3)) for _ in names]
    servers = []
    for name in names:
        own = tuple(function for function, group in enumerate(reducers) if name in group)
        servers.append(Server(name, "fast", own))
    batches = []
    for size, count in zip(sizes, copies(rng, K, len(sizes)), strict=True):
        batches.append(Batch(Fraction(size, sum(sizes)), tuple(rng.sample(names, count))))
    return Plan(tuple(servers), tuple(batches), ())


def trial(placed: Plan) -> Trial:
    start = time.perf_counter()
    best_bound(Problem.of(placed))
    middle = time.perf_counter()
    found = best_shuffle(placed)
    end = time.perf_counter()
    if not verify.prove(found.plan, whole=False) or found.standing.one_shot is None:
        raise SystemExit(f"no proved, exact plan for {placed.batches}")
    one_shot = found.standing.one_shot.load
    return Trial(
        met_by_counting=one_shot == placed.lower_bound,
        met_by_one_shot=one_shot == found.bound,
        met=found.optimal,
        gap=float(found.standing.gap / (found.bound or 1)),
        bound_seconds=middle - start,
        seconds=end - middle,
    )


def row(K: int, copies: str, trials: Sequence[Trial]) -> str:
    cells = [str(K), copies, str(len(trials))]
    for field in "met_by_counting", "met_by_one_shot", "met":
        cells.append(f"{statistics.mean(getattr(each, field) for each in trials):.1%}")
    cells.append(f"{max(each.gap for each in trials):.1%}")
    for field in "bound_seconds", "seconds":
        seconds = [getattr(each, field) for each in trials]
        cells.append(f"{statistics.median(seconds):.2f}, {max(seconds):.2f}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    trial(placement(4, 0, any_copies))  # loads HiGHS and z3
    for K in map(int, sys.argv[1:]) if sys.argv[1:] else CASES:
        seeds = range(CASES.get(K, 15))
        print(row(K, "any", [trial(placement(K, n, any_copies)) for n in seeds]), flush=True)
        if K == 5:
            print(row(K, "2 or 3", [trial(placement(K, n, few_copies)) for n in seeds]), flush=True)
