"""The sorts that ours is measured against.

    python -m examples.lab.peers numpy|loose|dataframe SCHEDULER INPUT OUTPUT

They read the input and write the output on the workers, as ours does.
"""

import sys
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from executor import buffers
from executor.jobs.sort import RECORD, SIZE, argsort

BLOCKS_A_WORKER = 4


def blocks(folder: Path, count: int) -> list[tuple[Path, int, int]]:
    """About `count` ranges of records, as (file, first, how many)."""
    files = sorted(folder.iterdir())
    cuts = max(count // len(files), 1)
    ends = {
        path: np.linspace(0, path.stat().st_size // SIZE, cuts + 1, dtype=int) for path in files
    }
    return [(path, at[n], at[n + 1] - at[n]) for path, at in ends.items() for n in range(cuts)]


def read(path: Path, first: int, count: int) -> Any:
    records = buffers.empty(count, RECORD)
    with path.open("rb") as file:
        file.seek(first * SIZE)
        file.readinto(records)
    return records


def split(block: tuple[Path, int, int], boundaries: Any) -> list[Any]:
    records = read(*block)
    ranges = np.searchsorted(boundaries, leading_words(records)).astype(np.uint8)
    records = records.take(np.argsort(ranges, kind="stable"))
    return np.split(records, np.cumsum(np.bincount(ranges, minlength=len(boundaries) + 1))[:-1])


def leading_words(records: Any) -> Any:
    return records.view(np.uint8).reshape(-1, SIZE)[:, :8].view(">u8")[:, 0].astype(np.uint64)


def merge(path: Path, *pieces: Any) -> None:
    records = np.concatenate(pieces)
    records.take(argsort(records)).tofile(path)


def numpy_sort(client: Client, folder: Path, output: Path, loose: bool = False) -> None:
    """An all-to-all over every worker, with our own sorting kernel and read buffers.

    Each piece crosses the network once. With `loose` pins Dask can work round a fault, but it
    also moves tasks, and their data, when there is none.
    """
    workers = sorted(client.nthreads())
    ranges = blocks(folder, BLOCKS_A_WORKER * len(workers))
    sample = np.concatenate([read(path, first, min(count, 2000)) for path, first, count in ranges])
    quantiles = np.arange(1, len(workers)) * len(sample) // len(workers)
    boundaries = np.sort(leading_words(sample))[quantiles]
    pieces = []
    for number, block in enumerate(ranges):
        here = {"workers": [workers[number % len(workers)]], "allow_other_workers": loose}
        parts = client.submit(split, block, boundaries, pure=False, **here)
        pieces.append(client.map(getitem, [parts] * len(workers), range(len(workers)), **here))
    done = [
        client.submit(merge, output / f"part-{n:05}", *own, workers=[w], allow_other_workers=loose)
        for n, (w, own) in enumerate(zip(workers, zip(*pieces, strict=True), strict=True))
    ]
    client.gather(done)


def as_frame(block: tuple[Path, int, int]) -> Any:
    import pandas as pd
    import pyarrow as pa

    records = read(*block)
    column = pa.Array.from_buffers(pa.binary(SIZE), len(records), [None, pa.py_buffer(records)])
    column = column.cast(pa.binary())  # the P2P shuffle cannot carry a fixed-size type
    return pd.DataFrame(
        {"key": leading_words(records), "row": pd.arrays.ArrowExtensionArray(column)}
    )


def write_frame(frame: Any, output: Path, partition_info: Any = None) -> int:
    import pyarrow as pa

    column = pa.chunked_array([pa.array(frame["row"])]).combine_chunks().cast(pa.binary(SIZE))
    rows = column.buffers()[1].slice(column.offset * SIZE, len(column) * SIZE)
    (output / f"part-{partition_info['number']:05}").write_bytes(rows)
    return len(frame)


def dataframe_sort(client: Client, folder: Path, output: Path) -> None:
    """`sort_values` with the P2P shuffle, on the leading 8 bytes. Random records never tie."""
    import dask.dataframe as dd

    ranges = blocks(folder, BLOCKS_A_WORKER * len(client.nthreads()))
    frame = dd.from_map(as_frame, ranges, meta=as_frame((ranges[0][0], 0, 0)))
    ordered = frame.sort_values("key", shuffle_method="p2p")
    ordered.map_partitions(write_frame, output, meta=(None, int)).compute()


if __name__ == "__main__":
    kind, scheduler, source, target = sys.argv[1:]
    Path(target).mkdir()
    sorts = {
        "numpy": numpy_sort,
        "loose": partial(numpy_sort, loose=True),
        "dataframe": dataframe_sort,
    }
    with Client(scheduler) as connection:
        sorts[kind](connection, Path(source), Path(target))
