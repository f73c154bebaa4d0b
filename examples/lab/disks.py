"""Which input files lie on which worker's disk."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from examples.lab.data import file_name, write_records
from executor.lab.cluster import LabCluster, environment
from executor.lab.trials import RECORD_SIZE

#: The names of the files that each worker holds, by the worker's number.
Holdings = dict[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """The input is cut into `files` equal files. `holdings` puts them on K workers."""

    title: str
    files: int
    holdings: Callable[[int], Holdings]


def lay_out(cluster: LabCluster, source: Path, layout: Layout) -> None:
    """Leave each worker with just its files of `source`, as hard links. The client gets none."""
    holdings = layout.holdings(max(cluster.processes))
    for host in {*cluster.processes, *holdings}:
        disk = cluster.disk(host)
        for path in disk.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        for name in holdings.get(host, ()):
            (disk / name).hardlink_to(source / name)


@cache
def planned(title: str, options: str, files: int) -> Layout:
    """What `python -m executor files` lists for a plan. Its n-th server is worker n.

    With a multiple of the plan's batches for `files`, nobody holds a byte more than they map.
    """

    @cache
    def holdings(K: int) -> Holdings:
        with tempfile.TemporaryDirectory(prefix="coded-names-") as scratch:
            folder = Path(scratch) / "input"
            write_records(folder, files * RECORD_SIZE, files)
            command = [sys.executable, "-m", "executor", "files", "sort", str(folder), "--json"]
            printed = subprocess.check_output([*command, *options.split()], env=environment())
        needs = json.loads(printed).values()
        return {n: [Path(path).name for path in paths] for n, paths in enumerate(needs, 1)}

    return Layout(title, files, holdings)


@cache
def scattered(copies: int, files: int = 80, seed: int = 0) -> Layout:
    """Each file on that many workers at random, as HDFS or Ceph leave them."""

    def holdings(K: int) -> Holdings:
        draw = random.Random(seed)
        held = Holdings({n: [] for n in range(1, K + 1)})
        for number in range(files):
            for worker in draw.sample(list(held), copies):
                held[worker].append(file_name(number))
        return held

    return Layout(f"{copies} at random", files, holdings)


@cache
def one_copy(files: int = 80) -> Layout:
    """The files dealt out evenly."""
    names = list(map(file_name, range(files)))
    return Layout("one copy", files, lambda K: {n + 1: names[n::K] for n in range(K)})


@cache
def everywhere(files: int = 80) -> Layout:
    names = list(map(file_name, range(files)))
    return Layout("everything", files, lambda K: dict.fromkeys(range(1, K + 1), names))
