"""A Dask scheduler and workers as separate processes, which can be slowed, stopped or killed."""

import json
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import psutil

from design import InputError
from executor.errors import RunFailed
from executor.lab.launcher import Child, Launch, Launcher
from executor.lab.network import ClosedNetwork

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

STARTUP = 120  # seconds
TURN = 0.01  # seconds for which a slowed worker runs at a time
SCHEDULER = "distributed.cli.dask_scheduler"
WORKER = "distributed.cli.dask_worker"

#: What a nanny would set for its worker.
NANNY_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
#: Dask's watch on itself takes 2% of a core in each idle worker, and all share one machine.
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "2s",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "2s",
    "DASK_DISTRIBUTED__ADMIN__TICK__CYCLE": "10s",
    "DASK_DISTRIBUTED__ADMIN__TICK__LIMIT": "1m",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
}
#: What a worker that has run a job has imported.
PRELOADED = (
    WORKER,
    "executor.jobs.shipping",
    "executor.transports.multicast",
    "cryptography.hazmat.primitives.ciphers",
    "executor.files.worker.server",
    "executor.files.worker.plugin",
)


@dataclass
class LabCluster:
    """Worker n is named `wn`. It runs on host n of the network, or on the loopback interface."""

    folder: Path
    launcher: Launcher
    network: ClosedNetwork | None
    worker_options: Sequence[str]
    common_options: Sequence[str]
    private_disks: bool
    forked: bool
    #: By host. Host 0 has the scheduler.
    processes: dict[int, Child] = field(default_factory=dict)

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
        """With private disks, what the host sees as `input`. Host 0 sees the real one."""
        folder = self.folder / "disks" / str(host) if host else self.input
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def log(self, host: int) -> Path:
        return self.folder / f"{host}.log"

    def python(self, host: int = 0) -> list[str]:
        """The words that run Python on that host."""
        return [*(self.network.prefix(host) if self.network else ()), sys.executable]

    def _start(
        self,
        host: int,
        module: str,
        arguments: Sequence[str],
        log: Path,
        mounts: Mapping[str, str] | None = None,
    ) -> Child:
        """Run `python -m module` on that host, for no longer than the cluster lasts."""
        log.write_bytes(b"")
        launch = Launch(
            module,
            arguments,
            str(log),
            seed=None if self.forked else host + 1,
            namespace=self.network.namespaces[host].path if self.network else None,
            mounts=mounts or {},
        )
        return self.launcher.start(launch)

    def on_client(self, function: Callable[["Client"], T]) -> T:
        """Call the function in a process on host 0, since the caller may be outside the network.

        Returns what it returns there, or raises its InputError or RunFailed.
        """
        call = self.folder / "call.pickle"
        answer = self.folder / "answer.pickle"
        log = self.folder / "client.log"
        call.write_bytes(pickle.dumps(function))
        answer.unlink(missing_ok=True)
        self._start(0, __name__, [self.address, os.getcwd(), str(call), str(answer)], log).wait()
        if not answer.exists():
            raise RunFailed(f"the client's process failed:\n{log.read_text(errors='replace')}")
        result: T = pickle.loads(answer.read_bytes())
        if isinstance(result, InputError | RunFailed):
            raise result
        return result

    def start_scheduler(self) -> None:
        arguments = [*self._arguments(0), "--port", "0"]
        self.processes[0] = self._start(0, SCHEDULER, arguments, self.log(0))
        self._await_log(0, "Scheduler at")

    def start_workers(self, numbers: Sequence[int]) -> None:
        """Start them, and wait until they have joined."""
        options = ["--nthreads", "1", *self.worker_options]
        if self.forked:
            options.append("--no-nanny")
        for host in numbers:
            self.stop(host)
            arguments = [*self._arguments(host), "--name", f"w{host}", *options]
            mounts = {str(self.disk(0)): str(self.disk(host))} if self.private_disks else {}
            self.processes[host] = self._start(host, WORKER, arguments, self.log(host), mounts)
        for host in numbers:
            self._await_log(host, "Registered to")

    def _arguments(self, host: int) -> list[str]:
        return [
            *("--host", self.network.address(host) if self.network else "127.0.0.1"),
            *("--scheduler-file", str(self.scheduler_file)),
            *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            *self.common_options,
        ]

    def _await_log(self, host: int, text: str) -> None:
        deadline = time.monotonic() + STARTUP
        while text not in (log := self.log(host).read_text()):
            if self.processes[host].poll() is not None or time.monotonic() > deadline:
                raise RunFailed(f"Dask did not start on host {host}:\n{log}")
            time.sleep(0.05)

    def worker(self, number: int) -> psutil.Process:
        """The worker's own process, which is a nanny's child if it has a nanny."""
        top = psutil.Process(self.processes[number].pid)
        for child in top.children():
            if "spawn_main" in " ".join(child.cmdline()):
                return child
        return top

    def signal(self, host: int, number: int) -> None:
        """Signal the host's Dask process, and its children."""
        self.processes[host].signal(number)

    def stop(self, host: int) -> None:
        if host in self.processes:
            self.signal(host, signal.SIGKILL)
            self.processes.pop(host).wait()

    @contextmanager
    def slowed(self, workers: Sequence[int], slowdown: float) -> Iterator[None]:
        """Meanwhile these workers run for one part in `slowdown` of the time.

        For the rest they are stopped, as a container at its processor quota is. They take turns,
        so that they do not compete for the processors when they run.
        """
        done = threading.Event()

        def throttle(worker: Child, first_stop: float) -> None:
            stop = first_stop
            while slowdown > 1 and not done.is_set():
                worker.signal(signal.SIGSTOP)
                done.wait(stop)
                worker.signal(signal.SIGCONT)
                resumed = time.monotonic()
                done.wait(TURN)
                stop = (time.monotonic() - resumed) * (slowdown - 1)

        with ThreadPoolExecutor(len(self.processes)) as threads:
            try:
                for place, host in enumerate(workers):
                    first_stop = TURN * slowdown * place / len(workers)
                    threads.submit(throttle, self.processes[host], first_stop)
                yield
            finally:
                done.set()


