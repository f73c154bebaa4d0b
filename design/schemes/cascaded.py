"""Cascaded coded MapReduce (Li, Maddah-Ali, Yu and Avestimehr, arXiv:1604.07086).

There is a batch for each set T of r servers, and a function for each set D of s. The value
v(T, D) is shuffled within S = T ∪ D, and is cut in r parts, one for each member of T to send.
The paper combines the parts over a larger field. XORs reach the same load, but a receiver may
have to combine several messages.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from math import comb
from typing import NamedTuple

from design import limits
from design.display import readable
from design.errors import InputError
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Algebra, Family, Parameter, Quantity, Shape, Totals
from design.schemes.asymmetric import Subset, names_of, without


class _Shuffled(NamedTuple):
    """The values of one batch that are shuffled within one set S."""

    batch: int
    functions: list[int]


def shape(K: int, r: int, s: int) -> Shape:
    for name, value in (("r", r), ("s", s)):
        if value > K:
            raise InputError(f"{name} must be at most K = {K} in the cascaded scheme; got {value}")
    N = comb(K, s)
    if N > limits.MAX_FUNCTIONS or N * s > limits.MAX_SIZE.mappings:
        raise InputError(
            f"the cascaded scheme would have C({K}, {s}) = {readable(N)} functions, with {s} "
            f"reducers each; the limit is {limits.MAX_FUNCTIONS:,} functions, with "
            f"{limits.MAX_SIZE.mappings:,} reducers in all"
        )
    return Shape(K, r, N, reducers=s)


def plan(names: Sequence[str], K: int, r: int, s: int) -> Plan:
    batch_of = {T: batch for batch, T in enumerate(combinations(range(K), r))}
    function_of = {D: function for function, D in enumerate(combinations(range(K), s))}
    reduces: list[list[int]] = [[] for _ in names]
    for D, function in function_of.items():
        for k in D:
            reduces[k].append(function)
    servers = [Server(name, "fast", tuple(reduces[k])) for k, name in enumerate(names)]
    share = Fraction(1, len(batch_of))
    batches = [Batch(share, names_of(T, servers)) for T in batch_of]
    messages: list[Message] = []
    for size in range(max(r + 1, s), min(r + s, K) + 1):
        for S in combinations(range(K), size):
            shuffled = {}
            for T in combinations(S, r):
                functions = [function_of[D] for D in _reducer_sets(S, T, s)]
                shuffled[T] = _Shuffled(batch_of[T], functions)
            messages += _messages(names, S, r, shuffled)
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _reducer_sets(S: Subset, T: Subset, s: int) -> Iterator[Subset]:
    """The sets D with T ∪ D = S. Each is all of S but some members of T."""
    for left_out in combinations(T, len(S) - s):
        yield tuple(sorted(set(S).difference(left_out)))


def _messages(
    names: Sequence[str], S: Subset, r: int, shuffled: dict[Subset, _Shuffled]
) -> Iterator[Message]:
    """Sender k sends, for each set B of r others, an XOR over the sets T = B − j + k with j in B.

    The XORs for the B that contain one fixed server span all the rest, so only those are sent.
    """
    for k in S:
        others = without(S, k)
        receivers = tuple(names[j] for j in others)
        for rest in combinations(others[1:], r - 1):
            B = (others[0], *rest)
            with_k = tuple(sorted((*B, k)))
            parts = []
            for j in B:
                T = without(with_k, j)
                batch, functions = shuffled[T]
                part = T.index(k)
                parts.append([Term(batch, function, part, r) for function in functions])
            for terms in zip(*parts, strict=True):
                yield Message(names[k], receivers, terms)


def count(algebra: Algebra, N: Quantity, K: Quantity, r: Quantity, s: Quantity) -> Totals:
    C = algebra.binomial

    def in_sets_of(n: Quantity) -> Quantity:
        return C(K, n) * n * C(n - 2, r - 1) * C(r, n - s)

    smallest = algebra.max(r + 1, s)
    largest = algebra.min(r + s, K)
    messages = N / C(K, s) * algebra.sum(in_sets_of, smallest, largest)
    return Totals(C(K, r), messages, messages * r, sent=messages / r, values=C(K, r) * N)


PARAMETERS = (Parameter("K"), Parameter("r"), Parameter("s", "Servers that reduce each function"))
SCHEMES = [Family("cascaded", PARAMETERS, shape, plan, count)]
