"""On a worker: its part in the trials that measure a cluster."""

import asyncio
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from dask.system import cpu_count
from distributed import Worker
from distributed.comm.core import Comm, connect
from distributed.core import Status
from distributed.system import MEMORY_LIMIT
from tornado.iostream import IOStream

from executor.planning.estimates import Hardware, Speeds

T = TypeVar("T")
#: A method of `ClusterProbe`, with its arguments.
ProbeStep = Callable[["ClusterProbe"], Awaitable[T]]

HANDLER = "coded-probe"
CHUNK = 1 << 20
DATAGRAM = 1_200  # fits any tunnel's MTU

# The rest are seconds.
LIFETIME = 15.0  # after which a probe whose client has gone closes itself
COMPUTE = 0.1  # of counting words: one period of a container's quota of processor time
CONNECTING = 0.4  # after which a peer is taken to be frozen
WARM_UP = 0.04  # not counted at the start of a download, while a link still allows a burst
DOWNLOAD = 0.12
JOINING = 0.08  # for switches to learn of a group's members
MULTICAST = 0.13
BURST = 0.005  # the datagrams for this long are sent at once
QUEUEING = 0.3  # for which datagrams may still be on their way
SHORTEST = 0.1  # arrivals that span less are spread over this long: they were only a burst


class Channel(NamedTuple):
    group: str
    port: int
    ttl: int
    #: Marks our datagrams.
    token: bytes


class _Arrival(NamedTuple):
    time: float
    size: int


async def run_step(step: ProbeStep[T], dask_worker: Worker) -> T:
    handler = dask_worker.handlers.get(HANDLER)
    probe = getattr(handler, "__self__", None) or ClusterProbe(dask_worker)
    return await step(probe)


class ClusterProbe:
    """One worker's end of a measurement. It is found again by the handler that it registers."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._filler = os.urandom(CHUNK)  # random, since a tunnel may compress
        self._comms: dict[str, Comm] = {}
        self._listener: _ArrivalTimer | None = None
        self._expiry = asyncio.get_running_loop().call_later(LIFETIME, self._close)
        worker.handlers[HANDLER] = self._serve

    async def finish(self) -> None:
        self._close()

    def _close(self) -> None:
        self._expiry.cancel()
        self._worker.handlers.pop(HANDLER, None)
        self._hang_up()
        self._stop_listening()

    # The processor

    async def hardware(self) -> Hardware:
        """The boot's id tells apart hosts of the same name. A container counts as a host."""
        host = socket.gethostname()
        with suppress(OSError):
            host += Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        memory = self._worker.memory_manager.memory_limit or MEMORY_LIMIT
        affinity: Iterable[int] = ()
        with suppress(AttributeError):  # macOS does not tell
            affinity = psutil.Process().cpu_affinity()
        return Hardware(host, cpu_count(), memory, frozenset(affinity))

    async def compute(self) -> Speeds:
        return await asyncio.to_thread(_benchmark_speeds)

    # Links

    async def connect(self, peers: Iterable[str]) -> None:
        """Open Dask's own connections to the peers, so no other port or TLS is needed."""

        async def one(peer: str) -> None:
            with suppress(OSError):
                async with asyncio.timeout(CONNECTING):
                    self._comms[peer] = await connect(peer, **self._worker.connection_args)

        await asyncio.gather(*map(one, peers))

    async def download(self) -> dict[str, float]:
        """Fetch from all connected peers at once. Returns the bytes a second that each gave."""
        received = dict.fromkeys(self._comms, 0)

        async def read(peer: str, comm: Comm) -> None:
            buffer = bytearray(CHUNK)
            with suppress(OSError):
                await comm.write({"op": HANDLER, "reply": False})
                while True:
                    size = await _stream(comm).read_into(buffer, partial=True)
                    received[peer] += size
                    await asyncio.sleep(0)

        reading = [asyncio.create_task(read(peer, comm)) for peer, comm in self._comms.items()]
        try:
            await asyncio.sleep(WARM_UP)
            start = time.monotonic()
            before = dict(received)
            await asyncio.sleep(DOWNLOAD)
            elapsed = time.monotonic() - start
            return {peer: (received[peer] - before[peer]) / elapsed for peer in received}
        finally:
            for task in reading:
                task.cancel()
            self._hang_up()

    async def _serve(self, comm: Comm) -> Status:
        """Serve a download in bare bytes, so that the kernel keeps the link busy by itself."""
        with suppress(OSError):
            async with asyncio.timeout(WARM_UP + DOWNLOAD + CONNECTING):
                while True:
                    await _stream(comm).write(self._filler)
                    await asyncio.sleep(0)
        comm.abort()
        return Status.dont_reply

    def _hang_up(self) -> None:
        """With data unread this resets a connection, so the sender drops what it has queued."""
        for comm in self._comms.values():
            comm.abort()
        self._comms.clear()

    # Multicast

    async def listen(self, channel: Channel) -> None:
        self._stop_listening()
        with suppress(OSError):  # then nothing arrives
            self._listener = await asyncio.to_thread(_ArrivalTimer, self._worker.ip, channel)

    async def multicast(self, channel: Channel, rate: float) -> None:
        await asyncio.to_thread(_multicast, self._worker.ip, channel, rate)

    async def arrivals(self) -> float:
        """The bytes a second at which datagrams have come since `listen`."""
        return await self._listener.rate() if self._listener else 0.0

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None


