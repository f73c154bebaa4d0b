"""The built-in schemes as candidates. They need far fewer batches than a programme's plans."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, islice
from math import ceil, comb

import numpy as np
from msgspec.structs import replace

from design import schemes
from design.builder import assemble
from design.plan import Batch, Message, Plan, Server
from design.planner.bitsets import ServerSet, has
from design.planner.placement import FixedShares
from design.planner.search import Candidate, Search
from design.planner.usage import RouteCounts, Usage, backup_ratio
from design.scheme import SchemeInstance

#: The greatest r to try.
MOST_R = 12
#: How many different numbers of fast servers, and of all servers, are tried.
MOST_SPLITS = 12
MOST_SIZES = 4
#: For the least load, every number of reducers up to this is tried.
FEW_REDUCERS = 24
#: Counts past any limit are all alike, and must not overflow a float.
HUGE = 1e30


def _splits(K: int, also: Sequence[int] = ()) -> list[int]:
    """Numbers of fast servers to try among K, from the middle outwards."""
    evenly = [K * n // MOST_SPLITS for n in range(1, MOST_SPLITS)]
    return sorted({*also, *evenly} - {0}, key=lambda a: (abs(2 * a - K), a))


def renamed(instance: SchemeInstance, names: Sequence[str]) -> Plan:
    """The instance's plan on these servers, the fast ones first."""
    plan = assemble(instance)
    new_name = {}
    servers = []
    for server, name in zip(plan.servers, names, strict=True):
        new_name[server.name] = name
        servers.append(replace(server, name=name))
    rename = new_name.__getitem__
    batches = [Batch(batch.share, tuple(map(rename, batch.mappers))) for batch in plan.batches]
    messages = []
    for message in plan.messages:
        receivers = tuple(map(rename, message.receivers))
        messages.append(Message(rename(message.sender), receivers, message.terms))
    return Plan(tuple(servers), tuple(batches), tuple(messages), plan.scheme)


# For the least time


def scheme_candidates(search: Search, fast: int | None) -> Iterator[Candidate]:
    """The schemes on the servers that hold all the input, if it can be cut anywhere.

    Of those too large to build, at most one for each scheme and r is given, for the report to show.
    """
    shares_are_fixed = any(share is not None for share in search.fixed_shares)
    if shares_are_fixed or not search.input.splittable:
        return
    hold_all = _holders_of_everything(search)
    holders = [k for k in search.ranking if has(hold_all, k) and search.input.room[k]]
    sizes = {min(count, len(holders)) for count in search.server_counts[:MOST_SIZES]}
    shown = set()
    for K in sorted(sizes - {0, 1}, reverse=True):
        for instance in _storable(search, holders[:K], fast):
            if instance.size.fits() or (instance.scheme, instance.r) not in shown:
                shown.add((instance.scheme, instance.r))
                yield _candidate(search, instance, holders[:K])


def _holders_of_everything(search: Search) -> ServerSet:
    holders = search.input.everyone
    for location in search.input.size_at:
        if location.remote:
            return 0
        holders &= location.servers
    return holders


def _storable(search: Search, servers: Sequence[int], fast: int | None) -> Iterator[SchemeInstance]:
    """The instances that these servers can store, if the first of them are the fast ones."""
    storage = [search.input.room[k] for k in servers]
    least_of_first = list(accumulate(storage, min))
    least_of_last = list(accumulate(reversed(storage), min))
    splits = [fast] if fast else _splits(len(servers), search.server_counts)
    for instance in _instances(len(servers), splits, search.functions):
        if instance.mu1 * search.input.size > least_of_first[instance.reducers - 1]:
            continue
        if instance.mu2 and instance.mu2 * search.input.size > least_of_last[instance.b - 1]:
            continue
        yield instance


def _instances(K: int, splits: Sequence[int], N: int | None) -> Iterator[SchemeInstance]:
    """Each scheme at each low whole r* on K servers, with each of these numbers of fast ones."""
    for scheme in schemes.every():
        reducer_counts = [K]
        if scheme.slow_servers_send:
            reducer_counts = [a for a in splits if 0 < a < K]
        for a in reducer_counts:
            if N and a > N:
                continue
            for r_star in islice(scheme.levels(a), MOST_R):
                instance = SchemeInstance(scheme, a, K - a, Fraction(r_star), N)
                if r_star < a and instance.r <= MOST_R:
                    yield instance


def _candidate(search: Search, instance: SchemeInstance, servers: list[int]) -> Candidate:
    """The instance on these servers, with the transport that suits it best."""

    def build() -> Plan:
        return renamed(instance, [search.names[k] for k in servers])

    candidates = []
    for transport in search.transports:
        usage = _usage(instance, servers, search.model.K, transport)
        candidates.append(Candidate(search.model, usage, transport, build, instance))
    return min(candidates, key=lambda candidate: candidate.seconds)


