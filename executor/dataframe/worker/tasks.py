"""The tasks that stand for a shuffle in a query's graph."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import pandas as pd
from dask.typing import Key
from distributed import Reschedule, Worker, get_worker
from distributed.protocol.serialize import to_serialize

from design import InputError
from executor.dataframe.protocol import Caller, Layout, Routing, Sent
from executor.dataframe.worker import codec, inbox, questions
from executor.dataframe.worker.regroup import sort_rows
from executor.exchange import buffers

SETTLING = 5  # seconds for the scheduler to notice that a worker has died


def start(caller: Caller, order: bytes, keys: Sequence[Key], *tables: Any) -> Layout:
    """Have the client run the shuffle. `tables` are the small ones that mappers will need."""
    try:
        worker = get_worker()
    except ValueError:
        raise InputError("a query optimised inside `coded` must run on its cluster") from None
    run = secrets.token_hex(16)
    box = inbox.open_inbox(worker, run)
    box.tables = dict(zip(keys, map(cloudpickle.dumps, tables), strict=False))
    try:
        layout: Layout = questions.ask(caller, run, "start", (worker.get_current_task(), order))
    except inbox.Closed:
        raise Reschedule from None
    except BaseException:
        inbox.close_inbox(worker, run)
        raise
    finally:
        box.tables = {}
    return layout


def transfer(frame: Any, layout: Layout, routing: Routing, input: int, partition: int) -> Sent:
    """Send each row of a partition to the worker that has its output."""
    worker = get_worker()
    began, rows = time.time() + worker.scheduler_delay, sort_rows(frame, routing)
    outgoing: dict[str, dict[inbox.Address, memoryview]] = defaultdict(dict)
    for output, peer in enumerate(layout.workers):
        if segment := rows.segment(output):
            outgoing[peer][inbox.Address(input, output, partition, 0)] = segment

    async def send(peer: str, segments: Mapping[inbox.Address, memoryview]) -> int:
        lengths = [(tuple(address), len(segment)) for address, segment in segments.items()]
        data = to_serialize(buffers.join([*segments.values()]).data)
        _, sent = await inbox.call(worker, peer, layout.run, "add", rows.schema, lengths, data)
        return sent * (peer != worker.address)

    async def send_all() -> int:
        return sum(await asyncio.gather(*map(send, outgoing, outgoing.values())))

    with _again_if_restarted(worker, layout):
        sent = inbox.wait(worker, send_all())
    ended = time.time() + worker.scheduler_delay
    return Sent(layout.run, worker.address, rows.nbytes, sent, began, ended)


def barrier(caller: Caller | None, why: str, layout: Layout, *transfers: Sent) -> None:
    if any(sent.run != layout.run for sent in transfers):
        # A transfer outlived a restart, and its rows went to the old run's inboxes.
        _restart(get_worker(), layout.run)
        raise Reschedule
    if caller:
        tell(caller, "transferred", (why, layout.workers, transfers))


def output(layout: Layout, meta: Any, input: int, number: int, *barrier: None) -> pd.DataFrame:
    """The scheduler runs this where the rows are, unless its task needs other rows as well."""
    worker, holder = get_worker(), layout.workers[number]
    with _again_if_restarted(worker, layout):
        if holder == worker.address:
            segments = inbox.find_inbox(worker, layout.run).read(input, number)
        else:
            reading = inbox.call(worker, holder, layout.run, "read", input, number)
            segments, _ = inbox.wait(worker, reading)
    return codec.decode(segments, meta)


def tell(caller: Caller, action: str, content: Any, *after: Any) -> None:
    """Wait until the client has had its report, so that it comes before the query's result."""
    with suppress(questions.Unheard):
        questions.ask(caller, secrets.token_hex(16), action, content)


def run_at(holders: Sequence[str], read: Callable[[], Any]) -> Any:
    """Dask drops the annotations that would pin a DataFrame's task, so this one pins itself."""
    worker = get_worker()
    if holders and worker.address not in holders:
        pin = {worker.get_current_task(): holders}
        inbox.wait(worker, worker.scheduler.set_restrictions(worker=pin))
        raise Reschedule
    return read()


def first(value: Any, *after: Any) -> Any:
    return value


@contextmanager
def _again_if_restarted(worker: Worker, layout: Layout) -> Iterator[None]:
    """When a worker dies the scheduler restarts the shuffle, so an error need not be final."""
    try:
        yield
    except (inbox.Closed, OSError):
        deadline = time.monotonic() + SETTLING
        while _on_scheduler(worker, "is_running", layout.run):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        raise Reschedule from None


def _restart(worker: Worker, run: str) -> None:
    _on_scheduler(worker, "restart", run)


def _on_scheduler(worker: Worker, name: str, run: str) -> Any:
    from executor.dataframe import scheduler

    function, args = cloudpickle.dumps(getattr(scheduler, name)), cloudpickle.dumps([run])
    return inbox.wait(worker, worker.scheduler.run_function(function=function, args=args))["result"]
