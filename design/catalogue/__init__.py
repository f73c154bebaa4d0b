"""The literature's schemes: how each is built, at which sizes, and what its formulas say there.

The formulas here are written apart from the schemes' own counts, so that each checks the other.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import comb, lcm
from pathlib import Path
from typing import NamedTuple

from design.builder import build
from design.catalogue import constructions
from design.errors import InputError
from design.pda import from_pda
from design.plan import Plan
from design.planner import least_load
from design.recovery import recover


class Claim(NamedTuple):
    """A figure, its formula in words and at a size, and how it is counted from a plan."""

    figure: str
    formula: str
    value: Callable[..., Fraction]
    counted: Callable[[Plan], Fraction | None] = lambda plan: plan.load
    at_most: bool = False


class Published(NamedTuple):
    """A scheme. `build` and each claim's `value` take the items of one of `sizes`."""

    name: str
    source: str
    parameters: str
    sizes: Sequence[tuple[int | str, ...]]
    build: Callable[..., Plan]
    claims: Sequence[Claim]

    def plan_name(self, size: tuple[int | str, ...]) -> str:
        return "-".join([self.name, *map(str, size)])


def _cascaded(K: int, r: int, s: int) -> Fraction:
    sizes = range(max(r + 1, s), min(r + s, K) + 1)
    sent = sum(n * comb(K, n) * comb(n - 2, r - 1) * comb(r, n - s) for n in sizes)
    return Fraction(sent, r * comb(K, r) * comb(K, s))


def _hypercube(K: int, r: int) -> Fraction:
    x = Fraction(K, r)
    return Fraction(1, 2) - 1 / (2 * x**r) + (1 - 1 / x) ** r / (4 * r - 2)


def _three_servers(*twelfths: int) -> Fraction:
    least = Fraction(min(twelfths), 12)
    m = Fraction(sum(twelfths), 12)
    return max((7 - 3 * m) / 2, 3 - least - m, (3 - m) / 2, 1 - least) / 3


def _least_load(storage: Sequence[str], reduces: Sequence[str]) -> Plan:
    return least_load(storage, reduces).plan


def _hypercuboid(*groups: int) -> Fraction:
    r = len(groups)
    return Fraction(r, r - 1) / sum(Fraction(x, x - 1) for x in groups)


def _lacked(K: int, r: int) -> Fraction:
    return 1 - Fraction(r, K)


class _ArrayCounts(NamedTuple):
    columns: int
    rows: int
    #: Of each of its integers.
    occurrences: Sequence[int]


_ARRAYS = {
    "regular": _ArrayCounts(6, 4, [3, 3, 3, 3]),
    "uneven": _ArrayCounts(4, 5, [3, 3, 2, 2]),
}


def _array(name: str) -> Fraction:
    K, F, occurrences = _ARRAYS[name]
    return sum((Fraction(g, g - 1) for g in occurrences), Fraction()) / (K * F)


def _survivors_plan(K: int, r: int, A: int) -> Plan:
    """N is such that the functions divide evenly both before and after the loss."""
    plan = build(K, r=r, N=lcm(K, A), scheme="conventional")
    return recover(plan, [server.name for server in plan.servers[A:]])


def _survivors(K: int, r: int, A: int) -> Fraction:
    holders = range(r + A - K, min(r, A - 1) + 1)
    sent = sum(Fraction(comb(r, n) * comb(K - r - 1, A - n - 1), n) for n in holders)
    return _lacked(K, r) * sent / comb(K - 1, A - 1)


_FOR_SUMS = Claim("L", "(1 − r/K)(r + 1)/r", lambda K, r: _lacked(K, r) * (r + 1) / r)

