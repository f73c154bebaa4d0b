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

from design import limits
from design.errors import InputError
from design.exact import readable
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Algebra, Family, Parameter, Quantity, Shape, Totals

Servers = tuple[int, ...]
_Numbers = dict[Servers, int]
# For each set T, as bits: its batch, and the functions whose values are shuffled within S.
_Values = dict[int, tuple[int, list[int]]]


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
    mappers, reducers = list(combinations(range(K), r)), list(combinations(range(K), s))
    reduces: list[list[int]] = [[] for _ in names]
    for function, D in enumerate(reducers):
        for k in D:
            reduces[k].append(function)
    servers = (Server(name, "fast", tuple(own)) for name, own in zip(names, reduces, strict=True))
    share = Fraction(1, len(mappers))
    batches = (Batch(share, tuple(names[k] for k in T)) for T in mappers)
    numbers = [{each: n for n, each in enumerate(sets)} for sets in (mappers, reducers)]
    messages: list[Message] = []
    for size in range(max(r + 1, s), min(r + s, K) + 1):
        for S in combinations(range(K), size):
            messages += _messages(names, S, r, _values(S, r, s, *numbers))
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _bits(servers: Servers) -> int:
    return sum(1 << k for k in servers)


def _values(S: Servers, r: int, s: int, batch: _Numbers, function: _Numbers) -> _Values:
    """The values with T ∪ D = S. Their D is all of S but some members of T."""
    values = {}
    for T in combinations(S, r):
        reducers = (set(S).difference(out) for out in combinations(T, len(S) - s))
        values[_bits(T)] = batch[T], [function[tuple(sorted(D))] for D in reducers]
    return values


def _messages(names: Sequence[str], S: Servers, r: int, values: _Values) -> Iterator[Message]:
    """Sender k sends, for each set B of r others, an XOR over the sets T = B − j + k with j in B.

    The XORs for the B that contain one fixed server span all the rest, so only those are sent.
    """
    for k in S:
        fixed, *rest = others = [j for j in S if j != k]
        receivers = tuple(names[j] for j in others)
        for chosen in combinations(rest, r - 1):
            with_k, parts = _bits((k, fixed, *chosen)), []
            for j in (fixed, *chosen):
                T = with_k - (1 << j)
                batch, functions = values[T]
                place = (T & ((1 << k) - 1)).bit_count()  # of k in T
                parts.append([Term(batch, function, place, r) for function in functions])
            for terms in zip(*parts, strict=True):
                yield Message(names[k], receivers, terms)


def count(algebra: Algebra, N: Quantity, K: Quantity, r: Quantity, s: Quantity) -> Totals:
    C = algebra.binomial

    def in_sets_of(n: Quantity) -> Quantity:
        return C(K, n) * n * C(n - 2, r - 1) * C(r, n - s)

    sizes = algebra.max(r + 1, s), algebra.min(r + s, K)
    messages = N / C(K, s) * algebra.sum(in_sets_of, *sizes)
    return Totals(C(K, r), messages, messages * r, sent=messages / r, values=C(K, r) * N)


PARAMETERS = (Parameter("K"), Parameter("r"), Parameter("s", "Servers that reduce each function"))
SCHEMES = [Family("cascaded", PARAMETERS, shape, plan, count)]