def _stream(comm: Comm) -> IOStream:
    stream: IOStream | None = getattr(comm, "stream", None)
    if stream is None:
        raise OSError("the connection is closed, or is neither TCP nor TLS")
    return stream


def _benchmark_speeds() -> Speeds:
    """Count words again and again. The quickest laps show what the processor does undisturbed."""
    text = " ".join(map(str, range(2_000)))
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < COMPUTE:
        for word in Counter(text.split()):
            zlib.crc32(word.encode())
        marks.append(time.perf_counter())
    laps = sorted(stop - start for start, stop in pairwise(marks))
    mean_lap = sum(laps) / len(laps)
    quick_lap = laps[len(laps) // 8]
    return Speeds(busy=len(text) / mean_lap, alone=len(text) / quick_lap)


# The transports are slow to import. On the event loop that would stop the heartbeats, so these two
# import them in a thread.


def _multicast(host: str, channel: Channel, rate: float) -> None:
    from executor.transports.multicast import udp

    count = max(int(min(rate * BURST, udp.LARGEST_CALL)) // DATAGRAM, 1)
    burst = memoryview(channel.token.ljust(DATAGRAM, b"\0") * count)
    time.sleep(JOINING)
    start = time.monotonic()
    sent = 0
    with suppress(OSError), closing(udp.Sender(host, channel.port, channel.ttl, DATAGRAM)) as out:
        while (elapsed := time.monotonic() - start) < MULTICAST:
            time.sleep(max(sent / rate - elapsed, 0))
            out.send(burst, channel.group)
            sent += len(burst)


class _ArrivalTimer:
    def __init__(self, host: str, channel: Channel) -> None:
        from executor.transports.multicast import udp

        self._token = channel.token
        self._arrivals: list[_Arrival] = []
        self._socket = udp.Receiver(host, channel.port, [channel.group], self._note)

    def close(self) -> None:
        self._socket.close()

    async def rate(self) -> float:
        """The first third does not count: a rate limit lets a burst through."""
        deadline = time.monotonic() + QUEUEING
        while time.monotonic() < deadline and self._span() < SHORTEST:
            await asyncio.sleep(0.01)
        self._socket.drain()
        arrivals = list(self._arrivals)
        if not arrivals:
            return 0.0
        counted = max(self._span(), SHORTEST) * 2 / 3
        since = arrivals[-1].time - counted
        return sum(arrival.size for arrival in arrivals if arrival.time > since) / counted

    def _note(self, data: bytes, size: int) -> None:
        if data.startswith(self._token):
            self._arrivals.append(_Arrival(time.monotonic(), len(data)))

    def _span(self) -> float:
        return self._arrivals[-1].time - self._arrivals[0].time if self._arrivals else 0.0
