"""Whole input files in batches, for a plan that is told M."""

from fractions import Fraction
from itertools import accumulate, pairwise

from design import exact, limits
from design.errors import InputError
from design.parameters import notice
from design.plan import Batch, Message, Plan, Term


def deal_files(plan: Plan, M: int) -> Plan:
    """Round each share to whole files. Batches that get no file are left out."""
    counts = _apportion([batch.share for batch in plan.batches], M)
    shares = {count: Fraction(count, M) for count in set(counts)}
    kept = [number for number, count in enumerate(counts) if count]
    batches = tuple(Batch(shares[counts[i]], plan.batches[i].mappers) for i in kept)
    if len(kept) == len(counts):
        return Plan(plan.servers, batches, plan.messages, plan.scheme)
    notice(
        f"M = {M} files fill only {len(kept):,} of {len(counts):,} batches; the rest are left out"
    )
    return Plan(plan.servers, batches, _restricted(plan, kept), plan.scheme)


def _apportion(shares: list[Fraction], M: int) -> list[int]:
    """Largest remainders first. Ties go to neighbours, which share messages and so padding."""
    quota = {share: divmod(share * M, 1) for share in set(shares)}
    counts = [int(quota[share][0]) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: quota[shares[i]][1], reverse=True)
    for i in by_remainder[: M - sum(counts)]:
        counts[i] += 1
    return counts


def _restricted(plan: Plan, kept: list[int]) -> tuple[Message, ...]:
    number = {old: new for new, old in enumerate(kept)}
    reducer = {function: server.name for server in plan.servers for function in server.reduces}
    messages = []
    for message in plan.messages:
        terms = tuple(
            Term(number[t.batch], t.function, t.part, t.parts)
            for t in message.terms
            if t.batch in number
        )
        if terms:
            messages.append(
                Message(message.sender, tuple(reducer[t.function] for t in terms), terms)
            )
    return tuple(messages)


def batch_files(plan: Plan) -> list[range] | None:
    """The files of each batch, numbered from 0, if the plan was built for a number of files."""
    try:
        M = exact.whole((plan.scheme or {}).get("M"), "M", limits.MAX_FILES)
    except InputError:
        return None
    counts = [divmod(batch.share.numerator * M, batch.share.denominator) for batch in plan.batches]
    if any(rest for _, rest in counts):
        return None
    ends = accumulate((count for count, _ in counts), initial=0)
    return [range(start, stop) for start, stop in pairwise(ends)]
