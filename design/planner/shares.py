"""Shares of the functions, as whole numbers of them."""

from collections.abc import Sequence
from fractions import Fraction
from heapq import heapify, heapreplace
from math import ceil, inf, lcm

from design import limits
from design.errors import InputError

#: More functions mean more terms, so a server may get this much more than its ideal share.
OVERLOAD = 1.06
#: The numbers of functions to try, for each server that reduces.
MULTIPLES = (1, 1.25, 1.5, 2, 2.5, 3, 4)
#: Every number up to this is tried too.
FEW = 24

#: For each server, the share of the functions that it must have, if that is fixed.
FixedShares = Sequence[Fraction | None]


def deal_functions(
    weights: Sequence[float],
    given: FixedShares,
    functions: int | None = None,
    overload: float = OVERLOAD,
) -> list[int]:
    """How many functions each server gets: its given share, or else of the rest by its weight."""
    rest = 1 - sum(filter(None, given))
    free = [k for k, share in enumerate(given) if share is None]
    free_weight = sum(weights[k] for k in free)
    ideal = [float(share or 0) for share in given]
    for k in free:
        if free_weight:
            ideal[k] = float(rest) * (weights[k] / free_weight)
        else:
            ideal[k] = float(rest) * (1 / len(free))
    if functions is not None:
        return _apportion(ideal, functions)
    best: list[int] = []
    least_overload = inf
    for N in _numbers(given, reducers=len(ideal) - ideal.count(0)):
        counts = [int((share or 0) * N) for share in given]
        dealt = _apportion([ideal[k] for k in free], int(rest * N))
        overloads = []
        for k, count in zip(free, dealt, strict=True):
            counts[k] = count
            if count:
                overloads.append(count / N / ideal[k])
        worst = max(overloads, default=1)
        if worst < least_overload:
            best = counts
            least_overload = worst
        if worst <= overload:
            break
    return best


def _numbers(given: FixedShares, reducers: int) -> list[int]:
    """The N to try, in rising order. Each makes the given shares whole."""
    step = lcm(*(share.denominator for share in given if share))
    if step > limits.MAX_FUNCTIONS:
        raise InputError(
            f"these shares of the functions need over {limits.MAX_FUNCTIONS:,} functions: "
            'write them as simpler fractions, such as "1/3"'
        )
    wished = {*range(1, FEW + 1), *(round(reducers * multiple) for multiple in MULTIPLES)}
    return sorted({ceil(N / step) * step for N in wished if reducers / 2 <= N})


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
