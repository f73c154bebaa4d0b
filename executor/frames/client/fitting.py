"""Share partitions among a plan's batches, so that every mapper of a batch can read them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from design import Plan
from executor.frames.protocol import InputPartition, PartitionPiece

BatchPieces = list[PartitionPiece]
#: For each partition, the batches whose mappers can all compute it.
SuitedBatches = Mapping[InputPartition, Sequence[int]]

#: Bytes that a partition is taken to have at least, so that it can be cut finely.
SMALLEST_PARTITION = 1 << 14
PASSES = 8  # of water-filling, after which batches are within a percent or so of the best
#: The share of a batch by which each of its ends may move. Padding makes up the difference.
LEEWAY = Fraction(1, 25)


class HeldPartition(NamedTuple):
    """A partition, its size, and the workers that can compute it with no network."""

    name: InputPartition
    size: int
    holders: frozenset[str]


def cut(partitions: Sequence[HeldPartition], plan: Plan) -> list[BatchPieces]:
    """The partitions end to end, cut by the batches' shares.

    A mapper must compute a whole partition to have any of it, so a cut that is near the end of a
    partition moves there.
    """
    edges = list(accumulate((partition.size for partition in partitions), initial=0))
    shares = [batch.share for batch in plan.batches]
    total = edges[-1]
    ends = [0]
    for share, neighbours in zip(accumulate(shares), pairwise(shares), strict=False):
        end = int(share * total)
        after = bisect_right(edges, end)
        nearest = min(edges[after - 1 : after + 1], key=lambda edge: abs(edge - end))
        is_near = abs(nearest - end) <= LEEWAY * min(neighbours) * total
        ends.append(nearest if is_near else end)
    batches = []
    for low, high in pairwise([*ends, total]):
        pieces = []
        for number in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            start = max(low, edges[number]) - edges[number]
            stop = min(high, edges[number + 1]) - edges[number]
            partition = partitions[number]
            pieces.append(PartitionPiece(partition.name, start, stop, partition.size))
        batches.append(pieces)
    return batches


def fit(
    sides: Collection[Sequence[HeldPartition]], plan: Plan, workers: Mapping[str, str]
) -> list[BatchPieces] | None:
    """Each batch's pieces, or None if some partition suits no batch."""
    partitions = list(chain.from_iterable(sides))
    mappers = [{workers[name] for name in batch.mappers} for batch in plan.batches]
    by_holders = {}
    for holders in {partition.holders for partition in partitions}:
        by_holders[holders] = [number for number, needed in enumerate(mappers) if needed <= holders]
    if not all(by_holders.values()):
        return None
    suited = {partition.name: by_holders[partition.holders] for partition in partitions}
    # If each side of a join is cut alone, batches are even however poorly its size is guessed.
    cuts = [cut(side, plan) for side in sides]
    each_alone = [list(chain(*pieces)) for pieces in zip(*cuts, strict=True)]
    for batches in (each_alone, cut(partitions, plan)):
        if _all_suit(batches, suited):
            return batches
    return _water_filled(partitions, suited, [float(batch.share) for batch in plan.batches])


def _all_suit(batches: Sequence[BatchPieces], suited: SuitedBatches) -> bool:
    for number, pieces in enumerate(batches):
        if not all(number in suited[piece.partition] for piece in pieces):
            return False
    return True


def _water_filled(
    partitions: Sequence[HeldPartition], suited: SuitedBatches, shares: Sequence[float]
) -> list[BatchPieces]:
    """Water-filling: pour each partition in turn into the emptiest batches that suit it."""
    loads = [0.0] * len(shares)
    poured: dict[InputPartition, dict[int, float]] = defaultdict(dict)
    for partition in list(partitions) * PASSES:
        for batch, amount in poured[partition.name].items():
            loads[batch] -= amount
        poured[partition.name] = _pour(partition.size, suited[partition.name], loads, shares)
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
    size: int, suited: Sequence[int], loads: Sequence[float], shares: Sequence[float]
) -> dict[int, float]:
    """How much each batch gets, as if each were a glass as wide as its share."""

    def level(batch: int) -> float:
        return loads[batch] / shares[batch]

    reached: list[int] = []
    volume = float(size)
    width = 0.0
    for batch in sorted(suited, key=level):
        if reached and level(batch) >= volume / width:
            break
        reached.append(batch)
        volume += loads[batch]
        width += shares[batch]
    return {batch: volume / width * shares[batch] - loads[batch] for batch in reached}
