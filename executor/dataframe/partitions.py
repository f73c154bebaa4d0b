"""The partitions of a Dask DataFrame as input. Each mapper computes those of its own batches."""

import asyncio
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
from dask.local import get_sync
from dask.optimization import cull
from dask.task_spec import DataNode
from distributed import Client, futures_of, get_worker
from distributed.utils_comm import gather_from_workers

from design import Plan
from executor.client.connect import on_loop
from executor.client.graph import finished
from executor.client.progress import notice
from executor.dataframe.regroup import concat
from executor.errors import RunFailed, users_code
from executor.io.inputs import Intake
from executor.io.listing import Listing
from executor.io.source import Chunk, Piece, Pieces, Reader, Source
from executor.waiting import together

#: What a partition is taken to weigh, since its size is known only once it is computed.
PARTITION_BYTES = 32_000_000


class Partitions(Intake):
    packages = ("pandas", "pyarrow")
    sized = False

    def __init__(self, frame: Any, client: Client) -> None:
        recipes = _independent(frame)
        if recipes is None:
            notice(
                "the frame is persisted or comes from a shuffle, so mappers will fetch its "
                "partitions over the network, which costs more than coding saves"
            )
            self._held = client.persist(frame)
            on_loop(client, together(map(finished, futures_of(self._held))))
            keys = sorted((future.key for future in futures_of(self._held)), key=_last)
            recipes = [partial(_fetch, key) for key in keys]
        self._recipes = {f"partition {n}": cloudpickle.dumps(r) for n, r in enumerate(recipes)}

    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        sizes = dict.fromkeys(self._recipes, PARTITION_BYTES)
        return Source.cut(PartitionReader(self._recipes), sizes, plan)

    def most_rounds(self, plan: Plan) -> int:
        """With more, a partition would be computed again for each round that it spans."""
        return max(1, len(self._recipes) // len(plan.batches))


def _last(key: Any) -> Any:
    return key[-1]


def _independent(frame: Any) -> list[Callable[[], Any]] | None:
    """A function for each partition, if one worker can compute each without the others."""
    if futures_of(frame):
        return None
    frame = frame.optimize()
    graph, uses, recipes = dict(frame.__dask_graph__()), Counter[Any](), []
    for key in frame.__dask_keys__():
        tasks, _ = cull(graph, [key])
        for name, task in tasks.items():
            uses[name] += not isinstance(task, DataNode)
            if uses[name] > 1 or str(name).startswith("shuffle-barrier"):
                return None
        recipes.append(partial(get_sync, tasks, key))
    return list(recipes)


def _fetch(key: Any) -> Any:
    worker: Any = get_worker()

    async def gather() -> Any:
        holders = await worker.scheduler.who_has(keys=[key])
        return (await gather_from_workers(holders, rpc=worker.rpc))[0]

    found = asyncio.run_coroutine_threadsafe(gather(), worker.loop.asyncio_loop).result()
    if key not in found:
        raise RunFailed(f"the persisted partition {key} is no longer on the cluster")
    return found[key]


@dataclass
class PartitionReader(Reader):
    recipes: Mapping[str, bytes]
    _latest: tuple[str, Any] = ("", None)  # neighbouring batches often share a partition

    def only(self, pieces: Iterable[Piece]) -> "PartitionReader":
        return PartitionReader({piece.name: self.recipes[piece.name] for piece in pieces})

    def read(self, pieces: Pieces) -> Chunk:
        frames = [rows for rows in map(self._rows, pieces) if len(rows)]
        data = concat(frames) if frames else ()
        return Chunk(data, len(data), lambda line: ", ".join(piece.name for piece in pieces))

    def _rows(self, piece: Piece) -> Any:
        name, frame = self._latest
        if name != piece.name:
            with users_code("the job failed while computing", piece.name):
                frame = pickle.loads(self.recipes[piece.name])()
            self._latest = piece.name, frame
        start, stop = (len(frame) * at // piece.size for at in (piece.start, piece.stop))
        return frame.iloc[start:stop]
