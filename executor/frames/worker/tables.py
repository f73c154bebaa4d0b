"""Cut, join and pack tables of rows. Nothing here does Python work for each small shard."""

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
from executor.frames.protocol import InputPartition, ShardTable
from executor.frames.worker import codec

SIDES = 2
#: Rows. Shards that are shorter on average are cheaper to sort together than to slice apart.
SHORT = 1_000

_POSITION_BITS = 32  # in a shard's id
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_LENGTH = struct.Struct("<Q")


class _PackedTable(Struct, array_like=True):
    """What the header of packed tables says of each."""

    side: int
    schema: bytes
    shard_ids: bytes
    bounds: bytes
    size: int


def from_frame(
    frame: pd.DataFrame, targets: np.ndarray, keep_index: bool, partition: InputPartition
) -> ShardTable:
    """`targets` has each row's output."""
    order = pc.array_sort_indices(pa.array(targets))  # stable, and linear for few outputs
    schema, batch = codec.encode(frame, keep_index, order)
    ends = np.arange(int(targets.max(initial=0)) + 2, dtype=targets.dtype)
    counts = np.diff(targets.searchsorted(ends, sorter=order.to_numpy().view(np.intp)))
    outputs = np.flatnonzero(counts)
    shard_ids = (outputs << _POSITION_BITS) | partition.number
    return ShardTable(partition.side, schema, shard_ids, _bounds(counts[outputs]), _as_bytes(batch))


def to_frame(tables: Sequence[ShardTable], meta: pd.DataFrame) -> pd.DataFrame:
    """The rows of tables that are all of one output, in the order of the input."""
    if not tables:
        return codec.empty(meta)
    shards = _Shards(tables)
    batches = list(map(_loaded, tables))
    parts = []
    for number, start, count in shards.stretches():
        parts.append((tables[number].schema, batches[number].slice(start, count)))
    return codec.decode(parts, meta)


def rows(table: ShardTable) -> int:
    return int(table.bounds[-1] - table.bounds[0])


def digest(table: ShardTable) -> int:
    """Of its rows, and where they go."""
    hasher = xxh3_64(table.schema)
    for part in (table.shard_ids.data, table.bounds.data, table.data):
        hasher.update(part)
    return hasher.intdigest()


def count(tables: Iterable[ShardTable], outputs: int) -> np.ndarray:
    """The rows of each side for each output."""
    counts = np.zeros((SIDES, outputs), np.int64)
    for table in tables:
        output_of_each = table.shard_ids >> _POSITION_BITS
        np.add.at(counts[table.side], output_of_each, np.diff(table.bounds).astype(int))
    return counts


def select(tables: Iterable[ShardTable], outputs: range) -> list[ShardTable]:
    """The rows of these outputs. Nothing is copied."""
    ends = np.array([outputs.start, outputs.stop]) << _POSITION_BITS
    selected = []
    for table in tables:
        first, last = table.shard_ids.searchsorted(ends).tolist()
        if first < last:
            bounds = table.bounds[first : last + 1]
            selected.append(replace(table, shard_ids=table.shard_ids[first:last], bounds=bounds))
    return selected


def piece(table: ShardTable, start: int, stop: int, whole: int, position: int) -> ShardTable:
    """One partition's rows from start/whole to stop/whole, given this position in the input."""
    first = int(table.bounds[0])
    low = first + rows(table) * start // whole
    high = first + rows(table) * stop // whole
    bounds = table.bounds.clip(low, high)
    kept = np.flatnonzero(np.diff(bounds))
    shard_ids = (table.shard_ids[kept] & ~_POSITION_MASK) | position
    return replace(table, shard_ids=shard_ids, bounds=np.append(bounds[kept], bounds[-1]))


def picklable(table: ShardTable) -> ShardTable:
    """The same table with its data in an array, since a memoryview cannot be pickled."""
    return replace(table, data=np.frombuffer(table.data, np.uint8))


def worth_merging(tables: Sequence[ShardTable], largest: float = inf) -> Iterator[list[int]]:
    """The numbers of like tables with short shards, in lists of up to about `largest` bytes."""
    alike: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    for number, table in enumerate(tables):
        if rows(table) < SHORT * len(table.shard_ids):
            alike[table.side, table.schema].append(number)
    for numbers in alike.values():
        ends = np.cumsum([len(tables[number].data) for number in numbers]) // largest
        for group in np.split(numbers, np.flatnonzero(np.diff(ends)) + 1):
            if len(group) > 1:
                yield group.tolist()


def merge(tables: Sequence[ShardTable]) -> ShardTable:
    """One table of the rows of several, which have the same side and schema."""
    shards = _Shards(tables)
    batch = pa.concat_batches(list(map(_loaded, tables)))
    firsts = _bounds(list(map(rows, tables)))[shards.tables] + shards.starts
    bounds, data = _taken(batch, firsts, shards.counts)
    return replace(tables[0], shard_ids=shards.shard_ids, bounds=bounds, data=data)


