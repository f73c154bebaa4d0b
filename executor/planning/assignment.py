"""The bridge to the planner, for jobs on files and for DataFrame shuffles alike.

`describe` gives a Dask cluster as the planner sees it. The planner's choice comes back as an
`Assignment`: a plan, a transport, and a worker for each server.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from ipaddress import ip_address
from statistics import median

from distributed import Client
from distributed.comm.addressing import get_address_host

from design import Plan
from design.display import counted
from design.errors import notice
from design.planner import Choice, Cluster, Costs, Node, Prediction, Workload, choose, predict
from executor.io.inputs import Source
from executor.planning.estimates import Links
from executor.planning.measuring import Measurement, measured
from executor.planning.workers import WorkerInfo, named, wait_for_workers
from executor.settings import Settings

#: Bytes a second, for a network that is not worth measuring.
FAST_LINK = 1.25e9
#: The speed of `probe`'s benchmark on the processors for which `Costs` was fitted.
FITTED_CORE = 9e6
#: Bytes a second. On a faster link, compressing every replica takes longer than it saves.
SLOW_LINK = 32e6
#: The share of a limited rate that a shuffle's messages get. The rest is for Dask's own.
LINK_SHARE = 0.99
#: Times the input's size, it is a `map_ratio` at which one worker would take minutes for the job.
SLOW_RATIO = 1e-10


@dataclass(frozen=True)
class Assignment:
    """What is to run, and where."""

    plan: Plan
    #: By the server's name. It may also have workers that are not in the plan.
    workers: Mapping[str, WorkerInfo]
    transport: str
    #: The ranges of input in each batch, or None to cut the input by the batches' shares.
    source: Source | None = None
    #: For each batch, the other workers that could map it if all its mappers are lost.
    fallback_mappers: Sequence[Sequence[str]] = ()
    #: The bytes a second that a sender can count on, if known. A slow link repays compression.
    link_rate: float | None = None
    #: The seconds that the job should take, and why this plan was chosen.
    predicted_seconds: float | None = None
    why: str | None = None
    #: The bytes a second that all senders together may send, if they share a measured medium.
    medium_rate: float | None = None
    #: If the job's costs were known: its time part by part, and the best number of rounds.
    prediction: Prediction | None = None
    #: The worker that was lost while it tried the job, if any.
    lost_in_trial: str | None = None


@dataclass(frozen=True)
class MeasuredCluster:
    """A Dask cluster, in the form that the planner takes."""

    #: Its servers have the names of the workers.
    cluster: Cluster
    workers: Mapping[str, WorkerInfo]
    #: Those that the user allows, and that work.
    transports: tuple[str, ...]
    measurement: Measurement

    @property
    def costs(self) -> Costs:
        """The executor's overheads, scaled to the speed of these processors."""
        speeds = [processor.speeds.alone for processor in self.measurement.processors.values()]
        return Costs().scaled(FITTED_CORE / median(speeds)) if speeds else Costs()

    def medium_rate(self, transport: str) -> float | None:
        """A known rate for all senders of multicast together, so they need seldom poll for loss."""
        if transport != "multicast" or self.cluster.network != "shared":
            return None
        return self.cluster.multicast_rate or self.cluster.rate

    def link_rate(self, names: Sequence[str]) -> float:
        """The bytes a second that the slowest of these workers can send while all of them do."""
        rate = self.cluster.rate or FAST_LINK
        used = set(names)
        own_rates = [node.rate for node in self.cluster.servers if node.rate and node.name in used]
        if self.cluster.network == "shared":
            rate /= len(used)
        return min([rate, *own_rates])

    def with_reducers(self, fast: Sequence[str]) -> Cluster:
        """The cluster in which only the workers named as fast reduce, if any are named."""
        if not fast:
            return self.cluster
        reducers = {worker.name for worker in named(list(self.workers.values()), fast, "`fast`")}
        nodes = []
        for node in self.cluster.servers:
            nodes.append(node if node.name in reducers else replace(node, reduces=Fraction()))
        return replace(self.cluster, servers=tuple(nodes))

    def ask_planner(self, workload: Workload, functions: int | None = None) -> Assignment:
        """The quickest plan for a job whose costs are known."""
        choice = choose(self.cluster, workload, self.transports, functions, costs=self.costs)
        return self._assignment(choice)

    def spread_plainly(self, workload: Workload, reason: str) -> Assignment:
        """An all-to-all for a job that was not tried. Its mapper may be slow, so all share that."""
        slow = replace(workload, map_ratio=max(workload.size, 1) * SLOW_RATIO)
        # The mapper may wait rather than compute, so workers that share processors all count.
        apart = tuple(replace(node, machine=None, cores=None) for node in self.cluster.servers)
        cluster = replace(self.cluster, servers=apart)
        choice = choose(cluster, slow, self.transports, kinds=["plain"])
        expected = predict(self.cluster, workload, choice.plan, choice.transport, self.costs)
        servers = counted(len(choice.plan.servers), "server", "servers")
        why = f"a plain all-to-all, on {servers}: {reason}"
        chosen = self._assignment(choice)
        return replace(chosen, predicted_seconds=expected.seconds, why=why, prediction=None)

    def _assignment(self, choice: Choice) -> Assignment:
        return Assignment(
            choice.plan,
            self.workers,
            choice.transport,
            link_rate=self.link_rate([server.name for server in choice.plan.servers]),
            predicted_seconds=choice.predicted.seconds,
            why=choice.why,
            medium_rate=self.medium_rate(choice.transport),
            prediction=choice.predicted,
        )


