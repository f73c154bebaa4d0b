"""Candidates with no XOR, by rule of thumb: from a plain all-to-all to no shuffle at all.

All that matters in these is how much of each holding a server maps, so they stay quick to find
and to price for thousands of servers.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from heapq import heapify, heapreplace
from itertools import pairwise

import numpy as np

from design.plan import Message, Plan, Term
from design.planner.costs import Floats, Usage
from design.planner.lanes import Functions, assemble, numbered
from design.planner.search import GAP, Candidate, Search
from design.planner.sets import Servers, members, set_of
from design.planner.workload import Holding, Stretch, rounded

#: How much of each holding each server maps.
Amounts = Mapping[Holding, Mapping[int, int]]


def offer_uncoded(search: Search, once: bool) -> list[tuple[Candidate, Amounts]]:
    """On ever fewer servers. Unless each file is mapped `once`, reducers map all that they can."""
    offered = []
    for servers, counts in _reducers(search):
        takers = 0 if once else set_of(k for k, count in enumerate(counts) if count)
        amounts = _Filler(search, servers).fill(takers)
        usage, build = _usage(search, amounts, counts), partial(_build, search, amounts, counts)
        # With one receiver for each message, the simplest transport will do.
        offered.append((search.price(usage, search.transports[0], build), amounts))
        search.offer(offered[-1][0])
    return offered


def _reducers(search: Search) -> Iterator[tuple[Servers, list[int]]]:
    """Equal shares come first: to leave a weak server out is safer than to give it a little."""
    capacities = search.model.capacities
    for weights in np.ones(search.model.K), capacities:
        for count in search.cuts:
            chosen = search.ranking[:count]
            if weights is not capacities or capacities[chosen[0]] > GAP * capacities[chosen[-1]]:
                shares = np.zeros(search.model.K)
                shares[chosen] = weights[chosen]
                yield set_of(chosen), search.deal(shares)


class _Filler:
    """Deals out holdings so that servers finish together. Others help only where they must."""

    def __init__(self, search: Search, servers: Servers) -> None:
        self._input, self._servers = search.input, servers
        capacities = search.model.capacities
        self._capacities: list[float] = (capacities / capacities.max()).tolist()
        self._mapped = [0] * search.model.K
        #: Fair parts of the holdings still to be dealt, so that their order does not matter.
        self._coming = [0.0] * search.model.K

    def fill(self, takers: Servers) -> Amounts:
        """The takers get all that they hold and have room for, and what is left is dealt out."""
        amounts: dict[Holding, dict[int, int]] = {holding: {} for holding in self._input.holdings}
        for holding, size in self._input.holdings.items():
            for k in () if holding.once else members(holding.servers & takers):
                self._give(amounts[holding], k, size)
        for holding, own in amounts.items():
            self._expect(holding, own, 1)
        for holding in sorted(amounts, key=lambda h: (h.servers & self._servers).bit_count()):
            own = amounts[holding]
            self._expect(holding, own, -1)
            for servers in holding.servers & self._servers, holding.servers:
                if servers and (missing := self._input.holdings[holding] - sum(own.values())) > 0:
                    self._spread(own, missing, members(servers))
        return amounts

    def _expect(self, holding: Holding, own: Mapping[int, int], sign: int) -> None:
        if (missing := self._input.holdings[holding] - sum(own.values())) > 0:
            servers = members(holding.servers & self._servers or holding.servers)
            each = sign * missing / sum(map(self._capacities.__getitem__, servers))
            for k in servers:
                self._coming[k] += each * self._capacities[k]

    def _give(self, own: dict[int, int], k: int, amount: int) -> int:
        if (amount := min(amount, self._input.room[k] - self._mapped[k])) > 0:
            own[k] = own.get(k, 0) + amount
            self._mapped[k] += amount
        return max(amount, 0)

    def _spread(self, own: dict[int, int], amount: int, servers: Sequence[int]) -> None:
        """A little is not worth cutting files for, and goes to one server."""
        mapped, coming, capacities = self._mapped, self._coming, self._capacities
        if len(servers) > 1 and 2 * amount * len(mapped) > self._input.size:
            levelled = self._levelled(amount, servers)
            for k, part in zip(levelled, rounded(levelled.values(), amount), strict=True):
                amount -= self._give(own, k, min(part, amount))
        for k in sorted(
            servers, key=lambda k: (k not in own, (mapped[k] + coming[k] + amount) / capacities[k])
        ):
            amount -= self._give(own, k, amount)

    def _levelled(self, amount: int, servers: Sequence[int]) -> dict[int, float]:
        """The shares of `amount` with which the servers finish together, as far as they can."""
        mapped = np.array([(self._mapped[k] + self._coming[k]) / amount for k in servers])
        room = np.array([(self._input.room[k] - self._mapped[k]) / amount for k in servers])
        capacities = np.array([self._capacities[k] for k in servers])
        # The total is piecewise linear in the time at which all finish.
        times = np.concatenate([mapped, mapped + room]) / np.tile(capacities, 2)
        order = np.argsort(times, kind="stable")
        slopes = np.cumsum(np.concatenate([capacities, -capacities])[order])
        totals = np.concatenate([[0], np.cumsum(slopes[:-1] * np.diff(times[order]))])
        shares = np.clip(np.interp(1, totals, times[order]) * capacities - mapped, 0, room)
        return dict(zip(servers, shares.tolist(), strict=True))


def _usage(search: Search, amounts: Amounts, counts: Sequence[int]) -> Usage:
    mapped, batches = np.zeros(search.model.K), search.input.runs
    for holding, own in amounts.items():
        size = search.input.holdings[holding]
        batches += max(sum(amount < size for amount in own.values()) - 1, 0)
        for k, amount in own.items():
            mapped[k] += amount / search.input.size
    sent = _sent(search, amounts, (np.array(counts) / sum(counts)).tolist())
    return uncoded_usage(mapped, counts, sent, batches)


def uncoded_usage(mapped: Floats, counts: Sequence[int], sent: Floats, batches: int) -> Usage:
    reduced = np.array(counts) / sum(counts)
    received = reduced * np.maximum(1 - mapped, 0)
    terms = batches * sum(counts) * received.sum()
    pairs = min(terms, int(np.count_nonzero(sent) * np.count_nonzero(received)))
    routes = pairs, 0, pairs, float(received.sum())
    return Usage(mapped, reduced, sent, received, sum(counts), batches, terms, 2 * terms, *routes)


def _sent(search: Search, amounts: Amounts, shares: Sequence[float]) -> Floats:
    """Roughly. Where every byte has two mappers, the one with the better link sends more."""
    sent, links = [0.0] * search.model.K, search.model.links.tolist()
    for holding, own in amounts.items():
        size = search.input.holdings[holding]
        lacked = 1 - sum([shares[k] * (amount / size) for k, amount in own.items()])
        choice = sum(own.values()) >= 2 * size
        weights = [a / size * (1 - shares[k]) * (links[k] if choice else 1) for k, a in own.items()]
        if lacked > 1e-9:
            each = lacked * (size / search.input.size) / sum(weights)
            for k, weight in zip(own, weights, strict=True):
                sent[k] += weight * each
    return np.array(sent)


def _build(search: Search, amounts: Amounts, counts: Sequence[int]) -> Plan:
    holdings = search.input.holdings
    batches = search.input.batches({h: wrapped(own, holdings[h]) for h, own in amounts.items()})
    return uncoded_plan(search, batches, counts)


def uncoded_plan(search: Search, batches: Sequence[Stretch], counts: Sequence[int]) -> Plan:
    functions = numbered(counts)
    return assemble(search.names, functions, batches, list(_messages(search, batches, functions)))


def wrapped(amounts: Mapping[int, int], size: int) -> list[Stretch]:
    """Lay the servers' amounts end to end round a circle, which covers it as evenly as can be."""
    changes: dict[int, Servers] = defaultdict(int, {0: 0, size: 0})
    start = 0
    for k, amount in sorted(amounts.items()):
        stop = start + amount
        for edge in (0, size) if amount == size else (start, stop - size * (stop > size)):
            changes[edge] ^= 1 << k
        if amount < size < stop:
            changes[0] ^= 1 << k
        start = stop % size
    stretches, mappers = [], 0
    for start, stop in pairwise(sorted(changes)):
        mappers ^= changes[start]
        stretches.append(Stretch(stop - start, mappers))
    return stretches


