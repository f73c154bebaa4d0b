"""Cut the input into batches and rounds, by what the workers have of it.

A run must read exactly one whole version of every file that anyone has. The checks at the end of
this module see to that.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf

from msgspec.structs import replace

from design import InputError, Plan
from design.planner.costs import SMALLEST_VALUE, WINDOW, JobSizes, rounds_to_fit
from executor.errors import RunFailed, ServerLost
from executor.files.client.state import Run
from executor.files.protocol import SECOND_WAVE, WorkDivision
from executor.io.compression import codec, unpacked_size
from executor.io.inputs import Source, in_one
from executor.io.listing import Listing
from executor.io.ranges import length
from executor.io.readers import TextReader
from executor.io.storage import FileInfo
from executor.jobs import shipping
from executor.planning.survey import (
    FileHolders,
    SurveyReply,
    Unanswered,
    by_path,
    check_contents,
    check_sizes,
    for_each_file,
    gather_file_holders,
    versions,
    with_client,
    worker_names,
)
from executor.planning.workers import WorkerInfo, list_workers
from executor.waiting import in_thread, together

#: Split into Python's words or fields, a block of text takes about this many times its size.
TEXT_GROWTH = 12
#: Bytes of input up to which comparing all copies takes no time that anyone would notice.
MOST_COMPARED = 32_000_000


@dataclass(frozen=True)
class RunSpec:
    """What the survey of the workers settles for the whole run."""

    source: Source
    division: WorkDivision
    #: The most rounds that may be under way at once, for lack of memory.
    backlog: int
    #: The user's modules that some worker lacks, and the job packed with them.
    modules: Sequence[str]
    job: bytes
    mtu: int


async def make_run_spec(run: Run) -> RunSpec:
    job = run.submission.job
    found = await _survey_essential(run)
    # A recovery plan lacks the first plan's scheme, which says if batches are whole files.
    plan = replace(run.plan, scheme=run.assignment.plan.scheme)
    if plan.sums and not job.code._can_combine():
        raise InputError("this plan sends sums of values, so the job needs a combiner")
    source = run.assignment.source or await _cut(run, plan, found)
    source = await _with_unpacked_sizes(run, source, found)
    missing: set[str] = set()
    for reply in found.values():
        missing.update(reply.missing_modules)
    modules = sorted(missing)
    packed = await in_thread(shipping.pack, job, modules)

    run.can_cut = job.code._can_cut() and not plan.sums
    budget = min(reply.budget for reply in found.values())
    sizes = _sizes(plan, source)
    rounds = run.settings.rounds or _rounds(run, source, sizes, budget)
    jobs = [batch.job for batch in plan.batches]
    if plan.sums:  # each round would send a whole sum again
        division = WorkDivision(plan.functions, jobs, sums=True, rounds=1, blocks=rounds)
    else:
        waves = 2 if _two_waves_pay(run, sizes, rounds, budget) else 1
        division = WorkDivision(plan.functions, jobs, sums=False, rounds=rounds, waves=waves)
    backlog = max(WINDOW, int(budget / max(sizes.busiest / rounds, 1)))
    mtu = min(reply.mtu for reply in found.values())
    return RunSpec(source, division, backlog, modules, packed, mtu)


# What the workers have


async def survey(run: Run, server: str) -> SurveyReply:
    """What the server has. Raises unless its packages are in the client's versions."""
    try:
        found = await run.surveys(run.workers[server])
    except OSError:
        raise ServerLost(server, "could not be reached") from None
    for package, version in versions().items():
        if (theirs := found.versions[package]) != version:
            raise InputError(f"{run.name(server)} has {package} {theirs}; the client has {version}")
    return found


async def _survey_essential(run: Run) -> dict[str, SurveyReply]:
    found = await together(survey(run, server) for server in run.essential)
    return dict(zip(run.essential, found, strict=True))


async def _survey_all_workers(run: Run) -> FileHolders:
    failures: list[InputError] = []

    async def ask(worker: WorkerInfo) -> SurveyReply:
        """A worker that the plan does not need may lack this package, or a URL's."""
        try:
            return await run.surveys(worker)
        except InputError as error:
            failures.append(error)
            raise OSError from None

    workers = list(dict.fromkeys([*run.workers.values(), *await list_workers(run.client)]))
    try:
        return await gather_file_holders(
            workers, run.submission.files, ask, run.settings.dead_after
        )
    except RunFailed as error:
        raise RunFailed(f"{error}; {failures[0]}" if failures else str(error)) from None


# Batches


async def _cut(run: Run, plan: Plan, found: Mapping[str, SurveyReply]) -> Source:
    """The batches of a given plan, from what these servers and the client have."""
    files = run.submission.files
    file_holders = FileHolders(files, {run.workers[server]: own for server, own in found.items()})
    try:
        await in_thread(file_holders.sizes)
    except InputError:  # a worker outside the plan may have what these lack
        with suppress(RunFailed, InputError):
            file_holders = await _survey_all_workers(run)
        await in_thread(file_holders.sizes)
    return await in_thread(files.cut, plan, [own.listing for own in file_holders.replies.values()])


