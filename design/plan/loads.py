"""Counting what a plan sends and computes, and what any shuffle for its placement must send.

Sizes here are in units of one function's value on one job's whole input. Fractions are slow and a
plan's batches and messages are much alike, so everything is counted first and divided last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import chain, groupby, islice
from math import lcm
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from design.plan import Batch, Message, Plan

#: A fraction as its numerator and denominator, which is quick to hash and to count.
Ratio = tuple[int, int]
ServerNames = tuple[str, ...]


class Lacked(NamedTuple):
    """A kind of value: how many servers hold it, and how many of its reducers lack it."""

    holders: int
    wanters: int


def value_sizes(batches: Sequence[Batch], sums: bool) -> list[Ratio]:
    """The size of one function's value on each batch."""
    if sums:
        return [(1, 1)] * len(batches)
    return [batch.share.as_integer_ratio() for batch in batches]


def message_sizes(messages: Sequence[Message], sizes: Sequence[Ratio]) -> list[Ratio]:
    """The size of each message, which is that of its longest term."""
    kinds = list(set(sizes))
    if len(kinds) == 1 and not _any_cut(messages):
        return kinds * len(messages)
    number = {size: i for i, size in enumerate(kinds)}
    kind = [number[size] for size in sizes]

    @cache
    def longest(shape: frozenset[tuple[int, int, int]]) -> Ratio:
        lengths = [Fraction(*kinds[k]) * span / parts for k, span, parts in shape]
        return max(lengths).as_integer_ratio()

    found = []
    for message in messages:
        shape = {(kind[term.batch], term.span, term.parts) for term in message.terms}
        found.append(longest(frozenset(shape)))
    return found


def _any_cut(messages: Sequence[Message]) -> bool:
    for message in messages:
        for term in message.terms:
            if term.parts > 1:
                return True
    return False


def total(sizes: Iterable[Ratio]) -> Fraction:
    found = Fraction()
    for size, count in Counter(sizes).items():
        found += count * Fraction(*size)
    return found


def by_server(parties: Iterable[ServerNames], sizes: Iterable[Ratio]) -> defaultdict[str, Fraction]:
    """For each server, the sum of the sizes to which it is a party."""
    alike: dict[Ratio, list[ServerNames]] = defaultdict(list)
    left = iter(parties)
    for size, run in groupby(sizes):
        alike[size] += islice(left, len(list(run)))
    sums: defaultdict[str, Fraction] = defaultdict(Fraction)
    for (top, low), of_that_size in alike.items():
        for name, count in Counter(chain.from_iterable(of_that_size)).items():
            sums[name] += Fraction(count * top, low)
    return sums


def lacked(plan: Plan, sizes: Sequence[Ratio]) -> dict[Lacked, Fraction]:
    """The size of the values of each kind that some reducer lacks."""
    reduced_alone: dict[str, int] = defaultdict(int)
    reduced_together: Counter[frozenset[str]] = Counter()
    for names in plan.reducers:
        if len(names) == 1:
            reduced_alone[names[0]] += 1
        elif names:
            reduced_together[frozenset(names)] += 1
    all_alone = sum(reduced_alone.values())
    # The number of values, by their holders, their wanters and their size.
    values: dict[tuple[int, int, Ratio], int] = defaultdict(int)
    for batch, size in zip(plan.batches, sizes, strict=True):
        holders = len(batch.mappers)
        values[holders, 1, size] += all_alone - sum(map(reduced_alone.__getitem__, batch.mappers))
        for group, functions in reduced_together.items():
            values[holders, len(group.difference(batch.mappers)), size] += functions
    found: dict[Lacked, Fraction] = defaultdict(Fraction)
    for (holders, wanters, size), count in values.items():
        if wanters and count:
            found[Lacked(holders, wanters)] += count * Fraction(*size)
    return dict(found)


def least_sent(t: int, d: int) -> Fraction:
    """The least that a value costs, over its size, if t servers hold it and d reducers lack it.

    This is the counting bound of Li, Maddah-Ali, Yu and Avestimehr. It holds with forwarding too:
    its proof needs only that a message follows from its sender's values and earlier messages.
    """
    return Fraction(d, t + d - 1) if t and d else Fraction()


def least_sent_for_sums(plan: Plan) -> Fraction:
    """The counting bound, on the one batch of each sum that costs the most.

    A shuffle that delivers a sum must deliver that batch's value when the others are all zero.
    """
    jobs = defaultdict(set)
    for batch in plan.batches:
        jobs[batch.job].add(frozenset(batch.mappers))
    least = Fraction()
    for names, n in Counter(map(frozenset, plan.reducers)).items():
        for job in jobs.values():
            kinds = {(len(mappers), len(names - mappers)) for mappers in job}
            least += n * max(least_sent(t, d) for t, d in kinds)
    return least


def most_jobs_lacked(plan: Plan) -> int:
    """With sums, the most totals that one server must receive."""
    jobs: dict[int, set[str]] = {}  # the servers that map all of each
    for batch in plan.batches:
        jobs.setdefault(batch.job, set(batch.mappers)).intersection_update(batch.mappers)
    held = Counter(chain(*jobs.values()))
    return max(len(server.reduces) * (len(jobs) - held[server.name]) for server in plan.servers)


def coded(plan: Plan) -> Fraction:
    """The values that mappers send or cancel and do not reduce, each weighed by its share."""
    batches = plan.batches
    reducers = plan.reducers
    # A set of servers is a bit mask here.
    bit = {server.name: 1 << i for i, server in enumerate(plan.servers)}
    bits = cache(lambda names: sum(map(bit.__getitem__, names)))
    mappers = [sum(map(bit.__getitem__, batch.mappers)) for batch in batches]
    shares = value_sizes(batches, sums=False)
    common = lcm(*{low for _, low in shares})
    weights = [top * (common // low) for top, low in shares]
    # For each function and batch, who sends or receives a message with that value in it. Lists are
    # twice as quick as dicts, but only a plan that sends many of its values may spend the memory.
    users: Sequence[list[int] | dict[int, int]]
    if len(batches) * len(reducers) <= 32 * len(plan.messages):
        users = [[0] * len(batches) for _ in reducers]
    else:
        users = [defaultdict(int) for _ in reducers]
    for message in plan.messages:
        parties = bit[message.sender] | bits(message.receivers)
        for term in message.terms:
            users[term.function][term.batch] |= parties
            if term.plus:
                for batch in term.plus:
                    users[term.function][batch] |= parties
    work = 0
    for names, used in zip(reducers, users, strict=True):
        not_reducing = ~bits(names)
        by_batch = used.items() if isinstance(used, dict) else enumerate(used)
        for batch, parties in by_batch:
            if parties:
                work += (parties & mappers[batch] & not_reducing).bit_count() * weights[batch]
    return Fraction(work, common)
