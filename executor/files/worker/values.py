"""The values that one server holds, within a memory budget."""

from __future__ import annotations

import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import IO

import numpy as np

from executor.errors import RunFailed
from executor.exchange.duties import Function, ValueKey
from executor.jobs.base import StoredValue

SLAB = 16 << 20  # large enough for numpy to ask for huge pages, which fault far less


class Store:
    """Values by round and key.

    Values of the server's own `functions` stay until they are reduced. The others serve coding,
    and are spare once their round is finished. Each kind has `budget` bytes of memory, and
    what does not fit goes to disk.
    """

    def __init__(self, budget: int, directory: str | None = None) -> None:
        self.budget = budget
        self.functions: Collection[Function] = ()
        #: Whether to keep spares while there is room, so that a recovery need not map again.
        self.keeps_spares = False
        self.spilled_bytes = 0
        self._directory = directory
        self._rounds: dict[int, dict[ValueKey, StoredValue]] = defaultdict(dict)
        self._coding_bytes: dict[int, int] = defaultdict(int)
        self._finished: list[int] = []
        self._own_bytes = self._all_coding_bytes = 0
        self._slab = memoryview(b"")
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()

    def values(self, round: int) -> dict[ValueKey, StoredValue]:
        with self._lock:
            return self._rounds[round]

    def put(
        self, round: int, values: Iterable[tuple[ValueKey, memoryview]], copy: bool = True
    ) -> None:
        """Own values are copied, since a view would keep its whole block or message alive."""
        with self._lock:
            held = self._rounds[round]
            for key, data in values:
                if key not in held:
                    own = key[1] in self.functions
                    held[key] = self._own(data, copy) if own else self._coding(round, data)

    def finish(self, round: int) -> None:
        with self._lock:
            if self.keeps_spares:
                self._finished.append(round)
            else:
                self._drop_spares(round)

    def reopen(self, functions: Collection[Function]) -> None:
        """Begin an attempt, in which any round may be needed again, with these own functions."""
        with self._lock:
            gained = set(functions).difference(self.functions)
            # Functions that have moved away stay too: a reduce of them may still be running.
            self.functions = gained.union(self.functions)
            self._finished.clear()
            for round, held in self._rounds.items():
                for key, value in held.items():
                    if key[1] in gained and isinstance(value, memoryview):
                        self._count_coding(round, -len(value))
                        held[key] = self._own(value)

    def inventory(self) -> dict[int, frozenset[ValueKey]]:
        """By round, the values of the server's own functions."""
        with self._lock:
            return {
                round: frozenset(key for key in held if key[1] in self.functions)
                for round, held in self._rounds.items()
            }

    def in_memory(self) -> int:
        with self._lock:
            return self._own_bytes + self._all_coding_bytes

    def shed(self) -> None:
        """Move everything to disk, and make do with half the budget from now on."""
        with self._lock:
            if self.in_memory():
                self.budget //= 2
            while self._finished:
                self._drop_spares(self._finished.pop())
            for held in self._rounds.values():
                for key, value in held.items():
                    if isinstance(value, memoryview):
                        held[key] = self._spill(value)
            self._own_bytes, self._all_coding_bytes, self._slab = 0, 0, memoryview(b"")
            self._coding_bytes.clear()

    def close(self) -> None:
        with self._lock:
            self._rounds.clear()
            self._slab = memoryview(b"")
            if self._file:
                self._file.close()

    def _own(self, data: memoryview, copy: bool = True) -> StoredValue:
        if self._own_bytes + len(data) > self.budget:
            return self._spill(data)
        self._own_bytes += len(data)
        if not (copy and data):
            return data if data else memoryview(b"")
        if len(data) > len(self._slab):
            self._slab = np.empty(max(min(SLAB, self.budget // 4), len(data)), np.uint8).data
        place, self._slab = self._slab[: len(data)], self._slab[len(data) :]
        place[:] = data
        return place

    def _coding(self, round: int, data: memoryview) -> StoredValue:
        while self._all_coding_bytes + len(data) > self.budget:
            if not self._finished:
                return self._spill(data)
            self._drop_spares(self._finished.pop(0))
        self._count_coding(round, len(data))
        return data

    def _count_coding(self, round: int, size: int) -> None:
        self._coding_bytes[round] += size
        self._all_coding_bytes += size

    def _drop_spares(self, round: int) -> None:
        held = self._rounds[round]
        self._rounds[round] = {key: held[key] for key in held if key[1] in self.functions}
        self._all_coding_bytes -= self._coding_bytes.pop(round, 0)

    def _spill(self, data: memoryview) -> StoredValue:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 (see close)
            self._file.seek(self.spilled_bytes)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunFailed(f"cannot spill to {self._directory}: {error.strerror}") from None
        self.spilled_bytes += len(data)
        return _Spilled(self._file, self._lock, self.spilled_bytes - len(data), len(data))


class _Spilled:
    """A value on disk. It is read, not mapped: mapped pages count against Dask's limit."""

    def __init__(self, file: IO[bytes], lock: threading.RLock, offset: int, size: int) -> None:
        self._file, self._lock, self._offset, self._size = file, lock, offset, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, step = span.indices(self._size)
        if step != 1:
            return self[:][span]
        with self._lock:
            self._file.seek(self._offset + start)
            return memoryview(self._file.read(max(stop - start, 0)))
