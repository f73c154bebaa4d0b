"""Before the shuffle: check the workers, have them join the run, and sample the input."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from distributed import Client
from msgspec.structs import replace

from design import InputError
from executor.errors import RunFailed, ServerLost, users_code
from executor.files import protocol
from executor.files.client import reading
from executor.files.client.graph import Graph
from executor.files.client.sizing import Sizing
from executor.files.client.state import Run, Submission
from executor.files.protocol import Sample, Sampled, Work, WorkShape
from executor.io.inputs import Source
from executor.jobs import shipping
from executor.planning.assignment import SLOW_LINK, Assignment
from executor.planning.survey import Findings, Survey, Surveys, versions
from executor.waiting import in_thread, together

MOST_SAMPLED = 400  # batches
SECTION_SAMPLE = 500_000  # bytes, for a job that takes a sample only to be cut in sections


def surveys_for(client: Client, submission: Submission) -> Surveys:
    modules = [] if shipping.is_built_in(submission.job.code) else shipping.own_modules()
    return Surveys(client, Survey(submission.files.patterns, modules))


@dataclass(frozen=True)
class Layout:
    """What the survey settles for the whole run."""

    source: Source
    shape: WorkShape
    #: The rounds by which one server may fall behind.
    backlog: int
    #: The user's modules that must travel with the job.
    modules: Sequence[str]
    mtu: int
    #: Whether a function can be cut in sections.
    can_cut: bool
    surveys: Surveys
    #: Whether every worker was asked for its files before the input was cut.
    is_all_listed: bool


async def survey(run: Run, surveys: Surveys) -> dict[str, Findings]:
    """What the servers that the job waits for have."""
    found = await together(_survey(run, surveys, server) for server in run.essential)
    return dict(zip(run.essential, found, strict=True))


async def _survey(run: Run, surveys: Surveys, server: str) -> Findings:
    try:
        found = await surveys(run.workers[server])
    except OSError:
        raise ServerLost(server, "could not be reached") from None
    for package, version in versions().items():
        if (theirs := found.versions[package]) != version:
            raise InputError(f"{run.name(server)} has {package} {theirs}; the client has {version}")
    return found


async def lay_out(run: Run, surveys: Surveys, assignment: Assignment) -> Layout:
    """Cut the input into batches and rounds, by what the servers have."""
    submission = run.submission
    found = await survey(run, surveys)
    # After a loss, only the first plan's scheme says if batches are whole files.
    plan = replace(run.plan, scheme=assignment.plan.scheme)
    if plan.sums and not submission.job.code._can_combine():
        raise InputError("this plan sends sums of values, so the job needs a combiner")
    source = assignment.source or await reading.cut(run, surveys, plan, found)
    source = await reading.measured(run, source, found)
    budget = min(findings.budget for findings in found.values())
    sizing = Sizing(plan, source, budget)
    outlook = assignment.outlook
    # The planner has seen only the sizes of files as they are stored.
    planned = outlook.rounds if outlook and source.size == source.unpacked_size else None
    rounds = submission.settings.rounds or sizing.rounds(planned)
    can_cut = submission.job.code._can_cut() and not plan.sums
    waits_for_network = outlook is None or outlook.waits_for_network
    in_waves = can_cut and submission.job.code.sample_bytes > 0 and waits_for_network
    return Layout(
        source,
        sizing.shape(rounds, in_waves),
        sizing.backlog(rounds),
        sorted({name for findings in found.values() for name in findings.missing_modules}),
        min(findings.mtu for findings in found.values()),
        can_cut,
        surveys,
        is_all_listed=assignment.source is not None,
    )


def lease(run: Run, names: Iterable[str]) -> None:
    """Give each of these workers the task that keeps it in the run."""
    graph = Graph(run)
    keys = {name: graph.lease(name) for name in names if name not in run.leases}
    futures = graph.submit()
    run.leases.update({name: futures[key] for name, key in keys.items()})


async def join(run: Run, layout: Layout, servers: Iterable[str]) -> None:
    """Each worker also checks that it can read its input."""
    job = await in_thread(shipping.pack, run.submission.job, layout.modules)
    joins = {server: await _join(run, layout, job, server) for server in servers}
    found = await survey(run, layout.surveys)
    await together([run.ask_each(joins), reading.compare_copies(run, layout.source, found)])


async def admit(run: Run, surveys: Surveys, layout: Layout, server: str) -> None:
    """Have one optional server join, however long it takes."""
    job = await in_thread(shipping.pack, run.submission.job, layout.modules)
    await run.ask(server, await _join(run, layout, job, server))


async def _join(run: Run, layout: Layout, job: bytes, server: str) -> protocol.Join:
    found = await _survey(run, layout.surveys, server)
    source = reading.held_by(run, layout.source, server, found)
    return protocol.Join(server, run.submission.folder, Work(job, source, layout.shape))


async def confirm(run: Run, surveys: Surveys, layout: Layout) -> None:
    """Raise unless the batches hold all that any worker of the cluster has of the input."""
    if not layout.is_all_listed:
        await reading.check_nothing_left_out(run, surveys, layout.source)


class Prepared(NamedTuple):
    #: The job as its samples have made it, if it took any.
    job: bytes | None
    compress: bool


async def prepare(run: Run, layout: Layout, link_rate: float | None) -> Prepared:
    """Sample the input if the job needs that, and decide whether messages are compressed."""
    job = run.submission.job
    settings = run.submission.settings
    packed = None
    compress = (settings.rate() or link_rate or inf) <= SLOW_LINK
    samples = await _samples_if_needed(run, layout)
    if samples is not None:
        summaries = [pickle.loads(sample.summary) for sample in samples if sample.summary]
        with users_code("the job failed while preparing", "from its samples"):
            job = job.prepared(shipping.Samples(summaries, layout.shape.functions))
        packed = await in_thread(shipping.pack, job, layout.modules)
        compress = compress and any(sample.compressible for sample in samples)
    return Prepared(packed, compress if settings.compress is None else settings.compress)


async def _samples_if_needed(run: Run, layout: Layout) -> list[Sampled] | None:
    total = max(layout.source.unpacked_size, 1)
    if size := run.submission.job.code.sample_bytes:
        return await _samples(run, min(size / total, 1))
    if run.has_sections:
        # The mapper may work only inside a task. With no sample, one section gets every key.
        with suppress(RunFailed):
            return await _samples(run, min(SECTION_SAMPLE / total, 1))
    return None


async def _samples(run: Run, share: float) -> list[Sampled]:
    fast = set(run.plan.fast)
    essential = set(run.essential)
    batches: dict[str, list[int]] = defaultdict(list)
    # Opening thousands of equal batches would cost more than a longer look at some of them.
    count = len(run.plan.batches)
    stride = 1
    if len({batch.share for batch in run.plan.batches}) == 1:
        stride = max(1, min(count // MOST_SAMPLED, int(1 / share)))
    for number in range(stride // 2, count, stride):
        mappers = [name for name in run.plan.batches[number].mappers if name in essential]
        able = [name for name in mappers if name in fast] or mappers
        batches[min(able, key=lambda name: len(batches[name]))].append(number)
    asked = {server: Sample(some, share * stride) for server, some in batches.items() if some}
    return list((await run.ask_each(asked)).values())
