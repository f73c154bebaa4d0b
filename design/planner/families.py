"""The built-in families as candidates. They need far fewer batches than a programme's plans."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate, islice
from math import comb

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from design import schemes
from design.builder import assemble
from design.plan import Batch, Message, Plan, Server
from design.planner.costs import Usage, cover_ratio
from design.planner.search import Candidate, Search
from design.planner.shares import Given
from design.setting import Setting

MOST_LEVELS = 12
MOST_SPLITS = 12
#: For the least load, every number of reducers up to this is tried.
FEW = 24
MOST_CUTS = 4

Numbers = NDArray[np.intp]


def settings(K: int, splits: Sequence[int], N: int | None = None) -> Iterator[Setting]:
    """Each scheme at each low whole level on K servers, with each of these numbers of fast ones."""
    for scheme in schemes.every():
        helpers = scheme.senders == "slow"
        for a in [a for a in splits if 0 < a < K] if helpers else [K]:
            for level in islice(scheme.levels(a), MOST_LEVELS):
                if level < a and level + helpers <= MOST_LEVELS and (N or a) >= a:
                    yield Setting(scheme, a, K - a, Fraction(level), N)


def spread(K: int, first: Sequence[int] = ()) -> list[int]:
    """Numbers of fast servers to try among K, from the middle outwards."""
    evenly = (K * n // MOST_SPLITS for n in range(1, MOST_SPLITS))
    return sorted({*first, *evenly} - {0}, key=lambda a: (abs(2 * a - K), a))


def family_candidates(search: Search, fast: int | None = None) -> Iterator[Candidate]:
    """For input that any server may map any part of.

    Of those that are too large to build there is one for each scheme and r, to show as much.
    """
    shown = set()
    for setting, servers in _with_room(search, fast):
        if setting.size.fits() or (setting.scheme, setting.r) not in shown:
            shown.add((setting.scheme, setting.r))
            build = partial(_plan, search, setting, servers)
            usages = _usages(search, setting, servers)
            priced = [search.price(usage, transport, build, setting) for transport, usage in usages]
            yield min(priced, key=lambda candidate: candidate.seconds)


def _with_room(search: Search, fast: int | None) -> Iterator[tuple[Setting, Numbers]]:
    input, common = search.input, search.input.everyone
    for holding in input.holdings:
        common &= 0 if holding.once else holding.servers
    if not input.splittable or any(share is not None for share in search.given):
        return
    able = np.array([k for k in search.ranking if common >> k & 1 and input.room[k]], int)
    for K in sorted({min(cut, len(able)) for cut in search.cuts[:MOST_CUTS]} - {0, 1})[::-1]:
        rooms = [input.room[k] for k in able[:K]]
        of_first, of_last = [*accumulate(rooms, min)], [*accumulate(reversed(rooms), min)]
        for setting in settings(K, [fast] if fast else spread(K, search.cuts), search.functions):
            reducers_fit = setting.mu1 * input.size <= of_first[setting.reducers - 1]
            if reducers_fit and (setting.mu2 or 0) * input.size <= of_last[setting.b - 1]:
                yield setting, able[:K]


def _plan(search: Search, setting: Setting, servers: Numbers) -> Plan:
    return renamed(setting, [search.names[k] for k in servers])


def _usages(search: Search, setting: Setting, servers: Numbers) -> Iterator[tuple[str, Usage]]:
    n, size = setting.reducers, setting.size
    reducers, helpers = np.zeros(search.model.K), np.zeros(search.model.K)
    reducers[servers[:n]], helpers[servers[n:]] = 1, 1
    senders = (helpers if setting.has_helpers else reducers) / setting.senders
    mapped = reducers * float(setting.mu1) + helpers * float(setting.mu2 or 0)
    # With uneven N, the messages are as long as if every reducer had the most functions.
    padding = -(-setting.functions // n) * n / setting.functions
    lacked, load = float(1 - setting.mu1) * padding, float(setting.load) * padding
    # Counts past any limit are all alike, and must not overflow.
    batches, terms, groups = (
        min(x, 1e30) for x in (size.batches, size.terms, count_groups(setting))
    )
    pairs = setting.senders * (n - (not setting.has_helpers))
    each_function = size.messages // -(-setting.functions // n)
    bundles = min(each_function, setting.senders * groups, 1e30)
    for transport in search.transports:
        sent = senders * (lacked if transport == "unicast" else load)
        has_cover = setting.has_helpers and setting.level >= 1
        cover = sent * cover_ratio(size.terms // size.messages, transport) if has_cover else None
        if transport == "relay":
            sent = sent + reducers * (lacked - load) / n
        usage = Usage(
            mapped=mapped,
            reduced=reducers * padding / n,
            sent=sent,
            received=reducers * lacked / n,
            functions=setting.functions,
            batches=batches,
            terms=terms,
            uses=terms * (1 + size.terms / size.messages),
            pairs=pairs,
            groups=groups,
            bundles=bundles,
            load=load,
            cover=cover,
        )
        yield transport, usage


def count_groups(setting: Setting) -> int:
    """The distinct sets of receivers, at most."""
    size = setting.size
    distinct = size.messages // (setting.b if setting.has_helpers else 1)
    return min(distinct, comb(setting.reducers, size.terms // size.messages))


def renamed(setting: Setting, names: Sequence[str]) -> Plan:
    """The setting's plan on these servers, the fast ones first."""
    plan = assemble(setting)
    new = dict(zip((server.name for server in plan.servers), names, strict=True)).__getitem__
    return Plan(
        tuple(replace(server, name=new(server.name)) for server in plan.servers),
        tuple(Batch(batch.share, tuple(map(new, batch.mappers))) for batch in plan.batches),
        tuple(Message(new(m.sender), tuple(map(new, m.receivers)), m.terms) for m in plan.messages),
        plan.scheme,
    )


def least_load(
    names: Sequence[str], rooms: Sequence[Fraction], given: Given, most_terms: int
) -> Plan | None:
    """The family of least load that fits the storage and the given shares of the functions."""
    ranked = sorted(range(len(names)), key=lambda k: (given[k] == 0, not given[k], -rooms[k]))
    options = [
        setting
        for a in ({*spread(len(names)), len(names), *range(1, min(len(names), FEW))})
        if all(given[k] in (None, Fraction(i < a, a)) for i, k in enumerate(ranked))
        for setting in _within([rooms[k] for k in ranked], a)
        if setting.size.terms <= most_terms
    ]
    if not options:
        return None
    best = min(options, key=lambda setting: (setting.load, setting.size))
    plan = renamed(best, [names[k] for k in ranked[: best.K]])
    used = {server.name: server for server in plan.servers}
    servers = tuple(used.get(name) or Server(name, "slow") for name in names)
    return Plan(servers, plan.batches, plan.messages, {"name": "planned", "like": best.scheme.name})


def _within(rooms: Sequence[Fraction], a: int) -> Iterator[Setting]:
    """With the first a servers reducing, and as few of the next as can send for them."""
    most = min(rooms[:a]) * a
    enough = (b for b, room in enumerate(rooms[a:], 1) if room * b >= 1)
    helpers = next(enough, None)
    for scheme in schemes.every():
        if (b := helpers if scheme.senders == "slow" else 0) is None:
            continue
        levels = list(scheme.levels(a))
        fitting = [Fraction(level) for level in levels if level <= most]
        between = [most] * (int(most) in levels and int(most) + 1 in levels)
        for level in {*fitting[:MOST_LEVELS], *fitting[-1:], *between}:
            yield Setting(scheme, a, b, level)
