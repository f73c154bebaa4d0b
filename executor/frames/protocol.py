"""What passes between the client, the scheduler and the workers for a DataFrame's shuffle.

Servers, batches and functions are those of a plan. Each server is one worker, each batch is some
pieces of input partitions, and each function is a range of outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.typing import Key
from msgspec import Struct

from executor.exchange.protocol import Counts, ExchangeSpec, Network, Request, Schedule

#: The name of the scheduler's plugin, of its messages to workers, and of the topic of reports.
NAME = "coded-frames"
#: How the key of a barrier begins, and that of a task which pins its dependents to workers.
BARRIER = "coded-barrier"
PIN = "coded-pin"
#: How the key of a split begins. Dask's work stealing leaves tasks of this name alone.
SPLIT = "split-shuffle"


def handler_name(token: str) -> str:
    """The name under which a worker answers requests about this shuffle."""
    return f"{NAME}-{token}"


# In the graph


class InputPartition(NamedTuple):
    #: A join has the sides 0 and 1, and any other shuffle has only side 0.
    side: int
    number: int


class PartitionPiece(NamedTuple):
    """Of the rows that a partition has for each function, those from start/whole to stop/whole."""

    partition: InputPartition
    start: int
    stop: int
    whole: int


class PlanSpec(Struct, frozen=True):
    """A proved plan, as the barrier has the workers carry it out."""

    #: The pieces in each batch, and the servers that map it.
    batches: Sequence[Sequence[PartitionPiece]]
    mappers: Sequence[Sequence[str]]
    #: The output partitions of each function, and the servers that reduce it.
    outputs: Sequence[range]
    reducers: Sequence[Sequence[str]]
    schedules: Mapping[str, Schedule]
    #: Each attempt gives it a secret of its own.
    network: Network
    #: The bytes a second that each server may send, if it has a limit.
    rates: Mapping[str, float]
    rounds: int | None
    #: The bytes that the smallest worker can spare.
    budget: int
    #: The plan is given up only to gain more than this. Infinite if the user gave it.
    seconds_saved: float


class Replica(NamedTuple):
    """One of the splits of a partition that a plan has several workers compute."""

    #: None for a server that maps nothing.
    partition: InputPartition | None
    worker: str
    #: The size of each file that it reads and that some workers lack.
    files: Mapping[str, int]
    #: For each partition of a placed frame that it reads, the copy on its worker.
    copies: Mapping[Key, Key]


class ShuffleSpec(Struct, frozen=True):
    """All that is settled about a shuffle when its query is optimised."""

    #: The shuffle's name. The same query always gives the same one.
    token: str
    outputs: int
    #: The query's numbers for the outputs, if it needs only some of its partitions.
    wanted: Sequence[int] | None
    #: The names of the workers that should have the outputs, or none for all workers.
    fast: Sequence[str]
    compress: bool
    #: As in `Settings`.
    patience: float
    dead_after: float
    plan: PlanSpec | None = None


class ShardTable(Struct, frozen=True):
    """Rows of one side and one schema, sorted by their output and then by where they came from.

    As in Dask's P2P, a *shard* is the rows that one input partition, or piece, has for one output.
    """

    side: int
    schema: bytes
    #: Each has the shard's output in the upper 32 bits, and its position in the input below.
    shard_ids: np.ndarray
    #: Shard n is the rows from bounds[n] up to bounds[n + 1].
    bounds: np.ndarray
    #: The bytes of an Arrow record batch, which may have other rows too: a buffer, or `Stored`.
    data: Any


class SplitId(NamedTuple):
    """Stands for the rows of one run of a split, on the worker that holds them."""

    partition: int
    #: New each time that the split runs.
    random: str


class SplitResult(Struct, frozen=True):
    """The result of a split."""

    #: None for a server of a plan that maps nothing.
    partition: InputPartition | None
    rows: int = 0
    #: The bytes of its table, and about those of its rows in pandas.
    size: int = 0
    memory: int = 0
    #: Of the rows and where they go. None from a replica that was skipped.
    digest: int | None = None
    #: The split's worker and key, and the id under which that worker holds the rows.
    worker: str = ""
    key: Key = ""
    id: SplitId | None = None
    #: With a local scheduler no worker can keep the rows, so they are here.
    table: ShardTable | None = None


class RowLocations(Struct, frozen=True):
    """The result of a barrier: where the rows are."""

    token: str
    #: How many rows each side has for each output, and their mean size in bytes.
    rows: np.ndarray
    width: float
    #: The rows that came inside the splits' results, as with a local scheduler.
    inline: Sequence[ShardTable]
    attempt: int = 0
    #: The workers that have rows to be fetched.
    holders: Sequence[str] = ()
    #: For each output, the workers to which a plan has delivered its rows, if one ran.
    delivered: Sequence[Sequence[str]] = ()
    #: For each worker, its outputs in the order in which Dask means to run them.
    outputs_of: Mapping[str, Sequence[int]] = {}
    compress: bool = False


class MissingWorker(Struct, frozen=True):
    """A worker that a shuffle went on without."""

    worker: str
    address: str
    reason: str


class ShuffleOutcome(Struct):
    """What a shuffle did. The scheduler puts it together from its tasks, and tells clients."""

    token: str
    #: Why its plan did not run, if it had one.
    why_no_plan: str | None = None
    transport: str = "unicast"
    rounds: int = 0
    value_bytes: int = 0
    #: Of the rows that outputs fetch: all of them, and those that lay on another worker.
    rows: int = 0
    moved_rows: int = 0
    #: By worker, what a plan cost it, and the bytes that outputs fetched from it.
    counts: dict[str, Counts] = {}
    fetched: dict[str, int] = {}
    seconds: float = 0.0
    lost: list[MissingWorker] = []
    #: By address, those that were slow, paused, silent or retired.
    passed_over: dict[str, MissingWorker] = {}


# From the scheduler to the workers that take part


class Ended(Struct, tag=True):
    #: None if the whole shuffle has ended.
    attempt: int | None


class OutputsMoved(Struct, tag=True):
    """Outputs have been moved to the worker, or away from it."""

    attempt: int
    added: list[int] = []
    removed: list[int] = []


class RowsMoved(Struct, tag=True):
    #: For each worker that has retired, the one that has its rows.
    new_holders: dict[str, str]


ShuffleUpdate = Ended | OutputsMoved | RowsMoved


class HandOver(Request[None], frozen=True):
    """Before retiring, give running tasks some seconds, and then all rows to `new_holder`."""

    new_holder: str
    seconds: float


# From a task to the scheduler


class TakePart(Request[list[ShuffleUpdate] | None], frozen=True):
    """Send the worker this shuffle's updates. Replies with any so far, or None if it is over."""

    token: str
    worker: str
    #: The task that asks, if any does.
    key: Key
    #: Whether this is the worker's first shuffle. Its time so far then went on importing pandas.
    is_first: bool