def environment(**extra: str) -> dict[str, str]:
    """For a process that imports what this one does, and has none of its Dask settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages are not compiled at each start
    return {**kept, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **extra}


@contextmanager
def dask_cluster(
    workers: int,
    network: ClosedNetwork | None = None,
    worker_options: Sequence[str] = (),
    common_options: Sequence[str] = (),
    *,
    private_disks: bool = False,
    forked: bool = False,
    preloaded: Sequence[str] = PRELOADED,
) -> Iterator[LabCluster]:
    """A running cluster of single-threaded workers.

    With `private_disks`, which need a network or root, each worker sees a folder of its own at the
    path `input`. `forked` workers start far sooner, but have no nannies and share one hash seed.
    They begin with the `preloaded` modules.
    """
    prefix = network.switch.prefix if network else []
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="coded-cluster-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        variables = environment(DASK_TEMPORARY_DIRECTORY=str(folder))
        if forked:
            variables |= NANNY_ENVIRONMENT | QUIET
        launcher = Launcher(folder, prefix, variables, preloaded if forked else ())
        stack.callback(launcher.close)
        cluster = LabCluster(
            folder, launcher, network, worker_options, common_options, private_disks, forked
        )
        cluster.start_scheduler()
        cluster.start_workers(range(1, workers + 1))
        yield cluster


def main() -> None:
    """The process that `LabCluster.on_client` starts."""
    from distributed import Client

    address, folder, call, answer = sys.argv[1:]
    os.chdir(folder)
    function = pickle.loads(Path(call).read_bytes())
    with Client(address, set_as_default=False) as client:
        try:
            result = function(client)
        except (InputError, RunFailed) as error:
            result = error
    Path(answer).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main()
