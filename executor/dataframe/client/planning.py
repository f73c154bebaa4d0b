"""Put a DataFrame's shuffle to the planner."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import NamedTuple

from distributed import Client

from design import Plan
from design.planner import Cluster, File, Workload, choose
from design.planner.search import KINDS
from executor.dataframe.client.sites import SMALLEST, Sites
from executor.files.client.sizing import mapped_shares
from executor.planning import explicit
from executor.planning.assignment import Assignment
from executor.planning.cluster import named
from executor.planning.description import Description, describe, speed_alone
from executor.settings import Settings
from executor.waiting import in_thread

#: Bytes of input below which nothing could save what measuring the network costs.
SMALL = 2_000_000
#: Bytes of rows that one processor decodes, and puts through a typical next step, in a second.
REDUCE_SPEED = 150e6
#: Of a worker's memory limit, for the copies of one placed frame.
COPIES_SHARE = 0.3
#: With at most this many output partitions for each worker, each is a function of the plan.
FEW_OUTPUTS = 4


class Costs(NamedTuple):
    """For each byte that a partition is guessed to have."""

    value_bytes: float
    #: Of one processor, to compute and encode it.
    seconds: float


#: Before anything has run. If coding cannot pay even so, Dask's own shuffle is left as it is.
HOPEFUL = Costs(2.0, 2.0 / 300e6)
#: For a frame that is in memory.
IN_MEMORY = Costs(1.0, 1 / 150e6)


def total(located: Sites) -> int:
    return sum(site.size for site in chain(*located))


def scaled(located: Sites, costs: Sequence[Costs]) -> tuple[Sites, float]:
    """The partitions with the sizes of their values, and the bytes of those mapped in a second."""
    resized = [
        [site._replace(size=max(round(site.size * own.value_bytes), SMALLEST)) for site in sites]
        for sites, own in zip(located, costs, strict=True)
    ]
    seconds = sum(total([sites]) * own.seconds for sites, own in zip(located, costs, strict=True))
    return resized, total(resized) / max(seconds, 1e-6)


async def given(
    client: Client, settings: Settings, plan: Plan, workers: Mapping[str, str] | None, size: int
) -> Assignment:
    """The workers for a plan, and the rate that decides whether compressing pays."""
    chosen = await explicit.fit(client, plan, settings, workers)
    if chosen.link_rate or settings.link_rate or settings.compress is not None or size < SMALL:
        return chosen
    found = await describe(client, replace(settings, transport="unicast"))
    return replace(chosen, link_rate=found.link_rate([w.name for w in chosen.workers.values()]))


async def best(
    client: Client, settings: Settings, located: Sites, map_speed: float, outputs: int, once: bool
) -> Assignment:
    """With `once`, each partition is computed whole by one worker."""
    found = await describe(client, settings, network_matters=total(located) >= SMALL)
    names = {worker.address: name for name, worker in found.workers.items()}
    files = []
    for site in chain(*located):
        holders = tuple(name for address, name in names.items() if address in site.holders)
        files.append(File(site.name, site.size, holders, splittable=not once))
    workload = Workload(tuple(files), 1.0, *_ratios(found.cluster, map_speed))
    return await _choose(found, _with_reducers(found, settings), workload, outputs, once)


async def placement(client: Client, settings: Settings, size: int, outputs: int) -> Assignment:
    found = await describe(client, settings, network_matters=size >= SMALL)
    return await placement_on(found, settings, size, outputs)


async def placement_on(
    found: Description, settings: Settings, size: int, outputs: int
) -> Assignment:
    """The plan of the quickest later shuffles, among those whose copies fit in memory."""
    cluster, ratios = _with_reducers(found, settings), _ratios(found.cluster, 1 / IN_MEMORY.seconds)
    everywhere = Workload((File("the frame", size, tuple(cluster.names)),), 1.0, *ratios)
    chosen = await _choose(found, cluster, everywhere, outputs)
    least = -(-size // len(cluster.servers))
    room = {
        n.name: max(int((n.memory or sys.maxsize) * COPIES_SHARE), least) for n in cluster.servers
    }
    if any(share * size > room[name] for name, share in mapped_shares(chosen.plan).items()):
        nodes = tuple(replace(node, storage=room[node.name]) for node in cluster.servers)
        unplaced = Workload.unplaced(size, 1.0, *ratios)
        chosen = await _choose(found, replace(cluster, servers=nodes), unplaced, outputs)
    # The copies themselves gain from multicast, even if the plan's messages would not.
    return replace(chosen, transport="multicast") if "multicast" in found.transports else chosen


def _ratios(cluster: Cluster, map_speed: float) -> tuple[float, float]:
    """Our speeds over that of the stock task with which the cluster was measured."""
    stock = max(speed_alone(cluster, name) or 0 for name in cluster.names) or map_speed
    return map_speed / stock, REDUCE_SPEED / stock


def _with_reducers(found: Description, settings: Settings) -> Cluster:
    """Only the workers that the user has named as fast reduce."""
    fast = named(list(found.workers.values()), settings.fast_names(), "`fast`")
    idle = set(found.workers).difference(worker.name for worker in fast) if fast else set()
    nodes = (replace(n, reduces=Fraction()) if n.name in idle else n for n in found.cluster.servers)
    return replace(found.cluster, servers=tuple(nodes))


async def _choose(
    found: Description, cluster: Cluster, workload: Workload, outputs: int, once: bool = False
) -> Assignment:
    functions = outputs if outputs <= FEW_OUTPUTS * len(cluster.servers) else None
    choosing = partial(choose, kinds=("plain",) if once else KINDS, costs=found.costs)
    choice = await in_thread(choosing, cluster, workload, found.transports, functions)
    rate = found.link_rate([server.name for server in choice.plan.servers])
    workers = {server.name: found.workers[server.name] for server in choice.plan.servers}
    return Assignment(
        choice.plan,
        workers,
        choice.transport,
        link_rate=rate,
        predicted=choice.predicted.seconds,
        why=choice.why,
        pace=found.pace(choice.transport),
        outlook=choice.predicted,
    )
