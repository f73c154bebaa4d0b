"""From a setting to its plan."""

import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice

from msgspec.structs import replace

from design import limits, schemes
from design.errors import InputError
from design.exact import Number, readable
from design.exchange import exchange
from design.parameters import notice, resolve
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Array, Cell
from design.setting import AnySetting, FamilySetting, Record, Setting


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


def assemble(setting: AnySetting) -> Plan:
    """The setting's plan, unless it would be too large."""
    if not setting.size.fits():
        raise InputError(
            f"this plan would have {setting.size}; the limit is {limits.MAX_SIZE}; "
            f"{_smaller(setting)}"
        )
    fast = [Server(f"f{k + 1}", "fast") for k in range(setting.a)]
    servers = fast + [Server(f"s{k + 1}", "slow") for k in range(setting.b)]
    if isinstance(setting, Setting):
        plan = _from_arrays(setting, _with_functions(servers, setting))
    else:
        plan = _from_family(setting, servers)
    plan = replace(plan, scheme=Record(setting))
    return plan if setting.M is None else _in_whole_files(plan, setting.M)


def _from_family(setting: FamilySetting, blank: Sequence[Server]) -> Plan:
    """The family's own plan, with each function repeated until there are N."""
    N, most = setting.functions, limits.MAX_SIZE.terms
    if N > limits.MAX_FUNCTIONS or setting.lacked > most:
        raise InputError(
            f"this plan would have {readable(N)} functions, and its reducers would lack "
            f"{readable(setting.lacked)} values; "
            f"the limits are {limits.MAX_FUNCTIONS:,} and {most:,}"
        )
    plan = setting.scheme.plan([server.name for server in blank], **setting.arguments)
    shifts = range(0, N, setting.shape.functions)
    servers = []
    for server, named in zip(plan.servers, blank, strict=True):
        reduces = tuple(function + shift for shift in shifts for function in server.reduces)
        servers.append(replace(server, role=named.role, reduces=reduces))
    messages = (_shifted(message, shift) for message in plan.messages for shift in shifts)
    return replace(plan, servers=tuple(servers), messages=tuple(messages))


def _shifted(message: Message, shift: int) -> Message:
    if not shift:
        return message
    terms = [replace(term, function=term.function + shift) for term in message.terms]
    return replace(message, terms=tuple(terms))


def _from_arrays(setting: Setting, servers: tuple[Server, ...]) -> Plan:
    reducers = servers[: setting.reducers]
    senders: list[tuple[str, ...]] = [(s.name,) for s in servers[setting.reducers :]] or [()]
    batches: list[Batch] = []
    messages: list[Message] = []
    for level, weight in setting.mix.items():
        array = setting.scheme.array(len(reducers), level)
        share = weight / (len(senders) * len(array.rows))
        mappers = [tuple(reducers[k].name for k in row) for row in array.rows]
        groups = list(_groups(array, reducers))
        for sender in senders:
            # Terms share these integers, which would otherwise be a third of a plan's memory.
            numbers = list(range(len(batches), len(batches) + len(mappers)))
            messages += _messages(groups, sender, numbers)
            batches += [Batch(share, names + sender) for names in mappers]
    return Plan(servers, tuple(batches), tuple(messages))


def _with_functions(servers: Sequence[Server], setting: Setting) -> tuple[Server, ...]:
    """Deal the functions evenly to the reducers, which come first."""
    h, extra = divmod(setting.functions, setting.reducers)
    functions = iter(range(setting.functions))
    return tuple(
        replace(server, reduces=tuple(islice(functions, h + (k < extra))))
        for k, server in enumerate(servers)
    )


# One XOR of a clique: its receivers, the (row, function) that each wants, and the members that
# want nothing, because they have fewer functions than the rest.
_Group = tuple[tuple[str, ...], list[Cell], tuple[str, ...]]


def _groups(array: Array, reducers: Sequence[Server]) -> Iterator[_Group]:
    for clique in array.cliques:
        members = [(row, reducers[k]) for row, k in clique]
        for j in range(max(len(server.reduces) for _, server in members)):
            yield (
                tuple([server.name for _, server in members if j < len(server.reduces)]),
                [(row, server.reduces[j]) for row, server in members if j < len(server.reduces)],
                tuple([server.name for _, server in members if j >= len(server.reduces)]),
            )


def _messages(groups: list[_Group], sender: tuple[str, ...], batch: list[int]) -> Iterator[Message]:
    for receivers, wanted, idle in groups:
        terms = tuple([Term(batch[row], function) for row, function in wanted])
        # A member that wants nothing holds every term, as a slow server does.
        if holders := sender or idle:
            yield Message(holders[0], receivers, terms)
        else:
            yield from exchange(receivers, terms)


def _smaller(setting: AnySetting) -> str:
    """Name the plan nearest in computation load that is within the limits."""
    if isinstance(setting, FamilySetting):
        return "use fewer servers or functions, or a lower r"
    # Only a scheme with few levels stays small at a high one, so the first 64 are enough to try.
    options = [
        dataclasses.replace(setting, scheme=scheme, level=Fraction(level))
        for scheme in schemes.every()
        if scheme.senders == setting.scheme.senders
        for level in islice(scheme.levels(setting.reducers), 64)
        if level < setting.reducers
    ]
    fitting = [option for option in options if option.size.fits()]
    if not fitting:
        return "use fewer servers or functions"
    best = min(fitting, key=lambda option: (abs(option.level - setting.level), option.size))
    return (
        f'`scheme="{best.scheme.name}", {best.scheme.level_argument}={best.level}` would have '
        f"{best.size.batches:,} batches and {best.size.messages:,} messages, with L = {best.load}"
    )


def _in_whole_files(plan: Plan, M: int) -> Plan:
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
