"""The schemes side by side, from their formulas: no plan is built."""

import csv
import io
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby, islice
from math import ceil, floor

from design import exact, schemes
from design.describe import aligned
from design.setting import Setting

_MOST_R_SHOWN = 12


def settings(a: int, b: int, r: Fraction | None = None) -> list[Setting]:
    """Each scheme on a fast and b slow servers, at `r` or at each whole r up to a + 1."""
    return sorted(_settings(a, b, r), key=lambda setting: (setting.r, not setting.has_helpers))


def _settings(a: int, b: int, r: Fraction | None) -> Iterator[Setting]:
    for scheme in schemes.every():
        helpers = scheme.senders == "slow"
        if helpers and not b:
            continue
        levels = set(scheme.levels(a if helpers else a + b))
        wanted = [Fraction(n) for n in range(1, a + 2)] if r is None else [r]
        for level in (n - helpers for n in wanted):
            if {floor(level), ceil(level)} <= levels:
                yield Setting(scheme, a, b, level)


def row(setting: Setting) -> dict[str, str | int | None]:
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
    }


def asymmetric_wins(table: Sequence[Setting]) -> list[Fraction]:
    """The r at which the asymmetric scheme's load is below the conventional scheme's."""
    conventional = {s.r: s.load for s in table if s.scheme.name == "conventional"}
    return [s.r for s in table if s.scheme.name == "asymmetric" and s.load < conventional[s.r]]


def as_json(table: Sequence[Setting]) -> dict[str, object]:
    return {
        "K": table[0].K,
        "lambda": str(Fraction(table[0].a, table[0].K)),
        "schemes": [row(setting) for setting in table],
        "asymmetric_wins_at_r": [str(r) for r in asymmetric_wins(table)],
    }


def as_csv(table: Sequence[Setting]) -> str:
    text = io.StringIO()
    rows = [row(setting) for setting in table]
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_text(table: Sequence[Setting]) -> str:
    """An aligned table of the lowest few r, and where the asymmetric scheme wins."""
    groups = [list(group) for _, group in groupby(table, key=lambda setting: setting.r)]
    header = ("r", "scheme", "senders", "L", "≈", "batches", "messages", "μ₁", "μ₂")
    blocks = [[_cells(s) for s in group] for group in groups[:_MOST_R_SHOWN]]
    blocks[0].insert(0, header)
    lines = iter(aligned([cells for block in blocks for cells in block], left=(1, 2)))
    parts = ["\n".join(islice(lines, len(block))) for block in blocks]
    if len(groups) > _MOST_R_SHOWN:
        parts.append(f"Up to r = {table[-1].r}: choose one with --r-star, or use --csv or --json.")
    if table[0].b:
        parts.append(_verdict(asymmetric_wins(table)))
    return "\n\n".join(parts) + "\n"


def _cells(s: Setting) -> tuple[str, ...]:
    counts = map(exact.readable, s.size[:2])
    loads = (str(s.load), f"{float(s.load):.4f}")
    return (
        str(s.r),
        s.scheme.name,
        s.scheme.senders,
        *loads,
        *counts,
        str(s.mu1),
        str(s.mu2 or "-"),
    )


def _verdict(wins: Sequence[Fraction]) -> str:
    if not wins:
        return "The asymmetric load is not below the conventional one here."
    span = f"{wins[0]} to {wins[-1]}" if len(wins) > 1 else wins[0]
    return f"The asymmetric load is below the conventional one at r = {span}."
