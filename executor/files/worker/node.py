"""Run the job's own code on one server: sample, map, add and reduce. It knows nothing of Dask."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_64

from design import InputError
from executor.errors import ServerLost, check_replicas, users_code
from executor.exchange import compression
from executor.exchange.counters import Counters
from executor.exchange.duties import Fingerprints, Function, ValueKey, as_section
from executor.exchange.store import Store
from executor.files.work import LAST_WAVE, Sampled, Shape, Work
from executor.files.worker.values import Values
from executor.io.source import Chunk, Source
from executor.jobs.base import Block, BlockJob, StoredValue

EMPTY = memoryview(b"")


@dataclass
class Node:
    name: str
    job: BlockJob
    source: Source
    held: Values
    shape: Shape
    counters: Counters = field(default_factory=Counters)
    #: The first that this server has seen of each block, its own or another mapper's.
    fingerprints: Fingerprints = field(default_factory=dict)
    reduced: dict[tuple[Function, int], int] = field(default_factory=dict)
    closed: bool = False

    @classmethod
    def start(cls, name: str, work: Work, held: Values) -> "Node":
        return cls(name, _load_job(work.job), work.source, held, work.shape)

    def take_on(self, work: Work) -> None:
        """Accept these batches. Raises InputError if they cannot be read."""
        self.source = work.source
        work.source.reader.check(work.source.pieces())

    def use(self, job: bytes) -> None:
        """Go on with the job as its samples have made it."""
        self.job = _load_job(job)

    def sample(self, batches: Iterable[int], share: float) -> Sampled:
        chunk = self.source.reader.sample([self.source.batches[b] for b in batches], share)
        if not len(chunk.data):
            return Sampled([], False)
        block = Block(chunk.data, self.shape.functions, frozenset(), chunk.locate)
        with self._users_code("sampling", block):
            summary = self.job.sample(block)
        is_noise = isinstance(chunk.data, memoryview) and not compression.pays(chunk.data)
        return Sampled([summary], not is_noise)

    def map(self, round: int, wanted: Mapping[int, Collection[Function]]) -> None:
        """Map what the store lacks."""
        # Such a job computes all values anyway. Keeping them saves a recovery from mapping again.
        self.held.keeps_spares = not self.job.deterministic
        with self.counters.timing("map"):
            for batch, functions in wanted.items():
                self._check_open()
                held = self.held.of_round(round)
                if lacking := [f for f in functions if (batch, f) not in held]:
                    self._map_slice(round, batch, lacking)

    def _map_slice(self, round: int, batch: int, lacking: Sequence[Function]) -> None:
        """Store the values for this round, and for the same slice's later wave."""
        first_wave, number = divmod(round, self.shape.slices)
        wanted = frozenset(f if isinstance(f, int) else f.function for f in lacking)
        held = self.held.of_round(round)
        if self.shape.waves == 1 and all((batch, f) in held for f in wanted):
            values = {f: held[batch, f][:] for f in wanted}  # only new sections are lacking
        else:
            values = self._values(number, batch, wanted)
        functions = lacking if self.job.deterministic else {*lacking, *values}
        for wave in range(first_wave, self.shape.waves):
            cut = (((batch, f), self._section(values, f, wave)) for f in functions)
            self.held.put(wave * self.shape.slices + number, cut)

    def _values(self, number: int, batch: int, wanted: frozenset[int]) -> dict[int, memoryview]:
        """One slice's values, once they are known to be like those of the batch's other mappers."""
        blocks, inputs, total = self.shape.blocks, xxh3_64(), dict[int, memoryview]()
        for part in range(number * blocks, (number + 1) * blocks):
            chunk = self.source.read(batch, part, self.shape.slices * blocks)
            inputs.update(str(chunk.digest).encode())
            if chunk.fetched:
                self.counters.add(wire=chunk.fetched)
            if len(chunk.data):
                for f, value in self._map_block(chunk, batch, wanted).items():
                    total[f] = self.add([total[f], value]) if f in total else value
        outputs = 0 if self.job.deterministic else _digest(total)
        self.compare({(number, batch): (inputs.intdigest(), outputs, self.name)})
        return total

    def _map_block(self, chunk: Chunk, batch: int, wanted: frozenset[int]) -> dict[int, memoryview]:
        every = range(self.shape.functions)
        if not self.job.deterministic:  # replicas can be compared only on what both compute
            wanted = frozenset(every)
        block = Block(chunk.data, len(every), wanted, chunk.locate, job=self.shape.jobs[batch])
        with self._users_code("mapping", block):
            given = self.job.map(block)
            if strays := [f for f in given if f not in every]:
                raise ValueError(f"functions go from 0 to {every[-1]}; got {strays[0]!r}")
            return {int(f): _as_bytes(given[f]) for f in given if f in wanted}

    def _section(self, values: Mapping[int, memoryview], f: Function, wave: int) -> memoryview:
        if self.shape.waves == 1 and isinstance(f, int):
            return values.get(f, EMPTY)
        function, number, of = as_section(f)
        ends = (0, 1) if self.shape.waves == 1 else (0, 1 - LAST_WAVE, 1)
        low, high = (number + ends[wave]) / of, (number + ends[wave + 1]) / of
        if not values.get(function):
            return EMPTY
        data = _as_bytes(self.job._section(values[function], function, low, high))
        # A view would keep the whole value in memory until the last wave is sent, so copy it.
        return memoryview(bytes(data)) if wave and f not in self.held.functions else data

    @property
    def store(self) -> Store:
        return self.held.shelf.store

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        self.held.put(round, [(key, data)], copy)

    def finish(self, round: int) -> None:
        self.held.finish(round)

    def fingerprints_of(self, round: int, batches: Iterable[int]) -> Fingerprints:
        blocks = [(round % self.shape.slices, batch) for batch in batches]
        return {block: self.fingerprints[block] for block in blocks if block in self.fingerprints}

    def compare(self, fingerprints: Fingerprints) -> None:
        check_replicas(self.fingerprints, fingerprints)

    def value(self, round: int, key: ValueKey) -> StoredValue:
        """A value from the store or, for a sum of batches that are all mapped here, their sum."""
        held = self.held.of_round(round)
        batches, function = key
        if key in held or isinstance(batches, int):
            return held[key]
        return self.add([held[batch, function] for batch in batches])

    def add(self, values: Sequence[StoredValue]) -> memoryview:
        """The job's sum of the values. Replicas give them in one order, so that floats agree."""
        some = [value[:] for value in values if len(value)]
        if len(some) < 2:
            return some[0] if some else EMPTY
        with self._users_code("adding", f"{len(some)} values"):
            return _as_bytes(self.job.combine(some))

    def reduce(self, function: Function, wave: int) -> Iterator[Any]:
        rounds = range(wave * self.shape.slices, (wave + 1) * self.shape.slices)
        self._check_open()
        values = [self.value(r, (some, function)) for some in self.shape.inputs() for r in rounds]
        self.reduced[function, wave] = sum(map(len, values))
        with self.reducing(function):
            reduced = self.job.reduce([value for value in values if len(value)])
            if isinstance(reduced, dict | str | bytes):  # iterating would take it apart
                raise TypeError(f"reduce must yield its results; got a {type(reduced).__name__}")
            for result in reduced:
                self._check_open()
                yield result

    def formatted(self, function: Function, wave: int) -> Iterator[memoryview]:
        """The results, as they are written to the function's part."""
        for result in self.reduce(function, wave):
            try:
                data = memoryview(self.job.format(result))
            except Exception:
                with self.reducing(function):
                    raise
            yield data

    def reducing(self, function: Function) -> AbstractContextManager[None]:
        return self._users_code("reducing", f"function {as_section(function).function}")

    def close(self) -> None:
        self.closed = True
        self.held.close()

    def _check_open(self) -> None:
        if self.closed:
            raise ServerLost(self.name, "left the run")

    def _users_code(self, doing: str, what: object) -> AbstractContextManager[None]:
        return users_code(f"the job failed on {self.name} while {doing}", what)


def _as_bytes(buffer: Any) -> memoryview:
    """A flat view of any contiguous buffer."""
    return np.frombuffer(buffer, np.uint8).data


def _digest(values: Mapping[int, memoryview]) -> int:
    digest = xxh3_64()
    for function in sorted(values):
        if value := values[function]:
            digest.update(b"%d %d " % (function, len(value)))
            digest.update(value)
    return digest.intdigest()


def _load_job(job: bytes) -> BlockJob:
    try:
        loaded: BlockJob = pickle.loads(job)
    except Exception as error:
        raise InputError(f"cannot load the job: {type(error).__name__}: {error}") from None
    return loaded
