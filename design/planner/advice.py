"""Set the planner's candidates for a cluster beside plain Dask, and recommend one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from design import exact, limits, schemes, units
from design.errors import InputError
from design.planner.choice import explore, usable
from design.planner.cluster import Cluster
from design.planner.costs import PARTS, TRANSPORTS, Costs, Model, Prediction
from design.planner.families import count_groups
from design.planner.search import KINDS, MARGIN, Candidate, Search
from design.planner.workload import Input, Workload
from design.tables import aligned

#: More copies must promise this much: a prediction may be a quarter out, and storage is not free.
WORTHWHILE = 1.25
PATIENCE = 0.2


@dataclass(frozen=True)
class Advice:
    #: On all the servers, and on those that suit it best.
    plain: Candidate
    best_plain: Candidate
    #: Of the built-in schemes. Some may be too large to build.
    options: Sequence[Candidate]
    #: The planner's own plan, if that is the quickest of all.
    planned: Candidate | None

    @property
    def quickest(self) -> Candidate | None:
        """A built-in scheme, which a few flags describe, unless the planner's is much quicker."""
        best = min((option for option in self.options if option.fits), key=_seconds, default=None)
        if self.planned and (not best or self.planned.seconds * WORTHWHILE <= best.seconds):
            return self.planned
        return best

    @property
    def recommended(self) -> Candidate | None:
        """None stands for plain Dask."""
        best = self.quickest
        return best if best and best.seconds * WORTHWHILE <= self.best_plain.seconds else None


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds if candidate.fits else float("inf")


def read_speeds(text: str) -> list[float]:
    """Bytes a second for each server, fastest first, from `4x200MB/s,4x50MB/s` or `200,50`."""
    speeds: list[float] = []
    for item in filter(str.strip, re.split("[,;]", text)):
        *count, speed = re.split("[xX×*]", item, maxsplit=1)
        unit = "MB/s" * speed.strip()[-1:].isdigit()
        servers = exact.whole(count[0], "a count in `speeds`", limits.MAX_SERVERS) if count else 1
        speeds += [units.rate(speed.strip() + unit, "a speed in `speeds`")] * servers
        if len(speeds) > limits.MAX_SERVERS:
            break
    if not 2 <= len(speeds) <= limits.MAX_SERVERS:
        raise InputError(
            f"`speeds` must list from 2 to {limits.MAX_SERVERS:,} servers, "
            f"as in 4x200MB/s,4x50MB/s; got {text[:60]!r}"
        )
    return sorted(speeds, reverse=True)


def advise(cluster: Cluster, workload: Workload, fast: int | None = None) -> Advice:
    """Each built-in scheme at each r, and the planner's own plan if that beats them all.

    Schemes have `fast` fast servers, or else the best number.
    """
    try:
        input, kinds = Input(cluster, workload), KINDS
    except InputError:  # the disks are too small for any plan; plain Dask can stream its input
        cluster = replace(cluster, servers=tuple(replace(n, storage=None) for n in cluster.servers))
        input, kinds = Input(cluster, workload), ()
    model = Model(cluster, workload, Costs())
    search = Search(model, input, usable(cluster, TRANSPORTS), None, kinds, PATIENCE)
    explore(search, fast)
    everything = [*search.candidates, *search.too_large]
    on_all = [
        c for c in everything if c.kind == "plain" and not c.setting and c.usage.reduced.all()
    ]
    plain = min(on_all, key=lambda candidate: candidate.seconds)
    best_plain = search.plain if search.plain.seconds * MARGIN < plain.seconds else plain
    planned = None if search.best.kind == "plain" or search.best.setting else search.best
    return Advice(plain, best_plain, _best_of_each(everything), planned)


def _best_of_each(candidates: Sequence[Candidate]) -> list[Candidate]:
    best: dict[tuple[Fraction, int], Candidate] = {}
    for candidate in candidates:
        if setting := candidate.setting:
            key = setting.r, schemes.every().index(setting.scheme)
            best[key] = min(best.get(key, candidate), candidate, key=_seconds)
    return [best[key] for key in sorted(best)]


def _flags(option: Candidate) -> str:
    """With no plan options, `run` asks the planner."""
    words = []
    if s := option.setting:
        words = [f"--K {s.K}", *[f"--lambda {s.lam}"] * s.has_helpers, f"--scheme {s.scheme.name}"]
        words += [f"--{name.replace('_', '-')} {value}" for name, value in s.arguments.items()]
    return " ".join([*words, f"--transport {option.transport}"])


