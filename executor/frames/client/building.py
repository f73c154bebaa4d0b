"""Make the steps of one shuffle, with a plan or without."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from dask.tokenize import tokenize
from msgspec.structs import replace

from design import Plan
from executor import transports
from executor.connect import on_loop
from executor.exchange.protocol import Servers
from executor.frames.client.choice import Chooser, PlannedRows, addresses
from executor.frames.client.replicas import Replicable
from executor.frames.expressions import Barrier, CodedOutputs, Gate, Replica, Replicas, Split
from executor.frames.hook import Expr
from executor.frames.protocol import Coding, Spec
from executor.frames.worker.routing import Routing
from executor.planning.assignment import LINK_SHARE, SLOW_LINK, Assignment
from executor.planning.programs import proved
from executor.planning.schedule import Schedule, merge_sets, network, schedule
from executor.planning.survey import locate
from executor.settings import Settings

#: Seconds. No plan is given up for less, which may be noise.
LEAST_WORTH = 1.0


class Side(NamedTuple):
    frame: Expr
    routing: Routing


def direct(name: str, sides: Sequence[Side], outputs: int, settings: Settings) -> Barrier:
    """Each partition is split once. `name` stands for the sides and their routing."""
    spec = _spec(name, sides, outputs, settings, None)
    splits = (Split(side.frame, spec.token, side.routing, n) for n, side in enumerate(sides))
    return Barrier(spec.token, spec, *splits)


def planned(
    name: str,
    sides: Sequence[Side],
    outputs: int,
    chooser: Chooser,
    choice: PlannedRows,
    replicable: Mapping[int, Replicable],
) -> Barrier:
    """The sides that are not replicable are split once all the same."""
    chosen = choice.assignment
    facts = repr(chosen.plan), addresses(chosen), chosen.transport, choice.batches, choice.copies
    name = str(tokenize(name, facts, repr(chooser.settings)))
    spec = _spec(name, sides, outputs, chooser.settings, chosen)
    spec = replace(spec, coding=_coding(chooser, choice, outputs))
    splits = []
    for number, side in enumerate(sides):
        if number in replicable:
            splits.append(_replicas(spec.token, number, side.routing, replicable[number], choice))
        else:
            splits.append(Split(side.frame, spec.token, side.routing, number))
    return Barrier(spec.token, spec, *splits)


def outputs(barrier: Barrier, sides: Sequence[Side]) -> list[CodedOutputs]:
    return [CodedOutputs(barrier, barrier.token, side.routing, n) for n, side in enumerate(sides)]


def _spec(
    name: str, sides: Sequence[Side], outputs: int, settings: Settings, chosen: Assignment | None
) -> Spec:
    compress = settings.compress
    if compress is None:
        rate = settings.rate() or (chosen.link_rate if chosen else None)
        compress = rate is not None and rate <= SLOW_LINK
    fast = settings.fast_names()
    options = fast, compress, settings.patience, settings.dead_after
    return Spec(str(tokenize(name, options)), outputs, sides[0].routing.wanted, *options)


def _coding(chooser: Chooser, choice: PlannedRows, outputs: int) -> Coding:
    chosen = choice.assignment
    plan = chosen.plan
    settings = chooser.settings
    duties, receiver_sets = _duties(plan, chosen.transport, settings.proof_timeout)
    found = on_loop(chooser.client, locate(chooser.client, [], settings.dead_after)).workers
    mtu = min(findings.mtu for findings in found.values())
    loads = {server: own.load for server, own in duties.items()}
    firsts = [-(-function * outputs // plan.functions) for function in range(plan.functions + 1)]
    return Coding(
        batches=choice.batches,
        mappers=[batch.mappers for batch in plan.batches],
        outputs=[range(*ends) for ends in pairwise(firsts)],
        reducers=plan.reducers,
        duties=duties,
        network=network(settings, chosen.transport, addresses(chosen), receiver_sets, mtu),
        rates=_rates(settings.rate() or chosen.pace, loads),
        rounds=settings.rounds,
        budget=min(findings.budget for findings in found.values()),
        worth=_worth(chooser, choice),
    )


def _rates(rate: float | None, loads: Mapping[str, float]) -> dict[str, float | None]:
    """Each sender's share of the link is its share of the load, so all finish together."""
    total = sum(loads.values())
    return {
        server: rate * LINK_SHARE * load / total if rate and load else None
        for server, load in loads.items()
    }


def _worth(chooser: Chooser, choice: PlannedRows) -> float:
    """At worst, every row crosses one shared link."""
    if chooser.plan:
        return math.inf
    size = sum(piece.stop - piece.start for piece in chain(*choice.batches))
    rate = chooser.settings.rate() or choice.assignment.link_rate or SLOW_LINK
    return max(size / rate, LEAST_WORTH)


@lru_cache(maxsize=8)  # a loop shuffles again and again by one plan
def _duties(plan: Plan, transport: str, timeout: float | None) -> tuple[Schedule, list[Servers]]:
    duties = schedule(plan, proved(plan, timeout), range(plan.functions))
    most = transports.find(transport).MOST_SETS
    return duties, merge_sets([duties], list(duties), most) if most else []


def _replicas(
    token: str, side: int, routing: Routing, frame: Replicable, choice: PlannedRows
) -> Expr:
    """One for each partition and each of its mappers, and one for each server that has none."""
    workers = addresses(choice.assignment)
    mappers: list[dict[str, None]] = [{} for _ in frame.partitions]
    for batch, pieces in zip(choice.assignment.plan.batches, choice.batches, strict=True):
        for (own_side, number), *_ in pieces:
            if own_side == side:
                mappers[number].update(dict.fromkeys(workers[server] for server in batch.mappers))
    replicas = []
    for number, partition in enumerate(frame.partitions):
        files = frame.disks.private_among(partition.files)
        for worker in mappers[number]:
            copies = {}
            for key, keys in partition.copies.items():
                copies[key] = next(copy for copy in keys if worker in choice.copies[copy])
            replicas.append(Replica(number, worker, files, copies))
    for worker in sorted(set(workers.values()).difference(*mappers)):
        replicas.append(Replica(None, worker, {}, {}))
    gate = Gate(f"{token}-{side}", [[replica.worker] for replica in replicas])
    name = frame.frame._name
    return Replicas(token, routing, side, name, frame.recipes, replicas, gate, *frame.tables)
