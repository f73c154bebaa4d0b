"""The asymmetric scheme: a batch for each set of r* fast servers, a message for each r* + 1.

Each slow server maps its own copy of every batch, and sends that copy's messages.
"""

from collections.abc import Callable, Iterator
from itertools import combinations

from design.scheme import Array, Count, Quantity, Scheme

Servers = tuple[int, ...]


def mapper_sets(a: int, r_star: int) -> Iterator[Servers]:
    """The sets A of fast servers that share a batch."""
    return combinations(range(a), r_star)


def receiver_sets(a: int, r_star: int) -> Iterator[Servers]:
    """The sets S of fast servers that share a message."""
    return combinations(range(a), r_star + 1)


def batch_for(receivers: Servers, k: int) -> Servers:
    """The batch from which the message to S serves its member k: S ∖ {k}."""
    return tuple([server for server in receivers if server != k])


def array(a: int, r_star: int) -> Array:
    row = {mappers: number for number, mappers in enumerate(mapper_sets(a, r_star))}
    cliques = [[(row[batch_for(S, k)], k) for k in reversed(S)] for S in receiver_sets(a, r_star)]
    return Array(list(row), cliques)


def count(a: Quantity, r_star: Quantity, binomial: Callable[..., Quantity]) -> Count:
    return Count(rows=binomial(a, r_star), cliques=binomial(a, r_star + 1), clique_size=r_star + 1)


SCHEMES = [Scheme("asymmetric", "slow", lambda a: range(a + 1), array, count)]
