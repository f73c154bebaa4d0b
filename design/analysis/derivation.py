"""A scheme's load, derived with sympy from the count of its messages and values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from typing import Any

import sympy

from design import exact, limits, schemes
from design.errors import InputError
from design.formats.pda import array_setting
from design.parameters import check_level, family_setting, read_N_and_M
from design.plan import Plan
from design.scheme import Algebra, Count, Family, Quantity, Scheme, Totals
from design.setting import AnySetting, FamilySetting, Record, Setting


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)


a, b, h, K, N, r, F, S = map(_symbol, "abhKNrFS")
r_star = sympy.Symbol("r*", integer=True, nonnegative=True)


@dataclass(frozen=True)
class Derivation:
    """Labelled steps that end in the load, and the closed form that they simplify to.

    For a plan, `numbers` are its symbols' values, and `value` is the formula at them, mixed if r*
    is fractional. If `exact`, the plan's load must equal it: with uneven M or N it need not.
    """

    steps: tuple[tuple[str, Any], ...]
    formula: Any
    numbers: Mapping[Any, Fraction] = field(default_factory=dict)
    value: Fraction | None = None
    exact: bool = True

    @property
    def unreached(self) -> Fraction | None:
        """The formula at a fractional r* or r, if the mix of two whole ones stays above it."""
        if not self.is_mix:
            return None
        unmixed = evaluate(self.formula, self.numbers)
        return None if unmixed == self.value else unmixed

    @property
    def level(self) -> Any:
        """The symbol for how many reducers map each batch."""
        return r_star if r_star in self.numbers else r

    @property
    def is_mix(self) -> bool:
        return self.numbers.get(self.level, Fraction()).denominator > 1


def symbolic(name: str, *, peers: bool = False) -> Derivation:
    """The derivation for all sizes. `peers` picks the form of a scheme that takes r."""
    return _of_scheme(schemes.named(name, peers=peers))


def derive(plan: Plan) -> Derivation | None:
    """The derivation for the scheme that the plan claims, or None if the claim makes no sense."""
    setting = _claim(plan)
    if setting is None:
        return _of_columns_that_send(plan)
    found = _of_family(setting) if isinstance(setting, FamilySetting) else _of_arrays(setting)
    used = sympy.Tuple(*(count for _, count in found.steps)).free_symbols
    numbers = {symbol: Fraction(n) for symbol, n in found.numbers.items() if symbol in used}
    return replace(found, numbers=numbers, exact=setting.is_even)


def evaluate(expression: Any, numbers: Mapping[Any, Quantity]) -> Fraction:
    return Fraction(str(sympy.sympify(expression).subs(numbers).doit()))


def figures(plan: Plan) -> dict[str, Fraction]:
    """r_star, beta, mu1, mu2 and L_conventional, where the plan's scheme has them."""
    setting = _claim(plan)
    if setting is None:
        return {}
    found = {"mu1": setting.mu1} | ({"mu2": setting.mu2} if setting.mu2 else {})
    if isinstance(setting, FamilySetting):
        return found | {"r": setting.r}
    if setting.has_helpers:
        found = {"r_star": setting.level, "beta": setting.mu1 * setting.b, **found}
    conventional = Setting(schemes.named("conventional"), setting.K, 0, setting.r)
    return found | {"L_conventional": conventional.load}


def _of_arrays(setting: Setting) -> Derivation:
    scheme, level = setting.scheme, r_star if setting.has_helpers else r
    each = Fraction(setting.functions, setting.reducers)
    numbers: dict[Any, Any] = {a: setting.a, b: setting.b, K: setting.K, h: each}
    numbers[level] = setting.level
    if scheme.name == "pda":
        count = scheme.count(a, r_star, sympy.binomial)
        numbers |= {F: count.rows, S: count.cliques}
        general = _simplified(scheme.totals(Count(F, S, count.clique_size), a, b, h))
    else:
        general = _of_scheme(scheme)
    loads = (w * evaluate(general.formula, numbers | {level: t}) for t, w in setting.mix.items())
    return replace(general, numbers=numbers, value=sum(loads, Fraction()))


