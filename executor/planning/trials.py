"""The requests by which a client measures its workers, their network and a job."""

import asyncio
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec import Struct

from executor.exchange.requests import Reply, Request

if TYPE_CHECKING:
    from distributed import Worker


class Trial(Request[Reply], frozen=True):
    """A request that belongs to no run. `executor.planning.probe` answers it."""


class Hardware(Struct, frozen=True):
    #: The same for workers that share processors.
    machine: str
    #: How many processors it may use.
    cpus: int
    memory: int
    #: The numbers of the processors that it may run on, where the system tells.
    affinity: frozenset[int] = frozenset()


class Open(Trial[Hardware], frozen=True):
    """Serve the downloads of other workers, until `Finish`."""


class Finish(Trial[None], frozen=True):
    pass


class Speed(Struct, frozen=True):
    """Bytes a second: over the whole trial, and while the worker had a processor to itself."""

    by_clock: float
    by_processor: float


class Compute(Trial[Speed], frozen=True):
    """Do a stock mapping task."""

    seconds: float


class Connect(Trial[None], frozen=True):
    """Get ready to download from these workers, while the network is still quiet."""

    peers: tuple[str, ...]


class Download(Trial[Mapping[str, float]], frozen=True):
    """Fetch from these workers at once. The reply is the bytes a second that each gave."""

    peers: tuple[str, ...]
    #: Seconds that do not count, in which a link's allowance for bursts is spent.
    warm_up: float
    seconds: float


class Channel(Struct, frozen=True):
    group: str
    port: int
    #: Marks our datagrams.
    token: bytes


class Listen(Trial[None], frozen=True):
    """Join a multicast group, and time what arrives."""

    channel: Channel


class Multicast(Trial[None], frozen=True):
    channel: Channel
    ttl: int
    rate: float
    seconds: float


class Arrivals(Trial[float], frozen=True):
    """The reply is the bytes a second at which datagrams came since `Listen`."""


class JobCosts(Struct, frozen=True):
    #: Bytes of values for each byte of input.
    value_ratio: float
    #: Bytes of input mapped, and of values reduced, in a second of one processor.
    map_speed: float
    reduce_speed: float


async def serve(request: Trial[Reply], dask_worker: "Worker") -> Reply:
    """The first import is slow, and on the event loop it would stop the heartbeats."""
    probe = await asyncio.to_thread(import_module, "executor.planning.probe")
    reply: Reply = await probe.answer(dask_worker, request)
    return reply
