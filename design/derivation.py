"""A scheme's load, derived with sympy from the count of its messages and values."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

import sympy

from design import exact, limits, schemes
from design.errors import InputError
from design.parameters import check_level, read_N_and_M
from design.plan import Plan
from design.scheme import Count, Scheme, tally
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
    return _derive(schemes.named(name, peers=peers))


def derive(plan: Plan) -> Derivation | None:
    """The derivation for the scheme that the plan claims, or None if it claims none we know."""
    claim = _claim(plan)
    if claim is None:
        return None
    setting, numbers = claim
    general = _derive(setting.scheme)
    numbers = {**numbers, a: setting.a, b: setting.b, K: setting.K}
    value = sum(
        share * Fraction(str(general.formula.subs({**numbers, r_star: t, r: t})))
        for t, share in setting.mix.items()
    )
    if setting.scheme is _PDA:
        even = (
            setting.functions % setting.a == 0 and (setting.M or 0) % (setting.b * numbers[F]) == 0
        )
    else:
        even = setting.is_even
    return replace(general, value=Fraction(value), exact=even)


def figures(plan: Plan) -> dict[str, Fraction]:
    """r_star, beta, mu1, mu2 and L_conventional, where the plan's scheme has them."""
    claim = _claim(plan)
    if claim is None:
        return {}
    setting, _ = claim
    found = {"mu1": setting.mu1} | ({"mu2": setting.mu2} if setting.mu2 else {})
    if setting.has_helpers:
        found = {"r_star": setting.level, "beta": setting.mu1 * setting.b, **found}
    conventional = Setting(schemes.named("conventional"), setting.K, 0, setting.r)
    return found | {"L_conventional": conventional.load}


_PDA = Scheme("pda", "slow", lambda n: range(n + 1), lambda *_: None, lambda *_: Count(F, S, 1))  # type: ignore


@cache
def _derive(scheme: Scheme) -> Derivation:
    n, t = (a, r_star) if scheme.senders == "slow" else (K, r)
    count = tally(scheme, scheme.count(n, t, sympy.binomial), n, b, h)
    steps = {
        "batches": count.batches,
        "values": count.values,
        "messages": count.messages,
        "values a message": sympy.sympify(count.message_size),
        "load": count.load,
    }
    return Derivation(tuple(steps.items()), sympy.factor(sympy.combsimp(count.load)))


def _claim(plan: Plan) -> tuple[Setting, dict[Any, int]] | None:
    record = plan.scheme
    if not isinstance(record, dict) or not all(isinstance(v, str | int) for v in record.values()):
        return None
    try:
        numbers = {}
        if record.get("name") == "pda":
            scheme = _PDA
            numbers[F] = exact.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
            numbers[S] = int(exact.read(record.get("S"), "S").value)
        else:
            scheme = schemes.named(record.get("name"), peers="r" in record)
        level = exact.read(record.get("r_star" if scheme.senders == "slow" else "r"), "r").value
        fast = sum(server.role == "fast" for server in plan.servers)
        N, M = read_N_and_M(plan.functions, record.get("M"))
        setting = Setting(scheme, fast, len(plan.servers) - fast, level, N, M)
        if not setting.a or (setting.has_helpers and not setting.b):
            return None
        check_level(scheme, setting.reducers, level)
    except InputError:
        return None
    return setting, numbers
