"""A DataFrame shuffle beside P2P while a worker is slow, lost, late or overloaded.

    python -m examples.benchmark_events [--repeats N] [--work compute] [EVENT]...

Four one-thread workers on loopback shuffle 32 partitions, and each output then takes 0.15 s of
work. That is a sleep, as if each worker had a processor of its own, unless `--work compute` is
given. An event strikes when the fourth output begins. Every run counts its rows.
"""

import hashlib
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import click
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, Worker, get_worker
from distributed.core import Status

import executor
from examples.lab.bench import print_row
from executor.lab.cluster import LabCluster, dask_cluster

WORKERS = 4
PARTITIONS = 32
ROWS = 20_000
WORK = 0.15
#: Seconds after which a run counts as stuck. Dask itself waits 300 for a frozen worker.
LONGEST = 30

CONTENDERS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "p2p": partial(dask.config.set, {"dataframe.shuffle.method": "p2p"}),
    "ours": executor.coded,
}


def load(number: int, log: Path, is_skewed: bool) -> pd.DataFrame:
    """When skewed, three neighbouring outputs have 20% of the rows each."""
    note(log, "input")
    random = np.random.default_rng(number)
    keys = random.integers(10**6, size=ROWS)
    if is_skewed:
        candidates = pd.DataFrame({"key": range(1000)})
        outputs = pd.util.hash_pandas_object(candidates, index=False) % PARTITIONS
        common = [outputs.eq(output).idxmax() for output in range(3)]
        keys = np.where(random.random(ROWS) < 0.6, random.choice(common, ROWS), keys)
    return pd.DataFrame({"key": keys, "value": random.random(ROWS)})


def reduce(rows: pd.DataFrame, log: Path, work: str, seconds: float) -> pd.Series:
    """The work grows with the rows."""
    note(log, f"output {get_worker().name}")
    seconds *= len(rows) / ROWS
    if work == "sleep":
        time.sleep(seconds)
    else:
        deadline = time.thread_time() + seconds
        while time.thread_time() < deadline:
            hashlib.sha256(bytes(1_000_000))
    return pd.Series([len(rows)])


def note(log: Path, line: str) -> None:
    with log.open("a") as file:
        print(line, file=file)


def pause(dask_worker: Worker) -> None:
    """As if it were short of memory."""
    dask_worker.memory_manager.memory_pause_fraction = False
    dask_worker.status = Status.paused


def addresses(client: Client) -> dict[str, str]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {worker["name"]: address for address, worker in workers.items()}


@dataclass(frozen=True)
class Event:
    title: str
    strike: Callable[[LabCluster, Client], object] = lambda cluster, client: None
    #: Of work, for an output of the mean size.
    seconds: float = WORK
    slowdown: float = 1
    is_skewed: bool = False


EVENTS = {
    "none": Event("None"),
    "slow": Event("One worker runs a tenth of the time", slowdown=10),
    "death": Event("A worker dies", lambda cluster, _: cluster.signal(1, signal.SIGKILL)),
    "retirement": Event(
        "A worker is retired", lambda _, client: client.retire_workers([addresses(client)["w1"]])
    ),
    "arrival": Event(
        "A worker joins, with five times the work",
        lambda cluster, _: cluster.start_workers([WORKERS + 1]),
        seconds=5 * WORK,
    ),
    "freeze": Event("A worker freezes", lambda cluster, _: cluster.signal(1, signal.SIGSTOP)),
    "pause": Event(
        "A worker is paused", lambda _, client: client.run(pause, workers=[addresses(client)["w1"]])
    ),
    "skew": Event("Three neighbouring outputs have 60% of the rows", is_skewed=True),
}


class Run(NamedTuple):
    seconds: float
    #: How often each input was computed, on average.
    inputs: float
    #: How many outputs each worker began.
    outputs: str


def query(log: Path, work: str, event: Event) -> Any:
    meta = pd.DataFrame({"key": [0], "value": 0.0}).iloc[:0]
    frame = dd.from_map(load, range(PARTITIONS), args=[log, event.is_skewed], meta=meta)
    counts = frame.shuffle("key").map_partitions(reduce, log, work, event.seconds, meta=(None, int))
    return counts.optimize()


@contextmanager
def warm_cluster(folder: Path) -> Iterator[tuple[LabCluster, Client]]:
    with (
        dask_cluster(WORKERS, worker_options=["--no-nanny"], forked=True) as cluster,
        Client(cluster.address) as client,
    ):
        for contender in CONTENDERS.values():
            with contender():
                query(folder / "warm", "sleep", Event("", seconds=0)).compute()
        yield cluster, client


def run(event: Event, contender: str, work: str) -> Run:
    with tempfile.TemporaryDirectory() as folder, warm_cluster(Path(folder)) as (cluster, client):
        log = Path(folder) / "log"
        log.touch()
        slowed = cluster.slowed([1], event.slowdown) if event.slowdown > 1 else nullcontext()
        with slowed, CONTENDERS[contender]():
            start = time.perf_counter()
            future = client.compute(query(log, work, event))
            while log.read_text().count("output") < WORKERS and not future.done():
                time.sleep(0.01)
            threading.Thread(target=event.strike, args=(cluster, client), daemon=True).start()
            try:
                rows = future.result(LONGEST).sum()
            except TimeoutError:
                return Run(np.inf, np.nan, "")
            seconds = time.perf_counter() - start
        if rows != PARTITIONS * ROWS:
            raise RuntimeError(f"{contender} gave {rows:,} rows")
        counts = Counter(log.read_text().split())
    outputs = [str(counts[f"w{number}"]) for number in sorted(cluster.processes) if number]
    return Run(seconds, counts["input"] / PARTITIONS, ", ".join(outputs))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(EVENTS)))
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1))
@click.option("--work", default="sleep", type=click.Choice(["compute", "sleep"]))
@click.option("--only", type=click.Choice(list(CONTENDERS)), help="Run just this contender.")
def main(names: tuple[str, ...], repeats: int, work: str, only: str | None) -> None:
    contenders = [only] if only else list(CONTENDERS)
    columns = [f"{name}: {what}" for name in contenders for what in ("s", "inputs", "outputs")]
    print_row("Event", *columns, header=True)
    for name in names or EVENTS:
        runs: dict[str, list[Run]] = {contender: [] for contender in contenders}
        for _ in range(repeats):
            for contender, own in runs.items():
                if not own or np.isfinite(own[0].seconds):
                    own.append(run(EVENTS[name], contender, work))
        cells = []
        for own in runs.values():
            middle = median_low(own)
            if np.isinf(middle.seconds):
                cells += [f"over {LONGEST}", "", ""]
            else:
                cells += [f"{middle.seconds:.2f}", f"{middle.inputs:.2f}", middle.outputs]
        print_row(EVENTS[name].title, *cells)


if __name__ == "__main__":
    main()
