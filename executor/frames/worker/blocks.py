"""Cut, join and pack blocks of rows. Nothing here does Python work for each small shard."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import inf

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, msgpack
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64

from executor.exchange import buffers
from executor.exchange.store import Stored
from executor.frames.protocol import InputPartition, RowBlock
from executor.frames.worker import codec

SIDES = 2
#: Rows. Shards that are shorter on average are cheaper to sort together than to slice apart.
SHORT = 1_000

_POSITION_BITS = 32  # in a shard's id
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_LENGTH = struct.Struct("<Q")


class _PackedBlock(Struct, array_like=True):
    """What the header of packed blocks says of each."""

    side: int
    schema: bytes
    shard_ids: bytes
    bounds: bytes
    size: int


def from_frame(
    frame: pd.DataFrame, targets: np.ndarray, keep_index: bool, partition: InputPartition
) -> RowBlock:
    """`targets` has each row's output."""
    order = pc.array_sort_indices(pa.array(targets))  # stable, and linear for few outputs
    schema, batch = codec.encode(frame, keep_index, order)
    ends = np.arange(int(targets.max(initial=0)) + 2, dtype=targets.dtype)
    counts = np.diff(targets.searchsorted(ends, sorter=order.to_numpy().view(np.intp)))
    outputs = np.flatnonzero(counts)
    shard_ids = (outputs << _POSITION_BITS) | partition.number
    return RowBlock(partition.side, schema, shard_ids, _bounds(counts[outputs]), _as_bytes(batch))


def to_frame(blocks: Sequence[RowBlock], meta: pd.DataFrame) -> pd.DataFrame:
    """The rows of blocks that are all of one output, in the order of the input."""
    if not blocks:
        return codec.empty(meta)
    shards = _Shards(blocks)
    batches = list(map(_loaded, blocks))
    parts = []
    for number, start, count in shards.stretches():
        parts.append((blocks[number].schema, batches[number].slice(start, count)))
    return codec.decode(parts, meta)


def rows(block: RowBlock) -> int:
    return int(block.bounds[-1] - block.bounds[0])


def digest(block: RowBlock) -> int:
    """Of its rows, and where they go."""
    hasher = xxh3_64(block.schema)
    for part in (block.shard_ids.data, block.bounds.data, block.data):
        hasher.update(part)
    return hasher.intdigest()


def count(blocks: Iterable[RowBlock], outputs: int) -> np.ndarray:
    """The rows of each side for each output."""
    counts = np.zeros((SIDES, outputs), np.int64)
    for block in blocks:
        output_of_each = block.shard_ids >> _POSITION_BITS
        np.add.at(counts[block.side], output_of_each, np.diff(block.bounds).astype(int))
    return counts


def select(blocks: Iterable[RowBlock], outputs: range) -> list[RowBlock]:
    """The rows of these outputs. Nothing is copied."""
    ends = np.array([outputs.start, outputs.stop]) << _POSITION_BITS
    selected = []
    for block in blocks:
        first, last = block.shard_ids.searchsorted(ends).tolist()
        if first < last:
            bounds = block.bounds[first : last + 1]
            selected.append(replace(block, shard_ids=block.shard_ids[first:last], bounds=bounds))
    return selected


def piece(block: RowBlock, start: int, stop: int, whole: int, position: int) -> RowBlock:
    """One partition's rows from start/whole to stop/whole, given this position in the input."""
    first = int(block.bounds[0])
    low = first + rows(block) * start // whole
    high = first + rows(block) * stop // whole
    bounds = block.bounds.clip(low, high)
    kept = np.flatnonzero(np.diff(bounds))
    shard_ids = (block.shard_ids[kept] & ~_POSITION_MASK) | position
    return replace(block, shard_ids=shard_ids, bounds=np.append(bounds[kept], bounds[-1]))


def picklable(block: RowBlock) -> RowBlock:
    """The same block with its data in an array, since a memoryview cannot be pickled."""
    return replace(block, data=np.frombuffer(block.data, np.uint8))


def worth_merging(blocks: Sequence[RowBlock], largest: float = inf) -> Iterator[list[int]]:
    """The numbers of like blocks with short shards, in lists of up to about `largest` bytes."""
    alike: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    for number, block in enumerate(blocks):
        if rows(block) < SHORT * len(block.shard_ids):
            alike[block.side, block.schema].append(number)
    for numbers in alike.values():
        ends = np.cumsum([len(blocks[number].data) for number in numbers]) // largest
        for group in np.split(numbers, np.flatnonzero(np.diff(ends)) + 1):
            if len(group) > 1:
                yield group.tolist()


def merge(blocks: Sequence[RowBlock]) -> RowBlock:
    """One block of the rows of several, which have the same side and schema."""
    shards = _Shards(blocks)
    batch = pa.concat_batches(list(map(_loaded, blocks)))
    firsts = _bounds(list(map(rows, blocks)))[shards.blocks] + shards.starts
    bounds, data = _taken(batch, firsts, shards.counts)
    return replace(blocks[0], shard_ids=shards.shard_ids, bounds=bounds, data=data)


