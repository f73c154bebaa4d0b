"""Before each attempt: bring the workers into the run, open the output, and sample the input.

The job waits for the essential servers to join. The others do so in the background, in their own
time. Even a worker outside the plan joins, with no work, since its disk may hold an earlier output.
"""

import asyncio
import pickle
from collections import defaultdict
from contextlib import suppress
from math import inf
from typing import NamedTuple

from design import InputError
from executor.errors import RunFailed, ServerLost, users_code
from executor.files import protocol
from executor.files.client.cutting import (
    RunSpec,
    check_nothing_left_out,
    compare_copies,
    held_by,
    make_run_spec,
    survey,
)
from executor.files.client.reducing import Reduces
from executor.files.client.state import Run
from executor.jobs import shipping
from executor.planning.assignment import SLOW_LINK
from executor.planning.workers import list_workers
from executor.waiting import Background, in_thread, together

#: Seconds that workers which write nothing have to look for an earlier output on their disks.
LOOK_WAIT = 1.0
MOST_SAMPLED = 400  # batches
KEY_RANGE_SAMPLE = 500_000  # bytes, for a job that takes a sample only to be cut in key ranges


class Prepared(NamedTuple):
    #: The job once it is prepared from samples of the input, if it takes any.
    job: bytes | None
    compress: bool
    #: Whether a sample was asked for. A function cannot be cut in key ranges without one.
    is_sampled: bool


class Start:
    """It lasts for the whole run, so that no attempt repeats what an earlier one has done."""

    def __init__(self, run: Run, reduces: Reduces, background: Background) -> None:
        self.run_spec: asyncio.Future[RunSpec] = asyncio.Future()
        self.prepared: Prepared | None = None
        self._run = run
        self._reduces = reduces
        self._background = background
        #: The batches that each server has been given.
        self._given: dict[str, tuple[int, ...]] = {}
        #: For each optional server, the task in which it joins.
        self._joining: dict[str, asyncio.Task[None]] = {}
        #: The tasks that look for an earlier output, and when the job stops waiting for them.
        self._looks: list[asyncio.Task[None]] = []
        self._looks_end: float | None = None

    async def complete(self, drop_values: bool) -> None:
        """Do what is left of the start. With `drop_values`, all is mapped and reduced anew."""
        run = self._run
        run.lease(run.servers)
        for server in run.optional:
            if server not in self._joining and server not in self._given:
                self._joining[server] = self._background.start(self._join_optional(server))
        if not self.run_spec.done():
            self.run_spec.set_result(await make_run_spec(run))
            checking = check_nothing_left_out(run, self.run_spec.result().source)
            self._input_check = self._background.start(checking)
        if drop_values:
            self._reduces.release()
        await self._join_essential(drop_values)
        await together([self._open_output(), self._prepare_job()])

    async def joined(self, server: str) -> None:
        """Wait until the server has joined, if it does so in the background."""
        if server in self._joining:
            await asyncio.shield(self._joining[server])

    async def end_checks(self) -> None:
        """Before the commit, wait for the check of the input and the looks for an earlier output.

        Only a very short job waits here. A look that came later would find the job's own output.
        """
        await asyncio.shield(self._input_check)
        if self._looks and self._looks_end:
            left = max(self._looks_end - self._run.stats.now(), 0)
            done, late = await asyncio.wait(self._looks, timeout=left)
            self._looks = []
            for look in late:
                look.cancel()
            for look in done:
                look.result()

    def give_up(self, server: str) -> None:
        """Stop a server that is given up. It stays in the run if its disk may hold old output."""
        run = self._run
        shares_a_disk = any(run.share_a_disk([server, other]) for other in run.servers)
        if shares_a_disk or server not in self._given:
            run.leases.pop(server).release()
        else:
            self._background.start(run.ask(server, self._without_work(server)))

    # Joining

    async def _join_optional(self, server: str) -> None:
        """Have one optional server join, however long it takes."""
        run = self._run
        with suppress(OSError):  # a head start, while the essential servers are asked
            await run.surveys(run.workers[server])
        await self.run_spec
        await survey(run, server)  # from here to the request nothing waits, so the plan stays
        if server not in run.servers:
            raise ServerLost(server, "was given up before it had joined")
        batches = run.plan.mapped[server]
        await run.ask(server, await self._with_work(server))
        self._given[server] = batches

    async def _join_essential(self, drop_values: bool) -> None:
        """Give each its batches, unless it has them. It checks that it can read them."""
        run = self._run
        for server in run.essential:
            await self.joined(server)  # a loss may have made an optional server essential
        if drop_values:
            await run.ask_each({server: self._without_work(server) for server in run.essential})
            self._given.clear()
        joins = {}
        for server in run.essential:
            if self._given.get(server) != run.plan.mapped[server]:
                joins[server] = await self._with_work(server)
        await together([run.ask_each(joins), compare_copies(run, self.run_spec.result().source)])
        for server in joins:
            self._given[server] = run.plan.mapped[server]

    async def _with_work(self, server: str) -> protocol.Join:
        run_spec = self.run_spec.result()
        source = await held_by(self._run, run_spec.source, server)
        work = protocol.Work(run_spec.job, source, run_spec.division)
        return protocol.Join(server, self._run.submission.folder, work)

    def _without_work(self, name: str) -> protocol.Join:
        return protocol.Join(name, self._run.submission.folder, None)

    # The output

    async def _open_output(self) -> None:
        """Open it. The first time, also have all other workers look for an earlier output."""
        run = self._run
        await self._reduces.open()
        if self._looks_end is not None or not run.submission.folder:
            return
        names = {worker: name for name, worker in run.workers.items()}
        workers = await list_workers(run.client)
        found = {names.get(worker, worker.address): worker for worker in workers}
        run.workers.update(found)
        others = [name for name in found if name not in run.essential]
        run.lease(others)
        self._looks = [self._background.start(self._look(name)) for name in others]
        self._looks_end = run.stats.now() + LOOK_WAIT

    async def _look(self, name: str) -> None:
        with suppress(ServerLost):
            if name in self._joining:
                await self.joined(name)
            else:
                try:
                    await self._run.ask(name, self._without_work(name))
                except InputError:  # it lacks this package
                    return
            await self._reduces.look_at(name)

    # Sampling

    async def _prepare_job(self) -> None:
        """After a loss, a job may need its first sample, to find where to cut its functions."""
        prepared = self.prepared
        if prepared is None or (self._run.has_key_ranges and not prepared.is_sampled):
            self.prepared = await _prepare(self._run, self.run_spec.result())


