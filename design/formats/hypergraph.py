"""The placement as a bipartite graph: each batch is a hyperedge over its mappers."""

from typing import TYPE_CHECKING

from design.plan import Plan

if TYPE_CHECKING:
    import networkx


def placement(plan: Plan) -> "networkx.Graph":
    """The graph in which a server is joined to each batch that it maps.

    A server's node is its name, with `bipartite=0`, `role`, `reduces` and any `rack`. A batch's
    node is its number, with `bipartite=1`, `share` and, in a plan with sums, `job`.
    """
    import networkx

    graph = networkx.Graph()
    for server in plan.servers:
        rack = {"rack": server.rack} if server.rack else {}
        graph.add_node(server.name, bipartite=0, role=server.role, reduces=server.reduces, **rack)
    for number, batch in enumerate(plan.batches):
        job = {"job": batch.job} if plan.sums else {}
        graph.add_node(number, bipartite=1, share=batch.share, **job)
    graph.add_edges_from(
        (name, number) for number, batch in enumerate(plan.batches) for name in batch.mappers
    )
    return graph
