"""Prove or refute any coded shuffle plan, however it was made.

search/    proposes how each server decodes, or why it cannot
kernel/    checks each proposal, and alone gives the verdict
report/    writes the verdict out
"""

from typing import TYPE_CHECKING

from design import display
from design.errors import InputError
from design.plan import Plan
from verify.kernel.evidence import Add, Failure, Send, Step
from verify.kernel.prover import Judgement, Prover
from verify.kernel.solver import DEFAULT_TIMEOUT
from verify.search import settle

if TYPE_CHECKING:
    from design.plan.standing import Standing


__all__ = ["Add", "Failure", "Proof", "Send", "Step", "prove"]


class Proof(Judgement):
    """The verdict on a plan, with its evidence. A notebook shows it as a report."""

    def standing(self) -> "Standing":
        """Find and check the best bound on the load of a proved plan, as `--optimal` does."""
        # Imported late, since every job waits for `import verify`.
        from verify.report.one_plan import OfPlan

        assessment = OfPlan.assessed(self, optimal=True).assessment
        if assessment is None:
            raise InputError(f"only a proved plan can be optimal; this one is {self.verdict}")
        return assessment.standing

    def _repr_html_(self) -> str:
        from verify.report.one_plan import SCREEN_ROWS, OfPlan

        return display.as_html(OfPlan.assessed(self).paragraphs(SCREEN_ROWS))


def prove(
    plan: Plan, *, timeout: float | None = DEFAULT_TIMEOUT, whole: bool | None = None
) -> Proof:
    """Decide whether every sender can send and every reducer decodes, for all contents.

    `timeout` is in seconds, for the whole proof; None means no limit. z3 is also given each
    server's whole view: always if `whole` is True, never if False, and by default if that takes
    about a second at most. A malformed plan raises `InputError`.
    """
    if whole not in (True, False, None):
        raise InputError(f"`whole` must be True, False or None; got {whole!r}")
    return Proof(**vars(Prover(settle, timeout, whole).judge(plan)))
