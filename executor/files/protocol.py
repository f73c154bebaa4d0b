"""Everything that a worker or the scheduler can be asked, each with the type of its reply.

A request reaches a worker's plugin in one of three ways:

    client -> worker    `answer`, by way of the scheduler
    task   -> worker    `run_task`
    worker -> worker    the handler that the plugin adds under `plugin_name`
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from distributed import Scheduler, Worker
from msgspec import Struct

from executor.exchange.protocol import (
    Counts,
    ExchangeSpec,
    Function,
    ReplicaDigests,
    Reply,
    Request,
    ValueKey,
)
from executor.io.inputs import Source
from executor.io.output import OutputFolder
from executor.io.ranges import FileRanges
from executor.io.readers import FileReader
from executor.planning.estimates import JobCosts

#: The share of each function's keys that the second of two waves carries.
SECOND_WAVE = 1 / 6


class WorkDivision(Struct, frozen=True):
    """How the work is cut. A *round* runs the whole plan on one share of every batch.

    A *wave* is a range of every function's keys. Most jobs have one. A large sort has two, so that
    it can reduce the first while the second travels. With `rounds` = 3, the rounds are then:

                      first third of each batch    second third    last third
        wave 0                    0                     1              2
        wave 1                    3                     4              5
    """

    functions: int
    #: A plan may serve several jobs at once. This is the number of each batch's.
    jobs: Sequence[int]
    #: Whether the plan sends sums of values.
    sums: bool
    rounds: int
    waves: int = 1
    #: The calls of the job's `map` for a batch in a round. Only sums have several, and add them.
    blocks: int = 1

    @property
    def all_rounds(self) -> int:
        return self.rounds * self.waves

    def rounds_of(self, wave: int) -> range:
        return range(wave * self.rounds, (wave + 1) * self.rounds)

    def share_of_wave(self, wave: int) -> Fraction:
        """The share of each function's keys that the wave carries."""
        if self.waves == 1:
            return Fraction(1)
        second = Fraction(SECOND_WAVE).limit_denominator()
        return second if wave == 1 else 1 - second

    def inputs(self) -> list[int | tuple[int, ...]]:
        """What a reducer needs a value of: each batch or, for sums, all the batches of each job."""
        if not self.sums:
            return list(range(len(self.jobs)))
        members: dict[int, list[int]] = {}
        for batch, job in enumerate(self.jobs):
            members.setdefault(job, []).append(batch)
        return [tuple(some) if len(some) > 1 else some[0] for _, some in sorted(members.items())]


class Work(Struct, frozen=True):
    """What a server is given to map."""

    job: bytes
    source: Source
    division: WorkDivision


# From the client, before the shuffle


class TryJob(Request[JobCosts | None], frozen=True):
    """Map and reduce a little of the input, in about this time. None says that it failed."""

    job: bytes
    reader: FileReader
    ranges: FileRanges
    functions: int
    seconds: float


class Join(Request[None], frozen=True):
    """Join the run, or take on more batches, and check that the input can be read."""

    server: str
    folder: OutputFolder | None
    #: With None, the worker drops any values that it has, and only looks after its disk.
    work: Work | None


class Sampled(Struct, frozen=True):
    #: The job's summary, pickled, unless there were no records.
    summary: bytes | None
    compressible: bool


class Sample(Request[Sampled], frozen=True):
    batches: Sequence[int]
    share: float


class OnFolder(Request[Any], frozen=True):
    """One step of opening or committing the output: `step(folder, *args)`."""

    step: Callable[..., object]
    args: tuple[object, ...]


class Inventory(Struct, frozen=True):
    #: By round, the values that the server has of its own functions.
    values: Mapping[int, frozenset[ValueKey]]
    replica_digests: ReplicaDigests


class EndAttempt(Request[Inventory], frozen=True):
    """End the attempt, and decode what has arrived. The server now reduces these functions."""

    functions: Collection[Function]


class BeginAttempt(Request[None], frozen=True):
    spec: ExchangeSpec
    functions: Collection[Function]
    #: The job once it is prepared from samples of the input, if it takes any.
    job: bytes | None
    #: What earlier attempts found for the server's batches.
    replica_digests: ReplicaDigests


class BeginBackup(Request[None], frozen=True):
    """Get ready to send in the optional servers' place, by an exchange beside the attempt's own.

    That exchange has the number `backup_number(attempt)`. It has a round of its own for each crew
    in each round, numbered round · crews + crew: see `executor.files.client.slow_servers`.
    """

    attempt: int
    spec: ExchangeSpec
    crews: int


