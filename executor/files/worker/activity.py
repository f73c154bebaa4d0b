"""Keep the scheduler told what a user's job is doing, in case that kills the worker."""

import asyncio
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from distributed import Worker
from distributed.comm.core import Comm

from executor.exchange import calls
from executor.files.protocol import TELL_ACTIVITY, Activity

#: It is called from a thread, and returns once the kernel has the message.
Tell = Callable[[Activity], None]


class ActivityReporter:
    def __init__(self, worker: Worker, run: str) -> None:
        self._worker = worker
        self._run = run
        self._calls = count()
        self._comm: Comm | None = None  # one connection keeps the messages in order
        self._lock = asyncio.Lock()
        self._closed = False

    @contextmanager
    def watching(self) -> Iterator[Tell]:
        """For one call of the job's code. What was last told stands until the block ends."""
        call = next(self._calls)
        try:
            yield lambda activity: self._tell(call, activity)
        finally:
            self._tell(call, None)

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            if self._comm:
                self._worker.rpc.reuse(self._worker.scheduler.address, self._comm)

    def _tell(self, call: int, activity: Activity | None) -> None:
        if not self._closed:
            with suppress(OSError):  # the client finds out if the scheduler is gone
                calls.wait(self._worker, self._write(call, pickle.dumps(activity)))

    async def _write(self, call: int, activity: bytes) -> None:
        worker = self._worker
        async with self._lock:
            if self._closed:
                return
            if self._comm is None:
                self._comm = await worker.rpc.connect(worker.scheduler.address)
            told = {"run": self._run, "address": worker.address, "call": call, "activity": activity}
            await self._comm.write({"op": TELL_ACTIVITY, "reply": False, **told})
