"""Counting what a plan sends and computes, and what any shuffle for its placement must send.

Sizes here are in units of one function's value on one job's whole input. Fractions are slow and a
plan's batches and messages are much alike, so everything is counted first and divided last.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import TypeVar

from design.plan.elements import Batch, Message, Server

Key = TypeVar("Key", bound=Hashable)
Ratio = tuple[int, int]
Reducers = Sequence[tuple[str, ...]]


def value_sizes(batches: Sequence[Batch], sums: bool) -> list[Ratio]:
    """The size of one function's value on each batch."""
    return [(1, 1)] * len(batches) if sums else [b.share.as_integer_ratio() for b in batches]


def message_sizes(messages: Iterable[Message], sizes: Sequence[Ratio]) -> list[Ratio]:
    """The size of each message, which is that of its longest term."""
    kinds = list(set(sizes))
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


def lacked(
    reducers: Reducers, batches: Sequence[Batch], sizes: Sequence[Ratio]
) -> dict[tuple[int, int], Fraction]:
    """For each (t, d), the size of the values that t servers hold and d ≥ 1 reducers lack."""
    own = Counter(names[0] for names in reducers if len(names) == 1)
    shared = Counter(frozenset(names) for names in reducers if len(names) > 1)
    alone = own.total()

    def counts() -> Iterator[tuple[tuple[int, int], Ratio]]:
        for batch, (top, low) in zip(batches, sizes, strict=True):
            t = len(batch.mappers)
            yield (t, 1), (top * (alone - sum(map(own.__getitem__, batch.mappers))), low)
            for names, n in shared.items():
                yield (t, len(names.difference(batch.mappers))), (top * n, low)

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


def most_lacked(servers: Sequence[Server], batches: Sequence[Batch], sums: bool) -> Fraction:
    """The most that one server must receive."""
    if sums:
        jobs: dict[int, set[str]] = {}
        for batch in batches:
            jobs.setdefault(batch.job, set(batch.mappers)).intersection_update(batch.mappers)
        whole, held = len(jobs), totals((name, (1, 1)) for job in jobs.values() for name in job)
    else:
        mappers: dict[Ratio, list[str]] = defaultdict(list)
        for batch in batches:
            mappers[batch.share.as_integer_ratio()] += batch.mappers
        whole, held = (
            1,
            totals(
                (name, (n * top, low))
                for (top, low), names in mappers.items()
                for name, n in Counter(names).items()
            ),
        )
    return max(len(server.reduces) * (whole - held[server.name]) for server in servers)


def computed(
    servers: Sequence[Server],
    reducers: Reducers,
    batches: Sequence[Batch],
    messages: Iterable[Message],
) -> Fraction:
    """The values that their mappers reduce, send or cancel, each weighed by its batch's share."""
    bit = {server.name: 1 << i for i, server in enumerate(servers)}

    @cache
    def bits(names: tuple[str, ...]) -> int:
        return sum(map(bit.__getitem__, names))

    # For each batch and function, who sends or receives a message with that value in it.
    users: list[dict[int, int]] = [{} for _ in batches]
    for message in messages:
        parties = bit[message.sender] | bits(message.receivers)
        for term in message.terms:
            used, f = users[term.batch], term.function
            used[f] = used[f] | parties if f in used else parties
            for batch in term.plus:
                users[batch][f] = users[batch].get(f, 0) | parties
    others = [~bits(names) for names in reducers]
    reduces = {server.name: len(server.reduces) for server in servers}

    def work(batch: Batch, used: dict[int, int]) -> Ratio:
        mappers = sum(map(bit.__getitem__, batch.mappers))
        count = sum(map(reduces.__getitem__, batch.mappers))
        count += sum([(who & mappers & others[f]).bit_count() for f, who in used.items()])
        return count * batch.share.numerator, batch.share.denominator

    return total(map(work, batches, users))
