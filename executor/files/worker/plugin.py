"""The worker plugin that holds one run's state on one Dask worker, and answers its requests."""

import asyncio
import inspect
import pickle
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial, singledispatchmethod
from typing import Any, BinaryIO

from distributed import Worker, WorkerPlugin, get_worker, secede
from distributed.core import Status, send_recv
from distributed.protocol.serialize import Serialized, deserialize, serialize

from design import InputError
from executor.errors import RunFailed, ServerLost, TransportUnusable
from executor.exchange import buffers
from executor.exchange.attempt import WorkerAttempt
from executor.exchange.coding import Coder
from executor.exchange.duties import Function, as_section
from executor.files import protocol
from executor.files.protocol import Request, lease_key, plugin_name
from executor.files.worker.node import Node
from executor.files.worker.values import Store
from executor.jobs.base import BlockJob
from executor.planning import probe, survey
from executor.planning.trials import Trial

LEASE_WAIT = 30.0  # seconds
MEMORY_POLL = 0.25  # seconds
#: Given back as replies. Raised, they would fill the worker's log with the request's data.
EXPECTED = InputError, RunFailed, ServerLost, TransportUnusable


async def answer(worker: Worker, run: str, request: Request[Any]) -> Any:
    """Answer the client or another worker."""
    try:
        if isinstance(request, protocol.Survey):
            return await asyncio.to_thread(survey.survey, request, worker)
        if isinstance(request, Trial):
            return await probe.answer(worker, request)
        if isinstance(request, protocol.Join) and plugin_name(run) not in worker.plugins:
            await _install(worker, run, request)
        reply = _find(worker, run, "").handle(request)
        return await reply if inspect.isawaitable(reply) else reply
    except EXPECTED as error:
        error.__context__ = error.__cause__ = None  # they may not pickle
        return error.with_traceback(None)


def perform(run: str, server: str, request: Request[Any]) -> Any:
    """Run a task."""
    return _find(get_worker(), run, server).handle(request)


def _find(worker: Worker, run: str, server: str) -> "ShufflePlugin":
    plugin = worker.plugins.get(plugin_name(run))
    if not isinstance(plugin, ShufflePlugin):
        raise ServerLost(server, "no longer holds the run's data")
    return plugin


async def _install(worker: Worker, run: str, request: protocol.Join) -> None:
    """Add the plugin to this worker alone: registering it would wait for every worker."""
    # A worker that wakes after its run has ended must not install what nobody would remove.
    deadline = time.monotonic() + LEASE_WAIT
    while lease_key(run, worker.address) not in worker.state.tasks:
        if time.monotonic() > deadline:
            raise ServerLost(request.server, "was given no tasks by the scheduler")
        await asyncio.sleep(0.005)
    if plugin_name(run) not in worker.plugins:
        plugin = ShufflePlugin(run, request)
        await worker.plugin_add(plugin, name=plugin_name(run), catch_errors=False)


def _load_job(job: bytes) -> BlockJob:
    try:
        loaded: BlockJob = pickle.loads(job)
    except Exception as error:
        raise InputError(f"cannot load the job: {type(error).__name__}: {error}") from None
    return loaded


