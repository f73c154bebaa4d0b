"""Have a retiring worker hand its rows to another, its *heir*, before it goes.

Dask waits only for the results that it knows of, and has no hook before it lets a worker go. So
while a shuffle runs, the scheduler's `retire_workers` is wrapped.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Scheduler

from executor.errors import EXPECTED
from executor.exchange.calls import Peers
from executor.frames import protocol
from executor.frames.scheduler.shuffle import Shuffle
from executor.frames.scheduler.shuffles import Shuffles

#: Seconds in which the workers and the scheduler hear what has just been sent to them.
NEWS = 0.05
#: Seconds for which a retiring worker may finish the tasks that it is running.
LAST_TASKS = 10.0


class Retirements:
    def __init__(self, scheduler: Scheduler, shuffles: Shuffles) -> None:
        self._scheduler = scheduler
        self._shuffles = shuffles
        #: One at a time, in case an heir retires too.
        self._turn = asyncio.Lock()
        self._original: Callable[..., Awaitable[dict[str, object]]] = scheduler.retire_workers
        self._handler = scheduler.handlers["retire_workers"]
        scheduler.handlers["retire_workers"] = self._retire_workers
        vars(scheduler)["retire_workers"] = self._retire_workers

    def close(self) -> None:
        self._scheduler.handlers["retire_workers"] = self._handler
        del vars(self._scheduler)["retire_workers"]

    async def _retire_workers(
        self,
        workers: list[str] | None = None,
        *,
        close_workers: bool = False,
        remove: bool = True,
        **options: Any,
    ) -> dict[str, object]:
        """First Dask stops the workers and moves their results, and then we move their rows."""
        if workers is not None:
            # A cluster that scales down gives names, which Dask would fail to find.
            workers = [self._scheduler.aliases.get(worker, worker) for worker in workers]
        retiring = await self._original(workers, remove=False, **options)
        deadline = time.monotonic() + LAST_TASKS
        async with self._turn:
            for address in retiring:
                await self._hand_over_all(address, deadline)
        await asyncio.sleep(NEWS)
        # This also moves the results that they have finished meanwhile.
        return await self._original(list(retiring), close_workers=close_workers, remove=remove)

    async def _hand_over_all(self, address: str, deadline: float) -> None:
        """Its last tasks may make it a member of further shuffles meanwhile."""
        done: set[Shuffle] = set()
        while address not in self._shuffles.unreachable:
            own = [shuffle for shuffle in self._shuffles.all() if address in shuffle.members]
            shuffle = next((shuffle for shuffle in own if shuffle not in done), None)
            if shuffle is None:
                return
            done.add(shuffle)
            await _hand_over(shuffle, address, deadline - time.monotonic())


async def _hand_over(shuffle: Shuffle, address: str, seconds: float) -> None:
    """If this fails, the worker counts as lost when it goes."""
    scheduler = shuffle.scheduler
    inherited = Counter(shuffle.heirs.values())
    running = sorted(worker.address for worker in scheduler.running)
    if not running:
        return
    heir = min(running, key=inherited.__getitem__)
    # The heir can serve rows that have been sealed, but cannot take over a part in a plan.
    going_on = [one for one in shuffle.attempts.values() if one.outputs and not one.is_planned]
    peers = Peers(scheduler, protocol.handler_name(shuffle.spec.token), "the scheduler", {})
    try:
        await peers.ask(address, protocol.HandOver(heir, seconds))
    except EXPECTED:
        return
    if not {address, heir} <= shuffle.members.keys():
        return
    shuffle.bequeath(address, heir)
    shuffle.note_passed_over(address, "was retired")
    shuffle.setback = f"{address} was retired"
    for attempt in list(shuffle.attempts.values()):
        if address in attempt.holders and attempt in going_on:
            attempt.holders.remove(address)
            attempt.holders.add(heir)
        elif address in attempt.holders:
            shuffle.redo(barriers=[attempt.barrier])
