"""The asymmetric placement with no coding: each needed value is sent alone."""

from collections.abc import Callable

from design.scheme import Array, Count, Quantity, Scheme
from design.schemes.asymmetric import mapper_sets


def array(a: int, r_star: int) -> Array:
    rows = list(mapper_sets(a, r_star))
    lacking = (sorted(set(range(a)).difference(mappers)) for mappers in rows)
    return Array(rows, [[(row, k)] for row, servers in enumerate(lacking) for k in servers])


def count(a: Quantity, r_star: Quantity, binomial: Callable[..., Quantity]) -> Count:
    rows = binomial(a, r_star)
    return Count(rows=rows, cliques=rows * (a - r_star), clique_size=1)


SCHEMES = [Scheme("uncoded", "slow", lambda a: range(a + 1), array, count)]
