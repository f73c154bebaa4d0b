"""The workers of a cluster: list them, wait until there are enough, and call them."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from distributed import Client
from distributed.core import PooledRPCCall, rpc

from design import InputError
from design.display import counted
from design.errors import notice
from executor.errors import RunFailed
from executor.io.output import OutputError
from executor.planning import adaptive
from executor.waiting import first, together, within

W = TypeVar("W")
T = TypeVar("T")

JOINING = 3.0  # seconds to wait for workers that are just starting
# The last workers to answer may take this many times as long as half of them did, and these
# seconds more.
PATIENCE = 4.0
SLACK = 1.0
LONGEST = 10.0  # seconds to wait when most are silent

#: An adaptive cluster that must grow for a job is asked for this many, if the job can use them.
USUAL_WORKERS = 5
#: Seconds without a new worker after which no more are expected. A batch queue can be slow.
LONGEST_START = 600.0
WITHDRAWING = 1.0  # seconds to wait for the scheduler at the end


@dataclass(frozen=True)
class WorkerInfo:
    """A Dask worker, as the scheduler lists it."""

    name: str
    address: str
    #: Whether Dask has stopped giving it tasks, because it is short of memory.
    paused: bool = field(default=False, compare=False)
    threads: int = field(default=1, compare=False)
    #: Its scratch folder. The name is unique, so whoever sees it shares the worker's disk.
    folder: str = field(default="", compare=False)


class Workers(NamedTuple):
    """Those that take tasks, and those that Dask has paused."""

    running: list[WorkerInfo]
    paused: list[WorkerInfo]

    def named(self, names: Sequence[str], option: str) -> list[WorkerInfo]:
        """The workers that a user's `option` names. Raises if one is unknown or paused."""
        chosen = named([*self.running, *self.paused], names, option)
        if stuck := [worker for worker in chosen if worker.paused]:
            raise RunFailed(f"{short_of_memory(stuck)}, and {option} names it")
        return chosen


def scheduler_of(client: Client) -> rpc | PooledRPCCall:
    if client.scheduler is None:
        raise RunFailed("the connection to the scheduler is closed")
    return client.scheduler


async def list_workers(client: Client) -> list[WorkerInfo]:
    """The cluster's workers, in the natural order of their names."""
    identity = await scheduler_of(client).identity(n_workers=-1)
    found = []
    for address, info in identity["workers"].items():
        if info["status"].startswith("clos"):  # as an adaptive cluster's idle workers may be
            continue
        paused = info["status"] == "paused"
        name = str(info["name"])
        found.append(WorkerInfo(name, address, paused, info["nthreads"], info["local_directory"]))
    return sorted(found, key=lambda worker: _natural(worker.name))


