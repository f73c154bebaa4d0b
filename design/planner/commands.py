"""The commands `plan` and `advise`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Literal

import click

from design import cli, display, limits, parameters, parse
from design.errors import InputError, notice
from design.plan.planfile import load_placement, save
from design.planner import costs, search
from design.planner.choice import Choice, advise, choose
from design.planner.cluster import Cluster, Node, read_cluster
from design.planner.optimum import Optimum, best_shuffle, least_load
from design.planner.workload import Workload

_output = click.option("--output", metavar="FILE", help="Save the plan.")
_value_size = click.option(
    "--value-size", metavar="SIZE", help="All that is mapped.  [default: as the input]"
)


@click.command("plan")
@click.option("--cluster", metavar="FILE", help="A cluster file, in TOML.")
@click.option("--placement", metavar="FILE", help="A plan file that is to get its messages.")
@click.option("--input-size", metavar="SIZE", help="Such as 4GB: plan for the least time.")
@_value_size
@click.option(
    "--reducers",
    multiple=True,
    metavar="NAMES",
    help="The servers that reduce one function: w1,w2. Give it once for each function.",
)
@_output
@click.option("--plot", metavar="FILE", help="Plot load against storage, as PNG, SVG or PDF.")
@cli.json_option
def plan_command(
    cluster: str | None,
    placement: str | None,
    input_size: str | None,
    value_size: str | None,
    reducers: Sequence[str],
    output: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Find the plan of least load, or with --input-size of least time."""
    source = placement if cluster is None else cluster
    if source is None or (cluster is not None and placement is not None):
        raise InputError("give one of --cluster FILE and --placement FILE")
    if input_size is not None and cluster is None:
        raise InputError("--input-size needs --cluster, for the speeds and the network")
    if value_size is not None and input_size is None:
        raise InputError("--value-size needs --input-size")
    for_load = cluster is not None and input_size is None
    if plot is not None and not for_load:
        raise InputError("--plot is for the least load: give --cluster, and no --input-size")
    if reducers and not for_load:
        raise InputError("--reducers is for the least load: give --cluster, and no --input-size")
    for path in output, plot:
        if path and os.path.realpath(path) == os.path.realpath(source):
            raise InputError(f"the output would overwrite the input, {source}")

    found: Optimum | Choice
    if for_load:
        found = _for_load(source, reducers, plot)
    elif input_size is not None:
        found = _for_time(source, _workload(input_size, value_size))
    else:
        found = _for_placement(source)
    if output is not None:
        save(found.plan, output)
    if as_json:
        click.echo(json.dumps(found.report.as_json(output)))
        return
    if isinstance(found, Choice):
        click.echo(found.advice.as_text() + "\n")
    click.echo(found.report.as_text())


def _workload(input_size: str, value_size: str | None, reduce_ratio: float = 1.0) -> Workload:
    size = parse.size(input_size, "--input-size")
    value_ratio = 1.0
    if value_size is not None:
        value_ratio = parse.size(value_size, "--value-size") / size
    return Workload.unplaced(round(size), value_ratio, reduce_ratio=reduce_ratio)


def _for_placement(path: str) -> Optimum:
    placement = load_placement(path)
    with _naming(path):
        found = best_shuffle(placement)
    if placement.messages:
        notice(f"{path} has messages of its own, with L = {placement.load}: not used")
    return found


def _for_load(path: str, reducers: Sequence[str], plot: str | None) -> Optimum:
    cluster = read_cluster(path)
    groups = [parse.names(typed, cluster.names) for typed in reducers]
    with _naming(path):
        found = least_load(cluster, reducers=groups or None)
    if not cluster.multicast:
        notice("L counts a multicast once; with --input-size, the plan suits the network")
    if plot is not None:
        from design import pictures
        from design.planner import chart

        pictures.save_figure(chart.figure(cluster.storage_shares(), found.plan), plot)
    return found


def _for_time(path: str, workload: Workload) -> Choice:
    cluster = read_cluster(path)
    if any(node.speed is None for node in cluster.servers):
        speed = display.readable_size(costs.DEFAULT_SPEED)
        notice(f"a server with no speed is taken to map {speed}/s")
    if cluster.rate is None:
        rate = costs.DEFAULT_RATE * 8 / 1e9
        notice(f"the {cluster.network} network has no rate: {rate:g}gbit is assumed")
    with _naming(path):
        return _quickest(cluster, workload)


