"""A cluster on one machine, with a limited network and workers that can be slowed. Needs no root.

The experiment, the benchmarks and the tests all use it.
"""
