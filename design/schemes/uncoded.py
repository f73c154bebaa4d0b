"""The asymmetric placement with no coding: each needed value is sent alone."""

from itertools import combinations

from design.scheme import Array, Binomial, Count, Quantity, Scheme


def array(a: int, r_star: int) -> Array:
    rows = list(combinations(range(a), r_star))
    cliques = []
    for row, A in enumerate(rows):
        for k in sorted(set(range(a)).difference(A)):
            cliques.append([(row, k)])
    return Array(rows, cliques)


def count(a: Quantity, r_star: Quantity, binomial: Binomial) -> Count:
    rows = binomial(a, r_star)
    return Count(rows=rows, cliques=rows * (a - r_star), clique_size=1)


SCHEMES = [Scheme("uncoded", "slow", lambda a: range(a + 1), array, count)]
