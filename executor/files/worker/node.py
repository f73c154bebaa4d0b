"""One server's part of a job: the blocks that it maps, and the values that it holds."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_64

from executor.errors import ReplicasDisagree, ServerLost, check_replicas
from executor.exchange import compression
from executor.exchange.counters import Counters
from executor.exchange.duties import Fingerprints, Function, ValueKey, as_section
from executor.exchange.store import Store
from executor.files.work import LAST_WAVE, Sampled, Shape, Work
from executor.files.worker.values import Values
from executor.io.source import Chunk, Source
from executor.jobs.base import Block, StoredValue
from executor.jobs.runner import Runner

EMPTY = memoryview(b"")
COUNTED_AT_ONCE = 1 << 16  # bytes: numpy widens each to eight


@dataclass
class Node:
    name: str
    runner: Runner
    source: Source
    held: Values
    shape: Shape
    counters: Counters = field(default_factory=Counters)
    #: The first that this server has seen of each block, its own or another mapper's.
    fingerprints: Fingerprints = field(default_factory=dict)
    reduced: dict[tuple[Function, int], int] = field(default_factory=dict)
    closed: bool = False
    #: Told the slice, the batch and the files that a user's mapper is about to be given.
    on_file: Callable[[int, int, str], None] | None = None
    #: The batches of which it has mapped a slice.
    _begun: set[int] = field(default_factory=set)

    @classmethod
    def start(cls, name: str, work: Work, held: Values) -> "Node":
        return cls(name, Runner(name, work.job), work.source, held, work.shape)

    def take_on(self, work: Work) -> None:
        """Accept these batches. Raises InputError if they cannot be read."""
        if work.source is not self.source:
            self.source.reader.close()
            self.source = work.source
        work.source.reader.check(work.source.pieces())

    def use(self, job: bytes) -> None:
        """Go on with the job as its samples have made it."""
        self.runner.use(job)

    def sample(self, batches: Iterable[int], share: float) -> Sampled:
        chunk = self.source.reader.sample([self.source.batches[b] for b in batches], share)
        if not len(chunk.data):
            return Sampled([], False)
        block = Block.of(chunk, self.shape.functions, frozenset(), watch=self._check_open)
        summary = self.runner.sample(block)
        is_noise = isinstance(chunk.data, memoryview) and not compression.pays(chunk.data)
        return Sampled([summary], not is_noise)

    def map(self, round: int, wanted: Mapping[int, Collection[Function]]) -> None:
        """Map what the store lacks."""
        # Such a job computes all values anyway. Keeping them saves a recovery from mapping again.
        self.held.keeps_spares = not self.runner.deterministic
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
        functions = lacking if self.runner.deterministic else {*lacking, *values}
        for wave in range(first_wave, self.shape.waves):
            cut = (((batch, f), self._section(values, f, wave)) for f in functions)
            self.held.put(wave * self.shape.slices + number, cut)

    def _values(self, number: int, batch: int, wanted: frozenset[int]) -> dict[int, memoryview]:
        """One slice's values, once they are known to be like those of the batch's other mappers."""
        if batch not in self._begun:
            self._begun.add(batch)
            self._check_earlier_slices(number, batch)
        if not self.runner.deterministic:  # replicas can be compared only on what both compute
            wanted = frozenset(range(self.shape.functions))
        inputs = xxh3_64()
        unordered = xxh3_64()
        total: dict[int, memoryview] = {}
        for chunk in self._chunks(number, batch, inputs):
            watch = self._watcher(chunk, number, batch)
            block = Block.of(chunk, self.shape.functions, wanted, self.shape.jobs[batch], watch)
            values = self.runner.map(block)
            if not self.runner.deterministic:
                unordered.update(_byte_counts(block, values))
            for f, value in values.items():
                total[f] = self.add([total[f], value]) if f in total else value
        outputs = 0 if self.runner.deterministic else _digest(total)
        digests = inputs.intdigest(), outputs, unordered.intdigest()
        self.compare({(number, batch): (*digests, self.name)})
        return total

    def _chunks(self, number: int, batch: int, inputs: xxh3_64) -> Iterator[Chunk]:
        """The slice's blocks that are not empty. Their digests go to `inputs`."""
        blocks = self.shape.blocks
        for part in range(number * blocks, (number + 1) * blocks):
            self._check_open()
            chunk = self.source.read(batch, part, self.shape.slices * blocks)
            inputs.update(str(chunk.digest).encode())
            if len(chunk.data):
                yield chunk

    def _check_earlier_slices(self, number: int, batch: int) -> None:
        """A server that takes a batch over must have the copy that the first slices came from."""
        for earlier in range(number):
            if theirs := self.fingerprints.get((earlier, batch)):
                inputs = xxh3_64()
                for _ in self._chunks(earlier, batch, inputs):
                    pass
                if inputs.intdigest() != theirs[0]:
                    raise ReplicasDisagree(batch, (theirs[3], self.name), same_input=False)

    def _watcher(self, chunk: Chunk, number: int, batch: int) -> Callable[[int], None]:
        """What a block calls as its mapping begins, with -1, and then before each line."""
        if (on_file := self.on_file) is None or self.runner.is_built_in:
            return self._check_open
        names = [str(name) for name in chunk.files]
        coming = [(-1, ", ".join(names)), *zip(chunk.starts(), names, strict=False)][::-1]

        def watch(line: int) -> None:
            self._check_open()
            while coming and coming[-1][0] <= line:
                on_file(number, batch, coming.pop()[1])

        return watch

    def _section(self, values: Mapping[int, memoryview], f: Function, wave: int) -> memoryview:
        if self.shape.waves == 1 and isinstance(f, int):
            return values.get(f, EMPTY)
        function, number, of = as_section(f)
        ends = (0, 1) if self.shape.waves == 1 else (0, 1 - LAST_WAVE, 1)
        low, high = (number + ends[wave]) / of, (number + ends[wave + 1]) / of
        if not values.get(function):
            return EMPTY
        data = self.runner.section(values[function], function, low, high)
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
        return self.runner.combine(some)

    def reduce(self, function: Function, wave: int) -> list[Any]:
        return self.runner.results(self._to_reduce(function, wave), as_section(function).function)

    def write(self, function: Function, wave: int, write: Callable[[memoryview], object]) -> None:
        """Hand over each result as it is written to the function's part. Keep no reference."""
        self.runner.write(self._to_reduce(function, wave), as_section(function).function, write)

    def _to_reduce(self, function: Function, wave: int) -> list[StoredValue]:
        rounds = range(wave * self.shape.slices, (wave + 1) * self.shape.slices)
        self._check_open()
        values = [self.value(r, (some, function)) for some in self.shape.inputs() for r in rounds]
        self.reduced[function, wave] = sum(map(len, values))
        return [value for value in values if len(value)]

    def close(self) -> None:
        self.closed = True
        self.runner.close()
        self.source.reader.close()
        self.held.close()

    def _check_open(self, line: int = 0) -> None:
        if self.closed:
            raise ServerLost(self.name, "left the run")


def _digest(values: Mapping[int, memoryview]) -> int:
    digest = xxh3_64()
    for function in sorted(values):
        if value := values[function]:
            digest.update(b"%d %d " % (function, len(value)))
            digest.update(value)
    return digest.intdigest()


def _byte_counts(block: Block, values: Mapping[int, memoryview]) -> bytes:
    """A digest of how often each byte occurs, which is the same for the same items in any order."""
    given = values if block._uncombined is None else {0: block._uncombined}
    digest = xxh3_64()
    for function in sorted(given):
        data = np.frombuffer(given[function], np.uint8)
        parts = (data[at : at + COUNTED_AT_ONCE] for at in range(0, len(data), COUNTED_AT_ONCE))
        if len(data):
            counts = sum(np.bincount(part, minlength=256) for part in parts)
            digest.update(b"%d " % function + np.asarray(counts, "<i8").tobytes())
    return digest.digest()
