"""Encode and decode one round's messages on one server, by the steps that the proof gave.

lane for f1   | term | term      | term |....
lane for f2   | term     | term  | term     |      the message is their XOR
lane for f3   | term  | term | term  |.......      (dots are padding)
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest as digest

from executor.errors import RunFailed
from executor.exchange import buffers, compression
from executor.exchange.buffers import Bytes
from executor.exchange.counters import Counters
from executor.exchange.protocol import (
    Addition,
    Contents,
    Counts,
    Decoding,
    Duties,
    Encoding,
    Fingerprints,
    LaneFacts,
    Manifest,
    Servers,
    TermKey,
    ValueKey,
)
from executor.exchange.store import Store
from executor.jobs.base import StoredValue


class Holder(Protocol):
    """One server's values: those of a job on files, or the rows of a DataFrame."""

    name: str
    counters: Counters

    @property
    def store(self) -> Store: ...

    def value(self, round: int, key: ValueKey) -> StoredValue:
        """One that it has mapped or decoded."""

    def put(self, round: int, key: ValueKey, data: memoryview, copy: bool = True) -> None:
        """Keep a value that was decoded. Without `copy`, the data holds nothing else alive."""

    def add(self, values: Sequence[StoredValue]) -> memoryview:
        """Their sum."""

    def finish(self, round: int) -> None:
        """The round's coding is over."""

    def fingerprints_of(self, round: int, batches: Iterable[int]) -> Fingerprints:
        """What to show the other mappers of these batches."""

    def compare(self, fingerprints: Fingerprints) -> None:
        """Raise if another mapper's fingerprints differ from the server's own."""


class Encoded(NamedTuple):
    bundles: dict[Servers, Bytes]
    #: A manifest's offsets are into the receiver's bundles, laid end to end.
    manifests: dict[str, Manifest]
    #: The bytes to count if it is sent.
    counts: Counts


