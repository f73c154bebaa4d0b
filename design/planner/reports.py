"""What the planner found, as its commands print it and a notebook shows it.

A `PlanReport` is of one plan. `Advice` is of a search for the least time, and has an `Option` for
each plan that is worth showing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from design import display, schemes
from design.display import aligned, counted
from design.plan import Plan, Server
from design.plan.standing import legible
from design.planner.built_in import count_groups
from design.planner.costs import Prediction
from design.planner.search import MARGIN, MARGIN_SECONDS, Candidate, PlanKind, Search
from design.scheme import SchemeInstance

#: The most servers that are named as left out, and that have a row in a plan's table.
MOST_NAMED = 4
MOST_ROWS = 32

_PLAN_HEADER = ("server", "maps", "reduces", "sends")
_ADVICE_HEADER = (
    "r",
    "scheme",
    "K",
    "λ",
    "μ₁",
    "L",
    "batches",
    "groups",
    "transport",
    "slow do",
    "tasks",
    "seconds",
    "bound by",
)
_WORD_COLUMNS = [_ADVICE_HEADER.index(name) for name in ("scheme", "transport", "bound by")]
_BOTTLENECK = {
    "start": "mostly starting",
    "map": "bound by mapping",
    "network": "bound by the network",
    "scheduler": "bound by the scheduler",
    "reduce": "bound by reducing",
}


@dataclass(frozen=True)
class PlanReport:
    """What each server of a plan maps, reduces and sends."""

    plan: Plan
    #: What is known of the plan, as JSON data and in words.
    figures: Mapping[str, object]
    remarks: Sequence[str]

    def as_json(self, output: str | None) -> dict[str, object]:
        plan = self.plan
        servers = []
        for server in plan.servers:
            maps, reduces, sends = map(str, self._shares(server))
            servers.append({"name": server.name, "maps": maps, "reduces": reduces, "sends": sends})
        return {
            "L": str(plan.load),
            "L_uncoded": str(plan.uncoded_load),
            "r": str(plan.computation_load),
            "N": plan.functions,
            "batches": len(plan.batches),
            "messages": len(plan.messages),
            **self.figures,
            "servers": servers,
            "output": output,
        }

    def as_text(self) -> str:
        table = aligned([_PLAN_HEADER, *self._cells()], left=(0,))
        return "\n".join([*table, "", *self._lines()])

    def as_html(self) -> str:
        table = display.Table(_PLAN_HEADER, self._cells())
        return display.as_html([[table, *map(display.note, self._lines())]])

    def _cells(self) -> list[list[str]]:
        servers = self.plan.servers
        cells = []
        for server in servers[:MOST_ROWS]:
            cells.append([server.name, *map(legible, self._shares(server))])
        if len(servers) > MOST_ROWS:
            cells.append([f"and {len(servers) - MOST_ROWS:,} more", "", "", ""])
        return cells

    def _lines(self) -> list[str]:
        plan = self.plan
        summary = (
            f"L = {legible(plan.load)} (uncoded {legible(plan.uncoded_load)}), "
            f"r = {legible(plan.computation_load)}, N = {plan.functions:,}, "
            f"{counted(len(plan.batches), 'batch', 'batches')}, "
            f"{counted(len(plan.messages), 'message', 'messages')}"
        )
        return [summary, *self.remarks]

    def _shares(self, server: Server) -> list[Fraction]:
        reduced = Fraction(len(server.reduces), self.plan.functions)
        return [self.plan.stored[server.name], reduced, self.plan.sent[server.name]]


@dataclass(frozen=True)
class Option:
    """One way to run the job, as plain figures."""

    #: "plain" for an all-to-all, "planned" for the planner's own, or a built-in scheme's name.
    scheme: str
    senders: str
    kind: PlanKind
    K: int
    reducers: int
    lam: Fraction
    r: Fraction
    L: Fraction
    mu1: Fraction
    batches: int
    groups: int
    transport: str
    #: The plan options that ask `executor run` for it. The planner's own plans have none.
    flags: Sequence[str]
    predicted: Prediction
    #: Whether its plan is within the limits on size.
    fits: bool

    @property
    def seconds(self) -> float:
        return self.predicted.seconds

    @property
    def can_run(self) -> bool:
        """Plain Dask needs no plan."""
        return self.fits or self.scheme == "plain"

    @property
    def command_line(self) -> str:
        return " ".join([*self.flags, f"--transport {self.transport}"])

    def as_json(self) -> dict[str, object]:
        data: dict[str, object] = {"scheme": self.scheme, "K": self.K, "reducers": self.reducers}
        if self.scheme != "plain":
            data |= {
                "senders": self.senders,
                "lambda": str(self.lam),
                "r": str(self.r),
                "r_star": None,
                "L": str(self.L),
                "mu1": str(self.mu1),
                "batches": self.batches,
                "groups": self.groups,
                "transport": None,
                "flags": None,
            }
            if self.senders == "slow":
                data["r_star"] = str(self.r - 1)
            if self.fits:
                data["transport"] = self.transport
                data["flags"] = self.command_line
        if not self.can_run:
            return data | {"seconds": None}
        return data | self.predicted.as_json()

    def cells(self) -> list[str]:
        """Its row of the table."""
        row = dict.fromkeys(_ADVICE_HEADER, "")
        row["r"] = _rounded(self.r)
        row["scheme"] = "plain Dask"
        row["K"] = f"{self.K:,}"
        row["λ"] = _rounded(self.lam)
        row["μ₁"] = _rounded(self.mu1)
        if self.scheme != "plain":
            row["scheme"] = self.scheme
            row["L"] = _rounded(self.L)
            row["batches"] = display.readable(self.batches)
            row["groups"] = display.readable(self.groups)
        if self.scheme != "plain" and self.fits:
            row["transport"] = self.transport
            if self.predicted.slow_share is not None:
                row["slow do"] = f"{self.predicted.slow_share:.0%}"
        if self.can_run:
            row["tasks"] = display.readable(self.predicted.tasks)
            row["seconds"] = f"{self.seconds:,.1f}"
            row["bound by"] = self.predicted.bound_by
        else:
            row["bound by"] = "too large"
        return list(row.values())


def _rounded(amount: Fraction) -> str:
    return f"{float(amount):.3g}"


@dataclass(frozen=True, repr=False)
class Advice:
    """The options for a job on a cluster. It prints as a table, and a notebook shows it as one."""

    #: The quickest that has a plan, unless a simpler one is within the margin.
    chosen: Option
    #: An all-to-all on all the servers, and on those that suit it best.
    plain: Option
    best_plain: Option
    #: The best of each built-in scheme at each r. Some may be too large to build.
    options: Sequence[Option]
    servers: int
    left_out: Sequence[str]
    #: Why nothing but an all-to-all was tried, if that is so.
    only_plain: str | None

    @property
    def recommended(self) -> Option:
        """What was chosen, unless plain Dask beats it on more servers than a plan can have."""
        if not self.plain.fits and self.plain.seconds < self.chosen.seconds:
            return self.plain
        return self.chosen

    @property
    def planned(self) -> Option | None:
        return self.chosen if self.chosen.scheme == "planned" else None

    @property
    def rows(self) -> list[Option]:
        rows = [self.plain, self.best_plain, *self.options, self.chosen]
        return list(dict.fromkeys(rows))

    @property
    def why(self) -> str:
        """What was chosen and why, in a line."""
        chosen = self.chosen
        plain = self.best_plain
        start = f"{self._what()}: {chosen.seconds:,.1f} s"
        if chosen.kind != "plain":
            bound = _BOTTLENECK[plain.predicted.bound_by]
            return f"{start}, against {plain.seconds:,.1f} s for a plain one, {bound}"
        reason = self.only_plain or "mapping more copies would not pay"
        return f"{start}, {_BOTTLENECK[chosen.predicted.bound_by]}; {reason}"

    def as_json(self) -> dict[str, object]:
        times = self.chosen.predicted.as_json()
        return {
            "recommended": self.recommended.as_json(),
            "plain": self.plain.as_json(),
            "best_plain": self.best_plain.as_json(),
            "planned": self.planned and self.planned.as_json(),
            "options": [option.as_json() for option in self.options],
            "kind": self.chosen.kind,
            "transport": self.chosen.transport,
            "seconds": times["seconds"],
            "parts": times["parts"],
            "plain_seconds": round(self.best_plain.seconds, 2),
            "left_out": self.left_out,
            "why": self.why,
        }

    def as_text(self) -> str:
        lines = aligned([_ADVICE_HEADER, *(row.cells() for row in self.rows)], left=_WORD_COLUMNS)
        return "\n".join([*lines, "", *self._recommendation()])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        table = display.Table(_ADVICE_HEADER, [row.cells() for row in self.rows])
        return display.as_html([[table, *map(display.note, self._recommendation())]])

    def _what(self) -> str:
        chosen = self.chosen
        copies = f"each byte mapped {float(chosen.r):.3g} times"
        what = {
            "plain": "a plain all-to-all",
            "local": "no shuffle, each reducer mapping everything",
            "uncoded": f"an uncoded shuffle, {copies}",
            "coded": f"a coded shuffle by {chosen.transport}, {copies}",
        }[chosen.kind]
        what += f", on {counted(chosen.K, 'server', 'servers')}"
        if chosen.reducers < chosen.K:
            what += f" of which {counted(chosen.reducers, 'reduces', 'reduce')}"
        if self.left_out:
            what += f", without {', '.join(self.left_out[:MOST_NAMED])}"
        if len(self.left_out) > MOST_NAMED:
            what += f" and {len(self.left_out) - MOST_NAMED:,} more"
        return what

    def _recommendation(self) -> list[str]:
        best = self.recommended
        if best.scheme == "plain":
            reason = f": {self.only_plain}" if self.only_plain else ""
            lines = [f"Recommended: plain Dask{self._on(best)}, {best.seconds:,.1f} s{reason}."]
        else:
            own = "" if best.flags else " and the planner's own plan, which --output saves"
            gain = self.best_plain.seconds / best.seconds
            lines = [
                f"Recommended: {best.command_line}{own}",
                f"It takes {best.seconds:,.1f} s{self._on(best)}, if each server holds its input "
                f"locally: up to {float(100 * best.mu1):.3g}% of it.",
                f"That is {gain:.2f} times as fast as plain Dask{self._on(self.best_plain)}.",
            ]
        least = min(row.seconds for row in self.rows if row.can_run)
        if round(least, 1) < round(best.seconds, 1):
            lines.append(
                f"The quickest row takes {least:,.1f} s, but a less simple plan must gain "
                f"{MARGIN - 1:.0%} and {MARGIN_SECONDS} s."
            )
        return lines

    def _on(self, option: Option) -> str:
        if self.servers > option.K:
            return f" on {option.K:,} of the {self.servers:,} servers"
        return ""


def advice_from(search: Search, only_plain: str | None) -> Advice:
    """The report of a search that has ended."""
    candidates = [*search.candidates, *search.too_large]
    all_to_alls = [candidate for candidate in candidates if candidate.kind == "plain"]
    best = search.best
    best_plain = best if best.kind == "plain" else min(all_to_alls, key=_rank)
    plain = best_plain
    if not plain.usage.reduced.all():
        on_all = [candidate for candidate in all_to_alls if candidate.usage.reduced.all()]
        plain = min(on_all, key=lambda candidate: candidate.seconds, default=plain)
    busy = best.usage.mapped + best.usage.reduced
    return Advice(
        chosen=_option(best),
        plain=_option(plain),
        best_plain=_option(best_plain),
        options=[_option(candidate) for candidate in _best_of_each_scheme(candidates)],
        servers=len(search.names),
        left_out=[name for name, share in zip(search.names, busy, strict=True) if not share],
        only_plain=only_plain,
    )


def _rank(candidate: Candidate) -> tuple[bool, float]:
    return not candidate.fits, candidate.seconds


def _best_of_each_scheme(candidates: Sequence[Candidate]) -> list[Candidate]:
    best: dict[tuple[Fraction, int], Candidate] = {}
    for candidate in candidates:
        if candidate.instance and candidate.kind != "plain":
            key = candidate.instance.r, schemes.every().index(candidate.instance.scheme)
            best[key] = min(best.get(key, candidate), candidate, key=_rank)
    return [best[key] for key in sorted(best)]


def _option(candidate: Candidate) -> Option:
    usage = candidate.usage
    option = Option(
        scheme="plain" if candidate.kind == "plain" else "planned",
        senders="peers",
        kind=candidate.kind,
        K=usage.servers,
        reducers=usage.reducers,
        lam=Fraction(usage.reducers, usage.servers),
        r=_simplest(candidate.copies),
        L=_simplest(usage.routes.load or usage.received.sum()),
        mu1=_simplest(usage.mapped.max()),
        batches=int(usage.batches),
        groups=int(usage.routes.groups),
        transport=candidate.transport,
        flags=(),
        predicted=candidate.prediction,
        fits=candidate.fits,
    )
    instance = candidate.instance
    if instance is None or candidate.kind == "plain":
        return option
    # A built-in scheme has a name, flags and exact figures.
    return replace(
        option,
        scheme=instance.scheme.name,
        senders=instance.scheme.senders,
        lam=instance.lam,
        r=instance.r,
        L=instance.load,
        mu1=instance.mu1,
        batches=instance.size.batches,
        groups=count_groups(instance),
        flags=_flags(instance),
    )


def _simplest(amount: float) -> Fraction:
    """The fraction that one of the model's floats stands for."""
    return Fraction(amount).limit_denominator(10_000)


def _flags(instance: SchemeInstance) -> tuple[str, ...]:
    flags = [f"--K {instance.K}"]
    if instance.slow_servers_send:
        flags.append(f"--lambda {instance.lam}")
    flags.append(f"--scheme {instance.scheme.name}")
    flags += [f"--{name.replace('_', '-')} {value}" for name, value in instance.arguments.items()]
    return tuple(flags)
