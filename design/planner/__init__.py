"""The one place that chooses a plan: of least time for a job, or of least load for a storage."""

from design.planner.advice import Advice
from design.planner.choice import Choice, advise, choose, predict
from design.planner.cluster import Cluster, Node, cluster_text, read_cluster, write_cluster
from design.planner.costs import Costs, Prediction
from design.planner.load import Optimum, best_shuffle, least_load
from design.planner.workload import File, Workload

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
