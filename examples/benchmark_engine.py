"""Our shuffle beside Dask's own on a fast switched network, with no options and no coding.

    python -m examples.benchmark_engine [--repeats N] [CASE]...

Four one-thread workers have 1 Gbit/s links. A time runs from building the query to a checksum of
every column, which all contenders must agree on. The peer is the quicker of P2P and `tasks`, with
Dask's fusion on.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from distributed import Client, wait

import executor
from examples.lab import bench
from examples.lab.bench import Result, median, print_row
from examples.tpch import data as tpch
from examples.tpch.queries import QUERIES
from executor.lab.cluster import LabCluster
from executor.lab.network import ClosedNetwork

WORKERS = 4
OURS = "ours"
CONTENDERS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "p2p": partial(dask.config.set, {"dataframe.shuffle.method": "p2p"}),
    "tasks": partial(dask.config.set, {"dataframe.shuffle.method": "tasks"}),
    OURS: executor.coded,
}
#: Queries of TPC-H that Dask itself cannot compute once they have been optimised by hand.
UNFUSED = {7}

#: Builds a query, computes it and returns its answer.
Query = Callable[[], pd.DataFrame]


def numbers(number: int, rows: int) -> pd.DataFrame:
    random = np.random.default_rng(number)
    columns = {"key": random.integers(10**9, size=rows)}
    columns.update({name: random.integers(2**63, size=rows) for name in "ab"})
    columns.update({name: random.random(rows) for name in "xyz"})
    return pd.DataFrame(columns)


def with_text(number: int, rows: int) -> pd.DataFrame:
    """One of the numbers gives way to a short string, of which there are 100,000."""
    frame = numbers(number, rows)
    digits = pa.array(frame.pop("b") % 100_000).cast(pa.string())
    return frame.assign(name="name-" + pd.array(digits, "string[pyarrow]"))


def column_sums(rows: pd.DataFrame) -> pd.DataFrame:
    sums = {"rows": len(rows)}
    for name, column in rows.items():
        if isinstance(column.dtype, pd.StringDtype):
            sums[name] = int(column.str.len().sum())
        else:
            sums[name] = int(column.to_numpy().view(np.uint64).sum()) % 2**32
    return pd.DataFrame([sums])


def checksum(frame: dd.DataFrame) -> pd.DataFrame:
    meta = dict.fromkeys(["rows", *frame.columns], int)
    sums = frame.map_partitions(column_sums, meta=meta).optimize().compute()
    return (sums.sum() % 2**32).to_frame()


def shuffles(make: Callable[..., Any], partitions: int, rows: int, *keys: str) -> Any:
    def prepare(folder: Path) -> Query:
        frame = dd.from_map(make, range(partitions), args=[rows], meta=make(0, 0)).persist()
        wait(frame)
        return partial(shuffled, frame, keys)

    return prepare


def shuffled(frame: dd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    for key in keys:
        frame = frame.shuffle(key)
    return checksum(frame)


def join(folder: Path) -> Query:
    """Each of 3.6 million items has one of 2 million orders."""
    files = 40
    orders = 50_000
    items = 90_000
    for name in ("items", "orders"):
        (folder / name).mkdir()
    for number in range(files):
        left = numbers(number, items)
        left.assign(key=left.key % (files * orders)).to_parquet(folder / f"items/{number}.parquet")
        right = numbers(files + number, orders).add_prefix("order_")
        right = right.drop(columns="order_key").assign(key=np.arange(orders) + number * orders)
        right.to_parquet(folder / f"orders/{number}.parquet")

    def query() -> pd.DataFrame:
        left = dd.read_parquet(folder / "items")
        right = dd.read_parquet(folder / "orders")
        return checksum(left.merge(right, on="key"))

    return query


def larger_than_memory(folder: Path) -> Query:
    """300 partitions of 22 MB are made as they are needed: three times the workers' 2.2 GB."""
    frame = dd.from_map(numbers, range(300), args=[400_000], meta=numbers(0, 0))
    return partial(shuffled, frame, ["key"])


@dataclass(frozen=True)
class Case:
    title: str
    prepare: Callable[[Path], Query]
    peers: Sequence[str] = ("p2p", "tasks")
    #: Each worker's limit, in bytes.
    memory: int | None = None


