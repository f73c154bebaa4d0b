"""Input for the sort, and a check of its output that shares no code with it."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from executor.errors import RunFailed

SIZE = 100
CHUNK = 10_000  # records: few enough to stay in the cache


def file_name(number: int) -> str:
    return f"{number:04}.bin"


def write_records(folder: Path, size: int, files: int = 8, seed: int = 0) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for number in range(files):
        write_random(folder / file_name(number), size // SIZE // files * SIZE, random)


def write_random(path: Path, size: int, random: np.random.Generator) -> None:
    with path.open("wb") as file:
        while left := size - file.tell():
            file.write(random.bytes(min(left, CHUNK * SIZE)))


def _chunks(files: Iterable[Path]) -> Iterator[bytes]:
    for path in sorted(files):
        with path.open("rb") as file:
            while chunk := file.read(CHUNK * SIZE):
                yield chunk


def fingerprint(files: Iterable[Path]) -> tuple[int, int]:
    """The count of records, and a sum of their hashes that their order does not change."""
    weights = np.frombuffer(hashlib.shake_128().digest(2 * SIZE), np.uint64) | np.uint64(1)
    count = total = 0
    for chunk in _chunks(files):
        hashes = np.frombuffer(chunk, np.uint32).reshape(-1, SIZE // 4).astype(np.uint64) @ weights
        count += len(hashes)
        total += int(((hashes ^ hashes >> np.uint64(29)) * hashes).sum())
    return count, total % 2**64


def check_order(parts: Iterable[Path]) -> None:
    last = b""
    for chunk in _chunks(parts):
        records = np.frombuffer(last + chunk, f"S{SIZE}")
        if (records[1:] < records[:-1]).any():
            raise RunFailed("the output is out of order")
        last = chunk[-SIZE:]


def check_sorted(output: Path, expected: tuple[int, int]) -> None:
    parts = list(output.glob("part-*"))
    check_order(parts)
    if fingerprint(parts) != expected:
        raise RunFailed(f"{output} does not hold the input's records")
