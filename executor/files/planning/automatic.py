"""With no plan options: find the files, measure the cluster and the job, and ask the planner."""

import time
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise

from distributed import Client

from design import Plan
from design.describe import counted
from design.planner import Choice, File, Workload, choose, predict
from design.planner.search import Kind
from executor.errors import ServerLost
from executor.files.client.state import Submission
from executor.files.planning.holdings import Holdings, Survey, find_holdings
from executor.files.planning.job_costs import with_costs
from executor.io.inputs import Files, Source
from executor.io.pieces import split, whole_files
from executor.notices import notice
from executor.planning.assignment import Assignment
from executor.planning.description import Description, describe
from executor.waiting import in_thread

#: Bytes of input that cross a slow network in the time that measuring it takes.
SMALL_INPUT = 2_000_000
#: For each byte of input, the `map_ratio` at which mapping it all takes a worker minutes.
SLOW_RATIO = 1e-10
PLAIN: list[Kind] = ["plain"]


async def plan_files(
    client: Client, submission: Submission, intake: Files, survey: Survey
) -> Assignment:
    holdings = await find_holdings(client, intake, survey, submission.settings.dead_after)
    files = await in_thread(holdings.files)
    if not submission.job.code._ordered:  # files that are held alike can then share a batch
        files = tuple(sorted(files, key=lambda file: (file.remote, file.holders)))
    workload, began = Workload(files), time.perf_counter()
    large = workload.size > SMALL_INPUT
    found = await describe(client, submission.settings, holdings.able, network_matters=large)
    tried = lost_in_trial = None
    try:
        if large:
            tried = await with_costs(client, submission.job, holdings, found, workload)
    except ServerLost as loss:
        lost_in_trial = loss.server
    measuring = time.perf_counter() - began
    if tried:
        choice = await in_thread(
            partial(choose, costs=found.costs), found.cluster, tried, found.transports
        )
    else:
        reason = "the job's costs are not known" if large else "the input is small"
        choice = await in_thread(_spread_plainly, found, workload, reason)
    notice(f"chose {choice.why}")
    plan = choice.plan
    source = await in_thread(_source, plan, files, holdings)
    return Assignment(
        plan,
        found.workers,
        choice.transport,
        source,
        await in_thread(_standbys, plan, source, holdings),
        link_rate=found.link_rate([server.name for server in plan.servers]),
        pace=found.pace(choice.transport),
        predicted=measuring + choice.predicted.seconds,
        why=choice.why,
        outlook=choice.predicted if tried else None,
        lost_in_trial=lost_in_trial,
    )


def _spread_plainly(found: Description, workload: Workload, reason: str) -> Choice:
    """A mapper that was not tried may be very slow, so all workers share it and none repeats it."""
    slow = replace(workload, map_ratio=max(workload.size, 1) * SLOW_RATIO)
    # It may also wait rather than compute, so workers that share processors all count.
    apart = tuple(replace(node, machine=None, cores=None) for node in found.cluster.servers)
    choice = choose(replace(found.cluster, servers=apart), slow, found.transports, kinds=PLAIN)
    predicted = predict(found.cluster, workload, choice.plan, choice.transport, found.costs)
    servers = counted(len(choice.plan.servers), "server", "servers")
    return replace(choice, predicted=predicted, why=f"a plain all-to-all, on {servers}: {reason}")


def _source(plan: Plan, files: Sequence[File], holdings: Holdings) -> Source:
    """The planner's batches are consecutive stretches of the files as it was given them."""
    ends = accumulate((batch.share for batch in plan.batches), initial=Fraction())
    batches = split(whole_files({file.name: file.size for file in files}), list(pairwise(ends)))
    reader = holdings.intake.reader
    return Source(reader, dict(enumerate(map(reader.owned, batches))))


def _standbys(plan: Plan, source: Source, holdings: Holdings) -> list[list[str]]:
    standbys = []
    for number, batch in enumerate(plan.batches):
        paths = {piece.name for piece in source.batches[number]}
        standbys.append([name for name in holdings.readers(paths) if name not in batch.mappers])
    return standbys
