"""Run a job: prove the plan, find a cluster, drive the run and report."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from distributed import Client, default_client

from design import InputError, Plan
from design.cli import PlanChoice
from executor.client.connect import local_client, on_loop
from executor.client.driver import Driver
from executor.client.planning.assignment import Casting, for_local_cluster, is_whole
from executor.client.progress import progress_bars
from executor.client.proving import proved
from executor.client.report import Report, report
from executor.client.state import Journal, Request, Run, new_name
from executor.io.inputs import Files
from executor.io.listing import anchored, is_url
from executor.io.output import OutputFolder
from executor.io.readers import file_reader
from executor.jobs import find_job
from executor.jobs.base import BlockJob
from executor.settings import Options, Settings

PathLike = str | os.PathLike[str]


def run(
    job: BlockJob | PathLike,
    inputs: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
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

    The options are `transport`, `fast`, `link_rate`, `patience`, `dead_after`, `ttl` and
    `rounds`, as on the command line. Raises `design.InputError` or `RunFailed`.
    """
    request = file_request(job, inputs, output, overwrite, encoding, Settings(**options))
    return execute(request, PlanChoice() if plan is None else plan, client or current_client())


def current_client() -> Client | None:
    try:
        client: Client = default_client()
    except ValueError:
        return None
    return client


def file_request(
    job: BlockJob | PathLike,
    inputs: PathLike | Iterable[PathLike],
    output: PathLike | None,
    overwrite: bool,
    encoding: str,
    settings: Settings,
) -> Request:
    found, name = find_job(job), new_name()
    patterns = [
        anchored(p) for p in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    ]
    if not patterns:
        raise InputError("give at least one input")
    folder = None if output is None else OutputFolder(_output_path(output), overwrite, name)
    files = Files(patterns, file_reader(found.record_size, encoding))
    if folder:
        folder.check()
        folder.check_apart(files.paths_here())
    return Request(name, found, files, settings, folder)


def _output_path(output: PathLike) -> Path:
    if not os.fspath(output) or is_url(os.fspath(output)):
        raise InputError(f"the output must be a folder on the reducers' disks; got {output!r}")
    return Path(os.path.abspath(os.path.expanduser(output)))


def execute(
    request: Request,
    choice: Plan | PlanChoice,
    client: Client | None,
    memory_limit: float | None = None,
) -> Report:
    journal, fast = Journal(), request.settings.fast_names()
    if not isinstance(choice, Plan | PlanChoice):
        raise InputError(f"plan must come from design.build or design.load; got {choice!r:.80}")
    casting = client and Casting(client, fast)
    if isinstance(choice, PlanChoice):
        if not (client and casting):
            choice = for_local_cluster(choice)
        elif not is_whole(choice):
            choice = on_loop(client, casting.complete(choice))
        choice = choice.plan()
    with ExitStack() as stack:
        if request.folder:  # a lost worker cannot remove its own staging folder
            stack.callback(request.folder.close)
        progress = stack.enter_context(progress_bars())
        progress("prove", 0, 1)
        with journal.timing("prove"):
            proof = proved(choice)
        progress("prove", 1, 1)
        with journal.timing("start"):
            if client is None:
                request.intake.check_here()
                names = [server.name for server in choice.servers]
                client = stack.enter_context(local_client(names, memory_limit))
            crew = on_loop(client, (casting or Casting(client, fast)).crew(choice))
        state = Run(request, choice, crew, journal, progress)
        return report(choice, state, on_loop(client, Driver(state, proof).drive()))
