"""The plain Dask sorts that ours is measured against.

As in ours, each worker reads only its own disk, and the reducers write the output.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef
from distributed import Client, Future

from executor import Block
from executor.exchange import buffers
from executor.jobs.sort import RECORD, SIZE, Sort

RUN = 4_000_000  # bytes that are sorted at once
TASKS = 32  # that map for others: enough for the first transfers to start early
SAMPLE = 40_000  # records


class Stretch(NamedTuple):
    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class Survey:
    #: The workers' addresses, by name.
    workers: dict[str, str]
    #: The whole input, with the names of the workers that hold each stretch.
    holders: dict[Stretch, list[str]]
    sample: Any

    def held(self, worker: str) -> list[Stretch]:
        return [stretch for stretch, names in self.holders.items() if worker in names]


def look(folder: Path, records: int, dask_worker: Any) -> tuple[str, list[Stretch], bytes]:
    """A worker's name, what it holds, and about that many of its records."""
    sizes = {path: path.stat().st_size for path in folder.iterdir()}
    held = [
        Stretch(path, at, min(at + RUN, size))
        for path, size in sizes.items()
        for at in range(0, size, RUN)
    ]
    some = held[:: len(held) // 16 + 1]
    each = records // max(len(some), 1) * SIZE
    sample = read([Stretch(path, start, min(start + each, stop)) for path, start, stop in some])
    return dask_worker.name, held, leading_words(sample).tobytes()


def survey(client: Client, folder: Path) -> Survey:
    answers = client.run(look, folder, SAMPLE // len(client.nthreads()))
    workers = {}
    holders = defaultdict(list)
    for address, (name, held, _) in sorted(answers.items(), key=lambda item: item[1][0]):
        workers[name] = address
        for stretch in held:
            holders[stretch].append(name)
    sample = np.frombuffer(b"".join(words for _, _, words in answers.values()), np.uint64)
    return Survey(workers, dict(sorted(holders.items())), np.sort(sample))


def length(stretches: Sequence[Stretch]) -> int:
    return sum(stop - start for _, start, stop in stretches)


def bundles(stretches: Sequence[Stretch], most: int) -> Iterator[list[Stretch]]:
    """The stretches in lists of about `most` bytes."""
    bundle = []
    size = 0
    for stretch in stretches:
        bundle.append(stretch)
        size += length([stretch])
        if size >= most:
            yield bundle
            bundle = []
            size = 0
    if bundle:
        yield bundle


def read(stretches: Sequence[Stretch]) -> Any:
    data = buffers.empty(length(stretches))
    at = 0
    for path, start, stop in stretches:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            at += file.readinto(data[at : at + stop - start])
    return data.view(RECORD)


def leading_words(records: Any) -> Any:
    return records.view(np.uint8).reshape(-1, SIZE)[:, :8].view(">u8")[:, 0].astype(np.uint64)


#: What one task maps: for each set of reducers, the stretches that just those need from it.
Work = Mapping[frozenset[int], Sequence[Stretch]]


def split(job: Sort, work: Work) -> dict[int, list[Any]]:
    """Each reducer's sorted runs, made by our own job's kernel."""
    runs = defaultdict(list)
    for wanted, stretches in work.items():
        for bundle in bundles(stretches, RUN):
            block = Block(read(bundle).view(np.uint8).data, len(job.boundaries) + 1, wanted)
            for reducer, run in job.map(block).items():
                runs[reducer].append(run.view(np.uint8))
    return runs


def piece(runs: Mapping[int, list[Any]], reducer: int) -> list[Any]:
    return runs.get(reducer, [])


def merge(job: Sort, path: Path, pieces: Sequence[list[Any]]) -> None:
    runs = [run.data for run in chain.from_iterable(pieces) if len(run)]
    with path.open("wb") as file:
        file.writelines(job.reduce(runs))


def boundaries(found: Survey, reducers: Sequence[str], keep_own: bool) -> Any:
    """Ranges with which all reducers receive equally much: more for one that holds more."""
    total = length(list(found.holders))
    lacking = np.array([total - keep_own * length(found.held(name)) for name in reducers])
    ends = np.cumsum(1 / np.maximum(lacking, total / 100))
    cuts = found.sample[(ends[:-1] / ends[-1] * len(found.sample)).astype(int)]
    return cuts.astype(">u8").view("S8").astype(RECORD)


def share_out(
    found: Survey, reducers: Sequence[str], spared: Collection[str], keep_own: bool
) -> dict[str, dict[Stretch, frozenset[int]]]:
    """For each worker, the stretches that it maps and the reducers that it maps them for."""
    duties: dict[str, dict[Stretch, frozenset[int]]] = {name: {} for name in found.workers}
    sent = dict.fromkeys(found.workers, 0)
    for stretch, holders in found.holders.items():
        keepers = {n for n, name in enumerate(reducers) if keep_own and name in holders}
        for n in keepers:
            duties[reducers[n]][stretch] = frozenset({n})
        if others := frozenset(range(len(reducers))) - keepers:
            sender = min(holders, key=lambda name: (name in spared, sent[name]))
            sent[sender] += len(others) * length([stretch])
            duties[sender][stretch] = duties[sender].get(stretch, others) | others
    return duties


def map_tasks(duties: Mapping[Stretch, frozenset[int]], count: int) -> Iterator[Work]:
    """One worker's duties as about `count` tasks. What it has to send comes first."""
    order = sorted(duties, key=lambda stretch: (-len(duties[stretch]), sorted(duties[stretch])))
    for bundle in bundles(order, length(order) // count):
        work = defaultdict(list)
        for stretch in bundle:
            work[duties[stretch]].append(stretch)
        yield work


def set_fetches(count: int, dask_worker: Any) -> int:
    """Change what `distributed.worker.connections.outgoing` set, and return the old value."""
    state = dask_worker.state
    old = state.transfer_incoming_count_limit
    state.transfer_incoming_count_limit = count
    return int(old)


class Graph:
    """Tasks that each run on one of some workers, sooner the earlier they were added."""

    def __init__(self, addresses: Mapping[str, str]) -> None:
        self.addresses = addresses
        self.tasks: dict[Any, Task] = {}
        self.where: dict[Any, list[str]] = {}

    def add(self, workers: Sequence[str], function: Any, *arguments: Any) -> TaskRef:
        key = (function.__name__, len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        self.where[key] = [self.addresses[name] for name in workers]
        return TaskRef(key)

    def submit(self, client: Client, results: Sequence[TaskRef], loose: bool) -> list[Future]:
        """With `loose`, the results may be made elsewhere if their workers are gone."""
        last = [result.key for result in results]
        annotations = {
            "workers": self.where.__getitem__,
            "priority": lambda key: -key[1],
            "allow_other_workers": lambda key: loose and key[0] == "merge",
        }
        graph = HighLevelGraph(
            {"sort": MaterializedLayer(self.tasks, annotations)}, {"sort": set()}
        )
        return list(client.get(graph, last, sync=False))


def placed_maps(
    found: Survey, reducers: Sequence[str], spared: Collection[str], keep_own: bool
) -> Iterator[tuple[list[str], Work]]:
    count = max(TASKS // len(found.workers), 1)
    for name, duties in share_out(found, reducers, spared, keep_own).items():
        yield from (([name], work) for work in map_tasks(duties, count))


def movable_maps(found: Survey, reducers: int) -> Iterator[tuple[list[str], Work]]:
    """Tasks that any holder of their files can run, so that Dask can run them again."""
    alike = defaultdict(list)
    for stretch, holders in found.holders.items():
        alike[tuple(holders)].append(stretch)
    for holders, stretches in alike.items():
        yield list(holders), {frozenset(range(reducers)): stretches}


@click.group(help=__doc__)
def main() -> None:
    pass


def places(command: Any) -> Any:
    for name in ("output", "folder"):
        command = click.argument(name, type=Path)(command)
    return click.argument("scheduler")(command)


@main.command("numpy")
@click.option("--keep-own", is_flag=True, help="A reducer maps all it holds, for its own keys.")
@click.option("--reducers", "most", type=int, help="Only this many reduce: those that hold most.")
@click.option("--spare", default="", help="Workers that map only what no other holds: w5,w6.")
@click.option("--fetches", type=int, help="Transfers that a reducer may have open at once.")
@click.option("--loose", is_flag=True, help="Let Dask move tasks, and so survive a lost worker.")
@places
def numpy_sort(
    keep_own: bool,
    most: int | None,
    spare: str,
    fetches: int | None,
    loose: bool,
    scheduler: str,
    folder: Path,
    output: Path,
) -> None:
    """An all-to-all of pinned tasks, with our sort's own kernels and buffers.

    Each piece crosses the network at most once, and with --keep-own only if its reducer does not
    hold its file. Where the reducers hold everything, nothing is sent.
    """
    output.mkdir()
    with Client(scheduler) as client:
        found = survey(client, folder)
        spared = spare.split(",")
        able = [name for name in found.workers if name not in spared]
        reducers = sorted(able, key=lambda name: -length(found.held(name)))[:most]
        job = Sort(boundaries(found, reducers, keep_own))
        maps = placed_maps(found, reducers, spared, keep_own)
        graph = Graph(found.workers)
        pieces = defaultdict(list)
        for where, work in movable_maps(found, len(reducers)) if loose else maps:
            runs = graph.add(where, split, job, work)
            for n in sorted(frozenset().union(*work)):
                pieces[n].append(graph.add(where, piece, runs, n))
        parts = [
            graph.add([name], merge, job, output / f"part-{n:05}", List(*pieces[n]))
            for n, name in enumerate(reducers)
        ]
        usual = client.run(set_fetches, fetches) if fetches else {}
        client.gather(graph.submit(client, parts, loose))
        if usual:
            client.run(set_fetches, max(usual.values()))
    print(json.dumps({"tasks": len(graph.tasks)}))


def as_frame(stretches: Sequence[Stretch]) -> Any:
    import pandas as pd
    import pyarrow as pa

    records = read(stretches)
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


@main.command("dataframe")
@places
def dataframe_sort(scheduler: str, folder: Path, output: Path) -> None:
    """`sort_values` with the P2P shuffle, on the leading 8 bytes. Random records never tie.

    Dask may read any file on any worker, so every worker must hold everything.
    """
    import dask.dataframe as dd

    output.mkdir()
    with Client(scheduler) as client:
        stretches = list(survey(client, folder).holders)
        blocks = list(bundles(stretches, length(stretches) // TASKS))
        frame = dd.from_map(as_frame, blocks, meta=as_frame([]))
        ordered = frame.sort_values("key", shuffle_method="p2p")
        ordered.map_partitions(write_frame, output, meta=(None, int)).compute()


if __name__ == "__main__":
    main()
