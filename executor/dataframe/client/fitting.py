"""Share partitions among a plan's batches, so that every mapper of a batch can read them."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from design import Plan
from executor.io.source import Piece, Pieces, split, whole_files

LEVELLINGS = 8  # passes, after which batches are within a percent or so of the best
#: Of a batch: it may grow or shrink by this much at each end, and padding makes up the difference.
SLIVER = Fraction(1, 25)


class Site(NamedTuple):
    """A partition's name and size, and the workers that can compute it with no network."""

    name: str
    size: int
    holders: frozenset[str]


def cut(sites: Sequence[Site], plan: Plan) -> list[Pieces]:
    """The partitions end to end, cut by the batches' shares.

    A mapper must compute a whole partition to have any of it, so a cut moves to a nearby edge.
    """
    whole = whole_files({site.name: site.size for site in sites})
    edges = list(accumulate((piece.size for piece in whole), initial=0))
    total, shares = edges[-1], [batch.share for batch in plan.batches]
    ends = [Fraction()]
    for end, neighbours in zip(accumulate(shares), pairwise(shares), strict=False):
        after = bisect_left(edges, end * total)
        nearest = min(edges[after - 1 : after + 1], key=lambda edge: abs(edge - end * total))
        is_near = abs(nearest - end * total) <= SLIVER * min(neighbours) * total
        ends.append(Fraction(nearest, total) if is_near else end)
    return split(whole, list(pairwise([*ends, Fraction(1)])))


def fit(
    inputs: Collection[Sequence[Site]], plan: Plan, workers: Mapping[str, str]
) -> list[Pieces] | None:
    """Each batch's pieces, or None if some partition suits no batch."""
    sites = list(chain.from_iterable(inputs))
    mappers = [{workers[name] for name in batch.mappers} for batch in plan.batches]
    suited = {
        holders: [number for number, needed in enumerate(mappers) if needed <= holders]
        for holders in {site.holders for site in sites}
    }
    if not all(suited.values()):
        return None
    options = {site.name: suited[site.holders] for site in sites}
    # Cut apart, the sides of a join fill batches evenly even if their sizes are poor guesses.
    apart = zip(*(cut(one, plan) for one in inputs), strict=True)
    for batches in ([tuple(chain(*pieces)) for pieces in apart], cut(sites, plan)):
        if all(n in options[piece.name] for n, pieces in enumerate(batches) for piece in pieces):
            return batches
    return _levelled(sites, options, [float(batch.share) for batch in plan.batches])


def _levelled(
    sites: Sequence[Site], options: Mapping[str, Sequence[int]], shares: Sequence[float]
) -> list[Pieces]:
    """Pour each partition into the emptiest batches that suit it, again and again."""
    loads = [0.0] * len(shares)
    poured: dict[str, dict[int, float]] = {site.name: {} for site in sites}
    for site in list(sites) * LEVELLINGS:
        for batch, amount in poured[site.name].items():
            loads[batch] -= amount
        poured[site.name] = _pour(site.size, options[site.name], loads, shares)
        for batch, amount in poured[site.name].items():
            loads[batch] += amount
    batches: list[list[Piece]] = [[] for _ in shares]
    for site in sites:
        *starts, _ = map(round, accumulate(poured[site.name].values(), initial=0))
        ends = [*starts, site.size]
        for batch, (start, stop) in zip(poured[site.name], pairwise(ends), strict=True):
            if start < stop:
                batches[batch].append(Piece(site.name, site.size, start, stop))
    return list(map(tuple, batches))


def _pour(
    size: int, options: Sequence[int], loads: Sequence[float], shares: Sequence[float]
) -> dict[int, float]:
    wet: list[int] = []
    volume, width = float(size), 0.0
    for batch in sorted(options, key=lambda batch: loads[batch] / shares[batch]):
        if wet and loads[batch] / shares[batch] >= volume / width:
            break
        wet.append(batch)
        volume, width = volume + loads[batch], width + shares[batch]
    return {batch: volume / width * shares[batch] - loads[batch] for batch in wet}