class SkipReplica(Request[bool], frozen=True):
    """This replica is not on its planned worker. True if the `others` can do without it."""

    key: Key
    others: Sequence[Key]


class Begun(Struct, frozen=True):
    attempt: int
    new_holders: Mapping[str, str]
    #: Why the plan may not run.
    why_no_plan: str | None


class BeginBarrier(Request[Begun | None], frozen=True):
    """Each run of a barrier is an *attempt*. None if it must wait for rows to be made again."""

    worker: str
    #: The barrier.
    key: Key
    #: The worker that ran each split.
    splits: dict[Key, str]
    #: Of all the rows.
    digest: int
    #: The worker that a plan gives each output, if the plan can run.
    planned: Sequence[str] | None


class Assigned(Struct, frozen=True):
    #: For each worker, its outputs in the order in which Dask means to run them.
    outputs_of: Mapping[str, Sequence[int]]
    #: The largest memory limit among them.
    memory: float


class AssignOutputs(Request[Assigned | None], frozen=True):
    """Give each output a worker. None if the attempt is over."""

    token: str
    key: Key
    attempt: int
    #: The bytes of each output, and those that each worker has split.
    sizes: Sequence[int]
    split_bytes: Mapping[str, int]
    #: The worker to which a plan has delivered each output, and how slow the network was.
    planned: Sequence[str] | None
    seconds_per_byte: float


class TryAgain(Request[bool], frozen=True):
    """An attempt cannot go on. False if the shuffle has been started again too often."""

    token: str
    attempt: int
    #: The worker whose rows cannot be had, if that is the cause.
    worker: str | None
    reason: str


class PinDependents(Request[None], frozen=True):
    """Run the nth task that depends on this one on one of the nth workers."""

    key: Key
    workers: Sequence[Sequence[str]]


class RunElsewhere(Request[bool], frozen=True):
    """The task cannot run on this worker. False if every worker has been tried."""

    key: Key
    worker: str
    #: Whether to wait a while, once all have been tried, for one that restarts.
    waits: bool


# From one worker to another


class Serve(Request[np.ndarray], frozen=True):
    """Let outputs fetch the rows of these splits. The reply counts them, by side and output."""

    attempt: int
    #: The worker that `RowLocations` names for them. If it has retired, the new holder is asked.
    holder: str
    split_ids: Sequence[SplitId]
    outputs: int


class TakeOver(Request[None], frozen=True):
    """Take over one table of a retiring worker."""

    split_ids: frozenset[SplitId]
    packed: np.ndarray


class Fetch(Request[np.ndarray], frozen=True):
    """The reply is the tables of these outputs, packed."""

    attempt: int
    holder: str
    outputs: range
    #: Whether the rows that a plan has delivered are wanted too.
    delivered: bool
    compress: bool


# From the barrier to the servers of a plan


class BeginPlan(Request[None], frozen=True):
    """Get ready to be this server of a plan."""

    server: str
    spec: ExchangeSpec
    batches: Sequence[Sequence[PartitionPiece]]
    outputs: Sequence[range]
    #: The batches that it maps, and the functions that it reduces.
    mapped: frozenset[int]
    functions: Sequence[int]
    #: The id of the split of each partition that it maps.
    split_ids: Mapping[InputPartition, SplitId]


class CheckTransport(Request[None], frozen=True):
    """Check that what the server sends arrives."""

    attempt: int


class SendRound(Request[None], frozen=True):
    attempt: int
    round: int
    hop: int


class DecodeRound(Request[None], frozen=True):
    attempt: int
    round: int
    hop: int


class Finished(Struct, frozen=True):
    #: The rows that the server now has of its functions, by side and output.
    rows: np.ndarray
    counts: Counts


class FinishPlan(Request[Finished], frozen=True):
    attempt: int
    outputs: int
