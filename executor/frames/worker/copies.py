"""The copies of a placed frame.

Each is the result of a task of its own. So Dask spills it like any other data, and its memory
manager, which drops only second copies of one key, leaves it alone.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd
from dask.typing import Key
from distributed import Worker, get_worker, worker_client
from distributed.utils_comm import gather_from_workers

from executor.errors import RunFailed, ServerLost
from executor.exchange import calls
from executor.frames.protocol import RowLayout
from executor.frames.worker import blocks, tasks
from executor.frames.worker.holding import GivenUp
from executor.frames.worker.routing import Routing


class Origin(NamedTuple):
    """Where the copies come from."""

    #: Of the shuffle that brought each partition to its keepers.
    layout: RowLayout
    routing: Routing
    #: The frame as it was given, pickled, so that it holds on to no data of the cluster's.
    frame: bytes


def make_copy(origin: Origin, partition: int, others: Sequence[Key]) -> pd.DataFrame:
    """From the shuffle. When Dask runs this again: from another copy, or else from scratch."""
    worker = get_worker()
    with suppress(GivenUp, ServerLost):
        found = tasks.read(worker, origin.layout, 0, partition)
        return origin.routing.finish(blocks.to_frame(found, origin.routing.meta))
    if any(key in worker.data for key in others):  # two copies on one worker are lost together
        tasks.move_on(worker, waits=False)
    if copies := calls.wait(worker, _fetch_one(worker, others)):
        return copies[0]
    try:
        with worker_client() as client:
            return client.compute(pickle.loads(origin.frame).partitions[partition]).result()
    except Exception as error:
        raise RunFailed(
            f"no copy is left of partition {partition} of a placed frame, "
            f"and it cannot be computed again: {error!r}"
        ) from None


async def _fetch_one(worker: Worker, keys: Sequence[Key]) -> list[pd.DataFrame]:
    for key, holders in (await worker.scheduler.who_has(keys=keys)).items():
        found, *_ = await gather_from_workers({key: holders}, rpc=worker.rpc)
        if key in found:
            return [found[key]]
    return []
