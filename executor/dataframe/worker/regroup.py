"""The job behind a DataFrame's shuffle: mappers compute partitions, and reducers keep the rows.

A value is a series of records, one for each piece of a partition in the block:

    length of the header | header | a segment for each of the function's output partitions
"""

import pickle
import struct
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from time import process_time
from typing import Any, NamedTuple

import cloudpickle
import pandas as pd
from dask.local import get_sync
from dask.task_spec import DataNode
from dask.typing import Key
from distributed import get_worker
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from design import InputError
from executor import buffers
from executor.dataframe.protocol import Recipe, Reduced, Routing, StepFailed
from executor.dataframe.worker import codec, inbox, numbers
from executor.dataframe.worker.keys import key_hashes
from executor.errors import RunFailed, users_code
from executor.io.source import Chunk, Piece, Pieces, Reader
from executor.jobs.base import Block, BlockJob, StoredValue

#: Of a worker's memory limit, for partitions of which it has yet to map another piece.
CACHE_SHARE = 0.15
_LENGTH = struct.Struct("<Q")


def sort_rows(frame: pd.DataFrame, routing: Routing) -> codec.SortedRows:
    meta, outputs = routing.meta, routing.outputs
    if routing.column is not None:
        targets = frame[routing.column].to_numpy()
        if routing.column not in meta.columns:
            frame = frame.copy(deep=False)
            del frame[routing.column]
    frame = codec.aligned(frame, meta.columns)
    if routing.as_dask:
        targets = numbers.targets(frame, routing.keys, meta, outputs)
    elif routing.keys:
        targets = key_hashes(frame, routing.keys) % outputs
    return codec.SortedRows(frame, targets, routing.outputs, routing.keep_index)


class Partition(NamedTuple):
    """An input partition, as its mappers are told of it."""

    input: int
    number: int
    recipe: Recipe


class _Part(NamedTuple):
    """A piece of a computed partition."""

    piece: Piece
    partition: Partition
    rows: codec.SortedRows
    digest: int


@dataclass
class PartitionReader(Reader):
    """A piece is the same fraction of the rows that a partition has for each output."""

    run: str
    #: The worker that has the small tables.
    start_worker: str
    routings: Mapping[int, Routing]
    partitions: Mapping[str, Partition]
    #: How much of each partition is still to be read here.
    unread: Counter[str] = field(default_factory=Counter)

    def __reduce__(self) -> Any:
        return type(self), tuple(getattr(self, one.name) for one in fields(self))

    def __post_init__(self) -> None:
        self._cache: dict[str, tuple[codec.SortedRows, int]] = {}
        self._tables: dict[Key, Any] = {}
        self._fetched = 0
        self._lock = threading.Lock()

    def only(self, pieces: Iterable[Piece]) -> "PartitionReader":
        unread = Counter[str]()
        for piece in pieces:
            unread[piece.name] += piece.stop - piece.start
        return replace(self, partitions={n: self.partitions[n] for n in unread}, unread=unread)

    def read(self, pieces: Pieces) -> Chunk:
        parts = list(map(self._part, pieces))
        digest = xxh3_64_intdigest(msgpack.encode([part.digest for part in parts]))
        with self._lock:
            fetched, self._fetched = self._fetched, 0
        return Chunk(parts, digest, lambda line: ", ".join(p.name for p in pieces), fetched)

    def measure(self, name: str) -> tuple[int, float, int]:
        """A partition's bytes, the processor time that it takes, and the bytes fetched for it."""
        modules, start = len(sys.modules), process_time()
        rows, _ = self._compute(name)
        if len(sys.modules) > modules:  # loading them may have taken most of the time
            return self.measure(name)
        return rows.nbytes, process_time() - start, self._fetched

    def _part(self, piece: Piece) -> _Part:
        computed = self._cache.get(piece.name) or self._compute(piece.name)
        with self._lock:
            self._cache.pop(piece.name, None)
            self.unread[piece.name] -= piece.stop - piece.start
            if self.unread[piece.name] > 0:
                self._make_room()
                self._cache[piece.name] = computed
        return _Part(piece, self.partitions[piece.name], *computed)

    def _make_room(self) -> None:
        room = CACHE_SHARE * (get_worker().memory_manager.memory_limit or float("inf"))
        while sum(rows.nbytes for rows, _ in self._cache.values()) > room:
            self._cache.popitem()  # pieces come in cycles, so the latest is needed last

    def _compute(self, name: str) -> tuple[codec.SortedRows, int]:
        input, _, recipe = self.partitions[name]
        tables = {key: DataNode(key, self._table(key)) for key in recipe.broadcast}
        with _users_steps(name):
            tasks, key = pickle.loads(recipe.tasks)
            frame = get_sync(tasks | tables, key)
        with self._lock:
            self._fetched += recipe.embedded
        try:
            rows = sort_rows(frame, self.routings[input])
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        return rows, rows.digest()

    def _table(self, key: Key) -> Any:
        """Fetched once, however many partitions need it."""
        worker = get_worker()
        with self._lock:
            if key not in self._tables:
                asking = inbox.call(worker, self.start_worker, self.run, "table", key)
                data, _ = inbox.wait(worker, asking)
                self._fetched += len(data) * (worker.address != self.start_worker)
                self._tables[key] = pickle.loads(data)
            return self._tables[key]


@contextmanager
def _users_steps(partition: str) -> Iterator[None]:
    pickled = b""
    try:
        with users_code("the job failed while computing", partition):
            try:
                yield
            except Exception as error:
                with suppress(Exception):
                    pickled = cloudpickle.dumps(error)
                raise
    except RunFailed as failure:
        raise StepFailed(str(failure), pickled) from None


@dataclass
class Regroup(BlockJob):
    """Each function stands for a range of output partitions."""

    run: str
    outputs: int
    deterministic = True

    def map(self, block: Block) -> dict[int, Any]:
        outputs_of: dict[int, list[int]] = defaultdict(list)
        for output in range(self.outputs):
            outputs_of[output * block.functions // self.outputs].append(output)
        return {
            function: buffers.join([b for part in block.data for b in _record(part, outputs)])
            for function, outputs in outputs_of.items()
            if function in block.wanted
        }

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[Reduced]:
        worker = get_worker()
        box = inbox.open_inbox(worker, self.run)
        outputs: set[int] = set()
        digests: dict[str, set[int]] = defaultdict(set)
        for header, data in (record for value in values for record in _records(value)):
            name, digest, input, partition, start, schema, lengths = header
            digests[name].add(digest)
            outputs.update(output for output, _ in lengths)
            addresses = [(inbox.Address(input, o, partition, start), n) for o, n in lengths if n]
            box.add(schema, addresses, data)
        yield Reduced(worker.address, frozenset(outputs), dict(digests))


def _record(part: _Part, outputs: Sequence[int]) -> list[Any]:
    piece, (input, number, _), rows, digest = part
    segments = [rows.segment(output, piece.start, piece.stop, piece.size) for output in outputs]
    lengths = list(zip(outputs, map(len, segments), strict=True))
    schema = rows.schema if any(map(len, segments)) else b""
    header = msgpack.encode([piece.name, digest, input, number, piece.start, schema, lengths])
    return [_LENGTH.pack(len(header)), header, *segments]


def _records(value: StoredValue) -> Iterator[tuple[Any, memoryview]]:
    stop = 0
    while stop < len(value):
        start = stop + _LENGTH.size
        middle = start + _LENGTH.unpack(value[stop:start])[0]
        header = msgpack.decode(value[start:middle])
        stop = middle + sum(length for _, length in header[-1])
        yield header, value[middle:stop]
