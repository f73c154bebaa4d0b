"""Time whole client processes on a cluster, check their output, and measure what they used."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from examples.lab.cluster import Cluster, environment
from examples.lab.records import check_sorted, fingerprint, write_records

PEERS = ("numpy", "dataframe")


@dataclass(frozen=True)
class Data:
    folder: Path
    size: int
    fingerprint: tuple[int, int]


@contextmanager
def random_records(size: int, files: int = 8) -> Iterator[Data]:
    with tempfile.TemporaryDirectory(prefix="coded-data-") as scratch:
        folder = Path(scratch) / "input"
        write_records(folder, size, files)
        yield Data(folder, size, fingerprint(folder.iterdir()))


@dataclass(frozen=True)
class Result:
    seconds: float
    #: By host, from the kernel's counters.
    sent: list[int]
    #: The most that any worker's resident memory reached.
    peak_memory: int
    #: Our own report, or nothing for a peer.
    report: dict[str, Any]

    def phases(self) -> str:
        times = self.report.get("seconds", {})
        return " ".join(f"{p} {t:.2f}" for p, t in times.items() if t and p != "total")


def sort(
    cluster: Cluster, data: Data, how: str, meanwhile: Callable[[], object] = lambda: None
) -> Result:
    """`how` is a peer's name, or our command's options. `meanwhile` is called every 20 ms."""
    assert cluster.network
    output = data.folder.with_name("output")
    shutil.rmtree(output, ignore_errors=True)
    paths = str(data.folder), str(output)
    command = ["-m", "examples.lab.peers", how, cluster.address, *paths]
    if how not in PEERS:
        command = ["-m", "executor", "run", "sort", paths[0], "--output", paths[1], "--json"]
        command += ["--scheduler", cluster.address, *how.split()]
    workers = [cluster.worker(n) for n in cluster.processes if n]
    for worker in workers:  # resets the kernel's high-water mark
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    before, start = cluster.network.sent(), time.perf_counter()
    printed = _follow([*cluster.python(), *command], meanwhile)
    seconds = time.perf_counter() - start
    sent = [now - then for now, then in zip(cluster.network.sent(), before, strict=True)]
    check_sorted(output, data.fingerprint)
    return Result(seconds, sent, max(map(_peak, workers)), json.loads(printed or "{}"))


def _follow(command: Sequence[str], meanwhile: Callable[[], object]) -> str:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=environment(), stdout=pipe, stderr=pipe, text=True
    ) as client:
        while True:
            with suppress(subprocess.TimeoutExpired):
                printed, errors = client.communicate(timeout=0.02)
                break
            meanwhile()
    if client.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{errors}")
    return printed


def _peak(worker: psutil.Process) -> int:
    with suppress(OSError, IndexError):  # it was killed
        status = Path(f"/proc/{worker.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    return 0


def median_run(cluster: Cluster, data: Data, how: str, repeats: int) -> Result:
    results = sorted((sort(cluster, data, how) for _ in range(repeats)), key=lambda r: r.seconds)
    return results[len(results) // 2]


def fast_workers(count: int) -> str:
    return "--fast " + ",".join(f"w{n}" for n in range(1, count + 1))
