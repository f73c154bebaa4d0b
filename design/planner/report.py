"""A plan that the planner found, as the command `plan` prints it and a notebook shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from design import display
from design.plan import Plan
from design.plan.standing import legible

MOST_ROWS = 32

_HEADER = ("server", "maps", "reduces", "sends")


@dataclass(frozen=True)
class PlanReport:
    plan: Plan
    #: What is known of the plan, as JSON data and in words.
    figures: Mapping[str, object]
    remarks: Sequence[str]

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
        table = display.aligned([_HEADER, *self._cells()], left=(0,))
        return "\n".join([*table, "", *self._lines()])

    def as_html(self) -> str:
        table = display.Table(_HEADER, self._cells())
        return display.as_html([[table, *map(display.note, self._lines())]])

    def _cells(self) -> list[list[str]]:
        rows = self._rows()
        cells = [[name, *map(legible, shares)] for name, *shares in rows[:MOST_ROWS]]
        if len(rows) > MOST_ROWS:
            cells.append([f"and {len(rows) - MOST_ROWS:,} more", "", "", ""])
        return cells

    def _lines(self) -> list[str]:
        plan = self.plan
        summary = (
            f"L = {legible(plan.load)} (uncoded {legible(plan.uncoded_load)}), "
            f"r = {legible(plan.computation_load)}, N = {plan.functions:,}, "
            f"{display.counted(len(plan.batches), 'batch', 'batches')}, "
            f"{display.counted(len(plan.messages), 'message', 'messages')}"
        )
        return [summary, *self.remarks]

    def _rows(self) -> list[tuple[str, Fraction, Fraction, Fraction]]:
        plan = self.plan
        return [
            (
                server.name,
                plan.stored[server.name],
                Fraction(len(server.reduces), plan.functions),
                plan.sent[server.name],
            )
            for server in plan.servers
        ]
