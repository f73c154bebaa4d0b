"""A `dask scheduler` and `dask worker`s, as separate processes with different hash seeds."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from examples.lab.network import Network

ROOT = Path(__file__).parents[2]
STARTUP = 120  # seconds


@dataclass
class Cluster:
    """Worker n is named `wn`. It runs on host n of the network, or on the loopback interface."""

    folder: Path
    network: Network | None = None
    worker_options: Sequence[str] = ()
    common_options: Sequence[str] = ()
    processes: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)

    @property
    def scheduler_file(self) -> Path:
        return self.folder / "scheduler.json"

    @property
    def address(self) -> str:
        return str(json.loads(self.scheduler_file.read_text())["address"])

    def start_scheduler(self) -> None:
        dashboard = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self._start(0, "scheduler", "--port", "0", *dashboard, "--idle-timeout", "20m")

    def start_workers(self, numbers: Sequence[int], prefix: Sequence[str] = ()) -> None:
        """Start them, and wait until they have joined."""
        self._await_log(0, "Scheduler at")
        options = ["--nthreads", "1", "--no-dashboard", "--local-directory", str(self.folder)]
        for n in numbers:
            self.stop(n)
            self._start(n, "worker", "--name", f"w{n}", *options, *self.worker_options, via=prefix)
        for n in numbers:
            self._await_log(n, "Registered to")

    def _start(self, host: int, role: str, *options: str, via: Sequence[str] = ()) -> None:
        address = self.network.address(host) if self.network else "127.0.0.1"
        where = ["--host", address, "--scheduler-file", str(self.scheduler_file)]
        command = [*via, *self.python(host), "-m", "dask", role, *where, *options]
        with self.log(host).open("wb") as log:
            self.processes[host] = subprocess.Popen(
                [*command, *self.common_options],
                cwd=self.folder,
                env=environment(PYTHONHASHSEED=str(host + 1)),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def python(self, host: int = 0) -> list[str]:
        return [*(self.network.prefix(host) if self.network else ()), sys.executable]

    def log(self, host: int) -> Path:
        return self.folder / f"{host}.log"

    def _await_log(self, host: int, text: str) -> None:
        deadline = time.monotonic() + STARTUP
        while text not in (log := self.log(host).read_text()):
            if self.processes[host].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Dask did not start on host {host}:\n{log}")
            time.sleep(0.05)

    def worker(self, number: int) -> psutil.Process:
        """The worker's own process, which is a nanny's child if it has a nanny."""
        top = psutil.Process(self.processes[number].pid)
        return next((p for p in top.children() if "spawn_main" in " ".join(p.cmdline())), top)

    def signal(self, host: int, number: int) -> None:
        """Signal the host's Dask process, and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.processes[host].pid, number)

    def stop(self, host: int) -> None:
        if host in self.processes:
            if self.processes[host].returncode is None:  # or its id may be another's by now
                self.signal(host, signal.SIGKILL)
            self.processes.pop(host).wait()


def environment(**extra: str) -> dict[str, str]:
    """For a process that imports this checkout's packages, and nobody's Dask settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages are not compiled at each start
    return {**kept, "PYTHONPATH": str(ROOT), **extra}


@contextmanager
def dask_cluster(
    workers: int,
    network: Network | None = None,
    worker_options: Sequence[str] = (),
    common_options: Sequence[str] = (),
) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="coded-cluster-") as folder:
        cluster = Cluster(Path(folder), network, worker_options, common_options)
        try:
            cluster.start_scheduler()
            cluster.start_workers(range(1, workers + 1))
            yield cluster
        finally:
            for host in list(cluster.processes):
                cluster.stop(host)
