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
from executor.frames.client.fitting import SMALLEST_PARTITION, HeldPartition, fit
from executor.frames.client.inputs import NoPlan, ShuffleInput
from executor.frames.expressions import FramePlacement
from executor.frames.protocol import InputPartition, PartitionPiece
from executor.planning import explicit
from executor.planning.assignment import (
    SLOW_LINK,
    Assignment,
    MeasuredCluster,
    describe,
    speed_alone,
)
from executor.planning.workers import WorkerInfo, named, scheduler_of, wait_for_workers
from executor.settings import Settings
from executor.waiting import in_thread

#: Bytes of input below which nothing could save what measuring the network costs.
SMALL = 2_000_000
#: Bytes of rows that one processor gets through in a second.
MAP_SPEED = 200e6  # reading and splitting them
REDUCE_SPEED = 150e6  # what typically follows a shuffle
#: Of a worker's memory limit, for the copies of one placed frame.
COPIES_SHARE = 0.3
#: With at most this many output partitions for each worker, each is a function of the plan.
FEW_OUTPUTS = 4

NOT_LOCAL = "its source is not known to be on the workers' own disks"


class FittedPlan(NamedTuple):
    """A plan with its workers, and the input shared among its batches."""

    assignment: Assignment
    #: The pieces of partitions in each batch.
    batches: Sequence[Sequence[PartitionPiece]]
    #: Where each copy of a placed frame is.
    copies: Mapping[Key, Sequence[str]]
    #: The sides that it covers, by their numbers. Any other is split once.
    inputs: Mapping[int, ShuffleInput]


class Chooser:
    """Chooses and remembers the plans of one client's shuffles, on that client's event loop."""

    def __init__(self, client: Client, plan: Plan | None, settings: Settings) -> None:
        self.client = client
        self.plan = plan
        self.settings = settings
        self._known: dict[Hashable, Assignment] = {}

    def check(self) -> None:
        """Raise unless the cluster has the workers that the plan and `fast` need, for now."""
        fast = self.settings.fast_names()
        if (self.plan or fast) and not self.client.asynchronous:
            size = len(self.plan.servers) if self.plan else len(fast)
            running, paused = on_loop(self.client, wait_for_workers(self.client, size))
            named([*running, *paused], fast, "`fast`")

    async def default_outputs(self) -> int:
        """It does not depend on the data, so two frames get as many partitions."""
        if self.plan:
            return self.plan.functions
        return len(self.settings.fast_names() or await self.workers(1))

    async def workers(self, at_least: int = 0) -> list[WorkerInfo]:
        return (await wait_for_workers(self.client, at_least)).running

    def check_side(self, side: ShuffleInput) -> None:
        """Raise NoPlan if this side must go without a plan, whatever the other is."""
        if self.plan or side.placements:
            _ = side.partitions  # it raises if their tasks may run only once
        elif not side.is_local():
            raise NoPlan(NOT_LOCAL)

    async def choose(self, sides: Mapping[int, ShuffleInput], outputs: int) -> FittedPlan:
        """Raises NoPlan if each partition should be computed once."""
        workers = await self.workers()
        if len(workers) < 2:
            raise NoPlan("the cluster has fewer than two workers")
        placements = []
        for side in sides.values():
            placements += side.placements
        is_given = self.plan or placements
        if not is_given:
            await self._cluster_to_plan_for(sides)  # most shuffles end here, before the costly work
        copies = await self._where_copies_are(placements)
        alive = frozenset(worker.address for worker in workers)
        partitions = [_partitions(number, side, alive, copies) for number, side in sides.items()]
        async for assignment in self._given_plans(placements, workers, _size(partitions)):
            if batches := fit(partitions, assignment.plan, addresses(assignment)):
                return FittedPlan(assignment, batches, copies, sides)
        unused = "the given plan does not fit the data or the workers; " if is_given else ""
        try:
            assignment = await self._from_planner(sides, partitions, outputs)
        except NoPlan as why:
            raise NoPlan(f"{unused}{why}") from None
        batches = fit(partitions, assignment.plan, addresses(assignment))
        assert batches, "the planner maps a partition only where it is held"
        assignment = replace(assignment, why=f"{unused}{assignment.why}")
        return FittedPlan(assignment, batches, copies, sides)

    async def for_placing(self, size: int, outputs: int) -> Assignment:
        """Raises NoPlan if copies would not pay."""
        workers = await self.workers(1)
        if self.plan and len(workers) >= len(self.plan.servers):
            return await self._assigned(self.plan, None, workers, size, "the plan was given")
        found = await self._describe_if_slow(size)
        fast = _fast_still_there(self.settings, workers).fast_names()
        return _if_it_has_copies(await in_thread(placement_on, found, fast, size, outputs))

    async def _cluster_to_plan_for(self, sides: Mapping[int, ShuffleInput]) -> MeasuredCluster:
        """The measured cluster. Raises NoPlan unless the planner is worth asking."""
        if not all(side.is_local() for side in sides.values()):
            raise NoPlan(NOT_LOCAL)
        return await self._describe_if_slow(sum(side.size() for side in sides.values()))

    async def _describe_if_slow(self, size: int) -> MeasuredCluster:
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

    async def _given_plans(
        self, placements: Sequence[FramePlacement], workers: Sequence[WorkerInfo], size: int
    ) -> AsyncIterator[Assignment]:
        """The plans to try: the user's, and then those of placed frames whose workers all live."""
        alive = {worker.address for worker in workers}
        intact = [one for one in placements if alive.issuperset(one.workers.values())]
        is_placed = any(one.plan == self.plan for one in intact)
        if self.plan and not is_placed and len(alive) >= len(self.plan.servers):
            yield await self._assigned(self.plan, None, workers, size, "the plan was given")
        for one in sorted(intact, key=lambda one: one.plan != self.plan):
            why = "the frame is placed for this plan"
            yield await self._assigned(one.plan, one.workers, workers, size, why)

    async def _assigned(
        self,
        plan: Plan,
        fixed: Mapping[str, str] | None,
        workers: Sequence[WorkerInfo],
        size: int,
        why: str,
    ) -> Assignment:
        """A plan on workers, which may be `fixed`. Their link's rate says whether to compress."""
        key = plan, tuple((fixed or {}).items()), tuple(workers), size < SMALL
        if key not in self._known:
            settings = _fast_still_there(self.settings, workers)
            assignment = await explicit.assign_workers(self.client, plan, settings, fixed)
            has_rate = assignment.link_rate or settings.link_rate
            if size >= SMALL and settings.compress is None and not has_rate:
                found = await describe(self.client, replace(settings, transport="unicast"))
                rate = found.link_rate([worker.name for worker in assignment.workers.values()])
                assignment = replace(assignment, link_rate=rate)
            self._known[key] = assignment
        return replace(self._known[key], why=why)

    async def _from_planner(
        self,
        sides: Mapping[int, ShuffleInput],
        partitions: Sequence[Sequence[HeldPartition]],
        outputs: int,
    ) -> Assignment:
        found = await self._cluster_to_plan_for(sides)
        if not all(partition.holders for partition in chain(*partitions)):
            raise NoPlan("no one worker has all the data for one of its partitions")
        names = {worker.address: name for name, worker in found.workers.items()}
        files = []
        for partition in chain(*partitions):
            holders = tuple(name for address, name in names.items() if address in partition.holders)
            files.append(File(str(tuple(partition.name)), partition.size, holders))
        values = sum(side.size() * side.value_ratio() for side in sides.values())
        workload = Workload(tuple(files), values / _size(partitions), *_speed_ratios(found.cluster))
        workers = list(found.workers.values())
        cluster = found.with_reducers(_fast_still_there(self.settings, workers).fast_names())
        key = cluster, workload, outputs, tuple(workers)
        if key not in self._known:
            self._known[key] = await in_thread(_ask_planner, found, cluster, workload, outputs)
        return _if_it_has_copies(self._known[key])


