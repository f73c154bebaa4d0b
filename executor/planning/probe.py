"""A worker's part in measuring the cluster: its speed, and what reaches it over the network."""

import asyncio
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from dask.system import cpu_count
from distributed import Worker
from distributed.comm.core import Comm, connect
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from executor.planning import trials
from executor.transports.multicast import udp

HANDLER = "coded-probe"
LIFETIME = 15.0  # seconds after which a probe whose client has gone closes itself

CONNECTING = 0.4  # seconds after which a peer is taken to be frozen
CHUNK = 1 << 20
JOINING = 0.08  # seconds for switches to learn of a group's members
QUEUEING = 0.3  # seconds for which datagrams may still be on their way
SHORTEST = 0.1  # seconds: datagrams that came closer together were a burst, and no more followed
BURST = 0.005  # seconds' worth of datagrams that are sent at once
DATAGRAM = 1_200  # fits any tunnel's MTU


class Probe:
    """Lives among the worker's handlers for as long as a measurement lasts."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._filler = os.urandom(CHUNK)  # random, since a tunnel may compress
        self._comms: dict[str, Comm] = {}
        self._expiry = asyncio.get_running_loop().call_later(LIFETIME, self.close)
        self._receiver: _Receiver | None = None
        worker.handlers[HANDLER] = self.serve

    @classmethod
    def of(cls, worker: Worker) -> "Probe":
        handler: Any = worker.handlers.get(HANDLER)
        return handler.__self__ if handler else cls(worker)

    def close(self) -> None:
        self._expiry.cancel()
        self._worker.handlers.pop(HANDLER, None)
        self._hang_up()
        if self._receiver:
            self._receiver.close()

    async def connect(self, peers: Iterable[str]) -> None:
        """Dask's own connections, so that its ports and its TLS are all that is needed."""

        async def one(peer: str) -> None:
            with suppress(OSError):
                async with asyncio.timeout(CONNECTING):
                    self._comms[peer] = await connect(peer, **self._worker.connection_args)

        await asyncio.gather(*(one(peer) for peer in peers if peer not in self._comms))

    def _hang_up(self) -> None:
        """With data unread this resets a connection, so the sender drops what it has queued."""
        while self._comms:
            self._comms.popitem()[1].abort()

    async def serve(self, comm: Comm, seconds: float) -> Status:
        """Send bare bytes: the kernel then keeps the link busy, however busy this process is."""
        with suppress(OSError):
            async with asyncio.timeout(seconds):
                while True:
                    await _stream(comm).write(self._filler)
                    await asyncio.sleep(0)
        comm.abort()
        return Status.dont_reply

    async def download(self, request: trials.Download) -> dict[str, float]:
        await self.connect(request.peers)
        received = dict.fromkeys(self._comms, 0)
        seconds = request.warm_up + request.seconds + CONNECTING
        reading = [asyncio.create_task(self._read(peer, seconds, received)) for peer in received]
        try:
            await asyncio.sleep(request.warm_up)
            start, before = time.monotonic(), dict(received)
            await asyncio.sleep(request.seconds)
            elapsed = time.monotonic() - start
            return {peer: (received[peer] - before[peer]) / elapsed for peer in received}
        finally:
            for task in reading:
                task.cancel()
            self._hang_up()

    async def _read(self, peer: str, seconds: float, received: dict[str, int]) -> None:
        comm, buffer = self._comms[peer], bytearray(CHUNK)
        with suppress(OSError):
            await comm.write({"op": HANDLER, "seconds": seconds, "reply": False})
            while True:
                size = await _stream(comm).read_into(buffer, partial=True)
                received[peer] += size
                await asyncio.sleep(0)

    def listen(self, channel: trials.Channel) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None
        with suppress(OSError):  # then nothing arrives
            self._receiver = _Receiver(self._worker.ip, channel)

    async def arrivals(self) -> float:
        return await self._receiver.rate() if self._receiver else 0.0


def _stream(comm: Comm) -> Any:
    stream = getattr(comm, "stream", None)
    if stream is None:
        raise OSError("the connection is closed, or is neither TCP nor TLS")
    return stream


class _Receiver:
    def __init__(self, host: str, channel: trials.Channel) -> None:
        self._token = channel.token
        self._reads: list[tuple[float, int]] = []
        self._listener = udp.Listener(host, channel.port, [channel.group], self._note)
        self.close = self._listener.close

    def _note(self, data: bytes, size: int) -> None:
        if data.startswith(self._token):
            self._reads.append((time.monotonic(), len(data)))

    def _span(self) -> float:
        return self._reads[-1][0] - self._reads[0][0] if self._reads else 0.0

    async def rate(self) -> float:
        """The first third does not count: a rate limit lets a burst through."""
        deadline = time.monotonic() + QUEUEING
        while time.monotonic() < deadline and self._span() < SHORTEST:
            await asyncio.sleep(0.01)
        self._listener.drain()
        reads = list(self._reads)
        if not reads:
            return 0.0
        span = max(self._span(), SHORTEST)
        late = [size for at, size in reads if at > reads[-1][0] - span * 2 / 3]
        return sum(late) / (span * 2 / 3)


def stock_speed(seconds: float) -> trials.Speed:
    """Of counting and hashing words. The quickest laps show what the processor does undisturbed."""
    text = " ".join(map(str, range(2_000)))
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        for word in Counter(text.split()):
            zlib.crc32(word.encode())
        marks.append(time.perf_counter())
    laps = sorted(stop - start for start, stop in pairwise(marks))
    return trials.Speed(len(text) * len(laps) / sum(laps), len(text) / laps[len(laps) // 8])


def multicast(host: str, request: trials.Multicast) -> None:
    channel = request.channel
    count = max(int(min(request.rate * BURST, udp.LARGEST_CALL)) // DATAGRAM, 1)
    burst = memoryview(channel.token.ljust(DATAGRAM, b"\0") * count)
    time.sleep(JOINING)
    start, sent = time.monotonic(), 0
    with suppress(OSError), closing(udp.Sender(host, channel.port, request.ttl, DATAGRAM)) as out:
        while (elapsed := time.monotonic() - start) < request.seconds:
            time.sleep(max(sent / request.rate - elapsed, 0))
            out.send(burst, channel.group)
            sent += len(burst)


def hardware(worker: Worker) -> trials.Hardware:
    """Hosts may have the same name, but not the same boot. A container counts as a machine."""
    machine = socket.gethostname()
    with suppress(OSError):
        machine += Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    memory = worker.memory_manager.memory_limit or MEMORY_LIMIT
    process = psutil.Process()
    affinity = process.cpu_affinity() if hasattr(process, "cpu_affinity") else ()  # not on macOS
    return trials.Hardware(machine, cpu_count(), memory, frozenset(affinity))


async def answer(worker: Worker, request: trials.Trial[Any]) -> Any:
    match request:
        case trials.Open():
            Probe.of(worker)
            return hardware(worker)
        case trials.Compute():
            return await asyncio.to_thread(stock_speed, request.seconds)
        case trials.Connect():
            return await Probe.of(worker).connect(request.peers)
        case trials.Download():
            return await Probe.of(worker).download(request)
        case trials.Listen():
            return Probe.of(worker).listen(request.channel)
        case trials.Multicast():
            return await asyncio.to_thread(multicast, worker.ip, request)
        case trials.Arrivals():
            return await Probe.of(worker).arrivals()
        case trials.Finish():
            return Probe.of(worker).close()
    raise NotImplementedError(type(request))
