"""Whole input files in batches, for a plan that is told M."""

from fractions import Fraction

from msgspec.structs import replace

from design.parameters import notice
from design.plan import Batch, Message, Plan


def deal_files(plan: Plan, M: int) -> Plan:
    """Round each share to whole files. Batches that get no file are left out."""
    counts = _apportion([batch.share for batch in plan.batches], M)
    shares = {count: Fraction(count, M) for count in set(counts)}
    kept = [number for number, count in enumerate(counts) if count]
    batches = tuple(Batch(shares[counts[i]], plan.batches[i].mappers) for i in kept)
    if len(kept) == len(counts):
        return replace(plan, batches=batches)
    notice(
        f"M = {M} files fill only {len(kept):,} of {len(counts):,} batches; the rest are left out"
    )
    return replace(plan, batches=batches, messages=_restricted(plan, kept))


def _apportion(shares: list[Fraction], M: int) -> list[int]:
    """Largest remainders first. Ties go to adjacent batches: they share messages, so pad less."""
    quota = {share: divmod(share * M, 1) for share in set(shares)}
    counts = [int(quota[share][0]) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: quota[shares[i]][1], reverse=True)
    for i in by_remainder[: M - sum(counts)]:
        counts[i] += 1
    return counts


def _restricted(plan: Plan, kept: list[int]) -> tuple[Message, ...]:
    """The messages with only the kept batches' terms, to those who lack one of them."""
    number = {old: new for new, old in enumerate(kept)}
    messages = []
    for message in plan.messages:
        if terms := [term for term in message.terms if term.batch in number]:
            hold_all = set.intersection(*(set(plan.batches[term.batch].mappers) for term in terms))
            receivers = tuple(name for name in message.receivers if name not in hold_all)
            renumbered = tuple(replace(term, batch=number[term.batch]) for term in terms)
            messages.append(Message(message.sender, receivers, renumbered))
    return tuple(messages)