async def _prepare(run: Run, run_spec: RunSpec) -> Prepared:
    """Sample the input if the job needs that, and decide whether messages are compressed."""
    job = run.submission.job
    size = max(run_spec.source.unpacked_size, 1)
    samples = None
    if job.code.sample_bytes:
        samples = await _sample(run, min(job.code.sample_bytes / size, 1))
    elif run.has_key_ranges:
        # The mapper may work only inside a task. With no sample, one key range gets every key.
        with suppress(RunFailed):
            samples = await _sample(run, min(KEY_RANGE_SAMPLE / size, 1))
    packed = None
    compress = (run.settings.rate() or run.assignment.link_rate or inf) <= SLOW_LINK
    if samples is not None:
        summaries = [pickle.loads(sample.summary) for sample in samples if sample.summary]
        with users_code("the job failed while preparing", "from its samples"):
            prepared = job.prepared(shipping.Samples(summaries, run_spec.division.functions))
        packed = await in_thread(shipping.pack, prepared, run_spec.modules)
        compress = compress and any(sample.compressible for sample in samples)
    if run.settings.compress is not None:
        compress = run.settings.compress
    return Prepared(packed, compress, is_sampled=job.code.sample_bytes > 0 or run.has_key_ranges)


async def _sample(run: Run, share: float) -> list[protocol.Sampled]:
    """Have essential servers, and if possible fast ones, look at that share of the input."""
    fast = set(run.plan.fast)
    essential = set(run.essential)
    # Opening thousands of equal batches would cost more than a longer look at some of them.
    count = len(run.plan.batches)
    stride = 1
    if len({batch.share for batch in run.plan.batches}) == 1:
        stride = max(1, min(count // MOST_SAMPLED, int(1 / share)))
    batches: dict[str, list[int]] = defaultdict(list)
    for number in range(stride // 2, count, stride):
        mappers = [name for name in run.plan.batches[number].mappers if name in essential]
        able = [name for name in mappers if name in fast] or mappers
        least_busy = min(able, key=lambda name: len(batches[name]))
        batches[least_busy].append(number)
    asked = {name: protocol.Sample(own, share * stride) for name, own in batches.items() if own}
    return list((await run.ask_each(asked)).values())
