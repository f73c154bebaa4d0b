"""Which schemes have a plan on given servers, and where the asymmetric one has the lower load."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from math import ceil, floor

from design import parameters, schemes
from design.errors import InputError
from design.scheme import Family, SchemeInstance


def instances(
    a: int, b: int, r: Sequence[Fraction] = (), *, s: int = 1, sums: bool = False
) -> list[SchemeInstance]:
    """Each scheme on a fast and b slow servers, at each `r` or else each whole r up to a + 1.

    Loads compare only for the same task: `s` reducers for each function, which need every value
    or only their `sums`.
    """
    wanted = list(r) or list(map(Fraction, range(1, a + 2)))
    found: list[SchemeInstance] = []
    if s == 1 and not sums:
        found += _of_arrays(a, b, wanted)
    for family in schemes.families():
        if family.sums == sums:
            found += _of_family(family, a, b, wanted, s)
    return sorted(found, key=lambda instance: (instance.r, not instance.slow_servers_send))


def _of_arrays(a: int, b: int, wanted: list[Fraction]) -> Iterator[SchemeInstance]:
    for scheme in schemes.every():
        if not scheme.slow_servers_send:
            whole = set(scheme.levels(a + b))
            r_stars = wanted
        elif b:
            whole = set(scheme.levels(a))
            r_stars = [r - 1 for r in wanted]
        else:
            continue
        for r_star in r_stars:
            if floor(r_star) in whole and ceil(r_star) in whole:
                yield SchemeInstance(scheme, a, b, r_star)


def _of_family(
    family: Family, a: int, b: int, wanted: list[Fraction], s: int
) -> Iterator[SchemeInstance]:
    common: dict[str, object] = {"lam": Fraction(a, a + b)}
    if s > 1:  # with one reducer, a scheme for several is the conventional one again
        common["s"] = s
    for r in wanted:
        if r.denominator > 1 or r <= 0:
            continue
        with suppress(InputError):  # it has no plan at this K and r
            own = family.compared(a + b, int(r))
            instance = parameters.family_instance(family, {**common, **own})
            if instance.shape.reducers == s:
                yield instance


def asymmetric_wins(table: Sequence[SchemeInstance]) -> list[Fraction]:
    """The r at which the asymmetric scheme's load is below the conventional scheme's."""
    conventional = {s.r: s.load for s in table if s.scheme.name == "conventional"}
    return [s.r for s in table if s.scheme.name == "asymmetric" and s.load < conventional[s.r]]
