"""Moved to `executor.lab.network`."""

from executor.lab.network import Network, closed_network, unavailable

__all__ = ["Network", "closed_network", "unavailable"]
