"""One run as the client sees it: what was asked for, and what has been measured so far."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from design import Plan
from executor.client.cluster import Crew
from executor.client.progress import Progress
from executor.client.waiting import together
from executor.errors import ServerLost
from executor.io.inputs import Intake
from executor.io.output import OutputFolder
from executor.jobs.base import BlockJob
from executor.settings import Settings
from executor.worker import plugin


def new_name() -> str:
    """Hexadecimal, so that the dashboard drops it from the names of tasks."""
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Request:
    """What was asked for. With no folder, results come back, or `stay` on the cluster."""

    name: str
    job: BlockJob
    intake: Intake
    settings: Settings
    folder: OutputFolder | None = None
    stay: bool = False


@dataclass(frozen=True)
class Loss:
    server: str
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
    #: Each server's latest tally.
    tallies: dict[str, dict[str, float]] = field(default_factory=dict)
    losses: dict[str, Loss] = field(default_factory=dict)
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
    """`plan` is the one in force: after a loss, the recovery plan."""

    request: Request
    plan: Plan
    crew: Crew
    journal: Journal
    progress: Progress

    @property
    def servers(self) -> list[str]:
        return [server.name for server in self.plan.servers]

    @property
    def reducers(self) -> dict[int, str]:
        return {f: server.name for server in self.plan.servers for f in server.reduces}

    def note_loss(self, loss: ServerLost, load: Fraction | None = None) -> None:
        worker, now = self.crew.workers[loss.server].name, self.journal.now()
        noted = Loss(loss.server, worker, loss.reason, now, load)
        self.journal.losses.setdefault(loss.server, noted)

    async def ask(self, server: str, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method of the server's plugin."""
        return await self.crew.call(server, plugin.invoke, self.request.name, server, method, *args)

    async def ask_each(self, method: Callable[..., Any], args: dict[str, tuple[Any, ...]]) -> Any:
        answers = await together(self.ask(server, method, *args[server]) for server in args)
        return dict(zip(args, answers, strict=True))

    async def on_folders(self, function: Callable[..., Any], args: Any) -> Any:
        steps = {server: (function, *own) for server, own in args.items()}
        return await self.ask_each(plugin.ShufflePlugin.commit, steps)
