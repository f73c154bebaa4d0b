"""Measure a cluster, in a fixed number of short trials that its workers run at the same time.

speeds:     all compute
links:      all download from a few others | a good one downloads from many | so does a poorer one
multicast:  one sends, and the others time what arrives
"""

import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from ipaddress import IPv4Network
from statistics import mean
from typing import Any, TypeVar

from msgspec import Struct

from executor.planning import figures, trials
from executor.planning.figures import ALIKE_SPEEDS, Flows, Links
from executor.planning.workers import in_good_time
from executor.transports.multicast import PORTS

T = TypeVar("T")
#: ask(address, request)
Ask = Callable[[str, trials.Trial[Any]], Awaitable[Any]]

# Seconds. A container's quota of processor time is dealt out in tenths of a second.
COMPUTE, WARM_UP, DOWNLOAD, MULTICAST = 0.1, 0.04, 0.12, 0.13
LATE = 4.0  # after which a trial ends, however few workers have answered
A_REQUEST = 0.01  # more for each worker, since the client asks them one after another

#: The workers that each downloads from when all do, and that one does alone.
PEERS, SPOKES = 4, 8
#: A worker that carries this many times less than the next has been shown to have a thin link.
THIN = 3
#: Multicast is limited if a worker gets less than this share of what its link could have brought.
ARRIVING = 0.6


class Processor(Struct, frozen=True):
    """One worker. Its speeds are of a stock mapping task, in bytes a second."""

    hardware: trials.Hardware
    #: With all workers busy.
    speed: float
    #: With a processor wholly to itself.
    core: float


def pooled(hardware: Mapping[str, trials.Hardware]) -> dict[str, trials.Hardware]:
    """Each worker with the processors that it competes for, as if those were a machine.

    Workers that srun or taskset has bound to different processors are not in each other's way.
    """
    pools: list[set[str]] = []
    for worker, own in hardware.items():
        rivals = [pool for pool in pools if any(_compete(own, hardware[w]) for w in pool)]
        pools = [pool for pool in pools if pool not in rivals]
        pools.append({worker}.union(*rivals))
    found = {}
    for number, pool in enumerate(pools):
        affinities = {hardware[worker].affinity for worker in pool}
        for worker in pool:
            own = hardware[worker]
            cpus = own.cpus
            if len(affinities) > 1 and cpus == len(own.affinity):  # no quota holds it lower
                cpus = len(frozenset().union(*affinities))
            found[worker] = trials.Hardware(f"{own.machine}/{number}", cpus, own.memory)
    return found


def _compete(one: trials.Hardware, other: trials.Hardware) -> bool:
    if one.machine != other.machine:
        return False
    return one.affinity == other.affinity or bool(one.affinity & other.affinity)


