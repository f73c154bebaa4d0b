"""The job behind a DataFrame's shuffle: mappers compute partitions, and reducers keep the rows.

A value is a series of records, one for each piece of a partition in the block:

    length of the header | header | the rows, in the order of their output partitions

A reducer joins the rows of many records for each output, so that no step has work for each pair of
an input and an output partition, beyond a slice.
"""

import pickle
import struct
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from itertools import chain, groupby
from time import process_time
from typing import Any, NamedTuple

import cloudpickle
import pandas as pd
from dask.local import get_sync
from dask.task_spec import DataNode
from dask.typing import Key
from distributed import get_worker
from msgspec import Struct, msgpack
from xxhash import xxh3_64_intdigest

from design import InputError
from executor.dataframe.protocol import Recipe, Reduced, Routing, StepFailed
from executor.dataframe.worker import codec, inbox, numbers
from executor.dataframe.worker.keys import key_hashes
from executor.errors import RunFailed, users_code
from executor.exchange import buffers
from executor.io.source import Chunk, Piece, Pieces, Reader
from executor.jobs.base import Block, BlockJob, StoredValue

#: Of a worker's memory limit, for partitions of which it has yet to map another piece.
CACHE_SHARE = 0.15
#: Bytes of records that a reducer deals to their outputs at once.
GROUP = 12_000_000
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
    """A piece is the same fraction of the rows that a partition has for each function."""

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
        def first(function: int) -> int:
            return -(-function * self.outputs // block.functions)

        return {
            function: buffers.join([b for part in block.data for b in _record(part, outputs)])
            for function in block.wanted
            if (outputs := range(first(function), first(function + 1)))
        }

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[Reduced]:
        worker = get_worker()
        box = inbox.open_inbox(worker, self.run)
        records = sorted(chain.from_iterable(map(_records, values)), key=lambda r: r.header.address)
        digests: dict[str, set[int]] = defaultdict(set)
        for record in records:
            digests[record.header.name].add(record.header.digest)
        outputs = records[0].header.outputs if records else range(0)
        for group in _groups(record for record in records if record.header.length):
            header = group[0].header
            segments = codec.by_output(header.schema, [record.read() for record in group])
            for output, segment in zip(outputs, segments, strict=True):
                if segment:
                    address = header.address._replace(output=output)
                    box.add(header.schema, [(address, len(segment))], segment)
        yield Reduced(worker.address, frozenset(outputs), dict(digests))


class _Header(Struct, array_like=True):
    name: str
    digest: int
    #: With the function's first output.
    address: inbox.Address
    schema: bytes
    #: Of the rows for each output, and of their bytes together.
    counts: list[int]
    length: int

    @property
    def outputs(self) -> range:
        return range(self.address.output, self.address.output + len(self.counts))


class _Record(NamedTuple):
    """Its rows stay where they are, which may be on disk, until they are read."""

    header: _Header
    value: StoredValue
    start: int

    def read(self) -> codec.Stretch:
        data = self.value[self.start : self.start + self.header.length]
        return codec.Stretch(data, self.header.counts)


def _record(part: _Part, outputs: range) -> list[Any]:
    piece, (input, number, _), rows, digest = part
    data, counts = rows.stretch(outputs, piece.start, piece.stop, piece.size)
    address = inbox.Address(input, outputs.start, number, piece.start)
    schema = rows.schema if data else b""
    header = msgpack.encode(_Header(piece.name, digest, address, schema, counts, len(data)))
    return [_LENGTH.pack(len(header)), header, data]


def _records(value: StoredValue) -> Iterator[_Record]:
    stop = 0
    while stop < len(value):
        start = stop + _LENGTH.size
        middle = start + _LENGTH.unpack(value[stop:start])[0]
        header = msgpack.decode(value[start:middle], type=_Header)
        stop = middle + header.length
        yield _Record(header, value, middle)


def _groups(records: Iterable[_Record]) -> Iterator[list[_Record]]:
    """Neighbours of one input and one schema, up to about GROUP bytes."""
    for _, alike in groupby(records, lambda r: (r.header.address.input, r.header.schema)):
        group, size = [], 0
        for record in alike:
            group.append(record)
            if (size := size + record.header.length) >= GROUP:
                yield group
                group, size = [], 0
        if group:
            yield group
