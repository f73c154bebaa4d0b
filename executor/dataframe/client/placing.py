"""Put copies of a frame's partitions on the workers that will map them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Client, futures_of

from design import Batch, Message, Plan, Server, Term
from executor.connect import on_loop
from executor.dataframe import hook, scheduler
from executor.dataframe.client import query, reports
from executor.dataframe.client.choice import Chooser
from executor.dataframe.client.fitting import Site, cut
from executor.dataframe.client.running import Cut
from executor.dataframe.client.sites import SMALLEST
from executor.dataframe.expressions import Placed
from executor.dataframe.protocol import Placement
from executor.dataframe.worker import questions
from executor.dataframe.worker.copies import Deliver, HeldReader, make_copy
from executor.errors import RunFailed
from executor.files.client.api import execute
from executor.files.client.graph import finished
from executor.files.client.report import Report
from executor.files.client.state import Submission, new_name
from executor.io.source import Piece, Source
from executor.planning.assignment import Assignment
from executor.planning.cluster import scheduler_of
from executor.waiting import together

Keepers = tuple[str, ...]  # the addresses of the workers that keep one partition


def place(chooser: Chooser, frame: Any) -> tuple[Any, Report]:
    source, disks = query.physical(chooser, frame.expr)
    frame = chooser.client.persist(hook.new_collection(query.finished(source, disks, fuse=True)))
    return chooser.despite_losses(partial(_copy, chooser, frame))


def _copy(chooser: Chooser, frame: Any) -> tuple[Any, Report]:
    client, run = chooser.client, new_name()
    keys, sites = _held(client, frame)
    chosen = chooser.for_placing(sites)
    if chooser.plan is None and chosen.plan.computation_load == 1:
        return frame, reports.unmoved(f"copies would not pay; {chosen.why}")
    workers = {server: worker.address for server, worker in chosen.workers.items()}
    keepers = _keepers(sites, chosen.plan, workers)
    name = f"coded-placed-{run}"
    token = client.submit(bool, key=name)
    try:
        report = _deliver(chooser, chosen, run, dict(zip(sites, keys, strict=True)), keepers)
        copies = _make_copies(chooser, run, keepers)
    finally:
        client.run(questions.end_run, run, on_error="ignore")
    client.register_plugin(scheduler.PlacementPlugin(name, [f.key for c in copies for f in c]))
    names = [tuple(future.key for future in some) for some in copies]
    placement = Placement(name, chosen.plan, workers, [site.size for site in sites], names)
    # Ordinary queries use one copy of each partition, and these are spread over the workers.
    used = [some[number % len(some)] for number, some in enumerate(copies)]
    layer = {future.key: future for future in [token, *used]}
    described = frame.expr._meta, frame.divisions, [future.key for future in used], "placed"
    return hook.new_collection(Placed(layer, *described, placement)), report


def _held(client: Client, frame: Any) -> tuple[list[Key], list[Site]]:
    """The key of each partition of a persisted frame, and where it is once it is computed."""
    on_loop(client, together(map(finished, futures_of(frame))))
    keys = list(frame.expr.operand("keys"))
    who_has, sizes = client.who_has(futures_of(frame)), client.nbytes(keys, summary=False)
    if not all(map(who_has.get, keys)):
        raise RunFailed("a worker died with part of the frame")
    return keys, [
        Site(str(number), max(sizes[key], SMALLEST), frozenset(who_has[key]))
        for number, key in enumerate(keys)
    ]


def _keepers(sites: Sequence[Site], plan: Plan, workers: Mapping[str, str]) -> list[Keepers]:
    """A partition is kept whole by the mappers of every batch that has a piece of it."""
    keepers: list[set[str]] = [set() for _ in sites]
    for batch, pieces in zip(plan.batches, cut(sites, plan), strict=True):
        for piece in pieces:
            keepers[int(piece.name)].update(workers[name] for name in batch.mappers)
    return [tuple(sorted(some)) for some in keepers]


def _deliver(
    chooser: Chooser,
    chosen: Assignment,
    run: str,
    keys: Mapping[Site, Key],
    keepers: Sequence[Keepers],
) -> Report:
    members = {worker.address: worker for worker in chooser.workers()}
    groups = {group: function for function, group in enumerate(dict.fromkeys(keepers))}
    held: dict[str, list[Piece]] = defaultdict(list)
    for site, group in zip(keys, keepers, strict=True):
        sender = min(site.holders.intersection(group) or site.holders)
        held[sender].append(Piece(site.name, site.size, 0, site.size))
    plan = _delivery_plan(held, list(groups))
    reader = HeldReader({site.name: key for site, key in keys.items()})
    source = Source(reader, dict(enumerate(map(tuple, held.values()))))
    job = Deliver(run, [groups[group] for group in keepers])
    submission = Submission(new_name(), job, Cut(source), chooser.settings, every_reducer=True)
    if not members.keys() >= {server.name for server in plan.servers}:
        raise RunFailed("a worker that holds part of the frame has died, or is paused")
    workers = {server.name: members[server.name] for server in plan.servers}
    why = f"placing {sum(map(len, keepers)) / len(keepers):.3g} copies; {chosen.why}"
    delivery = Assignment(
        plan, workers, chosen.transport, link_rate=chosen.link_rate, why=why, pace=chosen.pace
    )
    return reports.of_job(execute(submission, delivery, chooser.client), False, why)


def _delivery_plan(held: Mapping[str, Sequence[Piece]], groups: Sequence[Keepers]) -> Plan:
    """Each worker's partitions are a batch, and each set of keepers reduces one function."""
    sizes = [sum(piece.size for piece in pieces) for pieces in held.values()]
    batches = [Batch(Fraction(n, sum(sizes)), (w,)) for w, n in zip(held, sizes, strict=True)]
    servers = [
        Server(name, "fast", tuple(f for f, group in enumerate(groups) if name in group))
        for name in sorted({*held}.union(*groups))
    ]
    messages = [
        Message(sender, receivers, (Term(batch, function),))
        for batch, sender in enumerate(held)
        for function, group in enumerate(groups)
        if (receivers := tuple(name for name in group if name != sender))
    ]
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _make_copies(chooser: Chooser, run: str, keepers: Sequence[Keepers]) -> list[list[Any]]:
    client, copies = chooser.client, []
    for partition, group in enumerate(keepers):
        # Strings, since Dask would take a tuple among a task's arguments for a dependency.
        keys = [f"coded-copy-{run}-{partition}-{n}" for n in range(len(group))]
        make = partial(make_copy, run, partition, keys)
        pins = zip(keys, group, strict=True)
        copies.append([client.submit(make, key=key, workers=[at]) for key, at in pins])
    futures = [future for some in copies for future in some]
    chooser.wait_for(futures, set().union(*keepers))
    # Unpinned, a copy whose worker dies is made again elsewhere.
    on_loop(client, scheduler_of(client).set_restrictions(worker={f.key: () for f in futures}))
    return copies
