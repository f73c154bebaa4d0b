"""Put copies of a frame's partitions on the workers that will map them.

That is a shuffle too. Each partition is its own output, and a plan that is made for the purpose
sends it to all the workers that are to keep it.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain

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
from executor.frames.client.choice import Chooser, FittedPlan, addresses
from executor.frames.client.fitting import SMALLEST_PARTITION, HeldPartition, cut
from executor.frames.client.inputs import Disks, NoPlan, ShuffleInput, Side
from executor.frames.client.query import Rewriter
from executor.frames.expressions import FramePlacement, PlacedFrame
from executor.frames.protocol import PIN, InputPartition, PartitionPiece
from executor.frames.worker import tasks
from executor.frames.worker.routing import Routing
from executor.planning.assignment import Assignment
from executor.planning.workers import WorkerInfo
from executor.report import Report

Keepers = tuple[str, ...]  # the addresses of the workers that keep one partition


def place(chooser: Chooser, given: dd.DataFrame) -> tuple[dd.DataFrame, Report]:
    client = chooser.client
    rewriter = Rewriter(chooser, None, given.expr)
    frame = client.persist(hook.new_collection(rewriter.finished(rewriter.replaced())))
    keys = list(frame.expr.operand("keys"))
    partitions = _held(client, frame, keys)
    sizes = [held.size for held in partitions]
    try:
        assignment = on_loop(client, chooser.for_placing(sum(sizes), len(partitions)))
    except NoPlan as why:
        return frame, reports.without_figures("none", str(why), load=Fraction(0))
    keepers = _keepers(partitions, assignment)
    persisted = frame.expr.operand("layer")
    one_copy = _placed(frame, persisted, [[key] for key in keys], sizes, assignment)
    routing = Routing("whole", pd.DataFrame({"pickle": []}), len(partitions), keep_index=False)
    name = secrets.token_hex(16)
    fitted = _delivery(chooser, assignment, one_copy, partitions, keepers)
    barrier = building.barrier(name, [Side(one_copy, routing, one_copy)], chooser, fitted)
    heard: list[Report] = []
    expected = reports.Expectation(heard.append, "direct", "", fitted.assignment)
    reports.expect(client, barrier.token, expected)
    (locations,) = client.get(barrier, barrier.__dask_keys__(), sync=False)
    try:
        origin = tasks.CopyOrigin(locations.result(), routing, dumps(given))
        copies = _make_copies(client, name, origin, keys, keepers)
    finally:
        locations.release()
    futures = {future.key: future for future in chain(*copies)}
    copy_keys = [[future.key for future in some] for some in copies]
    return hook.new_collection(_placed(frame, futures, copy_keys, sizes, assignment)), heard[-1]


def _placed(
    frame: dd.DataFrame,
    futures: Mapping[Key, Future[object]],
    copies: Sequence[Sequence[Key]],
    sizes: Sequence[int],
    assignment: Assignment,
) -> PlacedFrame:
    # Ordinary queries use one copy of each partition, and these are spread over the workers.
    used = [some[number % len(some)] for number, some in enumerate(copies)]
    placement = FramePlacement(assignment.plan, addresses(assignment), sizes, copies)
    return PlacedFrame(futures, frame.expr._meta, frame.divisions, used, "placed", placement)


def _held(client: Client, frame: dd.DataFrame, keys: Sequence[Key]) -> list[HeldPartition]:
    """Where each partition of a persisted frame is, once it is computed."""
    while True:
        await_all(futures_of(frame))
        who_has = client.who_has(futures_of(frame))
        sizes = client.nbytes(keys, summary=False)
        if all(map(who_has.get, keys)):  # or a worker has died since
            break
    partitions = []
    for number, key in enumerate(keys):
        size = max(sizes[key], SMALLEST_PARTITION)
        partitions.append(HeldPartition(InputPartition(0, number), size, frozenset(who_has[key])))
    return partitions


def await_all(futures: Sequence[Future[object]]) -> None:
    """Wait for them all, and raise the error of the first that has one."""
    wait(futures)
    for future in futures:
        if future.status == "error":
            future.result()


def _keepers(partitions: Sequence[HeldPartition], assignment: Assignment) -> list[Keepers]:
    """A partition is kept whole by the mappers of every batch that has a piece of it."""
    keepers: list[set[str]] = [set() for _ in partitions]
    plan = assignment.plan
    for batch, pieces in zip(plan.batches, cut(partitions, plan), strict=True):
        mappers = [assignment.workers[name].address for name in batch.mappers]
        for piece in pieces:
            keepers[piece.partition.number].update(mappers)
    return [tuple(sorted(some)) for some in keepers]


def _delivery(
    chooser: Chooser,
    assignment: Assignment,
    frame: PlacedFrame,
    partitions: Sequence[HeldPartition],
    keepers: Sequence[Keepers],
) -> FittedPlan:
    """Each worker's partitions are a batch, and each partition's keepers reduce one function."""
    by_sender: dict[str, list[PartitionPiece]] = defaultdict(list)
    for held, its_keepers in zip(partitions, keepers, strict=True):
        sender = min(held.holders.intersection(its_keepers) or held.holders)
        by_sender[sender].append(PartitionPiece(held.name, 0, held.size, held.size))
    plan = _delivery_plan(by_sender, keepers)
    members = {worker.address: worker for worker in on_loop(chooser.client, chooser.workers())}
    workers = {}
    for server in plan.servers:  # each is named by its worker's address
        workers[server.name] = members.get(server.name) or WorkerInfo(server.name, server.name)
    why = f"placing {sum(map(len, keepers)) / len(keepers):.3g} copies; {assignment.why}"
    delivery = replace(assignment, plan=plan, workers=workers, why=why, predicted_seconds=None)
    keys = frame.operand("keys")
    where = {key: sorted(held.holders) for key, held in zip(keys, partitions, strict=True)}
    inputs = {0: ShuffleInput(frame, Disks(), [])}
    return FittedPlan(delivery, list(by_sender.values()), where, inputs)


def _delivery_plan(
    by_sender: Mapping[str, Sequence[PartitionPiece]], keepers: Sequence[Keepers]
) -> Plan:
    total = sum(piece.whole for piece in chain(*by_sender.values()))
    batches = []
    for sender, pieces in by_sender.items():
        batches.append(Batch(Fraction(sum(piece.whole for piece in pieces), total), (sender,)))
    servers = []
    for name in sorted({*by_sender}.union(*keepers)):
        functions = tuple(number for number in range(len(keepers)) if name in keepers[number])
        servers.append(Server(name, "fast", functions))
    messages = []
    for batch, sender in enumerate(by_sender):
        for function, its_keepers in enumerate(keepers):
            if receivers := tuple(name for name in its_keepers if name != sender):
                messages.append(Message(sender, receivers, (Term(batch, function),)))
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _make_copies(
    client: Client,
    name: str,
    origin: tasks.CopyOrigin,
    keys: Sequence[Key],
    keepers: Sequence[Keepers],
) -> list[list[Future[object]]]:
    pin = f"{PIN}-{name}"
    pins = [[worker] for worker in chain(*keepers)]
    graph: dict[Key, Task] = {pin: Task(pin, tasks.pin, pins, origin)}
    copies = []
    for partition, its_keepers in enumerate(keepers):
        first = len(graph) - 1
        own = [(f"coded-copy-{name}", first + number) for number in range(len(its_keepers))]
        copies.append(own)
        others = [keys[partition], *own]
        for key in own:
            graph[key] = Task(key, tasks.make_copy, TaskRef(pin), partition, others)
    futures: list[list[Future[object]]] = client.get(graph, copies, sync=False)
    await_all(list(chain(*futures)))
    return futures