def of_partitions(block: RowBlock, partitions: Sequence[int]) -> RowBlock:
    """The rows of a merged block that came from these input partitions."""
    kept = np.isin(block.shard_ids & _POSITION_MASK, partitions)
    bounds, data = _taken(_batch(block), block.bounds[:-1][kept], np.diff(block.bounds)[kept])
    return replace(block, shard_ids=block.shard_ids[kept], bounds=bounds, data=data)


def merge_small(blocks: Sequence[RowBlock]) -> list[RowBlock]:
    """The same rows, with the blocks that are worth merging merged."""
    left = dict(enumerate(blocks))
    merged = []
    for numbers in worth_merging(blocks):
        merged.append(merge([left.pop(number) for number in numbers]))
    return [*merged, *left.values()]


def pack(blocks: Sequence[RowBlock]) -> memoryview:
    """A header's length, the header, and each block's rows. Every replica makes the same bytes."""
    if not blocks:
        return memoryview(b"")
    blocks = list(map(_trimmed, blocks))
    entries = []
    for block in blocks:
        shard_ids = block.shard_ids.tobytes()
        bounds = block.bounds.tobytes()
        entries.append(_PackedBlock(block.side, block.schema, shard_ids, bounds, len(block.data)))
    header = msgpack.encode(entries)
    padding = bytes(-len(header) % _LENGTH.size)  # Arrow wants its data aligned
    data = [block.data for block in blocks]
    return buffers.join([_LENGTH.pack(len(header)), header, padding, *data]).data


def unpack(packed: memoryview) -> list[RowBlock]:
    if not packed:
        return []
    (length,) = _LENGTH.unpack(packed[: _LENGTH.size])
    header = packed[_LENGTH.size : _LENGTH.size + length]
    padding = -length % _LENGTH.size
    at = _LENGTH.size + length + padding
    blocks = []
    for entry in msgpack.decode(header, type=list[_PackedBlock]):
        shard_ids = np.frombuffer(entry.shard_ids, np.int64)
        bounds = np.frombuffer(entry.bounds, np.uint32)
        data = packed[at : at + entry.size]
        blocks.append(RowBlock(entry.side, entry.schema, shard_ids, bounds, data))
        at += entry.size
    return blocks


class _Shards:
    """The shards of several blocks, in the order of their ids."""

    def __init__(self, blocks: Sequence[RowBlock]) -> None:
        shard_ids = np.concatenate([block.shard_ids for block in blocks])
        order = shard_ids.argsort(kind="stable")
        numbers = np.repeat(np.arange(len(blocks)), [len(block.shard_ids) for block in blocks])
        starts = np.concatenate([block.bounds[:-1] - block.bounds[0] for block in blocks])
        stops = np.concatenate([block.bounds[1:] - block.bounds[0] for block in blocks])
        self.shard_ids = shard_ids[order]
        #: Which block each is in, and where among that block's rows.
        self.blocks = numbers[order]
        self.starts = starts[order]
        self.counts = (stops - starts)[order]

    def stretches(self) -> Iterator[tuple[int, int, int]]:
        """(block, start, count) for each series of neighbours that are in one block."""
        firsts = np.flatnonzero(np.diff(self.blocks, prepend=-1))
        columns = self.blocks[firsts], self.starts[firsts], np.add.reduceat(self.counts, firsts)
        return zip(*(column.tolist() for column in columns), strict=True)


def _taken(
    batch: pa.RecordBatch, firsts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, memoryview]:
    """The bounds and the data of a block whose shards begin at these rows of the batch."""
    bounds = _bounds(counts)
    order = np.repeat(firsts.astype(int) - bounds[:-1], counts)
    order += np.arange(len(order))
    return bounds, _as_bytes(pc.take(batch, order, boundscheck=False))


def _trimmed(block: RowBlock) -> RowBlock:
    """The same rows, in data that has no others."""
    return replace(block, bounds=block.bounds - block.bounds[0], data=_as_bytes(_batch(block)))


def _bounds(counts: np.ndarray | Sequence[int]) -> NDArray[np.uint32]:
    bounds = np.zeros(len(counts) + 1, np.uint32)
    bounds[1:] = np.cumsum(counts)
    return bounds


def _batch(block: RowBlock) -> pa.RecordBatch:
    data = block.data.view() if isinstance(block.data, Stored) else block.data
    return codec.read(block.schema, data).slice(int(block.bounds[0]), rows(block))


def _loaded(block: RowBlock) -> pa.RecordBatch:
    """Like `_batch`, but it copies spilled rows. Many maps of the file would count as memory."""
    is_spilled = isinstance(block.data, Stored) and block.data.data is None
    return _batch(_trimmed(block) if is_spilled else block)


def _as_bytes(batch: pa.RecordBatch) -> memoryview:
    return memoryview(batch.serialize()).cast("B")