async def _with_unpacked_sizes(
    run: Run, source: Source, found: Mapping[str, SurveyReply]
) -> Source:
    """The source, once a mapper of each compressed file has found what size it unpacks to."""
    if not any(codec(file_range.name) for file_range in source.ranges()):
        return source
    listed = {server: in_one(own.listing) for server, own in found.items()}
    asked: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    load: Counter[str] = Counter()
    for number, ranges in source.batches.items():
        mappers = [name for name in run.plan.batches[number].mappers if name in found]
        for file_range in ranges:
            holders = [name for name in mappers if file_range.name in listed[name]]
            # One with no holder is refused when servers join.
            if codec(file_range.name) and holders:
                server = min(holders, key=load.__getitem__)
                asked[server][file_range.name] = listed[server][file_range.name]
                load[server] += file_range.size

    async def measure(server: str) -> dict[str, int]:
        worker = run.workers[server]
        try:
            return await for_each_file(run.client, worker, unpacked_size, asked[server])
        except OSError:
            raise ServerLost(server, "could not be reached") from None

    return source.with_unpacked(in_one(await together(map(measure, asked))))


# Rounds and waves. `budget` is the bytes that the smallest worker can spare.


def _sizes(plan: Plan, source: Source) -> JobSizes:
    size = source.unpacked_size
    lengths = {number: length(ranges) for number, ranges in source.batches.items()}
    mapped = [sum(map(lengths.__getitem__, batches)) for batches in plan.mapped.values()]
    bundles = {(message.sender, message.receivers) for message in plan.messages}
    pairs: set[tuple[str, str]] = set()
    for sender, receivers in bundles:
        pairs.update((sender, receiver) for receiver in receivers)
    return JobSizes(
        size,
        busiest=max(mapped),
        batches=len(plan.batches),
        functions=plan.functions,
        pairs=len(pairs),
        bundle=float(plan.load) * size / len(bundles) if bundles else inf,
    )


def _rounds(run: Run, source: Source, sizes: JobSizes, budget: int) -> int:
    """As many as the planner chose, or the usual number; and more if memory is short."""
    prediction = run.assignment.prediction
    # The planner has seen only the sizes of files as they are stored.
    planned = prediction.rounds if prediction and source.size == source.unpacked_size else None
    to_hold = rounds_to_fit(sizes.busiest, budget)
    growth = TEXT_GROWTH if isinstance(source.reader, TextReader) else 1
    largest_batch = max(map(length, source.batches.values()))
    to_map = ceil(largest_batch * growth / budget)
    return max(planned or sizes.usual_rounds(), to_hold, to_map)


def _two_waves_pay(run: Run, sizes: JobSizes, rounds: int, budget: int) -> bool:
    """Whether to reduce most keys while the rest travel: see `protocol.WorkDivision`."""
    prediction = run.assignment.prediction
    is_network_bound = prediction is None or prediction.waits_for_network
    waits_for_network = bool(run.plan.messages) and is_network_bound
    knows_where_to_cut = run.can_cut and run.submission.job.code.sample_bytes > 0
    value = min(sizes.size / (sizes.batches * sizes.functions), sizes.bundle)
    is_large = rounds > 1 and SECOND_WAVE * value / rounds >= SMALLEST_VALUE
    fits = SECOND_WAVE * sizes.busiest < budget / 2  # the second wave waits in memory
    return waits_for_network and knows_where_to_cut and is_large and fits


def mapped_shares(plan: Plan) -> dict[str, float]:
    """The share of the input that each server maps."""
    shares: dict[str, float] = defaultdict(float)
    for batch in plan.batches:
        for name in batch.mappers:
            shares[name] += float(batch.share) / plan.jobs
    return shares


# One whole version of every file


async def held_by(run: Run, source: Source, server: str) -> Source:
    """What the server maps. Raises unless it has those files, in the expected sizes."""
    listed = in_one((await survey(run, server)).listing)
    held = source.held_by(server, run.plan, {path: info.stamp for path, info in listed.items()})
    for batch, ranges in held.batches.items():
        for file_range in ranges:
            if file_range.name not in listed:
                raise InputError(
                    f"{run.name(server)} cannot read {file_range.name}, which it must map in batch "
                    f"{batch}; `python -m executor files` lists what each server needs"
                )
            if (size := listed[file_range.name].size) != file_range.size:
                raise RunFailed(
                    f"replicas disagree: {file_range.name} has {size} bytes on {run.name(server)}, "
                    f"and {file_range.size} elsewhere"
                )
    return held


async def compare_copies(run: Run, source: Source) -> None:
    """Compare in full the essential servers' copies of each file that is cut between batches.

    Within one batch there is no need: its mappers compare each block as they read it.
    """
    found = await _survey_essential(run)
    here: Listing = []
    batches = Counter(file_range.name for file_range in source.ranges())
    if source.size <= MOST_COMPARED:
        here = run.submission.files.here
        paths = set(batches)
    else:
        paths = {path for path, count in batches.items() if count > 1}
    if not paths:
        return
    of_workers = by_path({run.workers[server]: own for server, own in found.items()})
    copies = {path: held for path, held in with_client(here, of_workers).items() if path in paths}
    check_sizes(copies)
    try:
        await check_contents(run.client, copies, run.settings.dead_after)
    except Unanswered as error:
        server = next(server for server in found if run.workers[server] == error.worker)
        raise ServerLost(server, "could not be reached") from None


async def check_nothing_left_out(run: Run, source: Source) -> None:
    """Raise if any worker, in the plan or not, has a file that the batches lack."""
    if run.assignment.source is not None:  # the planner has asked every worker
        return
    file_holders = await _survey_all_workers(run)
    dealt = {file_range.name for file_range in source.ranges()}
    for path, size in (await in_thread(file_holders.sizes)).items():
        if size and path not in dealt:
            raise InputError(
                f"{path} is only on {worker_names(file_holders.copies[path])}, and the plan needs "
                "it elsewhere; `python -m executor files` lists what each server needs"
            )