SCHEMES = [
    Published(
        "cascaded",
        "Li, Maddah-Ali, Yu and Avestimehr, arXiv:1604.07086",
        "K, r, s",
        [(3, 1, 2), (3, 2, 2), (4, 2, 2), (4, 2, 3), (4, 2, 4), (5, 2, 2), (5, 3, 2), (6, 2, 2)],
        lambda K, r, s: build(K, r=r, s=s, scheme="cascaded"),
        [Claim("L", "Σ l·C(K, l)·C(l − 2, r − 1)·C(r, l − s)/(r·C(K, r)·C(K, s))", _cascaded)],
    ),
    Published(
        "hypercube",
        "Woolsey, Chen and Ji, arXiv:2008.00581",
        "K, r",
        [(4, 2), (6, 2), (6, 3)],
        constructions.hypercube,
        [Claim("L", "1/2 − 1/(2xʳ) + (1 − 1/x)ʳ/(4r − 2), with x = K/r", _hypercube)],
    ),
    Published(
        "three-servers",
        "Kiamari, Wang and Avestimehr, arXiv:1709.00196",
        "twelfths stored",
        [(6, 7, 7), (4, 4, 4), (4, 5, 6), (2, 4, 12), (4, 9, 10), (9, 10, 11), (4, 12, 12)],
        lambda *twelfths: _least_load([f"{n}/12" for n in twelfths], ["1/3"] * 3),
        [Claim("L", "max(7/2 − 3m/2, 3 − m₁ − m, 3/2 − m/2, 1 − m₁)/3", _three_servers)],
    ),
    Published(
        "xu-tao",
        "Xu and Tao, arXiv:1908.06715",
        "thirtieths stored",
        [(6, 10, 10, 15)],
        lambda *stored: _least_load([f"{n}/30" for n in stored], ["1/8", "1/4", "1/6", "11/24"]),
        [
            Claim(
                "L", "4171/7260, their scheme's load", lambda *_: Fraction(4171, 7260), at_most=True
            )
        ],
    ),
    Published(
        "hypercuboid",
        "Woolsey, Chen and Ji, arXiv:1902.10738",
        "groups",
        [(2, 2, 3), (2, 3, 3), (4, 4, 5, 5)],
        lambda *groups: build(groups=groups, scheme="hypercuboid"),
        [Claim("L", "r/((r − 1)·Σ xᵢ/(xᵢ − 1))", _hypercuboid)],
    ),
    Published(
        "compressed",
        "Li, Maddah-Ali and Avestimehr, 2018",
        "K, r",
        [(3, 2), (4, 2), (6, 3)],
        lambda K, r: build(K, r=r, scheme="compressed"),
        [_FOR_SUMS],
    ),
    Published(
        "camr",
        "Konstantinidis and Ramamoorthy, arXiv:1901.07418",
        "K, r",
        [(6, 2), (9, 2), (8, 3)],
        lambda K, r: build(K, r=r, scheme="camr"),
        [_FOR_SUMS],
    ),
    Published(
        "array",
        "Yan, Tang and Chen, 2018",
        "array",
        [(name,) for name in _ARRAYS],
        lambda name: from_pda(Path(__file__).with_name(f"{name}.txt")),
        [Claim("L", "Σ g/(g − 1)/(K·F), for integers that occur g times", _array)],
    ),
    Published(
        "d3c",
        "Yan, Yang and Wigger, arXiv:1805.10462",
        "K, r, g",
        [(3, 2, 2), (6, 3, 2)],
        constructions.d3c,
        [
            Claim("L", "(1 − r/K)/g", lambda K, r, g: _lacked(K, r) / g),
            Claim(
                "c",
                "r/K + (1 − r/K)g",
                lambda K, r, g: Fraction(r, K) + _lacked(K, r) * g,
                lambda plan: plan.needed_computation,
            ),
        ],
    ),
    Published(
        "racks",
        "Gupta and Lalitha, arXiv:1709.01440",
        "K, P, r",
        [(9, 3, 2), (6, 3, 2)],
        constructions.racks,
        [
            Claim(
                "L across",
                "(1 − r/P)/r",
                lambda K, P, r: _lacked(P, r) / r,
                lambda plan: plan.load_across_racks,
            ),
            Claim(
                "L inside",
                "1 − P/K",
                lambda K, P, r: 1 - Fraction(P, K),
                lambda plan: plan.load_inside_racks,
            ),
        ],
    ),
    Published(
        "star",
        "arXiv:2301.03788",
        "K, r",
        [(3, 2), (5, 3)],
        constructions.star,
        [
            Claim(
                "L up",
                "(1 − r/K)/r",
                lambda K, r: _lacked(K, r) / r,
                lambda plan: plan.received["ap"],
            ),
            Claim(
                "L down",
                "(1 − r/K)/(r + 1)",
                lambda K, r: _lacked(K, r) / (r + 1),
                lambda plan: plan.sent["ap"],
            ),
        ],
    ),
    Published(
        "survivors",
        "Yan, Wigger, Yang and Tang, arXiv:1901.07793",
        "K, r, A",
        [(4, 2, 3), (5, 3, 3), (6, 4, 4)],
        _survivors_plan,
        [Claim("L", "(1 − r/K)·Σ C(r, l)·C(K − r − 1, A − l − 1)/(l·C(K − 1, A − 1))", _survivors)],
    ),
]


def names() -> list[str]:
    """Each plan's name: its scheme and its parameters, as in "racks-6-3-2"."""
    found: list[str] = []
    for scheme in SCHEMES:
        found += map(scheme.plan_name, scheme.sizes)
    return found


def plan(name: str) -> Plan:
    """Build the plan of that name."""
    for scheme in SCHEMES:
        for size in scheme.sizes:
            if scheme.plan_name(size) == name:
                return scheme.build(*size)
    raise InputError(f"the name must be one of {', '.join(names())}; got {name!r}")
