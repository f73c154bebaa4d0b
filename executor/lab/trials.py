"""Run one plan at one slowdown in the lab, and check its output."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from statistics import fmean

from distributed import Client

from design import build
from executor.errors import RunFailed
from executor.lab.client import on_client
from executor.lab.cluster import LabCluster, dask_cluster
from executor.lab.contenders import Contender, GridPoint
from executor.lab.network import closed_network
from executor.lab.workload import Digest, JobOnInput
from executor.notices import notice
from executor.report import Report
from executor.settings import Options
from executor.transports._emulated import emulate_medium


@dataclass(frozen=True)
class Outcome:
    seconds: float
    kernel_bytes: int | None
    report: Report


@dataclass(frozen=True)
class ExperimentRow:
    """One scheme at one setting. Of several runs, it has the figures of the median one."""

    scheme: str
    K: int
    lam: Fraction
    r_star: Fraction
    r: Fraction
    slowdown: Fraction
    seconds: float
    seconds_least: float
    seconds_most: float
    #: What the kernel counted on the medium, with headers and requests. None if it was emulated.
    kernel_bytes: int | None
    report: Report = field(repr=False)

    @property
    def wire_bytes(self) -> int:
        return self.report.wire_bytes

    @property
    def L_planned(self) -> Fraction:
        return self.report.L_planned

    @property
    def L_measured(self) -> float:
        return self.report.L_measured

    @property
    def planned_bytes(self) -> int:
        """The proved load's share of the job's values."""
        return round(self.L_planned * int(self.report.to_json()["value_bytes"]))

    @property
    def slow_share(self) -> float | None:
        """How much of their messages the slow servers sent, if the fast ones could stand in."""
        servers = self.report.to_json()["slow_servers"].values()
        return round(fmean(server["share"] for server in servers), 3) if servers else None

    def figures(self) -> dict[str, object]:
        return {
            "scheme": self.scheme,
            "K": self.K,
            "lambda": self.lam,
            "r_star": self.r_star,
            "r": self.r,
            "slowdown": self.slowdown,
            "seconds": round(self.seconds, 3),
            "seconds_least": round(self.seconds_least, 3),
            "seconds_most": round(self.seconds_most, 3),
            "wire_bytes": self.wire_bytes,
            "kernel_bytes": self.kernel_bytes,
            "planned_bytes": self.planned_bytes,
            "L_planned": self.L_planned,
            "L_measured": self.L_measured,
            "slow_share": self.slow_share,
        }


@dataclass(frozen=True)
class Trial:
    setting: GridPoint
    slowdown: Fraction
    contender: Contender

    @property
    def slowed_workers(self) -> list[int]:
        """Those that take no part are left idle, so that they cannot hold up the fast ones."""
        return [n for n in self.setting.slow_workers if n <= len(self.contender.plan.servers)]

    def row(self, runs: Sequence[Outcome]) -> ExperimentRow:
        in_order = sorted(runs, key=lambda run: run.seconds)
        median = in_order[len(runs) // 2]
        return ExperimentRow(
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


@dataclass(frozen=True)
class Runner:
    cluster: LabCluster
    work: JobOnInput
    link_rate: str
    patience: float
    #: What one worker's output came to, by the number of functions.
    _references: dict[int, Digest] = field(default_factory=dict)

    def measure(self, trial: Trial) -> Outcome:
        plan = trial.contender.plan
        network = self.cluster.network
        options = Options(
            fast=[f"w{n + 1}" for n in range(len(plan.fast))],
            transport="multicast" if network else "_emulated",
            link_rate=self.link_rate,
            patience=self.patience,
            compress=False,  # or the bytes would say more of the data than of the scheme
        )
        before = network.carried() if network else 0
        with self.cluster.slowed(trial.slowed_workers, float(trial.slowdown)):
            timed = on_client(self.cluster, partial(self.work.run, plan, options))
        kernel_bytes = network.carried() - before if network else None

        found = self.work.digest()
        if found != (self.work.expected or self._reference(plan.functions)):
            raise RunFailed(
                f"the output of {trial} is not that of one worker with no shuffle; "
                "do the job's results depend on where its input is cut into blocks?"
            )
        used = timed.report.to_json()["transport"]
        if used != options["transport"]:
            notice(f"{trial} fell back on {used}")
        return Outcome(timed.seconds, kernel_bytes, timed.report)

    def _reference(self, functions: int) -> Digest:
        if functions not in self._references:
            alone = build(1, scheme="conventional", r=1, N=functions)
            on_client(self.cluster, partial(self.work.run, alone, Options(fast="w1")))
            self._references[functions] = self.work.digest()
        return self._references[functions]


@contextmanager
def sharing_a_medium(K: int, rate: float, method: str) -> Iterator[LabCluster]:
    """K workers whose messages share that many bytes a second."""
    with ExitStack() as stack:
        network = None
        if method == "namespaces":
            network = stack.enter_context(closed_network(K + 1))
            network.share_medium(f"{rate * 8:.0f}bit")
        forked = sys.platform == "linux"  # macOS's libraries do not survive a fork
        cluster = stack.enter_context(dask_cluster(K, network, ["--no-nanny"], forked=forked))
        on_client(cluster, _share_folder)
        if not network:
            on_client(cluster, partial(emulate_medium, rate=rate))
        yield cluster


def _share_folder(client: Client) -> None:
    """A job may open files by relative paths, as it can on `run`'s local cluster."""
    client.run(os.chdir, os.getcwd())