def as_json(advice: Advice) -> dict[str, object]:
    chosen, best_plain = advice.recommended, _plain_row(advice.best_plain)
    return {
        "recommended": _row(chosen) if chosen else {"scheme": "plain", **best_plain},
        "plain": _plain_row(advice.plain),
        "best_plain": best_plain,
        "planned": advice.planned and _row(advice.planned),
        "options": [_row(option) for option in advice.options],
    }


def _plain_row(plain: Candidate) -> dict[str, object]:
    return {"K": plain.usage.servers, "reducers": plain.usage.reducers, **_times(plain.prediction)}


def _row(option: Candidate) -> dict[str, object]:
    return {
        "K": option.usage.servers,
        "reducers": option.usage.reducers,
        **_figures(option),
        "transport": option.transport if option.fits else None,
        "flags": _flags(option) if option.fits else None,
        **(_times(option.prediction) if option.fits else {"seconds": None}),
    }


def _figures(option: Candidate) -> dict[str, Any]:
    if s := option.setting:
        return {
            "scheme": s.scheme.name,
            "senders": s.scheme.senders,
            "lambda": str(s.lam),
            "r": str(s.r),
            "r_star": str(s.level) if s.has_helpers else None,
            "L": str(s.load),
            "mu1": str(s.mu1),
            "batches": s.size.batches,
            "groups": count_groups(s),
        }
    usage = option.usage
    # The plan is not built, so its figures are floats. They are shown as the simplest fractions.
    gain = max(usage.uses / max(usage.terms, 1) - 1, 1)
    amounts = option.copies, usage.received.sum() / gain, usage.mapped.max()
    r, L, mu1 = (str(Fraction(amount).limit_denominator(1000)) for amount in amounts)
    return {
        "scheme": "planned",
        "senders": "peers",
        "lambda": str(Fraction(usage.reducers, usage.servers)),
        "r": r,
        "r_star": None,
        "L": L,
        "mu1": mu1,
        "batches": int(usage.batches),
        "groups": int(usage.groups),
    }


def _times(prediction: Prediction) -> dict[str, object]:
    return {
        "seconds": round(prediction.seconds, 2),
        "parts": {part: round(getattr(prediction, part), 2) for part in PARTS},
        "bound_by": prediction.bound_by,
        "tasks": prediction.tasks,
    }


def as_text(advice: Advice) -> str:
    plan = ["r", "scheme", "K", "λ", "μ₁", "L", "batches", "groups"]
    rows = [[*plan, "transport", "tasks", "seconds", "bound by"]]
    for plain in [advice.plain, *[advice.best_plain] * (advice.best_plain is not advice.plain)]:
        usage = plain.usage
        shares = (f"{x:.3g}" for x in (usage.reducers / usage.servers, usage.mapped.max()))
        rows.append(["1", "plain Dask", f"{usage.servers:,}", *shares, *[""] * 4])
        rows[-1] += _time_cells(plain.prediction)
    rows += map(_cells, filter(None, [*advice.options, advice.planned]))
    return "\n".join([*aligned(rows, left=(1, 8, 11)), "", _verdict(advice)])


def _cells(option: Candidate) -> list[str]:
    row = _figures(option)
    r, *shares = (f"{float(Fraction(row[key])):.3g}" for key in ("r", "lambda", "mu1", "L"))
    counts = map(exact.readable, (row["batches"], row["groups"]))
    times = [option.transport, *_time_cells(option.prediction)]
    times = times if option.fits else ["", "", "", "too large"]
    return [r, row["scheme"], f"{option.usage.servers:,}", *shares, *counts, *times]


def _time_cells(prediction: Prediction) -> list[str]:
    return [exact.readable(prediction.tasks), f"{prediction.seconds:,.1f}", prediction.bound_by]


def _verdict(advice: Advice) -> str:
    best, plain = advice.quickest, advice.best_plain
    dask = "plain Dask" + _on(plain, advice)
    if best is None:
        return f"Recommended: {dask}. No plan fits the storage and the limits on size."
    if advice.recommended is None:
        return (
            f"Recommended: {dask}, {plain.seconds:,.1f} s. The best plan takes "
            f"{best.seconds:,.1f} s, and more copies are advised only where they are "
            f"{WORTHWHILE} times as fast."
        )
    own = "" if best.setting else " and no plan options, so that the planner chooses"
    share = f"{100 * best.usage.mapped.max():.3g}%"
    return (
        f"Recommended: {_flags(best)}{own}\n"
        f"It takes {best.seconds:,.1f} s{_on(best, advice)}, "
        f"if each server holds its input locally: up to {share} of it.\n"
        f"That is {plain.seconds / best.seconds:.1f} times as fast as {dask}."
    )


def _on(candidate: Candidate, advice: Advice) -> str:
    used, K = candidate.usage.servers, advice.plain.usage.servers
    return f" on {used:,} of the {K:,} servers" if used < K else ""
