"""Time whole client processes on a cluster, check their output, and measure what they used."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from examples.lab.cluster import Cluster, dask_cluster, environment
from examples.lab.network import Network, closed_network
from examples.lab.records import check_sorted, fingerprint, write_records

PEERS = ("numpy", "loose", "dataframe")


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
        shown = ("prove", "start", "shuffle", "recover", "reduce")
        return ", ".join(f"{phase} {times[phase]:.1f}" for phase in shown if times.get(phase))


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


def side_by_side(
    cluster: Cluster, data: Data, contenders: Mapping[str, str], repeats: int
) -> dict[str, list[Result]]:
    """Each contender's results, quickest first. They take turns, so noise falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, how in contenders.items():
            results[name].append(sort(cluster, data, how))
    return {name: sorted(runs, key=lambda run: run.seconds) for name, runs in results.items()}


def median(runs: Sequence[Result]) -> Result:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def timing(runs: Sequence[Result]) -> str:
    seconds = [run.seconds for run in runs]
    spread = f" ({min(seconds):.1f}–{max(seconds):.1f})" * (len(runs) > 1)
    return f"{median(runs).seconds:.1f}{spread}"


def print_row(*cells: object, header: bool = False) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")


@contextmanager
def warm_cluster(
    K: int, limit: Callable[[Network], None], hows: Iterable[str], options: Sequence[str] = ()
) -> Iterator[Cluster]:
    """Workers that have imported what the contenders need, on a network that `limit` slows."""
    with closed_network(K + 1) as network, dask_cluster(K, network, options) as cluster:
        warm_up(cluster, hows)
        limit(network)
        yield cluster


def warm_up(cluster: Cluster, hows: Iterable[str]) -> None:
    with random_records(4_000_000) as little:
        for how in hows:
            sort(cluster, little, how)


def asymmetric(K: int, r_star: int, transport: str = "multicast") -> str:
    """The options for half of the K servers fast."""
    return f"--K {K} --lambda 0.5 --r-star {r_star} --transport {transport} {fast_workers(K // 2)}"


def fast_workers(count: int) -> str:
    return "--fast " + ",".join(f"w{n}" for n in range(1, count + 1))
