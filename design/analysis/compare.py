"""The schemes side by side, from their formulas: no plan is built."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from math import ceil, floor

from design import schemes
from design.errors import InputError
from design.parameters import family_setting
from design.setting import AnySetting, FamilySetting, Setting


def settings(
    a: int, b: int, r: Sequence[Fraction] = (), *, s: int = 1, sums: bool = False
) -> list[AnySetting]:
    """Each scheme on a fast and b slow servers, at each `r` or else each whole r up to a + 1.

    Loads compare only for the same task: `s` reducers for each function, which need every value
    or only their `sums`.
    """
    wanted = list(r) or [Fraction(n) for n in range(1, a + 2)]
    found: list[AnySetting] = list(_arrays(a, b, wanted)) if s == 1 and not sums else []
    found += _families(a, b, [int(n) for n in wanted if n.denominator == 1 and n > 0], s, sums)
    return sorted(found, key=lambda setting: (setting.r, not setting.has_helpers))


def _families(a: int, b: int, wanted: list[int], s: int, sums: bool) -> Iterator[FamilySetting]:
    # With one reducer, a scheme for several is the conventional one again.
    common = {"lam": Fraction(a, a + b), "s": s if s > 1 else None}
    for family in schemes.families().values():
        for r in wanted if family.sums == sums else ():
            with suppress(InputError):  # it has no plan at this K and r
                setting = family_setting(family, {**common, **family.compared(a + b, r)})
                if setting.shape.reducers == s:
                    yield setting


def _arrays(a: int, b: int, wanted: list[Fraction]) -> Iterator[Setting]:
    for scheme in schemes.every():
        helpers = scheme.senders == "slow"
        if helpers and not b:
            continue
        levels = set(scheme.levels(a if helpers else a + b))
        for level in (n - helpers for n in wanted):
            if {floor(level), ceil(level)} <= levels:
                yield Setting(scheme, a, b, level)


def row(setting: AnySetting) -> dict[str, str | int | float | None]:
    """A setting's figures as JSON data. Each exact number has a decimal too."""
    size = setting.size
    lam = Fraction(setting.a, setting.K)
    data: dict[str, str | int | float | None] = {
        "scheme": setting.scheme.name,
        "senders": setting.scheme.senders,
        "r": str(setting.r),
        "L": str(setting.load),
        "batches": size.batches,
        "messages": size.messages,
        "mu1": str(setting.mu1),
        "mu2": None if setting.mu2 is None else str(setting.mu2),
    }
    if count := jobs(setting):
        data["jobs"] = count
    data |= {"K": setting.K, "lambda": str(lam)}
    exact = {
        "lambda": lam,
        "r": setting.r,
        "L": setting.load,
        "mu1": setting.mu1,
        "mu2": setting.mu2,
    }
    for name, number in exact.items():
        data[f"{name}_decimal"] = None if number is None else float(number)
    return data


def jobs(setting: AnySetting) -> int | None:
    """How many jobs must run together, if the scheme is for sums."""
    if isinstance(setting, FamilySetting) and setting.scheme.sums:
        return setting.shape.jobs
    return None


def asymmetric_wins(table: Sequence[AnySetting]) -> list[Fraction]:
    """The r at which the asymmetric scheme's load is below the conventional scheme's."""
    conventional = {s.r: s.load for s in table if s.scheme.name == "conventional"}
    return [s.r for s in table if s.scheme.name == "asymmetric" and s.load < conventional[s.r]]
