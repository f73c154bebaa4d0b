"""Run the core scheme beside its rivals on local workers, some of which are slowed."""

import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TypeVar

from design import InputError, Plan, display, parse
from design.fileio import StrPath
from design.parse import Number
from executor.io.listing import absolute
from executor.jobs.base import BlockJob
from executor.jobs.shipping import find_job, is_built_in
from executor.jobs.sort import Sort
from executor.lab import contenders, workload
from executor.lab.contenders import Contender, GridPoint
from executor.lab.network import unavailable
from executor.lab.results import Experiment
from executor.lab.trials import Outcome, Runner, Trial, sharing_a_medium
from executor.lab.workload import JobOnInput
from executor.notices import notice, progress_bars
from executor.planning.explicit import given_plan
from executor.settings import Settings

T = TypeVar("T")

NETWORKS = ("auto", "namespaces", "paced")
SLOWDOWNS = (1, 10, 40)
#: A worker is then stopped for two seconds at a time. Much more would make it seem dead.
MOST_SLOWDOWN = 200
MOST_REPEATS = 1000
SLOWEST_LINK = "1mbit"
QUICKEST_LINK = "10gbit"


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
    portable = workload.portable(job)
    given: list[StrPath] = _listed(inputs)
    paths = [absolute(path) for path in given]
    if paths and size is not None:
        raise InputError("`size` is for made-up input, and cannot be used with your own")
    made_bytes = 0 if paths else workload.input_size(found, size, tempfile.gettempdir())
    rate = _rate(link_rate)
    turns = parse.whole(repeats, "`repeats`", MOST_REPEATS)
    Settings(patience=patience)  # refuses a bad one
    field = _field(plan, K, _listed(lam), _listed(r_star), _listed(beta), _listed(scheme))
    trials: list[Trial] = []
    for setting, rivals in field.items():
        for factor in _slowdowns(_listed(slowdown), setting):
            trials += [Trial(setting, factor, contender) for contender in rivals]
    method = _method(network)
    if not paths and not is_built_in(found):
        notice(f"no input given: the job gets {display.readable_size(made_bytes)} of made-up data")

    K = trials[0].setting.K
    measured: list[list[Outcome]] = [[] for _ in trials]
    with progress_bars() as progress, sharing_a_medium(K, rate, method) as cluster:
        progress("runs", 0, turns * len(trials))
        work = JobOnInput(portable, type(found) is Sort, paths, cluster.folder / "output", encoding)
        if not paths:
            work = work.with_made_up_input(cluster.input, made_bytes, found.record_size)
        runner = Runner(cluster, work, link_rate, patience)
        widest = max(trials, key=lambda trial: len(trial.contender.plan.servers))
        runner.measure(replace(widest, slowdown=Fraction(1)))  # workers import and connect
        for turn in range(turns):  # in turns, so that noise falls on all alike
            for number, trial in enumerate(trials):
                measured[number].append(runner.measure(trial))
                progress("runs", turn * len(trials) + number + 1, turns * len(trials))
    rows = [trial.row(runs) for trial, runs in zip(trials, measured, strict=True)]
    return Experiment(method, rate, rows)


def _listed(given: T | Iterable[T] | None) -> list[T]:
    """One value stands for a list of it."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _field(
    plan: Plan | None,
    K: Number | None,
    lams: Sequence[Number],
    r_stars: Sequence[Number],
    betas: Sequence[Number],
    names: Sequence[str],
) -> Mapping[GridPoint, Sequence[Contender]]:
    """The contenders at each setting."""
    for name in names:
        if name not in contenders.SCHEMES:
            raise InputError(
                f"`scheme` must be one of {', '.join(contenders.SCHEMES)}; got {name!r}"
            )
    names = list(dict.fromkeys(names or contenders.SCHEMES))
    if plan is None:
        settings = contenders.grid(K, lams, r_stars, betas)
        field = {setting: list(contenders.built_in(setting, names)) for setting in settings}
        if not any(field.values()):
            raise InputError("none of the chosen schemes exists at these settings")
        return field
    given_plan(plan)  # refuses what is no plan
    if K is not None or lams or r_stars or betas:
        raise InputError(
            "`K`, `lam`, `r_star` and `beta` cannot be used with `plan`, which fixes them"
        )
    setting = contenders.setting_of(plan)
    if any(len(servers) > 1 for servers in plan.reducers):
        notice("the plan runs alone: the other schemes reduce each function only once")
        names = []
    return {setting: [Contender(contenders.OWN, plan), *contenders.built_in(setting, names)]}


def _slowdowns(given: Sequence[Number], setting: GridPoint) -> list[Fraction]:
    factors = []
    for typed in given or SLOWDOWNS:
        factor = parse.number(typed, "`slowdown`").value
        if not 1 <= factor <= MOST_SLOWDOWN:
            raise InputError(f"`slowdown` must be from 1 to {MOST_SLOWDOWN}; got {typed}")
        factors.append(factor)
    if not setting.slow_workers:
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
