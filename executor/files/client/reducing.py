"""Reduce every function, and commit the output.

Workers may each have a disk of their own, so one output folder can be several. The commit must
also remove an earlier output from a disk that no reducer writes to, so every worker looks for one.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from executor.errors import RunFailed, ServerLost
from executor.exchange.protocol import Function, KeyRange, as_key_range
from executor.files.client.state import Run, TaskFuture, fetch, finished
from executor.files.client.supervisor import Stragglers
from executor.files.protocol import OnFolder, Reduce
from executor.io import commit
from executor.io.output import FolderState, OutputError, OutputFolder, PartSection
from executor.io.results import part_name
from executor.jobs.values import JobValue
from executor.waiting import together, within

MOST_TASKS = 4  # in which one server writes its parts
LAST_LOOK = 0.25  # seconds that the commit waits for a worker that had no output


class _ReduceTask(NamedTuple):
    server: str
    wave: int
    functions: tuple[Function, ...]

    def order(self) -> tuple[KeyRange, str, int]:
        """Where its results go among the others. A task that returns results has one function."""
        return as_key_range(self.functions[0]), self.server, self.wave


class Reduces:
    """A function's reduce lasts through later attempts, for as long as its server does."""

    def __init__(self, run: Run, stragglers: Stragglers) -> None:
        #: The functions that each server is to write or return.
        self.writers: dict[str, list[Function]] = {}
        self._used: set[str] = set()  # the workers whose disks have an earlier output
        self._run = run
        self._stragglers = stragglers
        #: Each reduce that has begun, and what waits for its results.
        self._begun: dict[_ReduceTask, asyncio.Task[list[JobValue]]] = {}

    async def open(self) -> None:
        """Open the output on the reducers, and choose who writes each function."""
        run = self._run
        if folder := run.submission.folder:
            reducers = [server.name for server in run.plan.servers if server.reduces]
            names = {part_name(as_key_range(function).function) for function in run.functions}
            states = await run.on_folders(OutputFolder.open, dict.fromkeys(reducers, (names,)))
            self._note(states)
            writers = {run.name(server): state.writer for server, state in states.items()}
            if folder.store.is_global:
                await asyncio.to_thread(folder.check_seen, writers)
            else:
                others = [name for name in run.needed_for_commit if name not in reducers]
                self._note(await run.on_folders(OutputFolder.look, dict.fromkeys(others, ())))
        self.writers = self._choose_writers()
        for task in list(self._begun):
            if task.server not in run.servers:
                self._begun.pop(task).cancel()
        self._find_old_output()

    async def look_at(self, name: str) -> None:
        """Find out if a worker that writes nothing has an earlier output on a disk of its own."""
        folder = self._run.submission.folder
        if folder and not folder.store.is_global:
            self._note({name: await self._run.ask(name, OnFolder(OutputFolder.look, ()))})
            self._find_old_output()

    def _note(self, states: Mapping[str, FolderState]) -> None:
        self._run.disks.update({name: state.disk for name, state in states.items() if state.disk})
        self._used.update(name for name, state in states.items() if state.is_used)

    def _find_old_output(self) -> None:
        written = {self._run.disks.get(server) for server in self.writers}
        apart = {name for name in self._used if self._run.disks.get(name) not in written}
        self._run.with_old_output.update(apart.intersection(self._run.leases))

    async def _look_again(self, disks: Collection[str | None]) -> Collection[str]:
        """Another job may have left its output on a disk that had none when this one began."""

        async def briefly(name: str) -> None:
            with suppress(ServerLost, TimeoutError):
                await within(LAST_LOOK, self.look_at(name))

        run = self._run
        await together(briefly(name) for name in run.leases if run.disks.get(name) not in disks)
        return run.with_old_output.intersection(run.needed_for_commit)

    def _choose_writers(self) -> dict[str, list[Function]]:
        """Of a function's reducers, one on each disk."""
        run = self._run
        writers: dict[str, list[Function]] = defaultdict(list)
        for function, reducers in zip(run.functions, run.plan.reducers, strict=True):
            by_disk = defaultdict(list)
            for name in reducers:
                by_disk[run.disks.get(name)].append(name)
            for able in by_disk.values():
                kept = [name for name in able if function in self.writers.get(name, ())]
                least_busy = min(kept or able, key=lambda name: len(writers[name]))
                writers[least_busy].append(function)
        return {server: functions for server, functions in writers.items() if functions}

    async def run(self, attempt: int, wave: int) -> None:
        """Begin those reduces of the wave that no earlier attempt has, and wait for all."""
        run = self._run
        new = self._new_tasks(wave)
        pinned = []
        for number, task in enumerate(new):
            request = Reduce(task.functions, wave)
            pinned.append(run.task(task.server, request, number, wave, attempt))
        for task, future in zip(new, run.submit(pinned).values(), strict=True):
            self._begun[task] = asyncio.create_task(self._follow(task, future))
            self._begun[task].add_done_callback(partial(_release_future, future))
        of_wave = [following for task, following in self._begun.items() if task.wave == wave]
        await together(map(asyncio.shield, of_wave))

    def _new_tasks(self, wave: int) -> list[_ReduceTask]:
        begun: dict[str, set[Function]] = defaultdict(set)
        for task in self._begun:
            if task.wave == wave:
                begun[task.server].update(task.functions)
        tasks = []
        for server, functions in self.writers.items():
            left = tuple(function for function in functions if function not in begun[server])
            count = len(left)
            if self._run.submission.folder:
                count = min(count, self._run.workers[server].threads, MOST_TASKS)
            tasks += [_ReduceTask(server, wave, left[start::count]) for start in range(count)]
        return tasks

    async def _follow(self, task: _ReduceTask, future: TaskFuture) -> list[JobValue]:
        """Wait for the task, and fetch its results."""
        run = self._run
        self._stragglers.started("reduce", task.server, hash(task), run.stats.now())
        try:
            await finished(future)
        except OutputError as error:
            raise RunFailed(f"{run.name(task.server)}: {error}") from None
        self._stragglers.finished("reduce", task.server, hash(task), run.stats.now())
        results: list[JobValue] = []
        if not run.submission.folder:
            results = pickle.loads(await fetch(future, task.server))
        done_before = [following for following in self._begun.values() if following.done()]
        run.progress("reduce", len(done_before) + 1, len(self._begun))
        return results

    async def commit(self) -> None:
        run = self._run
        if not run.submission.folder:
            return
        written = {}
        for server in run.needed_for_commit:
            if server in self.writers or server in run.with_old_output:
                key_ranges = map(as_key_range, self.writers.get(server, ()))
                written[server] = [PartSection(one.function, one.number) for one in key_ranges]
        await commit.commit(run.on_folders, written, self._look_again)

    def results(self) -> list[JobValue] | None:
        """The results in the order of their functions, unless they went to a folder."""
        if self._run.submission.folder:
            return None
        results = []
        for task in sorted(self._begun, key=_ReduceTask.order):
            if task.functions[0] in self.writers.get(task.server, ()):
                results += self._begun[task].result()
        return results

    def release(self) -> None:
        """Forget every reduce, so that a later attempt does them all again."""
        self.writers = {}
        while self._begun:
            _, following = self._begun.popitem()
            following.cancel()


def _release_future(future: TaskFuture, following: asyncio.Task[list[JobValue]]) -> None:
    future.release()
    if not following.cancelled():
        following.exception()  # an attempt raises it if it matters, so asyncio need not log it
