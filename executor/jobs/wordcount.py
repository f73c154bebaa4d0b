"""Count words, as `str.split()` gives them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from zlib import crc32

from msgspec import msgpack

from executor.exchange.buffers import StoredValue
from executor.jobs.base import Block, KeyedJob


class WordCount(KeyedJob):
    """Results are (word, count) pairs, sorted by word within each function."""

    _ordered = False

    def map(self, block: Block) -> dict[int, bytes]:
        counts: list[dict[str, int]] = [{} for _ in range(block.functions)]
        for word, count in Counter(block.data.split()).items():
            counts[crc32(word.encode()) % block.functions][word] = count
        return {function: msgpack.encode(words) for function, words in enumerate(counts) if words}

    def reduce(self, values: Sequence[StoredValue]) -> Iterator[tuple[str, int]]:
        totals = _totals(values)
        return ((word, totals[word]) for word in sorted(totals))

    def combine(self, values: Sequence[memoryview]) -> bytes:
        return msgpack.encode(_totals(values), order="sorted")

    def format(self, result: tuple[str, int]) -> bytes:
        return f"{result[0]}\t{result[1]}\n".encode()

    def _keys(self, value: memoryview) -> list[str]:
        return list(msgpack.decode(value))

    def _select(self, value: memoryview, is_kept: Callable[[str], bool]) -> bytes:
        counts = msgpack.decode(value).items()
        return msgpack.encode({word: count for word, count in counts if is_kept(word)})


def _totals(values: Sequence[StoredValue]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for value in values:
        totals.update(msgpack.decode(value[:]))
    return totals
