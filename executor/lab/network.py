"""Hosts in Linux network namespaces, around a bridge that has no uplink.

    host 0 ───┐              Host 0 is for the scheduler and the client, and is never limited.
    host 1 ───┼── switch     The kernel counts a multicast frame as sent once, however many
    host 2 ───┘              hosts receive it.

The namespaces have no names. Each lasts as long as a shell inside it that waits on a pipe from this
process, so none can outlive it. Without root, they lie in a user namespace of their own.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from executor.errors import RunFailed

QUEUE = "burst 128kb latency 100ms"
CLONE_NEWNET = 0x40000000
PACKAGES = {
    "ip": "iproute2",
    "tc": "iproute2",
    "nft": "nftables",
    "nsenter": "util-linux",
    "unshare": "util-linux",
}


class NoNetwork(RunFailed):
    """This machine cannot build a closed network, or does not allow it."""


def unavailable(*also: str) -> str | None:
    """Why no closed network can be built here, or one of these programs is missing, if so."""
    try:
        with closed_network(2) as network:
            network.share_medium("1gbit")
        for name in also:
            program(name)
    except NoNetwork as error:
        return str(error)
    return None


def program(name: str) -> str:
    """Its path. An ordinary user's PATH often lacks sbin."""
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    if path := shutil.which(name, path=folders):
        return path
    raise NoNetwork(f"`{name}`, from {PACKAGES[name]}, is not installed")


def libc(function: str, *arguments: object) -> None:
    """Python has no `mount`, and has `setns` and `unshare` only from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)


def enter(namespace: str) -> None:
    """Move this thread, and those that it starts, into a network namespace."""
    with open(namespace, "rb") as file:
        libc("setns", file.fileno(), CLONE_NEWNET)


@dataclass(frozen=True)
class Namespace:
    #: Of the process that holds it.
    pid: int
    in_user_namespace: bool

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    @property
    def prefix(self) -> list[str]:
        """The words that run a command in it."""
        user = ["--user", "--preserve-credentials"] if self.in_user_namespace else []
        return [program("nsenter"), "--target", str(self.pid), *user, "--net"]

    def run(self, name: str, script: Sequence[str]) -> None:
        """Give `ip`, `tc` or `nft` these commands."""
        command = [*self.prefix, program(name), "-f" if name == "nft" else "-batch", "-"]
        ended = subprocess.run(command, input="\n".join(script), text=True, capture_output=True)
        if ended.returncode:
            raise NoNetwork(f"`{name}` failed: {' '.join(ended.stderr.split())}")


@dataclass(frozen=True)
class ClosedNetwork:
    switch: Namespace
    namespaces: Sequence[Namespace]

    @property
    def hosts(self) -> int:
        return len(self.namespaces)

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def prefix(self, host: int) -> list[str]:
        """The words that run a command on that host."""
        return self.namespaces[host].prefix

    @contextmanager
    def entered(self, host: int) -> Iterator[None]:
        """This thread is on that host meanwhile. Threads that it starts stay there.

        The program must be root, if only of namespaces of its own, as under `unshare -rn`.
        """
        with open("/proc/thread-self/ns/net", "rb") as home:
            enter(self.namespaces[host].path)
            try:
                yield
            finally:
                libc("setns", home.fileno(), CLONE_NEWNET)

    def sent(self) -> list[int]:
        """The bytes that each host's kernel has sent."""
        received = self._received()
        return [received[f"port{host}"] for host in range(self.hosts)]

    def carried(self) -> int:
        """The bytes that have come to the shared medium."""
        return self._received()["medium"]

    def _received(self) -> dict[str, int]:
        """The bytes that each of the switch's devices has received."""
        table = Path(f"/proc/{self.switch.pid}/net/dev").read_text()
        return {device: int(count) for device, count in re.findall(r"(\w+): *(\d+)", table)}

    def share_medium(self, rate: str) -> None:
        """Pass everything that workers send to each other through one queue."""
        self.switch.run("ip", ["link add medium type ifb", "link set medium up"])
        script = [f"qdisc add dev medium root tbf rate {rate} {QUEUE}"]
        for host in range(1, self.hosts):
            rule = f"filter add dev port{host} parent ffff: protocol ip"
            script += [
                f"qdisc add dev port{host} ingress",
                f"{rule} prio 1 u32 match ip dst {self.address(0)}/32 flowid :1",
                f"{rule} prio 2 u32 match u32 0 0 action mirred egress redirect dev medium",
            ]
        self.switch.run("tc", script)

    def limit_links(self, rates: Mapping[int, str]) -> None:
        """Give each of these hosts a full-duplex link of its own."""
        for host, rate in rates.items():
            self.namespaces[host].run("tc", [f"qdisc add dev eth0 root tbf rate {rate} {QUEUE}"])
            self.switch.run("tc", [f"qdisc add dev port{host} root tbf rate {rate} {QUEUE}"])

    @contextmanager
    def impaired(self, rule: str) -> Iterator[None]:
        """Apply an nftables rule to the UDP datagrams that arrive at each worker."""
        table = "netdev impair"
        chain = f"{{ type filter hook ingress device eth0 priority 0; meta l4proto udp {rule}; }}"
        for worker in self.namespaces[1:]:
            worker.run("nft", [f"add table {table}", f"add chain {table} arriving {chain}"])
        try:
            yield
        finally:
            for worker in self.namespaces[1:]:
                worker.run("nft", [f"delete table {table}"])


