"""Encode and decode one round's messages on one server, by the steps that the proof gave.

lane for f1   | term | term      | term |....
lane for f2   | term     | term  | term     |      the message is their XOR
lane for f3   | term  | term | term  |.......      (dots are padding)
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest as digest

from executor.errors import RunFailed
from executor.exchange import buffers, compression
from executor.exchange.buffers import Buffer, Bytes, StoredValue
from executor.exchange.counters import Counters
from executor.exchange.protocol import (
    Addition,
    Counts,
    Decoding,
    DeliveryHeader,
    Encoding,
    HeaderContents,
    LaneFacts,
    ReplicaDigests,
    Schedule,
    Servers,
    TermKey,
    ValueKey,
)
from executor.exchange.store import WorkerStore


class ServerValues(Protocol):
    """One server's values: those of a job on files, or the rows of a DataFrame."""

    name: str
    counters: Counters

    @property
    def worker_store(self) -> WorkerStore: ...

    def value(self, round: int, key: ValueKey) -> StoredValue:
        """One that it has mapped or decoded."""

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        """Keep a decoded value. `copy` says that the data is a view of something larger."""

    def add(self, values: Sequence[StoredValue]) -> memoryview:
        """Their sum."""

    def finish(self, round: int) -> None:
        """The round's coding is over."""

    def replica_digests_of(self, round: int, batches: Iterable[int]) -> ReplicaDigests:
        """What to show the other mappers of these batches."""

    def compare(self, replica_digests: ReplicaDigests) -> None:
        """Raise if another mapper's replica digests differ from the server's own."""


class Encoded(NamedTuple):
    bundles: dict[Servers, Bytes]
    #: A header's offsets are into the receiver's bundles, laid end to end.
    headers: dict[str, DeliveryHeader]
    #: What sending it adds to the counters.
    counts: Counts


class _MessageSpan(NamedTuple):
    """Where a message lies in the bundle for its receivers."""

    receivers: Servers
    start: int
    stop: int


