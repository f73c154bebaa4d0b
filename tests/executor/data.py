"""Inputs, and what a plain single process makes of them."""

import inspect
import json
import random
import shutil
from collections import Counter, defaultdict
from copy import deepcopy
from pathlib import Path

import design

K5 = design.load(Path(__file__).parents[1] / "cases" / "k5.plan.json")
FAST = "w1,w2,w3"


def write_text(folder):
    """Real text: some of Python's own source files."""
    folder.mkdir()
    for module in (inspect, json.decoder, random, shutil):
        shutil.copy(module.__file__, folder / f"{module.__name__}.txt")
    return folder


def lines(folder):
    for path in sorted(folder.iterdir()):
        yield from path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def word_counts(folder):
    return Counter(word for line in lines(folder) for word in line.split())


def plain_loop(mapper, reducer, text):
    """What a job means."""
    groups = defaultdict(list)
    for line in text:
        for key, value in mapper(line):
            groups[key].append(deepcopy(value))
    return {key: reducer(key, values) for key, values in groups.items()}


def write_records(folder, counts=(3000, 0, 1, 5000), seed=0):
    folder.mkdir()
    for number, count in enumerate(counts):
        (folder / f"{number}.bin").write_bytes(random.Random(seed + number).randbytes(100 * count))
    return folder


def sorted_records(data):
    return b"".join(sorted(data[at : at + 100] for at in range(0, len(data), 100)))


def joined(folder, pattern="*"):
    return b"".join(path.read_bytes() for path in sorted(folder.glob(pattern)))


def read_output(folder, parts=3):
    names = [f"part-{number:05}" for number in range(parts)]
    assert sorted(path.name for path in folder.iterdir()) == ["_SUCCESS", *names]
    return joined(folder, "part-*")


def read_counts(folder, parts=3):
    rows = [row.split("\t") for row in read_output(folder, parts).decode().split("\n")[:-1]]
    assert len(dict(rows)) == len(rows)
    return {word: int(count) for word, count in rows}
