"""Keep the scheduler told which file a worker's mapper is in, in case the mapper kills it."""

import asyncio
import pickle
from collections.abc import Collection
from contextlib import suppress

from distributed import Worker
from distributed.comm.core import Comm

from executor.exchange import calls
from executor.files.protocol import TELL_PLACE, Place


class Places:
    """`enter` and `leave` are called from threads, and return once the kernel has the message."""

    def __init__(self, worker: Worker, run: str) -> None:
        self._worker = worker
        self._run = run
        self._place: Place | None = None
        self._comm: Comm | None = None  # one connection keeps the messages in order
        self._lock = asyncio.Lock()
        self._closed = False

    def enter(self, slice: int, batch: int, file: str) -> None:
        self._tell(Place(slice, batch, file))

    def leave(self, slices: Collection[int]) -> None:
        """These slices are mapped. The mapper may already be in another."""
        if (place := self._place) and place.slice in slices:
            self._tell(None)

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            if self._comm:
                self._worker.rpc.reuse(self._worker.scheduler.address, self._comm)

    def _tell(self, place: Place | None) -> None:
        self._place = place
        with suppress(OSError):  # the client finds out if the scheduler is gone
            calls.wait(self._worker, self._write(pickle.dumps(place)))

    async def _write(self, place: bytes) -> None:
        worker = self._worker
        async with self._lock:
            if self._closed:
                return
            comm = self._comm = self._comm or await worker.rpc.connect(worker.scheduler.address)
            arguments = {"run": self._run, "address": worker.address, "place": place}
            await comm.write({"op": TELL_PLACE, "reply": False, **arguments})
