"""A job's input as the planner sees it: who holds each file, and how files become batches."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import NamedTuple

from design.errors import InputError
from design.planner.bitsets import ServerSet, members, set_of
from design.planner.cluster import Cluster
from design.planner.placement import GRID, Stretch

#: A file is not cut for less than this share of it, or of one server's fair share.
SLIVER = 0.02


@dataclass(frozen=True)
class File:
    """A file or a partition, and the servers that have it on a disk of their own or in memory."""

    name: str
    size: int
    holders: tuple[str, ...] = ()
    #: It is fetched over the network, and so mapped once: by a holder, or by anyone if it has none.
    remote: bool = False
    splittable: bool = True


@dataclass(frozen=True)
class Workload:
    """The files of a job, in the order of the input, and what the job does to them."""

    files: tuple[File, ...]
    #: Bytes of values for each byte of input.
    value_ratio: float = 1.0
    #: Bytes of input that this job maps in a second, over a server's speed.
    map_ratio: float = 1.0
    #: Bytes of values that this job reduces in a second, over a server's speed.
    reduce_ratio: float = 1.0
    #: If not, the planner places the input, within each server's storage.
    placed: bool = True

    @classmethod
    def unplaced(
        cls, size: int, value_ratio: float = 1.0, map_ratio: float = 1.0, reduce_ratio: float = 1.0
    ) -> "Workload":
        """Input of `size` bytes that can be copied to wherever the plan wants it."""
        return cls((File("the input", size),), value_ratio, map_ratio, reduce_ratio, placed=False)

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Holding(NamedTuple):
    """Files that lie on the same servers are one *holding*: the planner treats them as one."""

    #: Those that can read the files.
    servers: ServerSet
    #: Whether the files are remote, and so are mapped only once.
    once: bool = False


class _FileOnServers(NamedTuple):
    """A file, with its holders as numbers."""

    size: int
    holding: Holding
    splittable: bool


class Input:
    """A workload on a cluster. It is counted in whole units, which for placed files are bytes."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self.everyone = set_of(range(len(cluster.servers)))
        self.placed = workload.placed
        if workload.placed:
            self._files = list(_located(cluster, workload.files, self.everyone))
            self.size = sum(file.size for file in self._files)
            #: How much of the input each server may map.
            self.room = [self.size] * len(cluster.servers)
        else:
            shares = cluster.storage_shares(max(workload.size, 1))
            self.size = GRID * lcm(*(share.denominator for share in shares))
            self.room = [int(share * self.size) for share in shares]
            self._files = [_FileOnServers(self.size, Holding(self.everyone), splittable=True)]
        #: The size of each.
        self.holdings: dict[Holding, int] = defaultdict(int)
        #: Stretches of neighbouring files that are held alike: the fewest batches there can be.
        self.runs = 0
        previous = None
        for size, holding, _ in self._files:
            self.holdings[holding] += size
            if holding != previous:
                self.runs += 1
            previous = holding
        self.splittable = all(file.splittable for file in self._files)

    def batches(self, wanted: Mapping[Holding, Sequence[Stretch]]) -> list[Stretch]:
        """Deal each holding's files to its stretches, as nearly as the files can be cut.

        Neighbours are joined only if they are held alike, so that any holder can map a batch again.
        """
        queues = {holding: deque(stretches) for holding, stretches in wanted.items()}
        batches: list[Stretch] = []
        previous = None
        for size, holding, splittable in self._files:
            for part in self._cut(size, splittable, queues[holding]):
                if previous == (holding, part.mappers):
                    part = Stretch(batches.pop().size + part.size, part.mappers)
                batches.append(part)
                previous = holding, part.mappers
        return batches

    def stored(self, batches: Sequence[Stretch]) -> list[int]:
        """How much each server maps."""
        sizes = [0] * len(self.room)
        for size, mappers in batches:
            for k in members(mappers):
                sizes[k] += size
        return sizes

    def has_room_for(self, batches: Sequence[Stretch]) -> bool:
        return all(size <= room for size, room in zip(self.stored(batches), self.room, strict=True))

    def _cut(self, size: int, splittable: bool, queue: deque[Stretch]) -> Iterator[Stretch]:
        """One file's parts. What a stretch gets too much or too little, the next makes up."""
        if not self.placed:  # storage leaves no leeway
            sliver = 0.0
        elif splittable:
            sliver = SLIVER * min(size, self.size / len(self.room))
        else:
            sliver = size / 2
        while size:
            room, mappers = queue[0]
            if len(queue) > 1 and room <= sliver:
                queue.popleft()
                queue[0] = Stretch(queue[0].size + room, queue[0].mappers)
                continue
            takes_all = len(queue) == 1 or size - room <= sliver
            taken = size if takes_all else room
            queue[0] = Stretch(room - taken, mappers)
            size -= taken
            yield Stretch(taken, mappers)


def _located(
    cluster: Cluster, files: Sequence[File], everyone: ServerSet
) -> Iterator[_FileOnServers]:
    numbers = {name: number for number, name in enumerate(cluster.names)}
    known: dict[tuple[str, ...], ServerSet] = {}
    any_bytes = any(file.size for file in files)
    for file in files:
        if file.size < 0:
            raise InputError(f"the size of {file.name} cannot be negative; got {file.size}")
        if file.holders not in known:
            known[file.holders] = set_of(numbers[n] for n in file.holders if n in numbers)
        holders = known[file.holders]
        anyone_can_fetch = file.remote and not file.holders
        if not holders and not anyone_can_fetch:
            elsewhere = f", only {', '.join(file.holders)}" if file.holders else ""
            raise InputError(f"no server of the cluster holds {file.name}{elsewhere}")
        if file.size:
            holding = Holding(holders or everyone, once=file.remote)
            yield _FileOnServers(file.size, holding, file.splittable)
    if not any_bytes:  # a plan must have a batch, even if there is nothing in it
        yield _FileOnServers(1, Holding(everyone, once=True), splittable=False)
