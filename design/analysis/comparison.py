"""A comparison of schemes: its arguments, and its table, CSV, LaTeX and chart."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from design import document, exact, limits, parameters
from design import schemes as known
from design.analysis.compare import asymmetric_wins, jobs, row, settings
from design.document import Cell, Math, Note, Paragraph, Table, note
from design.errors import InputError
from design.exact import Number
from design.setting import AnySetting
from design.tables import aligned

if TYPE_CHECKING:
    from design.pictures import Picture

Numbers = Number | Iterable[Number] | None

_MOST_R_SHOWN = 10
_LAMBDA = Math("λ", r"\lambda")
_R = Math("r", "r")
_HEADER: tuple[Cell, ...] = (
    _R,
    "scheme",
    "senders",
    Math("L", "L"),
    Math("≈", r"\approx"),
    "batches",
    "messages",
    Math("μ₁", r"\mu_1"),
    Math("μ₂", r"\mu_2"),
)


def compare(
    K: Number,
    lam: Numbers = 1,
    *,
    r: Numbers = None,
    r_star: Numbers = None,
    beta: Numbers = None,
    schemes: str | Iterable[str] | None = None,
    s: Number = 1,
    sums: bool = False,
) -> "Comparison":
    """The schemes' loads and sizes on K servers, from their formulas.

    `lam`, `schemes` and one of `r`, `r_star` and `beta` may each be one value or several.
    With none of those three, each whole r is listed.
    """
    servers = parameters.read_K(K)
    reducers = exact.whole(s, "s", servers)
    if sums not in (True, False):
        raise InputError(f"`sums` must be True or False; got {sums!r}")
    levels = {"r": _listed(r), "r_star": _listed(r_star), "beta": _listed(beta)}
    if sum(map(bool, levels.values())) > 1:
        raise InputError("give only one of `r`, `r_star` and `beta`")
    tables = {}
    first_r = None
    for typed in _listed(lam) or [1]:
        a = parameters.fast_servers(servers, typed)
        wanted = _wanted_r(a, servers - a, **levels)
        tables[Fraction(a, servers)] = settings(a, servers - a, wanted, s=reducers, sums=sums)
        if first_r is None and wanted:
            first_r = wanted[0]
    names = _scheme_names(schemes)
    comparison = Comparison(servers, tables, names or known.names(), first_r, reducers > 1 or sums)
    shown = {setting.scheme.name for setting in comparison.settings}
    if not shown:
        raise InputError(
            "no scheme has a plan for these options, within the limit on functions"
            if not any(tables.values())
            else f"there is no {' or '.join(names)} plan for this K, r, `s` and `sums`"
        )
    if absent := [name for name in names if name not in shown]:
        parameters.notice(f"there is no {' or '.join(absent)} plan for this K, r, `s` and `sums`")
    return comparison


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _scheme_names(given: str | Iterable[str] | None) -> list[str]:
    names = [name for text in _listed(given) for name in str(text).replace(",", " ").split()]
    return [(known.family(name) or known.named(name)).name for name in names]


def _wanted_r(
    a: int, b: int, r: list[Number], r_star: list[Number], beta: list[Number]
) -> list[Fraction]:
    conventional = known.named("conventional")
    wanted = [parameters.check_level(conventional, a + b, exact.read(n, "r").value) for n in r]
    wanted += [_r_star(a, b, r_star=typed) + 1 for typed in r_star]
    wanted += [_r_star(a, b, beta=typed) + 1 for typed in beta]
    return list(dict.fromkeys(wanted))


def _r_star(a: int, b: int, beta: Number | None = None, r_star: Number | None = None) -> Fraction:
    if not b:
        raise InputError("λ = 1 leaves no slow server, which `beta` and `r_star` need")
    return parameters.choose_r_star(known.named("asymmetric"), a, b, beta, r_star)


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` gives. It prints as a table, and a notebook shows it as one."""

    K: int
    #: For each λ, every scheme at each r that was asked for.
    tables: dict[Fraction, list[AnySetting]]
    #: Of the schemes to show.
    names: list[str]
    #: The first that was asked for.
    r: Fraction | None
    #: Whether functions have several reducers, or reducers need only sums.
    other_task: bool

    @property
    def settings(self) -> list[AnySetting]:
        return [setting for lam in self.tables for setting in self._shown(lam)]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Plain data, as for `pandas.DataFrame`."""
        return [row(setting) for setting in self.settings]

    def figure(self) -> "Picture":
        """L against r for each λ, and beneath that L against λ, in a paper's column."""
        from design.analysis import charts

        if self.other_task:
            raise InputError("`plot` cannot be used with `s` or `sums`")
        fast = [int(lam * self.K) for lam in self.tables]
        return charts.figure(self.K, fast, self._charted_r_star(fast[0]), self.names)

    def as_json(self) -> dict[str, object]:
        wins = {
            str(lam): [str(r) for r in asymmetric_wins(table)] for lam, table in self.tables.items()
        }
        only = next(iter(wins)) if len(wins) == 1 else None
        return {
            "K": self.K,
            "lambda": only,
            "schemes": self.rows,
            "asymmetric_wins_at_r": wins[only] if only else None,
            "asymmetric_wins_by_lambda": wins,
        }

    def as_csv(self) -> str:
        text = io.StringIO()
        rows = self.rows
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def as_latex(self) -> str:
        """One `tabular`, with every row."""
        return document.as_latex([[self._table(self.settings)]]) + "\n"

    def as_text(self) -> str:
        """The lowest few r, with a gap after each, and where the asymmetric scheme wins."""
        groups = self._first_groups()
        table = self._table(setting for group in groups for setting in group)
        cells = [[document.text_of(cell) for cell in line] for line in (table.header, *table.rows)]
        scheme = table.header.index("scheme")
        header, *body = aligned(cells, left=(scheme, scheme + 1))
        lines = iter(body)
        blocks = ["\n".join(islice(lines, len(group))) for group in groups]
        blocks += [document.text_of(*remark.parts) for remark in self._remarks(groups)]
        return header + "\n" + "\n\n".join(blocks) + "\n"

    def __repr__(self) -> str:
        return self.as_text().rstrip()

    def _repr_html_(self) -> str:
        groups = self._first_groups()
        table = self._table(setting for group in groups for setting in group)
        paragraph: Paragraph = [table, *self._remarks(groups)]
        return document.as_html([paragraph])

    def _shown(self, lam: Fraction) -> list[AnySetting]:
        return [setting for setting in self.tables[lam] if setting.scheme.name in self.names]

    def _charted_r_star(self, a: int) -> Fraction | None:
        if self.r is not None:
            return self.r - 1
        return _r_star(a, self.K - a) if a < self.K else None

    def _first_groups(self) -> list[list[AnySetting]]:
        """The rows of each λ and r, for the lowest few r."""
        groups = []
        for lam in self.tables:
            by_r = groupby(self._shown(lam), key=lambda setting: setting.r)
            groups += [list(group) for _, group in islice(by_r, _MOST_R_SHOWN)]
        return groups

    def _table(self, shown: Iterable[AnySetting]) -> Table:
        header = [*_HEADER, "jobs"] if jobs(self.settings[0]) else [*_HEADER]
        if len(self.tables) == 1:
            return Table(header, [_cells(setting) for setting in shown])
        return Table([_LAMBDA, *header], [[Fraction(s.a, s.K), *_cells(s)] for s in shown])

    def _remarks(self, groups: list[list[AnySetting]]) -> Iterator[Note]:
        if sum(map(len, groups)) < len(self.settings):
            last = max(setting.r for setting in self.settings)
            yield note("Up to r = ", last, ": choose one with `r`, or use `as_csv` or `as_json`.")
        if "asymmetric" not in self.names or "conventional" not in self.names:
            return
        for lam, table in self.tables.items():
            if any(setting.has_helpers for setting in table):
                start = "The" if len(self.tables) == 1 else f"With λ = {lam}, the"
                yield note(f"{start} asymmetric load is {_where_below(asymmetric_wins(table))}.")


def _cells(setting: AnySetting) -> list[Cell]:
    cells: list[Cell] = [
        setting.r,
        setting.scheme.name,
        setting.scheme.senders,
        setting.load,
        f"{float(setting.load):.4f}",
        exact.readable(setting.size.batches),
        exact.readable(setting.size.messages),
        _share(setting.mu1),
        _share(setting.mu2) if setting.mu2 else "-",
    ]
    if count := jobs(setting):
        cells.append(exact.readable(count))
    return cells


def _share(share: Fraction) -> Cell:
    """A mean over unequal servers may be too long a fraction to read."""
    return share if share.denominator <= limits.MAX_SERVERS else f"{float(share):.4f}"


def _where_below(wins: list[Fraction]) -> str:
    if not wins:
        return "not below the conventional one here"
    consecutive = len(wins) > 1 and wins[-1] - wins[0] == len(wins) - 1
    span = f"{wins[0]} to {wins[-1]}" if consecutive else ", ".join(map(str, wins))
    return f"below the conventional one at r = {span}"
