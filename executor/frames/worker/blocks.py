"""Cut, join and pack blocks of rows. Nothing here does Python work for each small segment."""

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
#: Rows. Segments that are shorter on average are cheaper to sort together than to slice apart.
SHORT = 1_000

_OUTPUT = 32  # the bits of a place below its output
_INPUT = (1 << _OUTPUT) - 1
_LENGTH = struct.Struct("<Q")


class _PackedBlock(Struct, array_like=True):
    """What the header of packed blocks says of each."""

    side: int
    schema: bytes
    places: bytes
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
    places = outputs << _OUTPUT | partition.number
    return RowBlock(partition.side, schema, places, _bounds(counts[outputs]), _as_bytes(batch))


def to_frame(blocks: Sequence[RowBlock], meta: pd.DataFrame) -> pd.DataFrame:
    """The rows of blocks that are all of one output, in the order of the input."""
    if not blocks:
        return codec.empty(meta)
    segments = _Segments(blocks)
    batches = list(map(_loaded, blocks))
    parts = []
    for number, start, count in segments.stretches():
        parts.append((blocks[number].schema, batches[number].slice(start, count)))
    return codec.decode(parts, meta)


def rows(block: RowBlock) -> int:
    return int(block.bounds[-1] - block.bounds[0])


def digest(block: RowBlock) -> int:
    """Of its rows, and where they go."""
    hasher = xxh3_64(block.schema)
    for part in (block.places.data, block.bounds.data, block.data):
        hasher.update(part)
    return hasher.intdigest()


def count(blocks: Iterable[RowBlock], outputs: int) -> np.ndarray:
    """The rows of each side for each output."""
    counts = np.zeros((SIDES, outputs), np.int64)
    for block in blocks:
        np.add.at(counts[block.side], block.places >> _OUTPUT, np.diff(block.bounds).astype(int))
    return counts


def select(blocks: Iterable[RowBlock], outputs: range) -> list[RowBlock]:
    """The rows of these outputs. Nothing is copied."""
    ends = np.array([outputs.start, outputs.stop]) << _OUTPUT
    selected = []
    for block in blocks:
        first, last = block.places.searchsorted(ends).tolist()
        if first < last:
            places = block.places[first:last]
            selected.append(replace(block, places=places, bounds=block.bounds[first : last + 1]))
    return selected


def share(block: RowBlock, start: int, stop: int, whole: int, place: int) -> RowBlock:
    """From start/whole to stop/whole of the rows of one partition, at this place in the input."""
    first = int(block.bounds[0])
    low = first + rows(block) * start // whole
    high = first + rows(block) * stop // whole
    bounds = block.bounds.clip(low, high)
    kept = np.flatnonzero(np.diff(bounds))
    places = block.places[kept] & ~_INPUT | place
    return replace(block, places=places, bounds=np.append(bounds[kept], bounds[-1]))


def portable(block: RowBlock) -> RowBlock:
    """One that can be pickled, as a view cannot."""
    return replace(block, data=np.frombuffer(block.data, np.uint8))


def worth_merging(blocks: Sequence[RowBlock], largest: float = inf) -> Iterator[list[int]]:
    """Groups of the blocks' numbers, each with up to about `largest` bytes of data."""
    alike: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    for number, block in enumerate(blocks):
        if rows(block) < SHORT * len(block.places):
            alike[block.side, block.schema].append(number)
    for numbers in alike.values():
        ends = np.cumsum([len(blocks[number].data) for number in numbers]) // largest
        for group in np.split(numbers, np.flatnonzero(np.diff(ends)) + 1):
            if len(group) > 1:
                yield group.tolist()


def merge(blocks: Sequence[RowBlock]) -> RowBlock:
    """One block of the rows of several, which have the same side and schema."""
    segments = _Segments(blocks)
    batch = pa.concat_batches(list(map(_loaded, blocks)))
    firsts = _bounds(list(map(rows, blocks)))[segments.blocks] + segments.starts
    bounds, data = _gathered(batch, firsts, segments.counts)
    return replace(blocks[0], places=segments.places, bounds=bounds, data=data)


def of_partitions(block: RowBlock, partitions: Sequence[int]) -> RowBlock:
    """The rows of a merged block that came from these input partitions."""
    kept = np.isin(block.places & _INPUT, partitions)
    bounds, data = _gathered(_batch(block), block.bounds[:-1][kept], np.diff(block.bounds)[kept])
    return replace(block, places=block.places[kept], bounds=bounds, data=data)


def tidied(blocks: Sequence[RowBlock]) -> list[RowBlock]:
    """The same rows, with the blocks that are worth merging merged."""
    left = dict(enumerate(blocks))
    merged = []
    for numbers in worth_merging(blocks):
        merged.append(merge([left.pop(number) for number in numbers]))
    return [*merged, *left.values()]


def pack(blocks: Sequence[RowBlock]) -> memoryview:
    """Bytes that are the same wherever the rows are. Those of the rows start on whole words."""
    if not blocks:
        return memoryview(b"")
    blocks = list(map(_alone, blocks))
    entries = []
    for block in blocks:
        places = block.places.tobytes()
        bounds = block.bounds.tobytes()
        entries.append(_PackedBlock(block.side, block.schema, places, bounds, len(block.data)))
    header = msgpack.encode(entries)
    padding = bytes(-len(header) % _LENGTH.size)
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
        places = np.frombuffer(entry.places, np.int64)
        bounds = np.frombuffer(entry.bounds, np.uint32)
        data = packed[at : at + entry.size]
        blocks.append(RowBlock(entry.side, entry.schema, places, bounds, data))
        at += entry.size
    return blocks


class _Segments:
    """The segments of several blocks, in the order of their places."""

    def __init__(self, blocks: Sequence[RowBlock]) -> None:
        places = np.concatenate([block.places for block in blocks])
        order = places.argsort(kind="stable")
        numbers = np.repeat(np.arange(len(blocks)), [len(block.places) for block in blocks])
        starts = np.concatenate([block.bounds[:-1] - block.bounds[0] for block in blocks])
        stops = np.concatenate([block.bounds[1:] - block.bounds[0] for block in blocks])
        self.places = places[order]
        #: Which block each is in, and where among that block's rows.
        self.blocks = numbers[order]
        self.starts = starts[order]
        self.counts = (stops - starts)[order]

    def stretches(self) -> Iterator[tuple[int, int, int]]:
        """(block, start, count) for each series of neighbours that are in one block."""
        firsts = np.flatnonzero(np.diff(self.blocks, prepend=-1))
        columns = self.blocks[firsts], self.starts[firsts], np.add.reduceat(self.counts, firsts)
        return zip(*(column.tolist() for column in columns), strict=True)


def _gathered(
    batch: pa.RecordBatch, firsts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, memoryview]:
    """The bounds and the data of a block whose segments begin at these rows of the batch."""
    bounds = _bounds(counts)
    order = np.repeat(firsts.astype(int) - bounds[:-1], counts)
    order += np.arange(len(order))
    return bounds, _as_bytes(pc.take(batch, order, boundscheck=False))


def _alone(block: RowBlock) -> RowBlock:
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
    """Spilled rows are copied. Many mappings at once would count as memory, in whole huge pages."""
    is_spilled = isinstance(block.data, Stored) and block.data.data is None
    return _batch(_alone(block) if is_spilled else block)


def _as_bytes(batch: pa.RecordBatch) -> memoryview:
    return memoryview(batch.serialize()).cast("B")
