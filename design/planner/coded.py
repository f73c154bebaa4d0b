"""Coded candidates for the copies that there are: by a programme if there is time, or greedily."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from design.planner.greedy import greedy_messages
from design.planner.lanes import assemble, numbered
from design.planner.search import GAP, Search
from design.planner.sets import members, set_of
from design.planner.tuning import CodedTuner
from design.planner.workload import Holding, Stretch

# For each value: one function on one batch.
GREEDY_SECONDS = 5e-5
MOST_VALUES = 1_000_000


def offer_coded(search: Search) -> None:
    """Start from equal shares of the functions, and from those of the best plan so far."""
    starts = []
    for weights in np.ones(search.model.K), search.best.usage.reduced:
        counts = search.deal(weights)
        has_two_reducers = max(counts) < sum(counts)
        if has_two_reducers and counts not in starts:
            starts.append(counts)
    for transport in _transports(search):
        for counts in starts:
            if not CodedTuner(search, transport).from_shares(counts):
                _greedily(search, counts, transport)


def _transports(search: Search) -> Iterator[str]:
    """Coding spares the medium and senders' links. It cannot spare a receiver's."""
    usage = search.best.usage
    links = search.model.links
    senders_wait = links.max() > GAP * links.min()
    senders_wait |= (usage.sent / links).max() > GAP * (usage.received / links).max()
    is_shared = search.model.cluster.network == "shared"
    if "multicast" in search.transports and (senders_wait or is_shared):
        yield "multicast"
    if "relay" in search.transports and senders_wait:
        yield "relay"


def _greedily(search: Search, counts: Sequence[int], transport: str) -> None:
    input = search.input
    functions = numbered(counts)
    values = input.runs * sum(counts)
    if not input.placed or values > MOST_VALUES:
        return
    seconds = GREEDY_SECONDS * values
    most = max(holding.servers.bit_count() for holding in input.holdings if not holding.once)
    for copies in sorted({min(most, limit) for limit in (2, 3, 5)}, reverse=True):
        # Coding can save most of a long job, so its first try has no fixed limit on time.
        first = all(candidate.kind != "coded" for candidate in search.candidates)
        if search.spend(seconds) or (first and seconds <= search.worth):
            batches = input.batches(_trimmed(search, counts, copies))
            messages = greedy_messages(
                search.names, batches, functions, search.model.links.tolist()
            )
            plan = assemble(search.names, functions, batches, messages)
            search.offer(search.price_built(plan, transport))


def _trimmed(search: Search, counts: Sequence[int], copies: int) -> dict[Holding, list[Stretch]]:
    """Map each holding on no more servers than that: reducers first, and the least busy."""
    capacities = search.model.capacities.tolist()
    mapped = [0] * len(counts)

    def turn(size: int, k: int) -> tuple[bool, float]:
        return not counts[k], (mapped[k] + size) / capacities[k]

    stretches = {}
    for holding, size in search.input.holdings.items():
        in_turn = sorted(members(holding.servers), key=partial(turn, size))
        chosen = in_turn[:1] if holding.once else in_turn[:copies]
        for k in chosen:
            mapped[k] += size
        stretches[holding] = [Stretch(size, set_of(chosen))]
    return stretches
