"""Which workers have the files that a query reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dask.tokenize import tokenize
from distributed import Client

from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import rewriting
from executor.frames.expressions import Gate, ReadWhereHeld
from executor.frames.hook import Expr
from executor.planning.survey import HeldFile, locate
from executor.settings import Settings


@dataclass(frozen=True)
class Disks:
    #: By the name of each step that reads local files.
    reads: Mapping[str, hook.Read] = field(default_factory=dict)
    files: Mapping[str, HeldFile] = field(default_factory=dict)
    workers: frozenset[str] = frozenset()

    @cached_property
    def private(self) -> dict[str, int]:
        """The sizes of the files that some workers have and others lack."""
        partly = range(1, len(self.workers))
        return {path: file.size for path, file in self.files.items() if len(file.holders) in partly}

    def private_among(self, paths: Iterable[str]) -> dict[str, int]:
        return {path: self.private[path] for path in paths if path in self.private}

    def holders(self, paths: Iterable[str]) -> frozenset[str]:
        """The addresses of the workers that can read all these files."""
        holders = ({worker.address for worker in self.files[path].holders} for path in paths)
        return self.workers.intersection(*holders)

    def are_own(self, paths: Iterable[str]) -> bool:
        """Whether the files are on their holders' own disks, and not on a network mount."""
        return all(info.own_disk for path in paths for info in self.files[path].holders.values())

    def read_where_held(self, query: Expr) -> Expr:
        """The query, with each private file read by a worker that has it."""

        def pinned(step: Expr, rebuilt: Expr) -> Expr:
            paths = self.reads[step._name].paths if step._name in self.reads else []
            files = list(map(self.private_among, paths))
            if not any(files):
                return rebuilt
            holders = [sorted(self.holders(some)) for some in files]
            token = tokenize(step._name, holders)
            return ReadWhereHeld(token, (step,), files, Gate(token, holders))

        return rewriting.rewritten(query, pinned) if self.private else query


def physical(client: Client, settings: Settings, query: Expr) -> tuple[Expr, Disks]:
    """Dask's optimised query, and which workers have its files."""
    tuned = hook.physical(query)
    reads = _reads(tuned)
    if not reads or client.asynchronous:  # this may be its event loop, which must not wait
        return tuned, Disks()
    paths = {path: None for read in reads.values() for some in read.paths for path in some}
    found = on_loop(client, locate(client, list(paths), settings.dead_after))
    disks = Disks(reads, found.files, frozenset(worker.address for worker in found.workers))
    if not disks.private:
        return tuned, disks
    # Dask joins small files in one partition, though no one worker may have them all.
    apart = hook.physical(query, join_files=False)
    return apart, Disks(_reads(apart), disks.files, disks.workers)


def _reads(query: Expr) -> dict[str, hook.Read]:
    reads = {step._name: hook.local_read(step) for step in rewriting.steps(query)}
    return {name: read for name, read in reads.items() if read}
