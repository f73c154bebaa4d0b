"""The worker plugin that holds one run's state on one Dask worker, and answers its requests."""

import asyncio
import inspect
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial, singledispatchmethod
from typing import BinaryIO, NamedTuple

from distributed import Worker, WorkerPlugin, get_worker, secede
from distributed.core import Status

from executor.errors import EXPECTED, ServerLost
from executor.exchange import calls
from executor.exchange.attempt import Exchange
from executor.exchange.coding import Coder
from executor.exchange.counters import Counters
from executor.exchange.protocol import (
    Counts,
    Deliver,
    Function,
    Reply,
    Request,
    ToTransport,
    as_key_range,
)
from executor.exchange.store import open_store
from executor.files import protocol
from executor.files.protocol import lease_key, plugin_name
from executor.files.worker.activity import ActivityReporter
from executor.files.worker.attempt import ServerAttempt
from executor.files.worker.server import ServerState
from executor.files.worker.trial import try_job
from executor.io.output import OutputFolder
from executor.jobs.values import JobValue

LEASE_WAIT = 30.0  # seconds


async def answer(worker: Worker, run: str, request: Request[Reply]) -> object:
    """Answer the client or another worker."""
    try:
        if isinstance(request, protocol.TryJob):
            return await asyncio.to_thread(try_job, request, worker.local_directory)
        if isinstance(request, protocol.Join) and plugin_name(run) not in worker.plugins:
            await _install(worker, run, request)
        reply = _find(worker, run, "").handle(request)
        return await reply if inspect.isawaitable(reply) else reply
    except EXPECTED as error:
        return calls.as_reply(error)


def run_task(run: str, server: str, request: Request[Reply]) -> object:
    return _find(get_worker(), run, server).handle(request)


def _find(worker: Worker, run: str, server: str) -> "RunWorkerPlugin":
    plugin = worker.plugins.get(plugin_name(run))
    if not isinstance(plugin, RunWorkerPlugin):
        raise ServerLost(server, "no longer holds the run's data")
    return plugin


async def _install(worker: Worker, run: str, request: protocol.Join) -> None:
    """Add the plugin to this worker alone: registering it would wait for every worker."""
    # A worker that wakes after its run has ended must not install what nobody would remove.
    deadline = time.monotonic() + LEASE_WAIT
    while lease_key(run, worker.address) not in worker.state.tasks:
        if request.work is None and worker.status == Status.paused:
            break  # it is given no tasks, so the scheduler will tell it when the run ends
        if time.monotonic() > deadline:
            raise ServerLost(request.server, "was given no tasks by the scheduler")
        await asyncio.sleep(0.005)
    if plugin_name(run) not in worker.plugins:
        plugin = RunWorkerPlugin(run, request)
        await worker.plugin_add(plugin, name=plugin_name(run), catch_errors=False)


