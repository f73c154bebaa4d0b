"""Run a plan's nodes in one process, handing bundles over directly."""

import pickle

from executor.exchange import buffers
from executor.exchange.coding import Coder
from executor.exchange.counters import Counters
from executor.exchange.protocol import as_key_range
from executor.exchange.store import ShuffleStore, WorkerStore
from executor.files.protocol import Work, WorkDivision
from executor.files.worker.server import ServerState
from executor.io.inputs import Files
from executor.jobs.shipping import Samples, find_job, pack
from executor.planning.programs import proved
from executor.planning.schedule import make_schedules, merge_sets
from executor.transports import by_receiver


def server_state(name, work, budget):
    return ServerState(name, work, ShuffleStore(WorkerStore(budget)), Counters(), reporter=None)


def nodes_of(plan, job, folder, rounds=1, budget=1 << 30, encoding="utf-8", waves=1):
    job = find_job(job)
    source = Files([str(folder)], job.reader(encoding)).cut(plan)
    jobs, cut = (
        [batch.job for batch in plan.batches],
        (1, 1, rounds) if plan.sums else (rounds, waves),
    )
    division = WorkDivision(plan.functions, jobs, plan.sums, *cut)
    if job.code.sample_bytes:
        share = min(1, job.code.sample_bytes / max(source.size, 1))
        sampler = server_state("sampler", Work(pack(job, ()), source, division), 0)
        summary = sampler.sample(source.batches, share).summary
        job = job.prepared(Samples([pickle.loads(summary)] if summary else [], plan.functions))
        sampler.close()
    packed = pack(job, ())
    return {
        name: server_state(name, Work(packed, source.held_by(name, plan, {}), division), budget)
        for name in plan.mapped
    }


def shuffle(
    plan, nodes, rounds, functions=None, most_sets=None, tamper=lambda bundles: None, compress=False
):
    """Run these rounds, less what reducers hold. Returns the bytes of the messages."""
    programs, functions, sent = proved(plan, None), functions or range(plan.functions), 0
    for server in plan.servers:
        nodes[server.name].held.reopen([functions[f] for f in server.reduces])
    for round in rounds:
        held = {name: nodes[name].held.inventory().get(round, ()) for name in plan.mapped}
        schedules = make_schedules(plan, programs, functions, held if any(held.values()) else None)
        if most_sets:
            assert len(merge_sets([schedules], list(schedules), most_sets)) <= most_sets
        coders = {name: Coder(nodes[name], round, own, compress) for name, own in schedules.items()}
        for name, own in schedules.items():
            nodes[name].map(round, own.wanted)
        for hop in range(max(len(own.hops) for own in schedules.values())):
            active = [name for name, own in schedules.items() if hop < len(own.hops)]
            for encoded in [coders[name].encode(hop) for name in active]:
                tamper(encoded.bundles)
                sent += sum(map(len, encoded.bundles.values()))
                bundles = by_receiver(encoded.bundles)
                for name, header in encoded.headers.items():
                    nodes[name].compare(header.replica_digests)
                    coders[name].receive(header, buffers.join(bundles.get(name, [])))
            for name in active:
                coders[name].decode(hop)
        for name in schedules:
            nodes[name].held.finish(round)
    return sent


def reduce(plan, nodes, functions=None):
    """The results, on which all of a function's reducers must agree."""
    functions, results = functions or range(plan.functions), []
    for f in sorted(range(plan.functions), key=lambda f: as_key_range(functions[f])):
        first, *others = (
            [r for wave in range(node.division.waves) for r in node.reduce(functions[f], wave)]
            for node in map(nodes.get, plan.reducers[f])
        )
        assert all(repr(other) == repr(first) for other in others)
        results += first
    for node in nodes.values():
        node.close()
    return results


def simulate(plan, job, folder, rounds=1, most_sets=None, compress=False, **options):
    nodes = nodes_of(plan, job, folder, rounds, **options)
    shuffle(
        plan,
        nodes,
        range(next(iter(nodes.values())).division.all_rounds),
        most_sets=most_sets,
        compress=compress,
    )
    return reduce(plan, nodes)
