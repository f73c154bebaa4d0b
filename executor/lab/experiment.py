"""Run the core scheme beside its rivals on local workers, some of which are slowed.

This checks the options and chooses the trials. trials.py runs each one.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TypeVar

from design import InputError, Plan, build, display, parameters, parse, schemes
from design.errors import notice
from design.fileio import StrPath
from design.parse import Number
from executor.connect import MOST_LOCAL_WORKERS
from executor.io.listing import absolute
from executor.jobs.base import BlockJob
from executor.jobs.shipping import find_job, is_built_in, own_modules, pack
from executor.jobs.sort import Sort
from executor.lab.network import unavailable
from executor.lab.results import OWN, Experiment, ExperimentRow
from executor.lab.trials import GridPoint, JobOnInput, Trial, TrialRunner, sharing_a_medium
from executor.planning.explicit import given_plan
from executor.report import progress_bars
from executor.settings import Settings

T = TypeVar("T")

SCHEMES = ("asymmetric", "fast-only", "conventional", "uncoded")
DEFAULT_K = 8
DEFAULT_R_STAR = 2
NETWORKS = ("auto", "namespaces", "paced")
SLOWDOWNS = (1, 10, 40)
#: A worker is then stopped for two seconds at a time. Much more would make it seem dead.
MOST_SLOWDOWN = 200
MOST_REPEATS = 1000
SLOWEST_LINK = "1mbit"
QUICKEST_LINK = "10gbit"
#: Of made-up input. A mapper of lines runs in Python, which is slower than the sort.
RECORDS_SIZE = "48MB"
TEXT_SIZE = "2MB"
SMALLEST_SIZE = 10_000


def experiment(
    job: BlockJob | StrPath = "sort",
    inputs: StrPath | Iterable[StrPath] = (),
    *,
    K: Number | None = None,
    lam: Number | Iterable[Number] = (),
    r_star: Number | Iterable[Number] = (),
    beta: Number | Iterable[Number] = (),
    plan: Plan | None = None,
    scheme: str | Iterable[str] = (),
    slowdown: Number | Iterable[Number] = (),
    size: str | None = None,
    encoding: str = "utf-8",
    link_rate: str = "50mbit",
    network: str = "auto",
    patience: float = Settings.patience,
    repeats: Number = 1,
) -> Experiment:
    """Time each scheme at each λ, r* and slowdown on a shared medium, and check every output.

    The arguments are those of `python -m executor experiment`, and a list stands for a repeated
    option. `job` and `inputs` are as for `run`; with no `inputs`, `size` of random input is made.
    A `plan` is run beside the schemes that have its servers and its storage.
    Raises `design.InputError` or `RunFailed`.
    """
    if sys.platform == "win32":
        raise InputError("the experiment slows workers by signals, which Windows lacks: use WSL")
    found = find_job(job).code
    portable = pack(find_job(job), own_modules()) if isinstance(job, BlockJob) else os.fspath(job)
    given: list[StrPath] = _listed(inputs)
    paths = [absolute(path) for path in given]
    if paths and size is not None:
        raise InputError("`size` is for made-up input, and cannot be used with your own")
    made_bytes = 0 if paths else _input_size(found, size)
    rate = _rate(link_rate)
    turns = parse.whole(repeats, "`repeats`", MOST_REPEATS)
    Settings(patience=patience)  # refuses a bad one
    names = _schemes(_listed(scheme))
    lams: list[Number] = _listed(lam)
    r_stars: list[Number] = _listed(r_star)
    betas: list[Number] = _listed(beta)
    if plan is None:
        plans = {point: _rivals(point, names) for point in _grid(K, lams, r_stars, betas)}
        if not any(plans.values()):
            raise InputError("none of the chosen schemes exists at these settings")
    else:
        given_plan(plan)  # refuses what is no plan
        if K is not None or lams or r_stars or betas:
            raise InputError(
                "`K`, `lam`, `r_star` and `beta` cannot be used with `plan`, which fixes them"
            )
        plans = _own_and_rivals(plan, names)
    trials: list[Trial] = []
    for point, by_scheme in plans.items():
        for factor in _slowdowns(_listed(slowdown), point):
            trials += [Trial(point, factor, name, own) for name, own in by_scheme.items()]
    method = _method(network)
    if not paths and not is_built_in(found):
        notice(f"no input given: the job gets {display.readable_size(made_bytes)} of made-up data")

    with progress_bars() as progress, sharing_a_medium(trials[0].point.K, rate, method) as cluster:
        total = turns * len(trials)
        progress("runs", 0, total)
        work = JobOnInput(portable, type(found) is Sort, paths, cluster.folder / "output", encoding)
        if not paths:
            work = work.with_made_up_input(cluster.input, made_bytes, found.record_size)
        runner = TrialRunner(cluster, work, link_rate, patience)
        widest = max(trials, key=lambda trial: len(trial.plan.servers))
        runner.measure(replace(widest, slowdown=Fraction(1)))  # workers import and connect
        runs = []
        for trial in trials * turns:  # in turns, so that noise falls on all alike
            runs.append(runner.measure(trial))
            progress("runs", len(runs), total)
    rows = [_median(runs[number :: len(trials)]) for number in range(len(trials))]
    return Experiment(method, rate, rows)


def _median(runs: Sequence[ExperimentRow]) -> ExperimentRow:
    in_order = sorted(runs, key=lambda run: run.seconds)
    median = in_order[len(runs) // 2]
    return replace(median, seconds_least=in_order[0].seconds, seconds_most=in_order[-1].seconds)


# The plans to compare: the core scheme, and its rivals with the same storage


def _grid(
    K: Number | None, lams: Sequence[Number], r_stars: Sequence[Number], betas: Sequence[Number]
) -> list[GridPoint]:
    """Each λ with each r*, or with each β."""
    servers = parse.whole(DEFAULT_K if K is None else K, "K", MOST_LOCAL_WORKERS, least=2)
    if r_stars and betas:
        raise InputError("give one of `beta` and `r_star`, not both: r* = βa/b")
    core = schemes.named("asymmetric")
    points = []
    for lam in lams or [Fraction((servers + 1) // 2, servers)]:
        a = parameters.fast_servers(servers, lam)
        b = servers - a
        if not b:
            raise InputError(f"λ must be below 1, or no server is slow; got {lam}")
        chosen = [parameters.choose_r_star(core, a, b, None, r_star) for r_star in r_stars]
        chosen += [parameters.choose_r_star(core, a, b, beta, None) for beta in betas]
        for r_star in chosen or [Fraction(min(DEFAULT_R_STAR, a - 1))]:
            points.append(GridPoint(servers, a, r_star))
    return list(dict.fromkeys(points))


def _own_and_rivals(plan: Plan, names: Sequence[str]) -> dict[GridPoint, dict[str, Plan]]:
    """A user's plan, at the point that has its servers and as much storage in all."""
    if len(plan.servers) > MOST_LOCAL_WORKERS:
        raise InputError(
            f"the plan has {len(plan.servers):,} servers; the limit is {MOST_LOCAL_WORKERS}"
        )
    if plan.sums:
        raise InputError("a plan of sums runs several jobs at once, and the experiment runs one")
    if not plan.fast:
        raise InputError("the plan has no fast server, so every worker would be slowed")
    point = GridPoint(len(plan.servers), len(plan.fast), plan.computation_load - 1)
    if any(len(servers) > 1 for servers in plan.reducers):
        notice("the plan runs alone: the other schemes reduce each function only once")
        names = []
    return {point: {OWN: plan, **_rivals(point, names)}}


