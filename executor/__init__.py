"""Run proved coded shuffle plans on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from executor.errors import RunFailed
    from executor.files.client.api import run
    from executor.frames.api import coded, disable, enable, place, shuffle
    from executor.io.results import read_output
    from executor.io.tables import CSV
    from executor.jobs.base import Block, BlockJob
    from executor.jobs.mapreduce import MapReduce
    from executor.lab.experiment import experiment
    from executor.lab.results import Experiment
    from executor.report import Report

#: The release number, which the client and every worker must share.
__version__ = "0.1.0"

__all__ = [
    "CSV",
    "Block",
    "BlockJob",
    "Experiment",
    "MapReduce",
    "Report",
    "RunFailed",
    "coded",
    "disable",
    "enable",
    "experiment",
    "place",
    "read_output",
    "run",
    "shuffle",
]

# Loaded on first use: pandas is optional, and a worker needs only a few modules.
_HOMES = {
    "Block": "jobs.base",
    "BlockJob": "jobs.base",
    "CSV": "io.tables",
    "Experiment": "lab.results",
    "MapReduce": "jobs.mapreduce",
    "Report": "report",
    "RunFailed": "errors",
    "coded": "frames.api",
    "disable": "frames.api",
    "enable": "frames.api",
    "experiment": "lab.experiment",
    "place": "frames.api",
    "read_output": "io.results",
    "run": "files.client.api",
    "shuffle": "frames.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    return getattr(import_module(f"executor.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
