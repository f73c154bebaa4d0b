"""Moved to `executor.lab.cluster`."""

from pathlib import Path

from executor.lab.cluster import Cluster, dask_cluster, environment

ROOT = Path(__file__).parents[2]
__all__ = ["ROOT", "Cluster", "dask_cluster", "environment"]
