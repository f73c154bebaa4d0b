"""The workers of a cluster, and calling a function on one."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Client

from design import InputError
from design.describe import counted
from executor.errors import RunFailed
from executor.io.output import OutputError

JOINING = 3.0  # seconds to wait for workers that are just starting


@dataclass(frozen=True)
class Member:
    """A Dask worker."""

    name: str
    address: str
    #: Whether Dask has stopped giving it tasks, because it is short of memory.
    paused: bool = field(default=False, compare=False)
    threads: int = field(default=1, compare=False)
    #: Its scratch folder, which has a name of its own.
    folder: str = field(default="", compare=False)


async def members(client: Client, at_least: int) -> list[Member]:
    """The cluster's workers, in the natural order of their names."""
    deadline = time.monotonic() + JOINING
    while True:
        workers = await _workers(client)
        if len(workers) >= at_least or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    if len(workers) < at_least:
        raise too_few(at_least, len(workers))
    found = []
    for address, info in workers.items():
        is_paused = info["status"] == "paused"
        name = str(info["name"])
        found.append(Member(name, address, is_paused, info["nthreads"], info["local_directory"]))
    return sorted(found, key=lambda member: _natural(member.name))


def too_few(needed: int, present: int, why: str = "") -> InputError:
    workers = counted(needed, "worker", "workers")
    return InputError(f"the plan needs {workers}, and the cluster has {present}{why}")


async def _workers(client: Client) -> dict[str, dict[str, Any]]:
    """All but those that are closing, as an adaptive cluster's idle workers may be."""
    workers = (await scheduler_of(client).identity(n_workers=-1))["workers"]
    return {at: info for at, info in workers.items() if not info["status"].startswith("clos")}


def scheduler_of(client: Client) -> Any:
    if client.scheduler is None:
        raise RunFailed("the connection to the scheduler is closed")
    return client.scheduler


def _natural(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def named(workers: Sequence[Member], names: Iterable[str], option: str) -> list[Member]:
    """The workers with these names or addresses."""
    known = {key: worker for worker in workers for key in (worker.address, worker.name)}
    chosen = []
    for name in names:
        if name not in known:
            there = ", ".join(worker.name for worker in workers)
            raise InputError(f"{option} names {name!r}, but the workers are {there}")
        if known[name] in chosen:
            raise InputError(f"{option} names {name!r} twice")
        chosen.append(known[name])
    return chosen


async def call(client: Client, worker: Member, function: Callable[..., Any], *args: Any) -> Any:
    """Run a function on one worker, outside its task threads."""
    running: Any = client.run(function, *args, workers=[worker.address], on_error="return")
    return accepted((await running)[worker.address], worker)


def accepted(outcome: Any, worker: Member) -> Any:
    """What a call on the worker returned, unless that is an error."""
    if isinstance(outcome, InputError):
        raise InputError(f"worker {worker.name}: {outcome}")
    if isinstance(outcome, OutputError):
        raise RunFailed(f"worker {worker.name}: {outcome}")
    if isinstance(outcome, ImportError):
        raise InputError(f"worker {worker.name} lacks a package that the client has: {outcome}")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
