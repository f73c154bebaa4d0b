"""Estimates of a cluster's processors and network, from the readings of short, noisy trials.

A trial can show less than the truth, because something else was in the way, but hardly more. So a
capacity is the most that was seen. Workers whose readings differ only by chance then get one
figure, and it is rounded, so that the next measurement gives the same plans.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import floor, inf, log, log10
from statistics import mean, median_high, median_low
from typing import TypeVar

from msgspec import Struct

W = TypeVar("W")

#: Ten steps to a decade, which include the usual rates of links.
STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8, 10)
#: Bytes on the wire for each byte that TCP delivers.
HEADERS = 1.05
# Readings that differ by less than these factors are put down to chance.
ALIKE_LINKS = 1.4
ALIKE_SPEEDS = 1.6
#: In a short trial, a worker that shares processors may get this many times less than its due.
BAD_LUCK = 3.0
#: Multicast is limited if a worker gets less than this share of what its link could have brought.
ARRIVING = 0.6


def rounded(value: float) -> float:
    decade = 10.0 ** floor(log10(value))
    return decade * min(STEPS, key=lambda step: abs(log(step * decade / value)))


def rounded_rate(delivered: float) -> float:
    """The rate of a link that delivered this many bytes a second: a round number of bits."""
    return rounded(max(delivered, 1) * HEADERS * 8) / 8


def tiers(readings: Mapping[W, float], gap: float) -> list[list[W]]:
    """Group the workers, best tier first, between readings that differ by the factor `gap`."""
    found: list[list[W]] = []
    tier_of = {}
    previous = inf
    for worker in sorted(readings, key=readings.__getitem__, reverse=True):
        if readings[worker] * gap < previous:
            found.append([])
        tier_of[worker] = found[-1]
        previous = readings[worker]
    for worker in readings:
        tier_of[worker].append(worker)
    return found


# Processors. Workers that may run on the same ones share them equally when all are busy.


class Hardware(Struct, frozen=True):
    """What a worker's system says."""

    host: str
    #: How many processors it may use at once.
    cpus: int
    memory: int
    #: The numbers of the processors that it may run on, where the system tells.
    affinity: frozenset[int]


class Speeds(Struct, frozen=True):
    """Of the benchmark, a word count that `probe` runs on each worker, in bytes a second."""

    #: With all workers busy.
    busy: float
    #: With a processor wholly to itself.
    alone: float


class Processor(Struct, frozen=True):
    """One worker's figures."""

    speeds: Speeds
    memory: int
    #: If it is one of several workers on too few processors: a name for those, and their number.
    machine: str | None = None
    cores: int | None = None


def processors(
    hardware: Mapping[str, Hardware], readings: Mapping[str, Speeds]
) -> dict[str, Processor]:
    """The figures of the workers that gave a reading."""
    groups = _competing_groups({worker: hardware[worker] for worker in readings})
    alone: dict[str, float] = {}
    for group in groups:  # workers move between its processors, which may differ for a moment
        alone.update(dict.fromkeys(group, mean(readings[worker].alone for worker in group)))
    alone = _tier_means(alone)

    busy = {worker: reading.busy for worker, reading in readings.items()}
    machines: dict[str, str] = {}
    cores: dict[str, int] = {}
    for number, group in enumerate(groups, 1):
        count = _cores([hardware[worker] for worker in group])
        if count >= len(group):
            continue
        for worker in group:
            machines[worker] = f"m{number}"
            cores[worker] = count
            # The system shares processors out fairly, but not within so short a trial.
            due = alone[worker] * count / len(group)
            if busy[worker] * BAD_LUCK > due:
                busy[worker] = due

    found = {}
    for worker, speed in _tier_means(busy).items():
        speeds = Speeds(rounded(speed), rounded(alone[worker]))
        memory = hardware[worker].memory
        found[worker] = Processor(speeds, memory, machines.get(worker), cores.get(worker))
    return found


def _competing_groups(hardware: Mapping[str, Hardware]) -> list[list[str]]:
    """Group the workers that may run on the same processors. srun or taskset may part them."""
    groups: list[list[str]] = []
    for worker, own in hardware.items():
        merged = [worker]
        for group in list(groups):
            if any(_compete(own, hardware[other]) for other in group):
                groups.remove(group)
                merged += group
        groups.append(merged)
    return groups


