"""No plan runs unproved."""

from typing import TYPE_CHECKING

from design import Plan
from executor.errors import NotProved

if TYPE_CHECKING:
    from verify import Proof


def proved(plan: Plan, what: str = "the plan") -> "Proof":
    from verify import prove  # workers import this package, and have no use for z3

    proof = prove(plan)
    if proof.verdict == "refuted":
        first, more = proof.failures[0], len(proof.failures) - 1
        raise NotProved(
            f"{what} is refuted, so it was not run: server {first.server}, batch {first.batch}, "
            f"function {first.function}: {first.reason}"
            + f" (`python -m verify` shows {more} more)"
            * bool(more)
        )
    if proof.verdict != "proved":
        raise NotProved(f"{what} was not proved, so it was not run: {proof.undecided}", "unknown")
    return proof
