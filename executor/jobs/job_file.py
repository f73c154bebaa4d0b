"""Run a job file's set-up afresh for each job, and leave nothing of it to the next.

A `JobFile` has the source of the file and of the modules beside it. The client and each worker run
that. Its import statements find its own modules, whatever `sys.modules` has. So no job meets
another's `helpers`, nor one that the process imported before. What a set-up does to the process,
such as changing its working folder, is undone afterwards.
"""

import ast
import builtins
import decimal
import importlib
import locale
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

from design import InputError
from executor.jobs.base import BlockJob
from executor.jobs.mapreduce import MapReduce

#: The name of the job file's own module.
MAIN = "coded_shuffle_job"
OURS = {"design", "verify", "executor", "__main__", "__mp_main__"}
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")

_importing = threading.RLock()  # sys.modules, sys.path and sys.meta_path belong to the process
_published: WeakSet[ModuleType] = WeakSet()


class SourceFile(NamedTuple):
    #: On the client. A package that has no `__init__.py` has an empty text.
    path: str
    text: bytes


class JobFile:
    """One run of the sources. Their keys are the full names of their modules."""

    def __init__(self, sources: dict[str, SourceFile]) -> None:
        self.sources = sources
        self.modules: dict[str, ModuleType] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._imported: dict[tuple[object, ...], ModuleType] = {}
        self._is_installed = False

    def run(self) -> BlockJob:
        """The file's `job`, or the job made of its `mapper`, `reducer` and `combiner`."""
        path = self.sources[MAIN].path
        try:
            with self._installed():
                spec = self._spec(MAIN)
                module = module_from_spec(spec)
                sys.modules[MAIN] = module
                _Loader(MAIN, self).exec_module(module)
                self._after_running()
        except (Exception, SystemExit) as error:
            place = path
            for frame in traceback.extract_tb(error.__traceback__):
                if frame.filename == path:
                    place = f"{path}, line {frame.lineno}"
            raise InputError(f"{place}: {type(error).__name__}: {error}") from error
        return _job_of(module, path)

    def publish(self) -> None:
        """Let `pickle` and `importlib` find the modules, unless the process has its own."""
        with _importing:
            earlier = _withdraw_modules()
            taken = set(sys.modules)
            sys.modules.update(earlier)
            for name, module in self.modules.items():
                if name.partition(".")[0] not in taken:
                    _published.add(module)
                    sys.modules[name] = module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """As a finder on `sys.meta_path`."""
        return self._spec(name) if name in self.sources else None

    def _spec(self, name: str) -> ModuleSpec:
        path = self.sources[name].path
        is_package = name != MAIN and os.path.basename(path) == "__init__.py"
        folders = [os.path.dirname(path)] if is_package else None
        loader = _Loader(name, self)
        spec = spec_from_file_location(
            name, path, loader=loader, submodule_search_locations=folders
        )
        assert spec
        return spec

    def _after_running(self) -> None:
        pass

    def _owns(self, top_level: str) -> bool:
        return top_level in self.sources

    @contextmanager
    def _installed(self) -> Iterator[None]:
        """Let the process's imports find these modules, in place of any others of their names."""
        with _importing:
            if self._is_installed:
                yield
                return
            others = _withdraw_modules() | self._take_from_process()
            path = sys.path.copy()
            sys.modules.update(self.modules)
            # As `python FILE.py` would. It serves what is not source, such as a compiled module.
            sys.path.insert(0, os.path.dirname(self.sources[MAIN].path))
            sys.meta_path.insert(0, self)
            self._is_installed = True
            try:
                yield
            finally:
                self._is_installed = False
                sys.meta_path.remove(self)
                sys.path[:] = path
                self.modules = self._take_from_process()
                sys.modules.update(others)

    def _take_from_process(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if self._owns(name.partition(".")[0])]
        return {name: sys.modules.pop(name) for name in names}

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The import statement of these modules, which also works later, inside a function."""
        if not level and name.partition(".")[0] not in self.sources:
            return builtins.__import__(name, globals, locals, fromlist)
        package = globals["__package__"] if level and globals else None
        key = name, tuple(fromlist or ()), level, package
        if key not in self._imported:
            with self._installed():
                self._imported[key] = builtins.__import__(name, globals, locals, fromlist, level)
        return self._imported[key]


class _Loader(SourceFileLoader):
    """Never reads compiled files, which miss an edit that keeps a file's size and second."""

    def __init__(self, name: str, job_file: JobFile) -> None:
        super().__init__(name, job_file.sources[name].path)
        self._job_file = job_file

    def get_source(self, fullname: str) -> str:
        return decode_source(self._job_file.sources[self.name].text)

    def get_code(self, fullname: str | None = None) -> CodeType:
        text = self._job_file.sources[self.name].text
        return compile(text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._job_file._builtins
        exec(self.get_code(), vars(module))


def is_from_source(module: ModuleType) -> bool:
    return isinstance(vars(module).get("__loader__"), _Loader)


def _withdraw_modules() -> dict[str, ModuleType]:
    """Take the modules that jobs have published out of `sys.modules`, and return them."""
    withdrawn = {}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module in _published:
            withdrawn[name] = sys.modules.pop(name, module)
    return withdrawn


class JobFileOnDisk(JobFile):
    """The client's run, which gathers the sources as they are imported.

    Those are from the job file's folder, and from any that the job itself adds to `sys.path`.
    """

    def __init__(self, path: str) -> None:
        file = Path(path).absolute()
        if not file.is_file():
            raise InputError(f"the job file {path} does not exist")
        try:
            super().__init__({MAIN: _read(file)})
            beside = {entry.name.removesuffix(".py") for entry in file.parent.iterdir()}
        except OSError as error:
            raise InputError(f"cannot read the job file {path}: {error}") from None
        importlib.invalidate_caches()
        folder = str(file.parent)
        self._usual_folders = set(sys.path) - {folder}
        search = [folder, *sys.path]
        #: The job file's modules for whose names the process already has others.
        self._shadowing = {name for name in beside & set(sys.modules) if self._find(name, search)}
        #: Whether a function imports one of these modules when it is called.
        self.imports_late = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        self._gather(name.partition(".")[0])
        return super().find_spec(name)

    def _owns(self, top_level: str) -> bool:
        return super()._owns(top_level) or top_level in self._shadowing

    def _find(self, name: str, search: list[str]) -> Path | None:
        """The module's file or the package's folder, if that is the job file's."""
        is_loaded_standard = name in sys.stdlib_module_names and name in sys.modules
        if name in OURS or is_loaded_standard:
            return None
        spec = PathFinder.find_spec(name, search)
        if spec is None:
            return None
        place = next(iter(spec.submodule_search_locations or ()), spec.origin)
        own_folders = map(os.path.abspath, set(search) - self._usual_folders)
        if place is None or os.path.abspath(os.path.dirname(place)) not in own_folders:
            return None
        found = Path(place).absolute()
        is_source = found.is_dir() or found.suffix == ".py"
        return found if is_source else None

    def _gather(self, name: str) -> None:
        is_installed = name in sys.modules and name not in self._shadowing
        if name in self.sources or is_installed:
            return
        if found := self._find(name, sys.path):
            self.sources.update(_sources_at(found, name))

    def _after_running(self) -> None:
        """Gather what has not been imported yet, since a function may do that."""
        scanned: set[str] = set()
        while waiting := self.sources.keys() - scanned:
            scanned |= waiting
            for module in waiting:
                for name, is_late in _imports(module, self.sources[module]):
                    self._gather(name)
                    if is_late and name in self.sources:
                        self.imports_late = True


def _read(file: Path) -> SourceFile:
    return SourceFile(str(file), file.read_bytes())


def _sources_at(place: Path, name: str) -> dict[str, SourceFile]:
    """A module, or a package with all that is in it."""
    if not place.is_dir():
        return {name: _read(place)}
    sources: dict[str, SourceFile] = {}
    for file in place.rglob("*.py"):
        folders = file.relative_to(place).parts[:-1]
        if not (file.is_file() and all(folder.isidentifier() for folder in folders)):
            continue
        for depth in range(len(folders) + 1):  # each folder on the way is a package
            package = ".".join([name, *folders[:depth]])
            opening = place.joinpath(*folders[:depth], "__init__.py")
            sources.setdefault(package, SourceFile(str(opening), b""))
        module = package if file.stem == "__init__" else f"{package}.{file.stem}"
        sources[module] = _read(file)
    return sources


def _imports(module: str, source: SourceFile) -> Iterator[tuple[str, bool]]:
    """The top-level name that each import statement asks for, and whether it is in a function."""
    try:
        tree = ast.parse(source.text)
    except (SyntaxError, ValueError):  # a package may hold a file that nothing imports
        return
    late: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            late.update(ast.walk(node))
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level:  # a relative import
            names = [module]
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or ""]
        for name in names:
            yield name.partition(".")[0], node in late


