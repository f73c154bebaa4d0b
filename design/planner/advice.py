"""Predict every scheme's time on a cluster, beside plain Dask's, and recommend one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

from design import exact, limits, schemes, units
from design.errors import InputError
from design.planner import timing
from design.planner.timing import Cluster, Job, Prediction
from design.scheme import Scheme
from design.setting import Setting
from design.tables import aligned

MOST_LEVELS = 12
MOST_SPLITS = 24
#: Coding must promise this much, since a prediction may be a quarter out and storage is not free.
WORTHWHILE = 1.25


@dataclass(frozen=True)
class Option:
    """A setting and its best transport. It has no prediction if its plan is too large to build."""

    setting: Setting
    transport: str | None = None
    prediction: Prediction | None = None

    @property
    def seconds(self) -> float:
        return self.prediction.seconds if self.prediction else float("inf")

    @property
    def flags(self) -> str:
        s = self.setting
        split = f" --lambda {s.lam}" * s.has_helpers
        level = f"{s.scheme.level_option} {s.level}"
        return f"--K {s.K}{split} --scheme {s.scheme.name} {level} --transport {self.transport}"


@dataclass(frozen=True)
class Advice:
    plain: Prediction
    options: Sequence[Option]

    @property
    def quickest(self) -> Option | None:
        return min((o for o in self.options if o.prediction), key=_seconds, default=None)

    @property
    def recommended(self) -> Option | None:
        """None stands for plain Dask."""
        best = self.quickest
        return best if best and best.seconds * WORTHWHILE <= self.plain.seconds else None


def _seconds(option: Option) -> float:
    return option.seconds


def read_speeds(text: str) -> list[float]:
    """Bytes a second for each server, fastest first, from `4x200MB/s,4x50MB/s` or `200,50`."""
    speeds: list[float] = []
    for item in filter(str.strip, re.split("[,;]", text)):
        *count, speed = re.split("[xX×*]", item, maxsplit=1)
        unit = "MB/s" * speed.strip()[-1:].isdigit()
        servers = exact.whole(count[0], "a count in --speeds", limits.MAX_SERVERS) if count else 1
        speeds += [units.rate(speed.strip() + unit, "a speed in --speeds")] * servers
        if len(speeds) > limits.MAX_SERVERS:
            break
    if not 2 <= len(speeds) <= limits.MAX_SERVERS:
        raise InputError(
            f"--speeds must list from 2 to {limits.MAX_SERVERS:,} servers, "
            f"as in 4x200MB/s,4x50MB/s; got {text[:60]!r}"
        )
    return sorted(speeds, reverse=True)


def advise(
    cluster: Cluster, job: Job, fast: int | None = None, storage: float | None = None
) -> Advice:
    """Each scheme at each whole level, with `fast` fast servers or else the best number.

    No server is to hold more than `storage` bytes. Settings that shuffle nothing are left out.
    """
    best: dict[tuple[int, int], Option] = {}
    for number, scheme in enumerate(schemes.every()):
        for setting in _settings(scheme, cluster, fast):
            if storage is None or setting.largest_share * job.input_bytes <= storage:
                key, option = (int(setting.r), number), _option(cluster, job, setting)
                best[key] = min(best.get(key, option), option, key=_seconds)
    return Advice(timing.plain(cluster, job), [best[key] for key in sorted(best)])


def _settings(scheme: Scheme, cluster: Cluster, fast: int | None) -> Iterator[Setting]:
    K, helpers = len(cluster.speeds), scheme.senders == "slow"
    splits = [fast] if fast else _splits(cluster)
    for a in [a for a in splits if a < K] if helpers else [K]:
        for level in islice(scheme.levels(a), MOST_LEVELS):
            if level < a and level + helpers <= MOST_LEVELS:
                yield Setting(scheme, a, K - a, Fraction(level))


def _splits(cluster: Cluster) -> list[int]:
    """Numbers of fast servers to try: those at the widest gaps in speed, and an even spread."""
    speeds, K = cluster.speeds, len(cluster.speeds)
    gaps = sorted(range(1, K), key=lambda a: speeds[a] / speeds[a - 1])[:MOST_SPLITS]
    spread = (K * n // MOST_SPLITS for n in range(1, MOST_SPLITS))
    return sorted({*gaps, *spread} - {0}, key=lambda a: (abs(2 * a - K), a))


def _option(cluster: Cluster, job: Job, setting: Setting) -> Option:
    if not setting.size.fits():
        return Option(setting)
    transports = ["unicast", *["multicast"] * cluster.multicast, "relay"]
    options = (Option(setting, t, timing.coded(cluster, job, setting, t)) for t in transports)
    return min(options, key=_seconds)


def as_json(advice: Advice) -> dict[str, object]:
    chosen = advice.recommended
    return {
        "recommended": _row(chosen) if chosen else {"scheme": "plain", **_times(advice.plain)},
        "plain": _times(advice.plain),
        "options": [_row(option) for option in advice.options],
    }


def _row(option: Option) -> dict[str, object]:
    s = option.setting
    return {
        "scheme": s.scheme.name,
        "senders": s.scheme.senders,
        "lambda": str(s.lam),
        "r": str(s.r),
        "r_star": str(s.level) if s.has_helpers else None,
        "L": str(s.load),
        "mu1": str(s.mu1),
        "batches": s.size.batches,
        "groups": timing.count_groups(s),
        "transport": option.transport,
        "flags": option.flags if option.prediction else None,
        **(_times(option.prediction) if option.prediction else {"seconds": None}),
    }


def _times(prediction: Prediction) -> dict[str, object]:
    return {
        "seconds": round(prediction.seconds, 2),
        "parts": {part: round(getattr(prediction, part), 2) for part in timing.PARTS},
        "bound_by": prediction.bound_by,
        "tasks": prediction.tasks,
    }


def as_text(advice: Advice) -> str:
    plan = ["r", "scheme", "λ", "μ₁", "L", "batches", "groups"]
    rows = [
        [*plan, "transport", "tasks", "seconds", "bound by"],
        ["1", "plain Dask", *[""] * 6, *_time_cells(advice.plain)],
        *map(_cells, advice.options),
    ]
    return "\n".join([*aligned(rows, left=(1, 7, 10)), "", _verdict(advice)])


def _cells(option: Option) -> list[str]:
    s = option.setting
    counts = map(exact.readable, (s.size.batches, timing.count_groups(s)))
    shares = (f"{float(x):.3g}" for x in (s.lam, s.mu1, s.load))
    times = _time_cells(option.prediction) if option.prediction else ["", "", "too large"]
    return [str(s.r), s.scheme.name, *shares, *counts, option.transport or "", *times]


def _time_cells(prediction: Prediction) -> list[str]:
    return [exact.readable(prediction.tasks), f"{prediction.seconds:,.1f}", prediction.bound_by]


def _verdict(advice: Advice) -> str:
    best, plain = advice.quickest, advice.plain.seconds
    if best is None:
        return "Recommended: plain Dask. No plan fits the storage and the limits on size."
    if advice.recommended is None:
        return (
            f"Recommended: plain Dask, {plain:,.1f} s. The best plan takes {best.seconds:,.1f} s, "
            f"and coding is advised only where it is {WORTHWHILE} times as fast."
        )
    share = best.setting.largest_share
    return (
        f"Recommended: {best.flags}\n"
        f"It takes {best.seconds:,.1f} s, {plain / best.seconds:.1f} times as fast as plain Dask, "
        f"if each server holds its input locally: up to {share} of it."
    )
