"""From parameters to a plan: check the size, have the scheme write it, and round it to files."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice

from msgspec.structs import replace

from design import limits, schemes
from design.display import readable
from design.errors import InputError, notice
from design.parameters import resolve
from design.parse import Number
from design.plan import Batch, Message, Plan
from design.scheme import Family, SchemeInstance
from design.schemes import asymmetric, conventional

#: Only a scheme with few whole r* stays small at a high one, so this many are enough to try.
_MOST_TRIED = 64


def build(
    K: Number | None = None,
    lam: Number | None = None,
    *,
    beta: Number | None = None,
    r_star: Number | None = None,
    r: Number | None = None,
    M: Number | None = None,
    N: Number | None = None,
    scheme: str = "asymmetric",
    **own: Number | Sequence[Number] | None,
) -> Plan:
    """The plan for K servers, of which the share `lam` are fast, M files and N functions.

    Schemes whose slow servers send take `beta` or `r_star`, or choose r* themselves. Schemes in
    which all servers reduce take `r`. Some have arguments of their `own`: `s` for "cascaded", and
    `groups` for "hypercuboid". Numbers may be text: "0.6", "3/5", "60%" or "0,6".

    >>> build(5, 0.6, r_star=2).load
    Fraction(1, 9)
    >>> build(scheme="hypercuboid", groups=[2, 2, 3]).load
    Fraction(3, 11)
    """
    return assemble(resolve(K, lam, beta=beta, r_star=r_star, r=r, M=M, N=N, scheme=scheme, **own))


def assemble(instance: SchemeInstance) -> Plan:
    """The instance's plan, unless it would be too large."""
    if not instance.size.fits():
        raise InputError(
            f"this plan would have {instance.size}; the limit is {limits.MAX_SIZE}; "
            f"{_smaller(instance)}"
        )
    if isinstance(instance.scheme, Family):
        plan = _from_family(instance.scheme, instance)
    elif instance.slow_servers_send:
        plan = asymmetric.plan(instance)
    else:
        plan = conventional.plan(instance)
    plan = replace(plan, scheme=instance.record())
    if instance.M is None:
        return plan
    return _in_whole_files(plan, instance.M)


def _from_family(family: Family, instance: SchemeInstance) -> Plan:
    """The family's own plan, with each function repeated until there are N."""
    _check_functions(instance)
    named = asymmetric.fast_servers(instance.a) + asymmetric.slow_servers(instance.b)
    plan = family.plan([server.name for server in named], **instance.arguments)
    shifts = range(0, instance.functions, instance.shape.functions)
    servers = []
    for server, with_role in zip(plan.servers, named, strict=True):
        reduces: list[int] = []
        for shift in shifts:
            reduces += [function + shift for function in server.reduces]
        servers.append(replace(server, role=with_role.role, reduces=tuple(reduces)))
    messages = []
    for message in plan.messages:
        messages.append(message)
        for shift in shifts[1:]:
            terms = [replace(term, function=term.function + shift) for term in message.terms]
            messages.append(replace(message, terms=tuple(terms)))
    return replace(plan, servers=tuple(servers), messages=tuple(messages))


def _check_functions(instance: SchemeInstance) -> None:
    N = instance.functions
    needed = instance.size.batches * N * instance.shape.reducers
    lacked = int(needed * (1 - instance.r / instance.K))
    if N > limits.MAX_FUNCTIONS or lacked > limits.MAX_SIZE.terms:
        raise InputError(
            f"this plan would have {readable(N)} functions, and its reducers would lack "
            f"{readable(lacked)} values; "
            f"the limits are {limits.MAX_FUNCTIONS:,} and {limits.MAX_SIZE.terms:,}"
        )


def _smaller(instance: SchemeInstance) -> str:
    """Name the plan nearest in computation load that is within the limits."""
    if isinstance(instance.scheme, Family):
        return "use fewer servers or functions, or a lower r"
    fitting = []
    for scheme in schemes.every():
        if scheme.senders != instance.scheme.senders:
            continue
        for r_star in islice(scheme.levels(instance.reducers), _MOST_TRIED):
            other = dataclasses.replace(instance, scheme=scheme, r_star=Fraction(r_star))
            if r_star < instance.reducers and other.size.fits():
                fitting.append(other)
    if not fitting:
        return "use fewer servers or functions"
    best = min(fitting, key=lambda other: (abs(other.r_star - instance.r_star), other.size))
    return (
        f'`scheme="{best.scheme.name}", {best.scheme.r_star_argument}={best.r_star}` would have '
        f"{best.size.batches:,} batches and {best.size.messages:,} messages, with L = {best.load}"
    )


def _in_whole_files(plan: Plan, M: int) -> Plan:
    """Round each share to whole files. Batches that get no file are left out."""
    counts = _apportion([batch.share for batch in plan.batches], M)
    share_of = {count: Fraction(count, M) for count in set(counts)}
    batches: list[Batch] = []
    new_number = {}
    for number, count in enumerate(counts):
        if count:
            new_number[number] = len(batches)
            batches.append(Batch(share_of[count], plan.batches[number].mappers))
    if len(batches) == len(counts):
        return replace(plan, batches=tuple(batches))
    notice(
        f"M = {M} files fill only {len(batches):,} of {len(counts):,} batches; "
        "the rest are left out"
    )
    return replace(plan, batches=tuple(batches), messages=_restricted(plan, new_number))


def _apportion(shares: list[Fraction], M: int) -> list[int]:
    """Largest remainders first. Ties go to adjacent batches: they share messages, so pad less."""
    whole = {}
    remainder = {}
    for share in set(shares):
        whole[share], remainder[share] = divmod(share * M, 1)
    counts = [whole[share] for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: remainder[shares[i]], reverse=True)
    for i in by_remainder[: M - sum(counts)]:
        counts[i] += 1
    return counts


def _restricted(plan: Plan, new_number: dict[int, int]) -> tuple[Message, ...]:
    """The messages with only the renumbered batches' terms, to those who lack one of them."""
    messages = []
    for message in plan.messages:
        terms = []
        hold_all = set(message.receivers)
        for term in message.terms:
            if term.batch in new_number:
                terms.append(replace(term, batch=new_number[term.batch]))
                hold_all.intersection_update(plan.batches[term.batch].mappers)
        if terms:
            receivers = tuple(name for name in message.receivers if name not in hold_all)
            messages.append(Message(message.sender, receivers, tuple(terms)))
    return tuple(messages)
