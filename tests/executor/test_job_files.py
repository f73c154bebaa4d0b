"""A job file is run afresh for each job, with the modules that lie beside it."""

import decimal
import gc
import os
import shutil
import sys
import time
import warnings

import pytest

import executor
from design import InputError
from executor import RunFailed
from executor.jobs.base import Block
from executor.jobs.runner import JobRunner
from executor.jobs.shipping import Samples, find_job, pack
from tests.conftest import eventually
from tests.executor.data import K5

FIRST = "def reducer(key, values): return values[0]\n"


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder / "job.py"


def elsewhere(job):
    """The results for one line, on a worker that has none of the job's folder."""
    packed = pack(find_job(job), ())
    shutil.rmtree(job.parent)
    return results_of(packed)


def results_of(packed):
    runner = JobRunner("f1", packed)
    try:
        values = runner.map(Block("Ab\n", 1, frozenset([0])))
        return dict(runner.results([values[0]], 0))
    finally:
        runner.close()


@pytest.fixture
def run(client, tmp_path):
    (tmp_path / "in").write_text("Ab\n")
    return lambda job, **more: dict(
        executor.run(job, tmp_path / "in", client=client, **more).results
    )


def test_each_job_has_the_module_that_lies_beside_it_now(run, tmp_path):
    job = "import helpers\ndef mapper(line): yield 0, helpers.tidy(line)\n" + FIRST
    found = []
    for folder, method in [("a", "lower"), ("b", "upper"), ("a", "title")]:
        found += run(write(tmp_path / folder, job=job, helpers=f"tidy = str.{method}")).values()
    assert found == ["ab", "AB", "Ab"]
    assert "helpers" not in sys.modules


def test_a_threads_settings_reach_all_of_the_job_and_no_other(run, tmp_path):
    body = """
from decimal import Decimal
def mapper(line): yield 0, [str(Decimal(1) / 3)]
def combiner(key, values): return [*values[0], str(Decimal(2) / 3)]
def reducer(key, values): return [*values[0], str(Decimal(1) / 7)]
"""
    short = write(tmp_path / "a", job="import decimal\ndecimal.getcontext().prec = 2" + body)
    assert run(short, plan=K5) == {0: ["0.33", "0.67", "0.14"]}
    assert [len(text) for text in run(write(tmp_path / "b", job=body))[0]] == [30, 30, 30]
    assert decimal.getcontext().prec == 28


def test_what_a_set_up_does_to_the_process_ends_with_the_job(run, client, tmp_path):
    def settings():
        own = os.getcwd(), os.environ.get("TZ"), time.timezone, decimal.DefaultContext.prec
        return own, sys.getrecursionlimit(), "set-up" in str(warnings.filters)

    job = """
import decimal, os, sys, time, warnings
sys.setrecursionlimit(12345)
warnings.filterwarnings('error', 'set-up')
os.chdir(os.path.dirname(__file__))
os.environ["TZ"] = "ABC-5"
time.tzset()
decimal.DefaultContext.prec = 2
def mapper(line): yield time.localtime(0).tm_hour, str(decimal.Decimal(1) / 3)
"""
    before = settings(), client.run(settings)
    assert run(write(tmp_path, job=job + FIRST), plan=K5) == {5: "0.33"}
    eventually(lambda: (settings(), client.run(settings)) == before)


def test_results_may_be_of_the_jobs_own_classes(run, tmp_path):
    job = """
from __future__ import annotations
import dataclasses, functools
@dataclasses.dataclass
class Seen:
    text: str
    def twice(self): return 2 * self.text
@functools.cache
def double(text): return 2 * text
def mapper(line): yield 0, line
def reducer(key, values): return Seen(double(values[0]))
"""
    assert run(write(tmp_path, job=job))[0].twice() == "AbAbAbAb"


def test_a_module_that_the_process_has_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", os)
    job = "import helpers\ndef mapper(line): yield 0, helpers.sep\n" + FIRST
    assert elsewhere(write(tmp_path / "a", job=job, helpers="sep = 'mine'")) == {0: "mine"}
    assert sys.modules["helpers"] is os