class RunWorkerPlugin(WorkerPlugin):
    """`handle` has a method for each type of request. The plugin goes when its lease does."""

    def __init__(self, run: str, join: protocol.Join) -> None:
        self._run = run
        self._server = join.server
        self._folder = join.folder
        self._working: ServerState | None = None
        self._current: ServerAttempt | None = None
        self._unfinished: list[Coder] = []  # the rounds that the last attempt left undecoded
        self._parts = _Parts(join.folder) if join.folder else None
        self._counters = Counters()
        self._reducing: set[threading.Event] = set()  # each is set when its task ends

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._lease = lease_key(self._run, worker.address)
        self._reporter = ActivityReporter(worker, self._run)
        calls.listen(worker, plugin_name(self._run), partial(answer, worker, self._run))

    def transition(self, key: object, start: str, finish: str, **kwargs: object) -> None:
        if key == self._lease and finish in ("released", "forgotten", "cancelled"):
            self._worker.loop.add_callback(self._remove)

    async def _remove(self) -> None:
        if plugin_name(self._run) in self._worker.plugins:
            await self._worker.plugin_remove(name=plugin_name(self._run))

    async def teardown(self, worker: Worker) -> None:
        if worker.handlers.pop(plugin_name(self._run), None):
            self._stop_working()
            await self._reporter.close()
            if self._folder:
                await asyncio.to_thread(self._folder.close, everyones=False)

    def _stop_working(self) -> None:
        self._end_attempt()
        self._unfinished.clear()
        if self._working:
            self._working.close()
            self._working = None
        if self._parts:
            self._parts.abandon()

    @singledispatchmethod
    def handle(self, request: Request[Reply]) -> object:
        raise NotImplementedError(type(request))

    # From the client

    @handle.register
    async def _join(self, request: protocol.Join) -> None:
        if request.work is None:
            await self._drop_work()
            return
        if self._working is None:
            await self._start_working(request.work)
        await asyncio.to_thread(self._state.take_on, request.work)

    async def _start_working(self, work: protocol.Work) -> None:
        store = open_store(self._worker)
        try:
            self._working = await asyncio.to_thread(
                ServerState, self._server, work, store, self._counters, self._reporter
            )
        except BaseException:
            store.close()
            raise
        if self._worker.plugins.get(plugin_name(self._run)) is not self:
            self._stop_working()
            raise ServerLost(self._server, "joined after the run had ended")

    async def _drop_work(self) -> None:
        self._stop_working()
        for ended in list(self._reducing):  # a running reduce may yet write to a part
            await asyncio.to_thread(ended.wait)
        self._stop_working()  # a reduce may have left its part open

    @handle.register
    async def _sample(self, request: protocol.Sample) -> protocol.Sampled:
        return await asyncio.to_thread(self._state.sample, request.batches, request.share)

    @handle.register
    async def _on_folder(self, request: protocol.OnFolder) -> object:
        return await asyncio.to_thread(request.step, self._folder, *request.args)

    @handle.register
    async def _take_inventory(self, request: protocol.EndAttempt) -> protocol.Inventory:
        self._end_attempt()
        while self._unfinished:
            await asyncio.to_thread(self._unfinished.pop().salvage)
        await asyncio.to_thread(self._state.held.reopen, request.functions)
        return protocol.Inventory(self._state.held.inventory(), dict(self._state.replica_digests))

    @handle.register
    def _begin_attempt(self, request: protocol.BeginAttempt) -> None:
        if self._current and self._current.number > request.spec.attempt:
            raise ServerLost(self._server, "has begun a later attempt")  # it was frozen meanwhile
        self._end_attempt()
        self._state.held.reopen(request.functions)
        self._state.compare(request.replica_digests)
        if request.job:
            self._state.runner.use(request.job)
        addresses = request.spec.network.addresses
        peers = calls.Peers(self._worker, plugin_name(self._run), self._server, addresses)
        self._current = ServerAttempt(request.spec, self._state, peers)

    @handle.register
    def _begin_backup(self, request: protocol.BeginBackup) -> None:
        self._attempt(request.attempt).begin_backup(request.spec, request.crews)

    @handle.register
    async def _probe(self, request: protocol.Probe) -> None:
        await self._exchange(request.exchange).transport.probe()

    @handle.register
    async def _encode(self, request: protocol.Encode) -> protocol.Sizes:
        return await asyncio.to_thread(self._attempt(request.exchange).encode, request)

    @handle.register
    async def _send(self, request: protocol.SendMessages) -> Counts:
        await self._exchange(request.exchange).send(request.rounds, request.hop)
        return self._counts()

    @handle.register
    async def _leave(self, request: protocol.Leave) -> protocol.FinalCounts:
        reduced = self._working.reduced if self._working else {}
        totals = protocol.FinalCounts(self._counts(), reduced)
        await self._remove()
        if self._folder:
            await asyncio.to_thread(self._folder.close)
        return totals

    # Tasks

    @handle.register
    def _map(self, request: protocol.Map) -> protocol.Mapped:
        return self._attempt(request.attempt).map(request)

    @handle.register
    def _decode(self, request: protocol.Decode) -> None:
        self._attempt(request.attempt).decode(request)

    @handle.register
    def _reduce(self, request: protocol.Reduce) -> bytes:
        """A reduce belongs to no attempt: it goes on while other servers recover from a loss."""
        state = self._state
        if request.wave + 1 < state.division.waves:
            secede()  # the next wave must be decoded meanwhile
        results: list[JobValue] = []
        ended = threading.Event()
        self._reducing.add(ended)
        try:
            with state.counters.timing("reduce"):
                for function in request.functions:
                    if self._parts:
                        self._parts.write(state, function, request.wave)
                    else:
                        results += state.reduce(function, request.wave)
        finally:
            self._reducing.remove(ended)
            ended.set()
        return state.runner.for_client(results)

    # From other workers

    @handle.register
    async def _from_peer(self, request: Deliver | ToTransport) -> object:
        return await self._exchange(request.attempt).answer(request)

    @property
    def _state(self) -> ServerState:
        if self._working is None:
            raise ServerLost(self._server, "has no part in the run")
        return self._working

    def _attempt(self, number: int) -> ServerAttempt:
        """`number` is the attempt's own, or its backup's."""
        attempt = self._current
        if attempt is None or number not in attempt.exchanges:
            raise ServerLost(self._server, "left the run")
        return attempt

    def _exchange(self, number: int) -> Exchange:
        return self._attempt(number).exchanges[number]

    def _end_attempt(self) -> None:
        if attempt := self._current:
            self._current = None
            self._unfinished = attempt.close()

    def _counts(self) -> Counts:
        spilled = self._working.held.store.spilled_bytes if self._working else 0
        return {**self._counters.read(), "spilled": spilled}


class _OpenPart(NamedTuple):
    file: BinaryIO
    closing: ExitStack


class _Parts:
    """The server's parts of the output. Each stays open from its first wave to its last."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self._open: dict[Function, _OpenPart] = {}

    def write(self, state: ServerState, function: Function, wave: int) -> None:
        if wave == 0:
            key_range = as_key_range(function)
            closing = ExitStack()
            file = closing.enter_context(self._folder.part(key_range.function, key_range.number))
        else:
            file, closing = self._open.pop(function)
        with closing:
            state.write(function, wave, file.write)
            if wave + 1 < state.division.waves:
                self._open[function] = _OpenPart(file, closing.pop_all())

    def abandon(self) -> None:
        """As if writing had failed, so that half a part never counts."""
        while self._open:
            _, part = self._open.popitem()
            with suppress(Exception), part.closing:
                raise ServerLost("", "left the run")
