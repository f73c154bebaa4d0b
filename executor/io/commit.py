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
from typing import Protocol, TypeVar

from executor.errors import RunFailed
from executor.io.output import FolderState, OutputError, OutputFolder, PartSection
from executor.io.results import PartContent
from executor.io.staging import CommitTurn, Staged

T = TypeVar("T")

#: Given the disks that take part, finds the servers of any others that have an output by now.
LookAgain = Callable[[Collection[str | None]], Awaitable[Collection[str]]]
#: For each function, its sections in order.
DiskParts = dict[int, list[Staged]]

#: Seconds to wait for another job's commit to the same folder.
CLAIM_WAIT = 60.0
#: Seconds that a switch under way is given to finish when the job is interrupted.
GRACE = 5.0


class OnFolders(Protocol):
    async def __call__(
        self, step: Callable[..., T], args: Mapping[str, tuple[object, ...]], /
    ) -> dict[str, T]:
        """Call `step(folder, *args[server])` on all of these servers at once."""


async def commit(
    each: OnFolders, written: Mapping[str, Sequence[PartSection]], look_again: LookAgain
) -> None:
    """Publish what each server wrote. A server that only has an earlier output wrote nothing.

    After a loss, call it again with the sections as they now lie.
    """
    states = await _on(each, written, OutputFolder.open)
    leaders = _leaders(states, written)
    turn = f"{time.monotonic_ns():020d}"
    arguments = {leader: (turn, parts) for leader, parts in leaders.items()}
    prepared = await each(OutputFolder.prepare, arguments)
    parts: dict[str, PartContent] = {}
    for own in prepared.values():
        parts.update(own)
    await _claim(each, leaders, parts)

    found = await look_again({state.disk for state in states.values()})
    if more := {server: () for server in found if server not in written}:
        await _on(each, leaders, OutputFolder.withdraw)
        await commit(each, {**written, **more}, look_again)
    else:
        await _to_its_end(_switch(each, leaders))


async def _on(
    each: OnFolders, servers: Iterable[str], step: Callable[..., T], *args: object
) -> dict[str, T]:
    return await each(step, dict.fromkeys(servers, args))


def _leaders(
    states: Mapping[str, FolderState], written: Mapping[str, Sequence[PartSection]]
) -> dict[str, DiskParts]:
    """The one server that acts for each disk, with the parts on that disk."""
    sharers: dict[str | None, list[str]] = defaultdict(list)
    # One that wrote a part comes first and leads, as the job waits for its answers anyway.
    for server in sorted(states, key=lambda server: not written[server]):
        sharers[states[server].disk].append(server)

    leaders = {}
    for servers in sharers.values():
        # Reducers of one function that share a disk may each have written it: one copy will do.
        staged = {}
        for server in servers:
            for section in written[server]:
                staged[section] = states[server].sections[section]
        parts: DiskParts = {}
        for section in sorted(staged):
            parts.setdefault(section.function, []).append(staged[section])
        leaders[servers[0]] = parts
    return leaders


async def _claim(
    each: OnFolders, leaders: Collection[str], parts: Mapping[str, PartContent]
) -> None:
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


async def _switch(each: OnFolders, leaders: Collection[str]) -> None:
    if len(leaders) == 1:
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
