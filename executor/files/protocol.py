"""Everything that a worker can be asked, each with the type of its reply.

A request comes by one of three roads, and `executor.files.worker.plugin` answers them all:

    client -> worker    `serve`, called outside the task threads, so that it never queues
    task   -> worker    `perform`, the function of every task in the graph
    worker -> worker    the handler that the plugin adds under `plugin_name`
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from executor.exchange.duties import Fingerprints, Function, ValueKey
from executor.exchange.requests import Counts, Orders, Reply, Request
from executor.files.work import Work

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

    from executor.io.output import OutputFolder

# From the client, before the shuffle


class Join(Request[None], frozen=True):
    """Join the run, or take on more batches, and check that the input can be read."""

    server: str
    folder: "OutputFolder | None"
    #: None for a worker that is not in the plan. It then drops all the values that it has.
    work: Work | None


class OnFolder(Request[Any], frozen=True):
    """One step of opening or committing the output: `step(folder, *args)`."""

    step: Callable[..., Any]
    args: tuple[Any, ...]


class Holdings(Struct, frozen=True):
    #: By round, the values that the server has of its own functions.
    values: Mapping[int, frozenset[ValueKey]]
    fingerprints: Fingerprints


class Halt(Request[Holdings], frozen=True):
    """End the attempt, and decode what has arrived. The server now reduces these functions."""

    functions: Collection[Function]


class Begin(Request[None], frozen=True):
    """Start an attempt at the shuffle."""

    orders: Orders
    functions: Collection[Function]
    #: The job as its samples have made it, if it took any.
    job: bytes | None
    #: What earlier attempts found for the server's batches.
    fingerprints: Fingerprints


class BeginCover(Request[None], frozen=True):
    """Get ready to send in the optional servers' place, by an exchange beside the attempt's own.

    That exchange has the number `cover_number(attempt)`. What it calls a round is a *piece*: one
    crew's values in one round, numbered round · crews + crew.
    """

    attempt: int
    orders: Orders
    crews: int


class Probe(Request[None], frozen=True):
    """Check that what the server sends arrives."""

    exchange: int


# From the client, during the shuffle

#: By round, the bytes that a server is ready to put on the wire.
Sizes = dict[int, int]


class Encode(Request[Sizes], frozen=True):
    """Make the messages of a later stage, or of a cover."""

    exchange: int
    rounds: Sequence[int]
    stage: int


class Send(Request[Counts], frozen=True):
    """Send the stage's messages, and wait until every receiver has them."""

    exchange: int
    rounds: Sequence[int]
    stage: int


# Tasks


class Mapped(Struct, frozen=True):
    sizes: Sizes
    #: The share of its recent time in which the worker was stopped, and so could not have sent.
    stopped: float


class Map(Request[Mapped], frozen=True):
    """Map, and make the messages of the first stage."""

    attempt: int
    rounds: Sequence[int]
    #: The rounds before this one are over.
    settled: int


class Decode(Request[None], frozen=True):
    attempt: int
    rounds: Sequence[int]
    stage: int
    #: The pieces of these rounds that came by the cover plan.
    covered: Sequence[int]


class Reduce(Request[list[Any]], frozen=True):
    """Reduce one wave of these functions. With no output folder, the reply is the results."""

    functions: Sequence[Function]
    wave: int


# From the client, at the end


class Totals(Struct, frozen=True):
    counts: Counts
    #: The bytes of values that went into each (function, wave) reduced here.
    reduced: Mapping[tuple[Function, int], int]


class Close(Request[Totals], frozen=True):
    pass


# From the client to the scheduler, where `executor.files.scheduler` answers


class Forward(Request[list[Any]], frozen=True):
    """Call `serve` at each address, with its pickled arguments. Those out of reach give None."""

    calls: Mapping[str, bytes]


class Vitals(Struct, frozen=True):
    #: Seconds since the worker's last heartbeat.
    silence: float
    #: Whether Dask has paused it for lack of memory, and it has no task left running.
    stalled: bool
    #: The share of its memory limit that it uses.
    memory: float


class ReadVitals(Request[bytes], frozen=True):
    """The reply is each worker's `Vitals` by its address, pickled."""


class Place(Struct, frozen=True):
    """Where in the input a mapper is. While it samples, the slice and the batch are SAMPLING."""

    slice: int
    batch: int
    file: str


SAMPLING = -1


class ReadPlaces(Request[bytes], frozen=True):
    """The reply is the `Place` of each worker that is mapping, or died so, by address, pickled."""


class End(Request[None], frozen=True):
    pass


#: The scheduler's handler by which a worker tells its `Place`.
TELL_PLACE = "coded_shuffle_place"


def cover_number(attempt: int) -> int:
    return -1 - attempt


def plugin_name(run: str) -> str:
    return f"coded-shuffle-{run}"


def lease_key(run: str, address: str) -> tuple[str, str]:
    """A task that the client holds on each worker for the length of the run.

    The scheduler releases it when the client goes, however that happens, and the worker then
    leaves the run.
    """
    return f"coded-run-{run}", address


# The client names these functions, and so need not load the code that runs elsewhere.

_plugin: Any = None


async def attend(run: str, client: str, dask_scheduler: "Scheduler") -> None:
    """Add the run's plugin to the scheduler."""
    import_module("executor.files.scheduler").RunPlugin(dask_scheduler, run, client)


async def serve(run: str, request: Request[Reply], dask_worker: "Worker") -> Reply | Exception:
    global _plugin  # the first import is slow, and on the event loop it would stop the heartbeats
    _plugin = _plugin or await asyncio.to_thread(import_module, "executor.files.worker.plugin")
    reply: Reply = await _plugin.answer(dask_worker, run, request)
    return reply


def perform(run: str, server: str, request: Request[Reply], *after: object) -> Reply:
    reply: Reply = import_module("executor.files.worker.plugin").perform(run, server, request)
    return reply
