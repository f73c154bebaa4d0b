"""`python -m executor`: run jobs, measure workers, and list each server's files.

Each command imports Dask itself, so that --help and a typing mistake are answered at once.
"""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import TYPE_CHECKING, NamedTuple, Unpack

import click

from design import InputError, Plan, cli, parse
from design.cli import PlanChoice, json_option
from design.display import counted, readable_size
from design.plan.validate import validate
from executor.errors import NotProved, RunFailed
from executor.lab.command import experiment_command
from executor.settings import TRANSPORT_NAMES, Options, Settings

if TYPE_CHECKING:
    from distributed import Client

_LOGGERS = "distributed", "distributed.client", "asyncio", "tornado"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        """A job that fails ends its command with one message."""
        try:
            return super().invoke(ctx)
        except RunFailed as error:
            click.echo(f"Failed: {cli.with_flags(str(error))}", err=True)
            is_undecided = isinstance(error, NotProved) and error.verdict == "unknown"
            return 3 if is_undecided else 1


@click.group(cls=_Commands, commands=[experiment_command])
def commands() -> None:
    """Run proved coded shuffles on Dask."""


# What the commands share

encoding_option = click.option(
    "--encoding", default="utf-8", show_default=True, help="Of text input."
)


class ClusterChoice(NamedTuple):
    """The options that name a running cluster, as typed."""

    scheduler: str | None
    scheduler_file: str | None
    tls_ca_file: str | None
    tls_cert: str | None
    tls_key: str | None

    @contextmanager
    def connected(self) -> Iterator["Client | None"]:
        """A client of that cluster, or None if no scheduler is given."""
        from executor.connect import remote_client

        if self.scheduler is None and self.scheduler_file is None:
            if any(self):
                raise InputError("the TLS options need --scheduler or --scheduler-file")
            yield None
        else:
            with remote_client(*self) as client:
                yield client


