"""What sympy derives from the schemes' counts. Import it late: sympy takes longer than a proof."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import sympy

from design import formula
from design.display import Cell, Math, Note, Paragraph, Table, note
from design.formula import K, LoadDerivation, a, r, r_star
from design.plan import Plan

L, lam = sympy.symbols("L lambda", positive=True)


class FormulaComparison(NamedTuple):
    """The asymmetric scheme against no coding, and against the conventional scheme."""

    L: sympy.Basic
    L_uncoded: sympy.Basic
    gain: sympy.Basic
    L_conventional: sympy.Basic
    beats_conventional: sympy.Basic


def compare() -> FormulaComparison:
    """Simplify and solve; no result is typed in."""
    load, uncoded = (formula.symbolic(name).formula for name in ("asymmetric", "uncoded"))
    conventional = formula.symbolic("conventional").formula.subs(r, r_star + 1)
    saving = sympy.factor((conventional - load).subs(a, lam * K))
    (boundary,) = sympy.solve(saving, lam)
    # What is left beside the root keeps one sign, which says on which side the saving is positive.
    positive = sympy.simplify(saving / (boundary - lam)).is_positive
    relation = {True: sympy.Lt, False: sympy.Gt}[positive](lam, boundary)
    return FormulaComparison(load, uncoded, sympy.simplify(uncoded / load), conventional, relation)


def borne_out(plan: Plan, measured: Mapping[str, Fraction]) -> LoadDerivation | None:
    """The derivation for the scheme that the plan names, unless what is `measured` denies it."""
    found = formula.derive(plan)
    # Dealing files unevenly moves every figure, which leaves nothing to hold against the formula.
    if found is None or (not found.exact and plan.files):
        return found
    for name, claimed in formula.figures(plan).items():
        if name in measured and measured[name] != claimed:
            return None
    counted = {"batches": len(plan.batches), "messages": len(plan.messages)}
    for label, count in found.steps:
        # A count holds only at whole values: not for a mix of plans, nor for an uneven N.
        symbols = sympy.sympify(count).free_symbols
        whole = all(found.numbers[symbol].denominator == 1 for symbol in symbols)
        if whole and label in counted and counted[label] != formula.evaluate(count, found.numbers):
            return None
    if found.exact and plan.load != found.value:
        return None
    return found


def math(expression: sympy.Basic | int) -> Math:
    """An expression as the papers write it."""
    plain = sympy.sstr(sympy.sympify(expression).subs(r_star, sympy.Symbol("r_star")))
    signs = {"**": "^", "*": "·", "r_star": "r*", "binomial": "C", "lambda": "λ"}
    signs |= {"Sum": "Σ", "Min": "min", "Max": "max"}
    for python, written in signs.items():
        plain = plain.replace(python, written)
    return Math(plain, sympy.latex(expression, symbol_names={r_star: "{r^*}"}))


def counting(found: LoadDerivation) -> Paragraph:
    """The counts, the load that they make, and what that simplifies to."""
    *counts, (_, load) = found.steps
    texts, latex = zip(*dict.fromkeys(map(math, (L, load, found.formula))), strict=True)
    return [
        Table([label.capitalize() for label, _ in counts], [[math(n) for _, n in counts]]),
        note(Math(" = ".join(texts), " = ".join(latex))),
    ]


def for_all_sizes() -> Iterator[Paragraph]:
    """The asymmetric scheme's derivation, and how its load compares."""
    yield counting(formula.symbolic("asymmetric"))
    _, uncoded, gain, conventional, relation = map(math, compare())
    yield [
        note("Uncoded, the load is ", uncoded, ", so coding gains a factor r = ", gain, "."),
        note("At the same r, the conventional scheme has ", conventional, "."),
        note("The asymmetric load is the lower exactly when ", relation, "."),
    ]


def for_plan(plan: Plan, measured: Mapping[str, Fraction]) -> Paragraph:
    """The derivation, set beside the load counted from the plan."""
    found = borne_out(plan, measured)
    if found is None or found.value is None:
        return [note("No formula is shown: the plan's scheme field gives none that fits it.")]
    line: list[Cell] = ["At "]
    for symbol, value in found.numbers.items():
        line += math(symbol), f" = {value}, "
    line += "a mix of two plans gives " if found.is_mix else "that is ", found.value
    if found.value == plan.load:
        line.append(", as counted from the plan.")
    else:
        line += " if M and N divide evenly. Counted from this plan, L is ", plan.load, "."
    return [*counting(found), Note(line), *_shortfall(found)]


def _shortfall(found: LoadDerivation) -> Iterator[Note]:
    if (unreached := found.unreached) is not None:
        symbol = math(found.r_star_symbol)
        yield note(
            "A fractional ", symbol, " does not reach the formula, which gives ", unreached, "."
        )
