"""Put copies of a frame's partitions on the workers that will map them.

That is a shuffle too. Each partition is its own output, and a plan sends it to all its keepers.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import dask.dataframe as dd
import pandas as pd
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, futures_of, wait
from distributed.protocol.pickle import dumps

from design import Batch, Message, Plan, Server, Term
from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import building, reports
from executor.frames.client.building import Side
from executor.frames.client.choice import Chooser, PlannedRows, addresses
from executor.frames.client.disks import Disks
from executor.frames.client.fitting import SMALLEST, Site, cut
from executor.frames.client.query import Rewriter
from executor.frames.client.replicas import NotReplicable, Replicable
from executor.frames.expressions import FramePlacement, PlacedFrame
from executor.frames.protocol import GATE, PartitionPiece
from executor.frames.worker import tasks
from executor.frames.worker.copies import Origin, make_copy
from executor.frames.worker.routing import Routing
from executor.planning.assignment import Assignment
from executor.planning.workers import Member
from executor.report import Report

Keepers = tuple[str, ...]  # the addresses of the workers that keep one partition


def place(chooser: Chooser, given: dd.DataFrame) -> tuple[dd.DataFrame, Report]:
    client = chooser.client
    query = hook.new_collection(Rewriter(chooser, None, given.expr).replaced())
    frame = client.persist(query)
    keys = list(frame.expr.operand("keys"))
    sites = _held(client, frame, keys)
    sizes = [site.size for site in sites]
    try:
        chosen = on_loop(client, chooser.for_placing(sum(sizes), len(sites)))
    except NotReplicable as why:
        return frame, reports.unmoved(str(why))
    keepers = _keepers(sites, chosen)
    routing = Routing("whole", pd.DataFrame({"pickle": []}), len(sites), keep_index=False)
    held = _placed(frame, frame.expr.operand("layer"), [[key] for key in keys], sizes, chosen)
    choice = _delivery(chooser, chosen, sites, keys, keepers)
    name = secrets.token_hex(16)
    sides = [Side(held, routing)]
    replicable = {0: Replicable(held, Disks(), [])}
    barrier = building.planned(name, sides, len(sites), chooser, choice, replicable)
    made: list[Report] = []
    reports.expect(
        client, barrier.token, reports.Expectation("direct", "", choice.assignment), made.append
    )
    (delivered,) = client.get(barrier, barrier.__dask_keys__(), sync=False)
    try:
        origin = Origin(delivered.result(), routing, dumps(given))
        copies = _make_copies(client, name, origin, keys, keepers)
    finally:
        delivered.release()
    futures = {future.key: future for some in copies for future in some}
    names = [[future.key for future in some] for some in copies]
    return hook.new_collection(_placed(frame, futures, names, sizes, chosen)), made[-1]


def _placed(
    frame: dd.DataFrame,
    futures: Mapping[Key, Future[object]],
    copies: Sequence[Sequence[Key]],
    sizes: Sequence[int],
    chosen: Assignment,
) -> PlacedFrame:
    # Ordinary queries use one copy of each partition, and these are spread over the workers.
    used = [some[number % len(some)] for number, some in enumerate(copies)]
    placement = FramePlacement(chosen.plan, addresses(chosen), sizes, copies)
    return PlacedFrame(futures, frame.expr._meta, frame.divisions, used, "placed", placement)


def _held(client: Client, frame: dd.DataFrame, keys: Sequence[Key]) -> list[Site]:
    """Where each partition of a persisted frame is, once it is computed."""
    while True:
        await_all(futures_of(frame))
        who_has = client.who_has(futures_of(frame))
        sizes = client.nbytes(keys, summary=False)
        if all(map(who_has.get, keys)):  # or a worker has died since
            return [
                Site((0, number), max(sizes[key], SMALLEST), frozenset(who_has[key]))
                for number, key in enumerate(keys)
            ]


def await_all(futures: Sequence[Future[object]]) -> None:
    """Raise what the first to fail raised."""
    wait(futures)
    for future in futures:
        if future.status == "error":
            future.result()


def _keepers(sites: Sequence[Site], chosen: Assignment) -> list[Keepers]:
    """A partition is kept whole by the mappers of every batch that has a piece of it."""
    keepers: list[set[str]] = [set() for _ in sites]
    for batch, pieces in zip(chosen.plan.batches, cut(sites, chosen.plan), strict=True):
        for (_, partition), *_ in pieces:
            keepers[partition].update(chosen.workers[name].address for name in batch.mappers)
    return [tuple(sorted(some)) for some in keepers]


def _delivery(
    chooser: Chooser,
    chosen: Assignment,
    sites: Sequence[Site],
    keys: Sequence[Key],
    keepers: Sequence[Keepers],
) -> PlannedRows:
    """Each worker's partitions are a batch, and each partition's keepers reduce one function."""
    held: dict[str, list[PartitionPiece]] = defaultdict(list)
    for site, group in zip(sites, keepers, strict=True):
        sender = min(site.holders.intersection(group) or site.holders)
        held[sender].append(PartitionPiece(site.source, 0, site.size, site.size))
    plan = _delivery_plan(held, keepers)
    members = {worker.address: worker for worker in on_loop(chooser.client, chooser.workers())}
    workers = {s.name: members.get(s.name) or Member(s.name, s.name) for s in plan.servers}
    why = f"placing {sum(map(len, keepers)) / len(keepers):.3g} copies; {chosen.why}"
    delivery = replace(chosen, plan=plan, workers=workers, why=why, predicted=None)
    where = {key: sorted(site.holders) for key, site in zip(keys, sites, strict=True)}
    return PlannedRows(delivery, list(held.values()), where)


def _delivery_plan(
    held: Mapping[str, Sequence[PartitionPiece]], keepers: Sequence[Keepers]
) -> Plan:
    total = sum(piece.whole for pieces in held.values() for piece in pieces)
    batches = []
    for sender, pieces in held.items():
        batches.append(Batch(Fraction(sum(piece.whole for piece in pieces), total), (sender,)))
    servers = []
    for name in sorted({*held}.union(*keepers)):
        functions = tuple(number for number, group in enumerate(keepers) if name in group)
        servers.append(Server(name, "fast", functions))
    messages = []
    for batch, sender in enumerate(held):
        for function, group in enumerate(keepers):
            if receivers := tuple(name for name in group if name != sender):
                messages.append(Message(sender, receivers, (Term(batch, function),)))
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _make_copies(
    client: Client, name: str, origin: Origin, keys: Sequence[Key], keepers: Sequence[Keepers]
) -> list[list[Future[object]]]:
    gate = f"{GATE}-{name}"
    pins = [[worker] for group in keepers for worker in group]
    graph: dict[Key, Task] = {gate: Task(gate, tasks.pin, pins, origin)}
    copies = []
    for partition, group in enumerate(keepers):
        first = len(graph) - 1
        copies.append([(f"coded-copy-{name}", first + number) for number in range(len(group))])
        for key in copies[-1]:
            others = [keys[partition], *copies[-1]]
            graph[key] = Task(key, make_copy, TaskRef(gate), partition, others)
    futures: list[list[Future[object]]] = client.get(graph, copies, sync=False)
    await_all([future for some in futures for future in some])
    return futures
