"""A job made of a per-line mapper and a per-key reducer."""

import heapq
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from types import GeneratorType
from typing import NamedTuple

import numpy as np
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from executor.exchange.buffers import StoredValue
from executor.io.tables import CSV
from executor.jobs.base import Block, KeyedJob
from executor.jobs.values import IMMUTABLE, TEXT_KEY, JobValue, dumps, key_bytes, loads, snapshot

# A value is pages of (key bytes, encoded key and values), sorted by key bytes. A reducer merges
# all its values at once, and holds only one page of each.
Entry = tuple[bytes, bytes]
PAGE_ENTRIES = 32
_PAIRS = tuple, list
_LENGTH = struct.Struct("<Q")


class _KeyValues(NamedTuple):
    #: From `key_bytes`.
    name: bytes
    #: The first that was given of the keys that are equal to it.
    key: JobValue
    values: list[JobValue]


class MapReduce(KeyedJob):
    """`mapper(line)` yields (key, value) pairs; `reducer(key, values)` returns the result.

    `combiner(key, values)` may fold a key's values within a block into one. Results are
    (key, result) pairs. A reducer sees values in the order in which the mapper gave them.
    With `input_format="csv"`, the mapper takes each row, as a dict, in place of each line.
    """

    def __init__(
        self,
        mapper: Callable[[JobValue], Iterable[tuple[JobValue, JobValue]] | None],
        reducer: Callable[[JobValue, list[JobValue]], JobValue],
        combiner: Callable[[JobValue, list[JobValue]], JobValue] | None = None,
        *,
        input_format: str | CSV | None = None,
    ) -> None:
        self.mapper = mapper
        self.reducer = reducer
        self.combiner = combiner
        if input_format is not None:
            self.input_format = input_format

    def map(self, block: Block) -> dict[int, bytes]:
        groups = self._grouped(block.rows() if self.input_format else block.lines())
        if self.combiner:  # it may make other bytes of the same values in another order
            block._uncombined = _encoded_quickly(groups)
        entries: dict[int, list[Entry]] = defaultdict(list)
        for key, values in groups.items():
            name = key_bytes(key)
            function = xxh3_64_intdigest(name) % block.functions
            entries[function].append(self._entry(name, key, values))
        return {function: _paged(sorted(entries[function])) for function in range(block.functions)}

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[tuple[JobValue, JobValue]]:
        for _, key, some in _merged(values):
            try:
                result = self.reducer(key, some)
                if isinstance(result, GeneratorType):
                    raise TypeError("a reducer must return its result, not yield it")
            except Exception as error:
                error.add_note(f"The key was {key!r:.200}.")
                raise
            yield key, result

    def combine(self, values: Sequence[memoryview]) -> bytes:
        return _paged([self._entry(*group) for group in _merged(values)])

    def _can_combine(self) -> bool:
        return self.combiner is not None

    def _entry(self, name: bytes, key: JobValue, values: list[JobValue]) -> Entry:
        combined = [self.combiner(key, values)] if self.combiner else values
        spelling = None if type(key) is str else key  # a str is whole in its name
        return name, dumps([spelling, combined])

    def _keys(self, value: memoryview) -> list[bytes]:
        return [name for name, _ in _entries(value)]

    def _select(self, value: memoryview, is_kept: Callable[[bytes], bool]) -> bytes:
        return _paged([(name, encoded) for name, encoded in _entries(value) if is_kept(name)])

    def _grouped(self, records: Iterable[JobValue]) -> dict[JobValue, list[JobValue]]:
        groups: dict[JobValue, list[JobValue]] = defaultdict(list)
        for record in records:
            for pair in self.mapper(record) or ():
                if not isinstance(pair, _PAIRS) or len(pair) != 2:
                    raise TypeError(f"a mapper must yield (key, value) pairs; got {pair!r:.80}")
                key, value = pair
                groups[key].append(value if type(value) in IMMUTABLE else snapshot(value))
        return groups


def _merged(stored: Iterable[StoredValue]) -> Iterator[_KeyValues]:
    """Each key with its values from all the blocks."""
    merged = heapq.merge(*map(_entries, stored), key=itemgetter(0))
    for name, entries in groupby(merged, itemgetter(0)):
        key, values = loads(next(entries)[1])
        for _, encoded in entries:  # noqa: B031 (the rest of them)
            values += loads(encoded)[1]
        if name.startswith(TEXT_KEY):
            key = name.removeprefix(TEXT_KEY).decode("utf-8", "surrogatepass")
        yield _KeyValues(name, key, values)


def _encoded_quickly(groups: dict[JobValue, list[JobValue]]) -> bytes:
    """Bytes whose counts tell whether two replicas were given the same values. Never decoded."""
    try:
        return msgpack.encode(list(groups.values()), enc_hook=_bytes_of)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return repr(list(groups.values())).encode(errors="replace")


def _bytes_of(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype == object else value.tobytes()
    return getattr(value, "__dict__", None) or repr(value)


def _paged(entries: list[Entry]) -> bytes:
    pages = []
    for start in range(0, len(entries), PAGE_ENTRIES):
        page = msgpack.encode(entries[start : start + PAGE_ENTRIES])
        pages.append(_LENGTH.pack(len(page)) + page)
    return b"".join(pages)


def _entries(value: StoredValue) -> Iterator[Entry]:
    stop = 0
    while stop < len(value):
        start = stop + _LENGTH.size
        stop = start + _LENGTH.unpack(value[stop:start])[0]
        yield from msgpack.decode(value[start:stop])