CASES = {
    "numbers": Case(
        "Persisted, 24 × 200,000 rows of numbers", shuffles(numbers, 24, 200_000, "key")
    ),
    "text": Case("The same with a string key", shuffles(with_text, 24, 200_000, "name")),
    "small": Case("300 partitions of 3,000 rows", shuffles(with_text, 300, 3_000, "key")),
    "join": Case("A join of two Parquet tables of 40 files, 3.6 and 2 million rows", join),
    "twice": Case(
        "Two shuffles in a row, 48 partitions", shuffles(numbers, 48, 100_000, "key", "a")
    ),
    "ten": Case("Ten rows", shuffles(numbers, 2, 5, "key")),
}
#: Dask's own shuffles would take many minutes, or run out of memory.
LARGE_CASES = {
    "200": Case("200 partitions of 3,000 rows", shuffles(with_text, 200, 3_000, "key"), ()),
    "2000": Case("2,000 partitions of 3,000 rows", shuffles(with_text, 2_000, 3_000, "key"), ()),
    "memory": Case("6.7 GB on workers of 550 MB", larger_than_memory, (), 550_000_000),
}


def switched(network: ClosedNetwork) -> None:
    network.limit_links(dict.fromkeys(range(1, WORKERS + 1), "1gbit"))


@contextmanager
def session(memory: int | None) -> Iterator[tuple[LabCluster, Path]]:
    """A cluster as `dask worker` starts it, its default client, and a folder for data."""
    options = ["--memory-limit", str(memory or "4GB")]
    with (
        tempfile.TemporaryDirectory(prefix="coded-data-") as scratch,
        bench.lab_cluster(WORKERS, switched, options, nannies=True, private_disks=False) as cluster,
        cluster.network.entered(0),
        Client(cluster.address),
    ):
        side_by_side(cluster, shuffles(with_text, 8, 100, "name")(Path()), list(CONTENDERS), 1)
        yield cluster, Path(scratch)


def side_by_side(
    cluster: LabCluster, query: Query, names: Sequence[str], repeats: int
) -> dict[str, Result]:
    """Each contender's median. They take turns, and one that is far behind runs only once."""
    results: dict[str, list[Result]] = {name: [] for name in names}
    expected = None
    for turn in range(repeats):
        for name, runs in results.items():
            peers = [some[0].seconds for other, some in results.items() if some and other != OURS]
            if turn and name != OURS and runs[0].seconds > 1.5 * min(peers):
                continue
            with bench.metered(cluster) as result, CONTENDERS[name]():
                answer = query()
            expected = answer if expected is None else expected
            tpch.check_same(answer, expected, name)
            runs += result
    return {name: median(runs) for name, runs in results.items()}


def print_result(title: str, seconds: Mapping[str, float], peak: int) -> None:
    times = [f"{seconds[name]:.2f}" if name in seconds else "" for name in CONTENDERS]
    print_row(title, *times, f"{gain(seconds):.2f}×" if len(seconds) > 1 else "", peak // 10**6)


def gain(seconds: Mapping[str, float]) -> float:
    return min(time for name, time in seconds.items() if name != OURS) / seconds[OURS]


def run_case(cluster: LabCluster, folder: Path, case: Case, repeats: int) -> None:
    results = side_by_side(cluster, case.prepare(folder), [*case.peers, OURS], repeats)
    seconds = {name: result.seconds for name, result in results.items()}
    print_result(case.title, seconds, results[OURS].peak_memory)


def run_tpch(cluster: LabCluster, folder: Path, repeats: int, each: bool) -> None:
    def ask(number: int) -> pd.DataFrame:
        query = QUERIES[number](tpch.Tables(folder))
        return (query if number in UNFUSED else query.optimize()).compute()

    tpch.generate(folder, scale=1)
    seconds = {}
    peak = 0
    for number in QUERIES:
        results = side_by_side(cluster, partial(ask, number), list(CONTENDERS), repeats)
        seconds[number] = {name: result.seconds for name, result in results.items()}
        peak = max(peak, results[OURS].peak_memory)
        if each:
            print_result(f"TPC-H query {number}", seconds[number], results[OURS].peak_memory)
    totals = {name: sum(own[name] for own in seconds.values()) for name in CONTENDERS}
    worst = min(seconds, key=lambda number: gain(seconds[number]))
    print_result("TPC-H at scale 1, in all", totals, peak)
    print_result(f"Its worst query, {worst}", seconds[worst], peak)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*CASES, "tpch", *LARGE_CASES]))
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1))
@click.option("--each-query", is_flag=True, help="Print a row for each query of TPC-H.")
def main(names: tuple[str, ...], repeats: int, each_query: bool) -> None:
    bench.require_network()
    bench.become_root()
    print_row("Case", "P2P s", "Tasks s", "Ours s", "Gain", "Our peak MB", header=True)
    for name in names or [*CASES, "tpch", *LARGE_CASES]:
        case = CASES.get(name) or LARGE_CASES.get(name)
        with session(case.memory if case else None) as (cluster, folder):
            if case:
                run_case(cluster, folder, case, 1 if case.memory else repeats)
            else:
                run_tpch(cluster, folder, repeats, each_query)


if __name__ == "__main__":
    main()
