"""Time whole client processes on a cluster, check their output, and measure what they used."""

import fnmatch
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import click
import psutil

from examples.lab import disks
from examples.lab.data import check_sorted, write_records
from examples.lab.disks import Layout, everywhere
from executor.lab.cluster import LabCluster, dask_cluster, environment
from executor.lab.network import ClosedNetwork, closed_network, program, unavailable
from executor.lab.trials import Checksum, checksum_of_records

T = TypeVar("T")

#: On a slow shared medium, more open transfers only overflow its queue, and TCP sends again.
FEW_TRANSFERS = "--reducers 2 --fetches 1"


@dataclass(frozen=True)
class Data:
    folder: Path
    size: int
    checksum: Checksum


@contextmanager
def random_records(size: int, files: int = 8) -> Iterator[Data]:
    with tempfile.TemporaryDirectory(prefix="coded-data-") as scratch:
        folder = Path(scratch) / "input"
        write_records(folder, size, files)
        yield Data(folder, size, checksum_of_records(folder.iterdir()))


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


def is_peer(how: str) -> bool:
    return how[:1].isalpha()


def lay_out(cluster: LabCluster, data: Data, layout: Layout) -> None:
    disks.lay_out(cluster, data.folder, layout)


def sort(
    cluster: LabCluster, data: Data, how: str, meanwhile: Callable[[], object] = lambda: None
) -> Result:
    """With private disks, `lay_out` the data first."""
    output = data.folder.with_name("output")
    shutil.rmtree(output, ignore_errors=True)
    source = cluster.input if cluster.private_disks else data.folder
    result = run_job(cluster, "sort", how, source, output, meanwhile)
    check_sorted(output, data.checksum)
    shutil.rmtree(output)  # before the kernel writes it to disk, during the next run
    return result


def run_job(
    cluster: LabCluster,
    job: str,
    how: str,
    source: Path,
    output: Path,
    meanwhile: Callable[[], object] = lambda: None,
) -> Result:
    """`how` is a peer's name and options, or our command's. `meanwhile` is called every 20 ms."""
    if not is_peer(how):
        command = ["executor", "run", job, str(source), "--output", str(output), "--json"]
        command += ["--scheduler", cluster.address, *how.split()]
    elif job == "sort":
        command = ["examples.lab.peers", *how.split(), cluster.address, str(source), str(output)]
    else:
        command = ["examples.lab.words", cluster.address, str(source), str(output)]
    with metered(cluster) as results:
        printed = follow([*cluster.python(), "-m", *command], meanwhile)
    return replace(results[0], report=json.loads(printed or "{}"))


@contextmanager
def metered(cluster: LabCluster) -> Iterator[list[Result]]:
    """After the block, the list holds what the block used."""
    assert cluster.network
    results: list[Result] = []
    workers = [cluster.worker(n) for n in cluster.processes if n]
    for worker in workers:  # resets the kernel's high-water mark
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    before = cluster.network.sent()
    start = time.perf_counter()
    yield results
    seconds = time.perf_counter() - start
    sent = [now - then for now, then in zip(cluster.network.sent(), before, strict=True)]
    results.append(Result(seconds, sent, max(map(_peak, workers)), {}))


def follow(command: Sequence[str], meanwhile: Callable[[], object]) -> str:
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


@dataclass(frozen=True)
class Contender:
    #: As for `sort`.
    how: str
    layout: Layout
    #: How often to run it, if that is fixed. A sort that only waits for the network hardly varies.
    runs: int | None = None


def choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that `choose` takes."""
    repeats = click.option(
        "--repeats",
        default=3,
        show_default=True,
        type=click.IntRange(1),
        help="Runs of each contender. Those that only wait for the network run once.",
    )
    only = click.option(
        "--only", multiple=True, metavar="NAME[=RUNS]", help="Run just these. NAME may be a glob."
    )
    return repeats(only(command))


def choose(contenders: Mapping[str, T], only: Sequence[str], repeats: int) -> dict[str, T]:
    """Those that match a NAME or NAME=RUNS in `only`, or else all, with their runs filled in."""
    chosen = {}
    for wish in only or ["*"]:
        pattern, runs = re.fullmatch(r"(.*?)(?:(?<! )=(\d+))?", wish).groups()
        names = fnmatch.filter(contenders, pattern)
        if not names:
            raise click.UsageError(f"{pattern!r} matches none of: {'; '.join(contenders)}")
        for name in names:
            contender = contenders[name]
            chosen[name] = replace(contender, runs=int(runs or contender.runs or repeats))
    return chosen


def in_turns(contenders: Mapping[str, T]) -> Iterator[tuple[str, T]]:
    """Each contender as often as it runs. They take turns, so that noise falls on all alike."""
    for turn in range(max(contender.runs or 1 for contender in contenders.values())):
        for name, contender in contenders.items():
            if turn < (contender.runs or 1):
                yield name, contender


def side_by_side(
    cluster: LabCluster, size: int, contenders: Mapping[str, Contender]
) -> dict[str, list[Result]]:
    """Each contender's results, quickest first."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        counts = {contender.layout.files for contender in contenders.values()}
        inputs = {files: stack.enter_context(random_records(size, files)) for files in counts}
        for name, contender in in_turns(contenders):
            data = inputs[contender.layout.files]
            lay_out(cluster, data, contender.layout)
            results[name].append(sort(cluster, data, contender.how))
    return {name: sorted(runs, key=lambda run: run.seconds) for name, runs in results.items()}


def median(runs: Sequence[Result]) -> Result:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def timing(runs: Sequence[Result]) -> str:
    seconds = [run.seconds for run in runs]
    text = f"{median(runs).seconds:.1f}"
    if len(runs) > 1:
        text += f" ({min(seconds):.1f}–{max(seconds):.1f})"
    return text


def print_row(*cells: object, header: bool = False) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def require_network() -> None:
    if reason := unavailable():
        sys.exit(reason)


def become_root() -> None:
    """Start this program again as root of namespaces of its own, so that it can enter a host."""
    if os.geteuid():
        unshare = program("unshare")
        os.execv(unshare, [unshare, "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]])


@contextmanager
def lab_cluster(
    K: int,
    limit: Callable[[ClosedNetwork], None],
    options: Sequence[str] = (),
    nannies: bool = False,
    private_disks: bool = True,
) -> Iterator[LabCluster]:
    """K workers on a network that `limit` slows."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it, too, cleans up
    with (
        closed_network(K + 1) as network,
        dask_cluster(
            K, network, options, private_disks=private_disks, forked=not nannies
        ) as cluster,
    ):
        limit(network)
        yield cluster


def warm_up(cluster: LabCluster, hows: Iterable[str]) -> None:
    """Have the workers import what these sorts need, with a small run of each kind."""
    K = max(cluster.processes)
    cheapest = f"--K {K} --lambda 1/{K} --r-star 0 --fast w1"
    kinds = {how.split()[0] if is_peer(how) else cheapest for how in hows}
    with random_records(1_000_000, K) as little:
        lay_out(cluster, little, everywhere(K))
        for how in sorted(kinds):
            sort(cluster, little, f"{how} --reducers 2" if how == "numpy" else how)


def asymmetric(K: int, r_star: int, transport: str = "multicast") -> str:
    """The options for half of the K servers fast."""
    return f"--K {K} --lambda 0.5 --r-star {r_star} --transport {transport} {fast_workers(K // 2)}"


def fast_workers(count: int) -> str:
    return "--fast " + ",".join(f"w{n}" for n in range(1, count + 1))
