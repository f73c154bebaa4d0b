"""Wait for Dask futures on the client's event loop."""

from typing import Any

from distributed import Future

from executor.client.cluster import scheduler_of
from executor.errors import RunFailed, ServerLost


async def finished(future: Future[Any]) -> None:
    """Raise what the task raised."""
    if error := await future.exception():
        raise error
    if future.cancelled():
        raise RunFailed("the scheduler cancelled the job's tasks: it may have closed or restarted")


async def fetch(future: Future[Any], server: str) -> Any:
    """A finished task's result.

    `Client.gather` batches its requests, so one frozen worker would hold up all the others.
    """
    reply = await scheduler_of(future.client).gather(keys=[future.key])
    if reply["status"] != "OK":
        raise ServerLost(server, "died")
    return reply["data"][future.key]
