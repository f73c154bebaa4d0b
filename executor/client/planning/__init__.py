"""Choose a plan for a cluster, and a worker for each of its servers."""
