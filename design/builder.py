"""From a setting to its plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import islice

from design import limits, schemes
from design.errors import InputError
from design.exact import Number
from design.exchange import exchange
from design.parameters import resolve
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Array, Cell
from design.setting import Setting
from design.wholefiles import deal_files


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
) -> Plan:
    """The plan for K servers, of which the share `lam` are fast, M files and N functions.

    Schemes whose slow servers send take `beta` or `r_star`, or choose r* themselves. Schemes in
    which all servers reduce take `r`. Numbers may be text: "0.6", "3/5", "60%" or "0,6".

    >>> build(5, 0.6, r_star=2).load
    Fraction(1, 9)
    """
    return assemble(resolve(K, lam, beta=beta, r_star=r_star, r=r, M=M, N=N, scheme=scheme))


def assemble(setting: Setting) -> Plan:
    """Lay the setting's arrays on its servers, unless the plan would be too large."""
    if not setting.size.fits():
        raise InputError(
            f"this plan would have {setting.size}; the limit is {limits.MAX_SIZE}; "
            f"{_smaller(setting)}"
        )
    servers = _servers(setting)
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
    plan = Plan(servers, tuple(batches), tuple(messages), setting.record())
    return plan if setting.M is None else deal_files(plan, setting.M)


def _servers(setting: Setting) -> tuple[Server, ...]:
    h, extra = divmod(setting.functions, setting.reducers)
    functions = iter(range(setting.functions))
    dealt = (tuple(islice(functions, h + (k < extra))) for k in range(setting.K))
    fast = [Server(f"f{k + 1}", "fast", next(dealt)) for k in range(setting.a)]
    slow = [Server(f"s{k + 1}", "slow", next(dealt)) for k in range(setting.b)]
    return (*fast, *slow)


# A clique's j-th functions: who wants a value, which (row, function), and who wants none.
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


def _smaller(setting: Setting) -> str:
    """Name the plan nearest in computation load that is within the limits."""
    # Above the lowest few levels, only schemes that have few levels stay small.
    options = [
        replace(setting, scheme=scheme, level=Fraction(level))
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
