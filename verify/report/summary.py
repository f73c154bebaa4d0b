"""A plan's figures, measured from its data, and its proof as JSON with no list cut short."""

from fractions import Fraction
from typing import NamedTuple

from msgspec import to_builtins

from design import schemes
from design.plan import Plan
from design.scheme import Setting
from verify.kernel.evidence import Failure, Witness
from verify.kernel.optimality import Assessment
from verify.kernel.prover import Judgement


class Load(NamedTuple):
    """A communication load, with the number of batches that it takes."""

    L: Fraction
    batches: int


def parameters(plan: Plan) -> dict[str, Fraction]:
    """K, λ, N, J (with sums), c and r; then the means r*, μ₁, μ₂ and β (with slow servers)."""
    fast = set(plan.fast)
    K = len(plan.servers)
    a = len(fast)
    r = plan.computation_load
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


def of_proof(proof: Judgement, assessment: Assessment | None) -> dict[str, object]:
    """Failures give their witness by its place in `witnesses`, since many may share one."""
    plan = proof.plan
    witnesses = dict.fromkeys(failure.witness for failure in proof.failures if failure.witness)
    places: dict[Witness | None, int] = {witness: n for n, witness in enumerate(witnesses)}
    return {
        "verdict": proof.verdict,
        **_figures(plan),
        **_formula(plan),
        **_optimality(assessment),
        "batches": len(plan.batches),
        "messages": len(plan.messages),
        "failures": [_failure(f, places.get(f.witness)) for f in proof.failures],
        "witnesses": to_builtins(list(places)),
        "waste": to_builtins(proof.waste),
        "undecided": proof.undecided,
        "shapes": proof.shapes,
        "whole": proof.whole,
    }


def without_plan(failures: list[dict[str, object]]) -> dict[str, object]:
    """A refutation that came before there was a plan. It has the usual keys, as nulls."""
    blank = dict.fromkeys(("server", "batch", "function"))
    return {
        "verdict": "refuted",
        **dict.fromkeys(("L", "L_uncoded", "L_lower_bound", "r", "batches", "messages")),
        **_optimality(None),
        "failures": [blank | failure for failure in failures],
    }


def _optimality(assessment: Assessment | None) -> dict[str, object]:
    if assessment is None:
        return dict.fromkeys(("gap", "optimal", "optimal_over"))
    data = assessment.standing.as_json()
    data["optimal_for_placement"] = assessment.best_for_placement
    if assessment.certificate:
        data["optimality"] = assessment.certificate.as_json()
    return data


def _figures(plan: Plan) -> dict[str, object]:
    exact = {"L": plan.load, "L_uncoded": plan.uncoded_load, "L_lower_bound": plan.lower_bound}
    exact |= {"L_counting_bound": plan.counting_bound, "L_receiving_bound": plan.receiving_bound}
    if (across := plan.load_across_racks) is not None:
        exact |= {"L_across_racks": across, "L_inside_racks": plan.load - across}
    if usual := conventional(plan):
        exact["L_conventional"] = usual.L
    data: dict[str, object] = {k: str(v) for k, v in (exact | parameters(plan)).items()}
    data |= {"K": len(plan.servers), "N": plan.functions, "J": plan.jobs}
    for key, loads in ("sent", plan.sent), ("received", plan.received):
        data[key] = {name: str(load) for name, load in loads.items()}
    if files := plan.files:
        data["files"] = [{"first": held[0], "last": held[-1]} for held in files]
    return data


def _formula(plan: Plan) -> dict[str, object]:
    if not plan.scheme:
        return {}
    from verify.report.formulas import borne_out

    found = borne_out(plan)
    if found is None or found.value is None:
        return {}
    closed_form = found.value if found.unreached is None else found.unreached
    return {
        "L_formula": str(found.value),
        "L_closed_form": str(closed_form),
        "reaches_formula": plan.load <= closed_form,
    }


def _failure(failure: Failure, witness: int | None) -> dict[str, object]:
    fields = ("server", "batch", "function", "message", "reason")
    return {field: getattr(failure, field) for field in fields} | {"witness": witness}
