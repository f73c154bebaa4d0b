"""Multicast sockets. On Linux one call moves dozens of datagrams; elsewhere it moves one."""

import selectors
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

# Python's socket module does not name these Linux options.
UDP_SEGMENT = 103
UDP_GRO = 104
IP_MULTICAST_ALL = 49
LINUX = sys.platform == "linux"
#: Whether to try to move many datagrams in one call.
BATCHED = LINUX

GROUPS_A_SOCKET = 20  # Linux's default limit
RECEIVE_BUFFER = 4 << 20
LARGEST_CALL = 65_000


class Sender:
    def __init__(self, host: str, port: int, ttl: int, size: int) -> None:
        self._port = port
        self._size = size
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, ttl)
            interface = socket.inet_aton(host)
            self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, interface)
            stack.pop_all()
        self._batched = BATCHED and _try_option(self._socket, UDP_SEGMENT, size)

    def send(self, datagrams: memoryview, group: str) -> int:
        """Send datagrams that lie end to end, and return the bytes that the kernel took."""
        if self._batched:
            try:
                return self._socket.sendto(datagrams, (group, self._port))
            except OSError:  # the device cannot segment
                self._batched = False
                _try_option(self._socket, UDP_SEGMENT, 0)
        sent = 0
        for at in range(0, len(datagrams), self._size):
            with suppress(OSError):  # a full queue or a firewall is loss like any other
                sent += self._socket.sendto(datagrams[at : at + self._size], (group, self._port))
        return sent

    def close(self) -> None:
        self._socket.close()


class Receiver:
    """A thread that hands each read, and the size of the datagrams in it, to `deliver`."""

    def __init__(
        self, host: str, port: int, groups: Sequence[str], deliver: Callable[[bytes, int], None]
    ) -> None:
        self._deliver = deliver
        self._batched = BATCHED
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            # `close` writes to one end of this pair, to wake the thread.
            self._alarm, self._bell = map(stack.enter_context, socket.socketpair())
            for at in range(0, len(groups), GROUPS_A_SOCKET):
                member = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
                self._join(member, host, port, groups[at : at + GROUPS_A_SOCKET])
                self._sockets.append(member)
            for watched in (self._alarm, *self._sockets):
                self._selector.register(watched, selectors.EVENT_READ)
            self._resources = stack.pop_all()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="coded-shuffle-listen", daemon=True)
        self._thread.start()

    def _join(self, member: socket.socket, host: str, port: int, groups: Sequence[str]) -> None:
        member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if LINUX:  # or every socket on the host would hear every group
            member.setsockopt(socket.IPPROTO_IP, IP_MULTICAST_ALL, 0)
        elif hasattr(socket, "SO_REUSEPORT"):
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with suppress(OSError):  # some systems refuse a size that Linux would cap
            member.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        if self._batched:
            _try_option(member, UDP_GRO, 1)
        member.bind(("", port))
        member.setblocking(False)
        for group in groups:
            request = socket.inet_aton(group) + socket.inet_aton(host)
            member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)

    def _run(self) -> None:
        while not self._closed:
            self._selector.select()
            self.drain()

    def drain(self) -> None:
        """Deliver what the kernel holds now. The bound keeps a flood from trapping a caller."""
        with self._lock:
            for member in self._sockets:
                with suppress(OSError):
                    for _ in range(4096):
                        self._deliver(*self._read(member))

    def _read(self, member: socket.socket) -> tuple[bytes, int]:
        if not self._batched:
            data = member.recv(65_535)
            return data, len(data)
        data, notes, _, _ = member.recvmsg(65_535, socket.CMSG_SPACE(4))
        if not notes:
            return data, len(data)
        _, _, segment = notes[0]
        return data, int.from_bytes(segment, sys.byteorder)

    def close(self) -> None:
        self._closed = True
        self._bell.send(b"!")
        self._thread.join()
        with self._lock:
            self._resources.close()


def _try_option(udp: socket.socket, option: int, value: int) -> bool:
    try:
        udp.setsockopt(socket.IPPROTO_UDP, option, value)
    except OSError:
        return False
    return True
