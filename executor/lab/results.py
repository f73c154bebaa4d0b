"""What an experiment measured, as a table, JSON, CSV or a chart."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from html import escape
from itertools import groupby
from operator import attrgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any

from design import display
from design.display import readable_size
from executor.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: The name of a user's plan among the schemes.
OWN = "own"
#: In the chart, the bars' worth of room between two groups.
GAP = 0.8
INCHES_FOR_A_BAR = 0.125
INCHES_AROUND = 1.1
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


@dataclass(frozen=True)
class ExperimentRow:
    """One scheme at one setting. Of several runs, it has the figures of the median one."""

    scheme: str
    K: int
    lam: Fraction
    r_star: Fraction
    r: Fraction
    slowdown: Fraction
    seconds: float
    seconds_least: float
    seconds_most: float
    #: What the kernel counted on the medium, with headers and requests. None if it was emulated.
    kernel_bytes: int | None
    report: Report = field(repr=False)

    @property
    def wire_bytes(self) -> int:
        return self.report.wire_bytes

    @property
    def L_planned(self) -> Fraction:
        return self.report.L_planned

    @property
    def L_measured(self) -> float:
        return self.report.L_measured

    @property
    def planned_bytes(self) -> int:
        """The proved load's share of the job's values."""
        return round(self.L_planned * int(self.report.to_json()["value_bytes"]))

    @property
    def slow_share(self) -> float | None:
        """How much of their messages the slow servers sent, if the fast ones could stand in."""
        servers = self.report.to_json()["slow_servers"].values()
        return round(fmean(server["share"] for server in servers), 3) if servers else None

    def figures(self, spell: Callable[[Fraction], object] = Fraction) -> dict[str, object]:
        """By column, with each exact number as `spell` gives it."""
        return {
            "scheme": self.scheme,
            "K": self.K,
            "lambda": spell(self.lam),
            "r_star": spell(self.r_star),
            "r": spell(self.r),
            "slowdown": spell(self.slowdown),
            "seconds": round(self.seconds, 3),
            "seconds_least": round(self.seconds_least, 3),
            "seconds_most": round(self.seconds_most, 3),
            "wire_bytes": self.wire_bytes,
            "kernel_bytes": self.kernel_bytes,
            "planned_bytes": self.planned_bytes,
            "L_planned": spell(self.L_planned),
            "L_measured": self.L_measured,
            "slow_share": self.slow_share,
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
            report = {**row.report.to_json(), "output": None}
            rows.append({**row.figures(str), "report": report})
        return {"network": self.network, "note": self._method(), "rows": rows}

    def to_csv(self) -> str:
        """Every number is a decimal, for a spreadsheet."""
        rows = [{**row.figures(_decimal), "network": self.network} for row in self.rows]
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def figure(self) -> "Figure":
        """Each row's time and bytes, with the proved load marked on the bytes."""
        return _chart(self.rows, f"{self._title()}\nnetwork: {self.network}")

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


def _chart(rows: Sequence[ExperimentRow], title: str) -> "Figure":
    """A bar of seconds and a bar of bytes for each row, grouped by slowdown."""
    from matplotlib.patches import Patch  # matplotlib is slow to import

    from design.pictures import BLUE, GREEN, GREY, ORANGE, PINK, column_figure

    colour_of = {
        OWN: PINK,
        "asymmetric": BLUE,
        "fast-only": GREEN,
        "conventional": ORANGE,
        "uncoded": GREY,
    }
    several_settings = len({(row.lam, row.r_star) for row in rows}) > 1
    places: list[float] = []
    middles: list[float] = []
    labels: list[str] = []
    for (lam, r_star, slowdown), group in groupby(rows, attrgetter("lam", "r_star", "slowdown")):
        first = len(places) + GAP * len(labels)
        count = len(list(group))
        places += [first + n for n in range(count)]
        middles.append(first + (count - 1) / 2)
        setting = f"\nλ = {lam}\nr* = {r_star}" if several_settings else ""
        labels.append(f"{float(slowdown):g}×{setting}")
    if not several_settings:
        title += f"; λ = {rows[0].lam}, r* = {rows[0].r_star}"

    bars = max(places[-1] + 1, 4 * len(labels))  # a label may need more room than its bars
    with column_figure(INCHES_AROUND + INCHES_FOR_A_BAR * bars) as picture:
        time, sent = picture.subplots(1, 2, sharey=True)
        colours = [colour_of[row.scheme] for row in rows]
        seconds = [row.seconds for row in rows]
        least = [row.seconds_least for row in rows]
        most = [row.seconds_most for row in rows]
        time.barh(places, seconds, height=0.85, color=colours)
        time.hlines(places, least, most, color="black", linewidth=0.6)
        _write_beside(time, places, seconds, most)

        megabytes = [row.wire_bytes / 10**6 for row in rows]
        proved = [row.planned_bytes / 10**6 for row in rows]
        sent.barh(places, megabytes, height=0.85, color=colours)
        (marks,) = sent.plot(proved, places, "k|", markersize=7, label="proved load")
        _write_beside(sent, places, megabytes, list(map(max, megabytes, proved)))

        time.set(xlabel="seconds", ylabel="slowdown")
        time.set_yticks(middles, labels)
        time.invert_yaxis()
        sent.set(xlabel="megabytes sent")
        picture.suptitle(title, fontsize="medium")
        schemes = dict.fromkeys(row.scheme for row in rows)
        handles = [Patch(color=colour_of[name], label=name) for name in schemes]
        picture.legend(handles=[*handles, marks], loc="outside lower center", ncols=3)
    return picture


def _write_beside(
    ax: "Axes", places: Sequence[float], values: Sequence[float], ends: Sequence[float]
) -> None:
    """Write each value after the end of all that is drawn for it."""
    for place, value, end in zip(places, values, ends, strict=True):
        text = f"{value:.1f}" if value >= 1 else f"{value:.2g}"
        ax.annotate(text, (end, place), (2, 0), textcoords="offset points", va="center", size=6)
    ax.set_xlim(0, 1.2 * max(ends) or 1)
    ax.tick_params(axis="y", length=0)
    ax.grid(visible=False, axis="y")
