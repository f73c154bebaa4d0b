"""Find the workers that can compute each partition of a shuffle, and guess its size."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from distributed import Client

from executor.dataframe.client.fitting import Site
from executor.dataframe.client.recipes import MappedInput, Partition
from executor.dataframe.worker.survey import file_sizes
from executor.errors import RunFailed
from executor.planning.cluster import Member, call, scheduler_of
from executor.planning.workers import in_good_time, running

#: What a partition is taken to weigh if nothing shows its size.
PARTITION_BYTES = 32_000_000
#: Enough to be cut finely among any plan's batches.
SMALLEST = 1 << 14

#: The partitions of each input.
Sites = Sequence[Sequence[Site]]


@dataclass(frozen=True)
class Order:
    """What a start task asks of the client: the inputs that mappers compute, by their numbers."""

    inputs: Mapping[int, MappedInput]
    outputs: int

    @property
    def partitions(self) -> list[Partition]:
        return [partition for one in self.inputs.values() for partition in one.partitions]

    def name(self, input: int, partition: int) -> str:
        side = f" of the {('left', 'right')[input]} side" if 1 in self.inputs else ""
        return f"partition {partition}{side}"


@dataclass(frozen=True)
class Disks:
    """Which workers have which files, by address."""

    workers: frozenset[str]
    sizes: Mapping[str, int]
    held_by: Mapping[str, frozenset[str]]

    @cached_property
    def private(self) -> frozenset[str]:
        """The files that some workers have and others lack."""
        return frozenset(p for p, some in self.held_by.items() if some and some != self.workers)

    def holders(self, paths: Iterable[str]) -> frozenset[str]:
        return self.workers.intersection(*(self.held_by[path] for path in paths))


async def survey(client: Client, paths: Collection[str]) -> Disks:
    workers, _ = await running(client, 0)
    found: dict[Member, dict[str, int]] = {worker: {} for worker in workers}
    if paths and workers:
        found = await in_good_time(lambda w: call(client, w, file_sizes, list(paths)), workers)
    sizes, held_by = {}, {}
    for path in paths:
        copies = {worker: own[path] for worker, own in found.items() if path in own}
        if len(set(copies.values())) > 1:
            told = ", ".join(f"{size} bytes on worker {w.name}" for w, size in copies.items())
            raise RunFailed(f"the copies of {path} differ: it has {told}")
        sizes[path] = max(copies.values(), default=0)
        held_by[path] = frozenset(worker.address for worker in copies)
    return Disks(frozenset(worker.address for worker in found), sizes, held_by)


async def locate(client: Client, order: Order, disks: Disks | None) -> Sites:
    """A partition that no one worker can compute has no holders."""
    paths = {path for partition in order.partitions for path in partition.files}
    known = disks if disks and paths <= disks.sizes.keys() else await survey(client, paths)
    copies = [
        key for one in order.partitions for placed, n in one.placed for key in placed.copies[n]
    ]
    who_has = await scheduler_of(client).who_has(keys=copies) if copies else {}

    def site(name: str, partition: Partition, readers: Counter[str]) -> Site:
        size = partition.recipe.embedded + sum(
            known.sizes[p] // readers[p] for p in partition.files
        )
        holders = known.holders(partition.files)
        for placement, number in partition.placed:
            size += placement.sizes[number]
            holders &= {worker for key in placement.copies[number] for worker in who_has[key]}
        is_known = size or partition.files or partition.placed
        return Site(name, max(size, SMALLEST) if is_known else PARTITION_BYTES, holders)

    sites = []
    for input, mapped in order.inputs.items():
        readers = Counter(path for partition in mapped.partitions for path in partition.files)
        numbered = enumerate(mapped.partitions)
        sites.append([site(order.name(input, n), one, readers) for n, one in numbered])
    return sites
