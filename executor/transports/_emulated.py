"""A stand-in for multicast on a shared medium, for an experiment that has only loopback.

The scheduler paces the medium. A sender books each message there once, waits until it
would have crossed, and then hands a copy to each receiver over Dask's connections.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar

from distributed import Client, Scheduler, Worker

from executor.exchange import buffers
from executor.exchange.buffers import Bytes
from executor.exchange.protocol import Servers
from executor.transports import Link, Pacer, Transport, by_receiver

#: The bytes that are booked at a time, so that a sender which is stopped soon leaves the medium.
BURST = 128_000
#: Seconds of an idle medium that a booking may make up for, since asking takes time.
CREDIT = 0.02


class Emulated(Transport):
    NOTE = "The medium was emulated: each message counts once, though each receiver had a copy."
    book: ClassVar[Callable[..., Awaitable[float]]]

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._turn = asyncio.Lock()

    def wire_bytes(self, bundles: Mapping[Servers, Bytes]) -> int:
        return sum(map(len, bundles.values()))

    async def send(self, transfer: int, bundles: Mapping[Servers, Bytes]) -> dict[str, Bytes]:
        size = self.wire_bytes(bundles)
        async with self._turn:  # one transfer at a time, as with multicast
            for start in range(0, size, BURST):
                burst = min(BURST, size - start)
                self.link.counters.add(wire=burst)
                await asyncio.sleep(await Emulated.book(size=burst))
        return {receiver: buffers.join(some) for receiver, some in by_receiver(bundles).items()}

    async def collect(self, sender: str, payload: Bytes) -> Bytes:
        return payload


def emulate_medium(client: Client, rate: float) -> None:
    """Give the cluster a medium of that many bytes a second."""
    client.run_on_scheduler(_add_pacer, rate)
    client.run(_find_pacer)


def _add_pacer(rate: float, dask_scheduler: Scheduler) -> None:
    pacer = Pacer(rate, CREDIT)

    def book(size: int) -> float:
        """The seconds until these bytes have crossed, after all that were booked before them."""
        pacer.book(size)
        return pacer.free_in()

    dask_scheduler.handlers["book_medium"] = book


def _find_pacer(dask_worker: Worker) -> None:
    Emulated.book = dask_worker.scheduler.book_medium
