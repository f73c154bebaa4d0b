"""Measure a cluster by a few short trials, however large it is, and have it remember the figures.

    processors   all workers compute
    links        all download from a few others; then the best and the poorest each do so alone
    multicast    one sends, and the others time what arrives

`probe` is the workers' part, and `figures` says what the readings mean. The scheduler keeps the
result, so that all its clients make the same plans.
"""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import IPv4Network
from typing import TypeVar

import msgspec
from distributed import Client
from msgspec import Struct, structs

from executor import __version__
from executor.planning import figures, probe
from executor.planning.figures import Flow, Flows, Hardware, JobCosts, Links, Processor, Traffic
from executor.planning.probe import Channel, ClusterProbe, ProbeStep
from executor.planning.workers import LONGEST, Member, call, in_good_time, scheduler_of
from executor.settings import Settings
from executor.transports.multicast import PORTS

T = TypeVar("T")

KEY = ["coded-shuffle", __version__, "measurement"]
LOCK = "coded-shuffle-measuring"
TURN = 5  # seconds that a client waits for another's measurement
JOBS = 32  # whose costs are kept

LATE = 4.0  # seconds after which a trial ends, however few workers have answered
A_REQUEST = 0.01  # more for each worker, since the client asks them one after another
PEERS = 4  # that each worker downloads from when all do
SPOKES = 8  # that a hub downloads from alone


class Measurement(Struct, frozen=True):
    """Workers are known by their addresses. One that did not answer is missing."""

    processors: dict[str, Processor] = {}
    links: Links | None = None
    #: The rate at which multicast arrives, for each choice of groups and TTL that was tried.
    multicast: dict[str, float] = {}
    #: By a digest of the job and its input, the oldest first.
    jobs: dict[str, JobCosts] = {}

    def multicast_rate(self, settings: Settings) -> float | None:
        """0 if none arrives, and None if it was not tried."""
        return self.multicast.get(_scope(settings))

    def speeds(self, workers: Sequence[Member]) -> dict[Member, float]:
        """With all workers busy. It is 0 for one that did not answer."""
        found = {address: own.speeds.busy for address, own in self.processors.items()}
        return {worker: found.get(worker.address, 0.0) for worker in workers}

    def is_enough(self, network: Settings | None) -> bool:
        """Whether it has the speeds and, given a job's settings, the network that the job uses."""
        if network is None or len(self.processors) < 2:
            return bool(self.processors)
        if _may_multicast(network) and self.multicast_rate(network) is None:
            return False
        return self.links is not None


def _may_multicast(settings: Settings) -> bool:
    return settings.transport in ("auto", "multicast")


def _scope(settings: Settings) -> str:
    return f"{settings.multicast_groups} {settings.ttl}"


async def measured(
    client: Client, workers: Sequence[Member], network: Settings | None, fresh: bool = False
) -> Measurement:
    """The workers' speeds and, given a job's settings, the network as that job may use it.

    Only what the cluster does not remember is measured. A worker that leaves changes nothing, and
    a newcomer has everything measured again.
    """
    trials = Trials(client, workers)
    if not fresh:
        known = await _recall(client, trials.workers)
        if known.is_enough(network):
            return known
    async with _turn(client):
        try:
            hardware = await trials.open()
            known = Measurement() if fresh else await _recall(client, trials.workers)
            if not known.is_enough(network):
                known = await _completed(known, trials, hardware, network)
                await _keep(client, known)
        finally:
            await trials.all(ClusterProbe.finish)
    return known


async def _completed(
    known: Measurement, trials: "Trials", hardware: Mapping[str, Hardware], network: Settings | None
) -> Measurement:
    processors = known.processors
    if not processors:
        processors = figures.processors(hardware, await trials.all(ClusterProbe.compute))
    links = known.links
    multicast = dict(known.multicast)
    if network and not links and len(trials.workers) > 1:
        links = await measure_links(trials.workers, trials.download)
    if network and links and trials.workers and _may_multicast(network):
        multicast[_scope(network)] = await trials.multicast(links, network)
    answered = {worker: processors[worker] for worker in trials.workers}
    return Measurement(answered, links, multicast, known.jobs)


