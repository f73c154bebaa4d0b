"""Run the core scheme beside its rivals on local workers, some of which are slowed."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TypeVar

from distributed import Client

from design import InputError, Plan, build, exact, units
from design.exact import Number
from design.storage import StrPath
from executor.errors import RunFailed
from executor.files.client.api import given_plan
from executor.files.client.progress import progress_bars
from executor.io.listing import absolute
from executor.jobs import find_job, shipping
from executor.jobs.base import BlockJob
from executor.lab import contenders, workload
from executor.lab.client import on_client
from executor.lab.cluster import Cluster, dask_cluster
from executor.lab.contenders import Contender, Setting
from executor.lab.network import closed_network, unavailable
from executor.lab.results import Experiment, Measurement, Row
from executor.lab.workload import Workload
from executor.notices import notice
from executor.settings import Options, Settings
from executor.transports._emulated import emulate_medium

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
    found = find_job(job)
    packed = shipping.pack(found, shipping.own_modules())
    paths = [absolute(path) for path in _listed(inputs)]
    if paths and size is not None:
        raise InputError("`size` is for made-up input, and cannot be used with your own")
    made_bytes = 0 if paths else workload.input_size(found, size, tempfile.gettempdir())
    rate = _rate(link_rate)
    turns = exact.whole(repeats, "`repeats`", MOST_REPEATS)
    Settings(patience=patience)  # refuses a bad one
    field = _field(plan, K, _listed(lam), _listed(r_star), _listed(beta), _listed(scheme))
    trials = [
        Trial(setting, factor, contender)
        for setting, rivals in field.items()
        for factor in _slowdowns(_listed(slowdown), setting)
        for contender in rivals
    ]
    method = _method(network)

    with progress_bars() as progress, _lab(trials[0].setting.K, rate, method) as cluster:
        progress("runs", 0, turns * len(trials))
        if not paths:
            workload.write_input(found, cluster.input, made_bytes)
            paths = [str(cluster.input)]
        work = Workload(packed, paths, cluster.folder / "output", encoding)
        bench = Bench(cluster, found, work, link_rate, patience)
        bench.warm_up(trials[0])
        measured: list[list[Measurement]] = [[] for _ in trials]
        for turn in range(turns):  # in turns, so that noise falls on all alike
            for number, trial in enumerate(trials):
                measured[number].append(bench.measure(trial))
                progress("runs", turn * len(trials) + number + 1, turns * len(trials))
    rows = [trial.row(runs) for trial, runs in zip(trials, measured, strict=True)]
    return Experiment(method, rate, rows)


@dataclass(frozen=True)
class Trial:
    setting: Setting
    slowdown: Fraction
    contender: Contender

    @property
    def slowed_workers(self) -> list[int]:
        """Those that take no part are left idle, so that they cannot hold up the fast ones."""
        return [n for n in self.setting.slow_workers if n <= len(self.contender.plan.servers)]

    def row(self, runs: Sequence[Measurement]) -> Row:
        in_order = sorted(runs, key=lambda run: run.seconds)
        median = in_order[len(runs) // 2]
        return Row(
            scheme=self.contender.scheme,
            K=self.setting.K,
            lam=self.setting.lam,
            r_star=self.setting.r_star,
            r=self.contender.plan.computation_load,
            slowdown=self.slowdown,
            seconds=median.seconds,
            seconds_least=in_order[0].seconds,
            seconds_most=in_order[-1].seconds,
            kernel_bytes=median.kernel_bytes,
            report=median.report,
        )

    def __str__(self) -> str:
        return (
            f"the {self.contender.scheme} plan at λ = {self.setting.lam}, "
            f"r* = {self.setting.r_star} and slowdown {self.slowdown}"
        )


class Bench:
    """Runs trials, and holds each output against that of one worker with no shuffle."""

    def __init__(
        self, cluster: Cluster, job: BlockJob, work: Workload, link_rate: str, patience: float
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._work = work
        self._link_rate = link_rate
        self._patience = patience
        alone = build(1, scheme="conventional", r=1)
        on_client(cluster, partial(work.run, alone, Options(fast="w1")))
        self._expected = workload.digest(job, work.output)

    def warm_up(self, trial: Trial) -> None:
        """Have every worker import what the job needs, and connect to the others."""
        self.measure(Trial(trial.setting, Fraction(1), trial.contender))

    def measure(self, trial: Trial) -> Measurement:
        network = self._cluster.network
        options = Options(
            fast=[f"w{n + 1}" for n in range(len(trial.contender.plan.fast))],
            transport="multicast" if network else "_emulated",
            link_rate=self._link_rate,
            patience=self._patience,
            compress=False,  # or the bytes would say more of the data than of the scheme
        )
        before = network.carried() if network else 0
        with self._cluster.slowed(trial.slowed_workers, float(trial.slowdown)):
            timed = on_client(self._cluster, partial(self._work.run, trial.contender.plan, options))
        kernel_bytes = network.carried() - before if network else None
        if workload.digest(self._job, self._work.output) != self._expected:
            raise RunFailed(
                f"the output of {trial} differs from that of one worker alone; a job's results "
                "must not depend on how the input is cut, or on the number of functions"
            )
        used = timed.report.to_json()["transport"]
        if used != options["transport"]:
            notice(f"{trial} fell back on {used}")
        return Measurement(timed.seconds, kernel_bytes, timed.report)


@contextmanager
def _lab(K: int, rate: float, method: str) -> Iterator[Cluster]:
    """K workers that share a medium of that many bytes a second."""
    with ExitStack() as stack:
        network = None
        if method == "namespaces":
            network = stack.enter_context(closed_network(K + 1))
            network.share_medium(f"{rate * 8:.0f}bit")
        forked = sys.platform == "linux"  # macOS's libraries do not survive a fork
        options = ["--no-nanny"]
        cluster = stack.enter_context(dask_cluster(K, network, options, forked=forked))
        on_client(cluster, partial(_work_in, os.getcwd()))
        if not network:
            on_client(cluster, partial(emulate_medium, rate=rate))
        yield cluster


def _work_in(folder: str, client: Client) -> None:
    """A job may open files by relative paths, as it can on `run`'s local cluster."""
    client.run(os.chdir, folder)


