"""Make the expressions of one shuffle, with a plan or without."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import chain, pairwise

from dask.tokenize import tokenize
from msgspec.structs import replace

from design import Plan
from executor import transports
from executor.connect import on_loop
from executor.exchange.protocol import Servers
from executor.frames.client.choice import Chooser, FittedPlan, addresses
from executor.frames.client.inputs import Side
from executor.frames.expressions import Barrier, CodedOutputs, Pin, Replicas, Split
from executor.frames.hook import Expr
from executor.frames.protocol import InputPartition, PlanSpec, Replica, ShuffleSpec
from executor.frames.worker.routing import Routing
from executor.planning.assignment import LINK_SHARE, SLOW_LINK
from executor.planning.programs import proved
from executor.planning.schedule import Schedules, make_schedules, merge_sets, network
from executor.planning.survey import locate
from executor.settings import Settings

#: Seconds that any plan is taken to save, so that none is given up over noise.
LEAST_SAVED = 1.0


def barrier(
    name: str, sides: Sequence[Side], chooser: Chooser, fitted: FittedPlan | None
) -> Barrier:
    """The barrier, on its splits. With no plan, each partition is split once."""
    if fitted:
        assignment = fitted.assignment
        workers = addresses(assignment)
        facts = repr(assignment.plan), workers, assignment.transport, fitted.batches, fitted.copies
        name = str(tokenize(name, facts, repr(chooser.settings)))
        spec = _spec(name, sides, chooser.settings, assignment.link_rate)
        spec = replace(spec, plan=_plan_spec(chooser, fitted, spec.outputs))
    else:
        spec = _spec(name, sides, chooser.settings, link_rate=None)
    splits = []
    for number, side in enumerate(sides):
        if fitted and number in fitted.inputs:
            splits.append(_replicas(spec.token, number, side.routing, fitted))
        else:
            splits.append(Split(side.frame, spec.token, side.routing, number))
    return Barrier(spec.token, spec, *splits)


def outputs(barrier: Barrier, sides: Sequence[Side]) -> list[CodedOutputs]:
    return [CodedOutputs(barrier, barrier.token, side.routing, n) for n, side in enumerate(sides)]


def _spec(
    name: str, sides: Sequence[Side], settings: Settings, link_rate: float | None
) -> ShuffleSpec:
    compress = settings.compress
    if compress is None:
        rate = settings.rate() or link_rate
        compress = rate is not None and rate <= SLOW_LINK
    fast = settings.fast_names()
    return ShuffleSpec(
        token=str(tokenize(name, (fast, compress, settings.patience, settings.dead_after))),
        outputs=sides[0].routing.wanted_outputs,
        wanted=sides[0].routing.wanted,
        fast=fast,
        compress=compress,
        patience=settings.patience,
        dead_after=settings.dead_after,
    )


def _plan_spec(chooser: Chooser, fitted: FittedPlan, outputs: int) -> PlanSpec:
    assignment = fitted.assignment
    plan = assignment.plan
    settings = chooser.settings
    schedules, receiver_sets = _schedules(plan, assignment.transport, settings.proof_timeout)
    found = on_loop(chooser.client, locate(chooser.client, [], settings.dead_after)).workers
    mtu = min(reply.mtu for reply in found.values())
    loads = {server: own.load for server, own in schedules.items()}
    per_function = Fraction(outputs, plan.functions)
    starts = [math.ceil(function * per_function) for function in range(plan.functions + 1)]
    return PlanSpec(
        batches=fitted.batches,
        mappers=[batch.mappers for batch in plan.batches],
        outputs=[range(*ends) for ends in pairwise(starts)],
        reducers=plan.reducers,
        schedules=schedules,
        network=network(settings, assignment.transport, addresses(assignment), receiver_sets, mtu),
        rates=_rates(settings.rate() or assignment.medium_rate, loads),
        rounds=settings.rounds,
        budget=min(reply.budget for reply in found.values()),
        seconds_saved=_seconds_saved(chooser, fitted),
    )


def _rates(rate: float | None, loads: Mapping[str, float]) -> dict[str, float]:
    """Each sender's share of the link is its share of the load, so all finish together."""
    total = sum(loads.values())
    rates = {}
    for server, load in loads.items():
        if rate and load:
            rates[server] = rate * LINK_SHARE * load / total
    return rates


def _seconds_saved(chooser: Chooser, fitted: FittedPlan) -> float:
    """At most: without the plan, every row might cross one shared link."""
    if chooser.plan:
        return math.inf
    size = sum(piece.stop - piece.start for piece in chain(*fitted.batches))
    rate = chooser.settings.rate() or fitted.assignment.link_rate or SLOW_LINK
    return max(size / rate, LEAST_SAVED)


@lru_cache(maxsize=8)  # a loop shuffles again and again by one plan
def _schedules(
    plan: Plan, transport: str, timeout: float | None
) -> tuple[Schedules, list[Servers]]:
    schedules = make_schedules(plan, proved(plan, timeout), range(plan.functions))
    most = transports.find(transport).MOST_SETS
    return schedules, merge_sets([schedules], list(schedules), most) if most else []


def _replicas(token: str, side: int, routing: Routing, fitted: FittedPlan) -> Expr:
    """One for each partition and each of its mappers, and one for each server that has none."""
    frame = fitted.inputs[side]
    workers = addresses(fitted.assignment)
    # For each partition, as a set that keeps its order.
    mappers: list[dict[str, None]] = [{} for _ in frame.partitions]
    for batch, pieces in zip(fitted.assignment.plan.batches, fitted.batches, strict=True):
        own = dict.fromkeys(workers[server] for server in batch.mappers)
        for piece in pieces:
            if piece.partition.side == side:
                mappers[piece.partition.number].update(own)
    replicas = []
    for number, partition in enumerate(frame.partitions):
        files = frame.disks.private_among(partition.files)
        for worker in mappers[number]:
            copies = {}
            for key, keys in partition.copies.items():
                copies[key] = next(copy for copy in keys if worker in fitted.copies[copy])
            replicas.append(Replica(InputPartition(side, number), worker, files, copies))
    for worker in sorted(set(workers.values()).difference(*mappers)):
        replicas.append(Replica(None, worker, {}, {}))
    pin = Pin(f"{token}-{side}", [[replica.worker] for replica in replicas])
    name = frame.frame._name
    return Replicas(token, routing, side, name, frame.subquery, replicas, pin, *frame.broadcasts)