def _usage(
    instance: SchemeInstance, servers: list[int], cluster_size: int, transport: str
) -> Usage:
    """From the scheme's formulas. Each array has an entry for each server of the cluster."""
    n = instance.reducers
    size = instance.size
    is_reducer = np.zeros(cluster_size)
    is_reducer[servers[:n]] = 1
    is_slow = np.zeros(cluster_size)
    is_slow[servers[n:]] = 1
    # With uneven N, the messages are as long as if every reducer had the most functions.
    most_functions = ceil(instance.functions / n)
    padding = most_functions * n / instance.functions
    lacked = float(1 - instance.mu1) * padding
    load = float(instance.load) * padding
    on_the_wire = lacked if transport == "unicast" else load
    backup = None
    if instance.slow_servers_send:
        senders = instance.b
        pairs = senders * n
        sent = is_slow / senders * on_the_wire
        if instance.r_star >= 1:
            backup = sent * backup_ratio(size.terms // size.messages, transport)
    else:
        senders = n
        pairs = senders * (n - 1)
        sent = is_reducer / senders * on_the_wire
    if transport == "relay":
        sent = sent + is_reducer * (lacked - load) / n
    terms = min(size.terms, HUGE)
    groups = min(count_groups(instance), HUGE)
    bundles = min(size.messages // most_functions, senders * groups, HUGE)
    return Usage(
        mapped=is_reducer * float(instance.mu1) + is_slow * float(instance.mu2 or 0),
        reduced=is_reducer * padding / n,
        sent=sent,
        received=is_reducer * lacked / n,
        functions=instance.functions,
        batches=min(size.batches, HUGE),
        terms=terms,
        uses=terms * (1 + size.terms / size.messages),
        routes=RouteCounts(pairs, groups, bundles, load),
        backup=backup,
    )


def count_groups(instance: SchemeInstance) -> int:
    """The distinct sets of receivers, at most."""
    size = instance.size
    distinct = size.messages
    if instance.slow_servers_send:  # each sends to the same sets
        distinct //= instance.b
    return min(distinct, comb(instance.reducers, size.terms // size.messages))


# For the least load


def scheme_of_least_load(
    names: Sequence[str], storage: Sequence[Fraction], fixed: FixedShares, most_terms: int
) -> Plan | None:
    """The scheme of least load that fits the storage and the fixed shares of the functions."""
    K = len(names)
    # First those that must reduce, then those that may, and in each case the roomiest.
    ranked = sorted(range(K), key=lambda k: (fixed[k] == 0, not fixed[k], -storage[k]))
    ranked_storage = [storage[k] for k in ranked]
    ranked_shares = [fixed[k] for k in ranked]
    options: list[SchemeInstance] = []
    for a in {*_splits(K), K, *range(1, min(K, FEW_REDUCERS))}:
        if _allows_reducers(ranked_shares, a):
            options += _within(ranked_storage, a)
    options = [instance for instance in options if instance.size.terms <= most_terms]
    if not options:
        return None
    best = min(options, key=lambda instance: (instance.load, instance.size))
    plan = renamed(best, [names[k] for k in ranked[: best.K]])
    used = {server.name: server for server in plan.servers}
    servers = tuple(used.get(name) or Server(name, "slow") for name in names)
    return Plan(servers, plan.batches, plan.messages, {"name": "planned", "like": best.scheme.name})


def _allows_reducers(shares: FixedShares, a: int) -> bool:
    """Whether the first a servers may share the functions equally."""
    return set(shares[:a]) <= {None, Fraction(1, a)} and not any(shares[a:])


def _within(storage: Sequence[Fraction], a: int) -> Iterator[SchemeInstance]:
    """The instances in which the first `a` servers reduce, and as few more as possible send."""
    most = min(storage[:a]) * a
    fewest_slow = _fewest_to_hold_all(storage[a:])
    for scheme in schemes.every():
        b = fewest_slow if scheme.slow_servers_send else 0
        if b is None:
            continue
        whole = list(scheme.levels(a))
        fitting = [Fraction(r_star) for r_star in whole if r_star <= most]
        tried = {*fitting[:MOST_R], *fitting[-1:]}
        if int(most) in whole and int(most) + 1 in whole:
            tried.add(most)
        for r_star in tried:
            yield SchemeInstance(scheme, a, b, r_star)


def _fewest_to_hold_all(storage: Sequence[Fraction]) -> int | None:
    """How many of the first servers can hold the input in equal shares."""
    for count, room in enumerate(storage, 1):
        if room * count >= 1:
            return count
    return None
