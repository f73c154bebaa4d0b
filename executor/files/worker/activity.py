"""Keep the scheduler told what a user's job is doing, in case that kills the worker."""

import asyncio
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from distributed import Worker
from distributed.comm.core import Comm
from msgspec.structs import replace

from executor.exchange import calls
from executor.files.protocol import TELL_ACTIVITY, Activity
from executor.io.ranges import InputRecords

#: A job calls this with each line's number in its block, or with None for the whole block.
OnLine = Callable[[int | None], None]


class ActivityReporter:
    """`doing` and `reading` each wrap one call of the job's code, in a thread."""

    def __init__(self, worker: Worker, run: str) -> None:
        self._worker = worker
        self._run = run
        self._calls = count()
        self._comm: Comm | None = None  # one connection keeps the messages in order
        self._lock = asyncio.Lock()
        self._closed = False

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        call = next(self._calls)
        try:
            self._tell(call, activity)
            yield
        finally:
            self._tell(call, None)

    @contextmanager
    def reading(
        self, records: InputRecords, activity: Activity, check: Callable[[], None]
    ) -> Iterator[OnLine]:
        """Gives a block's `on_line`, which calls `check` and tells which file the job is in."""
        call = next(self._calls)
        first_lines = records.first_lines()
        all_files = records.file_names()
        told = ""

        def on_line(line: int | None) -> None:
            nonlocal told
            check()
            file = all_files
            if line is not None:
                file = records.ranges[bisect_right(first_lines, line) - 1].name
            if file != told:
                self._tell(call, replace(activity, subject=str(file)))
                told = file

        try:
            yield on_line
        finally:
            self._tell(call, None)

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            if self._comm:
                self._worker.rpc.reuse(self._worker.scheduler.address, self._comm)

    def _tell(self, call: int, activity: Activity | None) -> None:
        """Returns once the kernel has the message, so that it outlives a crash."""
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
