"""Pickle a job so that workers need none of the user's own modules."""

import io
import marshal
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

import cloudpickle

from design import InputError
from executor.jobs.base import BlockJob

_OURS = {"design", "verify", "executor", "__main__", "__mp_main__"}
_Cached = type(lru_cache(len))
_registry = threading.Lock()  # cloudpickle's list of modules is global


def own_modules() -> list[str]:
    """The loaded top-level modules that no installer put there."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], *site.getsitepackages(), site.getusersitepackages())
    places = {name: _place(vars(module)) for name, module in _top_level()}
    return [name for name, place in places.items() if place and not place.startswith(installed)]


def _place(names: dict[str, Any]) -> str | None:
    """A module's file, or the folder of a package that has no `__init__.py`."""
    place: str | None = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    return place


def _top_level() -> list[tuple[str, object]]:
    return [
        (name, module)
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _OURS and getattr(module, "__name__", None) == name
    ]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops and a traceback needs.

    It also sends a cached function as it would the plain one, and not by name alone.
    """

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, _Cached) and self._is_users(item.__module__):
            return _cached, (item.__wrapped__, item.cache_parameters())
        return super().reducer_override(item)

    def _is_users(self, module: str) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return module not in sys.modules or module.partition(".")[0] in by_value


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def pack(job: BlockJob, modules: Iterable[str]) -> bytes:
    """The job, with whatever it uses of these modules."""
    with _registry:
        added = set(modules) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            _Pickler(file := io.BytesIO()).dump(job)
            return file.getvalue()
        except Exception as error:
            raise InputError(f"the job cannot be sent to the workers: {error}") from error
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
