"""Pickle a job so that workers need none of the user's own modules."""

import io
import marshal
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from executor.jobs.project import OURS, is_from_source

_Cached = type(lru_cache(len))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_PLACE_NAMES = ("__package__", "__name__", "__path__", "__file__")
_IMPORT_NAMES = ("__builtins__", "__loader__", "__spec__")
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
        if "." not in name and name not in OURS and getattr(module, "__name__", None) == name
    ]


def plain_modules() -> set[str]:
    """Those own modules that are only Python files, and not a package installed for editing."""
    files = {name: getattr(module, "__file__", None) for name, module in _loaded()}
    compiled = {
        name.partition(".")[0]
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES))
    }
    own = set(own_modules()) - compiled
    return {name for name in own if not any(metadata.distributions(name=name))}


def _loaded() -> list[tuple[str, ModuleType]]:
    """Not stand-ins for modules, which may import something when they are looked at."""
    return [(name, m) for name, m in list(sys.modules.items()) if type(m) is ModuleType]


def dumps(item: object, modules: Iterable[str]) -> bytes:
    """The item, with whatever it uses of these modules."""
    with _registry:
        added = set(modules) - cloudpickle.list_registry_pickle_by_value()
        added &= sys.modules.keys()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            _Pickler(file := io.BytesIO()).dump(item)
            return file.getvalue()
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends what modules commonly hold, and keeps the file names that a traceback needs."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, _Cached) and not _is_found_by_name(item):
            return _cached, (item.__wrapped__, item.cache_parameters())
        if isinstance(item, ModuleType) and _is_users(item):
            return self._module(item)
        if isinstance(item, io.IOBase) and item.closed:  # left by `with open(...) as file`
            return _closed_file, ()
        if type(item) in _LOCKS and _is_of_a_sent_module(item):
            return _LOCKS[type(item)], ()
        return super().reducer_override(item)

    def _module(self, module: ModuleType) -> Any:
        """cloudpickle would give the module one set of variables, and its functions another."""
        names = vars(module)
        shared = self.globals_ref.setdefault(id(names), {})
        if not shared:
            shared.update((key, names[key]) for key in _PLACE_NAMES if key in names)
        content = {key: value for key, value in names.items() if key not in _IMPORT_NAMES}
        return _Module, (shared,), content


def _is_sent(module: str) -> bool:
    return module.partition(".")[0] in cloudpickle.list_registry_pickle_by_value()


def _is_users(module: ModuleType) -> bool:
    return is_from_source(module) or _is_sent(module.__name__)


def _is_of_a_sent_module(item: object) -> bool:
    sent = (module for name, module in _loaded() if _is_sent(name))
    return any(value is item for module in sent for value in vars(module).values())


def _is_found_by_name(function: Any) -> bool:
    if function.__module__ == "__main__" or _is_sent(function.__module__):
        return False
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


class _Module:
    """Stands for a module. A real one cannot be given the globals of its functions."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file
