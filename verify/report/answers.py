"""The command's answers. Each has a verdict, JSON data and a report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

from design.display import Paragraph, Table, counted, note
from design.errors import Unrecoverable
from design.pda import Violation
from design.plan import Plan
from design.plan.standing import BoundMethod
from verify.kernel.evidence import Verdict
from verify.kernel.losses import LossCase
from verify.kernel.optimality import Assessment, Converse, assess
from verify.kernel.prover import Judgement
from verify.kernel.theorem import THEOREMS, Lemma
from verify.report import converse, sections, summary


def find_bound(plan: Plan, storage: Sequence[Fraction] | None) -> tuple[object, BoundMethod]:
    """The planner proposes a certificate. A proof that needs none does not wait for its imports."""
    from design.planner.certificate import find_evidence

    return find_evidence(plan, storage)


class Answer(Protocol):
    @property
    def verdict(self) -> Verdict: ...
    def data(self) -> dict[str, object]: ...
    def paragraphs(self, most: int) -> Iterator[Paragraph]: ...


@dataclass(frozen=True)
class OfPlan:
    """One plan's proof and, if it is proved, what is known of how good it is."""

    proof: Judgement
    assessment: Assessment | None
    #: Whether to give the proof of the bound too.
    with_converse: bool = False

    @classmethod
    def assessed(cls, proof: Judgement, optimal: bool = False) -> "OfPlan":
        """With `optimal` the best bound is looked for. A plan that does not work gets none."""
        if not proof:
            return cls(proof, None)
        return cls(proof, assess(proof.plan, find_bound if optimal else None), optimal)

    @property
    def verdict(self) -> Verdict:
        return self.proof.verdict

    @property
    def _converse(self) -> Converse | None:
        return self.assessment.converse if self.assessment and self.with_converse else None

    def data(self) -> dict[str, object]:
        data = summary.of_proof(self.proof, self.assessment)
        if self._converse:
            data["converse"] = converse.as_json(self.proof.plan, self._converse)
        return data

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        chain: Iterable[Paragraph] = ()
        if self._converse:
            whole = most > sections.SCREEN_ROWS
            chain = converse.paragraphs(self.proof.plan, self._converse, whole)
        elif self.with_converse and self.proof.plan.sums:
            chain = [[note("Nested cuts need independent values, so with sums they are not used.")]]
        return sections.paragraphs(self.proof, self.assessment, most, chain)


@dataclass(frozen=True)
class OfArray:
    """A table that is not a placement delivery array."""

    violations: Sequence[Violation]
    verdict: Verdict = "refuted"

    def data(self) -> dict[str, object]:
        return summary.without_plan(
            [{"reason": v.reason, "cells": v.cells} for v in self.violations]
        )

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        rows = ((violation.reason,) for violation in self.violations)
        header = "Broken rule; cells are (row, column), from 1"
        yield sections.cut_table((header,), rows, len(self.violations), most)
        yield [sections.verdict_line("refuted", "This is not a placement delivery array.")]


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
            data = summary.without_plan([{"batch": self._orphan(), "reason": str(outcome)}])
        else:
            data = summary.without_plan([]) | {"verdict": self.verdict, "undecided": str(outcome)}
        return data | {"without": list(lost), "L_intact": str(self.plan.load)}

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        lost, outcome, _ = self.loss
        if isinstance(outcome, Unrecoverable):
            none = "There is no recovery plan" if self.verdict == "refuted" else "No plan was built"
            yield [sections.verdict_line(self.verdict, f"{none}: {outcome}.")]
            return
        if lost:
            title = f"The recovery plan without {', '.join(lost)}. With no loss, L is "
            batches = counted(len(self.plan.batches), "batch", "batches")
            yield [note(title, self.plan.load, f" on {batches}.")]
        yield from OfPlan.assessed(outcome).paragraphs(most)

    def _orphan(self) -> int | None:
        gone = set(self.loss.lost)
        return next(
            (n for n, b in enumerate(self.plan.batches) if gone.issuperset(b.mappers)), None
        )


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
            yield [sections.verdict_line("refuted", f"Not every {loss} is survived: {outcome}.")]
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
                sections.verdict_line("proved", f"Every {loss} is survived ({cases})."),
            ]


@dataclass(frozen=True)
class OfTheorem:
    """The asymmetric scheme, and every valid array, at every size."""

    lemmas: dict[Lemma, Verdict]

    @property
    def verdict(self) -> Verdict:
        verdicts = self.lemmas.values()
        if "refuted" in verdicts:
            return "refuted"
        return "unknown" if "unknown" in verdicts else "proved"

    def data(self) -> dict[str, object]:
        from verify.report import formulas

        return {
            "verdict": self.verdict,
            "lemmas": [
                {"name": lemma.name, "statement": lemma.statement, "verdict": verdict}
                for lemma, verdict in self.lemmas.items()
            ],
            **{key: formulas.math(f).text for key, f in formulas.compare()._asdict().items()},
            "failures": [
                dict.fromkeys(("server", "batch", "function")) | {"reason": lemma.statement}
                for lemma, verdict in self.lemmas.items()
                if verdict == "refuted"
            ],
        }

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
        yield [sections.verdict_line(self.verdict, why)]
