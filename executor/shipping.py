"""Pickle a job so that workers need none of the user's own modules."""

import io
import marshal
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable
from types import CodeType
from typing import Any

import cloudpickle

from design import InputError
from executor.job import BlockJob

_OURS = {"design", "verify", "executor", "__main__", "__mp_main__"}
_registry = threading.Lock()  # cloudpickle's list of modules is global


def own_modules() -> list[str]:
    """The loaded top-level modules that no installer put there."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], *site.getsitepackages(), site.getusersitepackages())
    files = {name: vars(module).get("__file__") for name, module in _top_level()}
    return [name for name, file in files.items() if file and not file.startswith(installed)]


def _top_level() -> list[tuple[str, object]]:
    return [
        (name, module)
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _OURS and getattr(module, "__name__", None) == name
    ]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops and a traceback needs."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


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
