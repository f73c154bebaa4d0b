"""Call a job's own code on a worker.

A user's job shares no buffer with the shuffle: it may change what it is given, and use again what
it has returned. It may also keep state: in its own variables, in its thread, or in the process, as
`random.seed` does. So its calls take turns in the thread that set it up, which ends with the job.
A `deterministic` job may have several such copies. A built-in job needs none of this care.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import AbstractContextManager, suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from executor.errors import ServerLost, users_code
from executor.exchange.buffers import Buffer, StoredValue
from executor.jobs.base import Block, BlockJob
from executor.jobs.job_file import process_changes
from executor.jobs.shipping import ShippedJob, pickle_with, shipped_job
from executor.jobs.values import JobValue, snapshot

T = TypeVar("T")

GRACE = 0.5  # seconds for a call to end by itself, once the job is over


class JobRunner:
    """A server's job. An error in the job's code becomes a RunFailed that says where it was."""

    def __init__(self, server: str, packed: bytes) -> None:
        """Raises InputError if the job cannot be loaded."""
        self._server = server
        self._shipped = shipped_job(packed)
        self._threads: list[JobThread] = []
        self._idle: list[JobThread] = []
        weakref.finalize(self, _close_all, self._threads).atexit = False
        self._lock = threading.Lock()
        self._is_closed = False
        self.is_built_in = self._shipped.built_in is not None
        try:
            self.deterministic = self._call(lambda job: job.deterministic)
        except BaseException:
            self.close()
            raise

    def use(self, packed: bytes) -> None:
        """Go on with another form of the job. Setting it up is left to the next call."""
        shipped = shipped_job(packed)
        if shipped != self._shipped:
            self._shipped = shipped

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

    def key_range(self, value: memoryview, function: int, low: float, high: float) -> memoryview:
        return as_bytes(self._call(lambda job: job._key_range(value, function, low, high)))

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
            return pickle_with(made, self._shipped.sources)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        _close_all(self._threads)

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
        shipped = self._shipped
        if shipped.built_in:
            return function(shipped.built_in)
        with self._lock:
            self._check_open()
            if not self._idle:
                self._threads.append(JobThread(self._server))
                self._idle.append(self._threads[-1])
            thread = self._idle[-1]
            if shipped.is_parallel:  # or else the calls queue for the one thread
                self._idle.pop()
        try:
            return thread.call(shipped, function)
        finally:
            if shipped.is_parallel:
                self._idle.append(thread)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ServerLost(self._server, "left the run")

    def _kept(self, buffer: Buffer) -> memoryview:
        """What the job has returned, in a form that it cannot change afterwards."""
        data = as_bytes(buffer)
        if self.is_built_in or type(buffer) is bytes:
            return data
        return _copy(data)

    def _users_code(self, doing: str, what: object) -> AbstractContextManager[None]:
        return users_code(f"the job failed on {self._server} while {doing}", what)


class _Interrupt(BaseException):
    pass


class JobThread:
    """One copy of a job. Unlike a pool's thread, it lets the process exit while a mapper hangs."""

    def __init__(self, server: str = "") -> None:
        self._server = server
        self._shipped: ShippedJob | None = None
        self._job: BlockJob | None = None
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed: Future[Any] = Future()
        self._thread = threading.Thread(target=self._serve, name="coded-job", daemon=True)
        self._thread.start()

    def call(self, shipped: ShippedJob, function: Callable[[BlockJob], T]) -> T:
        """Give the function the shipped job, in its turn. Raises ServerLost once closed."""
        outcome: Future[T] = Future()
        work = partial(self._with_job, shipped, function)
        self._calls.put(partial(_run, work, copy_context(), outcome))
        wait([outcome, self._closed], return_when=FIRST_COMPLETED)
        has_begun = not outcome.cancel()
        if has_begun and not wait([outcome], GRACE).done:
            self._interrupt()
        if not has_begun or not outcome.done():
            raise ServerLost(self._server, "left the run")
        return outcome.result()

    def close(self) -> None:
        with suppress(InvalidStateError):  # it is closed already
            self._closed.set_result(None)
            self._calls.put(None)
            process_changes.release(self)
        self._job = None  # it may hold much memory, and a traceback may hold this thread

    def _with_job(self, shipped: ShippedJob, function: Callable[[BlockJob], T]) -> T:
        job = self._job
        if job is None or shipped is not self._shipped:
            try:
                with process_changes.made_by(self):
                    job = shipped.open()
            finally:
                if self._closed.done():  # during the set-up
                    process_changes.release(self)
            self._job = job
            self._shipped = shipped
        return function(job)

    def _interrupt(self) -> None:
        """It takes effect when the thread next runs Python code."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupt))

    def _serve(self) -> None:
        with suppress(_Interrupt):
            while call := self._calls.get():
                call()
                del call  # it holds a block and its values


def _run(function: Callable[[], T], callers_context: Context, outcome: Future[T]) -> None:
    from distributed import Worker  # the client loads a job before it needs Dask

    if not outcome.set_running_or_notify_cancel():
        return
    for variable, value in callers_context.items():
        if isinstance(value, Worker):  # for `get_worker`. The rest of the context is the job's own
            variable.set(value)
    try:
        outcome.set_result(function())
    except _Interrupt:
        raise
    except BaseException as error:
        outcome.set_exception(error)


def _close_all(threads: Iterable[JobThread]) -> None:
    for thread in threads:
        thread.close()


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
