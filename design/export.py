"""The placement for other tools: as a networkx graph, as GraphML, and as HIF for hypergraphs."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from design import display
from design.errors import InputError
from design.fileio import StrPath, replacing
from design.plan import Plan, planfile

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
        graph.add_node(server.name, bipartite=0, role=server.role, reduces=server.reduces)
        if server.rack:
            graph.nodes[server.name]["rack"] = server.rack
    for number, batch in enumerate(plan.batches):
        graph.add_node(number, bipartite=1, share=batch.share)
        if plan.sums:
            graph.nodes[number]["job"] = batch.job
        for name in batch.mappers:
            graph.add_edge(name, number)
    return graph


def _plain_placement(plan: Plan) -> "networkx.Graph":
    """The placement with only text and numbers for attributes."""
    graph = placement(plan)
    files = plan.files
    for node, data in graph.nodes(data=True):
        if data["bipartite"]:
            data.update(share=str(data["share"]), weight=float(data["share"]))
            if files:
                data["files"] = display.span(files[node])
        else:
            data["reduces"] = " ".join(map(str, data["reduces"]))
    return graph


def write_graphml(plan: Plan, path: StrPath) -> None:
    """The bipartite graph. Servers keep their names, and batches are b0, b1, …"""
    import networkx

    # All GraphML ids are text, so a batch's must not be a server's name.
    prefix = "b"
    while any(re.fullmatch(rf"{prefix}\d+", server.name) for server in plan.servers):
        prefix += "_"
    ids = {number: f"{prefix}{number}" for number in range(len(plan.batches))}
    graph = networkx.relabel_nodes(_plain_placement(plan), ids)
    with replacing(path) as file:
        networkx.write_graphml(graph, file, named_key_ids=True)


def write_hif(plan: Plan, path: StrPath) -> None:
    """The hypergraph in which servers are nodes, and each batch is an edge over its mappers."""
    graph = _plain_placement(plan)
    batches = range(len(plan.batches))

    def attributes(node: str | int) -> dict[str, object]:
        return {key: value for key, value in graph.nodes[node].items() if key != "bipartite"}

    incidences = []
    for batch in batches:
        incidences += [{"edge": batch, "node": name} for name in graph[batch]]
    document = {
        "network-type": "undirected",
        "metadata": {"description": plan.summary},
        "nodes": [{"node": s.name, "attrs": attributes(s.name)} for s in plan.servers],
        "edges": [{"edge": batch, "attrs": attributes(batch)} for batch in batches],
        "incidences": incidences,
    }
    with replacing(path) as file:
        file.write(msgspec.json.encode(document) + b"\n")


WRITERS: dict[str, Callable[[Plan, StrPath], None]] = {
    "graphml": write_graphml,
    "hif": write_hif,
    "plan": planfile.save,
}


def format_of(path: str) -> str:
    """The format that a name such as k5.graphml, k5.hif.json or k5.plan.json asks for."""
    ending = path.lower().removesuffix(".json").rpartition(".")[2]
    if ending not in WRITERS:
        raise InputError(
            f"cannot tell the format of {path}: end it in .graphml, .hif.json or .plan.json, "
            "or give `format`"
        )
    return ending
