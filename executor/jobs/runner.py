"""Call a job's own code on a worker.

A user's job runs in one thread, and shares no buffer with the shuffle: it may change what it is
given, and use again what it has returned.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from executor.errors import ServerLost, users_code
from executor.jobs import is_built_in
from executor.jobs.base import Block, StoredValue
from executor.jobs.snapshots import snapshot
from executor.jobs.thread import JobThread

T = TypeVar("T")


class Runner:
    def __init__(self, server: str, packed: bytes) -> None:
        """Raises InputError if the job cannot be loaded."""
        self._server = server
        self._thread = JobThread(server)
        weakref.finalize(self, self._thread.close).atexit = False
        self._is_closed = False
        try:
            self._job = self._thread.load(packed)
        except BaseException:
            self._thread.close()
            raise
        self.is_built_in = is_built_in(self._job)
        self.deterministic = self._job.deterministic
        self._packed = packed
        self._loaded = packed

    def use(self, packed: bytes) -> None:
        """Go on with another form of the job. Setting it up is left to the next call."""
        self._packed = packed
        if self.is_built_in:
            self._load()

    def sample(self, block: Block) -> Any:
        def sample() -> Any:
            with self._users_code("sampling", block):
                return snapshot(self._job.sample(block))

        return self._call(sample)

    def map(self, block: Block) -> dict[int, memoryview]:
        def map_block() -> dict[int, memoryview]:
            block._watch(-1)
            every = range(block.functions)
            with self._users_code("mapping", block):
                given = self._job.map(block)
                if strays := [f for f in given if f not in every]:
                    raise ValueError(f"functions go from 0 to {every[-1]}; got {strays[0]!r}")
                return {int(f): self._kept(given[f]) for f in given if f in block.wanted}

        return self._call(map_block)

    def section(self, value: memoryview, function: int, low: float, high: float) -> memoryview:
        return _as_bytes(self._call(lambda: self._job._section(value, function, low, high)))

    def combine(self, values: Sequence[memoryview]) -> memoryview:
        def combine() -> memoryview:
            lent = values if self.is_built_in else [_copy(value) for value in values]
            with self._users_code("adding", f"{len(values)} values"):
                return self._kept(self._job.combine(lent))

        return self._call(combine)

    def results(self, values: Sequence[StoredValue], function: int) -> list[Any]:
        return self._call(lambda: list(self._reduce(values, function, snapshot)))

    def write(
        self, values: Sequence[StoredValue], function: int, write: Callable[[memoryview], object]
    ) -> None:
        def formatted(result: Any) -> memoryview:
            return memoryview(self._job.format(result))

        def write_all() -> None:
            for data in self._reduce(values, function, formatted):
                write(data)

        self._call(write_all)

    def close(self) -> None:
        self._is_closed = True
        self._thread.close()

    def _reduce(
        self, values: Sequence[StoredValue], function: int, finish: Callable[[Any], T]
    ) -> Iterator[T]:
        lent = values if self.is_built_in else [_Lent(value) for value in values]
        with self._users_code("reducing", f"function {function}"):
            reduced = self._job.reduce(lent)
            if isinstance(reduced, dict | str | bytes):  # iterating would take it apart
                raise TypeError(f"reduce must yield its results; got a {type(reduced).__name__}")
            for result in reduced:
                if self._is_closed:
                    raise ServerLost(self._server, "left the run")
                yield finish(result)

    def _call(self, function: Callable[[], T]) -> T:
        def call() -> T:
            self._load()
            return function()

        return function() if self.is_built_in else self._thread.call(call)

    def _load(self) -> None:
        if (packed := self._packed) != self._loaded:
            self._job = self._thread.load(packed)
            self._loaded = packed

    def _kept(self, buffer: Any) -> memoryview:
        data = _as_bytes(buffer)
        return data if self.is_built_in or type(buffer) is bytes else _copy(data)

    def _users_code(self, doing: str, what: object) -> AbstractContextManager[None]:
        return users_code(f"the job failed on {self._server} while {doing}", what)


class _Lent:
    """A stored value whose slices are copies."""

    def __init__(self, value: StoredValue) -> None:
        self._value = value

    def __len__(self) -> int:
        return len(self._value)

    def __getitem__(self, span: slice, /) -> memoryview:
        return _copy(self._value[span])


def _copy(data: memoryview) -> memoryview:
    return memoryview(bytearray(data))


def _as_bytes(buffer: Any) -> memoryview:
    """A flat view of any contiguous buffer."""
    return np.frombuffer(buffer, np.uint8).data
