"""The parent of a cluster's processes, which clears up after a program that cannot.

It reads what to start from a pipe. When the pipe closes, because the program has finished or has
been killed, it kills all that it started, stopped or not, and removes the cluster's folder.
"""

import gc
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import msgspec
import psutil

from executor.errors import RunFailed
from executor.lab.network import enter, libc

CLONE_NEWNS = 0x20000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000


class Launch(msgspec.Struct):
    """Run `python -m module arguments`, in a process group of its own."""

    module: str
    arguments: Sequence[str]
    log: str
    #: The hash seed of a new interpreter. With None, a fork of the launcher calls `module.main`.
    seed: int | None
    #: The path of a network namespace to run in.
    namespace: str | None
    #: Folders that it sees in place of others, by the path at which it sees them.
    mounts: Mapping[str, str]


class Child:
    """A process that the launcher started. Its exit status is not kept."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        """None while it runs, as for `subprocess.Popen`."""
        return None if self._process and self._process.is_running() else 1

    def signal(self, number: int) -> None:
        """Signal it and its children."""
        if self.poll() is None:  # or its id may be another's by now
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses one that is dying
                os.killpg(self.pid, number)

    def wait(self) -> None:
        if self._process:
            self._process.wait()


class Launcher:
    """The launcher as the program sees it. Its forks share the modules that it has `preloaded`."""

    def __init__(
        self,
        folder: Path,
        prefix: Sequence[str],
        environment: Mapping[str, str],
        preloaded: Sequence[str],
    ) -> None:
        self._started: list[Child] = []
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__, str(folder), *preloaded],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, launch: Launch) -> Child:
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(msgspec.json.encode(launch) + b"\n")
            child = Child(int(self._process.stdout.readline()))
        except (BrokenPipeError, ValueError):
            raise RunFailed("the process that starts the workers has ended") from None
        self._started.append(child)
        return child

    def close(self) -> None:
        self._process.terminate()  # a fork of this program may hold the pipe open
        self._process.communicate()
        for child in self._started:  # in case the launcher itself was killed
            child.signal(signal.SIGKILL)


def _serve(folder: str, *preloaded: str) -> None:
    launcher = psutil.Process()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))
    try:
        for module in preloaded:
            import_module(module)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
        gc.freeze()  # or each fork's collector would copy every page
        for line in sys.stdin:
            if os.fork() == 0:
                _become(msgspec.json.decode(line, type=Launch))
                return
    finally:
        if os.getpid() == launcher.pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _clear_up(launcher.children(recursive=True), folder)


def _become(launch: Launch) -> None:
    """In a fork of the launcher, tell the program its id, and turn into what was asked for."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)
    with suppress(BrokenPipeError):  # the program has died, and the launcher will see to the rest
        os.write(1, b"%d\n" % os.getpid())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(launch.log, os.O_WRONLY | os.O_APPEND), stream)
    if launch.namespace:
        enter(launch.namespace)
    if launch.mounts:
        libc("unshare", CLONE_NEWNS)
        libc("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    for path, folder in launch.mounts.items():
        libc("mount", os.fsencode(folder), os.fsencode(path), None, MS_BIND, None)
    if launch.seed is not None:
        os.environ["PYTHONHASHSEED"] = str(launch.seed)
        os.execv(sys.executable, [sys.executable, "-m", launch.module, *launch.arguments])
    sys.argv[1:] = launch.arguments
    import_module(launch.module).main()


def _clear_up(processes: Sequence[psutil.Process], folder: str) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
