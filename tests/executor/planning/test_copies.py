"""Workers with private disks: on Linux, /proc/self/cwd is another folder for each."""

import os
import signal
import sys
import threading

import pytest

import design
import executor
from design import InputError
from executor import RunFailed
from executor.connect import on_loop
from executor.files.client import cutting
from executor.planning.survey import locate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

DATA = "/proc/self/cwd/data"
WORKERS = ("w1", "w2", "w3", "w4", "w5")
PAIR = {"plan": design.build(2, 1, r=1, scheme="conventional"), "fast": "w1,w2"}


@pytest.fixture
def put(client, tmp_path, monkeypatch):
    """Write a file on the disks of these workers, or of the client."""
    for name in ("client", *WORKERS):
        (tmp_path / name / "data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "client")
    before = client.run(os.getcwd)
    client.run(lambda dask_worker: os.chdir(tmp_path / dask_worker.name))

    def put(name, text, *holders):
        for holder in holders:
            (tmp_path / holder / "data" / name).write_text(text)

    yield put
    client.run(lambda dask_worker: os.chdir(before[dask_worker.address]))


@pytest.fixture
def stall(cluster):
    timers = []

    def stall(number, seconds):
        cluster.signal(number, signal.SIGSTOP)
        timers.append(threading.Timer(seconds, cluster.signal, (number, signal.SIGCONT)))
        timers[-1].start()

    yield stall
    for timer in timers:
        timer.cancel()
        cluster.signal(*timer.args)


def holders(client, *names):
    found = on_loop(client, locate(client, [f"{DATA}/{name}" for name in names], 30))
    return [(file.size, [worker.name for worker in file.holders]) for file in found.files.values()]


def test_each_file_is_found_where_it_lies(client, put):
    put("a[1]", "ant\n", "client", "w1", "w3")
    put("a1", "other\n", "w2")
    put("b", "b\n", "client")
    assert holders(client, "a[1]", "b") == [(4, ["w1", "w3"]), (2, [])]
    with pytest.raises(InputError, match=r"neither the client nor any worker has .*/c"):
        holders(client, "c")


@pytest.mark.parametrize(
    ("text", "holder", "message"),
    [
        ("ant\nbee\n", "client", "a has 8 bytes on the client, 4 bytes on worker w1"),
        ("bee\n", "client", "different content on the client and worker w1"),
        ("bee\n", "w2", "different content on worker w1 and worker w2"),
    ],
)
def test_copies_that_differ_are_refused(text, holder, message, client, put):
    put("a", "ant\n", "w1", holder)
    assert holders(client, "a")[0][0] == 4
    put("new", text, holder)
    os.replace(f"../{holder}/data/new", f"../{holder}/data/a")
    with pytest.raises(RunFailed, match=message):
        holders(client, "a")


def test_one_file_that_all_see_is_not_read(client, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 40)
    found = on_loop(client, locate(client, [str(tmp_path / "huge")], 30))
    assert [len(file.holders) for file in found.files.values()] == [5]


def count(client, **options):
    return dict(executor.run("wordcount", DATA, client=client, **options).results)


@pytest.mark.parametrize("options", [{}, PAIR], ids=["chosen", "given"])
def test_a_job_refuses_a_cut_copy_and_copies_that_differ(options, client, put, monkeypatch):
    monkeypatch.setattr(cutting, "MOST_COMPARED", 0)
    put("a", "ant\n" * 5000, "client")
    put("a", "ant\n" * 20, "w1", "w2")
    with pytest.raises(RunFailed, match="a has 20000 bytes on the client, 80 bytes on worker w1"):
        count(client, **options)
    put("a", "ant\n" * 5000, "w1")
    put("a", "bee\n" * 5000, "w2")
    with pytest.raises(RunFailed, match=r"different content on worker w\d and worker w\d"):
        count(client, **options)


def test_a_file_that_only_a_worker_outside_the_plan_has_is_not_left_out(client, put):
    put("jan", "jan\n", "w1", "w2")
    assert count(client, **PAIR) == {"jan": 1}
    put("feb", "feb\n", "w5")
    with pytest.raises(InputError, match="feb is only on worker w5"):
        count(client, **PAIR)


def test_a_stalled_worker_is_waited_for(client, put, stall):
    put("jan", "jan\n", *WORKERS)
    put("feb", "feb\n", "w5")
    assert count(client) == {"jan": 1, "feb": 1}
    stall(5, seconds=2)
    assert count(client) == {"jan": 1, "feb": 1}
