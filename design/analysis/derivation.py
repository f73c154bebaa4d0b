"""A scheme's load, derived with sympy from the count of its messages and values."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

import sympy

from design import exact, limits, schemes
from design.errors import InputError
from design.formats.pda import array_setting
from design.parameters import check_level, read_N_and_M
from design.plan import Plan
from design.scheme import Count, Scheme, Totals, totals
from design.setting import Setting

a, b, h, K, r, F, S = sympy.symbols("a b h K r F S", integer=True, positive=True)
r_star = sympy.Symbol("r*", integer=True, nonnegative=True)


@dataclass(frozen=True)
class Derivation:
    """Labelled steps that end in the load, and the closed form that they simplify to.

    For a plan, `value` is the formula at its parameters, mixed if r* is fractional, and `exact`
    says whether the plan's own load must equal it: with uneven M or N it need not.
    """

    steps: tuple[tuple[str, Any], ...]
    formula: Any
    value: Fraction | None = None
    exact: bool = True


def symbolic(name: str, *, peers: bool = False) -> Derivation:
    """The derivation for all sizes. `peers` picks the form of a scheme that takes r."""
    return _of_scheme(schemes.named(name, peers=peers))


def derive(plan: Plan) -> Derivation | None:
    """The derivation for the scheme that the plan claims, or None if the claim makes no sense."""
    setting = _claim(plan)
    if setting is None:
        return None
    numbers = {a: setting.a, b: setting.b, K: setting.K}
    if setting.scheme.name == "pda":
        count = setting.scheme.count(a, r_star, sympy.binomial)
        numbers |= {F: count.rows, S: count.cliques}
        general = _simplified(totals(setting.scheme, Count(F, S, count.clique_size), a, b, h))
    else:
        general = _of_scheme(setting.scheme)
    value = sum(
        share * Fraction(str(general.formula.subs({**numbers, r_star: t, r: t})))
        for t, share in setting.mix.items()
    )
    return replace(general, value=Fraction(value), exact=setting.is_even)


def figures(plan: Plan) -> dict[str, Fraction]:
    """r_star, beta, mu1, mu2 and L_conventional, where the plan's scheme has them."""
    setting = _claim(plan)
    if setting is None:
        return {}
    found = {"mu1": setting.mu1} | ({"mu2": setting.mu2} if setting.mu2 else {})
    if setting.has_helpers:
        found = {"r_star": setting.level, "beta": setting.mu1 * setting.b, **found}
    conventional = Setting(schemes.named("conventional"), setting.K, 0, setting.r)
    return found | {"L_conventional": conventional.load}


@cache
def _of_scheme(scheme: Scheme) -> Derivation:
    n, t = (a, r_star) if scheme.senders == "slow" else (K, r)
    return _simplified(totals(scheme, scheme.count(n, t, sympy.binomial), n, b, h))


def _simplified(count: Totals) -> Derivation:
    steps = {
        "batches": count.batches,
        "values": count.values,
        "messages": count.messages,
        "values a message": sympy.sympify(count.message_size),
        "load": count.load,
    }
    # Expanding the numerator turns −(−K + r) into K − r.
    top, bottom = sympy.fraction(sympy.factor(sympy.combsimp(count.load)))
    return Derivation(tuple(steps.items()), sympy.expand(top) / bottom)


def _claim(plan: Plan) -> Setting | None:
    """The setting that `plan.scheme` names, on the plan's own servers and functions."""
    if not isinstance(plan.scheme, dict):
        return None
    record = {key: value for key, value in plan.scheme.items() if isinstance(value, exact.Number)}
    fast = sum(server.role == "fast" for server in plan.servers)
    try:
        setting = _read(record, fast, len(plan.servers) - fast, plan.functions)
    except InputError:
        return None
    return None if setting.has_helpers and not (setting.a and setting.b) else setting


def _read(record: dict[str, Any], fast: int, slow: int, functions: int) -> Setting:
    N, M = read_N_and_M(functions, record.get("M"))
    if record.get("name") == "pda":
        rows = exact.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
        stars = exact.whole(record.get("Z"), "Z", rows, least=0)
        integers = exact.whole(record.get("S"), "S", limits.MAX_SIZE.messages, least=0)
        return array_setting(fast, slow, rows, stars, integers, N, M)
    scheme = schemes.named(record.get("name"), peers="r" in record)
    level = exact.read(record.get("r_star" if scheme.senders == "slow" else "r"), "r").value
    setting = Setting(scheme, fast, slow, level, N, M)
    check_level(scheme, setting.reducers, level)
    return setting
