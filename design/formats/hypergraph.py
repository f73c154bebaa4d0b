"""The placement as a bipartite graph: each batch is a hyperedge over its mappers."""

from typing import TYPE_CHECKING

from design.plan import Plan

if TYPE_CHECKING:
    import networkx


def placement(plan: Plan) -> "networkx.Graph":
    """The graph in which a server is joined to each batch that it maps.

    A server's node is its name, with `bipartite=0`, `role` and `reduces`. A batch's node is its
    number, with `bipartite=1` and `share`.
    """
    import networkx

    graph = networkx.Graph()
    for server in plan.servers:
        graph.add_node(server.name, bipartite=0, role=server.role, reduces=server.reduces)
    for number, batch in enumerate(plan.batches):
        graph.add_node(number, bipartite=1, share=batch.share)
    graph.add_edges_from(
        (name, number) for number, batch in enumerate(plan.batches) for name in batch.mappers
    )
    return graph
