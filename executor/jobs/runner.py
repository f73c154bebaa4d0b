"""Call a job's own code on a worker.

A user's job shares no buffer with the shuffle: it may change what it is given, and use again what
it has returned. Each copy of it runs in a thread of its own, and as a rule there is one copy.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np

from executor.errors import ServerLost, users_code
from executor.jobs import pickling, shipping
from executor.jobs.base import Block, BlockJob, Buffer, StoredValue
from executor.jobs.thread import JobThread
from executor.jobs.values import JobValue, snapshot

T = TypeVar("T")


class JobCopy:
    """A job, set up in a thread of its own."""

    def __init__(self, server: str = "") -> None:
        self._thread = JobThread(server)
        self._parcel: shipping.Parcel | None = None
        self._job: BlockJob | None = None
        weakref.finalize(self, self._thread.close).atexit = False

    def call(self, parcel: shipping.Parcel, function: Callable[[BlockJob], T]) -> T:
        """Give the function the parcel's job, which is set up at the first call."""

        def call() -> T:
            job = self._job
            if job is None or parcel is not self._parcel:
                with self._thread.setting_up():
                    job = parcel.open()
                self._job = job
                self._parcel = parcel
            return function(job)

        return self._thread.call(call)

    def close(self) -> None:
        self._thread.close()
        self._job = None  # it may hold much memory, and a traceback may hold this copy


class JobRunner:
    def __init__(self, server: str, packed: bytes) -> None:
        """Raises InputError if the job cannot be loaded."""
        self._server = server
        self._parcel = shipping.parcel_of(packed)
        self._copies: list[JobCopy] = []
        self._idle: list[JobCopy] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self.is_built_in = self._parcel.built_in is not None
        try:
            self.deterministic = self._call(lambda job: job.deterministic)
        except BaseException:
            self.close()
            raise

    def use(self, packed: bytes) -> None:
        """Go on with another form of the job. Setting it up is left to the next call."""
        parcel = shipping.parcel_of(packed)
        if parcel != self._parcel:
            self._parcel = parcel

    def sample(self, block: Block) -> JobValue:
        def sample(job: BlockJob) -> JobValue:
            block._on_line(None)
            with self._users_code("sampling", block):
                return snapshot(job.sample(block))

        return self._call(sample)

    def map(self, block: Block) -> dict[int, memoryview]:
        def map_block(job: BlockJob) -> dict[int, memoryview]:
            block._on_line(None)
            functions = range(block.functions)
            values = {}
            with self._users_code("mapping", block):
                given = job.map(block)
                for function in given:
                    if function not in functions:
                        last = functions[-1]
                        raise ValueError(f"functions go from 0 to {last}; got {function!r}")
                    if function in block.wanted:
                        values[int(function)] = self._kept(given[function])
            return values

        return self._call(map_block)

    def section(self, value: memoryview, function: int, low: float, high: float) -> memoryview:
        return as_bytes(self._call(lambda job: job._section(value, function, low, high)))

    def combine(self, values: Sequence[memoryview]) -> memoryview:
        def combine(job: BlockJob) -> memoryview:
            lent = values if self.is_built_in else [_copy(value) for value in values]
            with self._users_code("adding", f"{len(values)} values"):
                return self._kept(job.combine(lent))

        return self._call(combine)

    def results(self, values: Sequence[StoredValue], function: int) -> list[JobValue]:
        return self._call(lambda job: list(self._reduce(job, values, function, snapshot)))

    def write(
        self, values: Sequence[StoredValue], function: int, write: Callable[[memoryview], object]
    ) -> None:
        def write_all(job: BlockJob) -> None:
            def formatted(result: JobValue) -> memoryview:
                return memoryview(job.format(result))  # type: ignore[arg-type]

            for data in self._reduce(job, values, function, formatted):
                write(data)

        self._call(write_all)

    def for_client(self, made: JobValue) -> bytes:
        """Pickled with the job's own classes, which the client cannot import."""
        with self._users_code("pickling", "its results"):
            return pickling.dumps(made, self._parcel.sources)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for copy in self._copies:
            copy.close()

    def _reduce(
        self,
        job: BlockJob,
        values: Sequence[StoredValue],
        function: int,
        finish: Callable[[JobValue], T],
    ) -> Iterator[T]:
        lent = values if self.is_built_in else [_Lent(value) for value in values]
        with self._users_code("reducing", f"function {function}"):
            reduced = job.reduce(lent)
            if isinstance(reduced, dict | str | bytes):  # iterating would take it apart
                raise TypeError(f"reduce must yield its results; got a {type(reduced).__name__}")
            for result in reduced:
                self._check_open()
                yield finish(result)

    def _call(self, function: Callable[[BlockJob], T]) -> T:
        parcel = self._parcel
        if parcel.built_in:
            return function(parcel.built_in)
        with self._lock:
            self._check_open()
            if not self._idle:
                self._copies.append(JobCopy(self._server))
                self._idle.append(self._copies[-1])
            copy = self._idle[-1]
            if parcel.is_parallel:  # or else the calls queue for the one copy
                self._idle.pop()
        try:
            return copy.call(parcel, function)
        finally:
            if parcel.is_parallel:
                self._idle.append(copy)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ServerLost(self._server, "left the run")

    def _kept(self, buffer: Buffer) -> memoryview:
        data = as_bytes(buffer)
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


def as_bytes(buffer: Buffer) -> memoryview:
    """A flat view of any contiguous buffer."""
    return np.frombuffer(buffer, np.uint8).data
