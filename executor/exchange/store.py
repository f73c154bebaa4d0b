"""The bytes that a worker holds for all its jobs and shuffles, within one budget of memory.

Each job or shuffle has a `ShuffleStore`, and all of those share the budget of one `WorkerStore`.
What does not fit goes to a file of the shuffle's own, in the worker's local directory.
"""

from __future__ import annotations

import asyncio
import mmap
import tempfile
import threading
from typing import IO, Literal
from weakref import WeakValueDictionary

import numpy as np
from distributed import Worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from executor.errors import RunFailed
from executor.exchange import buffers

#: Copies are cut from arrays of this size, for which numpy asks for huge pages. Those fault less.
SLAB = 16 << 20
SMALLEST_BUDGET = 1 << 20
MEMORY_POLL = 0.25  # seconds

#: Bytes that stay until they are reduced, and those that only serve a round's coding or a prefetch.
#: Each kind has the whole budget, so that the first cannot crowd out the second.
Kind = Literal["until reduced", "temporary"]


def budget(worker: Worker) -> int:
    """A fifth of the room below the point at which Dask pauses the worker.

    The two kinds of bytes and the messages each get that much, and the job itself the rest.
    """
    manager = worker.memory_manager
    pause_at = (manager.memory_limit or MEMORY_LIMIT) * (manager.memory_pause_fraction or 1)
    return max(int(pause_at - worker.monitor.get_process_memory()) // 5, SMALLEST_BUDGET)


class WorkerStore:
    def __init__(self, budget: int, directory: str | None = None) -> None:
        self.budget = budget
        self.directory = directory
        self.used: dict[Kind, int] = {"until reduced": 0, "temporary": 0}
        self.shuffle_stores: list[ShuffleStore] = []
        self.lock = threading.RLock()

    def has_room(self, size: int, kind: Kind) -> bool:
        return self.used[kind] + size <= self.budget

    def spill_all(self) -> None:
        """Move everything to disk, and make do with half the budget from now on."""
        with self.lock:
            if any(self.used.values()):
                self.budget //= 2
            for store in self.shuffle_stores:
                store.spill_all()


class ShuffleStore:
    """One job's or one shuffle's part of the worker's store."""

    def __init__(self, worker_store: WorkerStore) -> None:
        self.worker_store = worker_store
        self.spilled_bytes = 0
        self._in_memory: dict[Stored, Kind] = {}
        self._slab = memoryview(b"")
        self._file: IO[bytes] | None = None
        with worker_store.lock:
            worker_store.shuffle_stores.append(self)

    def keep(self, data: memoryview, kind: Kind, copy: bool = False) -> Stored:
        """Pass `copy` for a view that would keep something larger alive."""
        stored = Stored(self, data if data else memoryview(b""))
        with self.worker_store.lock:
            if not data or self not in self.worker_store.shuffle_stores:
                return stored  # a closed store keeps nothing
            if not self.worker_store.has_room(len(data), kind):
                self._spill(stored)
                return stored
            self.worker_store.used[kind] += len(data)
            self._in_memory[stored] = kind
            if copy:
                stored.data = self._copy(data)
        return stored

    def drop(self, stored: Stored) -> None:
        with self.worker_store.lock:
            if kind := self._in_memory.pop(stored, None):
                self.worker_store.used[kind] -= len(stored)

    def spill_all(self) -> None:
        with self.worker_store.lock:
            for stored in list(self._in_memory):
                self._spill(stored)
                self.drop(stored)
            self._slab = memoryview(b"")

    def close(self) -> None:
        with self.worker_store.lock:
            for stored in list(self._in_memory):
                self.drop(stored)
            self._slab = memoryview(b"")
            if self._file:
                self._file.close()
            if self in self.worker_store.shuffle_stores:
                self.worker_store.shuffle_stores.remove(self)
            if not self.worker_store.shuffle_stores:
                buffers.release()

    def read(self, offset: int, size: int) -> memoryview:
        """Spilled bytes are read, not mapped: mapped pages count against Dask's limit."""
        data = buffers.empty(size).data
        with self.worker_store.lock:
            assert self._file
            self._file.seek(offset)
            self._file.readinto(data)  # type: ignore[attr-defined]
        return data

    def map(self, offset: int, size: int) -> memoryview:
        """For a brief look at scattered parts. The mapping goes with the last view of it."""
        assert self._file
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        length = offset + size - start
        mapping = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
        return memoryview(mapping)[offset - start :]

    def _copy(self, data: memoryview) -> memoryview:
        if len(data) > len(self._slab):
            size = max(min(SLAB, self.worker_store.budget // 4), len(data))
            self._slab = np.empty(size, np.uint8).data
        place = self._slab[: len(data)]
        self._slab = self._slab[len(data) :]
        place[:] = data
        return place

    def _spill(self, stored: Stored) -> None:
        assert stored.data is not None
        directory = self.worker_store.directory
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (see close)
            self._file.seek(self.spilled_bytes)
            self._file.write(stored.data)
            self._file.flush()
        except OSError as error:
            raise RunFailed(f"cannot spill to {directory}: {error.strerror}") from None
        stored.offset = self.spilled_bytes
        stored.data = None
        self.spilled_bytes += len(stored)


class Stored:
    """Bytes in a store, in memory or on disk. Slice to read."""

    __slots__ = "_size", "_store", "data", "offset"

    def __init__(self, store: ShuffleStore, data: memoryview) -> None:
        self._store = store
        self._size = len(data)
        #: None once the bytes are at `offset` in the store's file.
        self.data: memoryview | None = data
        self.offset = 0

    def __len__(self) -> int:
        return self._size

    def view(self) -> memoryview:
        """All the bytes, of which only those that are used are read from disk."""
        data = self.data
        return self._store.map(self.offset, self._size) if data is None else data

    def __getitem__(self, span: slice) -> memoryview:
        if (data := self.data) is not None:
            return data[span]
        start, stop, step = span.indices(self._size)
        if step != 1:
            return self[:][span]
        return self._store.read(self.offset + start, max(stop - start, 0))


# Workers may share a process, so each is known by its address.
_stores: WeakValueDictionary[str, WorkerStore] = WeakValueDictionary()
_opening = threading.Lock()


def open_store(worker: Worker) -> ShuffleStore:
    """A new store for one shuffle. The worker's budget is set anew if it has no other."""
    with _opening:
        worker_store = _stores.get(worker.address)
        if worker_store and worker_store.shuffle_stores:
            return ShuffleStore(worker_store)
        worker_store = _stores[worker.address] = WorkerStore(budget(worker), worker.local_directory)
        buffers.keep_at_most(worker_store.budget // 2)
        store = ShuffleStore(worker_store)
    worker.loop.add_callback(_spill_when_paused, worker, worker_store)
    return store


async def _spill_when_paused(worker: Worker, worker_store: WorkerStore) -> None:
    """Dask cannot spill what it does not know of, and a paused worker starts no task."""
    while worker_store.shuffle_stores and worker.status != Status.closed:
        if worker.status == Status.paused:
            buffers.keep_at_most(0)
            await asyncio.to_thread(worker_store.spill_all)
        await asyncio.sleep(MEMORY_POLL)
