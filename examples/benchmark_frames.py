"""Dask DataFrame queries on a shared 100 Mbit/s medium, with and without coding.

    python -m examples.benchmark_frames [--size MB] [--repeats N] [--only NAME[=RUNS]]... [CASE]...
    python -m examples.benchmark_frames tpch [--scale FACTOR] [--query NUMBER]...

Eight workers read one shared folder, as Dask's own scheduling needs. All contenders must give the
same answer. Times are from building a query to its result, and bytes are the kernels' counts.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow.parquet as pq
from distributed import Client, wait

import design
import executor
from examples import pagerank
from examples.lab import bench, tables
from examples.lab.bench import Result, median, print_row
from examples.tpch import data as tpch
from examples.tpch.queries import QUERIES
from executor.lab.cluster import LabCluster
from executor.lab.network import ClosedNetwork

K = 8
FILES = 24
PEER = "Dask"
GIVEN = {
    "plan": design.build(K, 0.5, r_star=2),
    "fast": "w1,w2,w3,w4",
    "transport": "multicast",
    "link_rate": "100mbit",
}
PLANNED = {"transport": "auto"}
PAIR_COLUMNS = (
    *("Dask s", "Coded s", "Dask MB", "Coded MB"),
    *("Gain in time", "Gain in bytes", "Shuffles"),
)

#: Takes the tables' folder or a persisted frame, and returns an answer.
Query = Callable[[Any], pd.DataFrame]


def summed(frame: dd.DataFrame, key: str) -> pd.DataFrame:
    meta = {"rows": int, "keys": int, "hash": int}
    return frame.map_partitions(tables.summary, key, meta=meta).compute().sum().to_frame(key)


def join(folder: Path) -> pd.DataFrame:
    items = dd.read_parquet(folder / "items")
    orders = dd.read_parquet(folder / "orders")
    return summed(items.merge(orders, on="order"), "order")


def join_reading_everything(folder: Path, tasks: int = 2) -> pd.DataFrame:
    """No shuffle: each task reads both tables whole, and joins its own share of the keys."""

    def own_rows(name: str, share: int) -> pd.DataFrame:
        parts = (pq.read_table(path).to_pandas() for path in sorted((folder / name).iterdir()))
        return pd.concat([part[part.order % tasks == share] for part in parts])

    def joined(share: int) -> pd.DataFrame:
        return own_rows("items", share).merge(own_rows("orders", share), on="order")

    items, orders = (dd.read_parquet(folder / name) for name in ("items", "orders"))
    meta = dd.utils.make_meta(items.merge(orders, on="order"))
    return summed(dd.from_map(joined, range(tasks), meta=meta, enforce_metadata=False), "order")


def join_here(folder: Path) -> pd.DataFrame:
    """The answer by pandas alone, for a run in which Dask does not take part."""
    items = pd.read_parquet(folder / "items")
    orders = pd.read_parquet(folder / "orders")
    return tables.summary(items.merge(orders, on="order"), "order").sum().to_frame("order")


def shuffles(count: int, frame: dd.DataFrame) -> pd.DataFrame:
    return pd.concat([summed(frame.shuffle(key), key) for key in tables.KEYS[:count]], axis=1)


@dataclass(frozen=True)
class Contender:
    query: Query
    #: For `executor.coded`, or None for plain Dask.
    options: Mapping[str, Any] | None = None
    runs: int | None = None
    #: Call `executor.place` first, within the time.
    places: bool = False

    def answer(self, source: Any, on_report: Callable[[Any], object]) -> pd.DataFrame:
        block: AbstractContextManager[None] = nullcontext()
        if self.options is not None:
            block = executor.coded(on_report=on_report, **self.options)
            if self.places:
                source = executor.place(source, on_report=on_report, **self.options)
        with block:
            return self.query(source)


def shared(network: ClosedNetwork) -> None:
    network.share_medium("100mbit")


@dataclass(frozen=True)
class Case:
    title: str
    contenders: Mapping[str, Contender]
    #: The queries start from one persisted frame, and not from the files.
    persisted: bool = False
    compressible: bool = False
    #: Of the data, as a multiple of --size.
    scale: int = 1
    #: Each worker's limit, as a multiple of --size.
    memory: int | None = None
    #: What Dask compresses its own transfers with.
    codec: str | None = None


JOINS = {
    PEER: Contender(join, runs=1),
    "Dask reading everything": Contender(join_reading_everything),
    "Coded, r* = 2": Contender(join, GIVEN),
    "No plan": Contender(join, PLANNED),
}
ONE = partial(shuffles, 1)
FIVE = partial(shuffles, 5)
CASES = {
    "join": Case("A join of two Parquet tables", JOINS),
    "compressible": Case(
        "The join on compressible data, with Dask's zstd on",
        JOINS,
        compressible=True,
        codec="zstd",
    ),
    "five": Case(
        "Five shuffles of a persisted frame",
        {
            PEER: Contender(FIVE, runs=1),
            "Placed, r* = 2": Contender(FIVE, GIVEN, runs=1, places=True),
            "Placed, no plan": Contender(FIVE, PLANNED, runs=1, places=True),
        },
        persisted=True,
    ),
    "one": Case(
        "One shuffle of a persisted frame",
        {PEER: Contender(ONE, runs=1), "No plan": Contender(ONE, PLANNED, runs=1)},
        persisted=True,
    ),
    "memory": Case(
        "The join of ten times the data, with 1 GB limits",
        {"Coded, r* = 2": Contender(join, GIVEN, runs=1)},
        scale=10,
        memory=4,
    ),
}


@contextmanager
def session(
    codec: str | None, memory: int | None = None
) -> Iterator[tuple[LabCluster, Client, Path]]:
    """A cluster, the default client on its host 0, and a folder for data."""
    options = ["--memory-limit", str(memory)] if memory else []
    with (
        tempfile.TemporaryDirectory(prefix="coded-data-") as scratch,
        bench.lab_cluster(K, shared, options, nannies=bool(memory), private_disks=False) as cluster,
        cluster.network.entered(0),
        Client(cluster.address) as client,
    ):
        # Workers agree on a codec when they first connect to each other.
        client.run(lambda: bool(dask.config.set({"distributed.comm.compression": codec})))
        yield cluster, client, Path(scratch)


def warm_up(contenders: Sequence[Contender], folder: Path) -> None:
    """Have the workers import what they need, and the planner measure the cluster."""
    tables.write_tables(folder, 6_000_000, K)  # less would not be worth a measurement
    Contender(join).answer(folder, lambda report: None)
    for options in (GIVEN, PLANNED):
        if any(contender.options is options for contender in contenders):
            Contender(join, options).answer(folder, lambda report: None)


def measure(cluster: LabCluster, contender: Contender, source: Any) -> tuple[Result, pd.DataFrame]:
    reports: list[Any] = []
    with bench.metered(cluster) as results:
        answer = contender.answer(source, reports.append)
    results[0].report["methods"] = Counter(report.method for report in reports)
    return results[0], answer


def side_by_side(
    cluster: LabCluster, contenders: Mapping[str, Contender], source: Any, expected: Any = None
) -> dict[str, list[Result]]:
    """Each answer must be `expected`, or else the first one."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for name, contender in bench.in_turns(contenders):
        result, answer = measure(cluster, contender, source)
        expected = answer if expected is None else expected
        tpch.check_same(answer, expected, name)
        results[name].append(result)
    return results


