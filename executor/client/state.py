"""One run as the client sees it: what was asked for, where it stands, and what it has cost."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from distributed import Client, Future

from design import Plan
from executor.client.cluster import Member, call
from executor.client.progress import Progress
from executor.errors import RunFailed, ServerLost
from executor.io.inputs import Intake
from executor.io.output import OutputFolder
from executor.jobs.base import BlockJob
from executor.protocol.duties import Function
from executor.protocol.requests import Counts, OnFolder, Reply, Request, serve
from executor.settings import Settings
from executor.waiting import together, within

BRIEF_WAIT = 3.0  # seconds for the answer of a worker that the job does not need


def new_name() -> str:
    """Hexadecimal, so that the dashboard drops it from the names of tasks."""
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Submission:
    """What was asked for. With no folder, results come back, or `stay` on the cluster."""

    name: str
    job: BlockJob
    intake: Intake
    settings: Settings
    folder: OutputFolder | None = None
    stay: bool = False
    #: The address of each server's worker, if that is not left to the executor.
    workers: Mapping[str, str] | None = None
    #: Whether a function that has several reducers is reduced by all, even with no folder.
    every_reducer: bool = False
    #: Set from another thread to stop the run.
    cancel: threading.Event | None = None


class LostServer(NamedTuple):
    worker: str
    reason: str
    #: When the job went on without it, from the start of the run.
    seconds: float
    #: The load of the recovery plan, or None if the job no longer needed the server.
    load: Fraction | None


@dataclass
class Journal:
    started: float = field(default_factory=time.perf_counter)
    seconds: Counter[str] = field(default_factory=Counter)
    #: Each server's latest counts.
    counts: dict[str, Counts] = field(default_factory=dict)
    #: The bytes of values that went into each (function, wave).
    reduced: dict[tuple[Function, int], int] = field(default_factory=dict)
    losses: dict[str, LostServer] = field(default_factory=dict)
    tasks: int = 0

    def now(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = self.now()
        try:
            yield
        finally:
            self.seconds.update({phase: self.now() - start})


@dataclass
class Run:
    submission: Submission
    client: Client
    journal: Journal
    progress: Progress
    #: The worker of each server, and of any other that has a name in this run.
    workers: dict[str, Member]
    transport: str
    #: The plan in force: after a loss, the recovery plan.
    plan: Plan
    #: What each of that plan's function numbers stands for.
    functions: list[Function]
    #: The lease of each worker in the run. Those outside the plan may hold old output.
    leases: dict[str, Future[Any]] = field(default_factory=dict)
    #: The servers that still have work to do. The loss of any other is only noted.
    needed: Collection[str] = ()
    #: Workers that are not needed, and not worth waiting for.
    absent: set[str] = field(default_factory=set)

    @property
    def servers(self) -> list[str]:
        return [server.name for server in self.plan.servers]

    @property
    def addresses(self) -> dict[str, str]:
        return {server: worker.address for server, worker in self.workers.items()}

    @property
    def present(self) -> list[str]:
        return [name for name in self.leases if name in self.needed or name not in self.absent]

    def own_functions(self) -> dict[str, list[Function]]:
        return {s.name: [self.functions[f] for f in s.reduces] for s in self.plan.servers}

    def name(self, server: str) -> str:
        worker = self.workers[server]
        plain = server in (worker.name, worker.address)
        return f"worker {worker.name}" if plain else f"worker {worker.name} ({server})"

    def note_loss(self, loss: ServerLost, load: Fraction | None = None) -> None:
        noted = LostServer(self.workers[loss.server].name, loss.reason, self.journal.now(), load)
        self.journal.losses.setdefault(loss.server, noted)

    async def ask(self, server: str, request: Request[Reply]) -> Reply:
        try:
            reply: Reply = await call(
                self.client, self.workers[server], serve, self.submission.name, request
            )
        except ServerLost as loss:
            raise ServerLost(loss.server or server, loss.reason) from None
        except OSError as error:
            if error.filename:
                raise RunFailed(f"{self.name(server)}: {error}") from None
            raise ServerLost(server, "could not be reached") from None
        return reply

    async def ask_each(self, requests: Mapping[str, Request[Reply]]) -> dict[str, Reply]:
        """A worker that is not needed may fail to answer. It then has no reply, now or later."""
        replies: dict[str, Reply] = {}

        async def ask(server: str) -> None:
            if server in self.needed:
                replies[server] = await self.ask(server, requests[server])
            elif server not in self.absent:
                try:
                    replies[server] = await within(BRIEF_WAIT, self.ask(server, requests[server]))
                except (ServerLost, TimeoutError):
                    self.absent.add(server)

        await together(map(ask, requests))
        return {server: replies[server] for server in requests if server in replies}

    async def on_folders(
        self, step: Callable[..., Any], args: Mapping[str, tuple[Any, ...]]
    ) -> dict[str, Any]:
        return await self.ask_each({server: OnFolder(step, own) for server, own in args.items()})
