"""Send each message once over UDP, and fetch what was lost over Dask's connections.

sender                                    receiver
  |------ datagrams, to a group ----------->| held unchecked, up to a limit
  |====== labels: lengths and digests =====>| the ticket, an edge of the graph
  |<===== which datagrams are missing ======|
  |====== those datagrams =================>| check digests, decrypt, decode
"""

import hashlib
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import IPv4Address
from typing import Any

import numpy as np
from numpy.typing import NDArray

from design.planner.timing import MAX_GROUPS
from executor.client.schedule import Servers
from executor.errors import RunFailed, TransportUnusable
from executor.transports import udp
from executor.transports.base import Link, Transport, by_receiver
from executor.transports.datagrams import HEADER, Assembly, Inbox, Label, frame, unpadded
from executor.transports.pacing import Feedback, FixedRate
from executor.worker.xor import Bytes

FIRST_GROUP = IPv4Address("239.192.0.0")  # the organisation-local scope
PORTS = range(20_000, 32_000)  # below the ephemeral ports
IP_AND_UDP, ETHERNET = 28, 14  # header bytes
PROBE_ROUND = 2**32 - 1
PROBES, PROBE_GAP = 25, 0.02
STRAGGLING = 0.02  # seconds of quiet after which a datagram counts as lost


