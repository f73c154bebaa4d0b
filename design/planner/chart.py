"""Load against storage for one cluster, with the bound and the built-in schemes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from matplotlib.axes import Axes

from design import schemes
from design.errors import notice
from design.pictures import BLUE, GREEN, GREY, ORANGE, PINK, Picture, column_figure
from design.plan import Plan
from design.planner import bounds
from design.planner.bitsets import lowest
from design.planner.linear import TooLarge, Unsolved
from design.planner.one_shot import one_shot_programme
from design.planner.placement import Problem
from design.scheme import SchemeInstance

POINTS = 16
MOST_MARKERS = 40
_STYLE = {"asymmetric": (BLUE, "o"), "conventional": (ORANGE, "s"), "resolvable": (GREEN, "^")}


class _Curve(NamedTuple):
    label: str
    load: Callable[[Problem], float]
    colour: str
    line: str
    width: float


def _uncoded(problem: Problem) -> float:
    """The load if each function's one reducer is sent all that it does not store."""
    storage = problem.storage or ()
    return float(sum(share * (1 - storage[lowest(k)]) for k, share in problem.reducers.items()))


def _one_shot(problem: Problem) -> float:
    return one_shot_programme(problem).solve().cost


_CURVES = (
    _Curve("uncoded", _uncoded, GREY, "--", 1.5),
    _Curve("least one-shot XOR load", _one_shot, PINK, "-", 2.5),
    _Curve("bound on any shuffle", bounds.estimate, "black", "-", 1),
)


def figure(storage: Sequence[Fraction], plan: Plan) -> Picture:
    with column_figure(height=2.9) as picture:
        load_against_storage(storage, plan, picture.subplots())
        picture.legend(loc="outside lower center", ncols=2, fontsize=6)
    return picture


def load_against_storage(storage: Sequence[Fraction], plan: Plan, ax: Axes) -> Axes:
    """Every server's storage grows in proportion, and the plan's shares of the functions stay."""
    problem = Problem.of(plan, storage)
    shares = [Fraction(len(server.reduces), plan.functions) for server in plan.servers]
    grown = [replace(problem, storage=each) for each in _grown(storage, shares)]
    totals = [float(sum(each.storage or ())) for each in grown]
    for curve in _CURVES:
        if curve.load is _uncoded and problem.has_several_reducers:
            continue
        try:
            loads = [curve.load(each) for each in grown]
        except TooLarge:
            continue
        except Unsolved as error:
            notice(f"{error}: the chart has no curve for the {curve.label}")
            continue
        ax.plot(totals, loads, curve.line, color=curve.colour, lw=curve.width, label=curve.label)
    reducers = problem.reducing.bit_count()
    built_in = {} if problem.has_several_reducers else _scheme_points(len(storage), reducers)
    for name, points in built_in.items():
        colour, marker = _STYLE[name]
        shown = [point for point in points if point[0] <= totals[-1]]
        shown = shown[:: len(shown) // MOST_MARKERS + 1]
        label = f"{name}, on its own storage"
        ax.plot(*zip(*shown, strict=True), marker, color=colour, label=label)
    total = float(sum(storage))
    ax.plot(total, float(plan.load), "*", color="red", markersize=9, label="this plan")
    ax.set(xlabel="storage of all servers, in inputs", ylabel="communication load L")
    ax.set(title=f"K = {len(storage):,}", ylim=(0, None))
    return ax


def _grown(storage: Sequence[Fraction], shares: Sequence[Fraction]) -> Iterator[list[Fraction]]:
    """From just enough for the input, until each reducer that has any storage holds all of it."""
    first = 1 / Fraction(sum(storage))
    last = Fraction(1)
    for room, share in zip(storage, shares, strict=True):
        if room and share:
            last = max(last, 1 / room)
    ratio = float(last / first)
    scales = {first * Fraction(ratio ** (n / POINTS)).limit_denominator(100) for n in range(POINTS)}
    for scale in sorted({*scales, Fraction(1), last}):
        yield [min(room * scale, Fraction(1)) for room in storage]


def _scheme_points(K: int, reducers: int) -> dict[str, list[tuple[float, float]]]:
    """(r, L) of the schemes with as many reducers as the plan, and of the conventional one."""
    points = defaultdict(list)
    for scheme in schemes.every():
        a = reducers if scheme.slow_servers_send else K
        alike = scheme.slow_servers_send == (reducers < K)
        if scheme.name in _STYLE and (alike or scheme.name == "conventional"):
            for r_star in scheme.levels(a):
                instance = SchemeInstance(scheme, a, K - a, Fraction(r_star))
                points[scheme.name].append((float(instance.r), float(instance.load)))
    return points
