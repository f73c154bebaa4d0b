"""`python -m design`: compare schemes, plan, advise, search for arrays, draw and export."""

import json

import click

from design import cli, export
from design.cli import PlanChoice
from design.comparison import compare
from design.errors import InputError
from design.fileio import replacing
from design.pda.table import format_table
from design.plan import Plan
from design.planner.commands import advise_command, plan_command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def commands() -> None:
    """Design coded shuffles."""


@commands.command("compare")
@cli.option("K", required=True, multiple=True)
@cli.option("lam", multiple=True)
@cli.option("beta", multiple=True)
@cli.option("r_star", multiple=True)
@cli.option("r", multiple=True)
@click.option(
    "--scheme", "--schemes", "schemes", multiple=True, metavar="NAME", help="Show only these."
)
@click.option("--s", metavar="COUNT", help="Compare schemes with this many reducers a function.")
@click.option("--sums", is_flag=True, help="Compare schemes whose reducers need only sums.")
@click.option("--plot", metavar="FILE", help="Plot L against r and λ, as PNG, SVG or PDF.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--latex", "as_latex", is_flag=True, help="Print a LaTeX table.")
@cli.json_option
def compare_command(
    K: tuple[str, ...],
    lam: tuple[str, ...],
    beta: tuple[str, ...],
    r_star: tuple[str, ...],
    r: tuple[str, ...],
    schemes: tuple[str, ...],
    s: str | None,
    sums: bool,
    plot: str | None,
    as_csv: bool,
    as_latex: bool,
    as_json: bool,
) -> None:
    """Tabulate the schemes' loads and sizes, at each r or at those given.

    --lambda, --scheme and one of --beta, --r-star and --r may be repeated.
    """
    formats = {"--csv": as_csv, "--latex": as_latex, "--json": as_json}
    asked = [flag for flag, wanted in formats.items() if wanted]
    if len(asked) > 1:
        raise InputError(f"give one of {asked[0]} and {asked[1]}, not both")
    if len(K) > 1:
        raise InputError("give --K once: a comparison is for one number of servers")
    if not (lam or r or sums or s):
        raise click.MissingParameter(param_type="option", param_hint="'--lambda'")
    comparison = compare(
        K[0], lam, r=r, r_star=r_star, beta=beta, schemes=schemes, s=s or 1, sums=sums
    )
    if plot is not None:
        from design import pictures

        pictures.save_figure(comparison.figure(), plot)
    if as_json:
        click.echo(json.dumps(comparison.as_json()))
    elif as_csv:
        click.echo(comparison.as_csv(), nl=False)
    elif as_latex:
        click.echo(comparison.as_latex(), nl=False)
    else:
        click.echo(cli.with_flags(comparison.as_text()), nl=False)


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
@cli.json_option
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
@cli.json_option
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
@cli.json_option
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
