"""From noisy readings to round figures, which are the same from one measurement to the next."""

from collections.abc import Mapping, Sequence
from math import floor, log, log10
from statistics import mean, median
from typing import TypeVar

from msgspec import Struct

W = TypeVar("W")

#: Ten steps to a decade, which include the usual rates of links.
STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8, 10)
#: Bytes on the wire for each byte that TCP delivers.
HEADERS = 1.05
#: Readings that are closer than this are put down to chance.
ALIKE_LINKS, ALIKE_SPEEDS = 1.4, 1.6
#: In a short trial, a worker that shares processors may get this many times less than its due.
BAD_LUCK = 3.0

#: Bytes a second from one worker to another, all at the same time.
Flows = Mapping[tuple[str, str], float]


def rounded(value: float) -> float:
    decade = 10.0 ** floor(log10(value))
    return decade * min(STEPS, key=lambda step: abs(log(step * decade / value)))


def rounded_rate(delivered: float) -> float:
    """Bytes a second that are round in bits, as links are sold."""
    return rounded(max(delivered, 1) * HEADERS * 8) / 8


def tiers(readings: Mapping[W, float], gap: float) -> list[list[W]]:
    """Workers that are alike, the best tier first. Each tier keeps the workers' order."""
    number, previous, tier_of = -1, float("inf"), {}
    for worker in sorted(readings, key=readings.__getitem__, reverse=True):
        number += readings[worker] * gap < previous
        tier_of[worker], previous = number, readings[worker]
    found: list[list[W]] = [[] for _ in range(number + 1)]
    for worker in readings:
        found[tier_of[worker]].append(worker)
    return found


def evened(readings: Mapping[str, float], gap: float) -> dict[str, float]:
    """Each worker with the mean of its tier."""
    result = dict(readings)
    for tier in tiers(readings, gap):
        result.update(dict.fromkeys(tier, mean(readings[worker] for worker in tier)))
    return result


def busy_speed(by_clock: float, core: float, crowd: float) -> float:
    """A worker's speed while all are busy, with `crowd` workers for each processor of its machine.

    The system shares processors out fairly, but not within so short a trial.
    """
    due = core / crowd
    return due if crowd > 1 and by_clock * BAD_LUCK > due else by_clock


def carried(workers: Sequence[str], *trials: Flows) -> dict[str, float]:
    """The most that each worker's link carried in one direction. Its rate is at least that."""
    most = dict.fromkeys(workers, 0.0)
    for flows in trials:
        sent, received = dict.fromkeys(workers, 0.0), dict.fromkeys(workers, 0.0)
        for (sender, receiver), rate in flows.items():
            sent[sender] += rate
            received[receiver] += rate
        most = {worker: max(most[worker], sent[worker], received[worker]) for worker in workers}
    return most


class Links(Struct, frozen=True):
    shared: bool
    #: Of each worker's link. On a shared medium, the best of them is the medium's.
    rates: dict[str, float]


def links(
    ranked: Sequence[str],
    everyone: Flows,
    stars: Mapping[str, Flows],
    both_ways: Flows | None = None,
) -> Links:
    """Read the network from a trial of all workers at once, and trials of single hubs.

    `ranked` has the workers by what they carried in the first, the best last. There a worker may
    have been held back by its peers, the medium or the processors, so it is taken to be at least
    as good as any hub ranked below it. On a shared medium, all together carry no more than one,
    and a hub carries no more `both_ways` than it does one way.
    """
    rates, at_least = carried(ranked, everyone, *stars.values()), 0.0
    best = max(rates.values())
    shared = max(sum(everyone.values()), sum((both_ways or {}).values())) < ALIKE_LINKS * best
    for worker in ranked:
        rates[worker] = max(rates[worker], at_least)
        if worker in stars:
            at_least = rates[worker]
    for tier in tiers(rates, ALIKE_LINKS):
        # The most of several readings errs upwards, so a hub's own trial is the better figure.
        seen = [rates[worker] for worker in tier]
        exact = [sum(stars[hub].values()) for hub in tier if hub in stars]
        if shared and max(seen) == best:  # all together show the medium's rate too
            exact.append(sum(everyone.values()))
        rate = max(*exact, median(seen) / ALIKE_LINKS) if exact else median(seen) / HEADERS
        rates.update(dict.fromkeys(tier, rounded_rate(rate)))
    return Links(shared, rates)
