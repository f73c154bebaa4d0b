"""The worker plugin that holds one run's state on one Dask worker."""

import asyncio
import inspect
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from distributed import Worker, WorkerPlugin, secede
from distributed.protocol.serialize import to_serialize
from distributed.system import MEMORY_LIMIT

from design import InputError
from executor.client.sizing import STORE_SHARE
from executor.errors import ServerLost
from executor.io.output import OutputFolder
from executor.io.source import Source
from executor.transports import TRANSPORTS
from executor.transports.base import Link
from executor.worker.attempt import Attempt, Orders
from executor.worker.node import Node
from executor.worker.store import Store

ANCHOR_WAIT = 30.0  # seconds

_thread = threading.local()


@dataclass(frozen=True)
class Spec:
    """What one server is told once, for the whole run."""

    run: str
    server: str
    job: bytes
    source: Source
    batches: int
    functions: int
    rounds: int
    folder: OutputFolder | None


def plugin_name(run: str) -> str:
    return f"coded-shuffle-{run}"


def anchor_key(run: str, server: str) -> tuple[str, str]:
    """A task that the client holds for the length of the run.

    The scheduler releases it when the client goes, however that happens, and the plugin then
    removes itself.
    """
    return f"coded-run-{run}", server


class ShufflePlugin(WorkerPlugin):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._attempt: Attempt | None = None
        self._calls: set[Future[Any]] = set()
        self._anchor = anchor_key(spec.run, spec.server)

    def setup(self, worker: Worker) -> None:
        spec, self._worker = self.spec, worker
        self._loop = asyncio.get_running_loop()
        self._memory = worker.memory_manager.memory_limit or MEMORY_LIMIT
        store = Store(int(self._memory * STORE_SHARE), worker.local_directory)
        job = pickle.loads(spec.job)
        self.node = Node(
            spec.server, job, spec.source, store, spec.batches, spec.functions, spec.rounds
        )
        worker.handlers[plugin_name(spec.run)] = self._answer

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if key == self._anchor and finish in ("released", "forgotten", "cancelled"):
            self._worker.loop.add_callback(self.remove)

    async def remove(self) -> None:
        if plugin_name(self.spec.run) in self._worker.plugins:
            await self._worker.plugin_remove(name=plugin_name(self.spec.run))

    def teardown(self, worker: Worker) -> None:
        if worker.handlers.pop(plugin_name(self.spec.run), None):
            self._end_attempt()
            self.node.close()
            if self.spec.folder:
                self.spec.folder.close(everyones=False)

    # What the client asks for directly, so that it need not queue behind tasks.

    async def check(self) -> None:
        await asyncio.to_thread(self.spec.source.reader.check, self.spec.source.pieces())

    async def sample(self, batches: Iterable[int], share: float) -> list[Any]:
        return await asyncio.to_thread(self.node.sample, batches, share)

    def halt(self, functions: Collection[int]) -> dict[int, frozenset[tuple[int, int]]]:
        """End the attempt, and say which values of these functions are already here."""
        self._end_attempt()
        self.node.store.reopen(functions)
        return self.node.store.inventory()

    def begin(self, orders: Orders, job: bytes | None) -> None:
        me = self.spec.server
        self.halt({function for function, name in orders.reducers.items() if name == me})
        if job:
            self.node.job = pickle.loads(job)
        link = Link(
            network=orders.network,
            server=me,
            host=self._worker.ip,
            audiences=sorted({to for duties in orders.duties for to in duties.bundles}),
            rate=orders.rate,
            buffer_limit=int(self._memory * STORE_SHARE),
            call=lambda server, *request: self._call(orders, server, request),
            idle=_secede_once,
            tally=self.node.tally,
        )
        self._attempt = Attempt(orders, self.node, TRANSPORTS[orders.transport](link))

    async def probe(self, number: int) -> None:
        await asyncio.to_thread(self.attempt(number).transport.probe)

    async def commit(self, step: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.to_thread(step, self.spec.folder, *args)

    async def close(self) -> dict[str, float]:
        await self.remove()
        if self.spec.folder:
            self.spec.folder.close()
        return {**self.node.tally.read(), "spilled": self.node.store.spilled_bytes}

    # What tasks and other workers use.

    def attempt(self, number: int) -> Attempt:
        attempt = self._attempt
        if attempt is None or attempt.orders.number != number:
            raise ServerLost(self.spec.server, "left the run")
        return attempt

    def reduce(self, number: int, function: int) -> list[Any]:
        """A reduce outlives its attempt, and must then leave the next one's rounds alone."""
        if (attempt := self._attempt) and attempt.orders.number == number:
            attempt.finish((1 << self.spec.rounds) - 1)
        if self.spec.folder is None:
            return self.node.reduce(function, None)
        with self.spec.folder.part(function) as file:
            return self.node.reduce(function, file.write)

    def _end_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.transport.close()
        for call in list(self._calls):
            call.cancel()

    def _call(self, orders: Orders, server: str, request: tuple[Any, ...]) -> Future[Any]:
        call = asyncio.run_coroutine_threadsafe(self._ask(orders, server, request), self._loop)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _ask(self, orders: Orders, server: str, request: tuple[Any, ...]) -> Any:
        self.attempt(orders.number)
        handler = getattr(self._worker.rpc(orders.addresses[server]), plugin_name(self.spec.run))
        try:
            reply = await handler(request=to_serialize(_Box((orders.number, *request))))
        except Exception as error:
            raise ServerLost(server, f"did not answer {self.spec.server}: {error}") from None
        if isinstance(reply.content, ServerLost):
            raise reply.content
        return reply.content

    async def _answer(self, request: "_Box") -> Any:
        number, method, *args = request.content
        try:
            reply = await _result(getattr(self.attempt(number).transport, f"on_{method}")(*args))
        except ServerLost as loss:
            reply = loss
        return to_serialize(_Box(reply))


@dataclass
class _Box:
    """Makes Dask pickle the content whole, with its arrays out of band."""

    content: Any


async def _result(outcome: Any) -> Any:
    return await outcome if inspect.isawaitable(outcome) else outcome


def _secede_once() -> None:
    """Give the worker's thread slot to the next task. A thread that secedes is not reused."""
    if not getattr(_thread, "seceded", False):
        _thread.seceded = True
        secede()


def find(worker: Worker, run: str, server: str) -> ShufflePlugin:
    plugin = worker.plugins.get(plugin_name(run))
    if not isinstance(plugin, ShufflePlugin):
        raise ServerLost(server, "no longer holds the run's data")
    return plugin


async def install(spec: Spec, dask_worker: Worker) -> None:
    """Add the plugin to this worker alone: registering it would wait for every worker."""
    if plugin_name(spec.run) not in dask_worker.plugins:
        try:
            pickle.loads(spec.job)
        except Exception as error:
            raise InputError(f"cannot load the job: {type(error).__name__}: {error}") from None
        await _anchored(spec, dask_worker)
        plugin = ShufflePlugin(spec)
        await dask_worker.plugin_add(plugin, name=plugin_name(spec.run), catch_errors=False)
    await find(dask_worker, spec.run, spec.server).check()


async def _anchored(spec: Spec, worker: Worker) -> None:
    """A worker that wakes after its run has ended must not install what nobody would remove."""
    deadline = time.monotonic() + ANCHOR_WAIT
    while anchor_key(spec.run, spec.server) not in worker.state.tasks:
        if time.monotonic() > deadline:
            raise ServerLost(spec.server, "was given no tasks by the scheduler")
        await asyncio.sleep(0.005)


async def invoke(
    run: str, server: str, method: Callable[..., Any], *args: Any, dask_worker: Worker
) -> Any:
    return await _result(method(find(dask_worker, run, server), *args))
