"""Candidates with no XOR, by rule of thumb: from a plain all-to-all to no shuffle at all.

All that matters in these is how much a server maps at each location, so they are quick to find
and to predict even for thousands of servers.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from heapq import heapify, heapreplace
from typing import NamedTuple

import numpy as np

from design.plan import Message, Plan, Term
from design.planner.bitsets import ServerSet, members, nonzero
from design.planner.placement import (
    NumericBatch,
    NumericPlan,
    number_functions,
    rounded,
    wrap_around,
)
from design.planner.search import ALIKE, Candidate, Search
from design.planner.usage import Floats, RouteCounts, Usage
from design.planner.workload import Location

#: For each location, how much of its input each server maps.
Amounts = Mapping[Location, Mapping[int, int]]


class HeuristicPlan(NamedTuple):
    """A candidate by rule of thumb, from which a programme may find a better one."""

    candidate: Candidate
    amounts: Amounts


def offer_uncoded(search: Search, once: bool) -> list[HeuristicPlan]:
    """Offer plans on ever fewer servers. Files are mapped `once`, or by all reducers that can."""
    offered = []
    for weights in _weights(search):
        counts = search.function_counts(weights)
        balancer = _MapBalancer(search, nonzero(weights.tolist()))
        amounts = balancer.amounts(mapping_all=0 if once else nonzero(counts))
        usage = _usage(search, amounts, counts)
        build = partial(_build, search, amounts, counts)
        # With one receiver for each message, the simplest transport will do.
        candidate = Candidate(search.model, usage, search.transports[0], build)
        search.offer(candidate)
        offered.append(HeuristicPlan(candidate, amounts))
    return offered


def _weights(search: Search) -> Iterator[Floats]:
    """Ways to share the functions among the best servers: equally, and then by capacity.

    Equal shares come first: to leave a weak server out is safer than to give it a little.
    """
    capacities = search.model.capacities
    selections = []
    for count in search.server_counts:
        is_chosen = np.zeros(search.model.K)
        is_chosen[search.ranking[:count]] = 1
        selections.append(is_chosen)
    yield from selections
    for count, is_chosen in zip(search.server_counts, selections, strict=True):
        strongest = capacities[search.ranking[0]]
        weakest = capacities[search.ranking[count - 1]]
        if strongest > ALIKE * weakest:
            yield is_chosen * capacities


class _MapBalancer:
    """Shares out the mapping so that these servers finish together. Others map what they must."""

    def __init__(self, search: Search, servers: ServerSet) -> None:
        self._input = search.input
        self._servers = servers
        capacities = search.model.capacities
        self._capacities: list[float] = (capacities / capacities.max()).tolist()
        self._mapped = [0] * search.model.K
        #: Each one's fair part of the locations still to come, so that their order does not matter.
        self._expected = [0.0] * search.model.K

    def amounts(self, mapping_all: ServerSet) -> Amounts:
        """Those `mapping_all` get all that they hold and have room for. The rest is shared out."""
        amounts: dict[Location, dict[int, int]] = {location: {} for location in self._input.size_at}
        for location, size in self._input.size_at.items():
            if not location.remote:
                for k in members(location.servers & mapping_all):
                    self._give(amounts[location], k, size)
        fair_parts = {}
        for location, own in amounts.items():
            fair_parts[location] = self._fair_parts(location, own)
            for k, part in fair_parts[location].items():
                self._expected[k] += part
        for location in sorted(amounts, key=self._number_of_holders):
            for k, part in fair_parts[location].items():
                self._expected[k] -= part
            own = amounts[location]
            for servers in location.servers & self._servers, location.servers:
                missing = self._input.size_at[location] - sum(own.values())
                if servers and missing > 0:
                    self._spread(own, missing, members(servers))
        return amounts

    def _number_of_holders(self, location: Location) -> int:
        return (location.servers & self._servers).bit_count()

    def _fair_parts(self, location: Location, own: Mapping[int, int]) -> dict[int, float]:
        """What is left at a location, shared among its holders by their capacities."""
        missing = self._input.size_at[location] - sum(own.values())
        if missing <= 0:
            return {}
        servers = members(location.servers & self._servers or location.servers)
        seconds = missing / sum(map(self._capacities.__getitem__, servers))
        return {k: seconds * self._capacities[k] for k in servers}

    def _give(self, own: dict[int, int], k: int, amount: int) -> int:
        """Give k as much of the amount as it has room for, and say how much that was."""
        amount = min(amount, self._input.room[k] - self._mapped[k])
        if amount <= 0:
            return 0
        own[k] = own.get(k, 0) + amount
        self._mapped[k] += amount
        return amount

    def _spread(self, own: dict[int, int], amount: int, servers: Sequence[int]) -> None:
        """Give the amount to these servers. A small one is not worth cutting files for."""
        is_large = 2 * amount * len(self._mapped) > self._input.size
        if len(servers) > 1 and is_large:
            shares = self._water_filling(amount, servers)
            for k, part in zip(shares, rounded(shares.values(), amount), strict=True):
                amount -= self._give(own, k, min(part, amount))

        def turn(k: int) -> tuple[bool, float]:
            finish = (self._mapped[k] + self._expected[k] + amount) / self._capacities[k]
            return k not in own, finish

        for k in sorted(servers, key=turn):
            amount -= self._give(own, k, amount)

    def _water_filling(self, amount: int, servers: Sequence[int]) -> dict[int, float]:
        """The shares of `amount` with which the servers finish together, as far as they can."""
        mapped = np.array([(self._mapped[k] + self._expected[k]) / amount for k in servers])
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
    mapped = np.zeros(search.model.K)
    batches = search.input.runs
    for location, own in amounts.items():
        size = search.input.size_at[location]
        parts = [amount for amount in own.values() if amount < size]
        batches += max(len(parts) - 1, 0)
        for k, amount in own.items():
            mapped[k] += amount / search.input.size
    sent = _sent(search, amounts, (np.array(counts) / sum(counts)).tolist())
    return uncoded_usage(mapped, counts, sent, batches)


def uncoded_usage(mapped: Floats, counts: Sequence[int], sent: Floats, batches: int) -> Usage:
    reduced = np.array(counts) / sum(counts)
    received = reduced * np.maximum(1 - mapped, 0)
    terms = batches * sum(counts) * received.sum()
    pairs = min(terms, int(np.count_nonzero(sent) * np.count_nonzero(received)))
    routes = RouteCounts(pairs, groups=0, bundles=pairs, load=float(received.sum()))
    return Usage(mapped, reduced, sent, received, sum(counts), batches, terms, 2 * terms, routes)


def _sent(search: Search, amounts: Amounts, shares: Sequence[float]) -> Floats:
    """Roughly what each server sends. Where there are two mappers, the better link sends more."""
    sent = [0.0] * search.model.K
    links = search.model.links.tolist()
    for location, own in amounts.items():
        size = search.input.size_at[location]
        lacked = 1 - sum([shares[k] * (amount / size) for k, amount in own.items()])
        has_two_mappers = sum(own.values()) >= 2 * size
        weights = []
        for k, amount in own.items():
            weight = amount / size * (1 - shares[k])
            if has_two_mappers:
                weight *= links[k]
            weights.append(weight)
        if lacked > 1e-9:
            each = lacked * (size / search.input.size) / sum(weights)
            for k, weight in zip(own, weights, strict=True):
                sent[k] += weight * each
    return np.array(sent)


def _build(search: Search, amounts: Amounts, counts: Sequence[int]) -> Plan:
    size_at = search.input.size_at
    wanted = {location: wrap_around(own, size_at[location]) for location, own in amounts.items()}
    return uncoded_plan(search, search.input.batches(wanted), counts)


def uncoded_plan(search: Search, batches: Sequence[NumericBatch], counts: Sequence[int]) -> Plan:
    numeric = NumericPlan(search.names, number_functions(counts), batches)
    return numeric.plan(_messages(numeric, search.model.links.tolist()))


def _messages(numeric: NumericPlan, links: Sequence[float]) -> Iterator[Message]:
    """Each value is sent by the mapper that would finish first. Those with no choice go first.

    A mapper counts on its fair part of the batches to come, so that their order does not matter.
    """
    names, functions, batches = numeric
    all_functions = sum(map(len, functions))
    total = numeric.size
    shares = [batch.size / total for batch in batches]
    mappers = [set(members(batch.mappers)) for batch in batches]
    receivers = {k: (names[k],) for k, own in enumerate(functions) if own}
    #: How long each server sends: what it has been given, and its fair part of what is to come.
    busy = [0.0] * len(names)

    def fair_seconds(batch: int) -> float:
        """How long the batch's mappers would together take to send what the others lack of it."""
        lacked = all_functions - sum(len(functions[k]) for k in mappers[batch])
        return shares[batch] * lacked / sum(links[k] for k in mappers[batch])

    expected = [fair_seconds(batch) for batch in range(len(batches))]
    for seconds, senders in zip(expected, mappers, strict=True):
        for k in senders:
            busy[k] += seconds
    for batch in sorted(range(len(batches)), key=lambda batch: len(mappers[batch])):
        share = shares[batch]
        turns = []
        for k in mappers[batch]:
            busy[k] -= expected[batch]
            turns.append((busy[k] + share / links[k], k))
        heapify(turns)
        for reducer, receiver in receivers.items():
            if reducer in mappers[batch]:
                continue
            for function in functions[reducer]:
                finish, sender = turns[0]
                busy[sender] = finish
                heapreplace(turns, (finish + share / links[sender], sender))
                yield Message(names[sender], receiver, (Term(batch, function),))
