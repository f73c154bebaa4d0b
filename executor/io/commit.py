"""Commit a job's output. This runs on the client, which takes every disk through each step.

    prepare   join each part's sections
    claim     wait until no other job is committing to the folder, and write down what is to be done
    unseal    take the old `_SUCCESS` away; if the job ends here, it is put back
    begin     note that there is no way back
    swap      move the old parts out, and the new ones in
    seal      put the new `_SUCCESS` down

A step starts only when the one before has ended on every disk. So a `_SUCCESS` on any disk means
that all of them hold one job's whole output. A URL is one disk, which every worker shares.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from executor.errors import RunFailed
from executor.io.marker import Part
from executor.io.output import OutputError, OutputFolder, PartSection, View
from executor.io.staging import CommitTurn, Staged

T = TypeVar("T")

#: each(function, {server: args}) runs function(folder, *args) on those servers, all at once.
Each = Callable[[Callable[..., Any], Mapping[str, tuple[Any, ...]]], Awaitable[dict[str, Any]]]
#: Given the disks that take part, finds the servers of any others that have an output by now.
LookAgain = Callable[[Collection[str | None]], Awaitable[Collection[str]]]
#: For each function, its sections in order.
DiskParts = dict[int, list[Staged]]

#: Seconds to wait for another job's commit to the same folder.
CLAIM_WAIT = 60.0
#: Seconds that a switch under way is given to finish when the job is interrupted.
GRACE = 5.0


async def commit(
    each: Each, written: Mapping[str, Sequence[PartSection]], look_again: LookAgain
) -> None:
    """Publish what each server wrote. A server that only has an earlier output wrote nothing.

    After a loss, call it again with the sections as they now lie.
    """
    views = await _on(each, written, OutputFolder.open)
    disks = _disks(views, written)
    turn = f"{time.monotonic_ns():020d}"
    prepared = await each(OutputFolder.prepare, {s: (turn, parts) for s, parts in disks.items()})
    parts: dict[str, Part] = {}
    for own in prepared.values():
        parts.update(own)
    await _claim(each, disks, parts)
    found = await look_again({view.disk for view in views.values()})
    if more := {server: () for server in found if server not in written}:
        await _on(each, disks, OutputFolder.withdraw)
        await commit(each, {**written, **more}, look_again)
    else:
        await _to_its_end(_switch(each, disks))


async def _on(
    each: Each, servers: Iterable[str], step: Callable[..., T], *args: object
) -> dict[str, T]:
    return await each(step, dict.fromkeys(servers, args))


def _disks(
    views: Mapping[str, View], written: Mapping[str, Sequence[PartSection]]
) -> dict[str, DiskParts]:
    """The server that acts for each disk, and the parts there."""
    leaders: dict[str | None, str] = {}
    sections: dict[str, dict[PartSection, Staged]] = defaultdict(dict)
    # One that wrote a part leads, as the job waits for its answers.
    for server in sorted(views, key=lambda server: not written[server]):
        view = views[server]
        leader = leaders.setdefault(view.disk, server)
        # Reducers of one function that share a disk may each have written it: one copy will do.
        sections[leader].update({section: view.sections[section] for section in written[server]})
    disks: dict[str, DiskParts] = {leader: {} for leader in sections}
    for leader, own in sections.items():
        for section in sorted(own):
            disks[leader].setdefault(section.function, []).append(own[section])
    return disks


async def _claim(each: Each, leaders: Collection[str], parts: Mapping[str, Part]) -> None:
    deadline = time.monotonic() + CLAIM_WAIT
    while True:
        claims = await _on(each, leaders, OutputFolder.claim, parts, len(leaders) == 1)
        if all(claims.values()):
            return
        await _on(each, leaders, OutputFolder.withdraw)
        if time.monotonic() > deadline:
            raise OutputError(
                f"another job has been committing to the output folder for {CLAIM_WAIT:g} s; "
                "if none is running, delete the folder's _staging-* entries"
            )
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.25))  # so that one gets ahead


async def _switch(each: Each, leaders: Collection[str]) -> None:
    alone = len(leaders) == 1
    if alone:
        steps = [CommitTurn.finish]
    else:
        steps = [CommitTurn.unseal, CommitTurn.begin, CommitTurn.swap, CommitTurn.seal]
    try:
        for step in steps:
            await _on(each, leaders, OutputFolder.advance, step)
    except RunFailed as error:
        raise OutputError(
            f"{error}. This was during the commit: the folder holds the run that its _SUCCESS "
            "names, and no whole output if it has none"
        ) from None


async def _to_its_end(work: Awaitable[None]) -> None:
    """Wait for the work. If cancelled, by Ctrl-C for instance, let it finish first."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(task, GRACE)
        raise
