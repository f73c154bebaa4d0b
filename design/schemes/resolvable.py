"""Resolvable designs: q^(k−1) batches for n = kq reducers, where subsets need C(n, k).

A column is a (position, symbol) pair, and a word of length k over Z_q names one column in each
position. The words that sum to 0 are the rows. Every other word is a clique: its column at a
position lacks the one row that differs from the word only there.
"""

from collections.abc import Callable
from itertools import product

from design.scheme import Array, Count, Quantity, Scheme


def array(n: int, k: int) -> Array:
    q = n // k
    words = list(product(range(q), repeat=k))
    row = {word: i for i, word in enumerate(word for word in words if sum(word) % q == 0)}
    cliques = [
        [(row[*word[:p], (x - excess) % q, *word[p + 1 :]], p * q + x) for p, x in enumerate(word)]
        for word in words
        if (excess := sum(word) % q)
    ]
    return Array([[p * q + x for p, x in enumerate(word)] for word in row], cliques)


def count(n: Quantity, k: Quantity, _: Callable[..., Quantity]) -> Count:
    q = n / k
    return Count(rows=q ** (k - 1), cliques=q ** (k - 1) * (q - 1), clique_size=k)


def _divisors(n: int, least: int) -> list[int]:
    return [k for k in range(least, n + 1) if n % k == 0]


SCHEMES = [
    Scheme("resolvable", "slow", lambda a: _divisors(a, 1), array, count),
    # A clique of one has nobody in it to send.
    Scheme("resolvable", "peers", lambda K: _divisors(K, 2), array, count),
]
