"""The functions that the client has Dask call on the scheduler and on the workers.

Each loads the code that runs there, so that the client can name it without loading that code.
"""

import asyncio
from importlib import import_module
from types import ModuleType

from distributed import Scheduler, Worker

from executor.exchange.protocol import Reply, Request

_PLUGIN = "executor.files.worker.plugin"
_plugin: ModuleType | None = None


async def attend(run: str, client: str, dask_scheduler: Scheduler) -> None:
    """Add the run's plugin to the scheduler."""
    import_module("executor.files.scheduler").RunPlugin(dask_scheduler, run, client, serve)


async def serve(run: str, request: Request[Reply], dask_worker: Worker) -> Reply | Exception:
    """Answer outside the task threads, so that the request never queues."""
    global _plugin
    if _plugin is None:  # on the event loop, the slow import would stop the heartbeats
        _plugin = await asyncio.to_thread(import_module, _PLUGIN)
    reply: Reply = await _plugin.answer(dask_worker, run, request)
    return reply


def perform(run: str, server: str, request: Request[Reply]) -> Reply:
    """The function of every task in the graph."""
    reply: Reply = import_module(_PLUGIN).perform(run, server, request)
    return reply
