"""The state of a search for the quickest plan: the best so far, and the time left to look."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from design import limits
from design.errors import InputError
from design.plan import Plan
from design.planner.costs import Model, Prediction
from design.planner.placement import FixedShares, deal_functions
from design.planner.usage import Floats, Usage, usage_of
from design.planner.workload import Input
from design.scheme import SchemeInstance

#: plain maps each file once; local sends nothing; uncoded and coded map more and send less.
PlanKind = Literal["plain", "local", "uncoded", "coded"]
KINDS: tuple[PlanKind, ...] = get_args(PlanKind)

#: A less simple candidate must be this much quicker, by both measures. So small changes in what
#: was measured seldom change the plan.
MARGIN = 1.04
MARGIN_SECONDS = 0.25
#: Planning may take this share of the time that it could still save, up to so many seconds.
EFFORT = 0.03
MOST_SECONDS = 5.0
#: Servers, or links, are alike unless one is this many times as quick as the other.
ALIKE = 1.25
MOST_GAPS = 4
#: The best plan is built, to check its predicted time, if it has no more terms than this.
MOST_TERMS_CHECKED = 100_000


@dataclass(frozen=True)
class Candidate:
    """A plan and its predicted time. Most are built only if they win."""

    model: Model
    usage: Usage
    transport: str
    plan: Plan | Callable[[], Plan]
    #: If it is of a built-in scheme.
    instance: SchemeInstance | None = None

    def built(self) -> Plan:
        return self.plan if isinstance(self.plan, Plan) else self.plan()

    @cached_property
    def prediction(self) -> Prediction:
        return self.model.predict(self.usage, self.transport)

    @cached_property
    def seconds(self) -> float:
        return self.prediction.seconds

    @property
    def copies(self) -> float:
        return float(self.usage.mapped.sum())

    @cached_property
    def kind(self) -> PlanKind:
        if self.copies < 1 + 1e-9:
            return "plain"
        if self.usage.received.sum() < 1e-9:
            return "local"
        # With no XOR, a term has just two uses: its sender's and its receiver's.
        if self.usage.uses > 2.000001 * self.usage.terms:
            return "coded"
        return "uncoded"

    @cached_property
    def fits(self) -> bool:
        """Whether the plan would be within the limits on a plan's size."""
        if self.instance:
            return self.instance.size.fits()
        usage = self.usage
        # A message with n terms has about n receivers, and so n + n² uses.
        messages = usage.terms**2 / max(usage.uses - usage.terms, 1)
        size = limits.Size(
            batches=round(usage.batches),
            messages=round(messages),
            terms=round(usage.terms),
            mappings=round(usage.batches * self.copies),
        )
        return size.fits()


@dataclass
class Search:
    """Candidates are offered to it, for as long as it has time to `spend`."""

    model: Model
    input: Input
    transports: Sequence[str]
    functions: int | None
    kinds: Collection[PlanKind]
    #: Seconds that planning may take, however little it could save.
    patience: float
    candidates: list[Candidate] = field(default_factory=list)
    too_large: list[Candidate] = field(default_factory=list)
    #: Seconds, estimated from the sizes of problems and never timed, so the outcome is repeatable.
    spent: float = 0.0

    @cached_property
    def names(self) -> list[str]:
        return self.model.cluster.names

    @cached_property
    def fixed_shares(self) -> FixedShares:
        """The shares of the functions that the cluster fixes."""
        return [node.reduces for node in self.model.cluster.servers]

    @cached_property
    def ranking(self) -> list[int]:
        """The servers, from the most capable. Those that are alike keep their order."""
        capacities = self.model.capacities
        room = self.input.room
        return sorted(range(self.model.K), key=lambda k: (-capacities[k], -room[k]))

    @cached_property
    def server_counts(self) -> list[int]:
        """How many of the best servers to try: all, half, a quarter…, and those above a gap."""
        K = self.model.K
        capacities = self.model.capacities[self.ranking]
        widest_first = sorted(range(1, K), key=lambda n: capacities[n] / capacities[n - 1])
        wide = [n for n in widest_first[:MOST_GAPS] if capacities[n - 1] > ALIKE * capacities[n]]
        halves = [K // 2**halvings for halvings in range(K.bit_length())]
        return sorted({*wide, *halves}, reverse=True)

    def function_counts(self, weights: Sequence[float] | Floats) -> list[int]:
        """How many functions each server gets, in about these proportions."""
        return deal_functions(np.asarray(weights).tolist(), self.fixed_shares, self.functions)

    def built_candidate(self, plan: Plan, transport: str) -> Candidate:
        return Candidate(self.model, usage_of(plan, self.names, transport), transport, plan)

    def check_best(self) -> None:
        """Build the best and predict its time anew. Repeat if another is then the best.

        A built-in scheme's usage is exact, and a large plan's errors even out: neither is built.
        """
        while True:
            best = self.best
            if (
                isinstance(best.plan, Plan)
                or best.instance
                or best.usage.terms > MOST_TERMS_CHECKED
            ):
                return
            built = self.built_candidate(best.plan(), best.transport)
            self.candidates = [built if other is best else other for other in self.candidates]

    def offer(self, candidate: Candidate) -> None:
        if candidate.kind not in ("plain", *self.kinds):
            return
        if candidate.fits:
            self.candidates.append(candidate)
        else:
            self.too_large.append(candidate)

    @property
    def best(self) -> Candidate:
        """The simplest that is within the margin of the quickest."""
        if not self.candidates:
            raise InputError(
                f"every plan for these files is past the limit of {limits.MAX_SIZE}: "
                "use fewer functions, or fewer and larger files"
            )
        least = min(candidate.seconds for candidate in self.candidates)
        enough = max(least * MARGIN, least + MARGIN_SECONDS)
        quick = [candidate for candidate in self.candidates if candidate.seconds <= enough]
        return min(quick, key=self._complexity)

    def _complexity(self, candidate: Candidate) -> int:
        """Plain is simplest. Next, for unplaced input, is a scheme that a few flags describe."""
        if candidate.kind == "plain":
            return 0
        if candidate.instance and not self.input.placed:
            return 1
        return 2

    @property
    def worth_spending(self) -> float:
        """The seconds of planning that could still be repaid."""
        return EFFORT * (self.best.seconds - self.model.least_seconds - MARGIN_SECONDS)

    def spend(self, seconds: float) -> bool:
        """Take that much of the time for planning, if it is left."""
        allowed = max(self.patience, min(self.worth_spending, MOST_SECONDS))
        affordable = self.spent + seconds <= allowed
        if affordable:
            self.spent += seconds
        return affordable