def test_pickle_finds_a_jobs_modules_until_the_job_ends(tmp_path):
    job = "import pickle, shapes\n"
    job += "def mapper(line): yield 0, pickle.loads(pickle.dumps(shapes.Box())).sides\n" + FIRST
    assert elsewhere(write(tmp_path / "a", job=job, shapes="class Box: sides = 6")) == {0: 6}
    gc.collect()  # earlier tests' jobs
    assert "shapes" not in sys.modules


def test_packages_and_late_imports_travel(tmp_path):
    job = """
import importlib, os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
import far, tools.table
plugin = importlib.import_module("plug" + "in")
tools.table.WORDS.append("set up")
def mapper(line):
    import late
    from tools import inner
    yield 0, [far.NAME, plugin.NAME, late.NAME, *inner.words()]
"""
    files = {
        "lib/far": "NAME = 'far'",
        "plugin": "NAME = 'plugin'",
        "late": "NAME = 'late'",
        "tools/table": "WORDS = []",
        "tools/inner": "def words():\n    from .table import WORDS\n    return WORDS",
        "unrelated": "secret = 1",
    }
    path = write(tmp_path / "a", job=job + FIRST, **files)
    assert b"secret" not in pack(find_job(path), ())
    assert elsewhere(path) == {0: ["far", "plugin", "late", "set up"]}


def test_a_set_up_may_make_what_cannot_be_pickled(tmp_path):
    job = """
import sqlite3, threading
DATABASE = sqlite3.connect(":memory:")
OWN = threading.local()
OWN.factor = 7
def mapper(line): yield 0, DATABASE.execute("select 6").fetchone()[0] * OWN.factor
"""
    assert elsewhere(write(tmp_path / "a", job=job + FIRST)) == {0: 42}


def test_a_set_up_may_read_a_file_that_only_the_client_has(tmp_path):
    helpers = "with open(__file__[:-3] + '.txt') as file: TABLE = file.read()"
    job = """
import decimal, helpers
decimal.getcontext().prec = 2
def mapper(line): yield helpers.TABLE, str(decimal.Decimal(1) / 3)
"""
    path = write(tmp_path / "a", job=job + FIRST, helpers=helpers)
    path.with_name("helpers.txt").write_text("table")
    assert elsewhere(path) == {"table": "0.33"}


@pytest.mark.parametrize(
    "job",
    [
        "SALT = os.urandom(8)\ndef mapper(line): yield 0, SALT",
        "def mapper(line, salt=os.urandom(8)): yield 0, salt",
        "mapper = (lambda salt: lambda line: [(0, salt)])(os.urandom(8))",
        "class Own: salt = os.urandom(8)\ndef mapper(line): yield 0, Own.salt",
    ],
)
def test_what_the_set_up_draws_is_the_same_on_all_workers(job, tmp_path):
    packed = pack(find_job(write(tmp_path, job=f"import os\n{job}\n{FIRST}")), ())
    assert results_of(packed) == results_of(packed)


def test_a_set_up_that_can_be_neither_repeated_nor_pickled_is_refused(tmp_path):
    job = """
import os, sqlite3
DATABASE = sqlite3.connect(":memory:")
SALT = os.urandom(8)
def mapper(line): yield SALT, DATABASE.total_changes
"""
    with pytest.raises(InputError, match=r"SALT in .*job.py is not the same here as on the client"):
        elsewhere(write(tmp_path / "a", job=job + FIRST))


def test_a_block_job_that_cannot_be_pickled_is_prepared_on_the_worker(tmp_path):
    job = """
import executor
class Job(executor.BlockJob):
    stream = (n for n in ())
    def prepare(self, samples, functions):
        self.samples = samples
        return self
    def map(self, block): return {0: b"x"}
    def reduce(self, values): yield 0, self.samples
job = Job()
"""
    prepared = find_job(write(tmp_path, job=job)).prepared(Samples([1, 2], 1))
    assert results_of(pack(prepared, ())) == {0: [1, 2]}


def test_errors_show_the_source_on_any_machine(tmp_path):
    with pytest.raises(InputError, match=r"job.py, line 2: SystemExit: 3"):
        find_job(write(tmp_path / "a", job="import sys\nsys.exit(3)"))
    with pytest.raises(RunFailed, match=r"job.py\", line 1, in mapper\n.*1 / 0"):
        elsewhere(write(tmp_path / "b", job="def mapper(line): return 1 / 0\n" + FIRST))
