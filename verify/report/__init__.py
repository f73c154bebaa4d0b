"""A verdict as text, JSON, LaTeX, HTML or SMT-LIB. No verdict depends on this.

Each question that the command takes has a kind of `Answer`. The usual one is in `one_plan`, the
catalogue's is in `catalogue`, and the rest are here.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from design.display import Paragraph, Table, counted, note
from design.errors import Unrecoverable
from design.pda import Violation
from design.plan import Plan
from verify.kernel.evidence import Verdict
from verify.kernel.losses import LossCase
from verify.kernel.prover import Judgement
from verify.kernel.theorem import THEOREMS, Lemma
from verify.report.one_plan import NO_PLACE, OfPlan, cut_table, verdict_line, without_plan


def worst_of(verdicts: Collection[Verdict]) -> Verdict:
    """The verdict on several claims together."""
    if "refuted" in verdicts:
        return "refuted"
    if "unknown" in verdicts:
        return "unknown"
    return "proved"


class Answer(Protocol):
    """A verdict, with JSON data and a report whose lists are cut at `most` rows."""

    @property
    def verdict(self) -> Verdict: ...
    def data(self) -> dict[str, object]: ...
    def paragraphs(self, most: int) -> Iterator[Paragraph]: ...


@dataclass(frozen=True)
class OfArray:
    """A table that is not a placement delivery array."""

    violations: Sequence[Violation]
    verdict: Verdict = "refuted"

    def data(self) -> dict[str, object]:
        return without_plan([{"reason": v.reason, "cells": v.cells} for v in self.violations])

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        rows = ((violation.reason,) for violation in self.violations)
        header = "Broken rule; cells are (row, column), from 1"
        yield cut_table((header,), rows, len(self.violations), most)
        yield [verdict_line("refuted", "This is not a placement delivery array.")]


@dataclass(frozen=True)
class OfLoss:
    """What is left of `plan` after one loss."""

    plan: Plan
    loss: LossCase

    @property
    def verdict(self) -> Verdict:
        return self.loss.verdict

    def data(self) -> dict[str, object]:
        lost, outcome, _ = self.loss
        if isinstance(outcome, Judgement):
            data = OfPlan.assessed(outcome).data()
        elif self.verdict == "refuted":
            data = without_plan([{"batch": self._orphan(), "reason": str(outcome)}])
        else:
            data = without_plan([]) | {"verdict": self.verdict, "undecided": str(outcome)}
        return data | {"without": list(lost), "L_intact": str(self.plan.load)}

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        lost, outcome, _ = self.loss
        if isinstance(outcome, Unrecoverable):
            none = "There is no recovery plan" if self.verdict == "refuted" else "No plan was built"
            yield [verdict_line(self.verdict, f"{none}: {outcome}.")]
            return
        if lost:
            title = f"The recovery plan without {', '.join(lost)}. With no loss, L is "
            batches = counted(len(self.plan.batches), "batch", "batches")
            yield [note(title, self.plan.load, f" on {batches}.")]
        yield from OfPlan.assessed(outcome).paragraphs(most)

    def _orphan(self) -> int | None:
        """The first batch that has no mapper left."""
        gone = set(self.loss.lost)
        for number, batch in enumerate(self.plan.batches):
            if gone.issuperset(batch.mappers):
                return number
        return None


@dataclass(frozen=True)
class OfTolerance(OfLoss):
    """The loss that decides whether `plan` survives every loss of up to `servers`."""

    servers: int
    tried: int
    whole: int

    def data(self) -> dict[str, object]:
        data = super().data()
        worst = data["L"] if self.verdict == "proved" else None
        counts = {"tolerate": self.servers, "losses": self.tried, "losses_whole": self.whole}
        return data | {"L_worst": worst} | counts

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        lost, outcome, _ = self.loss
        loss = f"loss of up to {counted(self.servers, 'server', 'servers')}"
        case = f"without {', '.join(lost)}" if lost else "with no loss"
        if isinstance(outcome, Unrecoverable) and self.verdict == "refuted":
            yield [verdict_line("refuted", f"Not every {loss} is survived: {outcome}.")]
        elif isinstance(outcome, Unrecoverable) or not outcome:
            yield from super().paragraphs(most)
            yield [note(f"So not every {loss} is proved: case {self.tried:,}, {case}, is not.")]
        else:
            plans = {"No loss": self.plan, f"Worst: {case}": outcome.plan}
            rows = [(name, plan.load, len(plan.batches)) for name, plan in plans.items()]
            cases = counted(self.tried, "case", "cases")
            yield [Table(("Case", "Load L", "Batches"), rows)]
            yield [
                note(f"z3 confirmed each server's whole view in {self.whole:,} of {cases}."),
                verdict_line("proved", f"Every {loss} is survived ({cases})."),
            ]


@dataclass(frozen=True)
class OfTheorem:
    """The asymmetric scheme, and every valid array, at every size."""

    lemmas: dict[Lemma, Verdict]

    @property
    def verdict(self) -> Verdict:
        return worst_of(self.lemmas.values())

    def data(self) -> dict[str, object]:
        from verify.report import formulas

        lemmas = []
        failures = []
        for lemma, verdict in self.lemmas.items():
            lemmas.append({"name": lemma.name, "statement": lemma.statement, "verdict": verdict})
            if verdict == "refuted":
                failures.append(NO_PLACE | {"reason": lemma.statement})
        compared = formulas.compare()._asdict()
        loads = {name: formulas.math(formula).text for name, formula in compared.items()}
        return {"verdict": self.verdict, "lemmas": lemmas, **loads, "failures": failures}

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        from verify.report import formulas

        for theorem in THEOREMS:
            rows = [(lemma.statement, self.lemmas[lemma]) for lemma in theorem.lemmas]
            yield [note(theorem.title), Table(("Lemma", "z3"), rows)]
        yield [note("The asymmetric scheme's load, from its counts:")]
        yield from formulas.for_all_sizes()
        why = (
            "The scheme is correct for all a, b, h and r*, and so is every valid array."
            if self.verdict == "proved"
            else "Not every lemma is proved."
        )
        yield [verdict_line(self.verdict, why)]
