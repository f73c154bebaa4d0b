"""Reduce every function, and commit the output."""

from typing import Any

from distributed import Future

from executor.client.cluster import scheduler_of
from executor.client.futures import fetch, finished
from executor.client.graph import Graph
from executor.client.state import Run
from executor.client.waiting import together
from executor.client.watch import Watch
from executor.io.commit import commit


class Reduces:
    """A function's reduce lasts through later attempts, for as long as its server does."""

    def __init__(self, run: Run, watch: Watch) -> None:
        self._run, self._watch = run, watch
        self._futures: dict[tuple[int, str], Future[Any]] = {}
        self._done: set[tuple[int, str]] = set()
        self._results: dict[int, list[Any]] = {}

    async def run(self, attempt: int) -> None:
        run = self._run
        wanted = set(run.reducers.items())
        for lost in self._futures.keys() - wanted:
            self._futures.pop(lost).release()
        graph = Graph(run.request.name, run.crew.addresses)
        keys = {(f, s): graph.reduce(attempt, s, f) for f, s in sorted(wanted - {*self._futures})}
        self._futures.update(graph.submit(run.crew.client, keys))
        run.journal.tasks += len(keys)
        self._done &= wanted
        await together(self._follow(*one) for one in sorted(wanted - self._done))
        if run.request.folder:
            await self._commit()

    async def _follow(self, function: int, server: str) -> None:
        run, future = self._run, self._futures[function, server]
        self._watch.started("reduce", server, function, run.journal.now())
        await finished(future)
        self._watch.finished("reduce", server, function, run.journal.now())
        if not (run.request.folder or run.request.stay):
            self._results[function] = await fetch(future, server)
        self._done.add((function, server))
        run.progress("reduce", len(self._done), len(self._futures))

    async def _commit(self) -> None:
        written = {s.name: [(f, 0) for f in s.reduces] for s in self._run.plan.servers}
        await commit(self._run.on_folders, written)

    async def results(self) -> list[Any] | None:
        """The results in the order of their functions, or a future for each function's."""
        if self._run.request.folder:
            return None
        if not self._run.request.stay:
            return [result for _, some in sorted(self._results.items()) for result in some]
        futures = [self._futures.pop(one) for one in sorted(self._futures)]
        # A pinned task would wait for ever if its worker died later. Unpinned, it fails.
        unpinned = {future.key: () for future in futures}
        await scheduler_of(self._run.crew.client).set_restrictions(worker=unpinned)
        return futures

    def release(self) -> None:
        while self._futures:
            self._futures.popitem()[1].release()
