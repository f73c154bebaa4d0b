"""Start Dask workers as forks of one process that has imported Dask, in milliseconds each.

They share that process's hash seed, and have no nanny.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

import psutil

from examples.lab.network import CLONE_NEWNS, enter, libc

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
    "distributed.cli.dask_worker",
    "executor.jobs.sort",
    "executor.transports.multicast",
    "executor.exchange.attempt",
    "executor.exchange.compression",
    "executor.files.worker.node",
    "executor.files.worker.plugin",
)


class Fork:
    """The part of `subprocess.Popen` that a cluster needs. Its parent keeps the exit status."""

    def __init__(self, pid: int) -> None:
        self.pid, self._process = pid, psutil.Process(pid)

    def poll(self) -> int | None:
        return None if self._process.is_running() else 1

    def wait(self) -> None:
        self._process.wait()


class Forker:
    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self._parent = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=folder,
            env={**environment, **NANNY_ENVIRONMENT, **QUIET},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def worker(self, options: Sequence[str], log: Path, host: str | None, mounts: str) -> Fork:
        """Run `dask worker` in the network namespace `host`, after the shell command `mounts`."""
        assert self._parent.stdout
        print(json.dumps([options, str(log), host, mounts]), file=self._parent.stdin, flush=True)
        return Fork(int(self._parent.stdout.readline()))

    def close(self) -> None:
        self._parent.communicate()


def _serve() -> None:
    for module in PRELOADED:
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the workers
    gc.freeze()  # or each worker's collector would copy every page
    for line in sys.stdin:
        if pid := os.fork():
            os.setpgid(pid, pid)
            print(pid, flush=True)
        else:
            _become_worker(*json.loads(line))
    for orphan in psutil.Process().children():  # whoever asked for them has died
        orphan.kill()


def _become_worker(options: list[str], log: str, host: str | None, mounts: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if host:  # as `ip netns exec` does
        enter(Path("/run/netns", host))
        mounts = f"mount -t sysfs {host} /sys && {mounts or ':'}"
    if mounts:
        libc("unshare", CLONE_NEWNS)
        subprocess.run(f"mount --make-rslave / && {mounts}", shell=True, check=True)
    import_module("distributed.cli.dask_worker").main([*options, "--no-nanny"])  # never returns


if __name__ == "__main__":
    _serve()
