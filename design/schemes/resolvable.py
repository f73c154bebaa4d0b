"""Resolvable designs: q^(k−1) batches for n = kq reducers, where subsets need C(n, k).

A column is a (position, symbol) pair, and a word of length k over Z_q names one column in each
position. The words that sum to 0 are the rows. Every other word is a clique: its column at a
position lacks the one row that differs from the word only there.
"""

from collections.abc import Iterable
from itertools import product

from design.scheme import Array, Binomial, Count, Quantity, Scheme

Word = tuple[int, ...]


def summing_to_zero(words: Iterable[Word], q: int) -> dict[Word, int]:
    """Those words, each with its number among them."""
    numbers: dict[Word, int] = {}
    for word in words:
        if sum(word) % q == 0:
            numbers[word] = len(numbers)
    return numbers


def corrected(word: Word, position: int, q: int) -> Word:
    """The word that sums to 0, and is the same at every other position."""
    symbol = (word[position] - sum(word)) % q
    return (*word[:position], symbol, *word[position + 1 :])


def array(n: int, k: int) -> Array:
    q = n // k
    words = list(product(range(q), repeat=k))
    row_of = summing_to_zero(words, q)
    rows = []
    cliques = []
    for word in words:
        columns = [position * q + symbol for position, symbol in enumerate(word)]
        if word in row_of:
            rows.append(columns)
        else:
            lacked = [row_of[corrected(word, position, q)] for position in range(k)]
            cliques.append(list(zip(lacked, columns, strict=True)))
    return Array(rows, cliques)


def count(n: Quantity, k: Quantity, _: Binomial) -> Count:
    q = n / k
    return Count(rows=q ** (k - 1), cliques=q ** (k - 1) * (q - 1), clique_size=k)


def _divisors(n: int, least: int) -> list[int]:
    return [k for k in range(least, n + 1) if n % k == 0]


SCHEMES = [
    Scheme("resolvable", "slow", lambda a: _divisors(a, 1), array, count),
    # A clique of one has nobody in it to send.
    Scheme("resolvable", "peers", lambda K: _divisors(K, 2), array, count),
]
