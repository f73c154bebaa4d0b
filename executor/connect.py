"""Start or reach a cluster, and run a coroutine on its client's event loop."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import dask.config
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, default_client
from distributed.comm.addressing import get_address_host_port
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from design import InputError
from design.errors import notice

T = TypeVar("T")

MOST_LOCAL_WORKERS = 128
SMALLEST_MEMORY = 1 << 30
CONNECT = 10  # seconds
LOOPBACK = "127.0.0.1"
# Workers are forked from one process that has imported Dask, rather than each importing it.
_STARTING = (
    {"distributed.worker.multiprocessing-method": "forkserver"} if sys.platform == "linux" else {}
)
# A start changes the process's `__main__` and Dask's configuration, and then puts them back.
_ONE_START = threading.Lock()


def current_client() -> Client | None:
    try:
        client: Client = default_client()
    except ValueError:
        return None
    return client


@contextmanager
def local_client(names: Sequence[str], memory_limit: float | None = None) -> Iterator[Client]:
    """One single-threaded worker process for each name, on the loopback interface."""
    if len(names) > MOST_LOCAL_WORKERS:
        raise InputError(
            f"the plan needs {len(names):,} workers, and a local cluster may have "
            f"{MOST_LOCAL_WORKERS}; give a `client`"
        )
    memory = int(memory_limit or max(MEMORY_LIMIT // len(names), SMALLEST_MEMORY))
    quiet = logging.CRITICAL  # a failure reaches the user once, from the client
    worker = {"nthreads": 1, "memory_limit": memory, "host": LOOPBACK, "silence_logs": quiet}
    scheduler = {
        "host": LOOPBACK,
        "port": 0,
        "dashboard": bool(find_spec("bokeh")),
        "dashboard_address": f"{LOOPBACK}:0",
    }
    with ExitStack() as stack:
        with _ONE_START, _children_deaf_to_ctrl_c(), _script_hidden(), dask.config.set(_STARTING):
            workers = {name: {"cls": _NannyWithoutRestarts, "options": worker} for name in names}
            cluster = SpecCluster(
                workers, {"cls": Scheduler, "options": scheduler}, silence_logs=quiet
            )
            stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        if scheduler["dashboard"]:
            notice(f"dashboard: {client.dashboard_link}")
        yield client


class _NannyWithoutRestarts(Nanny):
    """A restarted worker would have no part in the job."""

    async def instantiate(self) -> Status:
        return await super().instantiate() if self.process is None else self.status


class _Fileless(ModuleType):
    """A module without its file. Other threads still find, and can pickle, what it defines."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self.__module = module

    def __getattr__(self, name: str) -> object:
        if name == "__file__":
            raise AttributeError(name)
        return getattr(self.__module, name)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new workers from importing the user's script, and so running it again."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = _Fileless(script)
    try:
        yield
    finally:
        sys.modules["__main__"] = script


@contextmanager
def _children_deaf_to_ctrl_c() -> Iterator[None]:
    """A terminal signals the workers too, and they must live until the client has cleaned up.

    Threads started here inherit the blocked signal, and so do the processes that they start.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # its first start would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def remote_client(
    address: str | None, file: str | None, ca: str | None, cert: str | None, key: str | None
) -> Iterator[Client]:
    if address is not None and file is not None:
        raise InputError("give one of --scheduler and --scheduler-file, not both")
    if not (address or file):
        raise InputError("the scheduler's address or file is the empty string")
    if address and os.path.isfile(address):
        raise InputError(f"{address} is a file: give it as --scheduler-file")
    for path in filter(None, (file, ca, cert, key)):
        if not os.path.isfile(path):
            raise InputError(f"{path} does not exist")
    try:
        paths = {"tls_ca_file": ca, "tls_client_cert": cert, "tls_client_key": key}
        security = Security(require_encryption=True, **paths) if ca or cert or key else None
        where = json.loads(Path(file).read_bytes())["address"] if file else address
        get_address_host_port(str(where))  # a Client that fails on this is slow to close
        client = Client(where, security=security, timeout=CONNECT, set_as_default=False)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot connect to the scheduler at {address or file}: {error}") from None
    with client:
        with suppress(KeyError):  # it serves none
            notice(f"dashboard: {client.dashboard_link}")
        yield client


def on_loop(client: Client, work: Coroutine[object, object, T]) -> T:
    """Wait for the work. On Ctrl-C, cancel it and wait until it has cleaned up."""
    if client.status != "running" or client.asynchronous:
        work.close()
        if client.status != "running":
            raise InputError("the client is not running")
        raise InputError(
            "a job blocks until it is done: with an asynchronous client, start it "
            "through `await asyncio.to_thread(...)`"
        )
    ended = threading.Event()

    async def signalling() -> T:
        try:
            return await work
        finally:
            ended.set()

    loop: Any = client.loop
    future = asyncio.run_coroutine_threadsafe(signalling(), loop.asyncio_loop)
    try:
        while not ended.wait(0.1):  # z3 leaves Ctrl-C unable to break a wait that has no end
            pass
        return future.result()
    finally:
        future.cancel()
        ended.wait(20)
