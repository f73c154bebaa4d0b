"""Cut a bundle into datagrams, and put it together again from whatever arrives.

    | tag (8 bytes) | bundle (4) | index (4) | payload ... |

The tag stands for the attempt, the sender and the transfer. A header only says where a datagram
claims to belong: its content counts once it matches a digest that came over Dask's connection.
"""

import struct
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import ne
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as digest

from executor.exchange import buffers
from executor.exchange.buffers import Bytes

HEADER = struct.Struct("<QII")
BLOCK = 32  # datagrams under one digest
_NONE = np.empty(0, np.uint32)


class Label(NamedTuple):
    """What is needed to rebuild and check one bundle."""

    bundle: int
    length: int
    digests: list[int]


def _headers(rows: Bytes) -> NDArray[Any]:
    return rows[:, : HEADER.size].view([("tag", "<u8"), ("bundle", "<u4"), ("index", "<u4")])[:, 0]


def _count(length: int, size: int) -> int:
    return -(-length // (size - HEADER.size))


def _rows(count: int, size: int) -> Bytes:
    return buffers.empty(count * size).reshape(count, size)


def _digests(rows: Bytes, seed: int) -> list[int]:
    return [digest(rows[at : at + BLOCK].data, seed) for at in range(0, len(rows), BLOCK)]


def frame(tag: int, bundle: int, data: Bytes, size: int, seed: int) -> tuple[Bytes, Label]:
    """The datagrams as rows of `size` bytes, the last padded with zeros, and their label."""
    payload = size - HEADER.size
    rows = _rows(_count(len(data), size), size)
    headers = _headers(rows)
    headers["tag"], headers["bundle"], headers["index"] = tag, bundle, np.arange(len(rows))
    whole, rest = divmod(len(data), payload)
    rows[:whole, HEADER.size :] = data[: whole * payload].reshape(whole, payload)
    rows[whole:, HEADER.size : HEADER.size + rest] = data[whole * payload :]
    rows[whole:, HEADER.size + rest :] = 0
    return rows, Label(bundle, len(data), _digests(rows, seed))


def unpadded(rows: Bytes, label: Label) -> memoryview:
    """The datagrams end to end, as they go on the wire."""
    return rows.reshape(-1)[: label.length + len(rows) * HEADER.size].data


class Assembly:
    """One bundle at a receiver."""

    def __init__(self, label: Label, size: int, seed: int, reads: Sequence[bytes]) -> None:
        self.length, self._digests, self._seed = label.length, label.digests, seed
        count = _count(label.length, size)
        self.rows = buffers.join(reads).reshape(-1, size)
        #: Which datagrams have come, or None if they are all there and sound, as is usual.
        self._present: NDArray[np.bool_] | None = None
        if len(self.rows) != count or _digests(self.rows, seed) != label.digests:
            arrived, indices = self.rows, _headers(self.rows)["index"]
            self.rows, self._present = _rows(count, size), np.zeros(count, bool)
            self.fill(indices[indices < count], arrived[indices < count])

    def fill(self, indices: NDArray[Any], rows: Bytes) -> None:
        if self._present is not None:
            self.rows[indices] = rows
            self._present[indices] = True

    def missing(self) -> NDArray[Any]:
        return _NONE if self._present is None else np.flatnonzero(~self._present).astype(np.uint32)

    def damaged(self) -> NDArray[Any]:
        """The datagrams of every block that does not match its digest."""
        if self._present is None:
            return _NONE
        wrong = list(map(ne, _digests(self.rows, self._seed), self._digests))
        return np.flatnonzero(np.repeat(wrong, BLOCK)[: len(self.rows)]).astype(np.uint32)

    def copy_to(self, out: Bytes) -> Bytes:
        payloads = self.rows[:, HEADER.size :]
        whole, rest = divmod(self.length, payloads.shape[1])
        out[: self.length - rest].reshape(payloads[:whole].shape)[:] = payloads[:whole]
        out[self.length - rest :] = payloads[whole:, :rest].reshape(-1)
        return out


class Inbox:
    """Unchecked datagrams by tag and bundle, up to `limit` bytes. The rest are dropped."""

    def __init__(self, size: int, limit: int, sender_of: Callable[[int], str | None]) -> None:
        #: Bytes heard from each sender, kept or not.
        self.heard: Counter[str] = Counter()
        self.held = 0
        self._size, self._limit, self._sender_of = size, limit, sender_of
        self._reads: dict[int, dict[int, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        self._closed: set[int] = set()
        self._lock = threading.Lock()

    def add(self, read: bytes, segment: int) -> None:
        """Take what one call received: datagrams of `segment` bytes, the last maybe shorter."""
        for run in self._runs(read, segment):
            tag, bundle, _ = HEADER.unpack_from(run)
            if (sender := self._sender_of(tag)) is None:
                continue
            padded = run + bytes(-len(run) % self._size)
            with self._lock:
                self.heard[sender] += len(run)
                if tag not in self._closed and self.held + len(padded) <= self._limit:
                    self._reads[tag][bundle].append(padded)
                    self.held += len(padded)

    def _runs(self, read: bytes, segment: int) -> Iterator[bytes]:
        """Stretches of one bundle: nearly always the whole read."""
        if not HEADER.size < segment <= self._size:
            return
        last = (len(read) - 1) // segment * segment
        if segment == self._size and read[:12] == read[last : last + 12]:
            yield read
        else:
            datagrams = (read[at : at + segment] for at in range(0, len(read), segment))
            yield from (datagram for datagram in datagrams if len(datagram) > HEADER.size)

    def counts(self, tag: int) -> dict[int, int]:
        """How many datagrams have come for each bundle."""
        with self._lock:
            bundles = self._reads.get(tag, {})
            return {n: sum(map(len, reads)) // self._size for n, reads in bundles.items()}

    def is_complete(self, tag: int, labels: Iterable[Label]) -> bool:
        counts = self.counts(tag)
        return all(counts.get(x.bundle, 0) >= _count(x.length, self._size) for x in labels)

    def take(self, tag: int) -> dict[int, list[bytes]]:
        """Hand over the tag's datagrams, and drop any that come later."""
        with self._lock:
            self._closed.add(tag)
            bundles = self._reads.pop(tag, {})
            self.held -= sum(len(read) for reads in bundles.values() for read in reads)
            return bundles