@contextmanager
def closed_network(hosts: int) -> Iterator[ClosedNetwork]:
    """Unlimited links, until `share_medium` or `limit_links` is called."""
    if sys.platform != "linux":
        raise NoNetwork("only Linux has network namespaces")
    unshare = [program("unshare"), "--net"]
    with ExitStack() as stack:
        try:
            switch = Namespace(stack.enter_context(_held(unshare)), in_user_namespace=False)
        except NoNetwork:
            pid = stack.enter_context(_held([*unshare, "--map-root-user"]))
            switch = Namespace(pid, in_user_namespace=True)
        pids = [stack.enter_context(_held([*switch.prefix, *unshare])) for _ in range(hosts)]
        network = ClosedNetwork(switch, [Namespace(pid, switch.in_user_namespace) for pid in pids])
        _wire(network)
        yield network


@contextmanager
def _held(unshare: Sequence[str]) -> Iterator[int]:
    """The id of a process that waits in the namespace which this command makes."""
    with subprocess.Popen(
        [*unshare, "/bin/sh", "-c", "echo ready && read -r line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        assert holder.stdout
        said = holder.stdout.readline().strip()
        if said != "ready":
            raise NoNetwork(f"namespaces are not allowed here ({said})")
        try:
            yield holder.pid
        finally:
            holder.kill()  # a fork of this process may hold the pipe open


def _wire(network: ClosedNetwork) -> None:
    # The querier is turned on last, or the bridge floods every group for its first ten seconds.
    script = [
        "link add br0 type bridge mcast_snooping 1 mcast_query_response_interval 10",
        "link set br0 up",
        "link set br0 type bridge mcast_querier 1",
    ]
    for host, namespace in enumerate(network.namespaces):
        peer = f"name eth0 address {_mac(host)} netns {namespace.pid}"
        script += [
            f"link add port{host} type veth peer {peer}",
            f"link set port{host} master br0 up",
        ]
    network.switch.run("ip", script)
    for host, namespace in enumerate(network.namespaces):
        script = [
            f"address add {network.address(host)}/24 dev eth0",
            "link set lo up",
            "link set eth0 up",
            "route add 224.0.0.0/4 dev eth0",
        ]
        # All namespaces share one ARP table of 1,024 entries, but fixed entries do not count.
        script += (
            f"neighbour add {network.address(other)} lladdr {_mac(other)} dev eth0 nud permanent"
            for other in range(network.hosts)
            if other != host
        )
        namespace.run("ip", script)


def _mac(host: int) -> str:
    return f"02:77:00:00:00:{host + 1:02x}"
