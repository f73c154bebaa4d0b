"""Output on real workers."""

import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import design
import executor
from design import InputError
from executor import RunFailed
from tests.executor.planning.test_cluster import paused

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

#: Each process reads this path as a folder of its own.
PRIVATE = "/proc/self/cwd/out"
THREE, TWO = design.build(5, 0.6, r_star=2), design.build(3, 2 / 3, r_star=1)
WORDS = [f"w{number}" for number in range(30)]


@pytest.fixture
def run(client, tmp_path):
    """Run a job whose every result is its label."""
    (tmp_path / "in").write_text("\n".join(WORDS))

    def run(label, output, plan=THREE, inputs=tmp_path / "in", **options):
        job = executor.MapReduce(lambda line: [(line, 0)], lambda key, values: label)
        options = {"overwrite": True, "patience": float("inf"), **options}
        return executor.run(job, inputs, output, plan=plan, client=client, **options)

    return run


@pytest.fixture
def disks(client, tmp_path):
    """Give each worker a working folder of its own."""

    def move(dask_worker):
        before = os.getcwd()
        (tmp_path / dask_worker.name).mkdir()
        os.chdir(tmp_path / dask_worker.name)
        return before

    before = client.run(move)
    yield lambda: list(tmp_path.glob("w*/out"))
    client.run(lambda dask_worker: os.chdir(before[dask_worker.address]))


@pytest.fixture
def at_the_first_new_part(client, tmp_path):
    """Have the worker that is first to publish a part call a function just after."""

    def hook(act):
        replace = os.replace

        def hooked(source, target):
            replace(source, target)
            if Path(target).match("out/part-*") and not (tmp_path / "acted").exists():
                os.close(os.open(tmp_path / "acted", os.O_CREAT))
                act()

        hooked.original, os.replace = replace, hooked

    yield lambda act: client.run(hook, act)
    client.run(lambda: setattr(os, "replace", getattr(os.replace, "original", os.replace)))


def check_whole(folders, label):
    lines = []
    for folder in folders:
        names = sorted(os.listdir(folder))
        assert not names or (names[0] == "_SUCCESS" and names[1].startswith("part-"))
        lines += (line for name in names[1:] for line in (folder / name).read_text().splitlines())
    assert sorted(lines) == sorted(f'["{word}", "{label}"]' for word in WORDS)


def test_a_worker_outside_the_plan_loses_its_old_output(run, disks):
    run("old", PRIVATE, fast="w1,w4,w5")
    with pytest.raises(InputError, match="is not empty"):
        run("new", PRIVATE, TWO, fast="w2,w3", overwrite=False)
    run("new", PRIVATE, TWO, fast="w1,w2")
    check_whole(disks(), "new")
    assert {folder.parent.name for folder in disks()} == {"w1", "w2", "w4", "w5"}


def test_a_paused_worker_loses_its_old_output(run, disks, client):
    run("old", PRIVATE, fast="w1,w4,w5")
    with paused(client, "w5"):
        run("new", PRIVATE, TWO, fast="w1,w2")
    check_whole(disks(), "new")


def test_ctrl_c_amid_the_parts_leaves_the_new_output(run, disks, at_the_first_new_part):
    run("old", PRIVATE)
    client_process = os.getpid()
    at_the_first_new_part(lambda: (os.kill(client_process, signal.SIGINT), time.sleep(0.3)))
    # A suite that a script starts in the background inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run("new", PRIVATE)
    finally:
        signal.signal(signal.SIGINT, before)
    check_whole(disks(), "new")


def test_a_worker_killed_amid_the_parts(run, out, at_the_first_new_part):
    run("old", out)
    at_the_first_new_part(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert len(run("new", out).lost) == 1
    check_whole([out], "new")


def test_overlapping_jobs_leave_one_output(run, out):
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, "ab", [out, out], [THREE, TWO]))
    check_whole([out], "a" if (out / "part-00002").exists() else "b")


def test_a_full_disk_is_one_line_and_changes_nothing(run, out, client):
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    run("old", out)
    client.run(limit, 1 << 20)
    try:
        with pytest.raises(RunFailed, match=rf"^.*w\d.*: cannot write to {out}: File too large$"):
            run("long" * 100_000, out)
    finally:
        client.run(limit, resource.RLIM_INFINITY)
    check_whole([out], "old")


@pytest.mark.parametrize(
    "name", ["file://{}/out", "{}/link", "{}/mirror", "simplecache::file://{}/out"]
)
def test_an_input_is_never_replaced(name, run, out, tmp_path):
    out.mkdir()
    (out / "part-00000").write_text("ant\n")
    (tmp_path / "link").symlink_to("out/part-00000")
    (tmp_path / "mirror").symlink_to("out")
    with pytest.raises(InputError, match="is an input"):
        run("new", out, inputs=name.format(tmp_path))


def test_an_input_that_only_the_workers_have_is_never_replaced(run, disks, tmp_path):
    for number in range(1, 6):
        (tmp_path / f"w{number}/out").mkdir()
        (tmp_path / f"w{number}/out/part-00007").write_text("ant\n")
    with pytest.raises(InputError, match="is an input"):
        run("new", PRIVATE, inputs=PRIVATE)
