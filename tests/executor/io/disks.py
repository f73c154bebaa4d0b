"""Workers' output folders in one process, with a hook before every change to a store."""

import asyncio
import os
import secrets
from contextlib import contextmanager

import fsspec
import pytest

from executor.io.commit import commit
from executor.io.output import OutputFolder, PartSection
from executor.io.results import part_name
from executor.io.stores import DiskStore, store_at

#: The folder that each server sees. Servers a and b reduce; c is idle, and once reduced.
LAYOUTS = {
    "shared": {"a": "x", "b": "x", "c": "x"},
    "private": {"a": "x", "b": "y", "c": "z"},
    "mixed": {"a": "x", "b": "y", "c": "x"},
    "bucket": {"a": "bucket", "b": "bucket", "c": "bucket"},
}
EARLIER = {"a": [0], "b": [1], "c": [2]}
LATER = {"a": [1], "b": [0], "c": []}


class Killed(BaseException):
    """Unwinds a process that has died. No handler of the product's catches it."""


class Bucket(fsspec.AbstractFileSystem):
    """As little as an object store has: whole objects, and no rename. They lie on the disk."""

    protocol = "bucket"
    root_marker = "/"

    def ls(self, path, detail=True):
        entries = []
        for entry in os.scandir(path):
            if entry.is_file():
                entries.append({"name": entry.path, "type": "file", "size": entry.stat().st_size})
            elif os.listdir(entry):
                entries.append({"name": entry.path, "type": "directory", "size": 0})
        return entries

    def open(self, path, mode="rb", **options):
        if mode == "wb":
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, mode)

    def cp_file(self, source, target):
        with open(source, "rb") as file:
            content = file.read()
        with self.open(target, "wb") as file:
            file.write(content)

    def rm_file(self, path):
        os.remove(path)

    def rmdir(self, path):
        os.rmdir(path)


fsspec.register_implementation("bucket", Bucket)


class Job:
    """A job whose parts each hold its label."""

    def __init__(self, root, layout, label, overwrite=True):
        run = secrets.token_hex(4)
        self.label, self.acting = label, None
        self.folders = {}
        for server, disk in layout.items():
            store = store_at(f"bucket://{root}/{disk}" if disk == "bucket" else root / disk)
            self.folders[server] = OutputFolder(store, overwrite, run)
        self.written = {}
        self.before_call = lambda: None

    async def each(self, step, calls):
        answers = {}
        for server, args in calls.items():
            await asyncio.sleep(0)
            self.before_call()
            self.acting = server
            answers[server] = step(self.folders[server], *args)
        return answers

    async def look(self, disks):
        states = await self.each(OutputFolder.look, dict.fromkeys(self.idle(), ()))
        return [name for name, state in states.items() if state.is_used and state.disk not in disks]

    def idle(self):
        return [server for server in self.folders if server not in self.written]

    async def write(self, functions):
        names = [part_name(f) for own in functions.values() for f in own]
        writers = [server for server in functions if functions[server]]
        await self.each(OutputFolder.open, dict.fromkeys(writers, (names,)))
        for server in writers:
            for function in functions[server]:
                with self.folders[server].part(function) as file:
                    file.write(self.label.encode())
                self.written.setdefault(server, []).append(PartSection(function, 0))
        await self.look(())

    async def commit(self):
        await commit(self.each, self.written, self.look)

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
        """The lock is dropped or runs out, and that is all. Returns what the server wrote."""
        folder = self.folders.pop(server)
        if folder._release:
            folder._release()
        if folder._writer and folder.store.is_global:
            folder.store.write(folder._staging.lock(folder._writer), b"0")
        return [function for function, _ in self.written.pop(server, ())]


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
        changes = [(os, "rename"), (os, "replace"), (os, "unlink"), (DiskStore, "writing")]
        for owner, name in (*changes, (Bucket, "cp_file"), (Bucket, "rm_file")):
            patch.setattr(owner, name, hooked(getattr(owner, name)))
        yield


def parts(root, disks):
    """The (name, label) of every published part."""
    folders = {root / disk for disk in disks}
    return sorted((p.name, p.read_text()) for folder in folders for p in folder.glob("part-*"))


def whole(label):
    return [(f"part-{f:05}", label) for f in range(3 if label == "old" else 2)]


def sealed(root, disks):
    return {disk for disk in disks if os.path.exists(f"{root}/{disk}/_SUCCESS")}


def staging(root):
    return list(root.glob("*/_staging-*"))
