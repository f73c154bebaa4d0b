"""Text whose words follow Zipf's law, and plain Dask's count of them.

python -m examples.lab.words SCHEDULER INPUT OUTPUT
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask.task_spec import List
from distributed import Client

from examples.lab.peers import Graph
from executor import Block
from executor.jobs.wordcount import WordCount
from executor.lab.records import file_name

VOCABULARY = 1_000_000
LINE = 12  # words


def write_words(folder: Path, size: int, files: int) -> Counter[str]:
    """The n-th commonest word is 1/n as common as the first. Returns the counts."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)], object)
    chances = 1 / np.arange(1, VOCABULARY + 1)
    chances /= chances.sum()
    lines = int(size / files / LINE / (chances @ [len(word) + 1 for word in words]))
    totals, texts = np.zeros(VOCABULARY, int), []
    for _ in range(files):
        drawn = random.choice(VOCABULARY, (lines, LINE), p=chances)
        totals += np.bincount(drawn.ravel(), minlength=VOCABULARY)
        texts.append("\n".join(" ".join(line) for line in words[drawn].tolist()))
    longest = max(map(len, texts))  # files of one size fall on a built-in plan's batches
    for number, text in enumerate(texts):
        (folder / file_name(number)).write_text(text.ljust(longest) + "\n")
    return +Counter(dict(zip(words, totals.tolist(), strict=True)))


def check_counts(output: Path, expected: Mapping[str, int]) -> None:
    rows = [
        row.split("\t") for part in output.glob("part-*") for row in part.read_text().splitlines()
    ]
    if len(rows) != len(expected) or {word: int(count) for word, count in rows} != expected:
        raise AssertionError(f"{output} does not hold the input's counts")


def look(folder: Path, dask_worker: Any) -> tuple[str, list[Path]]:
    return dask_worker.name, sorted(folder.iterdir())


def count(paths: Sequence[Path], reducers: int) -> Mapping[int, bytes]:
    """All of a worker's files at once, so that it sends each word once."""
    text = "".join(path.read_text() for path in paths)
    return WordCount().map(Block(text, reducers, frozenset(range(reducers))))


def piece(values: Mapping[int, bytes], reducer: int) -> bytes:
    return values.get(reducer, b"")


def total(path: Path, values: Sequence[bytes]) -> None:
    job = WordCount()
    with path.open("wb") as file:
        file.writelines(map(job.format, job.reduce([memoryview(v) for v in values if v])))


def main(scheduler: str, folder: Path, output: Path) -> None:
    """Each file is counted once, by a worker that holds it, with our own job's kernel."""
    output.mkdir()
    with Client(scheduler) as client:
        answers, holders = client.run(look, folder), defaultdict(list)
        for name, paths in sorted(answers.values()):
            for path in paths:
                holders[path].append(name)
        dealt: dict[str, list[Path]] = {name: [] for name, _ in answers.values()}
        for path, names in sorted(holders.items()):
            dealt[min(names, key=lambda name: len(dealt[name]))].append(path)
        graph = Graph({name: address for address, (name, _) in answers.items()})
        counted = {name: graph.add([name], count, dealt[name], len(dealt)) for name in dealt}
        parts = []
        for number, reducer in enumerate(dealt):
            pieces = [graph.add([name], piece, counted[name], number) for name in dealt]
            parts.append(graph.add([reducer], total, output / f"part-{number:05}", List(*pieces)))
        client.gather(graph.submit(client, parts, loose=False))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
