"""Before the shuffle: check the workers, install the run on them, and sample the input."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from executor.client import shipping, sizing
from executor.client.state import Run
from executor.client.waiting import together
from executor.errors import users_code
from executor.io import commit
from executor.io.source import Source
from executor.worker import plugin, survey
from executor.worker.plugin import ShufflePlugin, Spec


@dataclass(frozen=True)
class Layout:
    """What the survey settles for the whole run."""

    source: Source
    #: The user's modules that must travel with the job.
    modules: Sequence[str]
    rounds: int
    window: int
    mtu: int


async def lay_out(run: Run) -> Layout:
    intake, modules = run.request.intake, shipping.own_modules()
    packages = (*survey.PACKAGES, *intake.packages)
    surveys: list[survey.Survey] = await together(
        run.crew.call(server, survey.survey, intake.patterns, packages, modules)
        for server in run.servers
    )
    for server, found in zip(run.servers, surveys, strict=True):
        survey.check_versions(survey.versions(packages), found.versions, run.crew.name(server))
    copies = {server: found.listing for server, found in zip(run.servers, surveys, strict=True)}
    source = await asyncio.to_thread(intake.source, run.plan, copies, run.crew.name)
    memory = min(found.memory for found in surveys)
    most = intake.most_rounds(run.plan) or sizing.MAX_ROUNDS
    fitting = min(sizing.count_rounds(run.plan, source.size, memory), most)
    rounds = run.request.settings.rounds or fitting
    return Layout(
        source,
        sorted({name for found in surveys for name in found.missing_modules}),
        rounds,
        sizing.window(run.plan, source.size, memory, rounds),
        min(found.mtu for found in surveys),
    )


async def install(run: Run, layout: Layout) -> None:
    """Each worker also checks that it can read its input and write its output."""
    request, plan = run.request, run.plan
    job = shipping.pack(request.job, layout.modules)
    writers = list(run.crew.workers)

    def spec(server: str) -> Spec:
        folder = request.folder and replace(request.folder, writer=writers.index(server))
        held = layout.source.held_by(server, plan)
        counts = len(plan.batches), plan.functions, layout.rounds
        return Spec(request.name, server, job, held, *counts, folder)

    await together(run.crew.call(server, plugin.install, spec(server)) for server in run.servers)


async def open_output(run: Run) -> None:
    """Any server may inherit a function, but only those that have one must be able to write."""
    if run.request.folder:
        await commit.open_output(run.on_folders, sorted({*run.reducers.values()}))


async def prepare(run: Run, layout: Layout) -> bytes | None:
    """The job as its samples make it, if it takes any."""
    job = run.request.job
    if not job.sample_bytes:
        return None
    fast = {server.name for server in run.plan.servers if server.role == "fast"}
    batches: dict[str, list[int]] = defaultdict(list)
    for number, batch in enumerate(run.plan.batches):
        able = [name for name in batch.mappers if name in fast] or batch.mappers
        batches[min(able, key=lambda name: len(batches[name]))].append(number)
    share = min(job.sample_bytes / max(layout.source.size, 1), 1)
    samples = await run.ask_each(ShufflePlugin.sample, {s: (batches[s], share) for s in batches})
    with users_code("the job failed while preparing", "from its samples"):
        job = job.prepare([one for some in samples.values() for one in some], run.plan.functions)
    return shipping.pack(job, layout.modules)