def persisted(client: Client, folder: Path) -> dd.DataFrame:
    frame = client.persist(dd.read_parquet(folder / "items"))
    wait(frame)
    return frame


def run(case: Case, contenders: Mapping[str, Contender], size: int) -> dict[str, list[Result]]:
    memory = case.memory and case.memory * size
    with session(case.codec, memory) as (cluster, client, folder):
        warm_up(list(contenders.values()), folder / "little")
        both = size * case.scale * (2 if case.persisted else 1)
        tables.write_tables(folder, both, FILES * case.scale, case.compressible)
        if case.persisted:
            return side_by_side(cluster, contenders, persisted(client, folder))
        has_peer = any(contender.options is None for contender in contenders.values())
        return side_by_side(cluster, contenders, folder, None if has_peer else join_here(folder))


def megabytes(result: Result) -> str:
    return f"{sum(result.sent) / 1e6:.1f}"


def methods(result: Result) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(result.report["methods"].items()))


def gains(peer: Result, result: Result) -> tuple[str, str]:
    return f"{peer.seconds / result.seconds:.2f}×", f"{sum(peer.sent) / sum(result.sent):.2f}×"


def print_case(title: str, results: Mapping[str, Sequence[Result]]) -> None:
    print(f"\n### {title}\n")
    columns = "Seconds", "Sent MB", "Gain in time", "Gain in bytes", "Peak MB", "Shuffles"
    print_row("", *columns, header=True)
    for name, runs in results.items():
        typical = median(runs)
        peak = max(run.peak_memory for run in runs) // 10**6
        gain = gains(median(results[PEER]), typical) if PEER in results else ("", "")
        print_row(name, bench.timing(runs), megabytes(typical), *gain, peak, methods(typical))


