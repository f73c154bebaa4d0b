"""A plan's parameters and loads, measured from its data. The `scheme` field has no say."""

from fractions import Fraction
from typing import NamedTuple

from design import schemes
from design.plan import Plan
from design.setting import Setting


class Load(NamedTuple):
    """A communication load, with the number of batches that it takes."""

    L: Fraction
    batches: int


def parameters(plan: Plan) -> dict[str, Fraction]:
    """K, λ, N, J (with sums), c and r; then the means r*, μ₁, μ₂ and β (with slow servers)."""
    fast = set(plan.fast)
    K, a, r = len(plan.servers), len(fast), plan.computation_load
    found = {"K": Fraction(K), "lambda": Fraction(a, K), "N": Fraction(plan.functions)}
    if plan.sums:
        found["J"] = Fraction(plan.jobs)
    found |= {"c": plan.needed_computation, "r": r}
    if not 0 < a < K:
        return found
    r_star = sum((plan.stored[name] for name in fast), Fraction()) / plan.jobs
    if all(server.name in fast for server in plan.servers if server.reduces):
        found["r_star"] = r_star
    found |= {"mu1": r_star / a, "mu2": (r - r_star) / (K - a)}
    if found["mu2"]:
        found["beta"] = found["mu1"] / found["mu2"]
    return found


def conventional(plan: Plan) -> Load | None:
    """Conventional coded MapReduce on the same servers at the same r, if it does the same job."""
    if plan.computation_load < 1 or plan.sums or any(names[1:] for names in plan.reducers):
        return None
    setting = Setting(schemes.named("conventional"), len(plan.servers), 0, plan.computation_load)
    return Load(setting.load, setting.size.batches)