def _listed(given: T | Iterable[T] | None) -> list[T]:
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]  # type: ignore[list-item]
    return list(given)


def _field(
    plan: Plan | None,
    K: Number | None,
    lams: Sequence[Number],
    r_stars: Sequence[Number],
    betas: Sequence[Number],
    names: Sequence[str],
) -> Mapping[Setting, Sequence[Contender]]:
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
    given_plan(plan)
    if K is not None or lams or r_stars or betas:
        raise InputError(
            "`K`, `lam`, `r_star` and `beta` cannot be used with `plan`, which fixes them"
        )
    setting = contenders.setting_of(plan)
    return {setting: [Contender(contenders.OWN, plan), *contenders.built_in(setting, names)]}


def _slowdowns(given: Sequence[Number], setting: Setting) -> list[Fraction]:
    factors = []
    for typed in given or SLOWDOWNS:
        factor = exact.read(typed, "`slowdown`").value
        if not 1 <= factor <= MOST_SLOWDOWN:
            raise InputError(f"`slowdown` must be from 1 to {MOST_SLOWDOWN}; got {typed}")
        factors.append(factor)
    if not setting.slow_workers:
        notice("the plan has no slow server, so no worker is slowed")
        return [Fraction(1)]
    return list(dict.fromkeys(factors))


def _rate(link_rate: str) -> float:
    rate = units.rate(link_rate, "`link_rate`")
    if not units.rate(SLOWEST_LINK, "") <= rate <= units.rate(QUICKEST_LINK, ""):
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
