"""Have an adaptive cluster start the workers that a job needs, and keep them until it ends.

Such a cluster keeps asking its scheduler how many workers it should have, and the scheduler goes
by its tasks. A job has none until it is planned, and it is planned for the workers that are there.
So the job leaves a `Demand` on the scheduler, which raises that answer.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from types import MethodType

from distributed import Client, Scheduler, SchedulerPlugin

from design import InputError
from design.errors import notice
from executor.planning import workers
from executor.waiting import within

#: The workers that a job asks for if it needs fewer, and the cluster has too few even so.
USUAL_WORKERS = 5
#: Seconds without a new worker after which no more are expected. A batch queue can be slow.
LONGEST_START = 600.0
WITHDRAWING = 1.0  # seconds to wait for the scheduler at the end


@asynccontextmanager
async def scaled_up(client: Client, needed: int, can_use_more: bool) -> AsyncIterator[None]:
    """Wait for the workers. A cluster that does not adapt is refused if it has too few."""
    name = f"coded-shuffle-demand-{secrets.token_hex(8)}"
    present = await _count(client)
    wanted = needed
    if present < needed:
        most = _maximum(client) or math.inf
        if most < needed:
            raise workers.too_few(needed, present, f" and adapts to at most {most}")
        if can_use_more:
            wanted = int(min(max(needed, USUAL_WORKERS), most))
    try:
        await client.run_on_scheduler(_place, name, client.id, wanted)
    except ImportError as error:
        raise InputError(f"the scheduler lacks a package that the client has: {error}") from None
    try:
        if present < needed:
            await _await_workers(client, name, needed, wanted)
        yield
    finally:
        if client.scheduler:
            with suppress(OSError):
                await within(WITHDRAWING, client.run_on_scheduler(_withdraw, name))


def _maximum(client: Client) -> float | None:
    """The most workers of an adaptive cluster, which only a client that was given it can know."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    if getattr(adaptive, "state", None) not in ("starting", "running"):
        return None
    return getattr(adaptive, "maximum", None)


async def _await_workers(client: Client, name: str, needed: int, wanted: int) -> None:
    adapts = False
    most_seen = 0
    last_joined = time.monotonic()
    while (present := await _count(client)) < wanted:
        if present > most_seen:
            most_seen = present
            last_joined = time.monotonic()
        if not adapts and await _adapts(client, name):
            adapts = True
            notice(f"waiting for the adaptive cluster to grow from {present} to {wanted} workers")
        patience = LONGEST_START if adapts and present < needed else workers.JOINING
        if time.monotonic() - last_joined > patience:
            if present >= needed:
                return
            why = f": it adapts, but none has joined for {patience:g} s" if adapts else ""
            raise workers.too_few(needed, present, why)
        await asyncio.sleep(0.1)


async def _adapts(client: Client, name: str) -> bool:
    return bool(_maximum(client) or await client.run_on_scheduler(_is_heard, name))


async def _count(client: Client) -> int:
    return len(await workers.members(client))


# On the scheduler


class Demand(SchedulerPlugin):
    """The workers that one job asks for, until it ends or its client goes."""

    def __init__(self, name: str, client: str, workers: int) -> None:
        self.name = name
        self.workers = workers
        #: Whether an adaptive cluster has been told.
        self.heard = False
        self._client = client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            _withdraw(self.name, scheduler)


def _place(name: str, client: str, workers: int, dask_scheduler: Scheduler) -> None:
    """Ask for this many workers, and keep those that are there."""
    dask_scheduler.add_plugin(Demand(name, client, max(workers, len(dask_scheduler.workers))))
    dask_scheduler.handlers["adaptive_target"] = MethodType(_target, dask_scheduler)


def _is_heard(name: str, dask_scheduler: Scheduler) -> bool:
    return _demands(dask_scheduler)[name].heard


def _withdraw(name: str, dask_scheduler: Scheduler) -> None:
    if name in dask_scheduler.plugins:
        dask_scheduler.remove_plugin(name)
    if not _demands(dask_scheduler):
        dask_scheduler.handlers["adaptive_target"] = dask_scheduler.adaptive_target


def _demands(scheduler: Scheduler) -> dict[str, Demand]:
    return {name: item for name, item in scheduler.plugins.items() if isinstance(item, Demand)}


def _target(scheduler: Scheduler, **options: float | None) -> int:
    target = scheduler.adaptive_target(**options)
    for demand in _demands(scheduler).values():
        demand.heard = True
        target = max(target, demand.workers)
    return target
