"""Hosts in Linux network namespaces, around a bridge that has no uplink. Needs root.

Host 0 is for the scheduler and the client, and its traffic is never limited. The kernel counts a
multicast frame as sent once, however many hosts receive it.
"""

import ctypes
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

QUEUE = "burst 128kb latency 100ms"
CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000


def unavailable() -> str | None:
    """Why no network can be built here, if that is so."""
    for program, package in (("ip", "iproute2"), ("tc", "iproute2"), ("nft", "nftables")):
        if not shutil.which(program):
            return f"the closed network needs `{program}`, from {package}"
    name = f"coded-{secrets.token_hex(3)}"
    if os.geteuid() or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        return "the closed network needs root's right to make network namespaces"
    subprocess.run(["ip", "netns", "delete", name], check=True)
    return None


def libc(function: str, *arguments: int) -> None:
    """Python's own `os.setns` and `os.unshare` need 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)


def enter(namespace: Path) -> None:
    """Move this thread, and those that it starts, into a network namespace."""
    with namespace.open("rb") as file:
        libc("setns", file.fileno(), CLONE_NEWNET)


@dataclass(frozen=True)
class Network:
    name: str
    hosts: int

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def namespace(self, host: int | str) -> str:
        return f"{self.name}-{host}"

    def prefix(self, host: int | str) -> list[str]:
        """The words that run a command on that host."""
        return ["ip", "netns", "exec", self.namespace(host)]

    @contextmanager
    def entered(self, host: int) -> Iterator[None]:
        """This thread is on that host meanwhile. Threads that it starts stay there."""
        with open("/proc/thread-self/ns/net", "rb") as home:
            enter(Path("/run/netns", self.namespace(host)))
            try:
                yield
            finally:
                libc("setns", home.fileno(), CLONE_NEWNET)

    def run(self, host: int | str, program: str, script: str) -> None:
        """Give `ip`, `tc` or `nft` a script, one command a line."""
        flag = "-f" if program == "nft" else "-batch"
        command = [*self.prefix(host), program, flag, "-"]
        subprocess.run(command, input=script, text=True, check=True)

    def sent(self) -> list[int]:
        """The bytes that each host's kernel has sent."""
        table = subprocess.check_output([*self.prefix("switch"), "cat", "/proc/net/dev"], text=True)
        received = dict(re.findall(r"port(\d+): *(\d+)", table))  # from the host at the other end
        return [int(received[str(host)]) for host in range(self.hosts)]

    @contextmanager
    def impaired(self, rule: str) -> Iterator[None]:
        """Apply an nftables rule to the UDP datagrams that arrive at each worker."""
        table = "netdev impair"
        for host in range(1, self.hosts):
            chain = (
                f"{{ type filter hook ingress device eth0 priority 0; meta l4proto udp {rule}; }}"
            )
            self.run(host, "nft", f"add table {table}\nadd chain {table} arriving {chain}\n")
        try:
            yield
        finally:
            for host in range(1, self.hosts):
                self.run(host, "nft", f"delete table {table}\n")

    def share_medium(self, rate: str) -> None:
        """Pass everything that workers send to each other through one queue."""
        self.run("switch", "ip", "link add medium type ifb\nlink set medium up\n")
        script = [f"qdisc add dev medium root tbf rate {rate} {QUEUE}"]
        for host in range(1, self.hosts):
            rule = f"filter add dev port{host} parent ffff: protocol ip"
            script += [
                f"qdisc add dev port{host} ingress",
                f"{rule} prio 1 u32 match ip dst {self.address(0)}/32 flowid :1",
                f"{rule} prio 2 u32 match u32 0 0 action mirred egress redirect dev medium",
            ]
        self.run("switch", "tc", "\n".join(script))

    def limit_links(self, rates: Mapping[int, str]) -> None:
        """Give each of these hosts a full-duplex link of its own."""
        for host, rate in rates.items():
            self.run(host, "tc", f"qdisc add dev eth0 root tbf rate {rate} {QUEUE}")
            self.run("switch", "tc", f"qdisc add dev port{host} root tbf rate {rate} {QUEUE}")


@contextmanager
def closed_network(hosts: int) -> Iterator[Network]:
    """Unlimited links, until `share_medium` or `limit_links` is called."""
    network = Network(f"coded-{secrets.token_hex(3)}", hosts)
    made = []
    try:
        for place in ("switch", *range(hosts)):
            subprocess.run(["ip", "netns", "add", network.namespace(place)], check=True)
            made.append(network.namespace(place))
        _wire(network)
        yield network
    finally:
        for namespace in made:
            subprocess.run(["ip", "netns", "delete", namespace], check=True)


def _wire(network: Network) -> None:
    # The querier is turned on last, or the bridge floods every group for its first ten seconds.
    script = [
        "link add br0 type bridge mcast_snooping 1 mcast_query_response_interval 10",
        "link set br0 up",
        "link set br0 type bridge mcast_querier 1",
    ]
    for host in range(network.hosts):
        script += [
            f"link add port{host} type veth peer name eth0 address {_mac(host)} "
            f"netns {network.namespace(host)}",
            f"link set port{host} master br0 up",
        ]
    network.run("switch", "ip", "\n".join(script))
    for host in range(network.hosts):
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
        network.run(host, "ip", "\n".join(script))


def _mac(host: int) -> str:
    return f"02:77:00:00:00:{host + 1:02x}"
