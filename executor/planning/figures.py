"""The model of a cluster: what short, noisy trials show of its processors and its network.

A trial can show less than the truth, because something else was in the way, but hardly more. So a
capacity is the most that it was seen to do. Workers whose figures differ only by chance then get
one figure, and it is rounded, so that the next measurement gives the same plans.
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
    """Bytes a second that are round in bits, as links are sold."""
    return rounded(max(delivered, 1) * HEADERS * 8) / 8


def tiers(readings: Mapping[W, float], gap: float) -> list[list[W]]:
    """Workers that are alike, the best tier first. Each tier keeps the workers' order."""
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
    """Of a stock mapping task, in bytes a second."""

    #: With all workers busy.
    busy: float
    #: With a processor wholly to itself.
    alone: float


class Processor(Struct, frozen=True):
    """One worker's figures."""

    speeds: Speeds
    memory: int
    #: If it is one of more workers than they have processors: a name for those, and their number.
    machine: str | None = None
    cores: int | None = None


def processors(
    hardware: Mapping[str, Hardware], readings: Mapping[str, Speeds]
) -> dict[str, Processor]:
    """The figures of the workers that gave a reading."""
    pools = _pools({worker: hardware[worker] for worker in readings})
    alone: dict[str, float] = {}
    for pool in pools:  # workers move between its processors, which may differ for a moment
        alone.update(dict.fromkeys(pool, mean(readings[worker].alone for worker in pool)))
    alone = _evened(alone)

    busy = {worker: reading.busy for worker, reading in readings.items()}
    machines: dict[str, str] = {}
    cores: dict[str, int] = {}
    for number, pool in enumerate(pools, 1):
        count = _cores([hardware[worker] for worker in pool])
        if count >= len(pool):
            continue
        for worker in pool:
            machines[worker] = f"m{number}"
            cores[worker] = count
            # The system shares processors out fairly, but not within so short a trial.
            due = alone[worker] * count / len(pool)
            if busy[worker] * BAD_LUCK > due:
                busy[worker] = due

    found = {}
    for worker, speed in _evened(busy).items():
        speeds = Speeds(rounded(speed), rounded(alone[worker]))
        memory = hardware[worker].memory
        found[worker] = Processor(speeds, memory, machines.get(worker), cores.get(worker))
    return found


def _pools(hardware: Mapping[str, Hardware]) -> list[list[str]]:
    """Workers that compete for processors. Those that srun or taskset has bound apart do not."""
    pools: list[list[str]] = []
    for worker, own in hardware.items():
        merged = [worker]
        for pool in list(pools):
            if any(_compete(own, hardware[other]) for other in pool):
                pools.remove(pool)
                merged += pool
        pools.append(merged)
    return pools


def _compete(one: Hardware, other: Hardware) -> bool:
    overlap = one.affinity == other.affinity or not one.affinity.isdisjoint(other.affinity)
    return one.host == other.host and overlap


def _cores(pool: Sequence[Hardware]) -> int:
    if any(own.cpus == len(own.affinity) for own in pool):  # no quota holds the pool lower
        return len(frozenset().union(*(own.affinity for own in pool)))
    return max(own.cpus for own in pool)


def _evened(speeds: Mapping[str, float]) -> dict[str, float]:
    """Each worker with the mean of its tier."""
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


#: Those of one trial, which ran at the same time.
Flows = Sequence[Flow]


class Links(Struct, frozen=True):
    shared: bool
    #: Of each worker's link. On a shared medium, the best of them is the medium's.
    rates: dict[str, float]


@dataclass
class Traffic:
    """What the network carried in the trials so far."""

    workers: Sequence[str]
    #: All workers at once.
    everyone: Flows
    #: A *hub* is a worker that has had the network to itself, and so has shown its own link.
    alone: dict[str, Flows] = field(default_factory=dict)
    #: The best hub, sending and receiving at once.
    both_ways: Flows = ()

    def ranked(self) -> list[str]:
        """The workers by what each carried when all were busy, the best last."""
        return sorted(self.workers, key=carried([self.everyone]).__getitem__)

    def links(self) -> Links:
        """A link shows no more than its peers can fill, but nor can a job use more of it."""
        trials = [self.everyone, *self.alone.values(), self.both_ways]
        shown = carried(trials)
        hubs = {hub: carried([self.everyone, own])[hub] for hub, own in self.alone.items()}
        total = max(map(_total_rate, trials))
        shared = total < ALIKE_LINKS * max(shown.values())

        # Any other worker may have been held back. On a switch, it is as good as a hub that it
        # beat. Its share of a full medium is only luck, so there it is like a typical hub.
        at_least = median_high(hubs.values()) if shared else 0.0
        estimates = {}
        for worker in self.ranked():
            estimates[worker] = hubs.get(worker, max(shown[worker], at_least))
            if worker in hubs and not shared:
                at_least = hubs[worker]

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
    """The rate at which it reaches every worker that has the link for it, or 0."""
    if not arrived or not all(arrived.values()):
        return 0.0
    limited = [rate for worker, rate in arrived.items() if rate < ARRIVING * links.rates[worker]]
    return rounded_rate(min(limited)) if limited else sent


# A job


class JobCosts(Struct, frozen=True):
    #: Bytes of values for each byte of input.
    value_ratio: float
    #: Bytes of input mapped, and of values reduced, in a second of one processor.
    map_speed: float
    reduce_speed: float
