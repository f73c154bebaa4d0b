"""What is known of how good a plan is. The planner and `verify` both say it in these words."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

BoundMethod = Literal["nested cuts", "restricted cuts", "counting"]

#: A fraction with a larger denominator is shown as a decimal.
LEGIBLE = 20_000
MOST_LISTED = 12

_IN_PLACE_OF_ALL_CUTS = {
    "restricted cuts": "Past 8 servers, the bound is from a restricted family of cuts.",
    "counting": "In place of nested cuts, the bound is the counting bound or what a server lacks.",
}


class Bound(NamedTuple):
    """A load that cannot be beaten with the plan's reducers."""

    load: Fraction
    #: Each server's, if the bound holds for every placement within it and not just the plan's.
    storage: tuple[Fraction, ...] | None = None

    @property
    def scope(self) -> str:
        if self.storage is None:
            return "this placement and these reducers"
        listed = ", ".join(map(legible, self.storage[:MOST_LISTED]))
        if len(self.storage) > MOST_LISTED:
            listed += ", …"
        return f"any placement within the storage ({listed}) and these reducers"


@dataclass(frozen=True)
class Standing:
    load: Fraction
    #: On shuffles of every kind.
    bound: Bound
    #: On one-shot XOR plans.
    one_shot: Bound | None = None
    #: How `bound` was found, if it was looked for.
    method: BoundMethod | None = None

    @property
    def gap(self) -> Fraction:
        return self.load - self.bound.load

    @property
    def optimal_over(self) -> Literal["all", "one-shot"] | None:
        if not self.gap:
            return "all"
        if self.one_shot and self.one_shot.load == self.load:
            return "one-shot"
        return None

    def as_json(self) -> dict[str, object]:
        return {
            "L_lower_bound": str(self.bound.load),
            "gap": str(self.gap),
            "optimal": not self.gap,
            "optimal_over": self.optimal_over,
            "bound_for": "placement" if self.bound.storage is None else "storage",
            "bound_method": self.method,
        }

    def sentences(self) -> list[str]:
        if not self.gap:
            return [f"Optimal: with {self.bound.scope}, no shuffle of any kind has a lower load."]
        interval = f"from {legible(self.bound.load)} to {legible(self.load)}"
        said = [f"With {self.bound.scope}, the least load of any shuffle is {interval}."]
        if self.one_shot:
            said.append(self._among_one_shot(self.one_shot))
        if self.method in _IN_PLACE_OF_ALL_CUTS:
            said.append(_IN_PLACE_OF_ALL_CUTS[self.method])
        return said

    def _among_one_shot(self, one_shot: Bound) -> str:
        scope = "" if one_shot.storage == self.bound.storage else f", with {one_shot.scope}"
        if one_shot.load == self.load:
            return f"No one-shot XOR plan has a lower load than this one{scope}."
        if one_shot.load > self.load:
            least = legible(one_shot.load)
            return f"This plan beats every one-shot XOR plan: those have L ≥ {least}{scope}."
        return f"One-shot XOR plans have L ≥ {legible(one_shot.load)}{scope}."


def legible(amount: Fraction) -> str:
    return str(amount) if amount.denominator <= LEGIBLE else f"{float(amount):.6f}"
