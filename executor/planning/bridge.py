"""Put a job or a shuffle to the planner, for a cluster as it was measured."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from design.planner import Choice, Cluster
from executor.planning.assignment import Assignment
from executor.planning.cluster import named
from executor.planning.description import Description


def assignment(found: Description, choice: Choice) -> Assignment:
    """The planner's choice, on the workers that it was made for."""
    return Assignment(
        choice.plan,
        found.workers,
        choice.transport,
        link_rate=found.link_rate([server.name for server in choice.plan.servers]),
        predicted=choice.predicted.seconds,
        why=choice.why,
        pace=found.pace(choice.transport),
        outlook=choice.predicted,
    )


def with_reducers(found: Description, fast: Sequence[str]) -> Cluster:
    """The cluster in which only the workers named as fast reduce, if any are named."""
    if not fast:
        return found.cluster
    reducers = {worker.name for worker in named(list(found.workers.values()), fast, "`fast`")}
    nodes = []
    for node in found.cluster.servers:
        nodes.append(node if node.name in reducers else replace(node, reduces=Fraction()))
    return replace(found.cluster, servers=tuple(nodes))
