"""Measure a cluster by a few short trials, however large it is, and have it remember the figures.

    processors   all workers compute
    links        all download from a few others; then the fastest and the slowest each do so alone
    multicast    one sends, and the others time what arrives

`probe` is the workers' part, and `estimates` says what the readings mean. The scheduler keeps the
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
from executor.planning import estimates, probe
from executor.planning.estimates import Flow, Flows, Hardware, JobCosts, Links, Processor, Traffic
from executor.planning.probe import Channel, ClusterProbe, ProbeStep
from executor.planning.workers import LONGEST, WorkerInfo, call, in_good_time, scheduler_of
from executor.settings import Settings
from executor.transports.multicast import PORTS

T = TypeVar("T")

METADATA_KEY = ["coded-shuffle", __version__, "measurement"]
LOCK = "coded-shuffle-measuring"
LOCK_WAIT = 5  # seconds that a client waits for another's measurement
JOBS_KEPT = 32  # the latest, whose costs the scheduler remembers

TRIAL_LIMIT = 4.0  # seconds after which a trial ends, however few workers have answered
PER_WORKER = 0.01  # seconds more for each, since the client asks them one after another
PEERS = 4  # that each worker downloads from when all do
PEERS_ALONE = 8  # that a worker downloads from when it has the network to itself


class Measurement(Struct, frozen=True):
    """The estimates, by workers' addresses. A worker that did not answer is missing."""

    processors: dict[str, Processor] = {}
    links: Links | None = None
    #: The rate at which multicast arrives, for each choice of groups and TTL that was tried.
    multicast: dict[str, float] = {}
    #: By a digest of the job and its input, the oldest first.
    jobs: dict[str, JobCosts] = {}

    def multicast_rate(self, settings: Settings) -> float | None:
        """0 if none arrives, and None if it was not tried."""
        return self.multicast.get(_multicast_key(settings))

    def speeds(self, workers: Sequence[WorkerInfo]) -> dict[WorkerInfo, float]:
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


def _multicast_key(settings: Settings) -> str:
    return f"{settings.multicast_groups} {settings.ttl}"


async def measured(
    client: Client, workers: Sequence[WorkerInfo], network: Settings | None, fresh: bool = False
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
    async with _cluster_lock(client):
        try:
            # The first request loads this package on each worker, so it is given longer.
            hardware = await trials.on_all(ClusterProbe.hardware, LONGEST)
            known = Measurement() if fresh else await _recall(client, trials.workers)
            if not known.is_enough(network):
                known = await _completed(known, trials, hardware, network)
                await _keep(client, known)
        finally:
            await trials.on_all(ClusterProbe.finish)
    return known


async def _completed(
    known: Measurement, trials: "Trials", hardware: Mapping[str, Hardware], network: Settings | None
) -> Measurement:
    processors = known.processors
    if not processors:
        processors = estimates.processors(hardware, await trials.on_all(ClusterProbe.compute))
    links = known.links
    multicast = dict(known.multicast)
    if network and not links and len(trials.workers) > 1:
        links = await measure_links(trials.workers, trials.download)
    if network and links and trials.workers and _may_multicast(network):
        multicast[_multicast_key(network)] = await trials.multicast(links, network)
    answered = {worker: processors[worker] for worker in trials.workers}
    return Measurement(answered, links, multicast, known.jobs)


async def measure_links(
    workers: Sequence[str], download: Callable[[Mapping[str, Sequence[str]]], Awaitable[Flows]]
) -> Links | None:
    """Run the trials of the links. `download` runs one, given each worker's peers.

    Returns None if no two workers reach each other.
    """
    count = min(PEERS, len(workers) - 1)
    ring = [*workers, *workers]
    everyone = await download({worker: ring[n + 1 :][:count] for n, worker in enumerate(workers)})
    if not any(flow.rate for flow in everyone):
        return None
    traffic = Traffic(workers, everyone)
    heard = {flow.sender for flow in everyone} | {flow.receiver for flow in everyone}
    answered = [worker for worker in traffic.ranked() if worker in heard]

    def peers_of(receiver: str) -> list[str]:
        return [worker for worker in answered if worker != receiver][-PEERS_ALONE:]

    async def try_alone(receiver: str) -> None:
        if receiver not in traffic.alone:
            traffic.alone[receiver] = await download({receiver: peers_of(receiver)})

    best = answered[-1]
    await try_alone(best)
    await try_alone(answered[0])
    if len(set(traffic.links().rates.values())) > 1:
        await try_alone(answered[len(answered) // 2])
        # Thin links may keep a switch's total down to the best link's. But a medium would not
        # carry that much in both directions at once.
        if traffic.links().shared:
            back = {peer: [best] for peer in peers_of(best)}
            traffic.both_ways = await download({best: peers_of(best), **back})
    return traffic.links()


class Trials:
    """Runs trials on the workers. One that falls silent is dropped, so is waited for only once."""

    def __init__(self, client: Client, workers: Sequence[WorkerInfo]) -> None:
        self._client = client
        self._members = {worker.address: worker for worker in workers}

    @property
    def workers(self) -> list[str]:
        return list(self._members)

    async def on_all(self, step: ProbeStep[T], longest: float = TRIAL_LIMIT) -> dict[str, T]:
        return await self._each(dict.fromkeys(self.workers, step), longest)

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
        return estimates.multicast_rate(rate, arrived, links)

    async def _each(
        self, steps: Mapping[str, ProbeStep[T]], longest: float = TRIAL_LIMIT
    ) -> dict[str, T]:
        async def ask(worker: str) -> T:
            return await call(self._client, self._members[worker], probe.run_step, steps[worker])

        asked = [worker for worker in self.workers if worker in steps]
        answers = await in_good_time(ask, asked, longest + PER_WORKER * len(asked))
        for worker in asked:
            if worker not in answers:
                del self._members[worker]
        return answers


# What the scheduler keeps


async def keep_costs(client: Client, job: str, costs: JobCosts) -> None:
    known = await _recall(client, ())
    jobs = [*known.jobs.items(), (job, costs)]
    await _keep(client, structs.replace(known, jobs=dict(jobs[-JOBS_KEPT:])))


async def _recall(client: Client, workers: Iterable[str]) -> Measurement:
    """What the scheduler remembers. It is empty unless all these workers were measured."""
    kept = await scheduler_of(client).get_metadata(keys=METADATA_KEY, default="{}")
    known = msgspec.json.decode(kept, type=Measurement)
    return known if known.processors.keys() >= set(workers) else Measurement()


async def _keep(client: Client, known: Measurement) -> None:
    await scheduler_of(client).set_metadata(
        keys=METADATA_KEY, value=msgspec.json.encode(known).decode()
    )


@asynccontextmanager
async def _cluster_lock(client: Client) -> AsyncIterator[None]:
    """Two clients that measured at once would each find half of the cluster.

    This is the lock of `distributed.Lock`, on a lease so short that a dead client holds up nobody.
    """
    scheduler = scheduler_of(client)
    lease = secrets.token_hex(8)
    await scheduler.semaphore_register(name=LOCK, max_leases=1, lease_timeout=2 * LOCK_WAIT)
    is_held = await scheduler.semaphore_acquire(name=LOCK, lease_id=lease, timeout=LOCK_WAIT)
    try:
        yield
    finally:
        if is_held:
            with suppress(OSError):
                await scheduler.semaphore_release(name=LOCK, lease_id=lease)
