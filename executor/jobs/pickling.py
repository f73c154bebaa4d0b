"""Pickle a job so that workers need none of the user's modules, or to compare two set-ups."""

import io
import marshal
import os
import pickle
import random
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
from xxhash import xxh3_128

from executor.jobs.base import BlockJob
from executor.jobs.project import OURS, is_from_source

_Cached = type(lru_cache(len))
_LOCKS: dict[type, object] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_PLACE_NAMES = ("__package__", "__name__", "__path__", "__file__")
_IMPORT_NAMES = ("__builtins__", "__loader__", "__spec__")
_registry = threading.Lock()  # cloudpickle's list of modules is global


def own_modules() -> list[str]:
    """The loaded top-level modules that no installer put there."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], *site.getsitepackages(), site.getusersitepackages())
    own = []
    for name, module in list(sys.modules.items()):
        if "." in name or name in OURS or getattr(module, "__name__", None) != name:
            continue
        folders = vars(module).get("__path__") or ()  # a package may have no `__init__.py`
        place = vars(module).get("__file__") or next(iter(folders), None)
        if place and not place.startswith(installed):
            own.append(name)
    return own


def plain_modules() -> set[str]:
    """Those own modules that are only Python files, and not a package installed for editing."""
    own = set(own_modules())
    for name, module in _loaded():
        if str(getattr(module, "__file__", "")).endswith(tuple(EXTENSION_SUFFIXES)):
            own.discard(name.partition(".")[0])
    return {name for name in own if not any(metadata.distributions(name=name))}


def _loaded() -> list[tuple[str, ModuleType]]:
    """Not stand-ins for modules, which may import something when they are looked at."""
    return [(name, m) for name, m in list(sys.modules.items()) if type(m) is ModuleType]


def dumps(item: object, modules: Iterable[str]) -> bytes:
    """The item, with whatever it uses of these modules."""
    with _registry:
        names = set(modules) - cloudpickle.list_registry_pickle_by_value()
        added = [module for module in map(sys.modules.get, names) if module]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            file = io.BytesIO()
            _Pickler(file).dump(item)
            return file.getvalue()
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends what modules commonly hold, and keeps the file names that a traceback needs."""

    def reducer_override(self, item: object) -> object:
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

    def _module(self, module: ModuleType) -> object:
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


def _is_found_by_name(function: Callable[..., object]) -> bool:
    if function.__module__ == "__main__" or _is_sent(function.__module__):
        return False
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


class _Module:
    """Stands for a module. A real one cannot be given the globals of its functions."""

    def __init__(self, names: dict[str, object]) -> None:
        self.__dict__ = names


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def data_digests(job: BlockJob, modules: Mapping[str, ModuleType]) -> dict[str, str]:
    """A digest of each variable that a job file's set-up has made, if it can be pickled.

    Equal data nearly always gives equal digests.
    """
    owners: dict[str, object] = {}
    for name, module in modules.items():
        owners[module.__file__ or name] = module
    owners["the job"] = job
    digests = {}
    for where, owner in owners.items():
        for name, value in list(vars(owner).items()):
            if not name.startswith("__"):
                digest = xxh3_128()
                with suppress(Exception):
                    _DataPickler(digest, modules).dump(value)
                    digests[f"{name} in {where}"] = digest.hexdigest()
    return digests


class _DataPickler(pickle.Pickler):
    """Code comes from the same source in every run, so only the data that it holds is written."""

    def __init__(self, digest: xxh3_128, modules: Collection[str]) -> None:
        super().__init__(SimpleNamespace(write=digest.update))
        self._modules = modules
        # A mapper must seed a generator anew for each line, so its first state is of no account.
        generators = random.Random, np.random.RandomState, np.random.Generator
        self._not_data = ModuleType, type(os.environ), *generators
        self._entered: set[int] = set()

    def persistent_id(self, item: object) -> object:
        if isinstance(item, set | frozenset):  # their order follows the hash seed
            return sorted(map(repr, item))
        if isinstance(item, self._not_data):
            return type(item).__name__
        if isinstance(item, MethodType | BuiltinMethodType):
            return [item.__name__, item.__self__]
        if isinstance(item, FunctionType | type):
            is_new = item.__module__ in self._modules and id(item) not in self._entered
            self._entered.add(id(item))
            return [item.__qualname__, _held_by(item) if is_new else None]
        if hasattr(type(item), "cache_info"):
            return [getattr(item, "__wrapped__", None)]
        return None


def _held_by(code: FunctionType | type) -> list[object]:
    if isinstance(code, FunctionType):
        cells = [cell.cell_contents for cell in code.__closure__ or ()]
        return [code.__defaults__, code.__kwdefaults__, cells, vars(code)]
    return [
        value
        for name, value in vars(code).items()
        if not name.startswith(("__", "_abc_"))
        and (isinstance(value, FunctionType) or not hasattr(value, "__get__"))
    ]
