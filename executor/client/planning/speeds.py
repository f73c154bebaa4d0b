"""A short measurement of the workers' speeds, and the parameters that it suggests."""

import asyncio
import shlex
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import comb
from statistics import median

from distributed import Client
from distributed.comm.addressing import get_address_host

from executor.client.cluster import Member, call
from executor.waiting import together, within

DURATION = 0.05  # seconds on each worker
TIMEOUT = 5.0
ALIKE = 1.6  # speeds closer than this are put down to chance
MOST_BATCHES = 2_000


async def measure(client: Client, workers: Sequence[Member]) -> dict[Member, float]:
    """Megabytes a second of a stock mapping task, or 0 for a worker that does not answer."""
    turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def one(worker: Member) -> float:
        async with turns[get_address_host(worker.address)]:  # or they would time each other
            try:
                return float(await within(TIMEOUT, call(client, worker, _speed)))
            except OSError:
                return 0.0

    return dict(zip(workers, await together(map(one, workers)), strict=True))


def _speed() -> float:
    text = " ".join(map(str, range(2_000)))
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < DURATION:
        for word in Counter(text.split()):
            zlib.crc32(word.encode())
        done += len(text)
    return done / elapsed / 1e6


def fastest_first(speeds: Mapping[Member, float]) -> list[Member]:
    """Workers that are alike keep their order, so that an even cluster is cast the same way."""
    return [worker for tier in _tiers(speeds) for worker in speeds if worker in tier]


def _tiers(speeds: Mapping[Member, float]) -> list[set[Member]]:
    tiers: list[set[Member]] = []
    previous = float("inf")
    for worker in sorted(speeds, key=speeds.__getitem__, reverse=True):
        if speeds[worker] * ALIKE < previous:
            tiers.append(set())
        tiers[-1].add(worker)
        previous = speeds[worker]
    return tiers


@dataclass(frozen=True)
class Suggestion:
    fast: Sequence[Member]
    lam: Fraction
    #: The measured ratio of speeds, or 1 if the workers are alike.
    beta: float
    r_star: int


def suggest(speeds: Mapping[Member, float]) -> Suggestion:
    """Split at the widest gap in speed, or in half if there is none."""
    ranked, K = fastest_first(speeds), len(speeds)
    ordered = [max(speed, 1e-9) for speed in sorted(speeds.values(), reverse=True)]
    gap, a = max(((ordered[n - 1] / ordered[n], n) for n in range(1, K)), default=(1, K))
    if gap <= ALIKE:
        a, beta = (K + 1) // 2, 1.0
    else:
        beta = min(median(ordered[:a]) / median(ordered[a:]), 1000)
    b = max(K - a, 1)
    r_star = min(max(round(beta * a / b), 1), a - 1)
    while r_star > 1 and b * comb(a, r_star) > MOST_BATCHES:
        r_star -= 1
    return Suggestion(ranked[:a], Fraction(a, K), beta, r_star)


def as_text(speeds: Mapping[Member, float], found: Suggestion) -> str:
    lines = [
        f"{worker.name:20} {speed:6.1f} MB/s  {'fast' if worker in found.fast else 'slow'}"
        for worker, speed in speeds.items()
    ]
    fast = shlex.quote(",".join(worker.name for worker in found.fast))
    return "\n".join(
        [
            *lines,
            f"λ = {found.lam}, β = {round(found.beta, 1):g}"
            + " (they are alike)" * (found.beta == 1),
            f"Suggested: --K {len(speeds)} --lambda {found.lam} --r-star {found.r_star} "
            f"--fast {fast}",
        ]
    )
