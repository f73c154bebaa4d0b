"""Run proved coded shuffle plans on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from executor.api import run
    from executor.dataframe import shuffle
    from executor.errors import RunFailed
    from executor.job import Block, BlockJob
    from executor.jobs.mapreduce import MapReduce
    from executor.report import Report

__all__ = ["Block", "BlockJob", "MapReduce", "Report", "RunFailed", "run", "shuffle"]

# Loaded on first use: pandas is optional, and a worker needs only a few modules.
_HOMES = {
    "Block": "job",
    "BlockJob": "job",
    "MapReduce": "jobs.mapreduce",
    "Report": "report",
    "RunFailed": "errors",
    "run": "api",
    "shuffle": "dataframe",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    return getattr(import_module(f"executor.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
