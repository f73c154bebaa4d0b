"""Resolvable designs: q^(r* − 1) batches for n = r*·q reducers, where subsets need C(n, r*).

A column is a (position, symbol) pair, and a word of length r* over Z_q names one column in each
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


def array(n: int, r_star: int) -> Array:
    q = n // r_star
    words = list(product(range(q), repeat=r_star))
    row_of = summing_to_zero(words, q)
    rows = []
    cliques = []
    for word in words:
        columns = [position * q + symbol for position, symbol in enumerate(word)]
        if word in row_of:
            rows.append(columns)
        else:
            lacked = [row_of[corrected(word, position, q)] for position in range(r_star)]
            cliques.append(list(zip(lacked, columns, strict=True)))
    return Array(rows, cliques)


def count(n: Quantity, r_star: Quantity, _: Binomial) -> Count:
    q = n / r_star
    return Count(rows=q ** (r_star - 1), cliques=q ** (r_star - 1) * (q - 1), clique_size=r_star)


def _divisors(n: int, least: int) -> list[int]:
    return [r_star for r_star in range(least, n + 1) if n % r_star == 0]


SCHEMES = [
    Scheme("resolvable", "slow", lambda a: _divisors(a, 1), array, count),
    # A clique of one has nobody in it to send.
    Scheme("resolvable", "peers", lambda K: _divisors(K, 2), array, count),
]
