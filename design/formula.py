"""A scheme's load, derived with sympy from the count of its messages and values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol

from design import limits, parse, schemes
from design.errors import InputError
from design.parameters import check_r_star, family_instance, read_M, read_N
from design.pda import array_instance
from design.plan import Plan
from design.scheme import Algebra, Count, Family, Quantity, Scheme, SchemeInstance, Totals


def _symbol(name: str) -> Symbol:
    return Symbol(name, integer=True, positive=True)


a, b, h, K, N, r, F, S = map(_symbol, "abhKNrFS")
r_star = Symbol("r*", integer=True, nonnegative=True)


class Counted(NamedTuple):
    """One line of a derivation."""

    label: str
    count: Quantity


@dataclass(frozen=True)
class LoadDerivation:
    """Labelled steps that end in the load, and the closed form that they simplify to.

    For a plan, `numbers` are its symbols' values, and `value` is the formula at them, mixed if r*
    is fractional. If `exact`, the plan's load must equal it: with uneven M or N it need not.
    """

    steps: tuple[Counted, ...]
    formula: Expr
    numbers: Mapping[Symbol, Fraction] = field(default_factory=dict)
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
    def r_star_symbol(self) -> Symbol:
        """The symbol for how many reducers map each batch."""
        return r_star if r_star in self.numbers else r

    @property
    def is_mix(self) -> bool:
        return self.numbers.get(self.r_star_symbol, Fraction()).denominator > 1


def symbolic(name: str, *, peers: bool = False) -> LoadDerivation:
    """The derivation for all sizes. `peers` picks the form of a scheme that takes r."""
    return _of_scheme(schemes.named(name, peers=peers))


def derive(plan: Plan) -> LoadDerivation | None:
    """The derivation for the scheme that the plan claims, or None if the claim makes no sense."""
    instance = _claim(plan)
    if instance is None:
        return _of_columns_that_send(plan)
    if isinstance(instance.scheme, Family):
        found = _of_family(instance.scheme, instance)
    else:
        found = _of_arrays(instance)
    counts = [step.count for step in found.steps]
    used = sympy.Tuple(*counts).free_symbols
    numbers = {symbol: Fraction(n) for symbol, n in found.numbers.items() if symbol in used}
    return replace(found, numbers=numbers, exact=instance.is_even)


def evaluate(expression: Quantity, numbers: Mapping[Symbol, Quantity]) -> Fraction:
    return Fraction(str(sympy.sympify(expression).subs(numbers).doit()))


def figures(plan: Plan) -> dict[str, Fraction]:
    """What the scheme that the plan names says of μ₁, μ₂, and r or else r* and β."""
    instance = _claim(plan)
    if instance is None:
        return {}
    found = {"mu1": instance.mu1}
    if instance.mu2:
        found["mu2"] = instance.mu2
    if instance.slow_servers_send:
        found["r_star"] = instance.r_star
        found["beta"] = instance.mu1 * instance.b
    elif isinstance(instance.scheme, Family):
        found["r"] = instance.r
    return found


def _of_arrays(instance: SchemeInstance) -> LoadDerivation:
    scheme = instance.scheme
    symbol = r_star if instance.slow_servers_send else r
    numbers: dict[Symbol, Quantity] = {
        a: instance.a,
        b: instance.b,
        K: instance.K,
        h: Fraction(instance.functions, instance.reducers),
        symbol: instance.r_star,
    }
    if scheme.name == "pda":
        count = scheme.count(a, r_star, sympy.binomial)
        numbers |= {F: count.rows, S: count.cliques}
        general = _simplified(scheme.totals(Count(F, S, count.clique_size), a, b, h))
    else:
        general = _of_scheme(scheme)
    value = Fraction()
    for whole, share in instance.mix.items():
        value += share * evaluate(general.formula, numbers | {symbol: whole})
    return replace(general, numbers=numbers, value=value)


def _of_columns_that_send(plan: Plan) -> LoadDerivation | None:
    """For a user's array with no slow server, of whose labels S2 occur twice, S3 thrice…"""
    record = plan.scheme
    if not isinstance(record, dict) or not isinstance(record.get("g"), dict):
        return None
    servers = len(plan.servers)
    labels = {}
    try:
        rows = parse.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
        files = read_M(record.get("M")) or rows
        for g, n in record["g"].items():
            labels[parse.whole(g, "g", servers)] = parse.whole(n, "S", limits.MAX_SIZE.messages)
    except InputError:
        return None
    numbers = {K: Fraction(servers), F: Fraction(rows), h: Fraction(plan.functions, servers)}
    messages = 0
    sent = 0
    for g, n in labels.items():
        symbol = _symbol(f"S{g}")
        numbers[symbol] = Fraction(n)
        messages += g * symbol
        sent += Fraction(g, max(g - 1, 1)) * symbol  # a label that occurs once is sent whole
    totals = Totals(F, h * messages, None, h * sent, values=F * K * h)
    is_even = files % rows == 0 and plan.functions % servers == 0
    steps = _steps(totals, Counted("values sent", totals.sent))
    return LoadDerivation(steps, totals.load, numbers, evaluate(totals.load, numbers), is_even)


