"""What the prover returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from design.errors import InputError
from design.plan import Plan
from verify.evidence import Failure, Step, Verdict, Waste


@dataclass(frozen=True, eq=False, repr=False)
class Proof:
    """The verdict on a plan, with its evidence. `undecided` says why the prover stopped early."""

    plan: Plan
    verdict: Verdict
    failures: Sequence[Failure]
    waste: Sequence[Waste]
    shapes: int
    undecided: str | None
    _steps: Callable[[str], Sequence[Step]] = field(kw_only=True)

    def steps(self, server: str) -> Sequence[Step]:
        """One step for each part of each value that the server needs and has not mapped."""
        if self.verdict != "proved":
            raise InputError(f"only a proved plan has decoding steps; this one is {self.verdict}")
        if all(server != other.name for other in self.plan.servers):
            raise InputError(f"the plan has no server named {server!r}")
        return self._steps(server)

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    def __repr__(self) -> str:
        return (
            f"<Proof: {self.verdict}, L = {self.plan.load} with {len(self.plan.batches)} batches, "
            f"{len(self.failures)} failures>"
        )

    def _repr_html_(self) -> str:
        # Imported here to keep the executor's start-up short.
        from verify import document, report

        return document.as_html(report.paragraphs(self))
