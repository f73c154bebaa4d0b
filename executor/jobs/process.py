"""Undo what a job's set-up does to the process's own settings, so that no later job meets it."""

import decimal
import locale
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


class _Setting(NamedTuple):
    value: Any
    put: Callable[[Any], object]


_lock = threading.RLock()  # a finalizer may call `end` at any moment
_jobs: set[object] = set()
#: The settings that those jobs have changed, as they were.
_changed: dict[str, _Setting] = {}


@contextmanager
def restored() -> Iterator[None]:
    before = _settings()
    try:
        yield
    finally:
        _put_back(_changed_since(before))


@contextmanager
def setting_up(job: object) -> Iterator[None]:
    """What changes meanwhile stands until every job has ended, since another may need it too."""
    with _lock:
        _jobs.add(job)
        before = _settings()
    try:
        yield
    finally:
        with _lock:
            for name, setting in _changed_since(before).items():
                _changed.setdefault(name, setting)


def end(job: object) -> None:
    with _lock:
        _jobs.discard(job)
        if not _jobs:
            _put_back(_changed)
            _changed.clear()


def _settings() -> dict[str, _Setting]:
    found = {"locale": _Setting(locale.setlocale(locale.LC_ALL), _set_locale)}
    for name, value in os.environ.items():
        found[f"${name}"] = _Setting(value, partial(_set_variable, name))
    default = decimal.DefaultContext
    for name in _DECIMAL_FIELDS:
        found[name] = _Setting(getattr(default, name), partial(setattr, default, name))
    with suppress(OSError):
        found["folder"] = _Setting(os.getcwd(), _set_folder)
    return found


def _changed_since(before: Mapping[str, _Setting]) -> dict[str, _Setting]:
    now = _settings()
    added = {name: now[name]._replace(value=None) for name in now.keys() - before.keys()}
    return added | {
        name: old for name, old in before.items() if name not in now or now[name].value != old.value
    }


def _put_back(settings: Mapping[str, _Setting]) -> None:
    for setting in settings.values():
        with suppress(OSError):  # the folder may be gone
            setting.put(setting.value)


def _set_locale(name: str) -> None:
    locale.setlocale(locale.LC_ALL, name)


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