def _of_columns_that_send(plan: Plan) -> Derivation | None:
    """For a user's array with no slow server, of whose labels S2 occur twice, S3 thrice…"""
    record, servers = plan.scheme, len(plan.servers)
    if not isinstance(record, dict) or not isinstance(record.get("g"), dict):
        return None
    try:
        rows = exact.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
        files = read_N_and_M(None, record.get("M"))[1] or rows
        labels = {
            exact.whole(g, "g", servers): exact.whole(n, "S", limits.MAX_SIZE.messages)
            for g, n in record["g"].items()
        }
    except InputError:
        return None
    S_of = {g: _symbol(f"S{g}") for g in labels}
    messages = h * sum(g * S_of[g] for g in labels)
    sent = h * sum(Fraction(g, g - 1 or 1) * S_of[g] for g in labels)
    totals = Totals(F, messages, None, sent, values=F * K * h)
    numbers = {K: Fraction(servers), F: Fraction(rows), h: Fraction(plan.functions, servers)}
    numbers |= {S_of[g]: Fraction(n) for g, n in labels.items()}
    is_even = files % rows == plan.functions % servers == 0
    steps = _steps(totals, ("values sent", sent))
    return Derivation(steps, totals.load, numbers, evaluate(totals.load, numbers), is_even)


@cache
def _of_scheme(scheme: Scheme) -> Derivation:
    n, t = (a, r_star) if scheme.senders == "slow" else (K, r)
    return _simplified(scheme.totals(scheme.count(n, t, sympy.binomial), n, b, h))


def _of_family(setting: FamilySetting) -> Derivation:
    """A list of parameters keeps its length, and its items are the symbols x1, x2…"""
    symbols: dict[str, Any] = {}
    numbers: dict[Any, Any] = {}
    for name, given in setting.arguments.items():
        if isinstance(given, tuple):
            symbols[name] = tuple(_symbol(f"x{len(numbers) + i + 1}") for i in range(len(given)))
            numbers |= zip(symbols[name], given, strict=True)
        else:
            symbols[name] = _symbol(name)
            numbers[symbols[name]] = given
    numbers[N] = setting.functions
    general = _of_symbols(setting.scheme, **symbols)
    return replace(general, numbers=numbers, value=evaluate(general.formula, numbers))


@cache
def _of_symbols(family: Family, /, **symbols: Any) -> Derivation:
    totals = family.count(Algebra(sympy.binomial, _sum, sympy.Min, sympy.Max), N, **symbols)
    # Over one denominator, a sum of n fractions has 2ⁿ terms.
    is_sum = totals.load.has(sympy.Sum) or any(own.many for own in family.parameters)
    formula = totals.load if is_sum else _factored(totals.load)
    return Derivation(_steps(totals, ("values sent", totals.sent)), formula)


def _sum(term: Callable[[Quantity], Quantity], low: Quantity, high: Quantity) -> Any:
    index = sympy.Symbol("l", integer=True)
    return sympy.Sum(term(index), (index, low, high))


def _simplified(totals: Totals) -> Derivation:
    each = sympy.sympify(totals.sent) / totals.messages
    return Derivation(_steps(totals, ("values a message", each)), _factored(totals.load))


def _steps(totals: Totals, size: tuple[str, Any]) -> tuple[tuple[str, Any], ...]:
    counts = ("batches", totals.batches), ("values", totals.values), ("messages", totals.messages)
    return *counts, size, ("load", totals.load)


def _factored(load: Any) -> Any:
    simple = sympy.combsimp(load)
    # With K and a before r, a factor comes out as K − r, and not as −(−K + r).
    return sympy.factor(simple, *sorted(simple.free_symbols, key=str))


def _claim(plan: Plan) -> AnySetting | None:
    """The setting that the plan was built from, or else the one that its file names."""
    if isinstance(plan.scheme, Record):
        return plan.scheme.setting
    if not isinstance(plan.scheme, dict):
        return None
    record = {key: value for key, value in plan.scheme.items() if isinstance(value, exact.Number)}
    fast = len(plan.fast)
    try:
        setting = _read(record, fast, len(plan.servers) - fast, plan.functions)
    except InputError:
        return None
    return None if setting.has_helpers and not (setting.a and setting.b) else setting


def _read(record: dict[str, Any], fast: int, slow: int, functions: int) -> AnySetting:
    """A file's scheme, on the plan's own servers and functions."""
    if family := schemes.family(record.get("name")):
        own = {"K": fast + slow, "lam": Fraction(fast, fast + slow), "N": functions}
        return family_setting(family, record | own)
    N, M = read_N_and_M(functions, record.get("M"))
    if record.get("name") == "pda":
        rows = exact.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
        stars = exact.read(record.get("Z"), "Z").value
        if not 0 <= stars <= rows:
            raise InputError("Z must be from 0 to F")
        integers = exact.whole(record.get("S"), "S", limits.MAX_SIZE.messages, least=0)
        return array_setting(fast, slow, rows, stars, integers, N, M)
    scheme = schemes.named(record.get("name"), peers="r" in record)
    level = exact.read(record.get(scheme.level_argument), "r").value
    setting = Setting(scheme, fast, slow, level, N, M)
    check_level(scheme, setting.reducers, level)
    return setting
