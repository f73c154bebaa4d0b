"""Share partitions among a plan's batches, so that every mapper of a batch can read them."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from design import Plan
from executor.frames.protocol import InputPartition, PartitionPiece

BatchPieces = list[PartitionPiece]

#: Bytes that a partition is taken to have at least, so that it can be cut finely.
SMALLEST = 1 << 14
LEVELLINGS = 8  # passes, after which batches are within a percent or so of the best
#: Of a batch: it may grow or shrink by this much at each end, and padding makes up the difference.
SLIVER = Fraction(1, 25)


class Site(NamedTuple):
    """A partition, its size, and the workers that can compute it with no network."""

    source: InputPartition
    size: int
    holders: frozenset[str]


def cut(sites: Sequence[Site], plan: Plan) -> list[BatchPieces]:
    """The partitions end to end, cut by the batches' shares.

    A mapper must compute a whole partition to have any of it, so a cut moves to a nearby edge.
    """
    edges = list(accumulate((site.size for site in sites), initial=0))
    shares = [batch.share for batch in plan.batches]
    total = edges[-1]
    ends = [0]
    for share, neighbours in zip(accumulate(shares), pairwise(shares), strict=False):
        end = int(share * total)
        after = bisect_right(edges, end)
        nearest = min(edges[after - 1 : after + 1], key=lambda edge: abs(edge - end))
        ends.append(nearest if abs(nearest - end) <= SLIVER * min(neighbours) * total else end)
    batches = []
    for low, high in pairwise([*ends, total]):
        pieces = []
        for number in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            start = max(low, edges[number]) - edges[number]
            stop = min(high, edges[number + 1]) - edges[number]
            pieces.append(PartitionPiece(sites[number].source, start, stop, sites[number].size))
        batches.append(pieces)
    return batches


def fit(
    inputs: Collection[Sequence[Site]], plan: Plan, workers: Mapping[str, str]
) -> list[BatchPieces] | None:
    """Each batch's pieces, or None if some partition suits no batch."""
    sites = list(chain.from_iterable(inputs))
    mappers = [{workers[name] for name in batch.mappers} for batch in plan.batches]
    suited = {
        holders: [number for number, needed in enumerate(mappers) if needed <= holders]
        for holders in {site.holders for site in sites}
    }
    if not all(suited.values()):
        return None
    options = {site.source: suited[site.holders] for site in sites}
    # Cut apart, the sides of a join fill batches evenly even if their sizes are poor guesses.
    apart = zip(*(cut(one, plan) for one in inputs), strict=True)
    for batches in ([list(chain(*pieces)) for pieces in apart], cut(sites, plan)):
        if all(n in options[piece.source] for n, pieces in enumerate(batches) for piece in pieces):
            return batches
    return _levelled(sites, options, [float(batch.share) for batch in plan.batches])


def _levelled(
    sites: Sequence[Site], options: Mapping[InputPartition, Sequence[int]], shares: Sequence[float]
) -> list[BatchPieces]:
    """Pour each partition into the emptiest batches that suit it, again and again."""
    loads = [0.0] * len(shares)
    poured: dict[InputPartition, dict[int, float]] = {site.source: {} for site in sites}
    for site in list(sites) * LEVELLINGS:
        for batch, amount in poured[site.source].items():
            loads[batch] -= amount
        poured[site.source] = _pour(site.size, options[site.source], loads, shares)
        for batch, amount in poured[site.source].items():
            loads[batch] += amount
    batches: list[list[PartitionPiece]] = [[] for _ in shares]
    for site in sites:
        *starts, _ = map(round, accumulate(poured[site.source].values(), initial=0))
        ends = [*starts, site.size]
        for batch, (start, stop) in zip(poured[site.source], pairwise(ends), strict=True):
            if start < stop:
                batches[batch].append(PartitionPiece(site.source, start, stop, site.size))
    return batches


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
