"""Run the job that a start task has asked for."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from design import Plan
from executor.dataframe.client import reports
from executor.dataframe.client.choice import Chooser
from executor.dataframe.client.fitting import Site
from executor.dataframe.client.planning import Costs
from executor.dataframe.client.sites import Order
from executor.dataframe.protocol import Layout, Reduced, StepFailed
from executor.dataframe.worker import questions
from executor.dataframe.worker.regroup import Partition, PartitionReader, Regroup
from executor.errors import ReplicasDisagree, RunFailed
from executor.files.client.api import execute
from executor.files.client.report import Report
from executor.files.client.state import Submission, new_name
from executor.io.inputs import Intake
from executor.io.listing import Listing
from executor.io.source import Pieces, Source
from executor.planning.assignment import Assignment

_RANDOM = "its partitions come out differently each time, so each is computed once"
_RULE = "a partition must have the same rows each time, so persist a frame that is random"


class _PiecesDisagree(RunFailed):
    """A partition is cut between batches, and their mappers have computed it differently."""


@dataclass
class Cut(Intake):
    """Partitions that are already cut into a plan's batches."""

    batches: Source
    packages = ("pandas", "pyarrow")
    sized = False

    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        return self.batches


class Shuffle:
    def __init__(
        self, chooser: Chooser, order: Order, run: str, worker: str, cancel: threading.Event
    ) -> None:
        self._chooser, self._client = chooser, chooser.client
        self._order, self._run, self._cancel = order, run, cancel
        routings = {input: mapped.routing for input, mapped in order.inputs.items()}
        partitions = {
            order.name(input, number): Partition(input, number, partition.recipe)
            for input, mapped in order.inputs.items()
            for number, partition in enumerate(mapped.partitions)
        }
        self._reader = PartitionReader(run, worker, routings, partitions)
        self._fetched = 0

    def run(self) -> tuple[Layout, Report | None]:
        """With no input to map there is no job, and the inboxes are only opened for transfers."""
        outputs = self._order.outputs
        if not self._order.inputs:
            everyone = [worker.address for worker in self._chooser.workers()]
            workers = [everyone[n * len(everyone) // outputs] for n in range(outputs)]
            self._client.run(questions.begin_run, self._run, workers=list(set(workers)))
            return Layout(self._run, tuple(workers)), None
        try:
            return self._run_job()
        except StepFailed as error:
            raise (error.original() if self._chooser.like_dask else error) from None

    def _run_job(self, once: bool = False) -> tuple[Layout, Report]:
        """If replicas cannot be had, each partition is computed `once`."""
        try:
            return self._chooser.despite_losses(partial(self._plan_and_execute, once))
        except (ReplicasDisagree, _PiecesDisagree) as error:
            if once or not self._chooser.like_dask:
                raise RunFailed(f"{error}; {_RULE}") from None
        return self._run_job(once=True)

    def _plan_and_execute(self, once: bool) -> tuple[Layout, Report]:
        chooser, sites = self._chooser, self._chooser.locate(self._order)
        try:
            if once:
                return self._execute(*chooser.once(self._order, sites, _RANDOM))
            return self._execute(*chooser.choose(self._order, sites, self._sample))
        except RunFailed:
            # What this job has left in the inboxes must not be taken for the next one's.
            self._client.run(questions.clear_run, self._run, on_error="ignore")
            raise

    def _sample(self, sites: Sequence[Sequence[Site]]) -> list[Costs]:
        """Compute the middle partition of each input: no estimate can see through a filter."""
        futures = []
        for site in (one[len(one) // 2] for one in sites):
            reader = replace(
                self._reader, partitions={site.name: self._reader.partitions[site.name]}
            )
            where = {"workers": list(site.holders), "allow_other_workers": False}
            key = f"coded-sample-{new_name()}"
            futures.append((site, self._client.submit(reader.measure, site.name, key=key, **where)))
        costs = []
        for site, future in futures:
            self._chooser.wait_for([future], site.holders)
            size, seconds, fetched = future.result()
            self._fetched += fetched
            costs.append(Costs(size / site.size, seconds / site.size))
        return costs

    def _execute(self, chosen: Assignment, pieces: Sequence[Pieces]) -> tuple[Layout, Report]:
        source = Source(self._reader, dict(enumerate(pieces)))
        job, settings = Regroup(self._run, self._order.outputs), self._chooser.settings
        submission = Submission(new_name(), job, Cut(source), settings, cancel=self._cancel)
        report = execute(submission, chosen, self._client)
        reduced: list[Reduced] = report.results or []
        _check_agreement(reduced)
        holders = {output: one.worker for one in reduced for output in one.outputs}
        layout = Layout(self._run, tuple(holders[n] for n in range(self._order.outputs)))
        coded = any(len(message.terms) > 1 for message in chosen.plan.messages)
        return layout, reports.of_job(report, coded, chosen.why or "", self._fetched)


def _check_agreement(reduced: Sequence[Reduced]) -> None:
    digests: dict[str, set[int]] = {}
    for one in reduced:
        for name, own in one.digests.items():
            digests[name] = own | digests.get(name, own)
            if len(digests[name]) > 1:
                raise _PiecesDisagree(f"replicas of {name} disagree")