class Coder:
    def __init__(
        self, values: ServerValues, round: int, schedule: Schedule, compress: bool
    ) -> None:
        self._values = values
        self._round = round
        self._schedule = schedule
        self._compress = compress
        self._received: dict[int, Bytes] = {}
        self._came_alone: set[int] = set()  # the messages that came with no other
        self._facts: dict[int, LaneFacts] = {}
        #: What `_value` has compressed, or has read of a sum.
        self._packed: dict[ValueKey, tuple[memoryview, int]] = {}
        #: Decoded terms of values that are not yet whole: each one's span and bytes, by its part.
        self._parts: dict[ValueKey, dict[int, tuple[int, memoryview]]] = {}

    # Sending

    def encode(self, hop: int) -> Encoded:
        own = self._schedule.hops[hop]
        bundles: dict[Servers, Bytes] = {}
        spans: dict[int, _MessageSpan] = {}
        counts: Counts = defaultdict(float)
        for receivers, messages in own.bundles.items():
            bundles[receivers], ends = self._bundle(messages, counts)
            for (number, _, _, _), (start, stop) in zip(messages, pairwise(ends), strict=True):
                spans[number] = _MessageSpan(receivers, start, stop)
        offsets = _offsets(bundles)
        headers = {}
        for receiver, contents in own.contents.items():
            headers[receiver] = self._header(contents, spans, offsets[receiver])
        return Encoded(bundles, headers, counts)

    def _bundle(self, messages: Sequence[Encoding], counts: Counts) -> tuple[Bytes, list[int]]:
        """The messages end to end, and where each ends."""
        operands = []
        ends = [0]
        for _, lanes, received, known in messages:
            own = [self._lane_to_send(lane) for lane in known]
            operands.append(own + [self._received[number] for number in received])
            for lane in lanes:
                if lane not in self._facts:  # a forwarder decoded it, and has not needed it since
                    self._lane_to_send(lane)
            facts = [self._facts[lane] for lane in lanes]
            ends.append(ends[-1] + max([sum(lane.lengths) for lane in facts]))
            sizes = [lane.size for lane in facts]
            counts["messages"] += max(sizes)
            counts["padding"] += max(sizes) - sum(sizes) / len(sizes)
        is_one_operand = len(operands) == 1 and len(operands[0]) == 1
        if is_one_operand:  # nothing to XOR, so nothing to copy
            bundle = np.frombuffer(operands[0][0], np.uint8)[: ends[-1]]
        else:
            bundle = buffers.empty(ends[-1])
            for (start, stop), some in zip(pairwise(ends), operands, strict=True):
                _xor_into(bundle[start:stop], some)
        counts["compressed"] += len(bundle)
        return bundle, ends

    def _header(
        self,
        contents: HeaderContents,
        spans: Mapping[int, _MessageSpan],
        offsets: Mapping[Servers, int],
    ) -> DeliveryHeader:
        messages = {}
        for number in contents.messages:
            span = spans[number]
            offset = offsets[span.receivers]
            messages[number] = offset + span.start, offset + span.stop
        lanes = {lane: self._facts[lane] for lane in contents.lanes}
        replica_digests = self._values.replica_digests_of(self._round, contents.batches)
        return DeliveryHeader(messages, lanes, replica_digests)

    # Receiving

    def receive(self, header: DeliveryHeader, data: Bytes) -> None:
        self._facts.update(header.lanes)
        for number, (start, stop) in header.messages.items():
            if stop - start == len(data):
                self._came_alone.add(number)
            self._received[number] = data[start:stop]

    def decode(self, hop: int) -> None:
        for step in self._schedule.hops[hop].steps:
            if isinstance(step, Addition):
                addends = [self._values.value(self._round, key) for key in step.addends]
                self._values.put(self._round, step.total, self._values.add(addends))
            else:
                self._decode(step)

    def salvage(self) -> None:
        """Decode what can be, of a round that some sender or mapper did not finish."""
        for hop in self._schedule.hops:
            for step in hop.steps:
                if not isinstance(step, Addition):
                    with suppress(KeyError):  # something that it needs never came
                        self._decode(step)

    def _decode(self, step: Decoding) -> None:
        lane, received, known = step
        facts = self._facts[lane]
        operands: list[Buffer] = [self._received[number] for number in received]
        operands += [self._lane(number) for number in known]
        size = sum(facts.lengths)
        if len(operands) == 1:
            data = np.frombuffer(operands[0], np.uint8).data[:size]
        else:
            data = _xor_into(buffers.empty(size), operands).data
        # If the lane is all that its sender delivered, the store can keep it where it lies.
        is_sent_alone = not known and len(received) == 1 and received[0] in self._came_alone
        in_place = is_sent_alone and size == len(operands[0]) and not self._compress
        terms = self._schedule.lanes[lane]
        if digest(data) != facts.digest:
            (batch, function), _, _, _ = terms[0]
            raise RunFailed(
                f"{self._values.name} decoded batch {batch}, function {function}, "
                "and its digest is not the sender's"
            )
        spans = pairwise(accumulate(facts.lengths, initial=0))
        for term, (start, stop) in zip(terms, spans, strict=True):
            self._keep(term, data[start:stop], in_place)

    def _keep(self, term: TermKey, data: memoryview, in_place: bool) -> None:
        """Put the term's value with the server's others, once all its terms have been decoded."""
        key, part, span, parts = term
        if span < parts:
            found = self._parts.setdefault(key, {})
            found[part] = span, data
            if sum(span for span, _ in found.values()) < parts:
                return
            del self._parts[key]
            data = _joined([found[part][1] for part in sorted(found)])
        if self._compress:
            data = compression.unpack(data)
        self._values.put(self._round, key, data, copy=not in_place)

    # What the server has

    def _lane(self, lane: int) -> memoryview:
        return _joined([self._term(term)[0] for term in self._schedule.lanes[lane]])

    def _lane_to_send(self, lane: int) -> memoryview:
        """The lane's bytes, with its facts noted for the headers."""
        terms, sizes = zip(*map(self._term, self._schedule.lanes[lane]), strict=True)
        data = _joined(terms)
        self._facts[lane] = LaneFacts(digest(data), tuple(map(len, terms)), sum(sizes))
        return data

    def _term(self, term: TermKey) -> tuple[memoryview, int]:
        """A term's bytes as they travel, and how many it has before compression."""
        key, part, span, parts = term
        if part in self._parts.get(key, ()):
            data = self._parts[key][part][1]
            return data, len(data)
        value, size = self._packed.get(key) or self._value(key)
        if span == parts:
            return value[:], size
        end = part + span
        data = value[len(value) * part // parts : len(value) * end // parts]
        return data, size * end // parts - size * part // parts

    def _value(self, key: ValueKey) -> tuple[StoredValue, int]:
        """A value as it travels, and how many bytes it has before compression."""
        value = self._values.value(self._round, key)
        is_sum = isinstance(key[0], tuple)
        if not (self._compress or is_sum):
            return value, len(value)
        packed = compression.pack(value[:]) if self._compress else value[:]
        self._packed[key] = packed, len(value)
        return self._packed[key]


def _joined(terms: Sequence[memoryview]) -> memoryview:
    return terms[0] if len(terms) == 1 else buffers.join(terms).data


def _offsets(bundles: Mapping[Servers, Bytes]) -> dict[str, dict[Servers, int]]:
    """For each receiver, where each of its bundles starts."""
    offsets: dict[str, dict[Servers, int]] = defaultdict(dict)
    ends: dict[str, int] = defaultdict(int)
    for receivers, data in bundles.items():
        for receiver in receivers:
            offsets[receiver][receivers] = ends[receiver]
            ends[receiver] += len(data)
    return offsets


def _xor_into(out: Bytes, operands: Sequence[Buffer]) -> Bytes:
    """Fill `out` with the XOR of the operands, each cut or padded with zeros to its length."""
    arrays = [np.frombuffer(operand, np.uint8)[: len(out)] for operand in operands]
    longest, *others = sorted(arrays, key=len, reverse=True)
    done = 0
    if others:  # the first XOR also serves as the copy
        second = others.pop(0)
        done = len(second)
        np.bitwise_xor(longest[:done], second, out=out[:done])
    if done < len(out):
        out[done : len(longest)] = longest[done:]
        out[len(longest) :] = 0
    for array in others:
        out[: len(array)] ^= array
    return out
