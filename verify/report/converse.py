"""A checked bound as a chain of inequalities, which a person can add up by hand."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import lcm
from string import ascii_lowercase

from msgspec import to_builtins

from design.display import Cell, Math, Note, Paragraph, Table, note
from design.plan import Plan
from verify.kernel.bounds import CountingRule, Cut, Names, Rule, sides
from verify.kernel.optimality import Converse, placement_of

#: A longer proof is left to --latex and --json. In LaTeX, a table of this many rows fits a page.
MOST_ROWS = 36

_RULES = {
    "cut": "Cut: the rest of S must decode from V's messages what only V holds.",
    "count": "Count: a value that t of S hold and d of S want costs d/(t + d - 1) of its size.",
    "fall": "Fall: to know more leaves less that is news.",
}


def paragraphs(plan: Plan, converse: Converse, whole: bool) -> Iterator[Paragraph]:
    """With `whole`, the proof is written out however long it is."""
    rules = converse.nested_cuts.rules
    assumed = "It assumes independent values, an uncoded placement and no sums."
    if not converse.bound.load:
        return
    if len(rules) > MOST_ROWS and not whole:
        yield [note(f"The proof of the bound has {len(rules):,} rules: see --latex. {assumed}")]
        return
    writer = _ConverseWriter(plan, converse)
    yield [note(f"Proof of the bound. {assumed}"), *writer.definitions()]
    rows = writer.rows()
    step = MOST_ROWS if whole else len(rows)
    for start in range(0, len(rows), step):
        yield [Table(("Weight", "Rule", "Inequality"), rows[start : start + step])]
    yield [*writer.conclusion()]


def as_json(plan: Plan, converse: Converse) -> dict[str, object]:
    """As `converse` stands in a certificate."""
    order = {server.name: k for k, server in enumerate(plan.servers)}.__getitem__
    rules = to_builtins(list(converse.nested_cuts.rules))
    for rule in rules:
        for key in rule.keys() - {"rule", "weight"}:
            rule[key] = sorted(rule[key], key=order)
    rents = {name: str(rent) for name, rent in converse.rents.items()}
    return {"rules": rules, "rents": rents} if rents else {"rules": rules}


class _ConverseWriter:
    """Servers are written as letters or numbers, so that no name can be taken for mathematics."""

    def __init__(self, plan: Plan, converse: Converse) -> None:
        self._converse = converse
        self._nested_cuts = converse.nested_cuts
        self._taken_up = {rule.servers for rule in self._nested_cuts.rules}
        self._placement = placement_of(plan)
        self._names = [server.name for server in plan.servers]
        self._symbols = dict(zip(self._names, _symbols(self._names), strict=True))
        self._rents = {name: rent for name, rent in converse.rents.items() if rent}
        self._storage = dict(zip(self._names, converse.bound.storage or (), strict=False))
        self._scale = lcm(
            self._nested_cuts.scale, *(rent.denominator for rent in self._rents.values())
        )

    def definitions(self) -> Iterator[Note]:
        if list(self._symbols.values()) != self._names and self._names_a_server():
            legend = ", ".join(f"{symbol} = {name}" for name, symbol in self._symbols.items())
            yield note(f"Servers: {legend}.")
        yield _said(
            "$R(V | S)$ is the entropy of what the servers V send, given the earlier messages and "
            "all that servers outside S hold or want. $R(S)$ is $R(S | S)$, and $L ≥ R(all)$."
        )
        kinds = dict.fromkeys(map(_kind, self._nested_cuts.rules))
        yield from (note(_RULES[kind]) for kind in kinds)
        if self._storage and "count" in kinds:
            yield _said("$count(S)$ is that cost, for all that only S holds or wants.")
        if self._storage:
            yield _said(
                "Of the input, the share $x(V)$ is mapped only within V, and $m(k)$ is mapped by "
                "server k."
            )

    def _names_a_server(self) -> bool:
        return bool(self._rents) or any(
            sides(rule)[0] != self._nested_cuts.everyone for rule in self._nested_cuts.rules
        )

    def rows(self) -> list[Sequence[Cell]]:
        rows: list[Sequence[Cell]] = []
        for rule, weight in zip(self._nested_cuts.rules, self._nested_cuts.weights, strict=True):
            scaled = weight * self._scale // self._nested_cuts.scale
            rows.append((Fraction(scaled), _kind(rule), self._inequality(rule)))
        for name, rent in self._rents.items():
            fits = _math(f"{self._storage[name]} ≥ m({self._symbols[name]})")
            rows.append((rent * self._scale, "storage", fits))
        return rows

    def _inequality(self, rule: Rule) -> Math:
        senders, within = sides(rule)
        right = [self._constant(rule)]
        # An R that no other rule takes up is at least 0, and is left out.
        if within is not None and within in self._taken_up:
            right.append(self._entropy(senders, within))
        left = self._entropy(senders, rule.servers)
        return _math(f"{left} ≥ {' + '.join(filter(None, right)) or 0}")

    def _constant(self, rule: Rule) -> str:
        if not self._storage:
            return str(self._nested_cuts.constant(rule, self._placement) or "")
        if isinstance(rule, CountingRule):
            return f"count({self._set(rule.servers)})"
        if isinstance(rule, Cut) and (
            share := self._nested_cuts.constant(rule, {rule.senders: Fraction(1)})
        ):
            return f"{share}·x({self._set(rule.senders)})"
        return ""

    def _entropy(self, senders: Names, servers: Names) -> str:
        if senders == servers:
            return f"R({self._set(servers)})"
        return f"R({self._set(senders)} | {self._set(servers)})"

    def _set(self, servers: Names) -> str:
        if servers == self._nested_cuts.everyone:
            return "all"
        separator = "" if len(self._names) <= len(ascii_lowercase) else ","
        return separator.join(self._symbols[name] for name in self._names if name in servers)

    def conclusion(self) -> Iterator[Note]:
        bound = self._converse.bound.load
        loads = "L" if self._scale == 1 else f"{self._scale}·L"
        yield _said(
            "Add these with their weights. Server by server, the R on the left exceed those on "
            f"the right by at most ${loads}$."
        )
        total = f"{loads} ≥ {bound * self._scale}"
        if self._storage:
            refund = sum(rent * self._storage[name] for name, rent in self._rents.items())
            cheapest = (bound + refund) * self._scale
            total = f"{loads} + {refund * self._scale} ≥ {cheapest}"
            yield note(
                "If one set of servers maps all the input, the rest of the right is at least ",
                cheapest,
                ", whichever set it is. So it does for any mix of sets.",
            )
        if total == f"L ≥ {bound}":
            yield _said(f"So ${total}$.")
        else:
            yield _said(f"So ${total}$, and $L ≥ {bound}$.")


def _kind(rule: Rule) -> str:
    return str(rule.__struct_config__.tag)


def _symbols(names: Sequence[str]) -> Sequence[str]:
    if len(names) > len(ascii_lowercase):
        return [str(k + 1) for k in range(len(names))]
    if set(names) <= set(ascii_lowercase):
        return names
    return ascii_lowercase[: len(names)]


def _said(sentence: str) -> Note:
    """A sentence of our own, with no user's name in it, whose formulas are between $ signs."""
    parts: list[Cell] = []
    for place, text in enumerate(sentence.split("$")):
        parts.append(_math(text) if place % 2 else text)
    return Note(parts)


def _math(text: str) -> Math:
    latex = re.sub(r"(\d+)/(\d+)", r"\\tfrac{\1}{\2}", text)
    latex = re.sub(r"\ball\b|\bcount\b", r"\\mathrm{\g<0>}", latex)
    return Math(text, latex.replace("≥", r"\ge").replace("·", r"\,").replace("|", r"\mid"))