def _compete(one: Hardware, other: Hardware) -> bool:
    overlap = one.affinity == other.affinity or not one.affinity.isdisjoint(other.affinity)
    return one.host == other.host and overlap


def _cores(group: Sequence[Hardware]) -> int:
    if any(own.cpus == len(own.affinity) for own in group):  # no quota holds the group lower
        return len(frozenset().union(*(own.affinity for own in group)))
    return max(own.cpus for own in group)


def _tier_means(speeds: Mapping[str, float]) -> dict[str, float]:
    """Replace each worker's speed by the mean of those that are alike."""
    evened = dict(speeds)
    for tier in tiers(speeds, ALIKE_SPEEDS):
        evened.update(dict.fromkeys(tier, mean(speeds[worker] for worker in tier)))
    return evened


# The network. Bytes pass their sender's link, their receiver's link and, if there is one, a medium.


class Flow(Struct, frozen=True):
    sender: str
    receiver: str
    #: In bytes a second.
    rate: float


#: The flows of one trial, which ran at the same time.
Flows = Sequence[Flow]


class Links(Struct, frozen=True):
    shared: bool
    #: Of each worker's link. If the network is `shared`, the highest is also the medium's rate.
    rates: dict[str, float]


@dataclass
class Traffic:
    """What the network carried in the trials so far."""

    workers: Sequence[str]
    #: The trial in which all workers downloaded at once.
    everyone: Flows
    #: By each worker that downloaded with the network to itself, and so showed its own link.
    alone: dict[str, Flows] = field(default_factory=dict)
    #: The best of those, sending and receiving at once.
    both_ways: Flows = ()

    def ranked(self) -> list[str]:
        """The workers by what each carried when all were busy, the best last."""
        return sorted(self.workers, key=carried([self.everyone]).__getitem__)

    def links(self) -> Links:
        """Each link's rate. It shows no more than its peers can fill, but no job can use more."""
        trials = [self.everyone, *self.alone.values(), self.both_ways]
        shown = carried(trials)
        alone = {name: carried([self.everyone, own])[name] for name, own in self.alone.items()}
        total = max(map(_total_rate, trials))
        # On a switch, all flows together would have carried much more than any one link.
        shared = total < ALIKE_LINKS * max(shown.values())

        # A worker that was not tried alone may have been held back. On a switch, it is as good as
        # any that was and that it beat. On a full medium its share was only luck, so there it is
        # like a typical one of those.
        at_least = median_high(alone.values()) if shared else 0.0
        estimates = {}
        for worker in self.ranked():
            estimates[worker] = alone.get(worker, max(shown[worker], at_least))
            if worker in alone and not shared:
                at_least = alone[worker]

        rates = {}
        for number, tier in enumerate(tiers(estimates, ALIKE_LINKS)):
            is_the_medium = shared and number == 0
            rate = total if is_the_medium else median_low(estimates[worker] for worker in tier)
            rates.update(dict.fromkeys(tier, rounded_rate(rate)))
        return Links(shared, rates)


def _total_rate(trial: Flows) -> float:
    return sum(flow.rate for flow in trial)


def carried(trials: Iterable[Flows]) -> Mapping[str, float]:
    """The most that each worker's link carried in one direction. It is 0 for any other name."""
    most: dict[str, float] = defaultdict(float)
    for trial in trials:
        sent: dict[str, float] = defaultdict(float)
        received: dict[str, float] = defaultdict(float)
        for flow in trial:
            sent[flow.sender] += flow.rate
            received[flow.receiver] += flow.rate
        for worker in {*sent, *received}:
            most[worker] = max(most[worker], sent[worker], received[worker])
    return most


def multicast_rate(sent: float, arrived: Mapping[str, float], links: Links) -> float:
    """The rate `sent`, or a lower one that arrived for no fault of a link. 0 if any got none."""
    if not arrived or not all(arrived.values()):
        return 0.0
    limited = [rate for worker, rate in arrived.items() if rate < ARRIVING * links.rates[worker]]
    return rounded_rate(min(limited)) if limited else sent


class JobCosts(Struct, frozen=True):
    """What a user's job was seen to cost, on a sample of its input."""

    #: Bytes of values for each byte of input.
    value_ratio: float
    #: Bytes of input mapped, and of values reduced, in a second of one processor.
    map_speed: float
    reduce_speed: float
