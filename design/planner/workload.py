"""A job's input as the planner sees it: who holds each file, and how files become batches."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import lcm
from typing import NamedTuple

from design.errors import InputError
from design.planner.bitsets import ServerSet, members, set_of
from design.planner.cluster import Cluster
from design.planner.placement import GRID, NumericBatch

#: No part is cut off a file that is less than this share of it, or of the input over K if less.
SMALLEST_CUT = 0.02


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
    #: Whether the files lie somewhere already. If not, the planner places them.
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


class Location(NamedTuple):
    """Where files lie. The planner treats all the files at one location as one."""

    servers: ServerSet
    #: Whether they must fetch the files over the network, so that only one of them maps each.
    remote: bool = False


class _FileOnServers(NamedTuple):
    size: int
    location: Location
    splittable: bool


class Input:
    """A workload on a cluster. It is counted in whole units, which for placed files are bytes."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self.everyone = set_of(range(len(cluster.servers)))
        self.placed = workload.placed
        if workload.placed:
            self._files = list(_located(cluster, workload.files))
            self.size = sum(file.size for file in self._files)
            #: How much of the input each server may map.
            self.room = [self.size] * len(cluster.servers)
        else:
            shares = cluster.storage_shares(max(workload.size, 1))
            self.size = GRID * lcm(*(share.denominator for share in shares))
            self.room = [int(share * self.size) for share in shares]
            self._files = [_FileOnServers(self.size, Location(self.everyone), splittable=True)]
        #: How much of the input lies at each location.
        self.size_at: dict[Location, int] = defaultdict(int)
        for file in self._files:
            self.size_at[file.location] += file.size
        #: Runs of neighbouring files at one location: the fewest batches that there can be.
        self.runs = len(list(groupby(file.location for file in self._files)))
        self.splittable = all(file.splittable for file in self._files)

    def batches(self, wanted: Mapping[Location, Sequence[NumericBatch]]) -> list[NumericBatch]:
        """The batches in the input's order, as near to those `wanted` as the files can be cut.

        No batch spans two locations, so that any holder can map it again after a loss.
        """
        queues = {location: deque(own) for location, own in wanted.items()}
        batches: list[NumericBatch] = []
        previous = None
        for size, location, splittable in self._files:
            for part in self._cut(size, splittable, queues[location]):
                if previous == (location, part.mappers):
                    part = NumericBatch(batches.pop().size + part.size, part.mappers)
                batches.append(part)
                previous = location, part.mappers
        return batches

    def mapped(self, batches: Sequence[NumericBatch]) -> list[int]:
        """How much each server maps."""
        sizes = [0] * len(self.room)
        for size, mappers in batches:
            for k in members(mappers):
                sizes[k] += size
        return sizes

    def has_room_for(self, batches: Sequence[NumericBatch]) -> bool:
        return all(size <= room for size, room in zip(self.mapped(batches), self.room, strict=True))

    def _cut(
        self, size: int, splittable: bool, queue: deque[NumericBatch]
    ) -> Iterator[NumericBatch]:
        """Cut one file for the batches in the queue. What one gets too much, the next gets less."""
        if not self.placed:  # storage leaves no leeway
            too_small = 0.0
        elif splittable:
            too_small = SMALLEST_CUT * min(size, self.size / len(self.room))
        else:
            too_small = size / 2
        while size:
            missing, mappers = queue[0]
            if len(queue) > 1 and missing <= too_small:
                queue.popleft()
                queue[0] = NumericBatch(queue[0].size + missing, queue[0].mappers)
                continue
            takes_all = len(queue) == 1 or size - missing <= too_small
            taken = size if takes_all else missing
            queue[0] = NumericBatch(missing - taken, mappers)
            size -= taken
            yield NumericBatch(taken, mappers)


def _located(cluster: Cluster, files: Sequence[File]) -> Iterator[_FileOnServers]:
    numbers = {name: number for number, name in enumerate(cluster.names)}
    everyone = set_of(numbers.values())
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
            location = Location(holders or everyone, remote=file.remote)
            yield _FileOnServers(file.size, location, file.splittable)
    if not any_bytes:  # a plan must have a batch, even if there is nothing in it
        yield _FileOnServers(1, Location(everyone, remote=True), splittable=False)
