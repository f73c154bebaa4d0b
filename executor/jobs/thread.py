"""The one thread in which a worker runs a job's code.

A mapper may keep state: in its own variables, in its thread, or in the process, as `random.seed`
does. So all calls take turns in the thread that set the job up, and which ends with the job.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from distributed import Worker

from executor.errors import ServerLost
from executor.jobs import process
from executor.jobs.base import BlockJob
from executor.jobs.shipping import unpack

T = TypeVar("T")

GRACE = 0.5  # seconds for a call to end by itself, once the job is over


class _Interrupt(BaseException):
    pass


class JobThread:
    """Unlike a pool's thread, it lets the process exit while a mapper hangs."""

    def __init__(self, server: str = "") -> None:
        self._server = server
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="coded-job", daemon=True)
        self._closed: Future[Any] = Future()
        self._thread.start()

    def load(self, packed: bytes) -> BlockJob:
        """The job, set up in this thread."""
        try:
            with process.setting_up(self):
                return self.call(unpack, packed)
        finally:
            if self._closed.done():
                process.end(self)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Wait for the function's turn and its outcome. Raises ServerLost once closed."""
        if threading.current_thread() is self._thread:
            return function(*args)
        outcome: Future[T] = Future()
        self._calls.put(partial(_run, partial(function, *args), copy_context(), outcome))
        wait([outcome, self._closed], return_when=FIRST_COMPLETED)
        if not outcome.cancel() and not wait([outcome], GRACE).done:
            self._interrupt()
        if outcome.cancelled() or not outcome.done():
            raise ServerLost(self._server, "left the run")
        return outcome.result()

    def close(self) -> None:
        with suppress(InvalidStateError):
            self._closed.set_result(None)
            self._calls.put(None)
            process.end(self)

    def _interrupt(self) -> None:
        """It takes effect when the thread next runs Python code."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupt))

    def _serve(self) -> None:
        with suppress(_Interrupt):
            while call := self._calls.get():
                call()
                del call  # it holds a block and its values


def _run(function: Callable[[], T], callers: Context, outcome: Future[T]) -> None:
    if not outcome.set_running_or_notify_cancel():
        return
    for variable, value in callers.items():
        if isinstance(value, Worker):  # for `get_worker`. The rest of the context is the job's own
            variable.set(value)
    try:
        outcome.set_result(function())
    except _Interrupt:
        raise
    except BaseException as error:
        outcome.set_exception(error)