class Probe(Request[None], frozen=True):
    """Check that what the server sends arrives."""

    exchange: int


# From the client, during the shuffle. `exchange` is an attempt's number, or its `backup_number`.

#: By round, the bytes that a server is ready to put on the wire.
Sizes = dict[int, int]


class Encode(Request[Sizes], frozen=True):
    """Make the messages of a later hop, or of a backup."""

    exchange: int
    rounds: Sequence[int]
    hop: int


class SendMessages(Request[Counts], frozen=True):
    """Send the hop's messages, and wait until every receiver has them."""

    exchange: int
    rounds: Sequence[int]
    hop: int


# Tasks


class Mapped(Struct, frozen=True):
    sizes: Sizes
    #: The share of its recent time in which the worker was kept off the processor.
    throttled: float


class Map(Request[Mapped], frozen=True):
    """Map, and make the messages of the first hop."""

    attempt: int
    rounds: Sequence[int]
    #: All rounds before this one are decoded, so the server may forget them.
    decoded_before: int


class Decode(Request[None], frozen=True):
    attempt: int
    rounds: Sequence[int]
    hop: int
    #: The crews' rounds among these that came by the backup plan, as `BeginBackup` numbers them.
    backed_up: Sequence[int]


class Reduce(Request[bytes], frozen=True):
    """Reduce one wave of these functions. The reply is the results, pickled, unless written."""

    functions: Sequence[Function]
    wave: int


# From the client, at the end


class FinalCounts(Struct, frozen=True):
    counts: Counts
    #: The bytes of values that went into each (function, wave) reduced here.
    reduced: Mapping[tuple[Function, int], int]


class Leave(Request[FinalCounts], frozen=True):
    """Leave the run, and clean up."""


# From the client to the scheduler, where `executor.files.scheduler` answers


class Forward(Request[list[Any]], frozen=True):
    """Call `answer` at each address, with its pickled arguments. Those out of reach give None."""

    calls: Mapping[str, bytes]


class WorkerHealth(Struct, frozen=True):
    #: Seconds since the worker's last heartbeat.
    silence: float
    #: Whether Dask has paused it for lack of memory, and it has no task left running.
    is_paused: bool
    #: The share of its memory limit that it uses.
    memory: float


class ReadHealth(Request[bytes], frozen=True):
    """The reply is each worker's `WorkerHealth` by its address, pickled."""


class Activity(Struct, frozen=True):
    """What a call of the job's own code is doing."""

    doing: Literal["trying", "sampling", "mapping", "combining", "reducing"]
    #: The file, or the function.
    subject: str = ""
    batch: int | None = None
    round: int | None = None

    def __str__(self) -> str:
        return f"{self.doing} {self.subject}"


class ReadActivities(Request[bytes], frozen=True):
    """The reply is a list of each worker's activities by its address, pickled.

    For a worker that has died, they are its last.
    """


class RemovePlugin(Request[None], frozen=True):
    pass


#: The scheduler's handler by which a worker tells of an `Activity`.
TELL_ACTIVITY = "coded_shuffle_activity"


def backup_number(attempt: int) -> int:
    return -1 - attempt


def plugin_name(run: str) -> str:
    return f"coded-shuffle-{run}"


def lease_key(run: str, address: str) -> tuple[str, str]:
    """A task that the client holds on each worker for the length of the run.

    The scheduler releases it when the client goes, however that happens, and the worker then
    leaves the run.
    """
    return f"coded-run-{run}", address


# What the client has Dask call on the scheduler and on the workers. Each loads the code that runs
# there, so that the client can name it without loading that code.

_PLUGIN = "executor.files.worker.plugin"
_plugin: ModuleType | None = None


async def add_scheduler_plugin(run: str, client: str, dask_scheduler: Scheduler) -> None:
    import_module("executor.files.scheduler").RunSchedulerPlugin(dask_scheduler, run, client)


async def answer(run: str, request: Request[Reply], dask_worker: Worker) -> Reply | Exception:
    """Answer outside the task threads, so that the request never queues."""
    global _plugin
    if _plugin is None:  # on the event loop, the slow import would stop the heartbeats
        _plugin = await asyncio.to_thread(import_module, _PLUGIN)
    reply: Reply = await _plugin.answer(dask_worker, run, request)
    return reply


def run_task(run: str, server: str, request: Request[Reply]) -> Reply:
    """The function of every map, decode and reduce task."""
    reply: Reply = import_module(_PLUGIN).run_task(run, server, request)
    return reply
