"""Digests of the data that a job file's set-up has made, to compare one run of it with another."""

import os
import pickle
import random
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128

from executor.jobs.base import BlockJob


def state_digests(job: BlockJob, modules: Mapping[str, ModuleType]) -> dict[str, str]:
    """By variable. Equal data nearly always gives equal digests; what will not pickle has none."""
    owners = {module.__file__ or name: module for name, module in modules.items()}
    digests = {}
    for owner, holder in {**owners, "the job": job}.items():
        for name, value in list(vars(holder).items()):
            if not name.startswith("__"):
                with suppress(Exception):
                    _DataPickler(digest := xxh3_128(), modules).dump(value)
                    digests[f"{name} in {owner}"] = digest.hexdigest()
    return digests


class _DataPickler(pickle.Pickler):
    """Code comes from the same source in every run, so only the data that it holds is written."""

    def __init__(self, digest: Any, modules: Collection[str]) -> None:
        super().__init__(_Feed(digest))
        self._modules = modules
        # A mapper must seed a generator anew for each line, so its first state is of no account.
        generators = random.Random, np.random.RandomState, np.random.Generator
        self._not_data = ModuleType, type(os.environ), *generators
        self._entered: set[int] = set()

    def persistent_id(self, item: Any) -> Any:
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
            return [item.__wrapped__]
        return None


def _held_by(code: FunctionType | type) -> list[Any]:
    if isinstance(code, FunctionType):
        cells = [cell.cell_contents for cell in code.__closure__ or ()]
        return [code.__defaults__, code.__kwdefaults__, cells, vars(code)]
    return [
        value
        for name, value in vars(code).items()
        if not name.startswith(("__", "_abc_"))
        and (isinstance(value, FunctionType) or not hasattr(value, "__get__"))
    ]


class _Feed:
    def __init__(self, digest: Any) -> None:
        self.write = digest.update
