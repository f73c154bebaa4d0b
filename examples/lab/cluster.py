"""A `dask scheduler` and `dask worker`s as separate processes, with private disks if wanted."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from examples.lab.forks import Fork, Forker
from examples.lab.network import Network

ROOT = Path(__file__).parents[2]
STARTUP = 120  # seconds


@dataclass
class Cluster:
    """Worker n is named `wn`. It runs on host n of the network, or on the loopback interface.

    Each has a hash seed of its own, unless a `forker` starts them. With `private_disks`, which
    need root, each sees a folder of its own at the path `input`.
    """

    folder: Path
    network: Network | None = None
    worker_options: Sequence[str] = ()
    common_options: Sequence[str] = ()
    private_disks: bool = False
    forker: Forker | None = None
    processes: dict[int, subprocess.Popen[bytes] | Fork] = field(default_factory=dict)

    @property
    def scheduler_file(self) -> Path:
        return self.folder / "scheduler.json"

    @property
    def address(self) -> str:
        return str(json.loads(self.scheduler_file.read_text())["address"])

    @property
    def input(self) -> Path:
        return self.folder / "input"

    def disk(self, host: int) -> Path:
        """The folder that the host sees as `input`. Host 0, the client's, sees the real one."""
        folder = self.folder / "disks" / str(host) if host else self.input
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def lay_out(self, source: Path, holdings: Mapping[int, Iterable[str]]) -> None:
        """Leave each host with just these files of `source`, as hard links. Workers may be up."""
        for host in {*self.processes, *holdings}:
            disk = self.disk(host)
            for path in disk.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for name in holdings.get(host, ()):
                (disk / name).parent.mkdir(parents=True, exist_ok=True)
                (disk / name).hardlink_to(source / name)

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
        arguments, mount = [*where, *options, *self.common_options], self._mount(host)
        with self.log(host).open("wb") as log:
            if self.forker and host and not via:
                namespace = self.network.namespace(host) if self.network else None
                self.processes[host] = self.forker.worker(
                    arguments, self.log(host), namespace, mount
                )
                return
            if mount:
                via = [*via, "unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "-"]
            self.processes[host] = subprocess.Popen(
                [*via, *self.python(host), "-m", "dask", role, *arguments],
                cwd=self.folder,
                env=environment(PYTHONHASHSEED=str(host + 1)),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _mount(self, host: int) -> str:
        """The shell command, if any, that gives the host its own disk."""
        if not (self.private_disks and host):
            return ""
        return shlex.join(["mount", "--bind", str(self.disk(host)), str(self.disk(0))])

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
            if self.processes[host].poll() is None:  # or its id may be another's by now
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
    *,
    private_disks: bool = False,
    forked: bool = False,
) -> Iterator[Cluster]:
    """`forked` workers start far sooner, but have no nannies and share one hash seed."""
    with tempfile.TemporaryDirectory(prefix="coded-cluster-") as folder:
        forker = Forker(Path(folder), environment()) if forked else None
        cluster = Cluster(
            Path(folder), network, worker_options, common_options, private_disks, forker
        )
        try:
            cluster.start_scheduler()
            cluster.start_workers(range(1, workers + 1))
            yield cluster
        finally:
            for host in list(cluster.processes):
                cluster.stop(host)
            if forker:
                forker.close()
