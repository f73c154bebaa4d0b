"""Share partitions among a plan's batches, so that every mapper of a batch can read them."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from design import Plan
from executor.frames.protocol import InputPartition, PartitionPiece

BatchPieces = list[PartitionPiece]
#: For each partition, the batches whose mappers can all compute it.
Options = Mapping[InputPartition, Sequence[int]]

#: Bytes that a partition is taken to have at least, so that it can be cut finely.
SMALLEST = 1 << 14
LEVELLINGS = 8  # passes, after which batches are within a percent or so of the best
#: Of a batch: it may grow or shrink by this much at each end, and padding makes up the difference.
SLIVER = Fraction(1, 25)


class HeldPartition(NamedTuple):
    """A partition, its size, and the workers that can compute it with no network."""

    name: InputPartition
    size: int
    holders: frozenset[str]


def cut(partitions: Sequence[HeldPartition], plan: Plan) -> list[BatchPieces]:
    """The partitions end to end, cut by the batches' shares.

    A mapper must compute a whole partition to have any of it, so a cut moves to a nearby edge.
    """
    edges = list(accumulate((partition.size for partition in partitions), initial=0))
    shares = [batch.share for batch in plan.batches]
    total = edges[-1]
    ends = [0]
    for share, neighbours in zip(accumulate(shares), pairwise(shares), strict=False):
        end = int(share * total)
        after = bisect_right(edges, end)
        nearest = min(edges[after - 1 : after + 1], key=lambda edge: abs(edge - end))
        is_near = abs(nearest - end) <= SLIVER * min(neighbours) * total
        ends.append(nearest if is_near else end)
    batches = []
    for low, high in pairwise([*ends, total]):
        pieces = []
        for number in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            start = max(low, edges[number]) - edges[number]
            stop = min(high, edges[number + 1]) - edges[number]
            pieces.append(
                PartitionPiece(partitions[number].name, start, stop, partitions[number].size)
            )
        batches.append(pieces)
    return batches


def fit(
    inputs: Collection[Sequence[HeldPartition]], plan: Plan, workers: Mapping[str, str]
) -> list[BatchPieces] | None:
    """Each batch's pieces, or None if some partition suits no batch."""
    partitions = list(chain.from_iterable(inputs))
    mappers = [{workers[name] for name in batch.mappers} for batch in plan.batches]
    suited = {}
    for holders in {partition.holders for partition in partitions}:
        suited[holders] = [number for number, needed in enumerate(mappers) if needed <= holders]
    if not all(suited.values()):
        return None
    options = {partition.name: suited[partition.holders] for partition in partitions}
    # Cut apart, the sides of a join fill batches evenly even if their sizes are poor guesses.
    apart = zip(*(cut(one, plan) for one in inputs), strict=True)
    for batches in ([list(chain(*pieces)) for pieces in apart], cut(partitions, plan)):
        if _all_suit(batches, options):
            return batches
    return _levelled(partitions, options, [float(batch.share) for batch in plan.batches])


def _all_suit(batches: Sequence[BatchPieces], options: Options) -> bool:
    for number, pieces in enumerate(batches):
        if not all(number in options[piece.partition] for piece in pieces):
            return False
    return True


def _levelled(
    partitions: Sequence[HeldPartition], options: Options, shares: Sequence[float]
) -> list[BatchPieces]:
    """Pour each partition into the emptiest batches that suit it, again and again."""
    loads = [0.0] * len(shares)
    poured: dict[InputPartition, dict[int, float]] = {
        partition.name: {} for partition in partitions
    }
    for partition in list(partitions) * LEVELLINGS:
        for batch, amount in poured[partition.name].items():
            loads[batch] -= amount
        poured[partition.name] = _pour(partition.size, options[partition.name], loads, shares)
        for batch, amount in poured[partition.name].items():
            loads[batch] += amount
    batches: list[BatchPieces] = [[] for _ in shares]
    for partition in partitions:
        *starts, _ = map(round, accumulate(poured[partition.name].values(), initial=0))
        ends = [*starts, partition.size]
        for batch, (start, stop) in zip(poured[partition.name], pairwise(ends), strict=True):
            if start < stop:
                batches[batch].append(PartitionPiece(partition.name, start, stop, partition.size))
    return batches


def _pour(
    size: int, options: Sequence[int], loads: Sequence[float], shares: Sequence[float]
) -> dict[int, float]:
    """How much each batch gets, as if each were a glass as wide as its share."""

    def level(batch: int) -> float:
        return loads[batch] / shares[batch]

    reached: list[int] = []
    volume = float(size)
    width = 0.0
    for batch in sorted(options, key=level):
        if reached and level(batch) >= volume / width:
            break
        reached.append(batch)
        volume += loads[batch]
        width += shares[batch]
    return {batch: volume / width * shares[batch] - loads[batch] for batch in reached}