class Trials:
    """One measurement. A worker that falls silent is dropped, so it is waited for only once."""

    def __init__(self, ask: Ask, workers: Sequence[str]) -> None:
        self._ask, self.workers = ask, list(workers)

    async def _each(self, requests: Mapping[str, trials.Trial[T]]) -> dict[str, T]:
        asked = [worker for worker in self.workers if worker in requests]
        longest = LATE + A_REQUEST * len(asked)
        answers = await in_good_time(lambda w: self._ask(w, requests[w]), asked, longest)
        self.workers = [w for w in self.workers if w in answers or w not in requests]
        return answers

    async def _all(self, request: trials.Trial[T]) -> dict[str, T]:
        return await self._each(dict.fromkeys(self.workers, request))

    async def finish(self) -> None:
        await self._all(trials.Finish())

    async def processors(self, hardware: Mapping[str, trials.Hardware]) -> dict[str, Processor]:
        readings = await self._all(trials.Compute(COMPUTE))
        hardware = pooled(hardware)
        on = {worker: hardware[worker].machine for worker in readings}
        machines: dict[str, list[float]] = defaultdict(list)
        for worker, reading in readings.items():
            machines[on[worker]].append(reading.by_processor)
        # Workers move between their machine's processors, which may differ for a moment.
        means = {machine: mean(seen) for machine, seen in machines.items()}
        cores = figures.evened({worker: means[on[worker]] for worker in readings}, ALIKE_SPEEDS)
        busy = {}
        for worker, reading in readings.items():
            crowd = len(machines[on[worker]]) / hardware[worker].cpus
            busy[worker] = figures.busy_speed(reading.by_clock, cores[worker], crowd)
        speeds = figures.evened(busy, ALIKE_SPEEDS)
        return {
            worker: Processor(hardware[worker], *map(figures.rounded, (speed, cores[worker])))
            for worker, speed in speeds.items()
        }

    async def links(self) -> Links | None:
        """None if no two workers reach each other over TCP or TLS."""
        workers, count = self.workers, min(PEERS, len(self.workers) - 1)
        twice = workers * 2
        ring = {worker: tuple(twice[n + 1 : n + 1 + count]) for n, worker in enumerate(workers)}
        await self._each({worker: trials.Connect(peers) for worker, peers in ring.items()})
        everyone = await self._flows(ring)
        if not any(everyone.values()):
            return None
        carried = figures.carried(workers, everyone)
        ranked = sorted(workers, key=carried.__getitem__)
        good = figures.tiers({w: carried[w] for w in ranked if w in self.workers}, THIN)[0]
        stars = {good[-1]: await self._star(good[-1], ranked)}
        # On a medium, a small share may be bad luck, so it proves nothing about a link.
        shared = figures.links(ranked, everyone, stars).shared
        doubtful = [w for w in ranked if w in self.workers] if shared else good
        poorest, middle = doubtful[0], doubtful[len(doubtful) // 2]
        if poorest not in stars:
            stars[poorest] = await self._star(poorest, ranked)
        found, both_ways = figures.links(ranked, everyone, stars), None
        if found.shared and len({*found.rates.values()}) > 1:
            # With thin links, all together may carry little more than the best even on a switch.
            both_ways = await self._star(good[-1], ranked, both_ways=True)
            found = figures.links(ranked, everyone, stars, both_ways)
        if found.shared and middle not in stars and found.rates[middle] < max(found.rates.values()):
            # Either that one link is thin or all but the best are. A third hub speaks for the rest.
            stars[middle] = await self._star(middle, ranked)
            ranked.remove(middle)
            ranked.insert(ranked.index(poorest) + 1, middle)
            found = figures.links(ranked, everyone, stars, both_ways)
        return found

    async def _star(self, hub: str, ranked: Sequence[str], both_ways: bool = False) -> Flows:
        spokes = [worker for worker in ranked if worker != hub and worker in self.workers][-SPOKES:]
        peers = {hub: tuple(spokes), **dict.fromkeys(spokes if both_ways else (), (hub,))}
        return await self._flows(peers)

    async def _flows(self, peers: Mapping[str, tuple[str, ...]]) -> Flows:
        requests = {w: trials.Download(some, WARM_UP, DOWNLOAD) for w, some in peers.items()}
        answers = await self._each(requests)
        return {(peer, w): rate for w, rates in answers.items() for peer, rate in rates.items()}

    async def multicast(self, links: Links, groups: str, ttl: int) -> float:
        """The rate at which it reaches every worker that has the link for it, or 0."""
        network = IPv4Network(groups)
        group = str(network[secrets.randbelow(network.num_addresses)])
        channel = trials.Channel(group, secrets.choice(PORTS), secrets.token_bytes(8))
        sender = max(self.workers, key=links.rates.__getitem__)
        rate, others = links.rates[sender], [w for w in self.workers if w != sender]
        await self._each(dict.fromkeys(others, trials.Listen(channel)))
        await self._each({sender: trials.Multicast(channel, ttl, rate, MULTICAST)})
        arrived = await self._each(dict.fromkeys(others, trials.Arrivals()))
        if not (arrived and all(arrived.values())):
            return 0.0
        limited = [got for w, got in arrived.items() if got < ARRIVING * links.rates[w]]
        return figures.rounded_rate(min(limited)) if limited else rate
