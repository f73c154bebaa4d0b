"""The schemes side by side, from their formulas: no plan is built."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import groupby, islice
from math import ceil, floor

from design import exact, limits, schemes
from design.errors import InputError
from design.parameters import family_setting
from design.setting import AnySetting, FamilySetting, Setting
from design.tables import aligned

_MOST_R_SHOWN = 10


def settings(
    a: int, b: int, r: Fraction | None = None, *, s: int = 1, sums: bool = False
) -> list[AnySetting]:
    """Each scheme on a fast and b slow servers, at `r` or at each whole r up to a + 1.

    Loads compare only for the same task: `s` reducers for each function, which need every value
    or only their `sums`.
    """
    wanted = [Fraction(n) for n in range(1, a + 2)] if r is None else [r]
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


def row(setting: AnySetting) -> dict[str, str | int | None]:
    """A setting's figures as JSON data."""
    size = setting.size
    return {
        "scheme": setting.scheme.name,
        "senders": setting.scheme.senders,
        "r": str(setting.r),
        "L": str(setting.load),
        "batches": size.batches,
        "messages": size.messages,
        "mu1": str(setting.mu1),
        "mu2": None if setting.mu2 is None else str(setting.mu2),
        **({"jobs": jobs} if (jobs := _jobs(setting)) else {}),
    }


def _jobs(setting: AnySetting) -> int | None:
    """How many jobs must run together, if the scheme is for sums."""
    if isinstance(setting, FamilySetting) and setting.scheme.sums:
        return setting.shape.jobs
    return None


def asymmetric_wins(table: Sequence[AnySetting]) -> list[Fraction]:
    """The r at which the asymmetric scheme's load is below the conventional scheme's."""
    conventional = {s.r: s.load for s in table if s.scheme.name == "conventional"}
    return [s.r for s in table if s.scheme.name == "asymmetric" and s.load < conventional[s.r]]


def as_json(table: Sequence[AnySetting]) -> dict[str, object]:
    return {
        "K": table[0].K,
        "lambda": str(Fraction(table[0].a, table[0].K)),
        "schemes": [row(setting) for setting in table],
        "asymmetric_wins_at_r": [str(r) for r in asymmetric_wins(table)],
    }


def as_csv(table: Sequence[AnySetting]) -> str:
    text = io.StringIO()
    rows = [row(setting) for setting in table]
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_text(table: Sequence[AnySetting]) -> str:
    """An aligned table of the lowest few r, and where the asymmetric scheme wins."""
    groups = [list(group) for _, group in groupby(table, key=lambda setting: setting.r)]
    header = ("r", "scheme", "senders", "L", "≈", "batches", "messages", "μ₁", "μ₂")
    jobs = ["jobs"] if _jobs(table[0]) else []
    blocks = [[_cells(s) for s in group] for group in groups[:_MOST_R_SHOWN]]
    blocks[0].insert(0, (*header, *jobs))
    lines = iter(aligned([cells for block in blocks for cells in block], left=(1, 2)))
    parts = ["\n".join(islice(lines, len(block))) for block in blocks]
    if len(groups) > _MOST_R_SHOWN:
        parts.append(f"Up to r = {table[-1].r}: choose one with `r`, or use `as_csv` or `as_json`.")
    if any(setting.has_helpers for setting in table):
        parts.append(_verdict(asymmetric_wins(table)))
    return "\n\n".join(parts) + "\n"


def _cells(s: AnySetting) -> tuple[str, ...]:
    counts = map(exact.readable, s.size[:2])
    loads = (str(s.load), f"{float(s.load):.4f}")
    return (
        str(s.r),
        s.scheme.name,
        s.scheme.senders,
        *loads,
        *counts,
        _share(s.mu1),
        _share(s.mu2) if s.mu2 else "-",
        *([exact.readable(jobs)] if (jobs := _jobs(s)) else []),
    )


def _share(share: Fraction) -> str:
    """A mean over unequal servers may be too long a fraction to read."""
    return str(share) if share.denominator <= limits.MAX_SERVERS else f"{float(share):.4f}"


def _verdict(wins: Sequence[Fraction]) -> str:
    if not wins:
        return "The asymmetric load is not below the conventional one here."
    span = f"{wins[0]} to {wins[-1]}" if len(wins) > 1 else wins[0]
    return f"The asymmetric load is below the conventional one at r = {span}."
