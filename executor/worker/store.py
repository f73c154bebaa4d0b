"""The values that one server holds, within a memory budget."""

from __future__ import annotations

import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection
from typing import IO

import numpy as np

from executor.jobs.base import Value

SLAB = 16 << 20  # large enough for numpy to ask for huge pages, which fault far less


class Store:
    """Values by round, batch and function.

    Values of the server's own `functions` stay until the run ends. The others serve coding,
    and are spare once their round is finished. Each kind has `budget` bytes of memory, and
    what does not fit goes to disk.
    """

    def __init__(self, budget: int, directory: str | None = None) -> None:
        self.functions: Collection[int] = ()
        #: Whether to keep spares while there is room, so that a recovery need not map again.
        self.keeps_spares = False
        self.spilled_bytes = 0
        self._budget = budget
        self._directory = directory
        self._rounds: dict[int, dict[tuple[int, int], Value]] = defaultdict(dict)
        self._coding_bytes: dict[int, int] = defaultdict(int)
        self._finished: list[int] = []
        self._own_bytes = 0
        self._slab = memoryview(b"")
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()

    def values(self, round: int) -> dict[tuple[int, int], Value]:
        """The round's values by (batch, function)."""
        return self._rounds[round]

    def put(self, round: int, batch: int, function: int, data: memoryview) -> None:
        with self._lock:
            if (batch, function) not in self._rounds[round]:
                keep = self._own(data) if function in self.functions else self._coding(round, data)
                self._rounds[round][batch, function] = keep

    def finish(self, round: int) -> None:
        with self._lock:
            if self.keeps_spares:
                self._finished.append(round)
            else:
                self._drop_spares(round)

    def reopen(self, functions: Collection[int]) -> None:
        """Begin an attempt, in which any round may be needed again."""
        with self._lock:
            self.functions = functions
            self._finished.clear()

    def inventory(self) -> dict[int, frozenset[tuple[int, int]]]:
        """By round, the (batch, function) of each value of the server's own functions."""
        with self._lock:
            return {
                round: frozenset(key for key in values if key[1] in self.functions)
                for round, values in self._rounds.items()
            }

    def close(self) -> None:
        with self._lock:
            self._rounds.clear()
            self._slab = memoryview(b"")
            if self._file:
                self._file.close()

    def _own(self, data: memoryview) -> Value:
        if self._own_bytes + len(data) > self._budget:
            return self._spill(data)
        self._own_bytes += len(data)
        # A copy, since a view would keep its whole block or message alive.
        if len(data) > len(self._slab):
            self._slab = np.empty(max(SLAB, len(data)), np.uint8).data
        copy, self._slab = self._slab[: len(data)], self._slab[len(data) :]
        if data:
            copy[:] = data
        return copy

    def _coding(self, round: int, data: memoryview) -> Value:
        while sum(self._coding_bytes.values()) + len(data) > self._budget:
            if not self._finished:
                return self._spill(data)
            self._drop_spares(self._finished.pop(0))
        self._coding_bytes[round] += len(data)
        return data

    def _drop_spares(self, round: int) -> None:
        values = self._rounds[round]
        self._rounds[round] = {key: values[key] for key in values if key[1] in self.functions}
        self._coding_bytes.pop(round, None)

    def _spill(self, data: memoryview) -> Value:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 (see close)
        self._file.seek(self.spilled_bytes)
        self._file.write(data)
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
