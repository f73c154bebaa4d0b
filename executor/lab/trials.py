"""Run one trial of an experiment: a job on its input, by one plan, with some workers slowed.

The input may be made up. Every output is checked, by code that the job does not share.
"""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from distributed import Client
from xxhash import xxh3_64_intdigest

from design import Plan, build
from design.errors import notice
from executor.errors import RunFailed
from executor.files.client.api import run
from executor.jobs.shipping import shipped_job
from executor.lab.cluster import LabCluster, dask_cluster
from executor.lab.network import closed_network
from executor.lab.results import ExperimentRow
from executor.report import Report
from executor.settings import Options
from executor.transports._emulated import emulate_medium

RECORD_SIZE = 100  # of the sort
BYTES_AT_ONCE = 10_000 * RECORD_SIZE  # few enough to stay in the cache
VOCABULARY = 50_000
WORDS_IN_A_LINE = 12


@dataclass(frozen=True)
class GridPoint:
    """K workers, of which the first `fast` are fast, and hold r* copies of the input together."""

    K: int
    fast: int
    r_star: Fraction

    @property
    def lam(self) -> Fraction:
        return Fraction(self.fast, self.K)

    @property
    def slow_workers(self) -> range:
        return range(self.fast + 1, self.K + 1)


@dataclass(frozen=True)
class Trial:
    point: GridPoint
    slowdown: Fraction
    scheme: str
    plan: Plan

    @property
    def slowed_workers(self) -> list[int]:
        """Those that take no part are left idle, so that they cannot hold up the fast ones."""
        return [worker for worker in self.point.slow_workers if worker <= len(self.plan.servers)]

    def __str__(self) -> str:
        return (
            f"the {self.scheme} plan at λ = {self.point.lam}, "
            f"r* = {self.point.r_star} and slowdown {self.slowdown}"
        )


class Checksum(NamedTuple):
    """Of records or lines, in whatever order."""

    records: int
    hash_sum: int


@dataclass(frozen=True)
class JobOnInput:
    #: Its name or its file, or else the job packed.
    job: str | bytes
    is_sort: bool
    inputs: Sequence[str]
    output: Path
    encoding: str
    #: The checksum of a right output, if it is known without running the job.
    expected: Checksum | None = None

    def with_made_up_input(self, path: Path, size: int, record_size: int | None) -> "JobOnInput":
        """Write random records of that size, or else random words."""
        if record_size:
            write_random(path, size - size % record_size, np.random.default_rng(0))
        else:
            _write_text(path, size)
        expected = checksum_of_records([path]) if self.is_sort else None
        return replace(self, inputs=[str(path)], encoding="utf-8", expected=expected)

    def run(self, plan: Plan, options: Options, client: Client) -> tuple[float, Report]:
        """The seconds that it took, and its report."""
        job = self.job if isinstance(self.job, str) else shipped_job(self.job).open()
        shutil.rmtree(self.output, ignore_errors=True)
        start = time.perf_counter()
        report = run(
            job,
            self.inputs,
            self.output,
            plan=plan,
            client=client,
            encoding=self.encoding,
            **options,
        )
        return time.perf_counter() - start, report

    def checksum(self) -> Checksum:
        """Of the last run's output. A sort's must also be in order."""
        parts = list(self.output.glob("part-*"))
        if not self.is_sort:
            return _checksum_of_lines(parts)
        check_order(parts)
        return checksum_of_records(parts)


@dataclass(frozen=True)
class TrialRunner:
    cluster: LabCluster
    work: JobOnInput
    link_rate: str
    patience: float
    #: What one worker's output came to, by the number of functions.
    _references: dict[int, Checksum] = field(default_factory=dict)

    def measure(self, trial: Trial) -> ExperimentRow:
        plan = trial.plan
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
            seconds, report = self.cluster.on_client(partial(self.work.run, plan, options))
        kernel_bytes = network.carried() - before if network else None

        found = self.work.checksum()
        if found != (self.work.expected or self._reference(plan.functions)):
            raise RunFailed(
                f"the output of {trial} is not that of one worker with no shuffle; "
                "do the job's results depend on where its input is cut into blocks?"
            )
        used = report.to_json()["transport"]
        if used != options["transport"]:
            notice(f"{trial} fell back on {used}")
        return ExperimentRow(
            scheme=trial.scheme,
            K=trial.point.K,
            lam=trial.point.lam,
            r_star=trial.point.r_star,
            r=plan.computation_load,
            slowdown=trial.slowdown,
            seconds=seconds,
            seconds_least=seconds,
            seconds_most=seconds,
            kernel_bytes=kernel_bytes,
            report=report,
        )

    def _reference(self, functions: int) -> Checksum:
        if functions not in self._references:
            alone = build(1, scheme="conventional", r=1, N=functions)
            self.cluster.on_client(partial(self.work.run, alone, Options(fast="w1")))
            self._references[functions] = self.work.checksum()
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
        cluster.on_client(_share_folder)
        if not network:
            cluster.on_client(partial(emulate_medium, rate=rate))
        yield cluster


def _share_folder(client: Client) -> None:
    """A job may open files by relative paths, as it can on `run`'s local cluster."""
    client.run(os.chdir, os.getcwd())


# Made-up input


def write_random(path: Path, size: int, random: np.random.Generator) -> None:
    with path.open("wb") as file:
        while left := size - file.tell():
            file.write(random.bytes(min(left, BYTES_AT_ONCE)))


def _write_text(path: Path, size: int) -> None:
    """The n-th commonest word is 1/n as common as the first, as in real text."""
    random = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)])
    chances = 1 / np.arange(1, VOCABULARY + 1)
    chances /= chances.sum()
    with path.open("wb") as file:
        while file.tell() < size:
            lines = random.choice(words, (1000, WORDS_IN_A_LINE), p=chances).tolist()
            text = "".join(" ".join(line) + "\n" for line in lines)
            file.write(text[: size - file.tell()].encode())


# Checks of an output


def checksum_of_records(files: Iterable[Path]) -> Checksum:
    words = RECORD_SIZE // 4
    weights = np.frombuffer(hashlib.shake_128().digest(8 * words), np.uint64) | np.uint64(1)
    count = 0
    total = 0
    for records in _contents(files):
        hashes = np.frombuffer(records, np.uint32).reshape(-1, words).astype(np.uint64) @ weights
        mixed = (hashes ^ (hashes >> np.uint64(29))) * hashes  # or words could swap records unseen
        count += len(hashes)
        total += int(mixed.sum())
    return Checksum(count, total % 2**64)


def check_order(parts: Iterable[Path]) -> None:
    last = b""
    for content in _contents(parts):
        records = np.frombuffer(last + content, f"S{RECORD_SIZE}")
        if (records[1:] < records[:-1]).any():
            raise RunFailed("the output is out of order")
        last = content[-RECORD_SIZE:]


def _contents(files: Iterable[Path]) -> Iterator[bytes]:
    for path in sorted(files):
        with path.open("rb") as file:
            while content := file.read(BYTES_AT_ONCE):
                yield content


def _checksum_of_lines(parts: Sequence[Path]) -> Checksum:
    count = 0
    total = 0
    for part in parts:
        with part.open("rb") as lines:
            for line in lines:
                count += 1
                total += xxh3_64_intdigest(line)
    return Checksum(count, total)