def _job_of(module: ModuleType, path: str) -> BlockJob:
    names = vars(module)
    job = names.get("job")
    if isinstance(job, BlockJob):
        return job
    for name, signature in (("mapper", "line"), ("reducer", "key, values")):
        if not callable(names.get(name)):
            raise InputError(f"{path} must define {name}({signature})")
    return MapReduce(
        names["mapper"],
        names["reducer"],
        names.get("combiner"),
        input_format=names.get("input_format"),
    )


# What a set-up does to the process


class _ProcessSetting(NamedTuple):
    value: object
    put: Callable[[Any], object]


class _ProcessChanges:
    """On a worker, a set-up's changes stand until every job has ended: another may need them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may release at any moment
        self._owners: set[object] = set()
        #: The settings that they have changed, as those were.
        self._originals: dict[str, _ProcessSetting] = {}

    @contextmanager
    def made_by(self, owner: object) -> Iterator[None]:
        with self._lock:
            self._owners.add(owner)
            before = _process_settings()
        try:
            yield
        finally:
            with self._lock:
                for name, setting in _changed_since(before).items():
                    self._originals.setdefault(name, setting)

    def release(self, owner: object) -> None:
        with self._lock:
            self._owners.discard(owner)
            if not self._owners:
                _put_back(self._originals)
                self._originals.clear()
                _withdraw_modules()


process_changes = _ProcessChanges()


@contextmanager
def process_restored() -> Iterator[None]:
    """On the client, a set-up's changes are undone at once."""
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
