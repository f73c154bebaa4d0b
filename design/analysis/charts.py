"""The schemes' loads against r and against λ, shaded where the asymmetric scheme wins."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from design.analysis import compare
from design.pictures import BLUE, GREEN, GREY, ORANGE, PINK
from design.setting import AnySetting

_STYLE = {
    ("asymmetric", "slow"): (BLUE, "o-"),
    ("conventional", "peers"): (ORANGE, "s-"),
    ("uncoded", "slow"): (GREY, ".--"),
    ("resolvable", "slow"): (GREEN, "^"),
    ("resolvable", "peers"): (PINK, "v"),
    ("hypercuboid", "peers"): ("black", "+"),
}
_MOST_POINTS = 200
_MOST_MARKERS = 40


def figure(a: int, b: int, r_star: Fraction) -> Figure:
    """Both charts: for a fast and b slow servers, and for that K at this r*."""
    picture = Figure(figsize=(11, 4.4), layout="constrained")
    left, right = picture.subplots(1, 2)
    load_against_r(a, b, left)
    load_against_lambda(a + b, r_star, right)
    legend = {
        label: handle
        for ax in (left, right)
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    picture.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return picture


def load_against_r(a: int, b: int, ax: Axes) -> Axes:
    table = compare.settings(a, b)
    _curves(ax, [(setting.r, setting) for setting in table])
    _shade(ax, compare.asymmetric_wins(table), Fraction(1, 2))
    if a > _MOST_MARKERS:
        ax.set_xscale("log")
        ax.set_yscale("log", nonpositive="mask")
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="computation load r", title=f"K = {a + b:,}, λ = {Fraction(a, a + b)}")
    return ax


def load_against_lambda(K: int, r_star: Fraction, ax: Axes) -> Axes:
    step = ceil(K / _MOST_POINTS)
    tables = {
        Fraction(a, K): compare.settings(a, K - a, r_star + 1)
        for a in range(max(1, ceil(r_star)), K, step)
    }
    _curves(ax, [(lam, setting) for lam, table in tables.items() for setting in table])
    wins = [lam for lam, table in tables.items() if compare.asymmetric_wins(table)]
    _shade(ax, wins, Fraction(step, 2 * K))
    ax.set(xlabel="share of fast servers λ", xlim=(0, 1))
    ax.set_title(f"K = {K:,}, r = {r_star + 1} (r* = {r_star})")
    return ax


def _curves(ax: Axes, points: Sequence[tuple[Fraction, AnySetting]]) -> None:
    curves = defaultdict(list)
    for x, setting in points:
        curves[setting.scheme.name, setting.scheme.senders].append((float(x), float(setting.load)))
    for (name, senders), curve in curves.items():
        colour, style = _STYLE.get((name, senders), (None, "x:"))
        label = f"{name}, {senders} send" if name == "resolvable" else name
        (line,) = ax.plot(*zip(*curve, strict=True), style, color=colour, label=label, markersize=5)
        line.set_markevery(ceil(len(curve) / _MOST_MARKERS))
        if len(curve) > _MOST_MARKERS and line.get_linestyle() != "None":
            line.set_marker("")
        # The two main curves nearly meet at large K, so one lies within the other.
        line.set(
            linewidth=4 if name == "conventional" else 1.5, zorder=2 + (name != "conventional")
        )
    ax.set_ylabel("communication load L")
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def _shade(ax: Axes, wins: Sequence[Fraction], margin: Fraction) -> None:
    if wins:
        span = float(wins[0] - margin), float(wins[-1] + margin)
        ax.axvspan(*span, color=BLUE, alpha=0.1, lw=0, label="asymmetric below conventional")
