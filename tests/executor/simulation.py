"""Run a plan's nodes in one process, handing bundles over directly."""

from executor.client.schedule import schedule
from executor.io.inputs import Files
from executor.io.readers import file_reader
from executor.transports.base import by_receiver
from executor.worker.node import Node
from executor.worker.store import Store
from verify import prove


def nodes_of(plan, job, folder, rounds=1, budget=1 << 30, encoding="utf-8"):
    source = Files([str(folder)], file_reader(job.record_size, encoding)).cut(plan)
    shape = len(plan.batches), plan.functions, rounds
    if job.sample_bytes:
        share = min(1, job.sample_bytes / max(source.size, 1))
        sampler = Node("sampler", job, source, Store(0), *shape)
        job = job.prepare(sampler.sample(source.batches, share), plan.functions)
    return {
        server.name: Node(
            server.name, job, source.held_by(server.name, plan), Store(budget), *shape
        )
        for server in plan.servers
    }


def shuffle(plan, nodes, rounds, attempt=0, tamper=lambda bundles: None):
    """Run these rounds, less what reducers hold. Returns the bytes of the messages."""
    proof, sent = prove(plan), 0
    reducers = {f: server.name for server in plan.servers for f in server.reduces}
    for server in plan.servers:
        nodes[server.name].store.reopen(server.reduces)
    for round in rounds:
        held = {v for s in plan.servers for v in nodes[s.name].store.inventory().get(round, ())}
        duties, encoded = schedule(plan, proof, held), {}
        for name, own in duties.items():
            nodes[name].map(round, own.wanted)
            encoded[name] = nodes[name].encode(round, own, reducers)
            tamper(encoded[name].bundles)
            sent += sum(map(len, encoded[name].bundles.values()))
        for name, own in duties.items():
            for senders, steps in own.steps.items():
                parcels = [
                    (encoded[s].manifests[name], by_receiver(encoded[s].bundles)[name])
                    for s in senders
                ]
                nodes[name].decode(attempt, round, steps, parcels)
        for name in duties:
            nodes[name].store.finish(round)
    return sent


def reduce(plan, nodes):
    reducers = {f: server.name for server in plan.servers for f in server.reduces}
    results = [result for f in sorted(reducers) for result in nodes[reducers[f]].reduce(f, None)]
    for node in nodes.values():
        node.close()
    return results


def simulate(plan, job, folder, rounds=1, **options):
    nodes = nodes_of(plan, job, folder, rounds, **options)
    shuffle(plan, nodes, range(rounds))
    return reduce(plan, nodes)