def of_partitions(table: ShardTable, partitions: Sequence[int]) -> ShardTable:
    """The rows of a merged table that came from these input partitions."""
    kept = np.isin(table.shard_ids & _POSITION_MASK, partitions)
    bounds, data = _taken(_batch(table), table.bounds[:-1][kept], np.diff(table.bounds)[kept])
    return replace(table, shard_ids=table.shard_ids[kept], bounds=bounds, data=data)


def merge_small(tables: Sequence[ShardTable]) -> list[ShardTable]:
    """The same rows, with the tables that are worth merging merged."""
    left = dict(enumerate(tables))
    merged = []
    for numbers in worth_merging(tables):
        merged.append(merge([left.pop(number) for number in numbers]))
    return [*merged, *left.values()]


def pack(tables: Sequence[ShardTable]) -> memoryview:
    """A header's length, the header, and each table's rows. Every replica makes the same bytes."""
    if not tables:
        return memoryview(b"")
    tables = list(map(_trimmed, tables))
    entries = []
    for table in tables:
        shard_ids = table.shard_ids.tobytes()
        bounds = table.bounds.tobytes()
        entries.append(_PackedTable(table.side, table.schema, shard_ids, bounds, len(table.data)))
    header = msgpack.encode(entries)
    padding = bytes(-len(header) % _LENGTH.size)  # Arrow wants its data aligned
    data = [table.data for table in tables]
    return buffers.join([_LENGTH.pack(len(header)), header, padding, *data]).data


def unpack(packed: memoryview) -> list[ShardTable]:
    if not packed:
        return []
    (length,) = _LENGTH.unpack(packed[: _LENGTH.size])
    header = packed[_LENGTH.size : _LENGTH.size + length]
    padding = -length % _LENGTH.size
    at = _LENGTH.size + length + padding
    tables = []
    for entry in msgpack.decode(header, type=list[_PackedTable]):
        shard_ids = np.frombuffer(entry.shard_ids, np.int64)
        bounds = np.frombuffer(entry.bounds, np.uint32)
        data = packed[at : at + entry.size]
        tables.append(ShardTable(entry.side, entry.schema, shard_ids, bounds, data))
        at += entry.size
    return tables


class _Shards:
    """The shards of several tables, in the order of their ids."""

    def __init__(self, tables: Sequence[ShardTable]) -> None:
        shard_ids = np.concatenate([table.shard_ids for table in tables])
        order = shard_ids.argsort(kind="stable")
        numbers = np.repeat(np.arange(len(tables)), [len(table.shard_ids) for table in tables])
        starts = np.concatenate([table.bounds[:-1] - table.bounds[0] for table in tables])
        stops = np.concatenate([table.bounds[1:] - table.bounds[0] for table in tables])
        self.shard_ids = shard_ids[order]
        #: Which table each is in, and where among that table's rows.
        self.tables = numbers[order]
        self.starts = starts[order]
        self.counts = (stops - starts)[order]

    def stretches(self) -> Iterator[tuple[int, int, int]]:
        """(table, start, count) for each series of neighbours that are in one table."""
        firsts = np.flatnonzero(np.diff(self.tables, prepend=-1))
        columns = self.tables[firsts], self.starts[firsts], np.add.reduceat(self.counts, firsts)
        return zip(*(column.tolist() for column in columns), strict=True)


def _taken(
    batch: pa.RecordBatch, firsts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, memoryview]:
    """The bounds and the data of a table whose shards begin at these rows of the batch."""
    bounds = _bounds(counts)
    order = np.repeat(firsts.astype(int) - bounds[:-1], counts)
    order += np.arange(len(order))
    return bounds, _as_bytes(pc.take(batch, order, boundscheck=False))


def _trimmed(table: ShardTable) -> ShardTable:
    """The same rows, in data that has no others."""
    return replace(table, bounds=table.bounds - table.bounds[0], data=_as_bytes(_batch(table)))


def _bounds(counts: np.ndarray | Sequence[int]) -> NDArray[np.uint32]:
    bounds = np.zeros(len(counts) + 1, np.uint32)
    bounds[1:] = np.cumsum(counts)
    return bounds


def _batch(table: ShardTable) -> pa.RecordBatch:
    data = table.data.view() if isinstance(table.data, Stored) else table.data
    return codec.read(table.schema, data).slice(int(table.bounds[0]), rows(table))


def _loaded(table: ShardTable) -> pa.RecordBatch:
    """Like `_batch`, but it copies spilled rows. Many maps of the file would count as memory."""
    is_spilled = isinstance(table.data, Stored) and table.data.data is None
    return _batch(_trimmed(table) if is_spilled else table)


def _as_bytes(batch: pa.RecordBatch) -> memoryview:
    return memoryview(batch.serialize()).cast("B")
