"""Drive a run to its end, on the client's event loop.

    survey -> install -> sample -> begin -> rounds -> reduce -> commit
       ^                                                          |
       +--- prove the recovery plan <--- a server is lost, at any point

A new attempt skips what is already done: survivors keep what they have mapped and decoded.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

from design import Plan, Unrecoverable, recover
from executor.client import start
from executor.client.graph import Graph
from executor.client.progress import notice
from executor.client.proving import proved
from executor.client.reducing import Reduces
from executor.client.replicas import Replicas
from executor.client.rounds import Rounds
from executor.client.state import Run
from executor.client.supervisor import Supervisor
from executor.client.waiting import together, within
from executor.client.watch import Watch
from executor.errors import RunFailed, ServerLost, TransportUnusable
from executor.worker.plugin import ShufflePlugin

if TYPE_CHECKING:
    from verify import Proof

CLOSING = 3.0  # seconds to wait for a worker's last tally


@dataclass(frozen=True)
class Outcome:
    results: list[Any] | None
    transport: str
    input_bytes: int
    value_bytes: int
    rounds: int


class Driver:
    def __init__(self, run: Run, proof: "Proof") -> None:
        self._run, self._proof = run, proof
        original = run.plan
        self._without = cache(lambda lost: recover(original, lost))
        self._transport = run.request.settings.transport
        self._watch = Watch(run.plan, run.request.settings.patience)
        self._supervisor = Supervisor(run, self._watch, self._can_spare)
        self._reduces = Reduces(run, self._watch)
        shape = len(run.plan.batches), run.plan.functions
        self._replicas = Replicas(run.servers, *shape, run.crew.name)
        self._layout: start.Layout | None = None
        self._ready = False
        self._job: bytes | None = None
        self._unspared: set[frozenset[str]] = set()

    async def drive(self) -> Outcome:
        run = self._run
        graph = Graph(run.request.name, run.crew.addresses)
        self._anchors = graph.submit(run.crew.client, {s: graph.anchor(s) for s in run.servers})
        try:
            await self._attempts()
            results = await self._reduces.results()
        finally:
            await self._close()
        assert self._layout
        sizes = self._layout.source.size, self._replicas.value_bytes
        return Outcome(results, self._transport, *sizes, self._layout.rounds)

    async def _attempts(self) -> None:
        for number in count():
            try:
                return await self._supervisor.guard(self._attempt(number))
            except TransportUnusable as error:
                notice(f"{self._transport} does not get through ({error}); going on by unicast")
                self._transport = "unicast"
            except ServerLost as loss:
                with self._run.journal.timing("recover"):
                    await self._recover(loss)
        return None

    async def _attempt(self, number: int) -> None:
        run, timing = self._run, self._run.journal.timing
        self._supervisor.needed = run.servers
        self._watch.restart(run.plan)
        with timing("recover" if run.journal.losses else "start"):
            layout = self._layout = self._layout or await start.lay_out(run)
            if not self._ready:
                await start.install(run, layout)
                self._job = await start.prepare(run, layout)
                self._ready = True
            await start.open_output(run)
            rounds = Rounds(run, layout, number, self._watch, self._replicas)
            await rounds.begin(self._proof, self._transport, self._job)
        with timing("shuffle"):
            await rounds.shuffle()
        self._supervisor.needed = set(run.reducers.values())
        with timing("reduce"):
            await self._reduces.run(number)

    async def _plan_without(self, server: str) -> Plan:
        lost = frozenset({*self._run.journal.losses, server})
        return await asyncio.to_thread(self._without, lost)

    async def _can_spare(self, server: str) -> bool:
        lost = frozenset({*self._run.journal.losses, server})
        if lost not in self._unspared:
            try:
                await self._plan_without(server)
            except Unrecoverable as error:
                self._unspared.add(lost)
                notice(f"{self._run.crew.name(server)} is late; waiting, because {error}")
        return lost not in self._unspared

    async def _recover(self, loss: ServerLost) -> None:
        run = self._run
        what = f"{run.crew.name(loss.server)} {loss.reason}"
        self._anchors.pop(loss.server).release()  # if it is only slow, this makes it stop
        try:
            run.plan = await self._plan_without(loss.server)
        except Unrecoverable as error:
            raise RunFailed(f"{what}, and the job cannot go on: {error}") from None
        self._proof = await asyncio.to_thread(proved, run.plan, "the recovery plan")
        run.note_loss(loss, run.plan.load)
        notice(f"{what}; going on with a proved recovery plan, L = {run.plan.load}")

    async def _close(self) -> None:
        """Releasing the anchors is enough to clean up. Asking first brings back the tallies."""
        self._reduces.release()
        try:
            with suppress(RunFailed, OSError):  # the scheduler is gone
                alive = await within(CLOSING, self._run.crew.threads())
                await together(self._dismiss(s, s in alive) for s in self._anchors)
        finally:
            for anchor in self._anchors.values():
                anchor.release()

    async def _dismiss(self, server: str, alive: bool) -> None:
        run = self._run
        if not alive:
            run.note_loss(ServerLost(server, "died"))
        elif self._layout:
            try:
                asking = run.ask(server, ShufflePlugin.close)
                run.journal.tallies[server] = await within(CLOSING, asking)
            except (ServerLost, TimeoutError):
                run.note_loss(ServerLost(server, "did not answer at the end"))
