"""One run as the client sees it: what was asked for, where it stands, and what it has cost."""

import pickle
import secrets
import time
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from distributed import Client, Future
from distributed.core import clean_exception
from distributed.protocol.pickle import dumps

from design import Plan
from executor.errors import RunFailed, ServerLost
from executor.exchange.counters import Counters
from executor.exchange.protocol import Counts, Function, Reply, Request, Servers
from executor.files.protocol import Forward, OnFolder, plugin_name
from executor.io.inputs import Files
from executor.io.output import OutputFolder
from executor.jobs.shipping import Job
from executor.notices import ShowProgress
from executor.planning.workers import Member, accepted, scheduler_of
from executor.settings import Settings
from executor.waiting import together, within

BRIEF_WAIT = 3.0  # seconds for the answer of a worker that the job does not need


def new_name() -> str:
    """Hexadecimal, so that the dashboard drops it from the names of tasks."""
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Submission:
    """What was asked for. With no folder, the results come back."""

    name: str
    job: Job
    files: Files
    settings: Settings
    folder: OutputFolder | None = None


class LostServer(NamedTuple):
    worker: str
    reason: str
    #: When the job went on without it, from the start of the run.
    seconds: float
    #: The load of the recovery plan, or None if the job no longer needed the server.
    load: Fraction | None


class Delivery(NamedTuple):
    """How an optional server's values came in one round."""

    is_covered: bool
    #: The round's share of the server's messages, and what its cover added to the load.
    weight: Fraction
    extra_load: Fraction


@dataclass
class Journal:
    """What a run has cost so far, from which its report is made."""

    started: float = field(default_factory=time.perf_counter)
    seconds: Counters = field(default_factory=Counters)
    #: Each server's latest counts.
    counts: dict[str, Counts] = field(default_factory=dict)
    #: The bytes of values that went into each (function, wave).
    reduced: dict[tuple[Function, int], int] = field(default_factory=dict)
    losses: dict[str, LostServer] = field(default_factory=dict)
    #: For each server that was optional, by round.
    pieces: dict[str, dict[int, Delivery]] = field(default_factory=lambda: defaultdict(dict))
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


@dataclass
class Run:
    """Where a run stands, and how to ask its workers. All parts of the client share one."""

    submission: Submission
    client: Client
    journal: Journal
    progress: ShowProgress
    #: The worker of each server, and of any other that has a name in this run.
    workers: dict[str, Member]
    transport: str
    #: The plan in force: after a loss, the recovery plan.
    plan: Plan
    #: What each of that plan's function numbers stands for.
    functions: list[Function]
    #: The bytes a second that all senders together may send, if there is a limit.
    rate: float | None = None
    #: For each worker in the run, the task that keeps it there: see `protocol.lease_key`.
    #: Those outside the plan may hold old output.
    leases: dict[str, Future[bool]] = field(default_factory=dict)
    #: The servers that still have work to do. The loss of any other is only noted.
    needed: Collection[str] = ()
    #: The slow servers whose work others can do, in their crews. Nothing waits for them.
    crews: Sequence[Servers] = ()
    #: Those of them that are not keeping up, and any server whose heartbeats are overdue.
    lagging: set[str] = field(default_factory=set)
    unheard: set[str] = field(default_factory=set)
    #: When the attempt began, from the start of the run.
    began_at: float = 0.0
    #: Workers that have an earlier output on a disk that no reducer shares.
    keepers: set[str] = field(default_factory=set)
    #: Workers that are not needed, and not worth waiting for.
    absent: set[str] = field(default_factory=set)

    @property
    def servers(self) -> list[str]:
        return [server.name for server in self.plan.servers]

    @property
    def optional(self) -> list[str]:
        return [server for crew in self.crews for server in crew]

    @property
    def essential(self) -> list[str]:
        """The servers that the job waits for."""
        optional = set(self.optional)
        return [name for name in self.servers if name not in optional]

    def is_on_call(self, server: str) -> bool:
        """Whether the server may have to cover for an optional one."""
        return bool(self.crews) and not any(server in crew for crew in self.crews)

    @property
    def addresses(self) -> dict[str, str]:
        return {server: worker.address for server, worker in self.workers.items()}

    @property
    def present(self) -> list[str]:
        """The workers that the commit needs, for their work or for their earlier output."""
        keepers = self.keepers - self.absent
        return [name for name in self.leases if name in self.needed or name in keepers]

    @property
    def has_sections(self) -> bool:
        return not all(isinstance(function, int) for function in self.functions)

    def own_functions(self) -> dict[str, list[Function]]:
        own = {}
        for server in self.plan.servers:
            own[server.name] = [self.functions[number] for number in server.reduces]
        return own

    def name(self, server: str) -> str:
        """The server as a message names it."""
        worker = self.workers[server]
        if server in (worker.name, worker.address):
            return f"worker {worker.name}"
        return f"worker {worker.name} ({server})"

    def note_loss(self, loss: ServerLost, load: Fraction | None = None) -> None:
        noted = LostServer(self.workers[loss.server].name, loss.reason, self.journal.now(), load)
        self.journal.losses.setdefault(loss.server, noted)

    async def ask_scheduler(self, request: Request[Reply]) -> Reply:
        handler = getattr(scheduler_of(self.client), plugin_name(self.submission.name))
        try:
            reply: Reply = await handler(request=pickle.dumps(request))
        except OSError:
            raise RunFailed("the scheduler does not answer") from None
        return reply

    async def ask(self, name: str, request: Request[Reply]) -> Reply:
        """Wait for the reply however long it takes. Raises ServerLost."""
        return (await self._ask({name: request}))[name]

    async def ask_each(self, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
        """A worker that is not needed may fail to answer. It then has no reply, now or later."""
        needed = {name: request for name, request in requests.items() if name in self.needed}
        others = [name for name in requests if name not in needed and name not in self.absent]
        answers = await together(
            [self._ask(needed), *(self._ask_briefly(name, requests[name]) for name in others)]
        )
        replies = ChainMap(*answers)
        return {name: replies[name] for name in requests if name in replies}

    async def _ask_briefly(self, name: str, request: Request[Reply]) -> dict[str, Reply]:
        try:
            return await within(BRIEF_WAIT + len(self.leases) / 10, self._ask({name: request}))
        except (ServerLost, TimeoutError):
            self.absent.add(name)
            return {}

    async def _ask(self, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
        if not requests:
            return {}
        calls = {}
        for name, request in requests.items():
            calls[self.workers[name].address] = dumps((self.submission.name, request))
        responses = await self.ask_scheduler(Forward(calls))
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

    async def on_folders(
        self, step: Callable[..., Reply], args: Mapping[str, tuple[object, ...]]
    ) -> dict[str, Reply]:
        """Call `step(folder, *args)` on each of these servers."""
        return await self.ask_each({server: OnFolder(step, own) for server, own in args.items()})