async def measure_links(
    workers: Sequence[str], download: Callable[[Mapping[str, Sequence[str]]], Awaitable[Flows]]
) -> Links | None:
    """`download` has each worker fetch from its peers. None says that no two reach each other."""
    count = min(PEERS, len(workers) - 1)
    ring = [*workers, *workers]
    everyone = await download({worker: ring[n + 1 :][:count] for n, worker in enumerate(workers)})
    if not any(flow.rate for flow in everyone):
        return None
    traffic = Traffic(workers, everyone)
    heard = {flow.sender for flow in everyone} | {flow.receiver for flow in everyone}
    answered = [worker for worker in traffic.ranked() if worker in heard]

    def spokes(hub: str) -> list[str]:
        return [worker for worker in answered if worker != hub][-SPOKES:]

    async def try_alone(hub: str) -> None:
        if hub not in traffic.alone:
            traffic.alone[hub] = await download({hub: spokes(hub)})

    best = answered[-1]
    await try_alone(best)
    await try_alone(answered[0])
    if len(set(traffic.links().rates.values())) > 1:
        await try_alone(answered[len(answered) // 2])
        # Thin links may keep a switch's total down to the best link's. But a medium would not
        # carry that much in both directions at once.
        if traffic.links().shared:
            back = {spoke: [best] for spoke in spokes(best)}
            traffic.both_ways = await download({best: spokes(best), **back})
    return traffic.links()


class Trials:
    """One measurement. A worker that falls silent is dropped, so it is waited for only once."""

    def __init__(self, client: Client, workers: Sequence[Member]) -> None:
        self._client = client
        self._members = {worker.address: worker for worker in workers}

    @property
    def workers(self) -> list[str]:
        return list(self._members)

    async def open(self) -> dict[str, Hardware]:
        """A first request loads this package on the worker, so it is given longer."""
        return await self._each(dict.fromkeys(self.workers, ClusterProbe.hardware), LONGEST)

    async def all(self, step: ProbeStep[T]) -> dict[str, T]:
        return await self._each(dict.fromkeys(self.workers, step))

    async def download(self, peers: Mapping[str, Sequence[str]]) -> Flows:
        """All connect first, or a slow connection would put one worker's turn after the others'."""
        connecting = {}
        for worker, own_peers in peers.items():
            connecting[worker] = partial(ClusterProbe.connect, peers=own_peers)
        await self._each(connecting)
        downloaded = await self._each(dict.fromkeys(peers, ClusterProbe.download))
        flows = []
        for receiver, rates in downloaded.items():
            flows += [Flow(sender, receiver, rate) for sender, rate in rates.items()]
        return flows

    async def multicast(self, links: Links, settings: Settings) -> float:
        groups = IPv4Network(settings.multicast_groups)
        group = str(groups[secrets.randbelow(groups.num_addresses)])
        channel = Channel(group, secrets.choice(PORTS), settings.ttl, secrets.token_bytes(8))
        sender = max(self.workers, key=links.rates.__getitem__)
        rate = links.rates[sender]
        others = [worker for worker in self.workers if worker != sender]
        await self._each(dict.fromkeys(others, partial(ClusterProbe.listen, channel=channel)))
        await self._each({sender: partial(ClusterProbe.multicast, channel=channel, rate=rate)})
        arrived = await self._each(dict.fromkeys(others, ClusterProbe.arrivals))
        return figures.multicast_rate(rate, arrived, links)

    async def _each(self, steps: Mapping[str, ProbeStep[T]], longest: float = LATE) -> dict[str, T]:
        async def ask(worker: str) -> T:
            answer: T = await call(self._client, self._members[worker], probe.take, steps[worker])
            return answer

        asked = [worker for worker in self.workers if worker in steps]
        answers = await in_good_time(ask, asked, longest + A_REQUEST * len(asked))
        for worker in asked:
            if worker not in answers:
                del self._members[worker]
        return answers


# What the scheduler keeps


async def keep_costs(client: Client, job: str, costs: JobCosts) -> None:
    known = await _recall(client, ())
    jobs = [*known.jobs.items(), (job, costs)]
    await _keep(client, structs.replace(known, jobs=dict(jobs[-JOBS:])))


async def _recall(client: Client, workers: Iterable[str]) -> Measurement:
    """Nothing, unless all these workers were measured."""
    kept = await scheduler_of(client).get_metadata(keys=KEY, default="{}")
    known = msgspec.json.decode(kept, type=Measurement)
    return known if known.processors.keys() >= set(workers) else Measurement()


async def _keep(client: Client, known: Measurement) -> None:
    await scheduler_of(client).set_metadata(keys=KEY, value=msgspec.json.encode(known).decode())


@asynccontextmanager
async def _turn(client: Client) -> AsyncIterator[None]:
    """Two clients that measured at once would each find half of the cluster.

    This is the lock of `distributed.Lock`, on a lease so short that a dead client holds up nobody.
    """
    scheduler = scheduler_of(client)
    lease = secrets.token_hex(8)
    await scheduler.semaphore_register(name=LOCK, max_leases=1, lease_timeout=2 * TURN)
    is_held = await scheduler.semaphore_acquire(name=LOCK, lease_id=lease, timeout=TURN)
    try:
        yield
    finally:
        if is_held:
            with suppress(OSError):
                await scheduler.semaphore_release(name=LOCK, lease_id=lease)
