"""Choose a shuffle's plan: a placed frame's, the user's or the planner's. Most have none."""

import math
import sys
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from dask.typing import Key
from distributed import Client

from design import Plan
from design.planner import Cluster, File, Workload
from executor.connect import on_loop
from executor.frames.client.fitting import SMALLEST, HeldPartition, fit
from executor.frames.client.inputs import NoPlan, ShuffleInput
from executor.frames.expressions import FramePlacement
from executor.frames.protocol import InputPartition, PartitionPiece
from executor.planning import explicit
from executor.planning.assignment import SLOW_LINK, Assignment, Description, describe, speed_alone
from executor.planning.workers import Member, named, running, scheduler_of
from executor.settings import Settings
from executor.waiting import in_thread

#: Bytes of input below which nothing could save what measuring the network costs.
SMALL = 2_000_000
#: Bytes of rows that one processor reads and splits, and puts through a typical next step, in a
#: second.
MAP_SPEED, REDUCE_SPEED = 200e6, 150e6
#: Of a worker's memory limit, for the copies of one placed frame.
COPIES_SHARE = 0.3
#: With at most this many output partitions for each worker, each is a function of the plan.
FEW_OUTPUTS = 4

NOT_LOCAL = "its source is not known to be on the workers' own disks"


class PlannedRows(NamedTuple):
    assignment: Assignment
    #: The pieces of partitions in each batch.
    batches: Sequence[Sequence[PartitionPiece]]
    #: Where each copy of a placed frame is.
    copies: Mapping[Key, Sequence[str]]


class Chooser:
    """Chooses the plans of one client's shuffles.

    Its coroutines run on the client's event loop. It remembers its choices.
    """

    def __init__(self, client: Client, plan: Plan | None, settings: Settings) -> None:
        self.client = client
        self.plan = plan
        self.settings = settings
        self._known: dict[Hashable, Assignment] = {}

    def check(self) -> None:
        """At first the cluster must suit the options. Workers that go later are done without."""
        fast = self.settings.fast_names()
        if (self.plan or fast) and not self.client.asynchronous:
            size = len(self.plan.servers) if self.plan else len(fast)
            able, paused = on_loop(self.client, running(self.client, size))
            named([*able, *paused], fast, "`fast`")

    async def default_outputs(self) -> int:
        """It does not depend on the data, so that two frames line up."""
        if self.plan:
            return self.plan.functions
        return len(self.settings.fast_names() or await self.workers(1))

    async def workers(self, at_least: int = 0) -> list[Member]:
        return (await running(self.client, at_least)).able

    def check_side(self, side: ShuffleInput) -> None:
        """Raise NoPlan if this side must go without a plan, whatever the other is."""
        if self.plan or side.placed:
            side.check_tasks()
        elif not side.is_local():
            raise NoPlan(NOT_LOCAL)

    async def choose(self, sides: Mapping[int, ShuffleInput], outputs: int) -> PlannedRows:
        """Raises NoPlan if each partition should be computed once."""
        workers = await self.workers()
        if len(workers) < 2:
            raise NoPlan("the cluster has fewer than two workers")
        placements = []
        for side in sides.values():
            placements += side.placements
        is_given = self.plan or placements
        if not is_given:
            await self._slow_network(sides)
        copies = await self._where_copies_are(placements)
        partitions = [_partitions(number, side, workers, copies) for number, side in sides.items()]
        async for chosen in self._given(placements, workers, _size(partitions)):
            if batches := fit(partitions, chosen.plan, addresses(chosen)):
                return PlannedRows(chosen, batches, copies)
        unused = "the given plan does not fit the data or the workers; " if is_given else ""
        try:
            chosen = await self._planned(sides, partitions, outputs)
        except NoPlan as why:
            raise NoPlan(f"{unused}{why}") from None
        batches = fit(partitions, chosen.plan, addresses(chosen))
        assert batches, "the planner maps a partition only where it is held"
        return PlannedRows(replace(chosen, why=f"{unused}{chosen.why}"), batches, copies)

    async def for_placing(self, size: int, outputs: int) -> Assignment:
        """Raises NoPlan if copies would not pay."""
        workers = await self.workers(1)
        if self.plan and len(workers) >= len(self.plan.servers):
            return await self._fitted(self.plan, None, workers, size, "the plan was given")
        found = await self._describe_if_slow(size)
        fast = _fast_still_there(self.settings, workers).fast_names()
        return _with_copies(await in_thread(placement_on, found, fast, size, outputs))

    async def _slow_network(self, sides: Mapping[int, ShuffleInput]) -> Description:
        """What rules the planner out is tried first, and the cheapest of that first."""
        if not all(side.is_local() for side in sides.values()):
            raise NoPlan(NOT_LOCAL)
        return await self._describe_if_slow(sum(side.size() for side in sides.values()))

    async def _describe_if_slow(self, size: int) -> Description:
        if size < SMALL:
            raise NoPlan("it is too small to repay a plan")
        found = await describe(self.client, self.settings)
        if found.link_rate(found.cluster.names) > SLOW_LINK:
            raise NoPlan("the network is so fast that copies would not pay")
        return found

    async def _where_copies_are(
        self, placements: Sequence[FramePlacement]
    ) -> Mapping[Key, Sequence[str]]:
        keys: list[Key] = []
        for placement in placements:
            keys += chain(*placement.copies)
        return await scheduler_of(self.client).who_has(keys=keys) if keys else {}

    async def _given(
        self, placements: Sequence[FramePlacement], workers: Sequence[Member], size: int
    ) -> AsyncIterator[Assignment]:
        """The user's plan comes before a placed frame's, unless they are the same."""
        alive = {worker.address for worker in workers}
        intact = [one for one in placements if alive.issuperset(one.workers.values())]
        is_placed = any(one.plan == self.plan for one in intact)
        if self.plan and not is_placed and len(alive) >= len(self.plan.servers):
            yield await self._fitted(self.plan, None, workers, size, "the plan was given")
        for one in sorted(intact, key=lambda one: one.plan != self.plan):
            why = "the frame is placed for this plan"
            yield await self._fitted(one.plan, one.workers, workers, size, why)

    async def _fitted(
        self,
        plan: Plan,
        fixed: Mapping[str, str] | None,
        workers: Sequence[Member],
        size: int,
        why: str,
    ) -> Assignment:
        """The workers for a plan, and the rate that decides whether compressing pays."""
        key = plan, tuple((fixed or {}).items()), tuple(workers), size < SMALL
        if key not in self._known:
            settings = _fast_still_there(self.settings, workers)
            chosen = await explicit.fit(self.client, plan, settings, fixed)
            is_settled = chosen.link_rate or settings.link_rate or settings.compress is not None
            if size >= SMALL and not is_settled:
                found = await describe(self.client, replace(settings, transport="unicast"))
                rate = found.link_rate([worker.name for worker in chosen.workers.values()])
                chosen = replace(chosen, link_rate=rate)
            self._known[key] = chosen
        return replace(self._known[key], why=why)

    async def _planned(
        self,
        sides: Mapping[int, ShuffleInput],
        partitions: Sequence[Sequence[HeldPartition]],
        outputs: int,
    ) -> Assignment:
        found = await self._slow_network(sides)
        if not all(partition.holders for partition in chain(*partitions)):
            raise NoPlan("no one worker has all the data for one of its partitions")
        names = {worker.address: name for name, worker in found.workers.items()}
        files = []
        for partition in chain(*partitions):
            holders = tuple(name for address, name in names.items() if address in partition.holders)
            files.append(File(str(tuple(partition.name)), partition.size, holders))
        values = sum(side.size() * side.value_ratio() for side in sides.values())
        workload = Workload(tuple(files), values / _size(partitions), *_ratios(found.cluster))
        workers = list(found.workers.values())
        cluster = found.with_reducers(_fast_still_there(self.settings, workers).fast_names())
        key = cluster, workload, outputs, tuple(workers)
        if key not in self._known:
            self._known[key] = await in_thread(_ask_planner, found, cluster, workload, outputs)
        return _with_copies(self._known[key])


