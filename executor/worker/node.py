"""One server's work: map, encode, decode and reduce. It knows nothing of Dask or networks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from executor import buffers
from executor.client.schedule import Duties, Servers, StepKey
from executor.errors import DigestMismatch, ServerLost, users_code
from executor.io.source import Source
from executor.jobs.base import Block, BlockJob
from executor.worker.store import Store
from executor.worker.tally import Tally
from executor.worker.xor import Bytes, TermKey, as_bytes, digest, part_of, part_span, xor_into


class Manifest(NamedTuple):
    """What a receiver must know about one sender's bundles of a round."""

    #: For each bundle, rows of (message number, length).
    messages: list[NDArray[np.uint64]]
    #: Rows of (batch, function, part, length, digest) for the terms of the receiver's functions.
    terms: NDArray[np.uint64]

    @property
    def nbytes(self) -> int:
        return self.terms.nbytes + sum(rows.nbytes for rows in self.messages)


class Encoded(NamedTuple):
    bundles: dict[Servers, Bytes]
    manifests: dict[str, Manifest]
    padding: float


@dataclass
class Node:
    name: str
    job: BlockJob
    source: Source
    store: Store
    batches: int
    functions: int
    rounds: int
    tally: Tally = field(default_factory=Tally)
    closed: bool = False
    # By round and (batch, function), the length and digest of every value mapped here.
    # The digest of the block itself stands as function N.
    _mapped: dict[int, dict[tuple[int, int], tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    _parts: dict[tuple[int, int, int, int], dict[int, Bytes]] = field(default_factory=dict)

    def sample(self, batches: Iterable[int], share: float) -> list[Any]:
        """The job's summary of a sample of the batches, if they have any records."""
        chunk = self.source.reader.sample([self.source.batches[b] for b in batches], share)
        if not len(chunk.data):
            return []
        block = Block(chunk.data, self.functions, frozenset(), chunk.locate)
        with self._users_code("sampling", block):
            return [self.job.sample(block)]

    def map(self, round: int, wanted: Mapping[int, Collection[int]]) -> NDArray[np.uint64]:
        """Map what the store lacks. Returns rows of (batch, function, length, digest)."""
        with self.tally.timing("map"):
            for batch, functions in wanted.items():
                self._check_open()
                held = self.store.values(round)
                lacking = frozenset(f for f in functions if (batch, f) not in held)
                if lacking:
                    self._map_block(round, batch, lacking)
        return _table([(*key, *facts) for key, facts in [*self._mapped[round].items()]], 4)

    def _map_block(self, round: int, batch: int, wanted: frozenset[int]) -> None:
        chunk = self.source.read(batch, round, self.rounds)
        self.tally.add(wire=chunk.fetched)
        block = Block(chunk.data, self.functions, wanted, chunk.locate)
        with self._users_code("mapping", block):
            given = self.job.map(block) if len(chunk.data) else {}
            if strays := [f for f in given if f not in range(self.functions)]:
                raise ValueError(f"functions go from 0 to {self.functions - 1}; got {strays[0]!r}")
            values = {int(f): as_bytes(given.get(f, b"")) for f in wanted.union(given)}
        if len(values) > len(wanted):  # the job computes them all anyway, so mapping is dear
            self.store.keeps_spares = True
        self._mapped[round][batch, self.functions] = 0, chunk.digest
        for function, value in values.items():
            self._mapped[round][batch, function] = len(value), digest(value)
            self.store.put(round, batch, function, value)

    def message_lengths(self, round: int, duties: Duties) -> dict[int, int]:
        values = self.store.values(round)

        def size(batch: int, function: int, part: int, parts: int) -> int:
            span = part_span(len(values[batch, function]), part, parts)
            return int(span.stop - span.start)

        return {
            number: max(size(*term) for term in terms)
            for messages in duties.bundles.values()
            for number, terms in messages.items()
        }

    def encode(self, round: int, duties: Duties, reducers: Mapping[int, str]) -> Encoded:
        """XOR the round's messages, end to end in one buffer for each set of receivers."""
        values, lengths = self.store.values(round), self.message_lengths(round, duties)
        buffer = buffers.empty(sum(lengths.values()))
        bundles, at, padding = {}, 0, 0.0
        layouts: dict[str, list[NDArray[np.uint64]]] = defaultdict(list)
        facts: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for receivers, messages in duties.bundles.items():
            start = at
            for number, terms in messages.items():
                parts = [part_of(values[b, f], part, count) for b, f, part, count in terms]
                xor_into(buffer[at : at + lengths[number]], parts)
                at += lengths[number]
                padding += lengths[number] - sum(map(len, parts)) / len(parts)
                for term, data in zip(terms, parts, strict=True):
                    row = (*term[:3], len(data), self._digest(round, term, data))
                    facts[reducers[term[1]]].append(row)
            bundles[receivers] = buffer[start:at]
            layout = _table([(number, lengths[number]) for number in messages], 2)
            for receiver in receivers:
                layouts[receiver].append(layout)
        manifests = {name: Manifest(layouts[name], _table(facts[name], 5)) for name in layouts}
        return Encoded(bundles, manifests, padding)

    def _digest(self, round: int, term: TermKey, data: memoryview) -> int:
        known = self._mapped[round].get(term[:2]) if term[3] == 1 else None
        return known[1] if known else digest(data)

    def decode(
        self,
        attempt: int,
        round: int,
        steps: Iterable[StepKey],
        received: Iterable[tuple[Manifest, Sequence[Bytes]]],
    ) -> None:
        """Run the proof's steps, and keep each value whose digest is the one its sender gave."""
        messages: dict[int, Bytes] = {}
        facts: dict[tuple[int, ...], list[int]] = {}
        for manifest, bundles in received:
            facts.update((tuple(row[:3]), row[3:]) for row in manifest.terms.tolist())
            for layout, bundle in zip(manifest.messages, bundles, strict=True):
                at = 0
                for number, size in layout.tolist():
                    messages[number] = bundle[at : at + size]
                    at += size
        values = self.store.values(round)
        for target, numbers, known in steps:
            size, expected = facts[target[:3]]
            terms = [part_of(values[b, f], part, parts) for b, f, part, parts in known]
            data = xor_into(buffers.empty(size), [*(messages[n] for n in numbers), *terms])
            if digest(data) != expected:
                raise DigestMismatch(
                    f"{self.name} decoded batch {target[0]}, function {target[1]}, "
                    "and its digest is not the sender's"
                )
            self._keep(attempt, round, target, data)

    def _keep(self, attempt: int, round: int, term: TermKey, data: Bytes) -> None:
        batch, function, part, count = term
        if count > 1:  # another attempt may cut the same value differently
            parts = self._parts.setdefault((attempt, round, batch, function), {})
            parts[part] = data
            if len(parts) < count:
                return
            self._parts.pop((attempt, round, batch, function), None)
            data = np.concatenate([parts[number] for number in range(count)])
        self.store.put(round, batch, function, data.data)

    def reduce(self, function: int, write: Callable[[Any], object] | None) -> list[Any]:
        """Write the function's results, or return them if there is nowhere to write."""
        rounds = [self.store.values(round) for round in range(self.rounds)]
        self._check_open()
        values = [held[batch, function] for batch in range(self.batches) for held in rounds]
        results = []
        with self.tally.timing("reduce"), self._users_code("reducing", f"function {function}"):
            reduced = self.job.reduce([value for value in values if len(value)])
            if isinstance(reduced, dict | str | bytes):  # iterating would take it apart
                raise TypeError(f"reduce must yield its results; got a {type(reduced).__name__}")
            for result in reduced:
                self._check_open()
                if write:
                    write(self.job.format(result))
                else:
                    results.append(result)
        return results

    def close(self) -> None:
        self.closed = True
        self.store.close()
        buffers.release()

    def _check_open(self) -> None:
        if self.closed:
            raise ServerLost(self.name, "left the run")

    def _users_code(self, doing: str, what: object) -> AbstractContextManager[None]:
        return users_code(f"the job failed on {self.name} while {doing}", what)


def _table(rows: Sequence[tuple[int, ...]], columns: int) -> NDArray[np.uint64]:
    return np.array(rows, np.uint64).reshape(-1, columns)