class Coder:
    def __init__(self, holder: Holder, round: int, duties: Duties, compress: bool) -> None:
        self._holder = holder
        self._round = round
        self._duties = duties
        self._compress = compress
        self._received: dict[int, Bytes] = {}
        self._alone: set[int] = set()  # the messages that came with no other
        self._facts: dict[int, LaneFacts] = {}
        #: Values as they travel, with their plain sizes, where the store does not have that form.
        self._packed: dict[ValueKey, tuple[memoryview, int]] = {}
        #: Decoded terms of values that are not yet whole, by their first part.
        self._parts: dict[ValueKey, dict[int, tuple[int, memoryview]]] = {}

    def encode(self, stage: int) -> Encoded:
        duties = self._duties.stages[stage]
        bundles: dict[Servers, Bytes] = {}
        places: dict[int, tuple[Servers, int, int]] = {}
        counts: Counts = defaultdict(float)
        for receivers, messages in duties.bundles.items():
            bundles[receivers], ends = self._bundle(messages, counts)
            for message, span in zip(messages, pairwise(ends), strict=True):
                places[message[0]] = receivers, *span
        offsets = _offsets(bundles)
        manifests = {
            receiver: self._manifest(contents, places, offsets.get(receiver, {}))
            for receiver, contents in duties.contents.items()
        }
        return Encoded(bundles, manifests, counts)

    def _bundle(self, messages: Sequence[Encoding], counts: Counts) -> tuple[Bytes, list[int]]:
        """The messages end to end, and where each ends."""
        operands = []
        ends = [0]
        for _, lanes, received, known in messages:
            own = [self._measured(lane) for lane in known]
            operands.append(own + [self._received[number] for number in received])
            for lane in lanes:
                if lane not in self._facts:  # a forwarder decoded it, and has not needed it since
                    self._measured(lane)
            facts = [self._facts[lane] for lane in lanes]
            ends.append(ends[-1] + max([sum(lane.lengths) for lane in facts]))
            sizes = [lane.size for lane in facts]
            counts["messages"] += max(sizes)
            counts["padding"] += max(sizes) - sum(sizes) / len(sizes)
        if len(operands) == len(operands[0]) == 1:  # nothing to XOR, so nothing to copy
            bundle = np.frombuffer(operands[0][0], np.uint8)[: ends[-1]]
        else:
            bundle = buffers.empty(ends[-1])
            for (start, stop), some in zip(pairwise(ends), operands, strict=True):
                xor_into(bundle[start:stop], some)
        counts["compressed"] += len(bundle)
        return bundle, ends

    def _manifest(
        self,
        contents: Contents,
        places: Mapping[int, tuple[Servers, int, int]],
        offsets: Mapping[Servers, int],
    ) -> Manifest:
        messages = {}
        for number in contents.messages:
            receivers, start, stop = places[number]
            messages[number] = offsets[receivers] + start, offsets[receivers] + stop
        fingerprints = self._holder.fingerprints_of(self._round, contents.batches)
        return Manifest(
            messages, {lane: self._facts[lane] for lane in contents.lanes}, fingerprints
        )

    def receive(self, manifest: Manifest, data: Bytes) -> None:
        self._facts.update(manifest.lanes)
        self._alone.update(n for n, span in manifest.messages.items() if span == (0, len(data)))
        self._received.update({n: data[a:b] for n, (a, b) in manifest.messages.items()})

    def decode(self, stage: int) -> None:
        for step in self._duties.stages[stage].steps:
            if isinstance(step, Addition):
                total = self._holder.add([self._holder.value(self._round, v) for v in step.addends])
                self._holder.put(self._round, step.total, total)
            else:
                self._decode(step)

    def salvage(self) -> None:
        """Decode what can be, of a round that some sender or mapper did not finish."""
        for stage in self._duties.stages:
            for step in stage.steps:
                try:
                    if not isinstance(step, Addition):
                        self._decode(step)
                except KeyError:
                    continue

    def _decode(self, step: Decoding) -> None:
        lane, received, known = step
        facts = self._facts[lane]
        operands: list[Any] = [self._received[number] for number in received]
        operands += [_joined(self._lane(number)) for number in known]
        size = sum(facts.lengths)
        if len(operands) == 1:
            data = memoryview(operands[0])[:size]
        else:
            data = xor_into(buffers.empty(size), operands).data
        # If the lane is all that its sender delivered, the store can keep it where it lies.
        in_place = not known and len(received) == 1 and received[0] in self._alone
        in_place = in_place and size == len(operands[0])
        terms = self._duties.lanes[lane]
        if digest(data) != facts.digest:
            batch, function = terms[0][0]
            raise RunFailed(
                f"{self._holder.name} decoded batch {batch}, function {function}, "
                "and its digest is not the sender's"
            )
        spans = pairwise(accumulate(facts.lengths, initial=0))
        for term, (start, stop) in zip(terms, spans, strict=True):
            self._keep(term, data[start:stop], in_place and not self._compress)

    def _keep(self, term: TermKey, data: memoryview, in_place: bool) -> None:
        key, part, span, parts = term
        if span < parts:
            found = self._parts.setdefault(key, {})
            found[part] = span, data
            if sum(span for span, _ in found.values()) < parts:
                return
            data = _joined([found[part][1] for part in sorted(self._parts.pop(key))])
        value = compression.unpack(data) if self._compress else data
        self._holder.put(self._round, key, value, copy=not in_place)

    def _lane(self, lane: int) -> list[memoryview]:
        return [self._term(term)[0] for term in self._duties.lanes[lane]]

    def _measured(self, lane: int) -> memoryview:
        """The lane's bytes, with its facts noted for the manifests."""
        pieces, sizes = zip(*map(self._term, self._duties.lanes[lane]), strict=True)
        data = _joined(pieces)
        self._facts[lane] = LaneFacts(digest(data), tuple(map(len, pieces)), sum(sizes))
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
        start, stop = (len(value) * at // parts for at in (part, part + span))
        return value[start:stop], size * (part + span) // parts - size * part // parts

    def _value(self, key: ValueKey) -> tuple[Any, int]:
        value = self._holder.value(self._round, key)
        if not self._compress and isinstance(key[0], int):
            return value, len(value)
        packed = compression.pack(value[:]) if self._compress else value[:]
        self._packed[key] = packed, len(value)
        return self._packed[key]


def _joined(pieces: Sequence[memoryview]) -> memoryview:
    return pieces[0] if len(pieces) == 1 else buffers.join(pieces).data


def _offsets(bundles: Mapping[Servers, Bytes]) -> dict[str, dict[Servers, int]]:
    """For each receiver, where each of its bundles starts."""
    offsets: dict[str, dict[Servers, int]] = {}
    ends: dict[str, int] = {}
    for receivers, data in bundles.items():
        for receiver in receivers:
            start = offsets.setdefault(receiver, {})[receivers] = ends.get(receiver, 0)
            ends[receiver] = start + len(data)
    return offsets


def xor_into(out: Bytes, operands: Sequence[Any]) -> Bytes:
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
