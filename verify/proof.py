"""Prove one plan."""

from design.plan import Plan
from verify.kernel.evidence import Judgement
from verify.kernel.prover import prove_with
from verify.kernel.solver import DEFAULT_TIMEOUT, Solver


class Proof(Judgement):
    """The verdict on a plan, with its evidence. A notebook shows it as a report."""

    def _repr_html_(self) -> str:
        from verify.report import document, sections  # Every job waits for `import verify`.

        return document.as_html(sections.paragraphs(self))


def prove(
    plan: Plan, *, timeout: float | None = DEFAULT_TIMEOUT, whole: bool | None = None
) -> Proof:
    """Decide whether every sender has its terms and every reducer decodes, for all contents.

    `timeout` is in seconds, for the whole proof; None means no limit. A malformed plan raises
    `InputError`.
    """
    return Proof(**vars(prove_with(plan, Solver(timeout), {})))
