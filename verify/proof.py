"""Prove one plan."""

from design.plan import Plan
from verify.kernel.prover import Judgement, Prover
from verify.kernel.solver import DEFAULT_TIMEOUT
from verify.search import settle


class Proof(Judgement):
    """The verdict on a plan, with its evidence. A notebook shows it as a report."""

    def _repr_html_(self) -> str:
        from verify.report import document, sections  # Every job waits for `import verify`.

        return document.as_html(sections.paragraphs(self))


def prove(
    plan: Plan, *, timeout: float | None = DEFAULT_TIMEOUT, whole: bool | None = None
) -> Proof:
    """Decide whether every sender can send and every reducer decodes, for all contents.

    `timeout` is in seconds, for the whole proof; None means no limit. z3 is also given each
    server's whole view: always if `whole` is True, never if False, and by default if that takes
    about a second at most. A malformed plan raises `InputError`.
    """
    return Proof(**vars(Prover(settle, timeout, whole).judge(plan)))
