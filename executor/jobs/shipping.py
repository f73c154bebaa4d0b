"""Find the job that a user named, and bring it to the workers as it stands on the client.

A job file travels as source, and each worker runs it. A job that was given as an object travels
pickled. So does a job file as well, for the workers on which its set-up fails or makes other
data: it may read a file that only the client has, or the clock.
"""

import decimal
import io
import marshal
import os
import pickle
import random
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from xxhash import xxh3_128

from design import InputError
from executor.io.readers import FileReader, file_reader
from executor.jobs.base import BlockJob
from executor.jobs.job_file import (
    OURS,
    JobFile,
    JobFileOnDisk,
    SourceFile,
    is_from_source,
    process_restored,
)
from executor.jobs.sort import Sort
from executor.jobs.values import JobValue
from executor.jobs.wordcount import WordCount

BUILT_IN: dict[str, Callable[[], BlockJob]] = {"sort": Sort, "wordcount": WordCount}

_Cached = type(lru_cache(len))
_LOCKS: dict[type, object] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_PLACE_NAMES = ("__package__", "__name__", "__path__", "__file__")
_IMPORT_NAMES = ("__builtins__", "__loader__", "__spec__")
_registry = threading.Lock()  # cloudpickle's list of modules is global


def is_built_in(job: BlockJob) -> bool:
    """Those keep no state, and neither reuse nor change a buffer. A subclass may."""
    return type(job) in BUILT_IN.values()


class Samples(NamedTuple):
    """The arguments of `BlockJob.prepare`."""

    summaries: Sequence[JobValue]
    functions: int


@dataclass(frozen=True)
class Job:
    """A job on the client."""

    code: BlockJob
    #: The context in which it was set up, which holds the settings of decimal and of numpy.
    context: Context
    job_file: JobFileOnDisk | None = None
    samples: Samples | None = None
    #: The `_data_digests` of a job file.
    digests: Mapping[str, str] = field(default_factory=dict)

    def reader(self, encoding: str) -> FileReader:
        return file_reader(self.code.record_size, encoding, self.code.input_format)

    def prepared(self, samples: Samples) -> "Job":
        code = self.context.copy().run(self.code.prepare, *samples)
        digests = {}
        if self.job_file:
            digests = _data_digests(code, self.job_file.modules)
        return replace(self, code=code, samples=samples, digests=digests)


def find_job(job: BlockJob | str | os.PathLike[str]) -> Job:
    """The job itself, a built-in job by name, or the job that a Python file defines."""
    if isinstance(job, BlockJob):
        return Job(job, copy_context())
    if isinstance(job, str) and job.lower() in BUILT_IN:
        return find_job(BUILT_IN[job.lower()]())
    if isinstance(job, str | os.PathLike) and os.fspath(job).lower().endswith(".py"):
        return _from_file(os.fspath(job))
    names = ", ".join(BUILT_IN)
    raise InputError(f"job must be {names}, a FILE.py, a MapReduce or a BlockJob; got {job!r}")


def _from_file(path: str) -> Job:
    job_file = JobFileOnDisk(path)
    context = Context()
    with process_restored():
        code = context.run(job_file.run)
        context.run(decimal.getcontext)  # it is made from a default that will be put back
    return Job(code, context, job_file, digests=_data_digests(code, job_file.modules))


class _WithSettings(NamedTuple):
    code: BlockJob
    decimals: decimal.Context
    numpy_errors: Any  # as `np.geterr` gives them


