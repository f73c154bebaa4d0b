"""What a barrier does: choose one replica of each split, run any plan, and count the rows."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from dask.typing import Key
from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from design.display import readable_size
from executor.errors import RunFailed
from executor.exchange.calls import Ask
from executor.frames import protocol
from executor.frames.protocol import (
    InputPartition,
    RowLocations,
    ShuffleOutcome,
    ShuffleSpec,
    SplitId,
    SplitResult,
)
from executor.frames.worker import tables
from executor.frames.worker.plan import PlanLeader, ask_each

#: Fewer bytes than this say nothing of the network's rate.
SMALLEST_SAMPLE = 1_000_000
#: An output is in memory as fetched, as one Arrow batch, and in pandas.
MEMORY_FACTOR = 3


class BarrierWork:
    """What `tasks.barrier` works out, between its requests to the scheduler."""

    def __init__(self, spec: ShuffleSpec, results: Sequence[SplitResult]) -> None:
        self._spec = spec
        self._replicas = _by_partition(results)
        self._chosen = _one_of_each(self._replicas.values())
        self.outcome = ShuffleOutcome(spec.token)
        self.outcome.value_bytes = sum(result.size for result in self._chosen)
        #: By side and output: the rows counted so far, and those to be fetched from each worker.
        self._rows = np.zeros((tables.SIDES, spec.outputs), int)
        self._served: dict[str, np.ndarray] = {}
        self._holders: list[str] = []
        self._seconds_per_byte = 0.0
        self._plan: PlanLeader | None = None
        if spec.plan:
            self._plan = PlanLeader(spec, spec.plan, self._replicas)
            present = {result.worker for result in results}
            self._give_up_plan(self._plan.why_it_cannot_run(present))

    def digest(self) -> int:
        """Of all the rows, and where they go."""
        return xxh3_64_intdigest(msgpack.encode([result.digest for result in self._chosen]))

    def planned_workers(self) -> list[str] | None:
        if self._plan is None:
            return None
        return [workers[0] for workers in self._plan.receivers()]

    async def run(self, ask: Ask, begun: protocol.Begun) -> None:
        """Have the workers count the rows, and carry out the plan."""
        self._give_up_plan(begun.why_no_plan)
        requests = {}
        for worker, split_ids in self._fetched_directly(begun.new_holders).items():
            requests[worker] = protocol.Serve(begun.attempt, worker, split_ids, self._spec.outputs)
            if split_ids:
                self._holders.append(worker)
        self._served = await ask_each(ask, requests)
        self._rows += sum(self._served.values())
        if self._plan:
            start = time.monotonic()
            self._rows += await self._plan.run(ask, begun.attempt, self.outcome)
            sent = sum(counts.get("wire", 0) for counts in self.outcome.counts.values())
            self._seconds_per_byte = (time.monotonic() - start) / max(sent, SMALLEST_SAMPLE)

    def outputs_to_assign(self, key: Key, attempt: int) -> protocol.AssignOutputs:
        split_bytes: Counter[str] = Counter()
        for result in chain(*self._replicas.values()):
            split_bytes[result.worker] += result.size
        return protocol.AssignOutputs(
            token=self._spec.token,
            key=key,
            attempt=attempt,
            sizes=self._output_sizes.tolist(),
            split_bytes=split_bytes,
            planned=self.planned_workers(),
            seconds_per_byte=self._seconds_per_byte,
        )

    def too_large(self, memory: float) -> str | None:
        """A warning, if some output cannot be put together within this memory limit."""
        number = int(self._output_sizes.argmax())
        size = int(self._output_sizes[number])
        if size * MEMORY_FACTOR <= memory:
            return None
        partition = self._spec.wanted[number] if self._spec.wanted else number
        rows = self._rows[:, number].sum()
        return (
            f"partition {partition} of a shuffle has {rows:,} rows and about "
            f"{readable_size(size)}. Putting it together takes up to {MEMORY_FACTOR} times "
            f"that, and the workers' memory limit is {readable_size(int(memory))}, so it may kill "
            "them. Use more partitions or, if one key is very common, handle that key apart."
        )

    def locations(self, attempt: int, outputs_of: Mapping[str, Sequence[int]]) -> RowLocations:
        for worker, rows in self._served.items():
            staying = rows[:, list(outputs_of.get(worker, ()))]
            self.outcome.rows += int(rows.sum())
            self.outcome.moved_rows += int(rows.sum() - staying.sum())
        return replace(
            self.inline_locations(),
            attempt=attempt,
            holders=self._holders,
            delivered=self._plan.receivers() if self._plan else [],
            outputs_of=outputs_of,
        )

    def inline_locations(self) -> RowLocations:
        """All that a local scheduler needs of them. Raises if rows were lost or gained."""
        inline = [result.table for result in self._chosen if result.table]
        inline = list(map(tables.picklable, tables.merge_small(inline)))
        rows = self._rows + tables.count(inline, self._spec.outputs)
        expected = sum(result.rows for result in self._chosen)
        if rows.sum() != expected:
            raise RunFailed(f"{expected:,} rows went into a shuffle, and it has {rows.sum():,}")
        width = self.outcome.value_bytes / max(expected, 1)
        return RowLocations(self._spec.token, rows, width, inline, compress=self._spec.compress)

    def _give_up_plan(self, why: str | None) -> None:
        if self._plan and why:
            self._plan = None
            self.outcome.why_no_plan = why

    def _fetched_directly(self, new_holders: Mapping[str, str]) -> dict[str, list[SplitId]]:
        """By worker, the splits whose rows no plan moves."""
        held: dict[str, list[SplitId]] = defaultdict(list)
        planned: set[InputPartition] = set()
        if self._plan:
            planned = self._plan.partitions
            for worker in self._plan.workers.values():
                held[worker] = []  # it serves what the plan delivers
        for result in self._chosen:
            if result.id and result.partition not in planned:
                held[new_holders.get(result.worker, result.worker)].append(result.id)
        return held

    @cached_property
    def _output_sizes(self) -> np.ndarray:
        """About how many bytes each output takes in pandas, once its rows are counted."""
        memory = np.zeros(tables.SIDES)
        for partition, replicas in self._replicas.items():
            memory[partition.side] += replicas[0].memory
        widths = memory / np.maximum(self._rows.sum(axis=1), 1)
        return np.asarray(widths @ self._rows, int)


def _by_partition(results: Sequence[SplitResult]) -> dict[InputPartition, list[SplitResult]]:
    """The results of each partition's replicas, less any that were skipped."""
    replicas: dict[InputPartition, list[SplitResult]] = {}
    for result in results:
        if result.partition and result.digest is not None:
            replicas.setdefault(result.partition, []).append(result)
    if any(result.partition and result.partition not in replicas for result in results):
        raise RunFailed("no replica of one of a shuffle's partitions was computed")
    return replicas


def _one_of_each(partitions: Iterable[Sequence[SplitResult]]) -> list[SplitResult]:
    """One replica of each partition, spread over the workers."""
    loads: Counter[str] = Counter()
    chosen = []
    for replicas in partitions:
        least_loaded = min(replicas, key=lambda result: loads[result.worker])
        loads[least_loaded.worker] += least_loaded.size
        chosen.append(least_loaded)
    return chosen
