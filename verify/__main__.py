"""`python -m verify`: choose a plan, judge it, and print the answer."""

import gc
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

import design
from design import display, parse
from design.cli import PlanChoice, main, plan_options
from design.plan.standing import legible
from verify import report
from verify.kernel import losses
from verify.kernel.prover import Judgement, Prover
from verify.kernel.solver import DEFAULT_TIMEOUT, Solver
from verify.kernel.theorem import every_lemma
from verify.report.one_plan import SCREEN_ROWS, OfPlan
from verify.search import settle

_STATUS = {"proved": 0, "refuted": 1, "unknown": 3}
_LATEX_ROWS = 100
_last_answer: list[report.Answer] = []
"""Kept to the end of the process, which is quicker than freeing a large plan."""
_CLASHES = {
    "--json": ("--latex",),
    "--optimal": ("--without", "--tolerate", "--theorem", "--catalogue"),
    "--theorem": ("plan options", "--without", "--tolerate", "--export", "--whole"),
    "--catalogue": ("plan options", "--without", "--tolerate", "--theorem", "--smtlib"),
    "--tolerate": ("--without", "--export", "--smtlib"),
}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@plan_options
@click.option(
    "--without",
    multiple=True,
    metavar="NAMES",
    help="Prove the recovery plan for these lost servers: s1,f2.",
)
@click.option(
    "--tolerate",
    type=click.IntRange(0),
    metavar="COUNT",
    help="Prove every loss of up to this many servers.",
)
@click.option(
    "--theorem", is_flag=True, help="Prove the asymmetric scheme, and any array, for all sizes."
)
@click.option("--catalogue", is_flag=True, help="Prove the literature's schemes and their loads.")
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="Answer unknown after proving for this long; inf for no limit.",
)
@click.option(
    "--optimal",
    is_flag=True,
    help="Find and print a proof that no shuffle has a lower load, and fail if a gap is left.",
)
@click.option(
    "--whole/--no-whole",
    default=None,
    help="Also give z3 each server's whole view.  [default: if that takes about a second at most]",
)
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Save the plan; with --catalogue, all its plans in this folder.",
)
@click.option(
    "--smtlib",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write queries that another solver can check.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--latex", is_flag=True, help="Print the derivation and tables as LaTeX.")
def command(
    choice: PlanChoice,
    without: Sequence[str],
    tolerate: int | None,
    theorem: bool,
    catalogue: bool,
    timeout: float,
    optimal: bool,
    whole: bool | None,
    export: Path | None,
    folder: Path | None,
    as_json: bool,
    latex: bool,
) -> int:
    """Prove that a plan's senders can send and its reducers decode, or show why not.

    Exit status: 0 proved, 1 refuted, 2 bad input, 3 unknown.
    """
    _refuse_clashes(
        {
            "plan options": choice != PlanChoice(),
            "--without": without,
            "--tolerate": tolerate is not None,
            "--theorem": theorem,
            "--catalogue": catalogue,
            "--optimal": optimal,
            "--whole": whole,
            "--export": export,
            "--smtlib": folder,
            "--json": as_json,
            "--latex": latex,
        }
    )
    if export:
        choice.refuse_overwriting(export)
    answer: report.Answer
    try:
        if theorem:
            answer = _theorem(timeout, folder)
        elif catalogue:
            answer = _catalogue(Prover(settle, timeout, whole), export)
        elif tolerate is not None:
            answer = _every_loss(choice.plan(), tolerate, Prover(settle, timeout, whole))
        else:
            answer = _one_plan(
                choice.plan(), without, Prover(settle, timeout, whole), export, folder, optimal
            )
    except design.InvalidArray as error:
        answer = report.OfArray(error.violations)
        _say_unwritten(export, folder)
    if as_json:
        click.echo(json.dumps(answer.data()))
    elif latex:
        click.echo(display.as_latex(answer.paragraphs(_LATEX_ROWS)))
    else:
        click.echo(display.as_text(answer.paragraphs(SCREEN_ROWS)))
    _last_answer[:] = [answer]
    if optimal and isinstance(answer, OfPlan) and answer.assessment:
        gap = answer.assessment.standing.gap
        if gap:
            above = f"L is {legible(gap)} above the bound"
            click.echo(f"The plan is not shown to be optimal: {above}.", err=True)
            return 1
    return _STATUS[answer.verdict]


def _refuse_clashes(given: dict[str, object]) -> None:
    for flag, others in _CLASHES.items():
        for other in others:
            if given[flag] and given[other]:
                raise design.InputError(f"{flag} cannot be used with {other}")


def _theorem(timeout: float, folder: Path | None) -> report.Answer:
    solver = Solver(timeout)
    verdicts = {lemma: theorem.prove(lemma, solver) for theorem, lemma in every_lemma()}
    if folder:
        from verify.report import smtlib

        smtlib.write_queries(smtlib.theorem_queries(), folder)
    return report.OfTheorem(verdicts)


def _catalogue(prover: Prover, folder: Path | None) -> report.Answer:
    from verify.report import catalogue

    answer = catalogue.check(prover)
    if folder:
        answer.export(folder)
    return answer


def _one_plan(
    plan: design.Plan,
    without: Sequence[str],
    prover: Prover,
    export: Path | None,
    folder: Path | None,
    optimal: bool,
) -> report.Answer:
    loss = losses.prove_loss(plan, _names(plan, without), prover)
    if isinstance(loss.outcome, Judgement):
        if export:
            design.save(loss.outcome.plan, export)
        if folder:
            from verify.report import smtlib

            smtlib.write_queries(smtlib.plan_queries(loss.outcome), folder)
        if not without:
            return OfPlan.assessed(loss.outcome, optimal)
    else:
        _say_unwritten(export, folder)
    return report.OfLoss(plan, loss)


def _every_loss(plan: design.Plan, most: int, prover: Prover) -> report.Answer:
    cases = losses.deciding_losses(plan, most)
    hidden = not sys.stderr.isatty()
    with click.progressbar(cases, label="Losses", file=sys.stderr, hidden=hidden) as bar:
        worst, tried, whole = losses.worst_loss(plan, bar, prover)
    return report.OfTolerance(plan, worst, most, tried, whole)


def _say_unwritten(*outputs: Path | None) -> None:
    if any(outputs):
        click.echo("There is no plan, so nothing was written.", err=True)


def _names(plan: design.Plan, typed: Sequence[str]) -> list[str]:
    servers = {server.name for server in plan.servers}
    names = []
    for text in typed:
        names += parse.names(text, servers)
    return list(dict.fromkeys(names))


if __name__ == "__main__":
    # A plan is millions of objects in no cycle, which the collector would walk again and again.
    gc.set_threshold(10_000_000)
    try:
        main(command)
    except SystemExit as stop:
        sys.stderr.flush()  # click.echo has flushed stdout.
        os._exit(int(stop.code or 0))
