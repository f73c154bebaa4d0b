"""The example programs, run as a user runs them, against results worked out in one process."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from examples import log_aggregation, pagerank
from executor.lab.cluster import environment
from executor.lab.network import unavailable

ROOT = Path(__file__).parents[1]
needs_network = pytest.mark.skipif(bool(REASON := unavailable()), reason=REASON or "")
#: The workers then import pandas once between them, and not each for itself.
FORKED = {"DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "forkserver"}


def python(line, **variables):
    command = [sys.executable, *line.split()]
    ended = subprocess.run(
        command, cwd=ROOT, env=environment(**variables), capture_output=True, encoding="utf-8"
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.splitlines()


def test_inverted_index():
    words = {title: set(re.findall(r"\w+", text.casefold())) for title, text in topics.items()}
    *_, count, one, other = python("examples/inverted_index.py")
    assert count == f"{len(set().union(*words.values()))} words in {len(topics)} topics"
    for word, titles in (line.split(": ") for line in (one, other)):
        assert titles.split(", ") == sorted(title for title in words if word in words[title])


def test_log_aggregation():
    slowest = log_aggregation.medians(log_aggregation.make_log()).nlargest(3)
    expected = [f"{page}: {time:.2f} ms" for page, time in slowest.items()]
    assert python("examples/log_aggregation.py", **FORKED)[-3:] == expected


def test_pagerank():
    links, ranks = pagerank.make_links(), np.full(pagerank.PAGES, 1 / pagerank.PAGES)
    for _ in range(pagerank.ITERATIONS):
        gained = np.bincount(links.target, ranks[links.source] * links.share, pagerank.PAGES)
        ranks = (1 - pagerank.DAMPING) / pagerank.PAGES + pagerank.DAMPING * gained
    lines = python("examples/pagerank.py", **FORKED)
    assert lines[-3] == f"page {ranks.argmax()}: {ranks.max():.6f}"
    plain, placed = (map(float, re.findall(r"\d+\.\d+", line)) for line in (lines[0], lines[-4]))
    assert all(2 * ours < theirs for ours, theirs in zip(placed, plain, strict=True))


def test_matrix_vector():
    assert float(python("examples/matrix_vector.py")[-1].split()[-1]) < 1e-9


def test_gradients():
    lines = python("examples/gradients.py")
    assert "planned 1 = 1.0000" in "".join(lines)
    assert [float(line.split()[-1]) < 1e-9 for line in lines[-4:]] == [True] * 4


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/benchmark_*.py")))
def test_a_benchmark_finds_what_it_imports(name):
    """Most take too long to be run here."""
    import_module(f"examples.{name}")


@needs_network
def test_the_sort_benchmark(tmp_path):
    chart = tmp_path / "chart.png"
    table = python(f"-m examples.benchmark_sort relay --size 4 --repeats 1 --chart {chart}")
    names = [row.split("|")[1].strip() for row in table[-5:]]
    assert names[:2] == ["Dask all-to-all", "Dask without the thin links"]
    assert names[2:] == ["unicast", "relay", "multicast"]
    assert chart.read_bytes().startswith(b"\x89PNG")
