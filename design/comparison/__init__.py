"""The schemes side by side, from their formulas: as a table, CSV, LaTeX or a chart."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING

from design import display, limits, parameters, parse
from design import schemes as known
from design.comparison.rivals import asymmetric_wins, instances
from design.display import Cell, Math, Note, Paragraph, Table, aligned, note
from design.errors import InputError, notice
from design.parse import Number
from design.scheme import SchemeInstance

if TYPE_CHECKING:
    from design.pictures import Picture

OneOrMore = Number | Iterable[Number] | None
JsonRow = dict[str, str | int | float | None]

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
    lam: OneOrMore = 1,
    *,
    r: OneOrMore = None,
    r_star: OneOrMore = None,
    beta: OneOrMore = None,
    schemes: str | Iterable[str] | None = None,
    s: Number = 1,
    sums: bool = False,
) -> "Comparison":
    """The schemes' loads and sizes on K servers, from their formulas.

    `lam`, `schemes` and one of `r`, `r_star` and `beta` may each be one value or several.
    With none of those three, each whole r is listed.
    """
    servers = parameters.read_K(K)
    reducers = parse.whole(s, "s", servers)
    if sums not in (True, False):
        raise InputError(f"`sums` must be True or False; got {sums!r}")
    r_options = {"r": _listed(r), "r_star": _listed(r_star), "beta": _listed(beta)}
    given = [name for name, values in r_options.items() if values]
    if len(given) > 1:
        raise InputError("give only one of `r`, `r_star` and `beta`")
    tables = {}
    first_r = None
    for typed in _listed(lam) or [1]:
        a = parameters.fast_servers(servers, typed)
        wanted = _wanted_r(a, servers - a, **r_options)
        tables[Fraction(a, servers)] = instances(a, servers - a, wanted, s=reducers, sums=sums)
        if first_r is None and wanted:
            first_r = wanted[0]
    names = _scheme_names(schemes)
    comparison = Comparison(servers, tables, names or known.names(), first_r, reducers > 1 or sums)
    shown = {instance.scheme.name for instance in comparison.instances}
    if not any(tables.values()):
        raise InputError("no scheme has a plan for these options, within the limit on functions")
    if not shown:
        raise InputError(f"there is no {' or '.join(names)} plan for this K, r, `s` and `sums`")
    if absent := [name for name in names if name not in shown]:
        notice(f"there is no {' or '.join(absent)} plan for this K, r, `s` and `sums`")
    return comparison


def _listed(given: OneOrMore) -> list[Number]:
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _scheme_names(given: str | Iterable[str] | None) -> list[str]:
    names = " ".join(map(str, _listed(given))).replace(",", " ").split()
    return [known.named(name).name for name in names]


def _wanted_r(
    a: int, b: int, r: list[Number], r_star: list[Number], beta: list[Number]
) -> list[Fraction]:
    conventional = known.named("conventional")
    wanted = [parameters.check_r_star(conventional, a + b, parse.number(n, "r").value) for n in r]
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
    tables: dict[Fraction, list[SchemeInstance]]
    #: The names of the schemes to show.
    names: list[str]
    #: The first r that was asked for.
    r: Fraction | None
    #: Whether functions have several reducers, or reducers need only sums.
    other_task: bool

    @property
    def instances(self) -> list[SchemeInstance]:
        return list(chain.from_iterable(map(self._shown, self.tables)))

    @property
    def rows(self) -> list[JsonRow]:
        """Plain data, as for `pandas.DataFrame`."""
        return [row(instance) for instance in self.instances]

    def figure(self) -> "Picture":
        """L against r for each λ, and beneath that L against λ, in a paper's column."""
        from design.comparison import charts

        if self.other_task:
            raise InputError("`plot` cannot be used with `s` or `sums`")
        fast = [int(lam * self.K) for lam in self.tables]
        return charts.figure(self.K, fast, self._charted_r_star(fast[0]), self.names)

    def as_json(self) -> dict[str, object]:
        wins = {}
        for lam, table in self.tables.items():
            wins[str(lam)] = list(map(str, asymmetric_wins(table)))
        only = None  # the one λ, if there is just one
        if len(wins) == 1:
            (only,) = wins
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
        return display.as_latex([[self._table(self.instances)]]) + "\n"

    def as_text(self) -> str:
        """The lowest few r, with a gap after each, and where the asymmetric scheme wins."""
        groups = self._first_groups()
        table = self._table(chain(*groups))
        cells = [list(map(display.text_of, line)) for line in (table.header, *table.rows)]
        scheme = table.header.index("scheme")
        header, *body = aligned(cells, left=(scheme, scheme + 1))
        lines = iter(body)
        blocks = ["\n".join(islice(lines, len(group))) for group in groups]
        blocks += [display.text_of(*remark.parts) for remark in self._remarks(groups)]
        return header + "\n" + "\n\n".join(blocks) + "\n"

    def __repr__(self) -> str:
        return self.as_text().rstrip()

    def _repr_html_(self) -> str:
        groups = self._first_groups()
        table = self._table(chain(*groups))
        paragraph: Paragraph = [table, *self._remarks(groups)]
        return display.as_html([paragraph])

    def _shown(self, lam: Fraction) -> list[SchemeInstance]:
        return [instance for instance in self.tables[lam] if instance.scheme.name in self.names]

    def _charted_r_star(self, a: int) -> Fraction | None:
        if self.r is not None:
            return self.r - 1
        return _r_star(a, self.K - a) if a < self.K else None

    def _first_groups(self) -> list[list[SchemeInstance]]:
        """The rows of each λ and r, for the lowest few r."""
        groups = []
        for lam in self.tables:
            by_r = groupby(self._shown(lam), key=lambda instance: instance.r)
            groups += [list(group) for _, group in islice(by_r, _MOST_R_SHOWN)]
        return groups

    def _table(self, shown: Iterable[SchemeInstance]) -> Table:
        header = list(_HEADER)
        if self.instances[0].scheme.sums:
            header.append("jobs")
        if len(self.tables) == 1:
            return Table(header, [_cells(instance) for instance in shown])
        return Table([_LAMBDA, *header], [[s.lam, *_cells(s)] for s in shown])

    def _remarks(self, groups: list[list[SchemeInstance]]) -> Iterator[Note]:
        if sum(map(len, groups)) < len(self.instances):
            last = max(instance.r for instance in self.instances)
            yield note("Up to r = ", last, ": choose one with `r`, or use `as_csv` or `as_json`.")
        if "asymmetric" not in self.names or "conventional" not in self.names:
            return
        for lam, table in self.tables.items():
            if any(instance.slow_servers_send for instance in table):
                start = "The" if len(self.tables) == 1 else f"With λ = {lam}, the"
                yield note(f"{start} asymmetric load is {_where_below(asymmetric_wins(table))}.")


