"""Take the call to run a job: find a cluster and a plan, and hand both to the driver."""

import os
import secrets
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from typing import Unpack

from distributed import Client

from design import InputError, Plan, build, parameters, parse
from design.errors import notice
from design.fileio import StrPath
from executor.connect import MOST_LOCAL_WORKERS, current_client, local_client, on_loop
from executor.files.client.automatic import plan_files
from executor.files.client.driver import Driver
from executor.files.client.state import Run, RunStats, Submission
from executor.io.inputs import Files
from executor.io.listing import absolute
from executor.io.output import OutputFolder
from executor.io.stores import store_at
from executor.jobs.base import BlockJob
from executor.jobs.shipping import find_job
from executor.planning.explicit import Arguments, Given, assign_workers, given_plan
from executor.planning.workers import scaled_up
from executor.report import Report, ShowProgress, progress_bars
from executor.settings import Options, Settings, yes_or_no

LOCAL_WORKERS = 5


def run(
    job: BlockJob | StrPath,
    inputs: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    plan: Plan | None = None,
    client: Client | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
    **options: Unpack[Options],
) -> Report:
    """Prove the plan and run the job on files, folders, globs or fsspec URLs.

    `job` is "wordcount", "sort", the path of a job file, a `MapReduce` or a `BlockJob`. With no
    `output` folder, the results come back in `Report.results`. With no `client`, Dask's default
    client is used, or else a local cluster. With no `plan`, one is fitted to the cluster.

    The options are `transport`, `fast`, `link_rate`, `patience`, `dead_after`, `ttl`, `rounds`,
    `multicast_groups`, `compress` and `proof_timeout`, as on the command line.
    Raises `design.InputError` or `RunFailed`.
    """
    overwrite = overwrite is not None and yes_or_no(overwrite, "`overwrite`")
    submission = file_submission(job, inputs, output, overwrite, encoding, Settings(**options))
    return execute(submission, given_plan(plan), client or current_client())


def file_submission(
    job: BlockJob | StrPath,
    inputs: StrPath | Iterable[StrPath],
    output: StrPath | None,
    overwrite: bool,
    encoding: str,
    settings: Settings,
) -> Submission:
    """Check all that can be checked without a cluster."""
    found = find_job(job)
    name = secrets.token_hex(16)  # the dashboard drops hexadecimal from the names of tasks
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    patterns = [absolute(pattern) for pattern in inputs]
    if not patterns:
        raise InputError("give at least one input")
    folder = None if output is None else OutputFolder(store_at(output), overwrite, name, patterns)
    files = Files(patterns, found.reader(encoding))
    if folder:
        folder.check()
    return Submission(name, found, files, settings, folder)


def execute(
    submission: Submission,
    given: Given,
    client: Client | None,
    memory_limit: float | None = None,
) -> Report:
    """Run the job. `given` is a plan, or some arguments of `design.build`, or none of them."""
    stats = RunStats()
    with ExitStack() as stack:
        if submission.folder:  # a lost worker cannot remove its own staging folder
            stack.callback(submission.folder.close)
        progress = stack.enter_context(progress_bars())
        if client is None:
            with stats.timing("start"):
                given, names = _for_local_cluster(given, submission)
                submission.files.check_here()
                client = stack.enter_context(local_client(names, memory_limit))
        running = _run(submission, given, client, stats, progress)
        return on_loop(client, running)


async def _run(
    submission: Submission,
    given: Given,
    client: Client,
    stats: RunStats,
    progress: ShowProgress,
) -> Report:
    surveys = submission.surveys(client)
    async with AsyncExitStack() as stack:
        with stats.timing("start"):
            await stack.enter_async_context(_with_enough_workers(client, submission, given))
            if _is_automatic(given, submission):
                chosen = await plan_files(client, submission, surveys)
            else:
                chosen = await assign_workers(client, given, submission.settings)
        return await Driver(Run(submission, client, chosen, surveys, stats, progress)).drive()


# Who decides the plan: the planner, unless the user has given a plan or any of its options


def _is_automatic(given: Given, submission: Submission) -> bool:
    return not (isinstance(given, Plan) or given or submission.settings.fast_names())


def _for_local_cluster(given: Given, submission: Submission) -> tuple[Given, list[str]]:
    """The plan, unless it is automatic, and the names of the workers to start for it."""
    if _is_automatic(given, submission):
        return given, [f"w{n + 1}" for n in range(LOCAL_WORKERS)]
    plan = given if isinstance(given, Plan) else _local_plan(given)
    return plan, [server.name for server in plan.servers]


def _local_plan(given: Arguments) -> Plan:
    arguments = dict(given)
    missing = parameters.missing(arguments)
    if missing == ["K"]:
        raise InputError("give `K`, the number of local workers to start")
    if "K" in missing:
        arguments["K"] = LOCAL_WORKERS
    if "lam" in missing:
        K = parse.whole(arguments["K"], "K", MOST_LOCAL_WORKERS, least=2)
        fast = (K + 1) // 2
        notice(f"no λ given: {fast} of the {K} local workers are taken as fast")
        arguments["lam"] = f"{fast}/{K}"
    return build(**arguments)


def _with_enough_workers(
    client: Client, submission: Submission, given: Given
) -> AbstractAsyncContextManager[None]:
    """A block in which an adaptive cluster has the workers that the plan needs."""
    if isinstance(given, Plan):
        return scaled_up(client, len(given.servers), can_use_more=False)
    if "K" not in parameters.missing(given):
        return scaled_up(client, parse.whole(given["K"], "K", 10**6, least=2), can_use_more=False)
    least = 1 if _is_automatic(given, submission) else 2
    return scaled_up(client, least, can_use_more=True)
