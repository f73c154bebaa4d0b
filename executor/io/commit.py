"""Commit a job's output. This runs on the client, which takes every disk through each step.

    prepare   join each part's sections; the new output is now safe
    claim     wait until no other job is committing to the folder
    unseal    take the old `_SUCCESS` away; if the job ends here, it is put back
    begin     note that there is no way back
    swap      move the old parts aside, and the new ones in
    seal      put the new `_SUCCESS` down

A step starts only when the one before has ended on every disk. So a `_SUCCESS` on any disk means
that all of them hold one job's whole output. The old parts are deleted when the folders close.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from executor.io.output import OutputError, OutputFolder, Writer

#: each(function, {server: args}) runs function(folder, *args) on those servers, all at once.
Each = Callable[[Callable[..., Any], Mapping[str, tuple[Any, ...]]], Awaitable[dict[str, Any]]]
#: (function, section). A part is its sections in order, which are all written on one disk.
PartSection = tuple[int, int]

#: Seconds to wait for another job's commit to the same folder.
CLAIM_WAIT = 60.0
#: Seconds that a switch under way is given to finish when the job is interrupted.
GRACE = 5.0


class _Disk(NamedTuple):
    """The server that acts for a disk, and the (section, writer) files of each part there."""

    leader: str
    parts: dict[int, list[tuple[int, str]]]


async def open_output(
    each: Each, writers: Sequence[str], others: Iterable[str] = ()
) -> dict[str, str]:
    """Get the writers ready. Those that share the folder are given the same name.

    The `others` only look for an earlier output, so that it is refused before the work is done.
    """
    if idle := [server for server in others if server not in writers]:
        await _on(each, idle, OutputFolder.check_unused)
    opened: dict[str, Writer] = await _on(each, writers, OutputFolder.open)
    return {server: writer.disk for server, writer in opened.items()}


async def commit(each: Each, written: Mapping[str, Sequence[PartSection]]) -> None:
    """Publish what each server wrote. Every live server is listed, even if it wrote nothing.

    After a loss, call it again with the sections as they now lie.
    """
    deadline = time.monotonic() + CLAIM_WAIT
    while True:
        writers = await _locate(each, written)
        disks = _disks(writers, written)
        await _prepare(each, disks, durable=any(w.has_output for w in writers.values()))
        leaders = [disk.leader for disk in disks]
        claims = await _on(each, leaders, OutputFolder.claim)
        # Before the claim, another job may have put its output on a disk that had none.
        if all(claims.values()) and not await _locate(each, written.keys() - writers.keys()):
            return await _to_its_end(_switch(each, disks))
        await _on(each, leaders, OutputFolder.withdraw)
        if time.monotonic() > deadline:
            raise OutputError(
                f"another job has been committing to the output folder for {CLAIM_WAIT:g} s; "
                "if none is running, delete the folder's _staging-* entries"
            )
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.25))  # so that one gets ahead


async def _on(each: Each, servers: Iterable[str], step: Callable[..., Any]) -> dict[str, Any]:
    calls = dict.fromkeys(servers, ())
    return await each(step, calls) if calls else {}


async def _locate(each: Each, servers: Iterable[str]) -> dict[str, Writer]:
    found = await _on(each, servers, OutputFolder.locate)
    return {server: writer for server, writer in found.items() if writer}


def _disks(
    writers: Mapping[str, Writer], written: Mapping[str, Sequence[PartSection]]
) -> list[_Disk]:
    disks: dict[str, _Disk] = {}
    # One that wrote a part leads, as the job waits for its answers; else one with write access.
    for server in sorted(
        writers, key=lambda server: (not written[server], not writers[server].name)
    ):
        disks.setdefault(writers[server].disk, _Disk(server, defaultdict(list)))
    for server, sections in written.items():
        if sections and server not in writers:
            raise OutputError(f"{server} has closed the output folder before the commit")
        for function, section in sections:
            writer = writers[server]
            disks[writer.disk].parts[function].append((section, writer.name))
    return list(disks.values())


async def _prepare(each: Each, disks: Sequence[_Disk], durable: bool) -> None:
    turn = f"{time.monotonic_ns():020d}"
    calls = {}
    for leader, parts in disks:
        # Reducers of one function that share a disk may each have written it: one copy will do.
        once = {function: sorted(dict(files).items()) for function, files in parts.items()}
        calls[leader] = (turn, once, durable)
    await each(OutputFolder.prepare, calls)


async def _switch(each: Each, disks: Sequence[_Disk]) -> None:
    functions = {disk.leader: (list(disk.parts),) for disk in disks}
    if len(disks) == 1:
        await each(OutputFolder.switch_alone, functions)
        return
    await _on(each, functions, OutputFolder.unseal)
    await _on(each, functions, OutputFolder.begin)
    await each(OutputFolder.swap, functions)
    await _on(each, functions, OutputFolder.seal)


async def _to_its_end(work: Coroutine[Any, Any, None]) -> None:
    """Wait for the work. If cancelled, by Ctrl-C for instance, let it finish first."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(task, GRACE)
        raise
