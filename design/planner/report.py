"""What the command `plan` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from design import describe, tables
from design.plan import Plan
from design.planner.choice import Choice
from design.planner.costs import PARTS
from design.planner.load import Optimum

MOST_ROWS = 32
#: A fraction with a larger denominator is shown as a decimal.
LEGIBLE = 20_000


@dataclass(frozen=True)
class Report:
    plan: Plan
    figures: Mapping[str, object]
    lines: Sequence[str]

    def as_json(self, output: str | None) -> dict[str, object]:
        plan = self.plan
        servers = [
            {"name": name, "maps": str(maps), "reduces": str(reduces), "sends": str(sends)}
            for name, maps, reduces, sends in self._rows()
        ]
        return {
            "L": str(plan.load),
            "L_uncoded": str(plan.uncoded_load),
            "r": str(plan.computation_load),
            "N": plan.functions,
            "batches": len(plan.batches),
            "messages": len(plan.messages),
            **self.figures,
            "servers": servers,
            "output": output,
        }

    def as_text(self) -> str:
        plan, rows = self.plan, self._rows()
        table = [[name, *map(_legible, shares)] for name, *shares in rows[:MOST_ROWS]]
        lines = tables.aligned([["server", "maps", "reduces", "sends"], *table], left=(0,))
        lines += [f"and {len(rows) - MOST_ROWS:,} more"] * (len(rows) > MOST_ROWS)
        summary = (
            f"L = {_legible(plan.load)} (uncoded {_legible(plan.uncoded_load)}), "
            f"r = {_legible(plan.computation_load)}, N = {plan.functions:,}, "
            f"{describe.counted(len(plan.batches), 'batch', 'batches')}, "
            f"{describe.counted(len(plan.messages), 'message', 'messages')}"
        )
        return "\n".join([*lines, "", summary, *self.lines])

    def _rows(self) -> list[tuple[str, Fraction, Fraction, Fraction]]:
        plan = self.plan
        unit = lcm(*(batch.share.denominator for batch in plan.batches))
        sizes = [int(batch.share * unit) for batch in plan.batches]
        return [
            (
                server.name,
                Fraction(sum(sizes[batch] for batch in plan.mapped[server.name]), unit),
                Fraction(len(server.reduces), plan.functions),
                plan.sent[server.name],
            )
            for server in plan.servers
        ]


def _legible(amount: Fraction) -> str:
    return str(amount) if amount.denominator <= LEGIBLE else f"{float(amount):.4f}"


def of_optimum(found: Optimum) -> Report:
    load, bound = found.plan.load, found.bound
    scope = "this placement" if found.over == "placement" else "any placement within this storage"
    scope += " and these shares of the functions"
    if load == bound:
        lines = [f"Optimal: with {scope}, no shuffle of any kind has a lower load."]
    else:
        gap = f"no shuffle of any kind has L < {_legible(bound)}"
        gap += f"; this plan's is {float(load / bound):.3g} times that." if bound else "."
        lines = [f"Optimal: with {scope}, no one-shot XOR plan has a lower load."] * found.optimal
        lines += [f"Bound: {gap}" if found.optimal else f"Bound: with {scope}, {gap}"]
    optimal = found.optimal or load == bound
    figures = {"L_lower_bound": str(bound), "gap": str(load - bound), "optimal": optimal}
    return Report(found.plan, figures, lines)


def of_choice(choice: Choice, names: Sequence[str]) -> Report:
    figures = {
        "L_lower_bound": str(choice.plan.lower_bound),
        "kind": choice.kind,
        "transport": choice.transport,
        "seconds": round(choice.predicted.seconds, 2),
        "parts": {part: round(getattr(choice.predicted, part), 2) for part in PARTS},
        "plain_seconds": round(choice.plain.seconds, 2),
        "left_out": [name for name in names if name not in choice.plan.mapped],
        "why": choice.why,
    }
    return Report(choice.plan, figures, [f"Chose {choice.why}."])