async def describe(
    client: Client,
    settings: Settings,
    workers: Sequence[WorkerInfo] | None = None,
    network_matters: bool = True,
) -> MeasuredCluster:
    """These workers, or all that are not paused, as the cluster has measured them."""
    workers = workers or (await wait_for_workers(client, 1)).running
    network_matters = network_matters and not all(map(_is_on_loopback, workers))
    found = await measured(client, workers, settings if network_matters else None)
    transports = _transports(settings, found.multicast_rate(settings))
    cluster = replace(as_cluster(found, workers, settings), multicast="multicast" in transports)
    return MeasuredCluster(cluster, {worker.name: worker for worker in workers}, transports, found)


def _is_on_loopback(worker: WorkerInfo) -> bool:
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


def as_cluster(
    measurement: Measurement, workers: Sequence[WorkerInfo], settings: Settings
) -> Cluster:
    """For the planner. A worker that was not measured counts as the slowest that was."""
    links = measurement.links or Links(shared=False, rates={})
    fastest = max(links.rates.values(), default=FAST_LINK)
    slowest = min(links.rates.values(), default=FAST_LINK)
    own_rates = [links.rates.get(worker.address, slowest) for worker in workers]

    rate = fastest
    is_shared = links.shared
    limit = settings.rate()
    if limit and limit < (fastest if is_shared else sum(own_rates)):
        rate = limit  # the user's limit is then the medium
        is_shared = True

    nodes = []
    for worker, own in zip(workers, own_rates, strict=True):
        nodes.append(_node(measurement, worker, own if own < rate else None))
    multicast_rate = measurement.multicast_rate(settings) or 0
    return Cluster(
        tuple(nodes),
        "shared" if is_shared else "switched",
        rate,
        multicast=multicast_rate > 0,
        multicast_rate=multicast_rate if 0 < multicast_rate < fastest else None,
    )


def _node(measurement: Measurement, worker: WorkerInfo, rate: float | None) -> Node:
    own = measurement.processors.get(worker.address)
    if own is None:
        slowest = min(
            (other.speeds.busy for other in measurement.processors.values()), default=None
        )
        return Node(worker.name, slowest, rate=rate)
    return Node(
        worker.name,
        own.speeds.busy,
        rate=rate,
        memory=own.memory,
        machine=own.machine,
        cores=own.cores,
    )


def speed_alone(cluster: Cluster, name: str) -> float | None:
    """A server's speed while the others of its machine are idle."""
    (node,) = (node for node in cluster.servers if node.name == name)
    if not node.speed or not node.cores:
        return node.speed
    sharing = [other for other in cluster.servers if other.machine == node.machine]
    return node.speed * max(len(sharing) / node.cores, 1)
