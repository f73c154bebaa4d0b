"""`python -m executor`: run jobs, measure workers, and list the files that each server needs."""

import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from design import InputError, cli, units
from design.cli import PlanChoice
from executor.errors import NotProved, RunFailed
from executor.settings import TRANSPORT_NAMES, Settings

if TYPE_CHECKING:
    from distributed import Client

# Each command imports Dask itself, so that --help and a typing mistake are answered at once.

_LOGGERS = "distributed", "distributed.client", "asyncio", "tornado"
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_encoding = click.option("--encoding", default="utf-8", show_default=True, help="Of text input.")
_CLUSTER = {
    "scheduler": "ADDRESS",
    "scheduler_file": "FILE",
    "tls_ca_file": "FILE",
    "tls_cert": "FILE",
    "tls_key": "FILE",
}


def _cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, metavar in reversed(_CLUSTER.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, metavar=metavar, help="As for `dask worker`.")(command)
    return command


@contextmanager
def _cluster(given: dict[str, Any]) -> Iterator["Client | None"]:
    """The client that the options name, if any. Takes those options out of `given`."""
    from executor.client.connect import remote_client

    address, file, *tls = (given.pop(name) for name in _CLUSTER)
    if address is None and file is None:
        if any(tls):
            raise InputError("the TLS options need --scheduler or --scheduler-file")
        yield None
    else:
        with remote_client(address, file, *tls) as client:
            yield client


@click.group()
def commands() -> None:
    """Run proved coded shuffles on Dask."""


@commands.command("run")
@click.argument("job")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--output", metavar="DIR", required=True, help="Where reducers write their parts.")
@click.option("--overwrite", is_flag=True, help="Replace the parts of an earlier run.")
@_encoding
@cli.plan_options
@_cluster_options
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
    help="Go on without a server that is this many times slower than its peers; inf waits.",
)
@click.option(
    "--dead-after",
    default=Settings.dead_after,
    show_default=True,
    help="Seconds of silence after which a worker is dead.",
)
@click.option("--ttl", default=Settings.ttl, show_default=True, help="Of multicast datagrams.")
@click.option("--rounds", type=int, help="Slices to work in.  [default: by size and memory]")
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
@click.option(
    "--proof-timeout",
    "--timeout",
    "proof_timeout",
    type=float,
    metavar="SECONDS",
    help="For the proof.",
)
@_json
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
    from executor.client.api import execute, file_submission

    settings = Settings(**{name: given[name] for name in given.keys() - _CLUSTER})
    memory = None if memory_limit is None else units.size(memory_limit, "--memory-limit")
    if memory and (given["scheduler"] or given["scheduler_file"]):
        raise InputError("--memory-limit is for a local cluster; give it to `dask worker` instead")
    for number in (signal.SIGINT, signal.SIGTERM):  # both clean up, even in a background job
        signal.signal(number, signal.default_int_handler)
    for name in _LOGGERS:  # a failure reaches the user once, from us
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(sys.stderr):  # whatever the job prints is not the result
            submission = file_submission(job, inputs, output, overwrite, encoding, settings)
            with _cluster(given) as client:
                report = execute(submission, choice.given(), client, memory)
    except RunFailed as error:
        click.echo(f"Failed: {cli.with_flags(str(error))}", err=True)
        return 3 if isinstance(error, NotProved) and error.verdict == "unknown" else 1
    click.echo(json.dumps(report.to_json()) if as_json else repr(report))
    return 0


@commands.command("files")
@click.argument("job")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--server", metavar="NAME", help="Print only this server's paths, one a line.")
@click.option("--null", is_flag=True, help="End each path with a zero byte, for rsync --from0.")
@_encoding
@cli.plan_options
@_json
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
    from executor.client.planning import locality

    needs = locality.files_by_server(job, inputs, choice.plan(), encoding, server)
    if as_json:
        click.echo(json.dumps({name: list(files) for name, files in needs.items()}))
    elif server is not None:
        click.echo(locality.as_rsync_list(needs[server], null), nl=False)
    else:
        click.echo(locality.as_text(needs))


@commands.command("measure")
@_cluster_options
@_json
def measure_command(as_json: bool, **given: Any) -> None:
    """Measure the workers' speeds, and suggest the fast servers, λ and β."""
    from executor.client.cluster import members
    from executor.client.connect import on_loop
    from executor.client.planning import speeds

    with _cluster(given) as client:
        if client is None:
            raise InputError("give --scheduler or --scheduler-file")
        measured = on_loop(client, speeds.measure(client, on_loop(client, members(client, 2))))
    found = speeds.suggest(measured)
    facts = {
        "speeds": {worker.name: round(speed, 1) for worker, speed in measured.items()},
        "fast": [worker.name for worker in found.fast],
        "K": len(measured),
        "lambda": str(found.lam),
        "beta": round(found.beta, 2),
        "r_star": str(found.r_star),
    }
    click.echo(json.dumps(facts) if as_json else speeds.as_text(measured, found))


if __name__ == "__main__":
    cli.main(commands)
