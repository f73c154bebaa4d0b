"""The schemes' loads against r and against λ, shaded where the asymmetric scheme wins."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from design.comparison import rivals
from design.pictures import BLUE, GREEN, GREY, ORANGE, PINK, Picture, column_figure
from design.scheme import SchemeInstance


class _Style(NamedTuple):
    colour: str
    marker: str
    line: str


_STYLES = {
    ("asymmetric", "slow"): _Style(BLUE, "o", "-"),
    ("conventional", "peers"): _Style(ORANGE, "s", "-"),
    ("uncoded", "slow"): _Style(GREY, ".", "--"),
    ("resolvable", "slow"): _Style(GREEN, "^", ""),
    ("resolvable", "peers"): _Style(PINK, "v", ""),
    ("hypercuboid", "peers"): _Style("black", "+", ""),
}
_OTHER_STYLE = _Style("brown", "x", ":")
#: One scheme's curves for several λ differ in marker too, for print in grey.
_LAMBDA_MARKERS = "DX*ph"
_WINS = "asymmetric < conventional"
_MOST_POINTS = 200
_MOST_MARKERS = 24
_PANEL_INCHES = 2.0
_LEGEND_ROW_INCHES = 0.145

Point = tuple[Fraction, SchemeInstance]


def figure(K: int, fast: Sequence[int], r_star: Fraction | None, names: Collection[str]) -> Picture:
    """The named schemes for each number of fast servers, and if r* is given for all λ at that."""
    panels = 1 if r_star is None else 2
    with column_figure() as picture:
        load_against_r(K, fast, names, picture.add_subplot(panels, 1, 1))
        if r_star is not None:
            load_against_lambda(K, r_star, names, picture.add_subplot(panels, 1, 2))
        legend: dict[str, Artist] = {}
        for ax in picture.axes:
            handles, labels = ax.get_legend_handles_labels()
            legend |= zip(labels, handles, strict=True)
        labels = sorted(legend, key=lambda label: (label == _WINS, label.split(",")[0]))
        handles = [legend[label] for label in labels]
        picture.legend(handles, labels, loc="outside lower center", ncols=2, fontsize=6.5)
    picture.set_figheight(panels * _PANEL_INCHES + ceil(len(legend) / 2) * _LEGEND_ROW_INCHES)
    return picture


def load_against_r(K: int, fast: Sequence[int], names: Collection[str], ax: Axes) -> Axes:
    tables = [rivals.instances(a, K - a) for a in sorted(fast)]
    if len(tables) == 1:
        _curves(ax, [(instance.r, instance) for instance in tables[0]], names)
        _shade(ax, rivals.asymmetric_wins(tables[0]), Fraction(1, 2), names)
        ax.set_title(f"K = {K:,}, λ = {Fraction(fast[0], K)}")
    else:
        for rank, table in enumerate(tables):
            points = [(instance.r, instance) for instance in table if instance.slow_servers_send]
            _curves(ax, points, names, (rank, len(tables)))
        # Where peers send, λ changes nothing, and the last table reaches the greatest r.
        _curves(ax, [(s.r, s) for s in tables[-1] if not s.slow_servers_send], names)
        ax.set_title(f"K = {K:,}")
    if max(fast) > 2 * _MOST_MARKERS:
        ax.set_xscale("log")
        ax.set_yscale("log", nonpositive="mask")
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="computation load r", ylabel="communication load L")
    return ax


def load_against_lambda(K: int, r_star: Fraction, names: Collection[str], ax: Axes) -> Axes:
    step = ceil(K / _MOST_POINTS)
    tables = {
        Fraction(a, K): rivals.instances(a, K - a, [r_star + 1])
        for a in range(max(1, ceil(r_star)), K, step)
    }
    points = []
    for lam, table in tables.items():
        points += [(lam, instance) for instance in table]
    _curves(ax, points, names)
    wins = [lam for lam, table in tables.items() if rivals.asymmetric_wins(table)]
    _shade(ax, wins, Fraction(step, 2 * K), names)
    ax.set(xlabel="share of fast servers λ", ylabel="communication load L", xlim=(0, 1))
    ax.set_title(f"K = {K:,}, r = {r_star + 1} (r* = {r_star})")
    return ax


def _curves(
    ax: Axes, points: Iterable[Point], names: Collection[str], among: tuple[int, int] | None = None
) -> None:
    """A curve for each scheme. `among` is their λ's rank, and how many λ share the chart."""
    curves = defaultdict(list)
    for x, instance in points:
        if instance.scheme.name in names:
            curves[instance.scheme.name, instance.scheme.senders].append((x, instance))
    for (name, senders), curve in curves.items():
        style = _STYLES.get((name, senders), _OTHER_STYLE)
        label = f"{name} ({senders})" if name == "resolvable" else name
        (line,) = ax.plot(
            [float(x) for x, _ in curve],
            [float(instance.load) for _, instance in curve],
            color=style.colour,
            marker=style.marker,
            linestyle=style.line,
            markevery=ceil(len(curve) / _MOST_MARKERS),
            label=label,
        )
        if among:
            rank, count = among
            first = curve[0][1]
            line.set_label(f"{label}, λ = {first.lam}")
            line.set_color(_lighter(style.colour, 0.6 * (1 - rank / (count - 1))))
            line.set_marker(_LAMBDA_MARKERS[rank % len(_LAMBDA_MARKERS)])
        if len(curve) > 2 * _MOST_MARKERS and style.line:
            line.set_marker("")
        if name == "conventional":
            # The two main curves nearly meet at large K, so one lies within the other.
            line.set(linewidth=2.5, zorder=1.9)


def _lighter(colour: str, whiteness: float) -> tuple[float, float, float]:
    red, green, blue = np.array(to_rgb(colour)) * (1 - whiteness) + whiteness
    return red, green, blue


def _shade(ax: Axes, wins: Sequence[Fraction], margin: Fraction, names: Collection[str]) -> None:
    if wins and "asymmetric" in names and "conventional" in names:
        span = float(wins[0] - margin), float(wins[-1] + margin)
        ax.axvspan(*span, color=BLUE, alpha=0.1, lw=0, label=_WINS)
