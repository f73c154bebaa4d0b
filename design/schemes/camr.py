"""Coded aggregated MapReduce (Konstantinidis and Ramamoorthy, arXiv:1901.07418), for sums.

It has the compressed scheme's load with q^r jobs, where that needs C(K, r + 1). The K = kq servers,
with k = r + 1, are (position, symbol) pairs, and a word of length k over Z_q names one in each
position. The words that sum to 0 are the jobs, which their servers own. A job has a batch for
each position, mapped by all its owners but the one there.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import product

from design.errors import InputError
from design.exchange import exchange
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Algebra, Family, Parameter, Quantity, Shape, Totals
from design.schemes.resolvable import Word, corrected, summing_to_zero


def shape(K: int, r: int) -> Shape:
    if K % (r + 1):
        valid = ", ".join(str(k - 1) for k in range(2, K + 1) if K % k == 0) or "none"
        raise InputError(
            f"r + 1 must divide K = {K} in the camr scheme (valid r: {valid}); got r = {r}"
        )
    return Shape(K, r, functions=K, jobs=(K // (r + 1)) ** r)


def plan(names: Sequence[str], K: int, r: int) -> Plan:
    k = r + 1
    q = K // k
    words = list(product(range(q), repeat=k))
    jobs = summing_to_zero(words, q)
    share = Fraction(1, k)
    batches: list[Batch] = []
    for word, job in jobs.items():
        owners = [names[i * q + a] for i, a in enumerate(word)]
        batches += [Batch(share, (*owners[:i], *owners[i + 1 :]), job) for i in range(k)]
    messages = (*_exchanges(names, words, jobs, q), *_partial_sums(names, jobs, q))
    servers = (Server(name, "fast", (function,)) for function, name in enumerate(names))
    return Plan(tuple(servers), tuple(batches), messages, sums=True)


def _exchanges(
    names: Sequence[str], words: list[Word], jobs: dict[Word, int], q: int
) -> Iterator[Message]:
    """A word's server at position i gets batch i of the job that equals the word elsewhere."""
    for word in words:
        wanted = []
        for i, a in enumerate(word):
            job = jobs[corrected(word, i, q)]
            wanted.append(Term(job * len(word) + i, i * q + a))
        yield from exchange([names[term.function] for term in wanted], wanted)


def _partial_sums(names: Sequence[str], jobs: dict[Word, int], q: int) -> Iterator[Message]:
    """An owner sends each other server of its position the sum over the batches that it maps."""
    for word, job in jobs.items():
        for i, a in enumerate(word):
            first, *rest = (job * len(word) + j for j in range(len(word)) if j != i)
            owner = i * q + a
            for other in range(i * q, i * q + q):
                if other != owner:
                    summed = Term(first, other, plus=tuple(rest))
                    yield Message(names[owner], (names[other],), (summed,))


def count(_: Algebra, N: Quantity, K: Quantity, r: Quantity) -> Totals:
    k = r + 1
    q = K / k
    jobs = q**r
    h = N / K
    # Messages for each job.
    coded = k * q
    summed = k * (q - 1)
    messages = h * jobs * (coded + summed)
    sent = h * jobs * (coded / r + summed)
    return Totals(jobs * k, messages, messages * r, sent, values=jobs * N)


SCHEMES = [Family("camr", (Parameter("K"), Parameter("r")), shape, plan, count, sums=True)]
