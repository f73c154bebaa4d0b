"""One server's part of a job: the blocks that it maps, and the values that it holds."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from xxhash import xxh3_64

from executor.errors import ReplicasDisagree, ServerLost
from executor.exchange import compression
from executor.exchange.buffers import StoredValue
from executor.exchange.counters import Counters
from executor.exchange.protocol import (
    Function,
    ReplicaDigest,
    ReplicaDigests,
    ValueKey,
    as_key_range,
    check_replicas,
)
from executor.exchange.store import ShuffleStore, Stored, WorkerStore
from executor.files.protocol import SECOND_WAVE, Activity, Sampled, Work
from executor.files.worker.activity import ActivityReporter, OnLine
from executor.io.ranges import InputRecords
from executor.jobs.base import Block
from executor.jobs.runner import JobRunner
from executor.jobs.values import JobValue

EMPTY = memoryview(b"")
COUNTED_AT_ONCE = 1 << 16  # bytes: numpy widens each to eight


class ServerState:
    """It lasts through all attempts of a run. Raises InputError if the job cannot be loaded.

    Every mapper of a batch must get the same bytes from it, or XORs would not cancel. So each
    keeps a digest of what it has read and mapped, and compares that with the others'.
    """

    def __init__(
        self,
        name: str,
        work: Work,
        store: ShuffleStore,
        counters: Counters,
        reporter: ActivityReporter | None,
    ) -> None:
        self.name = name
        self.held = HeldValues(store)
        self.division = work.division
        self.counters = counters
        self.runner = JobRunner(name, work.job)
        #: For each round and batch, the first that this server has seen: its own or another's.
        self.replica_digests: ReplicaDigests = {}
        #: The bytes of values that went into each (function, wave).
        self.reduced: dict[tuple[Function, int], int] = {}
        self._source = work.source
        self._reporter = None if self.runner.is_built_in else reporter
        self._begun_batches: set[int] = set()
        self._closed = False
        # A job that is not `deterministic` computes all values. They may serve a recovery.
        self.held.keeps_spares = not self.runner.deterministic

    def take_on(self, work: Work) -> None:
        """Accept these batches. Raises InputError if they cannot be read."""
        if work.source is not self._source:
            self._source.reader.close()
            self._source = work.source
        work.source.reader.check(work.source.ranges())

    def close(self) -> None:
        self._closed = True
        self.runner.close()
        self._source.reader.close()
        self.held.close()

    # Mapping

    def sample(self, batches: Iterable[int], share: float) -> Sampled:
        ranges = [self._source.batches[batch] for batch in batches]
        records = self._source.reader.sample(ranges, share)
        if not len(records.data):
            return Sampled(None, compressible=False)
        with self._reading(records, Activity("sampling")) as on_line:
            block = Block.of(records, self.division.functions, frozenset(), on_line=on_line)
            summary = self.runner.for_client(self.runner.sample(block))
        return Sampled(summary, isinstance(records.data, str) or compression.pays(records.data))

    def map(self, round: int, wanted: Mapping[int, Collection[Function]]) -> None:
        """Map what the store lacks of these functions of each batch."""
        with self.counters.timing("map"):
            for batch, functions in wanted.items():
                self._check_open()
                held = self.held.of_round(round)
                if lacking := [function for function in functions if (batch, function) not in held]:
                    self._map_batch(round, batch, lacking)

    def _map_batch(self, round: int, batch: int, lacking: Sequence[Function]) -> None:
        """Store the values for this round, and for a later wave's round of the same input."""
        division = self.division
        first_wave, input_round = divmod(round, division.rounds)
        wanted = frozenset(as_key_range(function).function for function in lacking)
        held = self.held.of_round(round)
        lacks_only_key_ranges = division.waves == 1 and all(
            (batch, whole) in held for whole in wanted
        )
        if lacks_only_key_ranges:
            values = {function: held[batch, function][:] for function in wanted}
        else:
            values = self._compared_values(input_round, batch, wanted)
        functions = lacking if self.runner.deterministic else {*lacking, *values}
        for wave in range(first_wave, division.waves):
            cut: dict[ValueKey, memoryview] = {}
            for function in functions:
                cut[batch, function] = self._key_range(values, function, wave)
            self.held.put(wave * division.rounds + input_round, cut)

    def _compared_values(
        self, round: int, batch: int, wanted: frozenset[int]
    ) -> dict[int, memoryview]:
        """One round's values, once they are known to be like those of the batch's other mappers."""
        if batch not in self._begun_batches:
            self._begun_batches.add(batch)
            self._check_earlier_rounds(round, batch)
        compares_values = not self.runner.deterministic
        if compares_values:  # replicas can be compared only on what both compute
            wanted = frozenset(range(self.division.functions))
        inputs = xxh3_64()
        unordered = xxh3_64()
        totals: dict[int, memoryview] = {}
        for records in self._read_records(round, batch, inputs):
            with self._reading(records, Activity("mapping", "", batch, round)) as on_line:
                job = self.division.jobs[batch]
                block = Block.of(records, self.division.functions, wanted, job, on_line)
                values = self.runner.map(block)
            if compares_values:
                unordered.update(_byte_counts(block, values))
            for function, value in values.items():
                totals[function] = self.add([totals.get(function, EMPTY), value])
        ordered = _digest(totals) if compares_values else 0
        own = ReplicaDigest(inputs.intdigest(), ordered, unordered.intdigest(), self.name)
        self.compare({(round, batch): own})
        return totals

    def _read_records(self, round: int, batch: int, inputs: xxh3_64) -> Iterator[InputRecords]:
        """The round's blocks that are not empty. Their digests go to `inputs`."""
        blocks = self.division.blocks
        for part in range(round * blocks, (round + 1) * blocks):
            self._check_open()
            records = self._source.read(batch, part, self.division.rounds * blocks)
            inputs.update(str(records.digest).encode())
            if len(records.data):
                yield records

    def _check_earlier_rounds(self, round: int, batch: int) -> None:
        """A server that takes a batch over must have the copy that the first rounds came from."""
        for earlier in range(round):
            if theirs := self.replica_digests.get((earlier, batch)):
                inputs = xxh3_64()
                for _ in self._read_records(earlier, batch, inputs):
                    pass
                if inputs.intdigest() != theirs.input:
                    raise ReplicasDisagree(batch, (theirs.server, self.name), same_input=False)

    def _key_range(
        self, values: Mapping[int, memoryview], function: Function, wave: int
    ) -> memoryview:
        """The part of a value that belongs to this function or key range, in this wave."""
        if self.division.waves == 1 and isinstance(function, int):
            return values.get(function, EMPTY)
        key_range = as_key_range(function)
        if not (value := values.get(key_range.function)):
            return EMPTY
        # Where each wave begins and ends, as a share of the key range.
        ends = (0, 1) if self.division.waves == 1 else (0, 1 - SECOND_WAVE, 1)
        low = (key_range.number + ends[wave]) / key_range.of
        high = (key_range.number + ends[wave + 1]) / key_range.of
        data = self.runner.key_range(value, key_range.function, low, high)
        if wave and function not in self.held.functions:
            return memoryview(bytes(data))  # a view would keep the whole value until it is sent
        return data

    # As the exchange's `ServerValues`

    @property
    def worker_store(self) -> WorkerStore:
        return self.held.store.worker_store

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        self.held.put(round, {key: data}, copy)

    def finish(self, round: int) -> None:
        self.held.finish(round)

    def replica_digests_of(self, round: int, batches: Iterable[int]) -> ReplicaDigests:
        keys = [(round % self.division.rounds, batch) for batch in batches]
        return {key: self.replica_digests[key] for key in keys if key in self.replica_digests}

    def compare(self, replica_digests: ReplicaDigests) -> None:
        check_replicas(self.replica_digests, replica_digests)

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
        with self._doing(Activity("combining", f"{sum(map(len, some))} bytes of values")):
            return self.runner.combine(some)

    # Reducing

    def reduce(self, function: Function, wave: int) -> list[JobValue]:
        with self._reducing(function, wave) as values:
            return self.runner.results(values, as_key_range(function).function)

    def write(self, function: Function, wave: int, write: Callable[[memoryview], object]) -> None:
        """Reduce, and hand each result to `write`, which must keep no reference to it."""
        with self._reducing(function, wave) as values:
            self.runner.write(values, as_key_range(function).function, write)

    @contextmanager
    def _reducing(self, function: Function, wave: int) -> Iterator[list[StoredValue]]:
        """The function's values in that wave."""
        self._check_open()
        values = []
        for batches in self.division.inputs():
            for round in self.division.rounds_of(wave):
                if len(value := self.value(round, (batches, function))):
                    values.append(value)
        self.reduced[function, wave] = sum(map(len, values))
        with self._doing(Activity("reducing", f"function {as_key_range(function).function}")):
            yield values

    # Following the job's code

    def _doing(self, activity: Activity) -> AbstractContextManager[None]:
        return self._reporter.doing(activity) if self._reporter else nullcontext()

    def _reading(self, records: InputRecords, activity: Activity) -> AbstractContextManager[OnLine]:
        """Gives a block's `on_line`, which stops a job that is over."""
        if self._reporter:
            return self._reporter.reading(records, activity, self._check_open)
        return nullcontext(lambda line: self._check_open())

    def _check_open(self) -> None:
        if self._closed:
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
        if len(data):
            counts = np.zeros(256, "<i8")
            for start in range(0, len(data), COUNTED_AT_ONCE):
                counts += np.bincount(data[start : start + COUNTED_AT_ONCE], minlength=256)
            digest.update(b"%d " % function + counts.tobytes())
    return digest.digest()