@cache
def _of_scheme(scheme: Scheme) -> LoadDerivation:
    if scheme.slow_servers_send:
        return _simplified(scheme.totals(scheme.count(a, r_star, sympy.binomial), a, b, h))
    return _simplified(scheme.totals(scheme.count(K, r, sympy.binomial), K, b, h))


def _of_family(family: Family, instance: SchemeInstance) -> LoadDerivation:
    """A list of parameters keeps its length, and its items are the symbols x1, x2…"""
    symbols = {}
    numbers: dict[Symbol, Quantity] = {}
    for name, given in instance.arguments.items():
        if isinstance(given, tuple):
            items = []
            for item in given:
                items.append(_symbol(f"x{len(numbers) + 1}"))
                numbers[items[-1]] = item
            symbols[name] = tuple(items)
        else:
            symbols[name] = _symbol(name)
            numbers[symbols[name]] = given
    numbers[N] = instance.functions
    general = _of_symbols(family, **symbols)
    return replace(general, numbers=numbers, value=evaluate(general.formula, numbers))


@cache
def _of_symbols(family: Family, /, **symbols: Symbol | tuple[Symbol, ...]) -> LoadDerivation:
    totals = family.count_plan(Algebra(sympy.binomial, _sum, sympy.Min, sympy.Max), N, **symbols)
    steps = _steps(totals, Counted("values sent", totals.sent))
    if totals.load.has(sympy.Sum) or any(own.many for own in family.parameters):
        # Over one denominator, a sum of n fractions has 2ⁿ terms.
        return LoadDerivation(steps, totals.load)
    return LoadDerivation(steps, _factored(totals.load))


def _sum(term: Callable[[Quantity], Quantity], low: Quantity, high: Quantity) -> Expr:
    index = Symbol("l", integer=True)
    return sympy.Sum(term(index), (index, low, high))


def _simplified(totals: Totals) -> LoadDerivation:
    each = sympy.sympify(totals.sent) / totals.messages
    return LoadDerivation(_steps(totals, Counted("values a message", each)), _factored(totals.load))


def _steps(totals: Totals, size: Counted) -> tuple[Counted, ...]:
    return (
        Counted("batches", totals.batches),
        Counted("values", totals.values),
        Counted("messages", totals.messages),
        size,
        Counted("load", totals.load),
    )


def _factored(load: Expr) -> Expr:
    simple = sympy.combsimp(load)
    # With K and a before r, a factor comes out as K − r, and not as −(−K + r).
    return sympy.factor(simple, *sorted(simple.free_symbols, key=str))


def _claim(plan: Plan) -> SchemeInstance | None:
    """The instance that the plan's `scheme` names, if that makes sense on the plan's servers."""
    if not isinstance(plan.scheme, dict):
        return None
    record = {key: value for key, value in plan.scheme.items() if isinstance(value, parse.Number)}
    fast = len(plan.fast)
    slow = len(plan.servers) - fast
    try:
        instance = _read(record, fast, slow, plan.functions)
    except InputError:
        return None
    if instance.slow_servers_send and not (fast and slow):
        return None
    return instance


def _read(
    record: Mapping[str, parse.Number], fast: int, slow: int, functions: int
) -> SchemeInstance:
    """A file's scheme, on the plan's own servers and functions."""
    N = read_N(functions)
    M = read_M(record.get("M"))
    if record.get("name") == "pda":
        rows = parse.whole(record.get("F"), "F", limits.MAX_SIZE.batches)
        stars = parse.number(record.get("Z"), "Z").value
        if not 0 <= stars <= rows:
            raise InputError("Z must be from 0 to F")
        integers = parse.whole(record.get("S"), "S", limits.MAX_SIZE.messages, least=0)
        return array_instance(fast, slow, rows, stars, integers, N, M)
    scheme = schemes.named(record.get("name"), peers="r" in record)
    if isinstance(scheme, Family):
        servers = {"K": fast + slow, "lam": Fraction(fast, fast + slow)}
        return family_instance(scheme, {**record, **servers, "N": N})
    claimed = parse.number(record.get(scheme.r_star_argument), "r").value
    instance = SchemeInstance(scheme, fast, slow, claimed, N, M)
    check_r_star(scheme, instance.reducers, claimed)
    return instance