def _rivals(point: GridPoint, names: Sequence[str]) -> dict[str, Plan]:
    """The plans of those of the schemes that exist at this point."""
    plans = {}
    for name in names:
        if why := _why_not(name, point):
            notice(f"{name} is left out at λ = {point.lam} and r* = {point.r_star}: {why}")
            continue
        try:
            plans[name] = _plan(name, point)
        except InputError as error:
            raise InputError(f"{name}, which `scheme` can leave out: {error}") from None
    return plans


def _why_not(scheme: str, point: GridPoint) -> str | None:
    if scheme == "conventional":
        return None
    if not point.slow_workers:
        return "no server is slow"
    if point.r_star > point.fast:
        return "there are fewer than r* fast servers"
    if scheme == "fast-only" and point.r_star < 1:
        return "the fast servers do not hold all of the input"
    return None


def _plan(scheme: str, point: GridPoint) -> Plan:
    if scheme == "fast-only":
        return build(point.fast, scheme="conventional", r=point.r_star)
    if scheme == "conventional":
        return build(point.K, point.lam, scheme=scheme, r=point.r_star + 1)
    return build(point.K, point.lam, scheme=scheme, r_star=point.r_star)


# The other options


def _listed(given: T | Iterable[T] | None) -> list[T]:
    """One value stands for a list of it."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _schemes(given: Sequence[str]) -> list[str]:
    for name in given:
        if name not in SCHEMES:
            raise InputError(f"`scheme` must be one of {', '.join(SCHEMES)}; got {name!r}")
    return list(dict.fromkeys(given or SCHEMES))


def _input_size(job: BlockJob, size: str | None) -> int:
    """The bytes of input to make, if there is room for them and for an output."""
    if job.input_format:
        raise InputError("give the job an input: only lines of words and records can be made up")
    if size is None:
        size = RECORDS_SIZE if job.record_size else TEXT_SIZE
    count = int(parse.size(size, "`size`"))
    if count < SMALLEST_SIZE:
        least = display.readable_size(SMALLEST_SIZE)
        raise InputError(f"`size` must be at least {least}; got {size}")
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if 2 * count > free:
        raise InputError(
            f"`size` is {size}, but {folder} has only {display.readable_size(free)} free for the "
            "input and the output; TMPDIR can name another folder"
        )
    return count


def _slowdowns(given: Sequence[Number], point: GridPoint) -> list[Fraction]:
    factors = []
    for typed in given or SLOWDOWNS:
        factor = parse.number(typed, "`slowdown`").value
        if not 1 <= factor <= MOST_SLOWDOWN:
            raise InputError(f"`slowdown` must be from 1 to {MOST_SLOWDOWN}; got {typed}")
        factors.append(factor)
    if not point.slow_workers:
        notice("the plan has no slow server, so no worker is slowed")
        return [Fraction(1)]
    return list(dict.fromkeys(factors))


def _rate(link_rate: str) -> float:
    rate = parse.rate(link_rate, "`link_rate`")
    if not parse.rate(SLOWEST_LINK, "") <= rate <= parse.rate(QUICKEST_LINK, ""):
        raise InputError(
            f"`link_rate` must be from {SLOWEST_LINK} to {QUICKEST_LINK}; got {link_rate}"
        )
    return rate


def _method(network: str) -> str:
    if network not in NETWORKS:
        raise InputError(f"`network` must be one of {', '.join(NETWORKS)}; got {network!r}")
    if network == "paced":
        return network
    reason = unavailable()
    if reason is None:
        return "namespaces"
    if network == "namespaces":
        raise InputError(f"no closed network can be built: {reason}")
    notice(f"the senders are paced on loopback, since no closed network can be built: {reason}")
    return "paced"