def addresses(assignment: Assignment) -> dict[str, str]:
    workers = assignment.workers
    return {server.name: workers[server.name].address for server in assignment.plan.servers}


def placement_on(
    found: MeasuredCluster, fast: Sequence[str], size: int, outputs: int
) -> Assignment:
    """Of the plans whose copies fit in memory, the one that makes later shuffles quickest."""
    cluster = found.with_reducers(fast)
    ratios = _speed_ratios(cluster)
    everywhere = Workload((File("the frame", size, tuple(cluster.names)),), 1.0, *ratios)
    assignment = _ask_planner(found, cluster, everywhere, outputs)
    least = math.ceil(size / len(cluster.servers))
    room = {}
    for node in cluster.servers:
        room[node.name] = max(int((node.memory or sys.maxsize) * COPIES_SHARE), least)
    shares = [batch.share for batch in assignment.plan.batches]
    mapped = assignment.plan.mapped.items()
    if any(size * sum(shares[batch] for batch in own) > room[name] for name, own in mapped):
        nodes = tuple(replace(node, storage=room[node.name]) for node in cluster.servers)
        unplaced = Workload.unplaced(size, 1.0, *ratios)
        assignment = _ask_planner(found, replace(cluster, servers=nodes), unplaced, outputs)
    if "multicast" in found.transports:  # the copies gain from it, even if the plan would not
        return replace(assignment, transport="multicast")
    return assignment


def _ask_planner(
    found: MeasuredCluster, cluster: Cluster, workload: Workload, outputs: int
) -> Assignment:
    functions = outputs if outputs <= FEW_OUTPUTS * len(cluster.servers) else None
    return replace(found, cluster=cluster).ask_planner(workload, functions)


def _if_it_has_copies(assignment: Assignment) -> Assignment:
    if assignment.plan.computation_load == 1:
        raise NoPlan("the planner found that copies would not pay")
    return assignment


def _speed_ratios(cluster: Cluster) -> tuple[float, float]:
    """Our speeds over that of the benchmark with which the cluster was measured."""
    benchmark = max(speed_alone(cluster, name) or 0 for name in cluster.names) or MAP_SPEED
    return MAP_SPEED / benchmark, REDUCE_SPEED / benchmark


def _fast_still_there(settings: Settings, workers: Sequence[WorkerInfo]) -> Settings:
    """Without `fast`, if one of those workers has gone."""
    there = {worker.name for worker in workers} | {worker.address for worker in workers}
    return settings if there.issuperset(settings.fast_names()) else replace(settings, fast=None)


def _partitions(
    side: int, frame: ShuffleInput, alive: frozenset[str], copies: Mapping[Key, Sequence[str]]
) -> list[HeldPartition]:
    partitions = []
    for number, sources in enumerate(frame.partitions):
        holders = alive
        if sources.files:
            holders &= frame.disks.holders(sources.files)
        for keys in sources.copies.values():
            holders &= set(chain.from_iterable(copies[key] for key in keys))
        size = max(sources.size, SMALLEST_PARTITION)
        partitions.append(HeldPartition(InputPartition(side, number), size, holders))
    return partitions


def _size(partitions: Sequence[Sequence[HeldPartition]]) -> int:
    return sum(partition.size for partition in chain(*partitions))
