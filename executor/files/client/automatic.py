"""With no plan options: find the files, measure the cluster, try the job, and ask the planner."""

import time
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

from distributed import Client
from xxhash import xxh3_64_hexdigest

from design import InputError, Plan
from design.errors import notice
from design.planner import File, Workload
from executor.errors import RunFailed, ServerLost
from executor.files import protocol
from executor.files.client.state import Submission
from executor.io.inputs import Source
from executor.io.ranges import split, whole_files
from executor.jobs import shipping
from executor.planning.assignment import Assignment, MeasuredCluster, describe, speed_alone
from executor.planning.estimates import JobCosts, rounded
from executor.planning.measuring import keep_costs
from executor.planning.survey import FileHolders, Surveys, gather_file_holders
from executor.planning.workers import WorkerInfo, call, short_of_memory, wait_for_workers
from executor.waiting import in_thread, within

#: Bytes of input that cross a slow network in the time that measuring it takes.
SMALL_INPUT = 2_000_000
TRIAL = 0.05  # seconds for the largest sample on which a job is tried
TOO_SLOW = 3.0  # seconds after which the job is taken to be too slow to map twice
MOST_FILES = 16  # that a trial reads from


async def plan_files(client: Client, submission: Submission, surveys: Surveys) -> Assignment:
    file_holders = await find_file_holders(client, submission, surveys)
    files = await in_thread(planner_files, file_holders)
    if not submission.job.code._ordered:  # files that are held alike can then share a batch
        files = tuple(sorted(files, key=lambda file: (file.remote, file.holders)))
    workload = Workload(files)
    is_large = workload.size > SMALL_INPUT

    began = time.perf_counter()
    found = await describe(
        client, submission.settings, file_holders.running, network_matters=is_large
    )
    tried = None
    lost_in_trial = None
    if is_large:
        try:
            tried = await with_costs(client, submission.job, file_holders, found, workload)
        except ServerLost as loss:
            lost_in_trial = loss.server
    measuring = time.perf_counter() - began

    if tried:
        chosen = await in_thread(found.ask_planner, tried)
    else:
        reason = "the job's costs are not known" if is_large else "the input is small"
        chosen = await in_thread(found.spread_plainly, workload, reason)
    notice(f"chose {chosen.why}")
    source = await in_thread(_source, chosen.plan, files, file_holders)
    return replace(
        chosen,
        source=source,
        fallback_mappers=await in_thread(_fallback_mappers, chosen.plan, source, file_holders),
        predicted_seconds=measuring + (chosen.predicted_seconds or 0),
        lost_in_trial=lost_in_trial,
    )


async def find_file_holders(
    client: Client, submission: Submission, surveys: Surveys
) -> FileHolders:
    running, paused = await wait_for_workers(client, 1)
    return await gather_file_holders(
        [*running, *paused], submission.files, surveys, submission.settings.dead_after
    )


def planner_files(file_holders: FileHolders) -> tuple[File, ...]:
    """The input as the planner sees it."""
    return tuple(
        _file(file_holders, path, size) for path, size in file_holders.sizes().items() if size
    )


def _file(file_holders: FileHolders, path: str, size: int) -> File:
    copies = file_holders.copies.get(path)
    if not copies:
        raise InputError(
            f"no worker holds {path}: the client finds it, but none of the "
            f"{len(file_holders.replies)} workers has a file at that path. Copy it to one of them"
        )
    readers = [worker for worker in copies if not worker.paused]
    if not readers:
        raise RunFailed(f"{short_of_memory(list(copies))}, and no other worker holds {path}")
    holders = [worker for worker in readers if copies[worker].own_disk]
    return File(
        path,
        size,
        holders=tuple(worker.name for worker in holders or readers),
        remote=not holders,
        splittable=file_holders.input.reader.splittable(path),
    )


async def with_costs(
    client: Client,
    job: shipping.Job,
    file_holders: FileHolders,
    found: MeasuredCluster,
    workload: Workload,
) -> Workload | None:
    """The workload with the job's own speeds, from a trial on the fastest worker that has input.

    None if the trial fails or takes too long. Raises ServerLost if that worker is lost meanwhile:
    the job may have killed it.
    """
    holders = set().union(*(file.holders for file in workload.files))
    candidates = [node for node in found.cluster.servers if node.name in holders]
    if not candidates:
        return None
    fastest = max(candidates, key=lambda node: node.speed or 0)
    worker = found.workers[fastest.name]

    packed = shipping.pack(job, file_holders.replies[worker].missing_modules)
    sizes = [(file.name, file.size) for file in workload.files]
    key = xxh3_64_hexdigest(packed + ascii(sizes).encode())
    costs = found.measurement.jobs.get(key)
    if costs is None:
        own = [file for file in workload.files if worker.name in file.holders]
        some = own[:: len(own) // MOST_FILES + 1]
        ranges = whole_files({file.name: file.size for file in some})
        request = protocol.TryJob(
            packed, file_holders.input.reader, ranges, len(found.workers), TRIAL
        )
        costs = await _try(client, worker, request)
        if costs is None:
            return None
        await keep_costs(client, key, costs)

    # The trial counts processor time, of which a worker under a quota gets less than all.
    benchmark_speed = None
    if fastest.cores:
        benchmark_speed = speed_alone(found.cluster, fastest.name)
    elif processor := found.measurement.processors.get(worker.address):
        benchmark_speed = processor.speeds.alone
    if not benchmark_speed:
        return None
    return Workload(
        workload.files,
        value_ratio=float(f"{costs.value_ratio:.2g}"),
        map_ratio=rounded(costs.map_speed) / benchmark_speed,
        reduce_ratio=rounded(costs.reduce_speed) / benchmark_speed,
    )


async def _try(client: Client, worker: WorkerInfo, request: protocol.TryJob) -> JobCosts | None:
    try:
        return await within(TOO_SLOW, call(client, worker, protocol.answer, "", request))
    except TimeoutError:
        return None
    except OSError:
        raise ServerLost(worker.name, "was lost while it tried the job") from None


def _source(plan: Plan, files: Sequence[File], file_holders: FileHolders) -> Source:
    """The planner's batches are consecutive stretches of the files as it was given them."""
    ends = accumulate((batch.share for batch in plan.batches), initial=Fraction())
    batches = split(whole_files({file.name: file.size for file in files}), list(pairwise(ends)))
    reader = file_holders.input.reader
    return Source(reader, {number: reader.owned(ranges) for number, ranges in enumerate(batches)})


def _fallback_mappers(plan: Plan, source: Source, file_holders: FileHolders) -> list[list[str]]:
    """For each batch, the other workers that could map it."""
    fallback_mappers = []
    for number, batch in enumerate(plan.batches):
        paths = {file_range.name for file_range in source.batches[number]}
        fallback_mappers.append(
            [name for name in file_holders.readers(paths) if name not in batch.mappers]
        )
    return fallback_mappers
