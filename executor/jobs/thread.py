"""The thread in which a worker runs a job's code.

A mapper may keep state: in its own variables, in its thread, or in the process, as `random.seed`
does. So its calls take turns in the thread that set the job up, and which ends with the job.
What the set-up did to the process is then undone, so that no later job meets it.
"""

import ctypes
import decimal
import locale
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from executor.errors import ServerLost
from executor.jobs.project import withdraw_modules

T = TypeVar("T")

GRACE = 0.5  # seconds for a call to end by itself, once the job is over
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


class _Interrupt(BaseException):
    pass


class JobThread:
    """Unlike a pool's thread, it lets the process exit while a mapper hangs."""

    def __init__(self, server: str = "") -> None:
        self._server = server
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed: Future[Any] = Future()
        self._thread = threading.Thread(target=self._serve, name="coded-job", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], T]) -> T:
        """Wait for the function's turn and its outcome. Raises ServerLost once closed."""
        outcome: Future[T] = Future()
        self._calls.put(partial(_run, function, copy_context(), outcome))
        wait([outcome, self._closed], return_when=FIRST_COMPLETED)
        if not outcome.cancel() and not wait([outcome], GRACE).done:
            self._interrupt()
        if outcome.cancelled() or not outcome.done():
            raise ServerLost(self._server, "left the run")
        return outcome.result()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """What changes meanwhile stands until every job has ended, since another may need it."""
        with _lock:
            _threads.add(self)
            before = _process_settings()
        try:
            yield
        finally:
            with _lock:
                for name, setting in _changed_since(before).items():
                    _changed.setdefault(name, setting)
            if self._closed.done():
                self._leave_process()

    def close(self) -> None:
        with suppress(InvalidStateError):
            self._closed.set_result(None)
            self._calls.put(None)
            self._leave_process()

    def _leave_process(self) -> None:
        with _lock:
            _threads.discard(self)
            if not _threads:
                _put_back(_changed)
                _changed.clear()
                withdraw_modules()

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


# The process's own settings


class _ProcessSetting(NamedTuple):
    value: object
    put: Callable[[Any], object]


_lock = threading.RLock()  # a finalizer may close a thread at any moment
#: The threads that have set a job up, and the settings that they have changed, as those were.
_threads: set[JobThread] = set()
_changed: dict[str, _ProcessSetting] = {}


@contextmanager
def process_restored() -> Iterator[None]:
    before = _process_settings()
    try:
        yield
    finally:
        _put_back(_changed_since(before))


def _process_settings() -> dict[str, _ProcessSetting]:
    set_locale = partial(locale.setlocale, locale.LC_ALL)
    found = {"locale": _ProcessSetting(set_locale(), set_locale)}
    found["recursion"] = _ProcessSetting(sys.getrecursionlimit(), sys.setrecursionlimit)
    found["warnings"] = _ProcessSetting(list(warnings.filters), _set_warning_filters)
    for name, value in os.environ.items():
        found[f"${name}"] = _ProcessSetting(value, partial(_set_variable, name))
    default = decimal.DefaultContext
    for name in _DECIMAL_FIELDS:
        found[name] = _ProcessSetting(getattr(default, name), partial(setattr, default, name))
    with suppress(OSError):
        found["folder"] = _ProcessSetting(os.getcwd(), _set_folder)
    return found


def _changed_since(before: dict[str, _ProcessSetting]) -> dict[str, _ProcessSetting]:
    """As they were. One that is new was None."""
    now = _process_settings()
    changed = {}
    for name in now.keys() - before.keys():
        changed[name] = now[name]._replace(value=None)
    for name, old in before.items():
        if name not in now or now[name].value != old.value:
            changed[name] = old
    return changed


def _put_back(settings: dict[str, _ProcessSetting]) -> None:
    for setting in settings.values():
        with suppress(OSError, RecursionError):  # the folder may be gone, or the stack too deep
            setting.put(setting.value)


def _set_warning_filters(filters: list[object]) -> None:
    warnings.resetwarnings()  # it also tells Python that they have changed
    warnings.filters += filters  # type: ignore[operator]


def _set_folder(path: str | None) -> None:
    if path:
        os.chdir(path)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
    if name == "TZ" and hasattr(time, "tzset"):
        time.tzset()