class ShippedJob(NamedTuple):
    """A job as it travels."""

    built_in: BlockJob | None = None
    #: A `_WithSettings`, unless the job can travel only as source.
    pickled: bytes | None = None
    sources: Mapping[str, SourceFile] = {}
    #: Pickled, so that a job from source can be prepared as the client's was.
    samples: bytes | None = None
    #: The client's `_data_digests`.
    digests: Mapping[str, str] = {}
    #: Whether copies of the job may run side by side in one process.
    is_parallel: bool = False

    def open(self) -> BlockJob:
        """The job, set up in the calling thread."""
        try:
            return self.built_in or self._set_up()
        except (Exception, SystemExit) as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"cannot load the job: {kind}{error}") from None

    def _set_up(self) -> BlockJob:
        if self.pickled is None:
            return self._from_source()
        if self.sources:
            with suppress(Exception):
                return self._from_source()
        whole: _WithSettings = pickle.loads(self.pickled)
        decimal.setcontext(whole.decimals)
        np.seterr(**whole.numpy_errors)
        return whole.code

    def _from_source(self) -> BlockJob:
        """Raises unless the set-up makes what it made on the client."""
        job_file = JobFile(dict(self.sources))
        code = job_file.run()
        if self.samples:
            code = code.prepare(*pickle.loads(self.samples))
        digests = _data_digests(code, job_file.modules)
        for variable, expected in self.digests.items():
            if digests.get(variable) != expected:
                raise InputError(
                    f"{variable} is not the same here as on the client, and the job cannot be "
                    "pickled instead. Make it the same everywhere or, if it may differ, make it "
                    "in a function"
                )
        job_file.publish()
        return code


def pack(job: Job, missing: Iterable[str]) -> bytes:
    """The job as it travels. `missing` has the user's modules that some worker cannot import."""
    if is_built_in(job.code):
        return pickle.dumps(ShippedJob(built_in=job.code))
    context = job.context.copy()
    whole = _WithSettings(job.code, context.run(decimal.getcontext), context.run(np.geterr))
    if job.job_file is None:
        shipped = ShippedJob(pickled=_pickled(whole, missing))
    else:
        samples = _pickled(job.samples, missing) if job.samples else None
        pickled = None
        if not job.job_file.imports_late:  # or a pickled function would look for its module in vain
            with suppress(InputError):
                pickled = _pickled(whole, missing)
        shipped = ShippedJob(
            pickled=pickled, sources=job.job_file.sources, samples=samples, digests=job.digests
        )
    # Copies have their own variables, but would share the process's random generators.
    is_parallel = job.code.deterministic and b"seed" not in pickle.dumps(shipped)
    return pickle.dumps(shipped._replace(is_parallel=is_parallel))


def shipped_job(packed: bytes) -> ShippedJob:
    shipped: ShippedJob = pickle.loads(packed)
    return shipped


def _pickled(item: object, missing: Iterable[str]) -> bytes:
    """A worker's own copy of a module lacks what the client did to it, so it is the last resort."""
    with suppress(Exception):
        return pickle_with(item, {*missing, *_plain_modules()})
    try:
        return pickle_with(item, missing)
    except Exception as error:
        raise InputError(f"the job cannot be sent to the workers: {error}") from error


# Pickling, so that workers need none of the user's modules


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


def _plain_modules() -> set[str]:
    """Those own modules that are only Python files, and not a package installed for editing."""
    own = set(own_modules())
    for name, module in _loaded().items():
        if str(getattr(module, "__file__", "")).endswith(tuple(EXTENSION_SUFFIXES)):
            own.discard(name.partition(".")[0])
    return {name for name in own if not any(metadata.distributions(name=name))}


def _loaded() -> dict[str, ModuleType]:
    """Not stand-ins for modules, which may import something when they are looked at."""
    modules = sys.modules.copy()
    return {name: module for name, module in modules.items() if type(module) is ModuleType}


def pickle_with(item: object, modules: Iterable[str]) -> bytes:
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
            settings = item.cache_parameters()
            return _cached, (item.__wrapped__, settings["maxsize"], settings["typed"])
        if isinstance(item, ModuleType) and (is_from_source(item) or _is_sent(item.__name__)):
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


def _is_of_a_sent_module(item: object) -> bool:
    for name, module in _loaded().items():
        if _is_sent(name) and any(value is item for value in vars(module).values()):
            return True
    return False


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


def _cached(function: Callable[..., object], maxsize: int | None, typed: bool) -> object:
    return lru_cache(maxsize, typed)(function)


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


# Telling whether two set-ups made the same data


def _data_digests(job: BlockJob, modules: Mapping[str, ModuleType]) -> dict[str, str]:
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
    held: list[object] = []
    for name, value in vars(code).items():
        if name.startswith(("__", "_abc_")):
            continue
        is_descriptor = hasattr(value, "__get__") and not isinstance(value, FunctionType)
        if not is_descriptor:
            held.append(value)
    return held
