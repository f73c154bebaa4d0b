"""`python -m design`: compare schemes, plan, advise, search for arrays, draw and export."""

import json
from fractions import Fraction

import click

from design import cli, exact, parameters, schemes
from design.analysis import compare
from design.cli import PlanChoice
from design.errors import InputError
from design.formats import export
from design.formats.pdafile import format_table
from design.plan import Plan
from design.planner.commands import advise_command, plan_command
from design.storage import replacing

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def commands() -> None:
    """Design coded shuffles."""


@commands.command("compare")
@cli.option("K", required=True)
@cli.option("lam")
@cli.option("beta")
@cli.option("r_star")
@cli.option("r")
@click.option("--s", metavar="COUNT", help="Compare schemes with this many reducers a function.")
@click.option("--sums", is_flag=True, help="Compare schemes whose reducers need only sums.")
@click.option("--plot", metavar="FILE", help="Plot L against r and λ, as PNG, SVG or PDF.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@_json
def compare_command(
    K: str,
    lam: str | None,
    s: str | None,
    sums: bool,
    plot: str | None,
    as_csv: bool,
    as_json: bool,
    **level: str | None,
) -> None:
    """Tabulate the schemes' loads and sizes, at each r or at one."""
    if as_csv and as_json:
        raise InputError("give one of --csv and --json, not both")
    if lam is None and not (s or sums or level["r"]):
        raise click.MissingParameter(param_type="option", param_hint="'--lambda'")
    if plot is not None and (s or sums):
        raise InputError("--plot cannot be used with --s or --sums")
    servers = parameters.read_K(K)
    a = parameters.fast_servers(servers, lam or 1)
    r = _one_r(a, servers - a, **level)
    reducers = exact.whole(s or 1, "s", servers)
    table = compare.settings(a, servers - a, r, s=reducers, sums=sums)
    if not table:
        raise InputError("no scheme has a plan for these options, within the limit on functions")
    if plot is not None:
        from design import pictures
        from design.analysis import charts

        r_star = _r_star(a, servers - a, None, None if r is None else r - 1)
        pictures.save_figure(charts.figure(a, servers - a, r_star), plot)
    if as_json:
        click.echo(json.dumps(compare.as_json(table)))
    else:
        text = compare.as_csv(table) if as_csv else cli.with_flags(compare.as_text(table))
        click.echo(text, nl=False)


def _one_r(a: int, b: int, r: str | None, beta: str | None, r_star: str | None) -> Fraction | None:
    if beta is None and r_star is None:
        if r is None:
            return None
        return parameters.check_level(
            schemes.named("conventional"), a + b, exact.read(r, "r").value
        )
    if r is not None:
        raise InputError("give only one of --r, --r-star and --beta")
    return _r_star(a, b, beta, r_star) + 1


def _r_star(a: int, b: int, beta: str | None, r_star: exact.Number | None) -> Fraction:
    if not b:
        raise InputError("λ = 1 leaves no slow server, which --beta, --r-star and --plot need")
    return parameters.choose_r_star(schemes.named("asymmetric"), a, b, beta, r_star)


commands.add_command(plan_command)
commands.add_command(advise_command)


@commands.command("search")
@click.option("--fast", type=int, required=True, help="Fast servers: the array's columns.")
@click.option("--rows", type=int, required=True, help="Batches for each slow server.")
@click.option("--stars", type=int, required=True, help="Rows that each fast server maps.")
@click.option("--messages", type=int, help="Accept no array with more messages than this.")
@click.option(
    "--timeout",
    type=float,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Stop after this long.",
)
@click.option("--output", metavar="FILE", help="Save the array, for --pda.")
@_json
def search_command(
    fast: int,
    rows: int,
    stars: int,
    messages: int | None,
    timeout: float,
    output: str | None,
    as_json: bool,
) -> None:
    """Find the placement delivery array with the fewest messages.

    Exits with 0 if one is found, 1 if none exists, and 3 if time runs out first.
    """
    from rich.console import Console

    from design.search import search

    with Console(stderr=True).status("searching") as status:
        found = search(
            fast, rows, stars, messages=messages, timeout=timeout, progress=status.update
        )
    click.echo(json.dumps(found.as_json()) if as_json else found)
    if output is not None and found.table is not None:
        with replacing(output) as file:
            file.write(format_table(found.table).encode())
    click.get_current_context().exit({"found": 0, "impossible": 1, "unknown": 3}[found.answer])


@commands.command("draw")
@cli.plan_options
@click.option("--output", metavar="FILE", required=True, help="A .png, .svg or .pdf file.")
@_json
def draw_command(choice: PlanChoice, output: str, as_json: bool) -> None:
    """Draw who maps what, and the multicasts."""
    from design import draw, pictures

    pictures.picture_format(output)
    choice.refuse_overwriting(output)
    plan = choice.plan()
    pictures.save_figure(draw.figure(plan), output)
    _report(plan, output, as_json)


@commands.command("export")
@cli.plan_options
@click.option("--output", metavar="FILE", required=True, help="The file to write.")
@click.option("--format", "kind", type=click.Choice(export.WRITERS), help="[default: by the name]")
@_json
def export_command(choice: PlanChoice, output: str, kind: str | None, as_json: bool) -> None:
    """Write the placement as GraphML or HIF, or the whole plan."""
    write = export.WRITERS[kind or export.format_of(output)]
    choice.refuse_overwriting(output)
    plan = choice.plan()
    write(plan, output)
    _report(plan, output, as_json)


def _report(plan: Plan, output: str, as_json: bool) -> None:
    if as_json:
        loads = {"r": str(plan.computation_load), "L": str(plan.load)}
        counts = {"batches": len(plan.batches), "messages": len(plan.messages)}
        click.echo(json.dumps({"output": output, **loads, **counts}))
    else:
        click.echo(f"{output}: {plan.summary}")


if __name__ == "__main__":
    cli.main(commands)
