"""Have a retiring worker hand its rows to another, its *heir*, before it goes.

Dask waits only for the results that it knows of, and has no hook before it removes a worker. So
while a shuffle runs, the scheduler's `remove_worker` is wrapped.

Clusters such as `LocalCluster` scale down by having workers retired by name. The scheduler
looks for addresses, finds none and lets the workers be closed, so that request is wrapped too.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from distributed import Scheduler
from distributed.core import Status

from executor.errors import EXPECTED
from executor.exchange.calls import Peers
from executor.frames import protocol
from executor.frames.protocol import NAME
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
        self._retire_by_address = scheduler.handlers["retire_workers"]
        scheduler.handlers["retire_workers"] = self._retire_workers
        vars(scheduler)["remove_worker"] = self._remove_worker

    def close(self) -> None:
        self._scheduler.handlers["retire_workers"] = self._retire_by_address
        del vars(self._scheduler)["remove_worker"]

    async def _retire_workers(
        self, workers: Sequence[Hashable] | None = None, **options: object
    ) -> object:
        if workers is not None:
            workers = [self._scheduler.aliases.get(worker, worker) for worker in workers]
        return await self._retire_by_address(workers=workers, **options)

    async def _remove_worker(self, address: str, **options: Any) -> str:
        scheduler = self._scheduler
        worker = scheduler.workers.get(address)
        if worker and worker.status == Status.closing_gracefully and options.get("expected"):
            await self._hand_over_all(address)
            await asyncio.sleep(NEWS)
            await scheduler.retire_workers([address], remove=False)  # what it has finished since
        return await type(scheduler).remove_worker(scheduler, address, **options)

    async def _hand_over_all(self, address: str) -> None:
        """Its last tasks may make it a member of further shuffles meanwhile."""
        deadline = time.monotonic() + LAST_TASKS
        done: set[Shuffle] = set()
        async with self._turn:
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
    peers = Peers(scheduler, f"{NAME}-{shuffle.spec.token}", "the scheduler", {})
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
