"""What an experiment measured, as a table, JSON, CSV or a chart."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape
from typing import TYPE_CHECKING, Any

from design import display
from design.display import readable_size
from executor.lab.trials import ExperimentRow

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS = {
    "namespaces": (
        "Network: namespaces. The workers multicast on a closed network, and the kernel holds them "
        "to a shared {rate}."
    ),
    "paced": (
        "Network: paced. A shared {rate} is emulated on loopback. Each message takes its time and "
        "is counted once, as a multicast would be, though each receiver gets a copy by TCP."
    ),
}


@dataclass(frozen=True, repr=False)
class Experiment:
    #: "namespaces" or "paced".
    network: str
    #: Of the shared medium, in bytes a second.
    rate: float
    rows: Sequence[ExperimentRow]

    def to_json(self) -> dict[str, Any]:
        """As `--json` prints it. Exact numbers are strings."""
        rows = []
        for row in self.rows:
            figures = _with_fractions_as(str, row)
            rows.append({**figures, "report": {**row.report.to_json(), "output": None}})
        return {"network": self.network, "note": self._method(), "rows": rows}

    def to_csv(self) -> str:
        """Every number is a decimal, for a spreadsheet."""
        rows = [{**_with_fractions_as(_decimal, row), "network": self.network} for row in self.rows]
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def figure(self) -> "Figure":
        """Each row's time and bytes, with the proved load marked on the bytes."""
        from executor.lab.chart import chart  # matplotlib is slow to import

        return chart(self.rows, f"{self._title()}\nnetwork: {self.network}")

    def __repr__(self) -> str:
        lines = display.aligned(self._table(), left=[3])
        return "\n".join(
            [self._title(), "", *lines, "", "Every output was checked.", self._method()]
        )

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        table = display.html_table(header, rows)
        return f"<p>{escape(self._title())}</p>{table}<p>{escape(self._method())}</p>"

    def _title(self) -> str:
        first = self.rows[0]
        size = readable_size(first.report.to_json()["input_bytes"])
        return f"{size} on {first.K} workers that share {self._readable_rate()}"

    def _method(self) -> str:
        return METHODS[self.network].format(rate=self._readable_rate())

    def _readable_rate(self) -> str:
        return f"{self.rate * 8 / 10**6:g} Mbit/s"

    def _table(self) -> list[Sequence[str]]:
        setting = ("λ", "r*", "slowdown", "scheme", "r")
        measured = ("seconds", "sent", "L proved", "L measured", "slow share")
        return [(*setting, *measured), *map(_cells, self.rows)]


def _cells(row: ExperimentRow) -> Sequence[str]:
    seconds = f"{row.seconds:.2f}"
    if row.seconds_least < row.seconds_most:
        seconds += f" ({row.seconds_least:.2f}–{row.seconds_most:.2f})"
    return (
        str(row.lam),
        str(row.r_star),
        _decimal(row.slowdown),
        row.scheme,
        str(row.r),
        seconds,
        readable_size(row.wire_bytes),
        f"{row.L_planned} = {float(row.L_planned):.3f}",
        f"{row.L_measured:.3f}",
        "" if row.slow_share is None else f"{row.slow_share:.0%}",
    )


def _decimal(number: Fraction) -> str:
    return f"{float(number):.6g}"


def _with_fractions_as(spell: Callable[[Fraction], str], row: ExperimentRow) -> dict[str, object]:
    figures = row.figures()
    for name, value in figures.items():
        if isinstance(value, Fraction):
            figures[name] = spell(value)
    return figures
