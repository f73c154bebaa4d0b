"""Send each message once over UDP, and fetch what was lost over Dask's connections.

sender                                    receiver
  |------ datagrams, to a group ----------->| held unchecked, up to a limit
  |====== bundles' lengths and MACs ======>| the payload
  |<===== which datagrams are missing ======|
  |====== those datagrams =================>| decrypt, and check the MACs
"""

import asyncio
import hashlib
import struct
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Network
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from executor.errors import RunFailed, TransportUnusable
from executor.exchange import buffers
from executor.exchange.buffers import Bytes
from executor.exchange.protocol import Servers
from executor.transports import Link, Pacer, Transport, by_receiver
from executor.transports.multicast import udp
from executor.transports.multicast.datagrams import (
    HEADER,
    BundleInfo,
    Inbox,
    Reassembly,
    datagram_count,
    to_datagrams,
    unpadded,
)
from executor.waiting import together

PORTS = range(20_000, 32_000)  # below the ephemeral ports
IP_AND_UDP = 28  # header bytes
ETHERNET = 14
PROBE = 2**32 - 1  # the number of the transfer that tests the network
PROBES = 25
PROBE_GAP = 0.02  # seconds
QUIET = 0.02  # seconds of quiet after which a datagram counts as lost


class MulticastPayload(NamedTuple):
    """The payload."""

    transfer: int
    #: One for each bundle.
    infos: list[BundleInfo]


