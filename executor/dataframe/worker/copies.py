"""The copies of a placed frame: the job that delivers them, and the tasks that hold them.

Each copy is the result of a task of its own. So Dask spills it like any other data, and its memory
manager, which drops only second copies of one key, leaves it alone.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from dask.typing import Key
from distributed import Worker, get_worker
from distributed.utils_comm import gather_from_workers

from executor.dataframe.worker import inbox
from executor.errors import RunFailed
from executor.exchange import buffers
from executor.io.source import Chunk, Piece, Pieces, Reader
from executor.jobs.base import Block, BlockJob, StoredValue

_HEADER = struct.Struct("<3Q")  # a partition, the start of a piece of it, and the piece's length


@dataclass
class HeldReader(Reader):
    """Reads the pickles of partitions that are on this worker. A piece is a fraction of one."""

    keys: Mapping[str, Key]
    _latest: tuple[str, bytes] = field(default=("", b""), repr=False)

    def only(self, pieces: Iterable[Piece]) -> "HeldReader":
        return HeldReader({piece.name: self.keys[piece.name] for piece in pieces})

    def read(self, pieces: Pieces) -> Chunk:
        names = ", ".join(f"partition {piece.name}" for piece in pieces)
        return Chunk([(piece, self._bytes(piece)) for piece in pieces], 0, lambda line: names)

    def _bytes(self, piece: Piece) -> memoryview:
        name, data = self._latest
        if name != piece.name:
            data = cloudpickle.dumps(read_copy([self.keys[piece.name]]))
            self._latest = piece.name, data
        start, stop = (len(data) * at // piece.size for at in (piece.start, piece.stop))
        return memoryview(data)[start:stop]


@dataclass
class Deliver(BlockJob):
    """A function stands for a set of servers, which all reduce it and so all get its partitions."""

    run: str
    function_of: Sequence[int]
    deterministic = True

    def map(self, block: Block) -> dict[int, Any]:
        records: dict[int, list[Any]] = defaultdict(list)
        for piece, data in block.data:
            header = _HEADER.pack(int(piece.name), piece.start, len(data))
            records[self.function_of[int(piece.name)]] += [header, data]
        return {function: buffers.join(parts) for function, parts in records.items()}

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[None]:
        box = inbox.open_inbox(get_worker(), self.run)
        for value in values:
            stop = 0
            while stop < len(value):
                start = stop + _HEADER.size
                partition, offset, length = _HEADER.unpack(value[stop:start])
                stop = start + length
                box.add(b"", [(inbox.Address(0, partition, 0, offset), length)], value[start:stop])
        yield None


def make_copy(run: str, partition: int, copies: Sequence[Key]) -> Any:
    """From the inbox; or, when Dask runs this again for a worker that died, from another copy."""
    with suppress(inbox.Closed):
        if pieces := inbox.find_inbox(get_worker(), run).read(0, partition):
            return cloudpickle.loads(b"".join(data for _, data in pieces))
    return read_copy(copies)


def read_copy(keys: Sequence[Key]) -> Any:
    """This worker's copy of a partition, or failing that another's."""
    worker = get_worker()
    for key in keys:
        with suppress(KeyError):
            frame: Any = worker.data[key]
            return frame.copy(deep=False)
    return inbox.wait(worker, _fetch(worker, keys))


async def _fetch(worker: Worker, keys: Sequence[Key]) -> Any:
    for key, holders in (await worker.scheduler.who_has(keys=keys)).items():
        found, *_ = await gather_from_workers({key: holders}, rpc=worker.rpc)
        if key in found:
            return found[key]
    raise RunFailed("no copy is left of a partition of a placed frame: place the frame again")
