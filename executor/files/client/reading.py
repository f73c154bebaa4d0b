"""See to it that a run reads exactly one whole version of every file that anyone has."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

from design import InputError, Plan
from executor.errors import RunFailed, ServerLost
from executor.files.client.state import Run
from executor.io.compression import codec, unpacked_size
from executor.io.inputs import Source, in_one
from executor.io.listing import Listing
from executor.io.storage import FileInfo
from executor.planning.survey import (
    Findings,
    Holdings,
    Surveys,
    Unanswered,
    WorkerOrClient,
    among,
    by_path,
    check_contents,
    check_sizes,
    for_each_file,
    names,
)
from executor.planning.workers import Member, members
from executor.waiting import in_thread, together

#: Bytes of input up to which comparing all copies takes no time that anyone would notice.
SMALL_INPUT = 32_000_000


async def cut(run: Run, surveys: Surveys, plan: Plan, found: Mapping[str, Findings]) -> Source:
    """The batches of a given plan, from what these servers and the client have."""
    files = run.submission.files
    holdings = Holdings(files, {run.workers[server]: own for server, own in found.items()})
    try:
        await in_thread(holdings.sizes)
    except InputError:  # a worker outside the plan may have what these lack
        with suppress(RunFailed, InputError):
            holdings = await _of_all_workers(run, surveys)
        await in_thread(holdings.sizes)
    return await in_thread(files.cut, plan, [own.listing for own in holdings.findings.values()])


def held_by(run: Run, source: Source, server: str, found: Findings) -> Source:
    """What the server maps. Raises unless it has those files, in the expected sizes."""
    listed = in_one(found.listing)
    held = source.held_by(server, run.plan, {path: info.stamp for path, info in listed.items()})
    for batch, extents in held.batches.items():
        for extent in extents:
            if extent.name not in listed:
                raise InputError(
                    f"{run.name(server)} cannot read {extent.name}, which it must map in batch "
                    f"{batch}; `python -m executor files` lists what each server needs"
                )
            if (size := listed[extent.name].size) != extent.size:
                raise RunFailed(
                    f"replicas disagree: {extent.name} has {size} bytes on {run.name(server)}, "
                    f"and {extent.size} elsewhere"
                )
    return held


async def measured(run: Run, source: Source, found: Mapping[str, Findings]) -> Source:
    """The source, once a mapper of each compressed file has found what size it unpacks to."""
    if not any(codec(extent.name) for extent in source.extents()):
        return source
    listed = {server: in_one(own.listing) for server, own in found.items()}
    asked: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    load: Counter[str] = Counter()
    for number, extents in source.batches.items():
        mappers = [name for name in run.plan.batches[number].mappers if name in found]
        for extent in extents:
            holders = [name for name in mappers if extent.name in listed[name]]
            if codec(extent.name) and holders:  # one with no holder is refused when servers join
                server = min(holders, key=load.__getitem__)
                asked[server][extent.name] = listed[server][extent.name]
                load[server] += extent.size

    async def measure(server: str) -> dict[str, int]:
        try:
            return await for_each_file(
                run.client, run.workers[server], unpacked_size, asked[server]
            )
        except OSError:
            raise ServerLost(server, "could not be reached") from None

    return source.with_unpacked(in_one(await together(map(measure, asked))))


async def compare_copies(run: Run, source: Source, found: Mapping[str, Findings]) -> None:
    """Compare in full the copies of each file that is cut between batches.

    Within one batch there is no need: its mappers compare each block as they read it.
    """
    batches = Counter(extent.name for extent in source.extents())
    listings: dict[WorkerOrClient, Listing] = {
        run.workers[s]: own.listing for s, own in found.items()
    }
    if source.size <= SMALL_INPUT:
        listings = {None: run.submission.files.here, **listings}
        paths = set(batches)
    else:
        paths = {path for path, count in batches.items() if count > 1}
    if not paths:
        return
    copies = {path: held for path, held in by_path(listings).items() if path in paths}
    check_sizes(copies)
    try:
        await check_contents(run.client, copies, run.submission.settings.dead_after)
    except Unanswered as error:
        server = next(server for server in found if run.workers[server] == error.worker)
        raise ServerLost(server, "could not be reached") from None


async def check_nothing_left_out(run: Run, surveys: Surveys, source: Source) -> None:
    """Raise if any worker, in the plan or not, has a file that the batches lack."""
    holdings = await _of_all_workers(run, surveys)
    dealt = {extent.name for extent in source.extents()}
    for path, size in (await in_thread(holdings.sizes)).items():
        if size and path not in dealt:
            raise InputError(
                f"{path} is only on {names(holdings.copies[path])}, and the plan needs it "
                "elsewhere; `python -m executor files` lists what each server needs"
            )


async def _of_all_workers(run: Run, surveys: Surveys) -> Holdings:
    failures: list[InputError] = []

    async def survey(worker: Member) -> Findings:
        """A worker that the plan does not need may lack this package, or a URL's."""
        try:
            return await surveys(worker)
        except InputError as error:
            failures.append(error)
            raise OSError from None

    workers = list(dict.fromkeys([*run.workers.values(), *await members(run.client)]))
    submission = run.submission
    try:
        return await among(workers, submission.files, survey, submission.settings.dead_after)
    except RunFailed as error:
        raise RunFailed(f"{error}; {failures[0]}" if failures else str(error)) from None