def addresses(chosen: Assignment) -> dict[str, str]:
    return {server.name: chosen.workers[server.name].address for server in chosen.plan.servers}


def placement_on(found: Description, fast: Sequence[str], size: int, outputs: int) -> Assignment:
    """The plan of the quickest later shuffles, among those whose copies fit in memory."""
    cluster = found.with_reducers(fast)
    ratios = _ratios(cluster)
    everywhere = Workload((File("the frame", size, tuple(cluster.names)),), 1.0, *ratios)
    chosen = _ask_planner(found, cluster, everywhere, outputs)
    least = math.ceil(size / len(cluster.servers))
    room = {}
    for node in cluster.servers:
        room[node.name] = max(int((node.memory or sys.maxsize) * COPIES_SHARE), least)
    shares = [batch.share for batch in chosen.plan.batches]
    mapped = chosen.plan.mapped.items()
    if any(size * sum(shares[batch] for batch in own) > room[name] for name, own in mapped):
        nodes = tuple(replace(node, storage=room[node.name]) for node in cluster.servers)
        unplaced = Workload.unplaced(size, 1.0, *ratios)
        chosen = _ask_planner(found, replace(cluster, servers=nodes), unplaced, outputs)
    # The copies themselves gain from multicast, even if the plan's messages would not.
    return replace(chosen, transport="multicast") if "multicast" in found.transports else chosen


def _ask_planner(
    found: Description, cluster: Cluster, workload: Workload, outputs: int
) -> Assignment:
    functions = outputs if outputs <= FEW_OUTPUTS * len(cluster.servers) else None
    return replace(found, cluster=cluster).ask_planner(workload, functions)


def _with_copies(chosen: Assignment) -> Assignment:
    if chosen.plan.computation_load == 1:
        raise NoPlan("the planner found that copies would not pay")
    return chosen


def _ratios(cluster: Cluster) -> tuple[float, float]:
    """Our speeds over that of the stock task with which the cluster was measured."""
    stock = max(speed_alone(cluster, name) or 0 for name in cluster.names) or MAP_SPEED
    return MAP_SPEED / stock, REDUCE_SPEED / stock


def _fast_still_there(settings: Settings, workers: Sequence[Member]) -> Settings:
    """Without `fast`, if one of those workers has gone."""
    there = {name for worker in workers for name in (worker.name, worker.address)}
    return settings if there.issuperset(settings.fast_names()) else replace(settings, fast=None)


def _partitions(
    side: int, frame: ShuffleInput, workers: Sequence[Member], copies: Mapping[Key, Sequence[str]]
) -> list[HeldPartition]:
    partitions = []
    for number, sources in enumerate(frame.partitions):
        holders = frozenset(worker.address for worker in workers)
        if sources.files:
            holders &= frame.disks.holders(sources.files)
        for keys in sources.copies.values():
            holders &= set(chain.from_iterable(copies[key] for key in keys))
        partitions.append(
            HeldPartition(InputPartition(side, number), max(sources.size, SMALLEST), holders)
        )
    return partitions


def _size(partitions: Sequence[Sequence[HeldPartition]]) -> int:
    return sum(partition.size for partition in chain(*partitions))
