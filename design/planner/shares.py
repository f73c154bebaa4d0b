"""Shares of the functions, as whole numbers of them."""

from collections.abc import Sequence
from fractions import Fraction
from heapq import heapify, heapreplace
from math import lcm

from design import limits
from design.errors import InputError

#: More functions mean more terms, so a server may get this much more than its ideal share.
OVERLOAD = 1.06
#: The numbers of functions to try, for each server that reduces.
MULTIPLES = (1, 1.25, 1.5, 2, 2.5, 3, 4)
#: Every number up to this is tried too.
FEW = 24

Given = Sequence[Fraction | None]


def deal_functions(
    weights: Sequence[float], given: Given, functions: int | None = None, overload: float = OVERLOAD
) -> list[int]:
    """How many functions each server gets: its given share, or else of the rest by its weight."""
    rest = 1 - sum(share for share in given if share)
    free = [k for k, share in enumerate(given) if share is None]
    total = sum(weights[k] for k in free)
    ideal = [float(share or 0) for share in given]
    for k in free:
        ideal[k] = float(rest) * (weights[k] / total if total else 1 / len(free))
    if functions is not None:
        return _apportion(ideal, functions)
    tried = []
    for N in _numbers(given, sum(share > 0 for share in ideal)):
        counts = _apportion([ideal[k] for k in free], int(rest * N))
        dealt = dict(zip(free, counts, strict=True))
        worst = max((n / N / ideal[k] for k, n in dealt.items() if n), default=1)
        tried.append((worst, N, [dealt.get(k, int((s or 0) * N)) for k, s in enumerate(given)]))
        if worst <= overload:
            break
    return min(tried)[2]


def _numbers(given: Given, reducers: int) -> list[int]:
    step = lcm(*(share.denominator for share in given if share))
    if step > limits.MAX_FUNCTIONS:
        raise InputError(
            f"these shares of the functions need over {limits.MAX_FUNCTIONS:,} functions: "
            'write them as simpler fractions, such as "1/3"'
        )
    wished = {*range(1, FEW + 1), *(round(reducers * multiple) for multiple in MULTIPLES)}
    return sorted({-(-N // step) * step for N in wished if reducers / 2 <= N})


def _apportion(weights: Sequence[float], count: int) -> list[int]:
    """Each goes where it overloads least."""
    if not count:
        return [0] * len(weights)
    total = sum(weights)
    counts = [int(count * weight / total) for weight in weights]
    loads = [((counts[k] + 1) / weight, k) for k, weight in enumerate(weights) if weight]
    heapify(loads)
    for _ in range(count - sum(counts)):
        k = loads[0][1]
        counts[k] += 1
        heapreplace(loads, ((counts[k] + 1) / weights[k], k))
    return counts