def run_tpch(scale: float, numbers: Sequence[int], options: Mapping[str, Any]) -> None:
    """Each query once on each side. The rows are printed as they come."""

    def ask(number: int, folder: Path) -> pd.DataFrame:
        return QUERIES[number](tpch.Tables(folder)).compute()

    print(f"\n### TPC-H at scale {scale:g}\n")
    print_row("Query", *PAIR_COLUMNS, header=True)
    pairs = []
    with session("zstd") as (cluster, _, folder):
        warm_up([Contender(join, options)], folder / "little")
        tpch.generate(folder, scale, FILES)
        for number in numbers:
            query = partial(ask, number)
            sides = {PEER: Contender(query), "Coded": Contender(query, options)}
            (peer,), (coded,) = side_by_side(cluster, sides, folder).values()
            print_pair(number, peer, coded)
            pairs.append((peer, coded))
    print_pair("All", *map(together, zip(*pairs, strict=True)))


def run_pagerank(size: int, iterations: int = 4) -> None:
    """Placing, and then each iteration on both sides. Both start from Dask's last ranks."""
    count = size // 24  # bytes in a link
    ranks = pd.Series(40 / count, range(count // 40))
    print(f"\n### PageRank on {count:,} links between {len(ranks):,} pages\n")
    print_row("Iteration", *PAIR_COLUMNS, header=True)
    with session(None) as (cluster, client, folder):
        warm_up([Contender(join, GIVEN)], folder / "little")
        links = dd.from_pandas(pagerank.make_links(len(ranks), count), FILES)
        links.to_parquet(folder / "items", write_index=False, compute_kwargs={"scheduler": "sync"})
        links = persisted(client, folder)
        with bench.metered(cluster) as results:
            placed = executor.place(links, **GIVEN)
        print_row("Placing", "", f"{results[0].seconds:.1f}", "", megabytes(results[0]), "", "", "")
        for number in range(1, iterations + 1):
            query = partial(pagerank.iterate, ranks=ranks)
            coded, ours = measure(cluster, Contender(query, GIVEN), placed)
            peer, ranks = measure(cluster, Contender(query), links)
            pd.testing.assert_series_equal(ours, ranks, atol=0, rtol=1e-9)
            print_pair(number, peer, coded)


def print_pair(label: object, peer: Result, coded: Result) -> None:
    seconds = f"{peer.seconds:.1f}", f"{coded.seconds:.1f}"
    print_row(
        label, *seconds, megabytes(peer), megabytes(coded), *gains(peer, coded), methods(coded)
    )


def together(results: Sequence[Result]) -> Result:
    counts = sum((result.report["methods"] for result in results), Counter())
    sent = [sum(result.sent) for result in results]
    return Result(sum(result.seconds for result in results), sent, 0, {"methods": counts})


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES, "pagerank", "tpch"]))
@click.option("--size", default=250, show_default=True, help="Megabytes of data, in memory.")
@bench.choice_options
@click.option("--scale", default=0.1, show_default=True, help="TPC-H's scale factor.")
@click.option(
    "--query", "numbers", multiple=True, type=click.IntRange(1, 22), help="[default: all]"
)
@click.option("--given-plan", is_flag=True, help="Run TPC-H with r* = 2, and not with the planner.")
def main(
    cases: tuple[str, ...],
    size: int,
    repeats: int,
    only: tuple[str, ...],
    scale: float,
    numbers: tuple[int, ...],
    given_plan: bool,
) -> None:
    bench.require_network()
    bench.become_root()
    for name in cases or CASES:
        if name == "tpch":
            run_tpch(scale, numbers or list(QUERIES), GIVEN if given_plan else PLANNED)
        elif name == "pagerank":
            run_pagerank(size * 10**6)
        else:
            case = CASES[name]
            contenders = bench.choose(case.contenders, only, repeats)
            print_case(case.title, run(case, contenders, size * 10**6))


if __name__ == "__main__":
    main()
