"""Which of a cluster's workers a job can count on."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from distributed import Client

from executor.errors import RunFailed
from executor.planning import cluster
from executor.planning.cluster import Member
from executor.waiting import first, together

W = TypeVar("W")
T = TypeVar("T")

#: The last workers may take this many times as long as half of them did, plus these seconds.
PATIENCE, SLACK = 4.0, 1.0
#: Seconds to wait when most are silent.
LONGEST = 10.0


async def running(client: Client, at_least: int) -> tuple[list[Member], list[Member]]:
    """The workers that take tasks, and those that Dask has paused. A pause may soon be over."""
    deadline = time.monotonic() + cluster.JOINING
    while True:
        workers = await cluster.members(client, at_least)
        able, paused = [w for w in workers if not w.paused], [w for w in workers if w.paused]
        if len(able) >= at_least:
            return able, paused
        if time.monotonic() > deadline:
            raise RunFailed(f"the plan needs {at_least} workers, but {short_of_memory(paused)}")
        await asyncio.sleep(0.1)


def short_of_memory(paused: Sequence[Member]) -> str:
    return f"Dask has paused {', '.join(worker.name for worker in paused)} for lack of memory"


async def in_good_time(
    ask: Callable[[W], Awaitable[T]],
    workers: Sequence[W],
    longest: float = LONGEST,
    slack: float | None = None,
) -> dict[W, T]:
    """The answers of the workers that are neither gone nor far behind the others.

    No fixed limit would do: a first request loads this package, and a listing may be long.
    """
    answers: dict[W, T] = {}
    start, half = time.monotonic(), asyncio.Event()

    async def one(worker: W) -> None:
        with suppress(OSError):
            answers[worker] = await ask(worker)
        if 2 * len(answers) >= len(workers):
            half.set()

    async def lose_patience() -> None:
        await half.wait()
        await asyncio.sleep((PATIENCE - 1) * (time.monotonic() - start) + (slack or SLACK))

    async def give_up() -> None:
        await asyncio.sleep(longest)

    waits: list[Awaitable[object]] = [together(map(one, workers)), lose_patience(), give_up()]
    await first(*waits)
    return {worker: answers[worker] for worker in workers if worker in answers}
