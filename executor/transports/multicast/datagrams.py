"""Encrypt a bundle into datagrams, and put it together again from whatever arrives.

    | tag (8 bytes) | bundle (4) | index (4) | ciphertext ... |

The tag stands for the attempt, the sender and the transfer. A header only says where a datagram
claims to belong: a bundle counts once it matches the MAC that came over Dask's connection.
"""

import secrets
import struct
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from executor.exchange import buffers
from executor.exchange.buffers import Bytes

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import Cipher, modes

HEADER = struct.Struct("<QII")
#: Datagrams that pass through the cipher at a time: few enough to stay in the processor's cache.
STRETCH = 128


class BundleInfo(NamedTuple):
    """What is needed, beside the key, to rebuild and check one bundle."""

    bundle: int
    length: int
    #: Drawn at random, so that it cannot repeat however senders number their transfers.
    nonce: bytes
    #: AES-GCM's authentication tag.
    mac: bytes


def _cipher(key: bytes, nonce: bytes, mac: bytes | None = None) -> "Cipher[modes.GCM]":
    from cryptography.hazmat.primitives import ciphers  # slow to import, and no client needs it

    return ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.GCM(nonce, mac))


def _headers(rows: Bytes) -> NDArray[np.void]:
    return rows[:, : HEADER.size].view([("tag", "<u8"), ("bundle", "<u4"), ("index", "<u4")])[:, 0]


def datagram_count(length: int, size: int) -> int:
    return -(-length // (size - HEADER.size))


def _rows(count: int, size: int) -> Bytes:
    return buffers.empty(count * size).reshape(count, size)


def _stretches(rows: Bytes, text: Bytes) -> Iterator[tuple[Bytes, Bytes, Bytes]]:
    """A few datagrams' payloads, room to lay them end to end, and their stretch of the text."""
    width = rows.shape[1] - HEADER.size
    room = _rows(min(len(rows), STRETCH), width)
    for first in range(0, len(rows), STRETCH):
        payloads = rows[first : first + STRETCH, HEADER.size :]
        yield payloads, room[: len(payloads)], text[first * width : (first + STRETCH) * width]


def to_datagrams(
    tag: int, bundle: int, data: Bytes, size: int, key: bytes
) -> tuple[Bytes, BundleInfo]:
    """The datagrams as rows of `size` bytes, the last padded with zeros, and their info."""
    rows = _rows(datagram_count(len(data), size), size)
    headers = _headers(rows)
    headers["tag"] = tag
    headers["bundle"] = bundle
    headers["index"] = np.arange(len(rows))
    nonce = secrets.token_bytes(12)
    encryptor = _cipher(key, nonce).encryptor()
    for payloads, room, plain in _stretches(rows, data):
        room[-1] = 0
        encryptor.update_into(plain.data, room.reshape(-1).data)
        payloads[:] = room
    encryptor.finalize()
    return rows, BundleInfo(bundle, len(data), nonce, encryptor.tag)


def unpadded(rows: Bytes, info: BundleInfo) -> memoryview:
    """The datagrams end to end, as they go on the wire."""
    return rows.reshape(-1)[: info.length + len(rows) * HEADER.size].data


class Reassembly:
    """One bundle at a receiver."""

    def __init__(self, info: BundleInfo, size: int, reads: Sequence[bytes]) -> None:
        self.info = info
        arrived = buffers.join(reads).reshape(-1, size)
        indices = _headers(arrived)["index"]
        expected = np.arange(datagram_count(info.length, size), dtype=np.uint32)
        #: The indices of the datagrams that have not come.
        self.missing = expected[:0]
        self._rows = arrived
        if not np.array_equal(indices, expected):
            belongs = indices < len(expected)
            self._rows = _rows(len(expected), size)
            self._rows[indices[belongs]] = arrived[belongs]
            self.missing = np.delete(expected, indices[belongs])

    def fill(self, rows: Bytes) -> None:
        """Take the missing datagrams."""
        self._rows[self.missing] = rows
        self.missing = self.missing[:0]

    def discard(self) -> None:
        """Count every datagram as missing."""
        self.missing = np.arange(len(self._rows), dtype=np.uint32)

    def decrypt_to(self, out: Bytes, key: bytes) -> bool:
        """Whether the bundle is exactly what was sent. If not, `out` holds nonsense."""
        from cryptography.exceptions import InvalidTag

        decryptor = _cipher(key, self.info.nonce, self.info.mac).decryptor()
        for payloads, room, plain in _stretches(self._rows, out):
            room[:] = payloads
            decryptor.update_into(room.reshape(-1)[: len(plain)].data, plain.data)
        try:
            decryptor.finalize()
        except InvalidTag:
            return False
        return True


class Inbox:
    """Unchecked datagrams by tag and bundle, up to `limit` bytes. The rest are dropped."""

    def __init__(self, size: int, limit: int, sender_of: Callable[[int], str | None]) -> None:
        #: Bytes heard from each sender, kept or not.
        self.heard: Counter[str] = Counter()
        self.held = 0
        self._size = size
        self._limit = limit
        self._sender_of = sender_of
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
        is_one_bundle = read[:12] == read[last : last + 12]  # by the tag and the bundle's number
        if segment == self._size and is_one_bundle:
            yield read
        else:
            datagrams = (read[at : at + segment] for at in range(0, len(read), segment))
            yield from (datagram for datagram in datagrams if len(datagram) > HEADER.size)

    def counts(self, tag: int) -> dict[int, int]:
        """How many datagrams have come for each bundle."""
        with self._lock:
            bundles = self._reads.get(tag, {})
            return {n: sum(map(len, reads)) // self._size for n, reads in bundles.items()}

    def is_complete(self, tag: int, infos: Iterable[BundleInfo]) -> bool:
        counts = self.counts(tag)
        for info in infos:
            if counts.get(info.bundle, 0) < datagram_count(info.length, self._size):
                return False
        return True

    def take(self, tag: int) -> dict[int, list[bytes]]:
        """Hand over the tag's datagrams, and drop any that come later."""
        with self._lock:
            self._closed.add(tag)
            bundles = self._reads.pop(tag, {})
            for reads in bundles.values():
                self.held -= sum(map(len, reads))
            return bundles
