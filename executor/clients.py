"""Start or reach a cluster, and run a coroutine on its client's event loop."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, TypeVar

from distributed import Client, Nanny, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from design import InputError
from executor.casting import MOST_LOCAL_WORKERS
from executor.progress import notice

T = TypeVar("T")

SMALLEST_MEMORY = 1 << 30
CONNECT = 10  # seconds
LOOPBACK = "127.0.0.1"


@contextmanager
def local_client(names: Sequence[str], memory_limit: float | None = None) -> Iterator[Client]:
    """One single-threaded worker process for each name, on the loopback interface."""
    if len(names) > MOST_LOCAL_WORKERS:
        raise InputError(
            f"the plan needs {len(names):,} workers, and a local cluster may have "
            f"{MOST_LOCAL_WORKERS}; give --scheduler"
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
    with (
        SpecCluster(
            {name: {"cls": Nanny, "options": worker} for name in names},
            {"cls": Scheduler, "options": scheduler},
            silence_logs=quiet,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if scheduler["dashboard"]:
            notice(f"dashboard: {client.dashboard_link}")
        yield client


@contextmanager
def remote_client(
    address: str | None, file: str | None, ca: str | None, cert: str | None, key: str | None
) -> Iterator[Client]:
    if address is not None and file is not None:
        raise InputError("give one of --scheduler and --scheduler-file, not both")
    if not (address or file):
        raise InputError("the scheduler's address or file is the empty string")
    for path in filter(None, (file, ca, cert, key)):
        if not os.path.isfile(path):  # Dask would wait for a scheduler file to appear
            raise InputError(f"{path} does not exist")
    try:
        paths = {"tls_ca_file": ca, "tls_client_cert": cert, "tls_client_key": key}
        security = Security(require_encryption=True, **paths) if ca or cert or key else None
        client = Client(
            address, scheduler_file=file, security=security, timeout=CONNECT, set_as_default=False
        )
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot connect to the scheduler at {address or file}: {error}") from None
    with client:
        with suppress(KeyError):  # it serves none
            notice(f"dashboard: {client.dashboard_link}")
        yield client


def on_loop(client: Client, work: Coroutine[Any, Any, T]) -> T:
    """Wait for the work. On Ctrl-C, cancel it and wait until it has cleaned up."""
    if client.status != "running" or client.asynchronous:
        work.close()
        raise InputError(
            "the client is not running"
            if client.status != "running"
            else "a job blocks until it is done: with an asynchronous client, start it "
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
        return future.result()
    finally:
        future.cancel()
        ended.wait(10)