class Multicast(Transport):
    NOTE = (
        "Multicast sends each message once. That saves time only where senders share a medium, or "
        "their links are the bottleneck."
    )
    MOST_SETS = 256  # switches track few groups

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        network = link.network
        # Every server derives the same tags, groups, port and key from the attempt's secret.
        material = hashlib.shake_256(network.secret).digest(46)
        self._token, first, port, self._key = struct.unpack("<QIH32s", material)
        #: The bytes of a datagram, with our header.
        self._size = min(network.mtu, 1500) - IP_AND_UDP
        self._servers = list(network.addresses)
        # In a range that is too small, sets share a group and ignore each other's datagrams.
        groups = IPv4Network(network.groups)
        self._groups = {
            receivers: str(groups[(first + number) % groups.num_addresses])
            for number, receivers in enumerate(network.receiver_sets)
        }
        self._inbox = Inbox(self._size, link.buffer_limit, self._sender_of)
        #: By transfer, each bundle's datagrams, until every receiver has them.
        self._kept: dict[int, list[Bytes]] = {}
        #: The transfers that the sending thread has not finished.
        self._unsent: deque[int] = deque()
        self._loop = asyncio.get_running_loop()
        self._pacer = AdaptivePacer(link.rate, self._ask_bytes_heard)
        self._open(PORTS[port % len(PORTS)])

    def _open(self, port: int) -> None:
        link = self.link
        joined = sorted({group for to, group in self._groups.items() if link.server in to})
        with ExitStack() as stack:
            try:
                self._out = udp.Sender(link.host, port, link.network.ttl, self._size)
                stack.callback(self._out.close)
                self._in = udp.Receiver(link.host, port, joined, self._inbox.add)
                stack.callback(self._in.close)
            except OSError as error:
                raise TransportUnusable(f"{link.server} cannot open its sockets: {error}") from None
            self._sending_thread = ThreadPoolExecutor(1, "coded-shuffle-send")
            stack.callback(self._sending_thread.shutdown, wait=False, cancel_futures=True)
            stack.callback(self._pacer.close)
            self._resources = stack.pop_all()

    def _tag(self, sender: str, transfer: int) -> int:
        return int(self._token ^ (self._servers.index(sender) << 32 | transfer))

    def _sender_of(self, tag: int) -> str | None:
        """None for a datagram of our own, or of a stranger."""
        number = (tag ^ self._token) >> 32
        is_peer = number < len(self._servers) and self._servers[number] != self.link.server
        return self._servers[number] if is_peer else None

    async def probe(self) -> None:
        """Send to each group until its members hear it, which also gives switches time."""
        me = self.link.server
        sets = self.link.receiver_sets
        # For each receiver, the numbers of the sets in which it has heard nothing.
        unheard = by_receiver({receivers: number for number, receivers in enumerate(sets)})
        silent = set(unheard)
        for repeat in range(PROBES):
            for number in set().union(*unheard.values()):
                self._send_probe(number)
            await asyncio.sleep(PROBE_GAP if repeat else 0)
            answers = await together(
                self.link.call(to, Multicast.probes_heard, me) for to in unheard
            )
            for receiver, heard in zip(list(unheard), answers, strict=True):
                if heard:
                    silent.discard(receiver)
                unheard[receiver] = [number for number in unheard[receiver] if number not in heard]
                if not unheard[receiver]:
                    del unheard[receiver]
            if not unheard:
                return
        if silent:
            raise TransportUnusable(f"no datagram from {me} reaches {', '.join(sorted(silent))}")

    def _send_probe(self, number: int) -> None:
        sets = self.link.receiver_sets
        header = HEADER.pack(self._tag(self.link.server, PROBE), number, 0)
        # A full datagram shows that the path carries them. With many sets, that costs too much.
        size = self._size if len(sets) < 32 else 32
        sent = self._out.send(memoryview(header.ljust(size, b"\0")), self._groups[sets[number]])
        self.link.counters.add(wire=sent)

    async def probes_heard(self, sender: str) -> set[int]:
        self._in.drain()
        return set(self._inbox.counts(self._tag(sender, PROBE)))

    def _ask_bytes_heard(self, receiver: str) -> Future[int]:
        """Called from the sending thread."""

        async def ask() -> int:
            heard: int = await self.link.call(receiver, Multicast.bytes_heard, self.link.server)
            return heard

        return asyncio.run_coroutine_threadsafe(ask(), self._loop)

    async def bytes_heard(self, sender: str) -> int:
        self._in.drain()
        return self._inbox.heard[sender]

    def wire_bytes(self, bundles: Mapping[Servers, Bytes]) -> int:
        lengths = [len(data) for data in bundles.values()]
        datagrams = sum(datagram_count(length, self._size) for length in lengths)
        return sum(lengths) + datagrams * (HEADER.size + IP_AND_UDP + ETHERNET)

    async def send(
        self, transfer: int, bundles: Mapping[Servers, Bytes]
    ) -> dict[str, MulticastPayload]:
        self._unsent.append(transfer)
        infos = await self._loop.run_in_executor(
            self._sending_thread, self._transmit, transfer, bundles
        )
        return {to: MulticastPayload(transfer, some) for to, some in by_receiver(infos).items()}

    def _transmit(
        self, transfer: int, bundles: Mapping[Servers, Bytes]
    ) -> dict[Servers, BundleInfo]:
        tag = self._tag(self.link.server, transfer)
        infos = {}
        kept = self._kept.setdefault(transfer, [])
        for number, (receivers, data) in enumerate(bundles.items()):
            rows, infos[receivers] = to_datagrams(tag, number, data, self._size, self._key)
            kept.append(rows)
            self._send_paced(unpadded(rows, infos[receivers]), receivers)
        self._unsent.popleft()
        self._pacer.is_backlogged = bool(self._unsent)
        return infos

    def _send_paced(self, datagrams: memoryview, receivers: Servers) -> None:
        """Send them in bursts, as fast as the pacer allows."""
        while datagrams:
            count = max(int(min(self._pacer.burst, udp.LARGEST_CALL)) // self._size, 1)
            burst = datagrams[: count * self._size]
            datagrams = datagrams[len(burst) :]
            self._pacer.wait(len(burst), receivers)
            self._pacer.book(ceil(len(burst) / self._size) * (IP_AND_UDP + ETHERNET))
            self.link.counters.add(wire=self._out.send(burst, self._groups[receivers]))
            self._pacer.is_backlogged = True

    async def collect(self, sender: str, payload: MulticastPayload) -> Bytes:
        transfer, infos = payload
        tag = self._tag(sender, transfer)
        await self._await_late_datagrams(tag, infos)
        reads = self._inbox.take(tag)
        bundles = [Reassembly(info, self._size, reads.pop(info.bundle, ())) for info in infos]
        await self._repair(sender, transfer, bundles)
        data = buffers.empty(sum(info.length for info in infos))
        start = 0
        for bundle in bundles:
            out = data[start : start + bundle.info.length]
            start += len(out)
            if not bundle.decrypt_to(out, self._key):
                bundle.discard()  # some datagram was damaged or forged
                await self._repair(sender, transfer, [bundle])
                if not bundle.decrypt_to(out, self._key):
                    raise RunFailed(f"what {sender} sent again to {self.link.server} is damaged")
        return data

    async def _await_late_datagrams(self, tag: int, infos: Sequence[BundleInfo]) -> None:
        """The payload may overtake the last datagrams, so wait for as long as more keep coming."""
        self._in.drain()
        before = None
        while not self._inbox.is_complete(tag, infos) and before != self._inbox.counts(tag):
            before = self._inbox.counts(tag)
            await asyncio.sleep(QUIET)
            self._in.drain()

    async def _repair(self, sender: str, transfer: int, bundles: Sequence[Reassembly]) -> None:
        """Fetch the datagrams that these bundles lack."""
        gapped = {bundle.info.bundle: bundle for bundle in bundles if len(bundle.missing)}
        if gapped:
            wanted = {number: bundle.missing for number, bundle in gapped.items()}
            again = await self.link.call(sender, Multicast.resend, transfer, wanted)
            for number, rows in again.items():
                gapped[number].fill(rows)

    async def resend(
        self, transfer: int, wanted: Mapping[int, NDArray[np.uint32]]
    ) -> dict[int, Bytes]:
        rows = {number: self._kept[transfer][number][some] for number, some in wanted.items()}
        size = sum(some.nbytes for some in rows.values())
        self._pacer.book(size)  # repairs use the same link
        self.link.counters.add(wire=size, repair=size)
        return rows

    def forget(self, transfer: int) -> None:
        self._kept.pop(transfer, None)

    def close(self) -> None:
        self._resources.close()
        self._kept.clear()


@dataclass
class _Poll:
    receiver: str
    sent: int
    answer: Future[int]
    asked_at: float
    answered_at: float | None = None

    def stamp(self, _: object) -> None:
        self.answered_at = time.monotonic()


class AdaptivePacer(Pacer):
    """Keep two portions of data in flight, and size them by what the receivers say.

    After each portion a receiver is asked how many bytes it has had. The question queues behind
    the data, so its answers clock the sender to the slowest link. A portion shrinks with loss or
    a long queue and grows otherwise. Random loss only keeps it small, which on a short round
    trip still fills the link. A given rate is only a ceiling, as a busy receiver may not keep up.
    """

    SMALLEST = 32_000
    LARGEST = 2_000_000
    TARGET_DELAY = 0.06
    TOLERATED_LOSS = 0.05
    TIMEOUT = 1.0  # seconds to wait for an answer: a frozen receiver must not stop the others

    def __init__(self, rate: float | None, ask: Callable[[str], Future[int]]) -> None:
        super().__init__(rate)
        self.portion: float = self.LARGEST if rate else 2 * self.SMALLEST
        # Below a given rate no queue builds up, and a late answer only shows a busy processor.
        self._target_delay = float("inf") if rate else self.TARGET_DELAY
        self._closed = threading.Event()
        self._ask = ask
        self._in_portion = 0
        self._latest: Sequence[str] = ()
        self._polls: deque[_Poll] = deque()
        self._sent: Counter[str] = Counter()
        # The bytes that had been sent to each receiver, and lost, by its last answer.
        self._answered: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    @property
    def burst(self) -> float:
        """The bytes that may go out at once without filling a switch's queue."""
        return min(self.portion, max(self._rate * 0.02, 9_000))

    def close(self) -> None:
        self._closed.set()

    def wait(self, size: int, receivers: Sequence[str]) -> None:
        """Block until these bytes may be sent."""
        if self._closed.wait(self.book(size)):
            raise CancelledError
        if self._in_portion + size > self.portion and self._latest:
            self._poll()
            if len(self._polls) > 1:
                self._adapt(self._polls.popleft())
        self._in_portion += size
        self._latest = receivers
        self._sent.update(dict.fromkeys(receivers, size))

    def _poll(self) -> None:
        receiver = max(self._latest, key=lambda name: self._sent[name] - self._answered[name])
        poll = _Poll(receiver, self._sent[receiver], self._ask(receiver), time.monotonic())
        poll.answer.add_done_callback(poll.stamp)
        self._polls.append(poll)
        self._in_portion = 0

    def _adapt(self, poll: _Poll) -> None:
        loss = self._loss(poll) if wait([poll.answer], self.TIMEOUT).done else 1.0
        delay = (poll.answered_at or time.monotonic()) - poll.asked_at
        factor = min(1.25, (self._target_delay / max(delay, 1e-6)) ** 0.5)
        if loss > self.TOLERATED_LOSS:
            factor = min(factor, 1 - loss)
        self.portion = min(max(self.portion * max(factor, 0.5), self.SMALLEST), self.LARGEST)

    def _loss(self, poll: _Poll) -> float:
        """The share that was lost since the receiver's last answer."""
        receiver = poll.receiver
        sent = poll.sent - self._answered[receiver]
        lost = max(poll.sent - poll.answer.result() - self._lost[receiver], 0)
        self._answered[receiver] = poll.sent
        self._lost[receiver] += lost
        return lost / max(sent, 1)
