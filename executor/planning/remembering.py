"""What a cluster remembers of its measurements, so that all its clients make the same plans."""

import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from distributed import Client
from msgspec import Struct, structs

from executor.planning import trials
from executor.planning.cluster import Member, call, scheduler_of
from executor.planning.figures import Links
from executor.planning.measuring import Processor, Trials
from executor.planning.workers import in_good_time
from executor.settings import Settings
from executor.version import __version__

KEY = ["coded-shuffle", __version__, "measurement"]
LOCK = "coded-shuffle-measuring"
TURN = 5  # seconds that a client waits for another's measurement
JOBS = 32  # whose costs are kept


class Measurement(Struct, frozen=True):
    """Workers are known by their addresses. One that did not answer is missing."""

    processors: dict[str, Processor] = {}
    links: Links | None = None
    #: The rate at which multicast arrives, for each choice of groups and TTL that was tried.
    multicast: dict[str, float] = {}
    #: By a digest of the job and its input, the oldest first.
    jobs: dict[str, trials.JobCosts] = {}

    def multicast_rate(self, settings: Settings) -> float | None:
        """0 if none arrives, and None if it was not tried."""
        return self.multicast.get(_scope(settings))

    def speeds(self, workers: Sequence[Member]) -> dict[Member, float]:
        """0 for a worker that did not answer."""
        found = {address: processor.speed for address, processor in self.processors.items()}
        return {worker: found.get(worker.address, 0.0) for worker in workers}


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
    by_address = {worker.address: worker for worker in workers}
    if not fresh and _is_enough(known := await _recall(client, by_address), network):
        return known

    async def ask(address: str, request: trials.Trial[Any]) -> Any:
        return await call(client, by_address[address], trials.serve, request)

    async with _turn(client):
        hardware = await in_good_time(partial(ask, request=trials.Open()), list(by_address))
        series = Trials(ask, list(hardware))
        try:
            known = Measurement() if fresh else await _recall(client, hardware)
            if not _is_enough(known, network):
                known = await _completed(known, series, hardware, network)
                await _keep(client, known)
        finally:
            await series.finish()
    return known


def _is_enough(known: Measurement, network: Settings | None) -> bool:
    if network is None or len(known.processors) < 2:
        return bool(known.processors)
    return bool(known.links) and (_scope(network) in known.multicast or not _may_multicast(network))


async def _completed(
    known: Measurement,
    series: Trials,
    hardware: Mapping[str, trials.Hardware],
    network: Settings | None,
) -> Measurement:
    processors = known.processors or await series.processors(hardware)
    links, multicast = known.links, dict(known.multicast)
    if network and len(series.workers) > 1:
        links = links or await series.links()
    if network and links and series.workers and _may_multicast(network):
        rate = await series.multicast(links, network.multicast_groups, network.ttl)
        multicast[_scope(network)] = rate
    answered = {worker: processors[worker] for worker in series.workers}
    return Measurement(answered, links, multicast, known.jobs)


async def keep_costs(client: Client, job: str, costs: trials.JobCosts) -> None:
    known = await _recall(client, ())
    jobs = dict([*known.jobs.items(), (job, costs)][-JOBS:])
    await _keep(client, structs.replace(known, jobs=jobs))


async def _recall(client: Client, workers: Iterable[str]) -> Measurement:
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
    scheduler, lease = scheduler_of(client), {"name": LOCK, "lease_id": secrets.token_hex(8)}
    await scheduler.semaphore_register(name=LOCK, max_leases=1, lease_timeout=2 * TURN)
    held = await scheduler.semaphore_acquire(timeout=TURN, **lease)
    try:
        yield
    finally:
        if held:
            with suppress(OSError):
                await scheduler.semaphore_release(**lease)