def _quickest(cluster: Cluster, workload: Workload, fast: int | None = None) -> Choice:
    return choose(cluster, workload, costs.TRANSPORTS, patience=search.MOST_SECONDS, fast=fast)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@click.command("advise")
@click.option("--speeds", metavar="LIST", required=True, help="Of mapping: 4x200MB/s,4x50MB/s.")
@click.option("--link-rate", metavar="RATE", required=True, help="Of the medium, or of each link.")
@click.option(
    "--network", type=click.Choice(["shared", "switched"], case_sensitive=False), required=True
)
@click.option("--input-size", metavar="SIZE", required=True, help="All the input: 400MB.")
@_value_size
@click.option(
    "--reduce-speed", metavar="RATE", help="Of the fastest server.  [default: as it maps]"
)
@cli.option("lam")
@click.option("--slow-link-rate", metavar="RATE", help="Of each slow server's link, with --lambda.")
@click.option("--storage", metavar="SIZE", help="The most input that one server can hold.")
@click.option("--no-multicast", is_flag=True, help="The network carries none, as in a cloud.")
@_output
@cli.json_option
def advise_command(
    speeds: str,
    link_rate: str,
    network: Literal["shared", "switched"],
    input_size: str,
    value_size: str | None,
    reduce_speed: str | None,
    lam: str | None,
    slow_link_rate: str | None,
    storage: str | None,
    no_multicast: bool,
    output: str | None,
    as_json: bool,
) -> None:
    """Predict each scheme's time and plain Dask's, and recommend one."""
    map_speeds = read_speeds(speeds)
    fast = None
    if lam is not None:
        fast = parameters.fast_servers(len(map_speeds), lam)
    rate = parse.rate(link_rate, "--link-rate")
    own_rates: list[float | None] = [None] * len(map_speeds)
    if slow_link_rate is not None:
        slow_rate = min(parse.rate(slow_link_rate, "--slow-link-rate"), rate)
        if fast is None:
            raise InputError("--slow-link-rate needs --lambda, to say which servers are slow")
        own_rates[fast:] = [slow_rate] * (len(map_speeds) - fast)
    reduce_ratio = 1.0
    if reduce_speed is not None:
        reduce_ratio = parse.rate(reduce_speed, "--reduce-speed") / map_speeds[0]
    workload = _workload(input_size, value_size, reduce_ratio)
    room = None
    if storage is not None:
        room = min(Fraction(parse.size(storage, "--storage")) / max(workload.size, 1), Fraction(1))
    nodes = [Node(f"w{k + 1}", speed, room, own_rates[k]) for k, speed in enumerate(map_speeds)]
    cluster = Cluster(tuple(nodes), network, rate, multicast=not no_multicast)

    if output is None:
        found = advise(cluster, workload, fast)
    else:
        choice = _quickest(cluster, workload, fast)
        save(choice.plan, output)
        found = choice.advice
    click.echo(json.dumps(found.as_json()) if as_json else found.as_text())


def read_speeds(text: str) -> list[float]:
    """Bytes a second for each server, fastest first, from `4x200MB/s,4x50MB/s` or `200,50`."""
    speeds: list[float] = []
    for item in filter(str.strip, re.split("[,;]", text)):
        *count, speed = re.split("[xX×*]", item, maxsplit=1)
        unit = "MB/s" if speed.strip()[-1:].isdigit() else ""
        servers = parse.whole(count[0], "a count in `speeds`", limits.MAX_SERVERS) if count else 1
        speeds += [parse.rate(speed.strip() + unit, "a speed in `speeds`")] * servers
        if len(speeds) > limits.MAX_SERVERS:
            break
    if not 2 <= len(speeds) <= limits.MAX_SERVERS:
        raise InputError(
            f"`speeds` must list from 2 to {limits.MAX_SERVERS:,} servers, "
            f"as in 4x200MB/s,4x50MB/s; got {text[:60]!r}"
        )
    return sorted(speeds, reverse=True)
