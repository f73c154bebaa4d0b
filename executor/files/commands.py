"""The commands `files` and `measure`. Each imports Dask itself, so that --help is quick."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import click

from design import InputError, Plan, cli
from design.cli import PlanChoice
from design.display import counted, readable_size
from design.plan.validate import validate
from executor.cli import (
    cluster_options,
    connected,
    encoding_option,
    json_option,
    printing_to_stderr,
)
from executor.errors import RunFailed
from executor.settings import Settings


@click.command("files")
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


@click.command("measure")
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
    output: str | None,
    transport: str,
    ttl: int,
    multicast_groups: str,
    as_json: bool,
    **given: Any,
) -> int:
    """Measure the workers and their network again, and suggest the fast servers, λ and β.

    The cluster remembers the figures, and later jobs are planned by them. Speeds are of a
    stock task or, given a JOB and a sample of its input on the workers, of that job's mapper.
    """
    from design.planner import write_cluster
    from executor.connect import on_loop
    from executor.files.client import overview
    from executor.files.client.api import file_submission

    settings = Settings(transport, ttl=ttl, multicast_groups=multicast_groups)
    try:
        with printing_to_stderr(), connected(given) as client:
            if client is None:
                raise InputError("give --scheduler or --scheduler-file")
            tried = file_submission(job, inputs, None, False, encoding, settings) if job else None
            found = on_loop(client, overview.measure(client, settings, tried))
    except RunFailed as error:
        click.echo(f"Failed: {error}", err=True)
        return 1
    if output is not None:
        write_cluster(found.cluster, output)
    click.echo(json.dumps(found.to_json()) if as_json else found.to_text())
    return 0


# Which files each server must hold, so that it reads none over the network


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
    for number, extents in files.cut(plan).batches.items():
        for name in plan.batches[number].mappers:
            needs[name].update((str(extent.name), extent.size) for extent in extents)
    return needs if only is None else {only: needs[only]}


def _as_rsync_list(paths: Iterable[str], null: bool) -> bytes:
    lines = [os.fsencode(path) for path in paths]
    if not null and (broken := [line for line in lines if b"\n" in line or b"\r" in line]):
        raise InputError(f"{os.fsdecode(broken[0])!r} has a line end in its name; pass `null=True`")
    return b"".join(line + (b"\0" if null else b"\n") for line in lines)


def _as_text(needs: Mapping[str, Mapping[str, int]]) -> str:
    lines = []
    for server, files in needs.items():
        size = readable_size(sum(files.values()))
        lines.append(f"{server}: {counted(len(files), 'file', 'files')}, {size}")
        lines += (f"  {path}" for path in files)
    return "\n".join(lines)
