"""Workers' output folders in one process, with a hook before every change to a disk."""

import asyncio
import os
import secrets
from contextlib import contextmanager

import pytest

from executor.io.commit import commit, open_output
from executor.io.output import OutputFolder

#: The folder that each server sees. Servers a and b reduce; c is idle, and once reduced.
LAYOUTS = {
    "shared": {"a": "x", "b": "x", "c": "x"},
    "private": {"a": "x", "b": "y", "c": "z"},
    "mixed": {"a": "x", "b": "y", "c": "x"},
}
EARLIER = {"a": [0], "b": [1], "c": [2]}
LATER = {"a": [1], "b": [0], "c": []}


class Killed(BaseException):
    """Unwinds a process that has died. No handler of the product's catches it."""


class Job:
    """A job whose parts each hold its label."""

    def __init__(self, root, layout, label, overwrite=True):
        run = secrets.token_hex(4)
        self.label, self.acting = label, None
        self.folders = {s: OutputFolder(root / d, overwrite, run) for s, d in layout.items()}
        self.written = {server: [] for server in layout}
        self.before_call = lambda: None

    async def each(self, step, calls):
        answers = {}
        for server, args in calls.items():
            await asyncio.sleep(0)
            self.before_call()
            self.acting = server
            answers[server] = step(self.folders[server], *args)
        return answers

    async def write(self, functions):
        writers = [server for server in functions if functions[server]]
        await open_output(self.each, writers, self.folders)
        for server in writers:
            for function in functions[server]:
                with self.folders[server].part(function) as file:
                    file.write(self.label.encode())
                self.written[server].append((function, 0))

    async def commit(self):
        await commit(self.each, self.written)

    async def run(self, functions):
        try:
            await self.write(functions)
            await self.commit()
        finally:
            self.close()

    def close(self, everyones=True):
        for server, folder in self.folders.items():
            self.acting = server
            folder.close(everyones=everyones)

    def kill(self, server):
        """As the system does, drop the lock and nothing else. Returns what the server wrote."""
        if lock := self.folders.pop(server)._lock:
            lock.release()
        return [function for function, _ in self.written.pop(server)]


def finish(work):
    """Run a coroutine that never really waits, even from within another."""
    running = asyncio.events._get_running_loop()
    asyncio.events._set_running_loop(None)
    try:
        return asyncio.run(work)
    finally:
        asyncio.events._set_running_loop(running)


@contextmanager
def before_each_change(hook):
    """The hook's own changes are not hooked."""
    inside = False

    def hooked(change):
        def call(*args, **kwargs):
            nonlocal inside
            if not inside and "dir_fd" not in kwargs:  # not for each file of a discarded tree
                inside = True
                try:
                    hook()
                finally:
                    inside = False
            return change(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "utime"):  # `touch` starts with utime
            patch.setattr(os, name, hooked(getattr(os, name)))
        yield


def parts(root, disks):
    """The (name, label) of every published part."""
    found = []
    for folder in {f"{root}/{disk}" for disk in disks}:
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            if name.startswith("part-"):
                found.append((name, label_of(f"{folder}/{name}")))
    return sorted(found)


def label_of(path):
    with open(path, "rb", buffering=0) as file:
        return file.read().decode()


def whole(label):
    return [(f"part-{f:05}", label) for f in range(3 if label == "old" else 2)]


def sealed(root, disks):
    return {disk for disk in disks if os.path.exists(f"{root}/{disk}/_SUCCESS")}


def staging(root):
    return list(root.glob("*/_staging-*"))
