"""The workers that stand for a plan's servers: who they are, and whether they are still there."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Client

from design import InputError
from executor.errors import RunFailed, ServerLost

JOINING = 3.0  # seconds to wait for workers that are just starting


@dataclass(frozen=True)
class Member:
    """A Dask worker."""

    name: str
    address: str


async def members(client: Client, at_least: int) -> list[Member]:
    """The cluster's workers, in the natural order of their names."""
    deadline = time.monotonic() + JOINING
    while True:
        workers = await _workers(client)
        if len(workers) >= at_least or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    if len(workers) < at_least:
        raise InputError(f"the plan needs {at_least} workers, and the cluster has {len(workers)}")
    found = (Member(str(info["name"]), address) for address, info in workers.items())
    return sorted(found, key=lambda member: _natural(member.name))


async def _workers(client: Client) -> dict[str, dict[str, Any]]:
    info = await scheduler_of(client).identity(n_workers=-1)
    return dict(info["workers"])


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
    outcome = (await running)[worker.address]
    if isinstance(outcome, InputError):
        raise InputError(f"worker {worker.name}: {outcome}")
    if isinstance(outcome, ImportError):
        raise InputError(f"worker {worker.name} lacks a package that the client has: {outcome}")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@dataclass
class Crew:
    """The worker of each server."""

    client: Client
    workers: Mapping[str, Member]
    _beats: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def addresses(self) -> dict[str, str]:
        return {server: worker.address for server, worker in self.workers.items()}

    def name(self, server: str) -> str:
        worker = self.workers[server].name
        return f"worker {worker}" if worker == server else f"worker {worker} ({server})"

    async def call(self, server: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await call(self.client, self.workers[server], function, *args)
        except OSError as error:
            if error.filename:
                raise RunFailed(f"{self.name(server)}: {error}") from None
            raise ServerLost(server, "could not be reached") from None

    async def threads(self) -> dict[str, float]:
        """The thread count of each server whose worker is still in the cluster."""
        alive = await scheduler_of(self.client).ncores()
        return {server: alive[at] for server, at in self.addresses.items() if at in alive}

    async def silence(self) -> dict[str, float]:
        """Seconds since each worker's heartbeat, without trusting the clocks to agree."""
        workers, now = await _workers(self.client), time.monotonic()
        latest = max((info["last_seen"] for info in workers.values()), default=0)
        slack = max(len(workers) / 100, 0) + (len(workers) > 10)  # large clusters beat slowly
        seconds = {}
        for server, address in self.addresses.items():
            if address in workers:
                beat = workers[address]["last_seen"]
                if self._beats.get(server, (None,))[0] != beat:
                    self._beats[server] = beat, now
                seconds[server] = max(latest - beat, now - self._beats[server][1]) - slack
        return seconds
