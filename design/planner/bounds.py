"""A load below which no placement within a storage can go, whatever its shuffle."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm

from design.planner.linear import Programme, Unsolved

#: The programme that finds good prices has about this many columns at most.
MOST_COLUMNS = 3_000
DENOMINATOR = 10**4


def storage_bound(storage: Sequence[Fraction], shares: Sequence[Fraction]) -> Fraction:
    """The greater of what one reducer must lack, and the least that the counting bound can be."""
    lacked = max(share * (1 - room) for room, share in zip(storage, shares, strict=True))
    return max(lacked, _counting_bound(storage, shares, _prices(storage, shares)))


def _counting_bound(
    storage: Sequence[Fraction], shares: Sequence[Fraction], prices: Sequence[Fraction]
) -> Fraction:
    """Input that the t servers T map costs at least (1 − shares of T)/t.

    Charge each of them a price for storing it, and refund the price of all their storage.
    That can only lower the total, and then the cheapest T is best for all of the input.
    """
    unit = lcm(*(amount.denominator for amount in (*shares, *prices)))
    pairs = [(int(p * unit), int(w * unit)) for p, w in zip(prices, shares, strict=True)]
    cheapest = min(
        Fraction(unit + sum(sorted([t * price - share for price, share in pairs])[:t]), t * unit)
        for t in range(1, len(storage) + 1)
    )
    return cheapest - sum(price * room for price, room in zip(prices, storage, strict=True))


def _prices(storage: Sequence[Fraction], shares: Sequence[Fraction]) -> list[Fraction]:
    """Any prices give a true bound. These give the best, or nearly so in a large cluster."""
    K, programme = len(storage), Programme()
    mean, reach = int(sum(storage)), max(MOST_COLUMNS // (2 * K), 1)
    programme.require("input", 1, exactly=True)
    for t in range(max(mean - reach, 1), min(mean + reach, K) + 1):
        programme.put("input", t, 1)
        programme.costs[t] = 1 / t
        programme.require(("copies", t), 0, exactly=True)
        programme.put(("copies", t), t, -t)
        for k in range(K):  # of the input with t copies, how much k stores
            programme.costs[t, k] = -shares[k] / t
            programme.put(("copies", t), (t, k), 1)
            programme.put(("storage", k), (t, k), -1)
            programme.put(("one copy", t, k), (t, k), -1)
            programme.put(("one copy", t, k), t, 1)
    for k, room in enumerate(storage):
        programme.require(("storage", k), -room)
    try:
        found = programme.solve().prices
    except Unsolved:
        found = {}
    return [_simple(max(found.get(("storage", k), 0), 0)) for k in range(K)]


def _simple(price: float) -> Fraction:
    """The fraction that it evidently is, or else a decimal, to keep denominators small."""
    fraction = Fraction(price).limit_denominator(DENOMINATOR)
    return fraction if abs(fraction - price) < 1e-12 else Fraction(round(price * 1e9), 10**9)
