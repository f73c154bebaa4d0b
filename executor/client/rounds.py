"""One attempt at the shuffle, from the client: give orders, then feed the cluster its rounds."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from distributed import Future

from executor.client.futures import fetch, finished
from executor.client.graph import Graph
from executor.client.replicas import Replicas
from executor.client.schedule import Schedule, Servers, audiences, schedule
from executor.client.start import Layout
from executor.client.state import Run
from executor.client.waiting import together
from executor.client.watch import Watch
from executor.errors import DigestMismatch
from executor.transports.base import Network
from executor.worker.attempt import Orders
from executor.worker.plugin import ShufflePlugin

if TYPE_CHECKING:
    from verify import Proof

LINK_SHARE = 0.985  # the rest is for Dask's own messages
Held = frozenset[tuple[int, int]]


class Rounds:
    def __init__(
        self, run: Run, layout: Layout, number: int, watch: Watch, replicas: Replicas
    ) -> None:
        self._run, self._layout, self._number = run, layout, number
        self._watch, self._replicas = watch, replicas
        self._schedules: Sequence[Schedule] = ()
        self._finished = 0  # a bit for each round
        self._done: Counter[str] = Counter()
        self._total: Counter[str] = Counter()

    async def begin(self, proof: "Proof", transport: str, job: bytes | None) -> None:
        run, held = self._run, await self._held()
        distinct = {one: await asyncio.to_thread(schedule, run.plan, proof, one) for one in {*held}}
        self._schedules = [distinct[one] for one in held]
        network = Network(
            servers=tuple(run.servers),
            audiences=audiences(distinct.values()),
            secret=secrets.token_bytes(32),
            encrypted=any(a.startswith(("tls:", "wss:")) for a in run.crew.addresses.values()),
            mtu=self._layout.mtu,
            ttl=run.request.settings.ttl,
        )
        common = run.reducers, run.crew.addresses, transport, network
        orders = {
            server: (Orders(self._number, [s[server] for s in self._schedules], *common, rate), job)
            for server, rate in self._rates().items()
        }
        await run.ask_each(ShufflePlugin.begin, orders)
        if transport == "multicast":
            senders = {server for one in distinct.values() for server in one if one[server].bundles}
            await run.ask_each(ShufflePlugin.probe, dict.fromkeys(senders, (self._number,)))

    async def _held(self) -> list[Held]:
        """For each round, the values that their reducers have from earlier attempts."""
        if not self._number:
            return [frozenset()] * self._layout.rounds
        functions = {server.name: (server.reduces,) for server in self._run.plan.servers}
        stores = (await self._run.ask_each(ShufflePlugin.halt, functions)).values()
        return [
            frozenset().union(*(store.get(round, ()) for store in stores))
            for round in range(self._layout.rounds)
        ]

    def _rates(self) -> dict[str, float | None]:
        """Each sender's share of the link is its share of the load, so all finish together."""
        rate = self._run.request.settings.rate()
        loads = {s: sum(one[s].load for one in self._schedules) for s in self._run.servers}
        total = sum(loads.values())
        return {
            server: rate * LINK_SHARE * load / total if rate and load else None
            for server, load in loads.items()
        }

    async def shuffle(self) -> None:
        """Keep a window of rounds under way. That is the back-pressure."""
        for one in self._schedules:
            for duties in one.values():
                sends, maps = bool(duties.bundles), bool(duties.wanted)
                self._total.update(map=maps, send=sends, decode=sum(map(len, duties.steps)))
        waiting = iter(range(self._layout.rounds))
        await together(self._lane(waiting) for _ in range(self._layout.window))

    async def _lane(self, waiting: Iterator[int]) -> None:
        for round in waiting:
            graph = Graph(self._run.request.name, self._run.crew.addresses)
            keys = graph.round(self._schedules[round], self._number, round, self._finished)
            futures = graph.submit(self._run.crew.client, keys)
            self._run.journal.tasks += len(graph.tasks)
            try:
                await self._follow(round, futures)
            finally:
                for future in futures.values():
                    future.release()
            self._finished |= 1 << round

    async def _follow(
        self, round: int, futures: dict[tuple[str, str, Servers], Future[Any]]
    ) -> None:
        mappers = [server for phase, server, _ in futures if phase == "map"]
        mismatches: list[DigestMismatch] = []
        decodes = defaultdict(list)
        for (phase, _, senders), future in futures.items():
            if phase == "decode":
                for sender in senders:
                    decodes[sender].append(future)

        async def serve(server: str) -> None:
            outgoing = await self._map(server, round, futures["map", server, ()])
            if encode := futures.get(("encode", server, ())):
                await self._send(server, round, outgoing, encode, decodes[server], mismatches)

        await together(map(serve, mappers))
        # Only now: had the replicas disagreed, their own message would have said more.
        if mismatches:
            raise mismatches[0]

    async def _map(self, server: str, round: int, future: Future[Any]) -> int:
        now = self._run.journal.now
        self._watch.started("map", server, round, now())
        await finished(future)
        self._watch.finished("map", server, round, now())
        self._advance("map")
        facts, outgoing = await fetch(future, server)
        self._replicas.compare(server, round, facts)
        return int(outgoing)

    async def _send(
        self,
        server: str,
        round: int,
        size: int,
        encode: Future[Any],
        decodes: Sequence[Future[Any]],
        mismatches: list[DigestMismatch],
    ) -> None:
        journal = self._run.journal
        self._watch.started("send", server, round, journal.now(), size)
        await finished(encode)
        self._advance("send")
        journal.tallies[server] = await fetch(encode, server)
        for decode in decodes:
            try:
                await finished(decode)
            except DigestMismatch as mismatch:
                mismatches.append(mismatch)
            self._advance("decode")
        self._watch.finished("send", server, round, journal.now())

    def _advance(self, phase: str) -> None:
        self._done[phase] += 1
        self._run.progress(phase, self._done[phase], self._total[phase])
