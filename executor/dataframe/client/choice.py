"""Choose how a shuffle runs: by a placed frame's plan, the user's, the planner's, or not coded."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from distributed import Client, Future

from design import Plan
from executor.connect import on_loop
from executor.dataframe.client import planning, sites
from executor.dataframe.client.fitting import Site, cut, fit
from executor.dataframe.client.planning import Costs
from executor.dataframe.client.sites import Disks, Order, Sites
from executor.errors import RunFailed
from executor.files.client.graph import finished
from executor.io.source import Pieces
from executor.planning.assignment import Assignment
from executor.planning.cluster import Member, named, scheduler_of
from executor.planning.workers import running
from executor.settings import Settings
from executor.waiting import first, together

T = TypeVar("T")

#: Jobs that lost workers may end, as Dask gives up on a task whose workers keep dying.
MOST_LOSSES = 3


class Choice(NamedTuple):
    assignment: Assignment
    #: The pieces of partitions in each batch.
    batches: Sequence[Pieces]


@dataclass(frozen=True)
class Chooser:
    client: Client
    plan: Plan | None
    settings: Settings
    #: Whether a random step works, and a step's error keeps its type, as in Dask.
    like_dask: bool
    _fitted: dict[Hashable, Assignment] = field(default_factory=dict, init=False)

    def check(self) -> None:
        """At first the cluster must suit the options. Workers that go later are done without."""
        size = len(self.plan.servers) if self.plan else 0
        able, paused = on_loop(self.client, running(self.client, size))
        named([*able, *paused], self.settings.fast_names(), "`fast`")

    def workers(self) -> list[Member]:
        return on_loop(self.client, running(self.client, 1))[0]

    def despite_losses(self, work: Callable[[], T]) -> T:
        """Begin again, and so plan again, if the work fails and a worker has gone."""
        for _ in range(MOST_LOSSES):
            before = set(self.workers())
            try:
                return work()
            except RunFailed:
                if before.issubset(self.workers()):
                    raise
        return work()

    def wait_for(self, futures: Sequence[Future[Any]], workers: Collection[str]) -> None:
        """Tasks that are pinned to these workers would wait for ever if one of them died."""

        async def a_death() -> None:
            while (await scheduler_of(self.client).ncores()).keys() >= {*workers}:
                await asyncio.sleep(0.5)
            raise RunFailed("a worker died")

        waits: list[Awaitable[object]] = [together(map(finished, futures)), a_death()]
        on_loop(self.client, first(*waits))

    def _settings(self) -> Settings:
        """Without `fast`, if one of those workers has gone."""
        there = {name for worker in self.workers() for name in (worker.name, worker.address)}
        is_whole = there.issuperset(self.settings.fast_names())
        return self.settings if is_whole else replace(self.settings, fast=None)

    def default_outputs(self) -> int:
        """It does not depend on the data, so that two frames line up."""
        if self.plan:
            return self.plan.functions
        return len(self.settings.fast_names() or self.workers())

    def disks(self, paths: Collection[str]) -> Disks:
        return on_loop(self.client, sites.survey(self.client, paths))

    def locate(self, order: Order, disks: Disks | None = None) -> Sites:
        return on_loop(self.client, sites.locate(self.client, order, disks))

    def objection(self, order: Order, disks: Disks) -> str | None:
        """Why the shuffle should not be coded, as far as can be told before anything runs."""
        located = self.locate(order, disks)
        if not all(site.holders for site in chain(*located)):
            return "no one worker has all the data for one of its partitions"
        if self._fixed(order, located):
            return None
        if any(partition.remote for partition in order.partitions):
            return "its files are remote, so each replica would fetch them over the network"
        if all(partition.recipe.embedded and not partition.files for partition in order.partitions):
            return "its data is in the graph, so each replica would have to be sent there"
        if planning.total(located) < planning.SMALL:
            return "it is too small to repay a plan"
        chosen = self._planned(order, *planning.scaled(located, [planning.HOPEFUL] * len(located)))
        return chosen.why if chosen.plan.computation_load == 1 else None

    def choose(
        self, order: Order, located: Sites, sample: Callable[[Sites], list[Costs]]
    ) -> Choice:
        """`sample` measures each input's costs."""
        for site in chain(*located):
            if not site.holders:
                raise RunFailed(f"no worker has the data for {site.name} any longer")
        if fixed := self._fixed(order, located):
            return fixed
        scaled, speed = planning.scaled(located, sample(located))
        chosen = self._planned(order, scaled, speed)
        batches = fit(scaled, chosen.plan, _addresses(chosen))
        assert batches, "the planner maps a partition only where it is held"
        return Choice(chosen, batches)

    def once(self, order: Order, located: Sites, why: str) -> Choice:
        """A plan in which one worker computes each partition."""
        chosen = self._planned(order, located, 1 / planning.IN_MEMORY.seconds, once=True)
        return Choice(replace(chosen, why=why), cut(list(chain(*located)), chosen.plan))

    def for_placing(self, held: Sequence[Site]) -> Assignment:
        size = planning.total([held])
        if self.plan and len(self.workers()) >= len(self.plan.servers):
            return self._assigned(self.plan, None, size, "the plan was given")
        return on_loop(
            self.client, planning.placement(self.client, self._settings(), size, len(held))
        )

    def _fixed(self, order: Order, located: Sites) -> Choice | None:
        for chosen in self._candidates(order, planning.total(located)):
            if batches := fit(located, chosen.plan, _addresses(chosen)):
                return Choice(chosen, batches)
        return None

    def _candidates(self, order: Order, size: int) -> Iterator[Assignment]:
        """The given plan comes before a placed frame's, unless they are the same."""
        alive = {worker.address for worker in self.workers()}
        used = {one.token: one for partition in order.partitions for one, _ in partition.placed}
        whole = [one for one in used.values() if alive.issuperset(one.workers.values())]
        is_placed = any(one.plan == self.plan for one in whole)
        if self.plan and not is_placed and len(alive) >= len(self.plan.servers):
            yield self._assigned(self.plan, None, size, "the plan was given")
        for one in sorted(whole, key=lambda one: one.plan != self.plan):
            yield self._assigned(one.plan, one.workers, size, "the frame is placed for this plan")

    def _assigned(
        self, plan: Plan, workers: Mapping[str, str] | None, size: int, why: str
    ) -> Assignment:
        key = plan, tuple((workers or {}).items()), tuple(self.workers()), size < planning.SMALL
        if key not in self._fitted:
            fitting = planning.given(self.client, self._settings(), plan, workers, size)
            self._fitted[key] = on_loop(self.client, fitting)
        return replace(self._fitted[key], why=why)

    def _planned(
        self, order: Order, located: Sites, speed: float, once: bool = False
    ) -> Assignment:
        choosing = planning.best(self.client, self._settings(), located, speed, order.outputs, once)
        chosen = on_loop(self.client, choosing)
        unused = "the given plan does not fit the data or the workers; " * bool(self.plan)
        return replace(chosen, why=f"{unused}{chosen.why}")


def _addresses(chosen: Assignment) -> dict[str, str]:
    return {server: worker.address for server, worker in chosen.workers.items()}