class Multicast(Transport):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        network = link.network
        material = hashlib.shake_256(network.secret).digest(52)
        self._token, self._seed, group, port, key = struct.unpack("<QQHH32s", material)
        self._cipher = _cipher(key) if network.encrypted else None
        self._size = min(network.mtu, 1500) - IP_AND_UDP
        apart = len(network.audiences) <= MAX_GROUPS
        self._groups = {
            audience: number if apart else 0 for number, audience in enumerate(network.audiences)
        }
        self._first_group = FIRST_GROUP + group
        self._inbox = Inbox(self._size, link.buffer_limit, self._sender_of)
        self._kept: dict[int, list[Bytes]] = {}
        self._waiting: deque[int] = deque()  # the rounds that are not yet sent
        self._pacer = FixedRate(link.rate) if link.rate else Feedback(self._ask_progress)
        self._open(PORTS[port % len(PORTS)])

    def _open(self, port: int) -> None:
        link = self.link
        joined = sorted({self._address(to) for to in self._groups if link.server in to})
        with ExitStack() as stack:
            try:
                self._out = udp.Sender(link.host, port, link.network.ttl, self._size)
                stack.callback(self._out.close)
                self._in = udp.Listener(link.host, port, joined, self._inbox.add)
                stack.callback(self._in.close)
            except OSError as error:
                raise TransportUnusable(f"{link.server} cannot open its sockets: {error}") from None
            self._line = ThreadPoolExecutor(1, "coded-shuffle-send")
            stack.callback(self._line.shutdown, wait=False, cancel_futures=True)
            stack.callback(self._pacer.close)
            self._resources = stack.pop_all()

    def _address(self, audience: Servers) -> str:
        return str(self._first_group + self._groups[audience])

    def _tag(self, sender: str, round: int) -> int:
        return int(self._token ^ (self.link.network.servers.index(sender) << 32 | round))

    def _sender_of(self, tag: int) -> str | None:
        servers, number = self.link.network.servers, (tag ^ self._token) >> 32
        known = number < len(servers) and servers[number] != self.link.server
        return servers[number] if known else None

    def probe(self) -> None:
        """Knock on each group until its members hear it, which also gives switches time."""
        audiences = {self._groups[to]: to for to in self.link.audiences}
        unheard = by_receiver({to: self._groups[to] for to in self.link.audiences})
        silent = set(unheard)
        tag = self._tag(self.link.server, PROBE_ROUND)
        for knock in range(PROBES):
            for group in {group for groups in unheard.values() for group in groups}:
                datagram = memoryview(HEADER.pack(tag, group, 0).ljust(self._size, b"\0"))
                self.link.tally.add(wire=self._out.send(datagram, self._address(audiences[group])))
            time.sleep(PROBE_GAP if knock else 0)
            answers = {to: self.link.call(to, "probes", self.link.server) for to in unheard}
            for receiver, answer in answers.items():
                heard = answer.result()
                silent -= {receiver} if heard else set()
                unheard[receiver] = [group for group in unheard[receiver] if group not in heard]
            unheard = {receiver: groups for receiver, groups in unheard.items() if groups}
            if not unheard:
                return
        if silent:
            names = ", ".join(sorted(silent))
            raise TransportUnusable(f"no datagram from {self.link.server} reaches {names}")

    def on_probes(self, sender: str) -> set[int]:
        self._in.drain()
        return set(self._inbox.counts(self._tag(sender, PROBE_ROUND)))

    def _ask_progress(self, receiver: str) -> Any:
        return self.link.call(receiver, "progress", self.link.server)

    def on_progress(self, sender: str) -> int:
        self._in.drain()
        return self._inbox.heard[sender]

    def post(self, round: int, bundles: Mapping[Servers, Bytes]) -> dict[str, list[Label]]:
        tag = self._tag(self.link.server, round)
        framed = {
            audience: frame(tag, number, self._sealed(tag, number, data), self._size, self._seed)
            for number, (audience, data) in enumerate(bundles.items())
        }
        self._kept[round] = [rows for rows, _ in framed.values()]
        self.link.idle()
        self._waiting.append(round)
        self._line.submit(self._transmit, framed).result()
        return by_receiver({audience: label for audience, (_, label) in framed.items()})

    def _transmit(self, framed: Mapping[Servers, tuple[Bytes, Label]]) -> None:
        for audience, (rows, label) in framed.items():
            rest, address = unpadded(rows, label), self._address(audience)
            while rest:
                count = max(int(min(self._pacer.burst, udp.LARGEST_CALL)) // self._size, 1)
                burst, rest = rest[: count * self._size], rest[count * self._size :]
                self._pacer.wait(len(burst), audience)
                self._pacer.charge(-(-len(burst) // self._size) * (IP_AND_UDP + ETHERNET))
                self.link.tally.add(wire=self._out.send(burst, address))
                self._pacer.backlog = True
        self._waiting.popleft()
        self._pacer.backlog = bool(self._waiting)

    def collect(self, sender: str, round: int, ticket: Sequence[Label]) -> list[Bytes]:
        tag = self._tag(sender, round)
        self._await_stragglers(tag, ticket)
        reads = self._inbox.take(tag)
        bundles = {
            label.bundle: Assembly(label, self._size, self._seed, reads.pop(label.bundle, ()))
            for label in ticket
        }
        self._repair(sender, round, bundles, Assembly.missing)
        if self._repair(sender, round, bundles, Assembly.damaged) and any(
            len(bundle.damaged()) for bundle in bundles.values()
        ):
            raise RunFailed(f"what {sender} sent again to {self.link.server} is damaged")
        return [self._opened(tag, number, bundle.data()) for number, bundle in bundles.items()]

    def _await_stragglers(self, tag: int, labels: Sequence[Label]) -> None:
        """The labels may overtake the last datagrams, so wait for as long as more keep coming."""
        self._in.drain()
        before = None
        while not self._inbox.is_complete(tag, labels) and before != self._inbox.counts(tag):
            before = self._inbox.counts(tag)
            self.link.idle()
            time.sleep(STRAGGLING)
            self._in.drain()

    def _repair(
        self,
        sender: str,
        round: int,
        bundles: Mapping[int, Assembly],
        needs: Callable[[Assembly], NDArray[Any]],
    ) -> bool:
        wanted = {n: indices for n, bundle in bundles.items() if len(indices := needs(bundle))}
        if wanted:
            self.link.idle()
            for number, rows in self.link.call(sender, "resend", round, wanted).result().items():
                bundles[number].fill(wanted[number], rows)
        return bool(wanted)

    def on_resend(self, round: int, wanted: Mapping[int, NDArray[Any]]) -> dict[int, Bytes]:
        rows = {number: self._kept[round][number][indices] for number, indices in wanted.items()}
        size = sum(some.nbytes for some in rows.values())
        self._pacer.charge(size)  # repairs use the same link
        self.link.tally.add(wire=size, repair=size)
        return rows

    def _sealed(self, tag: int, bundle: int, data: Bytes) -> Bytes:
        if self._cipher is None:
            return data
        return np.frombuffer(self._cipher.encrypt(_nonce(tag, bundle), data, None), np.uint8)

    def _opened(self, tag: int, bundle: int, data: Bytes) -> Bytes:
        if self._cipher is None:
            return data
        return np.frombuffer(self._cipher.decrypt(_nonce(tag, bundle), data, None), np.uint8)

    def forget(self, round: int) -> None:
        self._kept.pop(round, None)
        for sender in self.link.network.servers:
            self._inbox.take(self._tag(sender, round))

    def close(self) -> None:
        self._resources.close()
        self._kept.clear()


def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # slow to import, seldom used

    return AESGCM(key)


def _nonce(tag: int, bundle: int) -> bytes:
    """Never repeated under one key: an attempt posts each sender's round once."""
    return struct.pack("<QI", tag, bundle)
