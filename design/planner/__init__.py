"""The one place that chooses a plan. It answers two questions.

Which plan is quickest for this job on this cluster? Begin at `choice`.

    cluster, workload     the question, as data
    costs, rounds         the seconds that a plan would take
    search, advice        the candidates so far, and the report on them
    uncoded, families, coded, tuning, shares     where candidates come from

Which plan has the least load, for this storage or placement? Begin at `load`.

    problem                          the question, as data
    pools, patterns, cone, codes     plans in which a receiver combines several messages
    bounds, cuts, cut_sets           a load that no plan can beat
    certificate                      the evidence for that, which `verify` checks

Both find XORs by `programme` or `greedy`, and turn them into messages by `lanes`. Throughout, a
server is its number k in the cluster, and a set of servers is the bits of an integer (`sets`).
"""

from typing import TYPE_CHECKING

from design.planner.advice import Advice
from design.planner.choice import Choice, advise, choose, predict
from design.planner.cluster import Cluster, Node, cluster_text, read_cluster, write_cluster
from design.planner.costs import Costs, Prediction
from design.planner.workload import File, Workload

if TYPE_CHECKING:
    from design.planner.load import Optimum, best_shuffle, least_load

__all__ = [
    "Advice",
    "Choice",
    "Cluster",
    "Costs",
    "File",
    "Node",
    "Optimum",
    "Prediction",
    "Workload",
    "advise",
    "best_shuffle",
    "choose",
    "cluster_text",
    "least_load",
    "predict",
    "read_cluster",
    "write_cluster",
]


def __getattr__(name: str) -> object:
    """The least load is imported when it is first used, so that no job waits for it."""
    if name not in ("Optimum", "best_shuffle", "least_load"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from design.planner import load

    return getattr(load, name)
