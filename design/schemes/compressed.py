"""Compressed coded distributed computing (Li, Maddah-Ali and Avestimehr, 2018), for sums.

There is a job for each set of r + 1 servers, and in it a batch for each r of them. Every server
reduces a function of every job. A member of a job lacks one of its batches, and any other server
lacks all of them.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations
from math import comb

from design.errors import InputError
from design.exchange import exchange
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Algebra, Family, Parameter, Quantity, Shape, Totals
from design.schemes.asymmetric import without


def shape(K: int, r: int) -> Shape:
    if r >= K:
        raise InputError(f"r must be below K = {K} in the compressed scheme; got {r}")
    return Shape(K, r, functions=K, jobs=comb(K, r + 1))


def plan(names: Sequence[str], K: int, r: int) -> Plan:
    jobs = list(combinations(range(K), r + 1))
    share = Fraction(1, r + 1)
    batches: list[Batch] = []
    lacked_by = {}  # for a job and a member, the batch that only this member does not map
    for job, J in enumerate(jobs):
        for k in J:
            lacked_by[J, k] = len(batches)
            batches.append(Batch(share, tuple(names[j] for j in without(J, k)), job))
    messages: list[Message] = []
    for J in jobs:
        messages += exchange([names[k] for k in J], [Term(lacked_by[J, k], k) for k in J])
    for S in combinations(range(K), r + 2):
        for x in S:
            members = without(S, x)
            wanted = [Term(lacked_by[without(S, k), x], k) for k in members]
            messages += exchange([names[k] for k in members], wanted)
    servers = (Server(name, "fast", (k,)) for k, name in enumerate(names))
    return Plan(tuple(servers), tuple(batches), tuple(messages), sums=True)


def count(algebra: Algebra, N: Quantity, K: Quantity, r: Quantity) -> Totals:
    jobs = algebra.binomial(K, r + 1)
    # Each job has its own exchange. The sets of r + 2 have one for each job and outsider.
    messages = N / K * jobs * (K - r) * (r + 1)
    return Totals(jobs * (r + 1), messages, messages * r, sent=messages / r, values=jobs * N)


SCHEMES = [Family("compressed", (Parameter("K"), Parameter("r")), shape, plan, count, sums=True)]
