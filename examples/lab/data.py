"""The benchmarks' input files, of records or of words, and the checks of their output."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from executor.errors import RunFailed
from executor.lab.trials import (
    RECORD_SIZE,
    Checksum,
    check_order,
    checksum_of_records,
    write_random,
)

VOCABULARY = 1_000_000
LINE = 12  # words


def file_name(number: int) -> str:
    return f"{number:04}.bin"


def write_records(folder: Path, size: int, files: int = 8) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    records_in_each = size // RECORD_SIZE // files
    for number in range(files):
        write_random(folder / file_name(number), records_in_each * RECORD_SIZE, random)


def check_sorted(output: Path, expected: Checksum) -> None:
    parts = list(output.glob("part-*"))
    check_order(parts)
    if checksum_of_records(parts) != expected:
        raise RunFailed(f"{output} does not hold the input's records")


def write_words(folder: Path, size: int, files: int) -> Counter[str]:
    """The n-th commonest word is 1/n as common as the first. Returns the counts."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)], object)
    chances = 1 / np.arange(1, VOCABULARY + 1)
    chances /= chances.sum()
    lines = int(size / files / LINE / (chances @ [len(word) + 1 for word in words]))
    totals = np.zeros(VOCABULARY, int)
    texts = []
    for _ in range(files):
        drawn = random.choice(VOCABULARY, (lines, LINE), p=chances)
        totals += np.bincount(drawn.ravel(), minlength=VOCABULARY)
        texts.append("\n".join(" ".join(line) for line in words[drawn].tolist()))
    longest = max(map(len, texts))  # files of one size fall on a built-in plan's batches
    for number, text in enumerate(texts):
        (folder / file_name(number)).write_text(text.ljust(longest) + "\n")
    return +Counter(dict(zip(words, totals.tolist(), strict=True)))


def check_counts(output: Path, expected: Mapping[str, int]) -> None:
    rows = []
    for part in output.glob("part-*"):
        rows += [line.split("\t") for line in part.read_text().splitlines()]
    if len(rows) != len(expected) or {word: int(count) for word, count in rows} != expected:
        raise AssertionError(f"{output} does not hold the input's counts")
