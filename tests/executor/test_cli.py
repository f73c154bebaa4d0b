"""The command line, as users meet it."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from executor.lab.cluster import environment
from tests.conftest import eventually
from tests.executor import data

K5_FILE = Path(__file__).parents[1] / "cases" / "k5.plan.json"
PLAN = "--K 5 --lambda 0.6 --r-star 2"
WAITING_JOB = """
import pathlib, time

def mapper(line):
    pathlib.Path({started!r}).touch()
    while not pathlib.Path({released!r}).exists():
        time.sleep(0.02)
    yield 0, 0

def reducer(key, values):
    return 0
"""


@pytest.fixture
def remote(cluster, client):
    return f"--scheduler {cluster.address} --fast {data.FAST}"


@contextmanager
def start(*words, **streams):
    command = [sys.executable, "-m", "executor", *map(str, words)]
    with subprocess.Popen(
        command, env=environment(TERM="xterm"), start_new_session=True, **streams
    ) as process:
        try:
            yield process
            process.wait(30)
        finally:
            process.kill()


def test_a_local_cluster_with_progress_on_a_terminal(text, out):
    terminal, its_end = pty.openpty()
    options = ["--output", out, "--plan", K5_FILE, "--json"]
    with start("run", "wordcount", text, *options, stdout=subprocess.PIPE, stderr=its_end) as job:
        os.close(its_end)
        shown = b""
        with suppress(OSError), open(terminal, "rb", buffering=0) as screen:
            while more := screen.read(4096):
                shown += more
        report = json.loads(job.stdout.read())
    assert job.returncode == 0
    assert data.read_counts(out) == data.word_counts(text)
    assert (report["L_planned"], report["lost"]) == ("1/9", [])
    assert report["wire_bytes"] > report["message_bytes"] > report["padding_bytes"] > 0
    assert {"prove", "map", "shuffle", "reduce", "total"} <= report["seconds"].keys()
    assert all(phase in shown for phase in (b"prove", b"map", b"send", b"decode", b"reduce"))


@pytest.mark.parametrize(
    ("local", "number"), [(True, signal.SIGINT), (False, signal.SIGINT), (False, signal.SIGKILL)]
)
def test_an_interrupted_job_leaves_nothing(local, number, remote, text, out, tmp_path):
    started, released = tmp_path / "started", tmp_path / "released"
    job = tmp_path / "job.py"
    job.write_text(WAITING_JOB.format(started=str(started), released=str(released)))
    where = "--K 2 --lambda 0.5" if local else f"{PLAN} {remote}"
    with start("run", job, text, "--output", out, *where.split(), stderr=subprocess.PIPE) as client:
        eventually(started.exists, seconds=60)
        children = psutil.Process(client.pid).children(recursive=True)
        os.killpg(client.pid, number)  # as a terminal does
        errors = client.stderr.read().decode()
    released.touch()
    assert "Traceback" not in errors
    assert client.returncode == (130 if number == signal.SIGINT else -number)
    eventually(lambda: not any(map(alive, children)))
    eventually(lambda: not out.exists() or (number == signal.SIGKILL and not any(out.iterdir())))


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_job_file_and_its_own_modules_need_not_be_on_the_cluster(command, remote, tmp_path, out):
    (tmp_path / "my_helper.py").write_text("def first(line):\n    return line[:1] or None\n")
    (tmp_path / "job.py").write_text(
        "import my_helper\nprint('loaded')\n"
        "def mapper(line):\n    yield (my_helper.first(line), b'\\xff'), line\n"
        "def reducer(key, values):\n    return values\n"
    )
    (tmp_path / "in").write_bytes("été\r\n\r\népée".encode("cp1252"))
    options = f"{PLAN} {remote} --encoding cp1252 --json --output"
    command("run", tmp_path / "job.py", tmp_path / "in", options, out).json()
    rows = [json.loads(row) for row in data.read_output(out).splitlines()]
    assert sorted(rows, key=str) == [[["é", "ff"], ["été", "épée"]], [[None, "ff"], [""]]]


def test_cached_functions_and_plain_folders_travel(command, remote, tmp_path, out):
    (tmp_path / "my_tools").mkdir()
    (tmp_path / "my_tools" / "series.py").write_text(
        "from functools import cache\n"
        "@cache\ndef fibonacci(n):\n"
        "    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)\n"
    )
    (tmp_path / "job.py").write_text(
        "from functools import lru_cache\nfrom my_tools.series import fibonacci\n"
        "@lru_cache(2)\ndef mapper(line):\n    return [(line, fibonacci(int(line)))]\n"
        "def reducer(key, values):\n    return values\n"
    )
    (tmp_path / "in").write_text("80\n")
    command(
        "run", tmp_path / "job.py", tmp_path / "in", PLAN, remote, "--json --output", out
    ).json()
    assert json.loads(data.read_output(out)) == ["80", [23416728348467685]]


def test_a_script_that_starts_a_local_cluster_runs_once(text, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, design, executor\nprint('began')\n"
        "report = executor.run('wordcount', sys.argv[1], plan=design.build(2, 0.5))\n"
        "print(len(report.results))\n"
    )
    printed = subprocess.check_output([sys.executable, script, text], env=environment(), text=True)
    assert printed.split() == ["began", str(len(data.word_counts(text)))]


def test_a_scheduler_file_and_the_clusters_size(command, cluster, client, records, out):
    ended = command(
        "run sort",
        records,
        "--output",
        out,
        "--scheduler-file",
        cluster.scheduler_file,
        "--lambda 60%",
    )
    assert ended.status == 0
    assert "planned 1/9" in ended.out
    assert data.read_output(out) == data.sorted_records(data.joined(records))


def test_a_refuted_plan_exits_with_1(command, text, out, tmp_path):
    plan = json.loads(K5_FILE.read_text())
    (tmp_path / "plan").write_text(json.dumps({**plan, "messages": plan["messages"][1:]}))
    ended = command("run wordcount", text, "--output", out, "--plan", tmp_path / "plan")
    assert (ended.status, ended.out, out.exists()) == (1, "", False)
    assert "refuted" in ended.err


def test_an_undecided_plan_exits_with_3(command, remote, text, out):
    ended = command("run wordcount", text, "--output", out, PLAN, remote, "--proof-timeout 1e-9")
    assert (ended.status, out.exists()) == (3, False)
    assert "--proof-timeout gives the prover longer" in ended.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("wordcount *.missing", "*.missing"),
        ("sort text", "text/inspect.txt has"),
        ("wordcount latin.txt {remote}", "latin.txt is not utf-8"),
        ("wordcount text --encoding klingon", "klingon"),
        ("grep text", "job must be sort, wordcount"),
        ("missing.py text", "missing.py does not exist"),
        ("empty.py text", "must define mapper(line)"),
        ("broken.py text", "broken.py, line 2: NameError"),
        ("wordcount text --link-rate 100", "such as 100mbit"),
        ("wordcount text --link-rate 100mbps", "ambiguous"),
        ("wordcount text --patience 0", "patience must be at least 1"),
        ("wordcount text --scheduler-file missing.json", "missing.json does not exist"),
        ("wordcount text --scheduler-file latin.txt", "cannot connect"),
        ("wordcount text --scheduler latin.txt", "give it as --scheduler-file"),
        ("wordcount text --scheduler 127.0.0.1", "missing port"),
        ("wordcount text --output latin.txt", "cannot use"),
        ("wordcount text --output text", "is not empty"),
    ],
)
def test_a_mistake_exits_with_2(words, message, command, text, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("latin.txt").write_bytes(b"caf\xe9\n")
    Path("empty.py").touch()
    Path("broken.py").write_text("\nundefined\n")
    if "{remote}" in words:
        words = words.format(remote=request.getfixturevalue("remote"))
    ended = command("run --output out", PLAN, words)
    assert (ended.status, ended.out, Path("out").exists()) == (2, "", False)
    assert message in ended.err


def test_what_a_job_prints_is_not_in_the_result(tmp_path, out):
    (tmp_path / "in.txt").write_text("a\n")
    (tmp_path / "job.py").write_text(
        "import os\n"
        "os.write(1, b'loading\\n')\n"
        "def mapper(line):\n"
        "    print('mapping', flush=True)\n"
        "    yield line, 1\n"
        "def reducer(key, values):\n"
        "    return sum(values)\n"
    )
    words = ["run", tmp_path / "job.py", tmp_path / "in.txt", "--output", out, "--json"]
    words += ["--K", "2", "--lambda", "0.5"]
    done = subprocess.run(
        [sys.executable, "-m", "executor", *words], capture_output=True, text=True
    )
    assert json.loads(done.stdout)["lost"] == []
    assert "loading" in done.stderr
    assert "mapping" in done.stderr