def row(instance: SchemeInstance) -> JsonRow:
    """An instance's figures as JSON data. Each exact number has a decimal too."""
    mu2 = instance.mu2
    data: JsonRow = {
        "scheme": instance.scheme.name,
        "senders": instance.scheme.senders,
        "r": str(instance.r),
        "L": str(instance.load),
        "batches": instance.size.batches,
        "messages": instance.size.messages,
        "mu1": str(instance.mu1),
        "mu2": None if mu2 is None else str(mu2),
    }
    if instance.scheme.sums:
        data["jobs"] = instance.shape.jobs
    return data | {
        "K": instance.K,
        "lambda": str(instance.lam),
        "lambda_decimal": float(instance.lam),
        "r_decimal": float(instance.r),
        "L_decimal": float(instance.load),
        "mu1_decimal": float(instance.mu1),
        "mu2_decimal": None if mu2 is None else float(mu2),
    }


def _cells(instance: SchemeInstance) -> list[Cell]:
    cells: list[Cell] = [
        instance.r,
        instance.scheme.name,
        instance.scheme.senders,
        instance.load,
        f"{float(instance.load):.4f}",
        display.readable(instance.size.batches),
        display.readable(instance.size.messages),
        _share(instance.mu1),
        _share(instance.mu2) if instance.mu2 else "-",
    ]
    if instance.scheme.sums:
        cells.append(display.readable(instance.shape.jobs))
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
