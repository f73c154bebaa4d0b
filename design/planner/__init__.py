"""The planner. It answers two questions, which `commands` put on the command line.

Which plan is quickest for this job on this cluster? Begin at `choice`.

    workload             the input, and where it lies
    usage, costs         what a plan asks of each server, and how many seconds that takes
    search               the best candidate so far, and the time that is left to look
    uncoded              candidates with no XOR, by rule of thumb
    tuning               better candidates, by linear programmes

Which plan has the least load, for this storage or placement? Begin at `optimum`.

    bounds, nested_cuts  a load that no plan can beat, and its certificate
    pools, patterns      plans in which a receiver combines several messages
    chart                load against storage

Both use these:

    cluster              the servers and their network
    placement, bitsets   who maps and reduces what, with a set of servers as the bits of an integer
    built_in             the built-in schemes, fitted to the cluster
    one_shot, greedy     which values to XOR: the best choice, or a quick one for any size
    messages             from that choice to a plan's messages
    linear               linear programmes, solved in floats or exactly
    reports              what is shown of the result

Throughout, k is a server's number, and `counts` says how many functions each server reduces.
"""

from typing import TYPE_CHECKING

from design.planner.choice import Choice, advise, choose, predict
from design.planner.cluster import Cluster, Node, cluster_text, read_cluster, write_cluster
from design.planner.costs import Costs, Prediction
from design.planner.reports import Advice
from design.planner.workload import File, Workload

if TYPE_CHECKING:
    from design.planner.optimum import Optimum, best_shuffle, least_load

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
    from design.planner import optimum

    return getattr(optimum, name)
