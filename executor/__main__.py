"""`python -m executor`: run jobs and experiments, measure workers, and list each server's files."""

import atexit
import gc
import json
import logging
import signal
from typing import Any

import click

from design import InputError, cli, parse
from design.cli import PlanChoice
from executor.cli import (
    CLUSTER,
    cluster_options,
    connected,
    encoding_option,
    json_option,
    printing_to_stderr,
)
from executor.errors import NotProved, RunFailed
from executor.files.commands import files_command, measure_command
from executor.lab.command import experiment_command
from executor.settings import TRANSPORT_NAMES, Settings

# Each command imports Dask itself, so that --help and a typing mistake are answered at once.

_LOGGERS = "distributed", "distributed.client", "asyncio", "tornado"


@click.group()
def commands() -> None:
    """Run proved coded shuffles on Dask."""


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
    memory_limit: str | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Prove a plan, and run JOB (wordcount, sort or FILE.py) on files, folders or globs.

    With no scheduler, a local cluster of K workers is started.
    """
    from executor.files.client.api import execute, file_submission

    settings = Settings(**{name: given[name] for name in given.keys() - CLUSTER})
    memory = None if memory_limit is None else parse.size(memory_limit, "--memory-limit")
    if memory and (given["scheduler"] or given["scheduler_file"]):
        raise InputError("--memory-limit is for a local cluster; give it to `dask worker` instead")
    for number in (signal.SIGINT, signal.SIGTERM):  # both clean up, even in a background job
        signal.signal(number, signal.default_int_handler)
    for name in _LOGGERS:  # a failure reaches the user once, from us
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with printing_to_stderr():
            submission = file_submission(job, inputs, output, overwrite, encoding, settings)
            with connected(given) as client:
                report = execute(submission, choice.given(), client, memory)
    except RunFailed as error:
        click.echo(f"Failed: {cli.with_flags(str(error))}", err=True)
        return 3 if isinstance(error, NotProved) and error.verdict == "unknown" else 1
    click.echo(json.dumps(report.to_json()) if as_json else repr(report))
    return 0


commands.add_command(files_command)
commands.add_command(measure_command)
commands.add_command(experiment_command)

if __name__ == "__main__":
    # Importing Dask and building a plan make many objects and no garbage. Collecting as often as
    # Python does, and once more at the exit, takes a quarter of the command's processor time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    cli.main(commands, client="--scheduler")
