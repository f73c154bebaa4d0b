"""Workers with private disks: on Linux, /proc/self/cwd is another folder for each."""

import os
import signal
import sys
import threading

import pytest

from design import InputError
from executor import RunFailed
from executor.connect import on_loop
from executor.planning.copies import locate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

DATA = "/proc/self/cwd/data"
WORKERS = ("w1", "w2", "w3", "w4", "w5")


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
