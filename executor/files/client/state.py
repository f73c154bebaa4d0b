"""One run as the client sees it: where it stands, what it has cost, and how to reach its workers.

Maps, decodes and reduces are Dask tasks, which go by `Run.submit`. They depend on nothing, since
values stay in the workers' plugins, and the client submits each when its time has come. All other
requests go by `Run.ask`, and do not queue behind the tasks.
"""

import pickle
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client, Future
from distributed.core import clean_exception
from distributed.protocol.pickle import dumps

from executor.errors import RunFailed, ServerLost
from executor.exchange.counters import Counters
from executor.exchange.protocol import Counts, Function, Reply, Request, Servers
from executor.files import protocol
from executor.io.inputs import Files
from executor.io.output import OutputFolder
from executor.jobs import shipping
from executor.planning.assignment import Assignment
from executor.planning.survey import Survey, Surveys
from executor.planning.workers import accepted, scheduler_of
from executor.report import ShowProgress
from executor.settings import Settings
from executor.waiting import together, within

BRIEF_WAIT = 3.0  # seconds for the answer of a worker that the job does not need

TaskFuture = Future[Any]


@dataclass(frozen=True)
class Submission:
    """What was asked for. With no folder, the results come back."""

    name: str
    job: shipping.Job
    files: Files
    settings: Settings
    folder: OutputFolder | None = None

    def surveys(self, client: Client) -> Surveys:
        """For asking the workers what they have of the input, and of the job's modules."""
        modules = [] if shipping.is_built_in(self.job.code) else shipping.own_modules()
        return Surveys(client, Survey(self.files.patterns, modules))


class LostServer(NamedTuple):
    worker: str
    reason: str
    #: When the job went on without it, from the start of the run.
    seconds: float
    #: The load of the recovery plan, or None if the job no longer needed the server.
    load: Fraction | None


class RoundOutcome(NamedTuple):
    """How an optional server's values came in one round."""

    is_backed_up: bool
    #: The round's share of the server's messages, and what its backup added to the load.
    weight: Fraction
    extra_load: Fraction


@dataclass
class RunStats:
    """What a run has cost so far, from which its report is made."""

    started: float = field(default_factory=time.perf_counter)
    seconds: Counters = field(default_factory=Counters)
    #: Each server's latest counts.
    counts: dict[str, Counts] = field(default_factory=dict)
    #: The bytes of values that went into each (function, wave).
    reduced: dict[tuple[Function, int], int] = field(default_factory=dict)
    losses: dict[str, LostServer] = field(default_factory=dict)
    #: For each server that was optional, by round.
    slow_rounds: dict[str, dict[int, RoundOutcome]] = field(default_factory=dict)
    #: The bytes that each server was told to send, and has not said that it has.
    unconfirmed: Counter[str] = field(default_factory=Counter)
    #: The load of the plan that took the first one's place, if replicas differed in order.
    one_replica_load: Fraction | None = None
    tasks: int = 0

    def now(self) -> float:
        return time.perf_counter() - self.started

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return self.seconds.timing(phase)

    def note_counts(self, server: str, counts: Counts) -> None:
        """Counts only grow, but replies may overtake each other."""
        known = self.counts.setdefault(server, {})
        for key, count in counts.items():
            known[key] = max(count, known.get(key, 0))


class PinnedTask(NamedTuple):
    """A Dask task that only this server's worker may run."""

    server: str
    task: Task


