"""`python -m executor experiment`."""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, TypeVar

import click

from design import InputError, cli
from design.cli import PlanChoice, json_option
from design.fileio import replacing
from executor.settings import Settings

T = TypeVar("T", bound=Callable[..., object])


def _repeated(flag: str, name: str, text: str, metavar: str = "NUMBER") -> Callable[[T], T]:
    return click.option(flag, name, metavar=metavar, multiple=True, help=text)


@click.command("experiment")
@click.argument("job", default="sort")
@click.argument("inputs", nargs=-1)
@click.option("--K", "K", metavar="COUNT", multiple=True, help="Workers.  [default: 8]")
@_repeated("--lambda", "lam", "Share of the workers that are fast.  [default: half]")
@_repeated("--r-star", "r_star", "Fast servers that map each batch.  [default: 2]")
@_repeated("--beta", "beta", "A fast server's map work over a slow server's, in place of --r-star.")
@_repeated(
    "--slowdown", "slowdown", "10 runs slow workers a tenth of the time.  [default: 1, 10, 40]"
)
@_repeated(
    "--scheme", "scheme", "asymmetric, fast-only, conventional, uncoded.  [default: all]", "NAME"
)
@cli.option("plan")
@cli.option("pda")
@click.option("--size", metavar="SIZE", help="Of made-up input.  [default: 48MB, or 2MB of text]")
@click.option("--encoding", default="utf-8", show_default=True, help="Of text input.")
@click.option(
    "--link-rate", metavar="RATE", default="50mbit", show_default=True, help="Shared by all."
)
@click.option(
    "--network", metavar="NAME", default="auto", show_default=True, help="Or namespaces, or paced."
)
@click.option("--patience", default=Settings.patience, show_default=True, help="As for `run`.")
@click.option(
    "--repeats", metavar="COUNT", default="1", show_default=True, help="Runs of each row."
)
@click.option("--csv", metavar="FILE", help="Save the rows.")
@click.option("--plot", metavar="FILE", help="Save a chart, as .png, .svg or .pdf.")
@json_option
def experiment_command(
    plan: str | None,
    pda: str | None,
    csv: str | None,
    plot: str | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Time the core scheme beside its rivals, with slowed workers and a limited network.

    It runs on this machine, and needs no root. JOB is sort, wordcount or FILE.py, and with no
    INPUTS its input is made up. --lambda, --r-star, --beta, --slowdown and --scheme may be
    repeated.
    """
    from executor.lab.experiment import experiment

    if len(given["K"]) > 1:
        raise InputError("give --K once: an experiment has one cluster")
    given["K"] = next(iter(given["K"]), None)
    if plot is not None:
        from design import pictures  # matplotlib is slow to import

        pictures.picture_format(plot)
    _check_outputs([csv, plot], [plan, pda, given["job"], *given["inputs"]])
    own = None
    if plan is not None or pda is not None:
        typed = {"plan": plan, "pda": pda}
        if pda is not None:  # K then sizes the array's plan
            typed["K"] = given.pop("K")
        own = PlanChoice({name: text for name, text in typed.items() if text is not None}).plan()
    for number in (signal.SIGINT, signal.SIGTERM):  # both end it, even in a background job
        signal.signal(number, signal.default_int_handler)
    with redirect_stdout(sys.stderr):  # whatever the job prints is not the result
        result = experiment(plan=own, **given)
    click.echo(json.dumps(result.to_json()) if as_json else repr(result))
    if csv:
        with replacing(csv) as file:
            file.write(result.to_csv().encode())
    if plot:
        pictures.save_figure(result.figure(), plot)
    return 0


def _check_outputs(outputs: list[str | None], inputs: list[str | None]) -> None:
    """Refuse now, and not after minutes of runs, a file that cannot or must not be written."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in outputs:
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise InputError(f"{path} is named twice, and would be overwritten")
        taken.add(real)
        if os.path.isdir(real):
            raise InputError(f"cannot write {path!r}: it is a folder")
        changed = path if os.path.exists(path) else os.path.dirname(real)
        if not os.access(changed, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is missing, or it is read-only")
