"""The built-in families as candidates. They need far fewer batches than a programme's plans."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import islice
from math import comb

import numpy as np
from msgspec.structs import replace

from design import schemes
from design.builder import assemble
from design.plan import Batch, Message, Plan
from design.planner.costs import Usage
from design.planner.search import Candidate, Search
from design.setting import Setting

MOST_LEVELS = 12
MOST_SPLITS = 24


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
    """For input that any server may map any part of. Some may be too large to build."""
    holdings = search.input.holdings
    common = search.input.everyone
    for holding in holdings:
        common &= 0 if holding.once else holding.servers
    if not search.input.splittable or any(share is not None for share in search.given):
        return
    able = [k for k in search.ranking if common >> k & 1 and search.input.room[k]]
    for K in sorted({min(cut, len(able)) for cut in search.cuts[:4]} - {0, 1}, reverse=True):
        servers = able[:K]
        least_room = np.minimum.accumulate(
            [search.input.room[k] / search.input.size for k in servers]
        )
        splits = [fast] if fast else spread(K, search.cuts)
        for setting in settings(K, splits, search.functions):
            if _has_room(search, setting, servers, least_room[setting.reducers - 1]):
                yield _candidate(search, setting, servers)


def _has_room(search: Search, setting: Setting, servers: Sequence[int], least: float) -> bool:
    room, size = search.input.room, search.input.size
    helpers = min([room[k] for k in servers[setting.reducers :]], default=size)
    return float(setting.mu1) <= least and (setting.mu2 or 0) * size <= helpers


def _candidate(search: Search, setting: Setting, servers: Sequence[int]) -> Candidate:
    build = partial(renamed, setting, [search.names[k] for k in servers])
    priced = (
        search.price(usage, transport, build, setting)
        for transport, usage in _usages(search, setting, servers)
    )
    return min(priced, key=lambda candidate: candidate.seconds)


def _usages(
    search: Search, setting: Setting, servers: Sequence[int]
) -> Iterator[tuple[str, Usage]]:
    n, size, load = setting.reducers, setting.size, float(setting.load)
    reducers, helpers = np.zeros(search.model.K), np.zeros(search.model.K)
    reducers[servers[:n]], helpers[servers[n:]] = 1, 1
    senders = (helpers if setting.has_helpers else reducers) / setting.senders
    mapped = reducers * float(setting.mu1) + helpers * float(setting.mu2 or 0)
    # With uneven N, the messages are as long as if every reducer had the most functions.
    padding = -(-setting.functions // n) * n / setting.functions
    lacked, load = float(1 - setting.mu1) * padding, load * padding
    pairs = setting.senders * (n - (not setting.has_helpers))
    # Counts past any limit are all alike, and must not overflow.
    batches, terms = (float(min(count, 10**30)) for count in (size.batches, size.terms))
    counts = batches, terms, terms * (1 + lacked / load), pairs, min(count_groups(setting), 10**30)
    for transport in search.transports:
        sent = senders * (lacked if transport == "unicast" else load)
        if transport == "relay":
            sent += reducers * (lacked - load) / n
        yield transport, Usage(mapped, reducers * padding / n, sent, reducers * lacked / n, *counts)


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
