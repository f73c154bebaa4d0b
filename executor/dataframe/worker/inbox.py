"""Where a worker keeps a shuffle's rows until its output tasks have read them.

They are in a file, so the system keeps them in memory only while there is room.
"""

import asyncio
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Worker
from distributed.core import clean_exception
from distributed.protocol.serialize import to_serialize


class Closed(Exception):
    """The run is over, or has been started again."""


class Address(NamedTuple):
    """Which rows a segment holds. Sorting by this puts an output's rows in their input's order."""

    input: int
    output: int
    partition: int
    start: int


class Inbox:
    def __init__(self, worker: Worker) -> None:
        #: On the worker of the start task, the small tables that mappers will ask for, pickled.
        self.tables: Mapping[Key, bytes] = {}
        self._file = tempfile.TemporaryFile(dir=worker.local_directory)  # noqa: SIM115
        self._lock = threading.Lock()
        self._index: dict[tuple[int, int], dict[Address, tuple[bytes, int, int]]] = defaultdict(
            dict
        )

    def add(self, schema: bytes, lengths: Iterable[tuple[Address, int]], data: Any) -> None:
        """Keep segments that lie end to end. One that comes twice replaces itself."""
        with self._lock:
            self._check_open()
            at = self._file.seek(0, 2)
            self._file.write(data)
            for address, length in lengths:
                self._index[address.input, address.output][address] = schema, at, length
                at += length

    def read(self, input: int, output: int) -> list[tuple[bytes, bytes]]:
        """An output's segments in order, each with its schema."""
        segments = []
        with self._lock:
            self._check_open()
            for _, (schema, at, length) in sorted(self._index[input, output].items()):
                self._file.seek(at)
                segments.append((schema, self._file.read(length)))
        return segments

    def clear(self) -> None:
        with self._lock:
            self._index.clear()

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _check_open(self) -> None:
        if self._file.closed:
            raise Closed

    async def handle(self, method: str, args: tuple[Any, ...]) -> Any:
        """Answer another worker."""
        if method == "add":
            schema, lengths, data = args
            lengths = [(Address(*address), length) for address, length in lengths]
            return await asyncio.to_thread(self.add, schema, lengths, data)
        if method == "read":
            return to_serialize(await asyncio.to_thread(self.read, *args))
        return to_serialize(self.tables[args[0]])


# Workers may share a process, so each is known by its address.
_inboxes: dict[tuple[str, str], Inbox] = {}
_closed: deque[tuple[str, str]] = deque(maxlen=1000)  # so that a late reducer leaves nothing
_lock = threading.Lock()


def _handler(run: str) -> str:
    return f"coded-inbox-{run}"


def open_inbox(worker: Worker, run: str) -> Inbox:
    name = worker.address, run
    with _lock:
        if name in _closed:
            raise Closed
        if name not in _inboxes:
            _inboxes[name] = Inbox(worker)
            worker.handlers[_handler(run)] = _inboxes[name].handle
        return _inboxes[name]


def find_inbox(worker: Worker, run: str) -> Inbox:
    try:
        return _inboxes[worker.address, run]
    except KeyError:
        raise Closed from None


def close_inbox(worker: Worker, run: str) -> None:
    with _lock:
        _closed.append((worker.address, run))
        worker.handlers.pop(_handler(run), None)
        inbox = _inboxes.pop((worker.address, run), None)
    if inbox:
        inbox.close()


async def call(worker: Worker, peer: str, run: str, method: str, *args: Any) -> tuple[Any, int]:
    """The answer of a peer's inbox, and the bytes sent to it."""
    comm = await worker.rpc.connect(peer)
    try:
        sent = await comm.write({"op": _handler(run), "method": method, "args": args})
        answer = await comm.read()
    except BaseException:
        comm.abort()
        raise
    finally:
        worker.rpc.reuse(peer, comm)
    if isinstance(answer, dict) and answer.get("status") in ("error", "uncaught-error"):
        raise clean_exception(**answer)[1] or Closed
    return answer, sent


def wait(worker: Worker, work: Any) -> Any:
    """Run a coroutine on the worker's event loop, from a task's thread."""
    loop: Any = worker.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop).result()