class ShufflePlugin(WorkerPlugin):
    def __init__(self, run: str, join: protocol.Join) -> None:
        self._run, self._server, self._folder = run, join.server, join.folder
        self._working: Node | None = None
        self._current: WorkerAttempt | None = None
        self._unfinished: list[Coder] = []  # the rounds that the last attempt left
        self._parts: dict[Function, tuple[BinaryIO, ExitStack]] = {}

    def setup(self, worker: Worker) -> None:
        self._worker, self._lease = worker, lease_key(self._run, worker.address)
        self._memory_watch = asyncio.create_task(self._shed_when_paused())
        worker.handlers[plugin_name(self._run)] = self._answer_peer

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if key == self._lease and finish in ("released", "forgotten", "cancelled"):
            self._worker.loop.add_callback(self._remove)

    async def _remove(self) -> None:
        if plugin_name(self._run) in self._worker.plugins:
            await self._worker.plugin_remove(name=plugin_name(self._run))

    async def teardown(self, worker: Worker) -> None:
        if worker.handlers.pop(plugin_name(self._run), None):
            self._memory_watch.cancel()
            self._stop_working()
            if self._folder:
                await asyncio.to_thread(self._folder.close, everyones=False)

    def _stop_working(self) -> None:
        self._end_attempt()
        self._unfinished.clear()
        if self._working:
            self._working.close()
        while self._parts:  # as if writing had failed, so that half a part never counts
            with suppress(Exception), self._parts.popitem()[1][1]:
                raise ServerLost(self._server, "left the run")

    async def _shed_when_paused(self) -> None:
        """Dask cannot spill what it does not know of, and a paused worker starts no task."""
        while True:
            await asyncio.sleep(MEMORY_POLL)
            if self._working and self._worker.status == Status.paused:
                buffers.keep_at_most(0)
                await asyncio.to_thread(self._node.store.shed)

    @singledispatchmethod
    def handle(self, request: Request[Any]) -> Any:
        raise NotImplementedError(type(request))

    # From the client

    @handle.register
    async def _join(self, request: protocol.Join) -> None:
        if not (work := request.work):
            return self._stop_working()
        job = await asyncio.to_thread(_load_job, work.job)
        if self._working is None:
            store = Store(survey.budget(self._worker), self._worker.local_directory)
            buffers.keep_at_most(store.budget // 2)
            self._working = Node(self._server, job, work.source, store, work.shape)
        self._working.source = work.source
        return await asyncio.to_thread(work.source.reader.check, work.source.pieces())

    @handle.register
    async def _sample(self, request: protocol.Sample) -> protocol.Sampled:
        return await asyncio.to_thread(self._node.sample, request.batches, request.share)

    @handle.register
    async def _on_folder(self, request: protocol.OnFolder) -> Any:
        return await asyncio.to_thread(request.step, self._folder, *request.args)

    @handle.register
    async def _halt(self, request: protocol.Halt) -> protocol.Holdings:
        self._end_attempt()
        while self._unfinished:
            await asyncio.to_thread(self._unfinished.pop().salvage)
        await asyncio.to_thread(self._node.store.reopen, request.functions)
        return protocol.Holdings(self._node.store.inventory(), dict(self._node.fingerprints))

    @handle.register
    def _begin(self, request: protocol.Begin) -> None:
        self._end_attempt()
        self._node.store.reopen(request.functions)
        self._node.compare(request.fingerprints)
        self._node.compress = request.compress
        if request.job:
            self._node.job = _load_job(request.job)
        ask = partial(self._ask_peer, request.network.addresses)
        self._current = WorkerAttempt(request, self._node, self._worker.ip, ask)

    @handle.register
    async def _probe(self, request: protocol.Probe) -> None:
        await self._attempt(request.attempt).transport.probe()

    @handle.register
    async def _close(self, request: protocol.Close) -> protocol.Totals:
        node = self._working
        totals = protocol.Totals(self._counts(), node.reduced) if node else protocol.Totals({}, {})
        await self._remove()
        if self._folder:
            await asyncio.to_thread(self._folder.close)
        return totals

    # Tasks

    @handle.register
    def _map(self, request: protocol.Map) -> int:
        return self._attempt(request.attempt).map(request.rounds)

    @handle.register
    def _send(self, request: protocol.Send) -> protocol.Counts:
        self._attempt(request.attempt).send(request.rounds, request.stage)
        return self._counts()

    @handle.register
    def _decode(self, request: protocol.Decode) -> None:
        self._attempt(request.attempt).decode(request.rounds, request.stage)

    @handle.register
    def _reduce(self, request: protocol.Reduce) -> list[Any]:
        """A reduce belongs to no attempt: it goes on while other servers recover from a loss."""
        if request.wave + 1 < self._node.shape.waves:
            secede()  # the next wave must be decoded meanwhile
        results: list[Any] = []
        with self._node.counters.timing("reduce"):
            for function in request.functions:
                if self._folder:
                    self._write(function, request.wave)
                else:
                    results += self._node.reduce(function, request.wave)
        return results

    def _write(self, function: Function, wave: int) -> None:
        assert self._folder
        if wave == 0:
            stack = ExitStack()
            file = stack.enter_context(self._folder.part(*as_section(function)[:2]))
        else:
            file, stack = self._parts.pop(function)
        with stack:
            for result in self._node.reduce(function, wave):
                try:
                    data = memoryview(self._node.job.format(result))
                except Exception:
                    with self._node.reducing(function):
                        raise
                file.write(data)
            if wave + 1 < self._node.shape.waves:
                self._parts[function] = file, stack.pop_all()

    # From other workers

    @handle.register
    async def _deliver(self, request: protocol.Deliver) -> None:
        await self._attempt(request.attempt).receive(request)

    @handle.register
    async def _to_transport(self, request: protocol.ToTransport) -> Any:
        return await request.method(self._attempt(request.attempt).transport, *request.args)

    async def _answer_peer(self, request: Any) -> Any:
        reply = await answer(self._worker, self._run, _unwrapped(request))
        return reply if isinstance(reply, int | None) else _wrapped(reply)

    async def _ask_peer(
        self, addresses: Mapping[str, str], server: str, request: Request[Any]
    ) -> Any:
        try:
            reply = await _exchange(self._worker, addresses[server], self._run, request)
        except Exception as error:
            raise ServerLost(server, f"did not answer {self._server}: {error}") from None
        if isinstance(reply, ServerLost):
            raise ServerLost(reply.server or server, reply.reason)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @property
    def _node(self) -> Node:
        if self._working is None:
            raise ServerLost(self._server, "has no part in the run")
        return self._working

    def _attempt(self, number: int) -> WorkerAttempt:
        attempt = self._current
        if attempt is None or attempt.number != number:
            raise ServerLost(self._server, "left the run")
        return attempt

    def _end_attempt(self) -> None:
        attempt, self._current = self._current, None
        if attempt:
            self._unfinished = attempt.close()

    def _counts(self) -> protocol.Counts:
        return {**self._node.counters.read(), "spilled": self._node.store.spilled_bytes}


async def _exchange(worker: Worker, address: str, run: str, request: Request[Any]) -> Any:
    """Like `worker.rpc`, less its weighing of each message, which takes longer than the sending."""
    comm = await worker.rpc.connect(address)
    usual, comm.allow_offload = comm.allow_offload, False
    try:
        reply = await send_recv(comm, op=plugin_name(run), request=_wrapped(request))
    finally:
        comm.allow_offload = usual
        worker.rpc.reuse(address, comm)
    return reply if isinstance(reply, int | None) else _unwrapped(reply)


def _wrapped(content: Any) -> Serialized:
    """Pickled whole, with its arrays out of band, and so not searched by Dask's own serializer."""
    return Serialized(*serialize((content,), serializers=["pickle"], iterate_collection=False))


def _unwrapped(wrapped: Any) -> Any:
    if isinstance(wrapped, Serialized):  # workers in one process pass it on as it is
        wrapped = deserialize(wrapped.header, wrapped.frames)
    return wrapped[0]
