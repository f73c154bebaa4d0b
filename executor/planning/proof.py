"""No plan runs without a proof."""

from design import Plan
from executor.errors import NotProved
from executor.planning import schedule
from verify import prove


def proved(plan: Plan, timeout: float | None, what: str = "the plan") -> schedule.Programs:
    """Each server's proved program."""
    proof = prove(plan, whole=False, **({"timeout": timeout} if timeout else {}))
    if proof.verdict == "refuted":
        first, more = proof.failures[0], len(proof.failures) - 1
        raise NotProved(
            f"{what} is refuted, so it was not run: server {first.server}, batch {first.batch}, "
            f"function {first.function}: {first.reason}"
            + f" (`python -m verify` shows {more} more)"
            * bool(more)
        )
    if proof.verdict != "proved":
        raise NotProved(
            f"{what} was not proved, so it was not run: {proof.undecided}; "
            "`proof_timeout` gives the prover longer",
            "unknown",
        )
    return {server.name: proof.program(server.name) for server in plan.servers}
