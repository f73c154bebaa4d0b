"""The plain Dask word count that ours is measured against.

python -m examples.lab.words SCHEDULER INPUT OUTPUT
"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dask.task_spec import List
from distributed import Client

from examples.lab.peers import Graph
from executor import Block
from executor.jobs.wordcount import WordCount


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
        answers = client.run(look, folder)
        holders = defaultdict(list)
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
