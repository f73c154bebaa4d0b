"""An experiment's chart: a bar of seconds and a bar of bytes for each row."""

from collections.abc import Sequence
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from design.pictures import BLUE, GREEN, GREY, ORANGE, PINK, column_figure
from executor.lab.trials import ExperimentRow

COLOURS = {
    "own": PINK,
    "asymmetric": BLUE,
    "fast-only": GREEN,
    "conventional": ORANGE,
    "uncoded": GREY,
}
#: Between groups of bars, in bars.
GAP = 0.8
INCHES_FOR_A_BAR = 0.125
INCHES_AROUND = 1.1


def chart(rows: Sequence[ExperimentRow], title: str) -> Figure:
    several_settings = len({(row.lam, row.r_star) for row in rows}) > 1
    places: list[float] = []
    middles: list[float] = []
    labels: list[str] = []
    for (lam, r_star, slowdown), group in groupby(rows, lambda r: (r.lam, r.r_star, r.slowdown)):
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
        colours = [COLOURS[row.scheme] for row in rows]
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
        handles: list[Patch | Line2D] = [Patch(color=COLOURS[name], label=name) for name in schemes]
        picture.legend(handles=[*handles, marks], loc="outside lower center", ncols=3)
    return picture


def _write_beside(
    ax: Axes, places: Sequence[float], values: Sequence[float], ends: Sequence[float]
) -> None:
    """Write each value after the end of all that is drawn for it."""
    for place, value, end in zip(places, values, ends, strict=True):
        text = f"{value:.1f}" if value >= 1 else f"{value:.2g}"
        ax.annotate(text, (end, place), (2, 0), textcoords="offset points", va="center", size=6)
    ax.set_xlim(0, 1.2 * max(ends) or 1)
    ax.tick_params(axis="y", length=0)
    ax.grid(visible=False, axis="y")