def _messages(
    search: Search, batches: Sequence[Stretch], functions: Functions
) -> Iterator[Message]:
    """Each value is sent by the mapper that would finish first. Those with no choice go first.

    A mapper counts on its fair part of the batches to come, so that their order does not matter.
    """
    names, links, busy = search.names, search.model.links.tolist(), [0.0] * search.model.K
    wanted = [(k, (names[k],), f) for k, own in enumerate(functions) for f in own]

    def expect(size: float, mappers: Collection[int]) -> None:
        lacked = len(wanted) - sum(len(functions[i]) for i in mappers)
        each = size * lacked / sum(links[i] for i in mappers)
        for i in mappers:
            busy[i] += each

    parts = [(size / search.input.size, set(members(mappers))) for size, mappers in batches]
    for size, mappers in parts:
        expect(size, mappers)
    for number in sorted(range(len(batches)), key=lambda b: len(parts[b][1])):
        size, mappers = parts[number]
        expect(-size, mappers)
        turns = [(busy[i] + size / links[i], i) for i in mappers]
        heapify(turns)
        for k, receiver, function in wanted:
            if k not in mappers:
                finish, i = turns[0]
                busy[i] = finish
                heapreplace(turns, (finish + size / links[i], i))
                yield Message(names[i], receiver, (Term(number, function),))
