"""Counting what a plan sends and computes, and what any shuffle for its placement must send.

Sizes here are in units of one function's value on one job's whole input. Fractions are slow and a
plan's batches and messages are much alike, so everything is counted first and divided last.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import chain, groupby, islice
from math import lcm
from typing import Any, TypeVar

from design.plan.elements import Batch, Message, Server

Key = TypeVar("Key", bound=Hashable)
Ratio = tuple[int, int]
Names = tuple[str, ...]
Reducers = Sequence[Names]


def value_sizes(batches: Sequence[Batch], sums: bool) -> list[Ratio]:
    """The size of one function's value on each batch."""
    return [(1, 1)] * len(batches) if sums else [b.share.as_integer_ratio() for b in batches]


def message_sizes(messages: Sequence[Message], sizes: Sequence[Ratio]) -> list[Ratio]:
    """The size of each message, which is that of its longest term."""
    kinds = list(set(sizes))
    if len(kinds) == 1 and not [t for m in messages for t in m.terms if t.parts > 1]:
        return kinds * len(messages)
    number = {size: i for i, size in enumerate(kinds)}
    kind = [number[size] for size in sizes]

    @cache
    def longest(shape: frozenset[tuple[int, int, int]]) -> Ratio:
        return max(
            Fraction(*kinds[k]) * span / parts for k, span, parts in shape
        ).as_integer_ratio()

    return [
        longest(frozenset({(kind[t.batch], t.span, t.parts) for t in message.terms}))
        for message in messages
    ]


def total(sizes: Iterable[Ratio]) -> Fraction:
    return sum((Fraction(n * top, low) for (top, low), n in Counter(sizes).items()), Fraction())


def totals(sizes: Iterable[tuple[Key, Ratio]]) -> defaultdict[Key, Fraction]:
    """The sum of the sizes under each key."""
    sums: defaultdict[Key, Fraction] = defaultdict(Fraction)
    for (key, (top, low)), n in Counter(sizes).items():
        sums[key] += Fraction(n * top, low)
    return sums


def by_server(parties: Iterable[Names], sizes: Iterable[Ratio]) -> defaultdict[str, Fraction]:
    """For each server, the sum of the sizes to which it is a party."""
    alike: dict[Ratio, list[Names]] = defaultdict(list)
    left = iter(parties)
    for size, run in groupby(sizes):
        alike[size] += islice(left, len(list(run)))
    return totals(
        (name, (n * top, low))
        for (top, low), lists in alike.items()
        for name, n in Counter(chain.from_iterable(lists)).items()
    )


def lacked(
    reducers: Reducers, batches: Sequence[Batch], sizes: Sequence[Ratio]
) -> dict[tuple[int, int], Fraction]:
    """For each (t, d), the size of the values that t servers hold and d ≥ 1 reducers lack."""
    own = defaultdict(int, Counter(names[0] for names in reducers if len(names) == 1))
    shared = Counter(frozenset(names) for names in reducers if len(names) > 1)
    alone = sum(own.values())

    def counts() -> Iterator[tuple[tuple[int, int], Ratio]]:
        held = [(len(b.mappers), sum(map(own.__getitem__, b.mappers))) for b in batches]
        for ((t, n), (top, low)), alike in Counter(zip(held, sizes, strict=True)).items():
            yield (t, 1), (alike * top * (alone - n), low)
        for names, n in shared.items():
            for batch, (top, low) in zip(batches, sizes, strict=True):
                yield (len(batch.mappers), len(names.difference(batch.mappers))), (top * n, low)

    return {(t, d): size for (t, d), size in totals(counts()).items() if d and size}


def least_sent(t: int, d: int) -> Fraction:
    """The least that a value costs, over its size, if t servers hold it and d reducers lack it.

    This is the counting bound of Li, Maddah-Ali, Yu and Avestimehr. It holds with forwarding too:
    its proof needs only that a message follows from its sender's values and earlier messages.
    """
    return Fraction(d, t + d - 1) if t and d else Fraction()


def least_sent_for_sums(reducers: Reducers, batches: Sequence[Batch]) -> Fraction:
    """The counting bound, on the one batch of each sum that costs the most.

    A shuffle that delivers a sum must deliver that batch's value when the others are all zero.
    """
    jobs = defaultdict(set)
    for batch in batches:
        jobs[batch.job].add(frozenset(batch.mappers))
    least = Fraction()
    for names, n in Counter(map(frozenset, reducers)).items():
        for job in jobs.values():
            kinds = {(len(mappers), len(names - mappers)) for mappers in job}
            least += n * max(least_sent(t, d) for t, d in kinds)
    return least


def most_jobs_lacked(servers: Sequence[Server], batches: Sequence[Batch]) -> int:
    """With sums, the most totals that one server must receive."""
    jobs: dict[int, set[str]] = {}
    for batch in batches:
        jobs.setdefault(batch.job, set(batch.mappers)).intersection_update(batch.mappers)
    held = Counter(name for job in jobs.values() for name in job)
    return max(len(server.reduces) * (len(jobs) - held[server.name]) for server in servers)


def coded(
    servers: Sequence[Server],
    reducers: Reducers,
    batches: Sequence[Batch],
    messages: Sequence[Message],
) -> Fraction:
    """The values that mappers send or cancel and do not reduce, each weighed by its share."""
    bit = {server.name: 1 << i for i, server in enumerate(servers)}
    bits = cache(lambda names: sum(map(bit.__getitem__, names)))
    mappers = [sum(map(bit.__getitem__, batch.mappers)) for batch in batches]
    shares = value_sizes(batches, sums=False)
    common = lcm(*{low for _, low in shares})
    weights = [top * (common // low) for top, low in shares]
    # For each function and batch, who sends or receives a message with that value in it. Lists are
    # twice as quick as dicts, but only a plan that sends many of its values may spend the memory.
    dense = len(batches) * len(reducers) <= 32 * len(messages)
    users: list[Any] = [[0] * len(batches) if dense else defaultdict(int) for _ in reducers]
    for message in messages:
        parties = bit[message.sender] | bits(message.receivers)
        for term in message.terms:
            users[term.function][term.batch] |= parties
            if term.plus:
                for batch in term.plus:
                    users[term.function][batch] |= parties
    work = 0
    for names, used in zip(reducers, users, strict=True):
        others = ~bits(names)
        rows = (
            zip(used, mappers, weights, strict=True)
            if dense
            else ((used[b], mappers[b], weights[b]) for b in used)
        )
        work += sum([(who & held & others).bit_count() * n for who, held, n in rows if who])
    return Fraction(work, common)
