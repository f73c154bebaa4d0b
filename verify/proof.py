"""Prove one plan."""

from design import document
from design.errors import InputError
from design.plan import Plan
from verify.kernel.prover import Judgement, Prover
from verify.kernel.solver import DEFAULT_TIMEOUT
from verify.search import settle


class Proof(Judgement):
    """The verdict on a plan, with its evidence. A notebook shows it as a report."""

    def _repr_html_(self) -> str:
        # Imported late, since every job waits for `import verify`.
        from verify.kernel.optimality import check_optimality
        from verify.report import sections

        optimality = check_optimality(self.plan) if self else None
        return document.as_html(sections.paragraphs(self, optimality=optimality))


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
