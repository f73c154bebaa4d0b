"""Before any work: does a worker match the client, and which input does it hold?"""

import asyncio
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import psutil
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from design import InputError
from executor.io.listing import Listing, list_files
from executor.version import __version__

#: Their behaviour decides the bytes that replicas must agree on, or how workers talk.
PACKAGES = ("distributed", "numpy")


@dataclass(frozen=True)
class Survey:
    """What one worker reports."""

    versions: Mapping[str, str]
    listing: Listing
    missing_modules: Sequence[str]
    memory: int
    mtu: int


def versions(packages: Sequence[str]) -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    others = {name: import_module(name).__version__ for name in packages}
    return {"Python": python, "coded-shuffle": __version__, **others}


async def survey(
    patterns: Sequence[str], packages: Sequence[str], modules: Sequence[str], dask_worker: Worker
) -> Survey:
    return Survey(
        await asyncio.to_thread(versions, packages),
        await asyncio.to_thread(list_files, patterns),
        [name for name in modules if find_spec(name) is None],
        dask_worker.memory_manager.memory_limit or MEMORY_LIMIT,
        _mtu(dask_worker.ip),
    )


def _mtu(host: str) -> int:
    interfaces = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in interfaces and any(entry.address == host for entry in addresses):
            return int(interfaces[name].mtu) or 1500
    return 1500


def check_versions(ours: Mapping[str, str], theirs: Mapping[str, str], worker: str) -> None:
    for package, version in ours.items():
        if theirs[package] != version:
            raise InputError(f"{worker} has {package} {theirs[package]}; the client has {version}")
