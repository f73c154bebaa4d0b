"""The asymmetric scheme's parameters, as the workers' speeds suggest them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import comb
from statistics import median

from executor.planning.cluster import Member
from executor.planning.figures import ALIKE_SPEEDS, tiers

MOST_BATCHES = 2_000


def fastest_first(speeds: Mapping[Member, float]) -> list[Member]:
    """Workers that are alike keep their order, so that an even cluster is always used alike."""
    return [worker for tier in tiers(speeds, ALIKE_SPEEDS) for worker in tier]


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
    if gap <= ALIKE_SPEEDS:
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
        f"{worker.name:20} {speed / 1e6:6.1f} MB/s  {'fast' if worker in found.fast else 'slow'}"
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
