"""With no plan options: find the files, measure the cluster and the job, and ask the planner."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from distributed import Client
from xxhash import xxh3_64_hexdigest

from design.describe import counted
from design.planner import Choice, File, Workload, choose, predict
from executor.client import shipping
from executor.client.cluster import call
from executor.client.planning import remembering
from executor.client.planning.assignment import Assignment
from executor.client.planning.description import Description, describe, speed_alone
from executor.client.planning.holdings import Holdings, Survey, find_holdings
from executor.client.planning.workers import running
from executor.client.progress import notice
from executor.client.state import Submission
from executor.io.inputs import Files
from executor.io.source import whole_files
from executor.protocol import requests, trials
from executor.waiting import in_thread, within

#: Bytes of input that cross a slow network in the time that measuring it takes.
SMALL_INPUT = 2_000_000
#: Seconds for which a job is tried, and after which it is taken to be too slow to map twice.
REHEARSAL, TOO_SLOW = 0.06, 1.0
MOST_FILES_TRIED = 64
PLAIN: tuple[Literal["plain"]] = ("plain",)
#: For each byte of input, the `map_ratio` at which mapping it all takes a worker minutes.
SLOW_RATIO = 1e-10


async def plan_files(
    client: Client, submission: Submission, intake: Files, survey: Survey
) -> Assignment:
    settings = submission.settings
    able, paused = await running(client, 1)
    holdings = await find_holdings(intake, [*able, *paused], survey, settings.dead_after)
    files = await in_thread(holdings.files)
    workload, began = Workload(files), time.perf_counter()
    large = workload.size > SMALL_INPUT
    found = await describe(client, settings, holdings.able, network_matters=large)
    tried = await _tried(client, submission, intake, holdings, found, files) if large else None
    measuring = time.perf_counter() - began
    if tried:
        choice = await in_thread(choose, found.cluster, tried, found.transports)
    else:
        reason = "the job's costs are not known" if large else "the input is small"
        choice = await in_thread(_spread_plainly, found, workload, reason)
    notice(f"chose {choice.why}")
    plan = choice.plan
    listings = {worker.name: findings.listing for worker, findings in holdings.findings.items()}
    source = await in_thread(intake.source, plan, listings, "worker {}".format)
    standbys = []
    for number, batch in enumerate(plan.batches):
        paths = {piece.name for piece in intake.reader.needed(source.batches[number])}
        standbys.append([name for name in holdings.readers(paths) if name not in batch.mappers])
    rate = found.link_rate([server.name for server in plan.servers])
    seconds = measuring + choice.predicted.seconds
    return Assignment(
        plan, found.workers, choice.transport, source, standbys, rate, seconds, choice.why
    )


def _spread_plainly(found: Description, workload: Workload, reason: str) -> Choice:
    """A mapper that was not tried may be very slow, so all workers share it and none repeats it."""
    slow = replace(workload, map_ratio=max(workload.size, 1) * SLOW_RATIO)
    choice = choose(found.cluster, slow, found.transports, kinds=PLAIN)
    predicted = predict(found.cluster, workload, choice.plan, choice.transport)
    servers = counted(len(choice.plan.servers), "server", "servers")
    return replace(choice, predicted=predicted, why=f"a plain all-to-all, on {servers}: {reason}")


async def _tried(
    client: Client,
    submission: Submission,
    intake: Files,
    holdings: Holdings,
    found: Description,
    files: tuple[File, ...],
) -> Workload | None:
    """The workload with the job's own costs, from a trial on the fastest worker with input."""
    holders = {name for file in files for name in file.holders}
    candidates = [node for node in found.cluster.servers if node.name in holders]
    name = max(candidates, key=lambda node: node.speed or 0).name
    worker, speed = found.workers[name], speed_alone(found.cluster, name)
    job = shipping.pack(submission.job, holdings.findings[worker].missing_modules)
    key = xxh3_64_hexdigest(job + repr([(file.name, file.size) for file in files]).encode())
    costs = found.measurement.jobs.get(key)
    if costs is None:
        own = _spread([file for file in files if name in file.holders])
        pieces = whole_files({file.name: file.size for file in own})
        request = trials.TryJob(job, intake.reader, pieces, len(found.workers), REHEARSAL)
        with suppress(OSError):
            costs = await within(TOO_SLOW, call(client, worker, requests.serve, "", request))
        if costs:
            await remembering.keep_costs(client, key, costs)
    if not (costs and speed):
        return None
    ratios = costs.value_ratio, costs.map_speed / speed, costs.reduce_speed / speed
    return Workload(files, *ratios)


def _spread(files: Sequence[File]) -> Sequence[File]:
    return files[:: len(files) // MOST_FILES_TRIED + 1]