def cluster_options(command: Callable[..., object]) -> Callable[..., object]:
    """Add those options to a command, which gets them as one keyword, `cluster`."""

    @wraps(command)
    def with_cluster(**given: str | None) -> object:
        cluster = ClusterChoice(*map(given.pop, ClusterChoice._fields))
        return command(cluster=cluster, **given)

    decorated: Callable[..., object] = with_cluster
    for name in reversed(ClusterChoice._fields):
        flag = "--" + name.replace("_", "-")
        metavar = "ADDRESS" if name == "scheduler" else "FILE"
        decorated = click.option(flag, metavar=metavar, help="As for `dask worker`.")(decorated)
    return decorated


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keep what a job prints out of the result, be it from C code, a subprocess or a worker."""
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


# The commands


@commands.command("run")
@click.argument("job")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--output", metavar="DIR", required=True, help="A folder or a URL, for the parts.")
@click.option("--overwrite", is_flag=True, help="Replace the parts of an earlier run.")
@encoding_option
@cli.plan_options
@cluster_options
@click.option("--memory-limit", metavar="SIZE", help="For each worker of a local cluster.")
@click.option("--fast", metavar="NAMES", help="The fast workers.  [default: by measurement]")
@click.option(
    "--transport",
    type=click.Choice(TRANSPORT_NAMES, case_sensitive=False),
    default=Settings.transport,
    show_default=True,
)
@click.option("--link-rate", metavar="RATE", help="What all senders together may send: 100mbit.")
@click.option(
    "--patience",
    default=Settings.patience,
    show_default=True,
    help="Give up a reducer that is this many times slower than its peers. With inf, run the plan "
    "exactly and wait for every server, slow ones too.",
)
@click.option(
    "--dead-after",
    default=Settings.dead_after,
    show_default=True,
    help="Seconds of silence after which a worker is dead.",
)
@click.option("--ttl", default=Settings.ttl, show_default=True, help="Of multicast datagrams.")
@click.option("--rounds", type=int, help="To cut the work in.  [default: by size and memory]")
@click.option(
    "--multicast-groups",
    metavar="RANGE",
    default=Settings.multicast_groups,
    show_default=True,
    help="The addresses to draw multicast groups from.",
)
@click.option(
    "--compress/--no-compress",
    default=None,
    help="Compress values before coding them.  [default: if the link is slow]",
)
@click.option("--proof-timeout", type=float, metavar="SECONDS", help="For the proof.")
@json_option
def run_command(
    job: str,
    inputs: tuple[str, ...],
    output: str,
    overwrite: bool,
    encoding: str,
    choice: PlanChoice,
    cluster: ClusterChoice,
    memory_limit: str | None,
    as_json: bool,
    **options: Unpack[Options],
) -> None:
    """Prove a plan, and run JOB (wordcount, sort or FILE.py) on files, folders or globs.

    With no scheduler, a local cluster of K workers is started.
    """
    from executor.files.client.api import execute, file_submission

    settings = Settings(**options)
    memory = None if memory_limit is None else parse.size(memory_limit, "--memory-limit")
    if memory and (cluster.scheduler or cluster.scheduler_file):
        raise InputError("--memory-limit is for a local cluster; give it to `dask worker` instead")
    for number in (signal.SIGINT, signal.SIGTERM):  # both clean up, even in a background job
        signal.signal(number, signal.default_int_handler)
    for name in _LOGGERS:  # a failure reaches the user once, from us
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with printing_to_stderr():
        submission = file_submission(job, inputs, output, overwrite, encoding, settings)
        with cluster.connected() as client:
            report = execute(submission, choice.given(), client, memory)
    click.echo(json.dumps(report.to_json()) if as_json else repr(report))


@commands.command("measure")
@click.argument("job", required=False)
@click.argument("inputs", nargs=-1)
@encoding_option
@cluster_options
@click.option("--output", metavar="FILE", help="Write a cluster file, for `python -m design plan`.")
@click.option(
    "--transport",
    type=click.Choice(("unicast", "multicast", "auto"), case_sensitive=False),
    default=Settings.transport,
    show_default=True,
    help="With multicast or auto, multicast is tried too.",
)
@click.option("--ttl", default=Settings.ttl, show_default=True, help="As for `run`.")
@click.option(
    "--multicast-groups", metavar="RANGE", default=Settings.multicast_groups, help="As for `run`."
)
@json_option
def measure_command(
    job: str | None,
    inputs: tuple[str, ...],
    encoding: str,
    cluster: ClusterChoice,
    output: str | None,
    transport: str,
    ttl: int,
    multicast_groups: str,
    as_json: bool,
) -> None:
    """Measure the workers and their network again, and suggest the fast servers, λ and β.

    The cluster remembers the figures, and later jobs are planned by them. Speeds are of a word
    count or, given a JOB and a sample of its input on the workers, of that job's mapper.
    """
    from design.planner import write_cluster
    from executor.connect import on_loop
    from executor.files.client.api import file_submission
    from executor.files.client.measure import measure

    settings = Settings(transport, ttl=ttl, multicast_groups=multicast_groups)
    with printing_to_stderr(), cluster.connected() as client:
        if client is None:
            raise InputError("give --scheduler or --scheduler-file")
        tried = file_submission(job, inputs, None, False, encoding, settings) if job else None
        found = on_loop(client, measure(client, settings, tried))
    if output is not None:
        write_cluster(found.cluster, output)
    click.echo(json.dumps(found.to_json()) if as_json else found.to_text())


@commands.command("files")
@click.argument("job")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--server", metavar="NAME", help="Print only this server's paths, one a line.")
@click.option("--null", is_flag=True, help="End each path with a zero byte, for rsync --from0.")
@encoding_option
@cli.plan_options
@json_option
def files_command(
    job: str,
    inputs: tuple[str, ...],
    server: str | None,
    null: bool,
    encoding: str,
    choice: PlanChoice,
    as_json: bool,
) -> None:
    """List the input files that each server must hold.

    \b
    python -m executor files sort /data --K 5 --lambda 0.6 --server f1 |
        rsync -a --files-from=- / host1:/
    """
    with printing_to_stderr():
        needs = files_by_server(job, inputs, choice.plan(), encoding, server)
    if as_json:
        click.echo(json.dumps({name: list(files) for name, files in needs.items()}))
    elif server is not None:
        click.echo(_as_rsync_list(needs[server], null), nl=False)
    else:
        click.echo(_as_text(needs))


def files_by_server(
    job: str, inputs: Iterable[str], plan: Plan, encoding: str, only: str | None = None
) -> dict[str, dict[str, int]]:
    """The size of each file that a server maps any part of."""
    from executor.io.inputs import Files
    from executor.io.listing import absolute
    from executor.jobs.shipping import find_job

    validate(plan)
    needs: dict[str, dict[str, int]] = {server.name: {} for server in plan.servers}
    if only is not None and only not in needs:
        raise InputError(f"`server` names {only!r}, but the servers are {', '.join(needs)}")
    files = Files([*map(absolute, inputs)], find_job(job).reader(encoding))
    for number, ranges in files.cut(plan).batches.items():
        for name in plan.batches[number].mappers:
            needs[name].update((str(file_range.name), file_range.size) for file_range in ranges)
    return needs if only is None else {only: needs[only]}


def _as_rsync_list(paths: Iterable[str], null: bool) -> bytes:
    end = b"\0" if null else b"\n"
    lines = [os.fsencode(path) for path in paths]
    for line in lines:
        if not null and (b"\n" in line or b"\r" in line):
            raise InputError(f"{os.fsdecode(line)!r} has a line end in its name; pass `null=True`")
    return b"".join(line + end for line in lines)


def _as_text(needs: Mapping[str, Mapping[str, int]]) -> str:
    lines = []
    for server, files in needs.items():
        size = readable_size(sum(files.values()))
        lines.append(f"{server}: {counted(len(files), 'file', 'files')}, {size}")
        lines += (f"  {path}" for path in files)
    return "\n".join(lines)


if __name__ == "__main__":
    # Importing Dask and building a plan make many objects and no garbage. Collecting as often as
    # Python does, and once more at the exit, takes a quarter of the command's processor time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    cli.main(commands, client="--scheduler")