def _natural(name: str) -> list[str | int]:
    """A key by which w2 comes before w10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


async def wait_for_workers(client: Client, at_least: int) -> Workers:
    """Wait briefly until that many take tasks: they may be starting, or paused for a moment."""
    deadline = time.monotonic() + JOINING
    while True:
        workers = await list_workers(client)
        running = [worker for worker in workers if not worker.paused]
        paused = [worker for worker in workers if worker.paused]
        if len(running) >= at_least:
            return Workers(running, paused)
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    if len(workers) < at_least:
        raise _too_few(at_least, len(workers))
    raise RunFailed(f"the plan needs {at_least} workers, but {short_of_memory(paused)}")


def _too_few(needed: int, present: int, why: str = "") -> InputError:
    workers = counted(needed, "worker", "workers")
    return InputError(f"the plan needs {workers}, and the cluster has {present}{why}")


def short_of_memory(paused: Sequence[WorkerInfo]) -> str:
    return f"Dask has paused {', '.join(worker.name for worker in paused)} for lack of memory"


def named(workers: Sequence[WorkerInfo], names: Iterable[str], option: str) -> list[WorkerInfo]:
    """The workers with these names or addresses."""
    known = {}
    for worker in workers:
        known[worker.address] = worker
        known[worker.name] = worker
    chosen = []
    for name in names:
        if name not in known:
            there = ", ".join(worker.name for worker in workers)
            raise InputError(f"{option} names {name!r}, but the workers are {there}")
        if known[name] in chosen:
            raise InputError(f"{option} names {name!r} twice")
        chosen.append(known[name])
    return chosen


async def call(
    client: Client,
    worker: WorkerInfo,
    function: Callable[..., Awaitable[T | Exception]],
    *args: object,
) -> T:
    """Run a function on a worker, outside its task threads. An error that it returns is raised."""
    outcomes = await client.run(function, *args, workers=[worker.address], on_error="return")
    outcome: T = outcomes[worker.address]
    return accepted(outcome, worker)


def accepted(outcome: T, worker: WorkerInfo) -> T:
    """What a call on the worker returned. If that is an error, it is raised."""
    if isinstance(outcome, InputError):
        raise InputError(f"worker {worker.name}: {outcome}")
    if isinstance(outcome, OutputError):
        raise RunFailed(f"worker {worker.name}: {outcome}")
    if isinstance(outcome, ImportError):
        raise InputError(f"worker {worker.name} lacks a package that the client has: {outcome}")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


async def in_good_time(
    ask: Callable[[W], Awaitable[T]],
    workers: Sequence[W],
    longest: float = LONGEST,
    slack: float | None = None,
) -> dict[W, T]:
    """Ask all the workers, and return the answers of those that are neither gone nor far behind.

    No fixed limit would do: a first request loads this package, and a listing may be long.
    """
    answers: dict[W, T] = {}
    start = time.monotonic()
    half_have_answered = asyncio.Event()

    async def ask_one(worker: W) -> None:
        with suppress(OSError):
            answers[worker] = await ask(worker)
        if 2 * len(answers) >= len(workers):
            half_have_answered.set()

    async def lose_patience() -> None:
        await half_have_answered.wait()
        await asyncio.sleep((PATIENCE - 1) * (time.monotonic() - start) + (slack or SLACK))

    await first(together(map(ask_one, workers)), lose_patience(), asyncio.sleep(longest))
    return {worker: answers[worker] for worker in workers if worker in answers}


# Adaptive clusters


@asynccontextmanager
async def scaled_up(client: Client, needed: int, can_use_more: bool) -> AsyncIterator[None]:
    """Wait for that many workers, and keep them. Raises if the cluster cannot have so many."""
    name = f"coded-shuffle-demand-{secrets.token_hex(8)}"
    present = len(await list_workers(client))
    wanted = needed
    if present < needed:
        most = _maximum(client) or math.inf
        if most < needed:
            raise _too_few(needed, present, f" and adapts to at most {most}")
        if can_use_more:
            wanted = int(min(max(needed, USUAL_WORKERS), most))
    try:
        await client.run_on_scheduler(adaptive.want_workers, name, client.id, wanted)
    except ImportError as error:
        raise InputError(f"the scheduler lacks a package that the client has: {error}") from None
    try:
        if present < needed:
            await _wait_for_growth(client, name, needed, wanted)
        yield
    finally:
        if client.scheduler:
            with suppress(OSError):
                await within(WITHDRAWING, client.run_on_scheduler(adaptive.withdraw, name))


def _maximum(client: Client) -> float | None:
    """The most workers of an adaptive cluster, which only a client that was given it can know."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    if getattr(adaptive, "state", None) not in ("starting", "running"):
        return None
    return getattr(adaptive, "maximum", None)


async def _wait_for_growth(client: Client, name: str, needed: int, wanted: int) -> None:
    adapts = False
    most_seen = 0
    last_joined = time.monotonic()
    while (present := len(await list_workers(client))) < wanted:
        if present > most_seen:
            most_seen = present
            last_joined = time.monotonic()
        if not adapts and await _adapts(client, name):
            adapts = True
            notice(f"waiting for the adaptive cluster to grow from {present} to {wanted} workers")
        patience = LONGEST_START if adapts and present < needed else JOINING
        if time.monotonic() - last_joined > patience:
            if present >= needed:
                return
            why = f": it adapts, but none has joined for {patience:g} s" if adapts else ""
            raise _too_few(needed, present, why)
        await asyncio.sleep(0.1)


async def _adapts(client: Client, name: str) -> bool:
    return bool(_maximum(client) or await client.run_on_scheduler(adaptive.is_heard, name))
