"""A Dask cluster as the planner sees it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address
from statistics import median

from distributed import Client
from distributed.comm.addressing import get_address_host

from design.planner import Cluster, Costs, Node
from executor.notices import notice
from executor.planning.cluster import Member
from executor.planning.figures import Links
from executor.planning.measuring import Processor
from executor.planning.remembering import Measurement, measured
from executor.planning.workers import running
from executor.settings import Settings

#: Bytes a second, for a network that is not worth measuring.
FAST_LINK = 1.25e9
#: The stock task's speed on the processors for which `Costs` was fitted.
FITTED_CORE = 9e6


@dataclass(frozen=True)
class Description:
    #: Its servers have the names of the workers.
    cluster: Cluster
    workers: Mapping[str, Member]
    #: Those that the user allows, and that work.
    transports: tuple[str, ...]
    measurement: Measurement

    @property
    def costs(self) -> Costs:
        """The executor's own, on these processors."""
        cores = [processor.core for processor in self.measurement.processors.values()]
        return Costs().scaled(FITTED_CORE / median(cores)) if cores else Costs()

    def pace(self, transport: str) -> float | None:
        """A ceiling for all senders of multicast together, which spares them most polls."""
        if transport != "multicast" or self.cluster.network != "shared" or not self.cluster.rate:
            return None
        return self.cluster.multicast_rate or self.cluster.rate

    def link_rate(self, names: Sequence[str]) -> float:
        """What the worst placed of these workers can send while all of them do."""
        rate, used = self.cluster.rate or FAST_LINK, set(names)
        own = [node.rate or rate for node in self.cluster.servers if node.name in used]
        return min(*own, rate / len(own) if self.cluster.network == "shared" else rate)


async def describe(
    client: Client,
    settings: Settings,
    workers: Sequence[Member] | None = None,
    network_matters: bool = True,
) -> Description:
    """These workers, or all that are not paused, as the cluster has measured them."""
    workers = workers or (await running(client, 1))[0]
    network_matters = network_matters and not all(map(_is_on_loopback, workers))
    found = await measured(client, workers, settings if network_matters else None)
    cluster = as_cluster(found, workers, settings)
    transports = _transports(settings, found.multicast_rate(settings))
    cluster = replace(cluster, multicast="multicast" in transports)
    return Description(cluster, {worker.name: worker for worker in workers}, transports, found)


def _is_on_loopback(worker: Member) -> bool:
    try:
        return ip_address(get_address_host(worker.address)).is_loopback
    except ValueError:  # a host name
        return False


def _transports(settings: Settings, multicast_rate: float | None) -> tuple[str, ...]:
    if settings.transport == "auto":
        return ("unicast", "relay", "multicast") if multicast_rate else ("unicast", "relay")
    if settings.transport == "multicast" and multicast_rate == 0:
        notice("multicast does not get through; going on by unicast")
        return ("unicast",)
    return (settings.transport,)


def as_cluster(found: Measurement, workers: Sequence[Member], settings: Settings) -> Cluster:
    """A worker that was not measured is taken to be as poor as the poorest that was."""
    links = found.links or Links(False, {"": FAST_LINK})
    rates = [links.rates.get(worker.address, min(links.rates.values())) for worker in workers]
    rate, shared = max(links.rates.values()), links.shared
    if (limit := settings.rate()) and (shared or limit < sum(rates)):
        rate, shared = min(rate, limit) if shared else limit, True
    nodes = [
        replace(node, rate=None if own == rate or (shared and own > rate) else own)
        for node, own in zip(_nodes(found.processors, workers), rates, strict=True)
    ]
    arriving = found.multicast_rate(settings) or 0
    cap = arriving if 0 < arriving < max(links.rates.values()) else None
    return Cluster(tuple(nodes), "shared" if shared else "switched", rate, bool(arriving), cap)


def _nodes(processors: Mapping[str, Processor], workers: Sequence[Member]) -> list[Node]:
    slowest = min((processor.speed for processor in processors.values()), default=None)
    cores = machine_cores(processors)
    labels: dict[str, str] = {}
    nodes = []
    for worker in workers:
        node = Node(worker.name, slowest)
        if own := processors.get(worker.address):
            node = Node(worker.name, own.speed, memory=own.hardware.memory)
            if (machine := own.hardware.machine) in cores:
                label = labels.setdefault(machine, f"m{len(labels) + 1}")
                node = replace(node, machine=label, cores=cores[machine])
        nodes.append(node)
    return nodes


def machine_cores(processors: Mapping[str, Processor]) -> dict[str, int]:
    """The processors of each machine that has more workers than that."""
    hardware = [processor.hardware for processor in processors.values()]
    workers = Counter(own.machine for own in hardware)
    cpus = {own.machine: own.cpus for own in sorted(hardware, key=lambda own: own.cpus)}
    return {machine: count for machine, count in cpus.items() if count < workers[machine]}


def speed_alone(cluster: Cluster, name: str) -> float | None:
    """A server's speed while the others of its machine are idle."""
    (node,) = (node for node in cluster.servers if node.name == name)
    crowd = sum(other.machine == node.machine for other in cluster.servers)
    return node.speed and node.speed * max(crowd / node.cores if node.cores else 1, 1)