class Run:
    """All parts of the client share one. `assignment` has the plan that the run began with."""

    def __init__(
        self,
        submission: Submission,
        client: Client,
        assignment: Assignment,
        surveys: Surveys,
        stats: RunStats,
        progress: ShowProgress,
    ) -> None:
        self.submission = submission
        self.settings = submission.settings
        self.client = client
        self.assignment = assignment
        self.surveys = surveys
        self.stats = stats
        self.progress = progress

        #: The plan in force: after a loss, the recovery plan.
        self.plan = assignment.plan
        #: What each of that plan's function numbers stands for: see `recovery` for key ranges.
        self.functions: list[Function] = list(range(self.plan.functions))
        #: Whether a function can be cut in key ranges. That is known once the input is cut.
        self.can_cut = False
        #: The optional servers. Those whose messages are of use only together make one *crew*.
        self.crews: Sequence[Servers] = ()
        self.transport = assignment.transport
        #: The bytes a second that all senders together may send, if there is a limit.
        self.rate = self.settings.rate() or assignment.medium_rate

        #: The worker of each server, and of any other that has a name in this run.
        self.workers = dict(assignment.workers)
        #: For each worker in the run, the task that keeps it there: see `protocol.lease_key`.
        self.leases: dict[str, TaskFuture] = {}
        #: The essential servers, and after the shuffle the writers. Other losses are only noted.
        self.needed: Collection[str] = ()
        #: Workers that are not needed and have stopped answering. `ask_each` skips them.
        self.unresponsive: set[str] = set()
        #: Optional servers that are not keeping up.
        self.lagging: set[str] = set()
        #: Servers whose heartbeats are overdue.
        self.silent: set[str] = set()
        #: For each worker that sees the output folder, the disk that it is on.
        self.disks: dict[str, str] = {}
        #: Workers that have an earlier output on a disk that no reducer shares.
        self.with_old_output: set[str] = set()

    @property
    def servers(self) -> list[str]:
        return [server.name for server in self.plan.servers]

    @property
    def optional(self) -> list[str]:
        return list(chain.from_iterable(self.crews))

    @property
    def essential(self) -> list[str]:
        """The servers that the job waits for."""
        optional = set(self.optional)
        return [name for name in self.servers if name not in optional]

    def may_back_up(self, server: str) -> bool:
        """Whether the server may have to back up an optional one."""
        return bool(self.crews) and server not in self.optional

    @property
    def needed_for_commit(self) -> list[str]:
        """The workers that the commit needs, for their work or for their earlier output."""
        to_clear = self.with_old_output - self.unresponsive
        return [name for name in self.leases if name in self.needed or name in to_clear]

    @property
    def has_key_ranges(self) -> bool:
        return not all(isinstance(function, int) for function in self.functions)

    def share_a_disk(self, servers: Sequence[str]) -> bool:
        """Whether these servers write to one disk, or to none."""
        disks = {self.disks.get(server) for server in servers}
        return not self.submission.folder or (len(disks) == 1 and None not in disks)

    def name(self, server: str) -> str:
        """The server as a message names it."""
        worker = self.workers[server]
        if server in (worker.name, worker.address):
            return f"worker {worker.name}"
        return f"worker {worker.name} ({server})"

    def note_loss(self, loss: ServerLost, load: Fraction | None = None) -> None:
        noted = LostServer(self.workers[loss.server].name, loss.reason, self.stats.now(), load)
        self.stats.losses.setdefault(loss.server, noted)

    # Requests

    async def ask_scheduler(self, request: Request[Reply]) -> Reply:
        handler = getattr(scheduler_of(self.client), protocol.plugin_name(self.submission.name))
        try:
            reply: Reply = await handler(request=pickle.dumps(request))
        except OSError:
            raise RunFailed("the scheduler does not answer") from None
        return reply

    async def ask(self, name: str, request: Request[Reply]) -> Reply:
        """Wait for the reply however long it takes. Raises ServerLost."""
        return (await self._ask({name: request}))[name]

    async def ask_each(self, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
        """Wait for the needed servers, and briefly for others, whose replies may be missing."""
        needed = {name: request for name, request in requests.items() if name in self.needed}
        asking = [self._ask(needed)]
        for name, request in requests.items():
            if name not in needed and name not in self.unresponsive:
                asking.append(self._ask_briefly(name, request))
        replies = ChainMap(*await together(asking))
        return {name: replies[name] for name in requests if name in replies}

    async def on_folders(
        self, step: Callable[..., Reply], args: Mapping[str, tuple[object, ...]]
    ) -> dict[str, Reply]:
        """Call `step(folder, *args)` on each of these servers."""
        requests = {server: protocol.OnFolder(step, own) for server, own in args.items()}
        return await self.ask_each(requests)

    async def _ask_briefly(self, name: str, request: Request[Reply]) -> dict[str, Reply]:
        try:
            return await within(BRIEF_WAIT + len(self.leases) / 10, self._ask({name: request}))
        except (ServerLost, TimeoutError):
            self.unresponsive.add(name)
            return {}

    async def _ask(self, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
        if not requests:
            return {}
        calls = {}
        for name, request in requests.items():
            calls[self.workers[name].address] = dumps((self.submission.name, request))
        responses = await self.ask_scheduler(protocol.Forward(calls))
        replies: dict[str, Reply] = {}
        for name, response in zip(requests, responses, strict=True):
            if response is None:
                raise ServerLost(name, "could not be reached")
            if "result" in response:
                outcome = response["result"]
            else:
                _, outcome, _ = clean_exception(**response)
            if isinstance(outcome, ServerLost):
                raise ServerLost(outcome.server or name, outcome.reason)
            if isinstance(outcome, OSError):
                raise RunFailed(f"{self.name(name)}: {outcome}")
            replies[name] = accepted(outcome, self.workers[name])
        return replies

    # Tasks

    def lease(self, names: Iterable[str]) -> None:
        """Give each of these workers the task that keeps it in the run."""
        tasks = []
        for name in names:
            if name not in self.leases:
                key = protocol.lease_key(self.submission.name, self.workers[name].address)
                tasks.append(PinnedTask(name, Task(key, bool)))
        for pinned, future in zip(tasks, self.submit(tasks).values(), strict=True):
            self.leases[pinned.server] = future

    def task(self, server: str, request: Request[object], *numbers: int) -> PinnedTask:
        """Dask runs equal keys once, so the numbers must tell it from the server's other tasks."""
        name = self.submission.name
        kind = type(request).__name__.lower()
        key = f"coded-{kind}-{name}", server, *numbers
        return PinnedTask(server, Task(key, protocol.run_task, name, server, request))

    def submit(self, tasks: Collection[PinnedTask]) -> dict[Key, TaskFuture]:
        """Send the tasks as one graph, and as they are: any optimisation would drop the pins."""
        if not tasks:
            return {}
        by_key = {task.key: task for _, task in tasks}
        pins = {task.key: [self.workers[server].address] for server, task in tasks}
        name = self.submission.name
        layer = MaterializedLayer(by_key, annotations={"workers": pins.get})
        graph = HighLevelGraph({name: layer}, {name: set()})
        futures = self.client.get(graph, list(by_key), sync=False, fifo_timeout="0ms")
        self.stats.tasks += len(tasks)
        return dict(zip(by_key, futures, strict=True))


async def finished(future: TaskFuture) -> None:
    """Wait for the task, and raise what it raised."""
    if error := await future.exception():
        raise error
    if future.cancelled():
        raise RunFailed("the scheduler cancelled the job's tasks: it may have closed or restarted")


async def fetch(future: Future[Reply], server: str) -> Reply:
    """A finished task's result.

    `Client.gather` batches its requests, so one frozen worker would hold up all the others.
    """
    reply = await scheduler_of(future.client).gather(keys=[future.key])
    if reply["status"] != "OK":
        raise ServerLost(server, "died")
    result: Reply = reply["data"][future.key]
    return result