class HeldValues:
    """What the server has mapped or decoded, by round and key.

    Values of the server's own `functions` stay until they are reduced. The others serve coding,
    and are spare once their round is finished.
    """

    def __init__(self, store: ShuffleStore) -> None:
        self.store = store
        self.functions: Collection[Function] = ()
        #: Whether to keep spares while there is room, so that a recovery need not map again.
        self.keeps_spares = False
        self._rounds: dict[int, dict[ValueKey, Stored]] = defaultdict(dict)
        self._finished: list[int] = []
        self._lock = threading.RLock()

    def of_round(self, round: int) -> dict[ValueKey, Stored]:
        with self._lock:
            return self._rounds[round]

    def put(self, round: int, values: Mapping[ValueKey, memoryview], copy: bool = True) -> None:
        """Own values are copied, since a view would keep its whole block or message alive."""
        with self._lock:
            held = self._rounds[round]
            for key, data in values.items():
                if key in held:
                    continue
                if self._is_own(key):
                    held[key] = self.store.keep(data, "until reduced", copy)
                else:
                    self._make_room(len(data))
                    held[key] = self.store.keep(data, "temporary")

    def finish(self, round: int) -> None:
        with self._lock:
            if self.keeps_spares:
                self._finished.append(round)
            else:
                self._drop_spares(round)

    def reopen(self, functions: Collection[Function]) -> None:
        """Begin an attempt, in which any round may be needed again, with these own functions."""
        with self._lock:
            gained = set(functions).difference(self.functions)
            # Functions that have moved away stay too: a reduce of them may still be running.
            self.functions = gained.union(self.functions)
            self._finished.clear()
            for held in self._rounds.values():
                for key, value in held.items():
                    _, function = key
                    if function in gained and value.data is not None:
                        self.store.drop(value)
                        held[key] = self.store.keep(value[:], "until reduced", copy=True)

    def inventory(self) -> dict[int, frozenset[ValueKey]]:
        """By round, the values of the server's own functions."""
        with self._lock:
            rounds = self._rounds.items()
            return {round: frozenset(filter(self._is_own, held)) for round, held in rounds}

    def close(self) -> None:
        with self._lock:
            self._rounds.clear()
            self.store.close()

    def _is_own(self, key: ValueKey) -> bool:
        _, function = key
        return function in self.functions

    def _make_room(self, size: int) -> None:
        while self._finished and not self.store.worker_store.has_room(size, "temporary"):
            self._drop_spares(self._finished.pop(0))

    def _drop_spares(self, round: int) -> None:
        kept = {}
        for key, value in self._rounds[round].items():
            if self._is_own(key):
                kept[key] = value
            else:
                self.store.drop(value)
        self._rounds[round] = kept
