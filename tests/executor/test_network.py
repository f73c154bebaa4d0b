"""Real multicast, inside a closed network of namespaces, judged by the kernel's counters."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import pytest
from distributed import Security

import design
import executor
from design import catalogue
from examples.lab import bench
from examples.lab.data import check_sorted
from executor.lab.cluster import dask_cluster, environment
from executor.lab.network import closed_network, unavailable
from tests.executor import data, mischief

pytestmark = pytest.mark.skipif(bool(REASON := unavailable()), reason=REASON or "")
needs_nft = pytest.mark.skipif(bool(NO_NFT := unavailable("nft")), reason=NO_NFT or "")

PLAN = design.build(8, "1/2", r_star=2)
#: The same for the command line.
FLAGS = "--K 8 --lambda 0.5 --r-star 2 --fast w1,w2,w3,w4 --patience inf --transport multicast"
L = 1 / 6


@pytest.fixture(scope="module")
def lab():
    with closed_network(9) as network:
        network.share_medium("400mbit")
        with dask_cluster(8, network, forked=True) as cluster:
            yield cluster


@pytest.fixture(scope="module")
def large():
    with bench.random_records(120_000_000) as made:
        yield made


@pytest.fixture(scope="module")
def small():
    with bench.random_records(12_000_000) as made:
        yield made


class Ran(NamedTuple):
    report: dict
    #: By host, from the kernel's counters.
    sent: list[int]


def run_with_client(args, options, client):
    return executor.run(*args, client=client, patience=float("inf"), **options).to_json()


def call(cluster, *args, plan=PLAN, transport="multicast", **options):
    """Call `executor.run` inside the network, in a fork that has Dask imported already."""
    fast = [f"w{n + 1}" for n in range(len(plan.fast))]
    options = {"plan": plan, "fast": fast, "transport": transport, **options}
    before = cluster.network.sent()
    report = cluster.on_client(partial(run_with_client, args, options))
    return Ran(
        report, [now - then for now, then in zip(cluster.network.sent(), before, strict=True)]
    )


@pytest.fixture
def sort(lab, out):
    def sort(records, **options):
        ran = call(lab, "sort", records.folder, out, **options)
        check_sorted(out, records.checksum)
        shutil.rmtree(out)
        return ran

    return sort


def run(cluster, job, source, out, options):
    """Run the command inside the network."""
    where = ["--output", out, "--scheduler-file", cluster.scheduler_file, "--json"]
    command = [*cluster.python(), "-m", "executor", "run", job, source, *where, *options.split()]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def finished(ended):
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@contextmanager
def on_workers(cluster, change):
    cluster.on_client(methodcaller("run", change))
    yield
    cluster.on_client(methodcaller("run", mischief.restore))


def test_the_kernel_counts_little_more_than_the_load(sort, large):
    result = sort(large, link_rate="400mbit")
    assert result.report["transport"] == "multicast"
    assert L * large.size < result.report["wire_bytes"] < sum(result.sent) <= 1.10 * L * large.size
    assert max(result.sent[1:5]) < 0.05 * min(result.sent[5:])


BYTES_JOB = """
import numpy as np, executor

class Spread(executor.BlockJob):
    record_size = 100

    def map(self, block):
        random = np.random.default_rng(np.frombuffer(block.data[:8], np.uint32))
        return {{f: random.integers(0, 256, {size}, np.uint8) for f in range(block.functions)}}

    def combine(self, values):
        return sum(np.frombuffer(value, np.uint8) for value in values)

    def reduce(self, values):
        yield int(self.combine([value[:] for value in values]).sum())

job = Spread()
"""


@pytest.mark.parametrize(
    ("name", "size"),
    [("cascaded-4-2-2", 1_000_000), ("racks-6-3-2", 600_000), ("camr-6-2", 700_000)],
)
def test_the_kernel_counts_little_more_than_the_load_of_other_kinds(
    name, size, lab, small, tmp_path
):
    plan = catalogue.plan(name)
    job = tmp_path / "job.py"
    job.write_text(BYTES_JOB.format(size=size))
    report, sent = call(lab, job, small.folder, tmp_path / "a", plan=plan, rounds=1)
    assert report["transport"] == "multicast"
    assert 1 < sum(sent) / (plan.load * report["value_bytes"]) <= 1.10
    call(lab, job, small.folder, tmp_path / "b", plan=plan, rounds=1, transport="relay")
    assert data.joined(tmp_path / "a", "part-*") == data.joined(tmp_path / "b", "part-*")


def test_a_narrow_range_of_groups_is_shared(sort, small):
    report = sort(small, link_rate="400mbit", multicast_groups="239.1.2.2/31").report
    assert (report["transport"], report["repair_bytes"]) == ("multicast", 0)


def test_each_reducer_with_a_disk_of_its_own_writes_the_part(text):
    plan = catalogue.plan("cascaded-4-2-2")
    with (
        closed_network(5) as network,
        dask_cluster(4, network, private_disks=True, forked=True) as cluster,
    ):
        call(cluster, "wordcount", text, cluster.input / "out", plan=plan, transport="unicast")
        parts = {}
        for number, server in enumerate(plan.servers, 1):
            own = {path.name: path.read_text() for path in (cluster.disk(number) / "out").iterdir()}
            assert own.keys() == {"_SUCCESS", *(f"part-{f:05}" for f in server.reduces)}
            assert all(parts.setdefault(name, content) == content for name, content in own.items())
    del parts["_SUCCESS"]
    counts = (line.split("\t") for line in "".join(parts.values()).split("\n")[:-1])
    assert {word: int(count) for word, count in counts} == data.word_counts(text)


def test_feedback_finds_a_rate_that_loses_little(sort, large):
    result = sort(large)
    assert sum(result.sent) <= 1.2 * L * large.size


def test_relay_spares_the_slow_servers(sort, large):
    result = sort(large, transport="relay")
    assert L * large.size < sum(result.sent[5:]) <= 1.15 * L * large.size


@needs_nft
def test_two_percent_loss_costs_little(lab, sort, large):
    # Single datagrams, or the kernel would drop them forty at a time and the count would swing.
    with on_workers(lab, mischief.portable), lab.network.impaired("numgen random mod 100 < 2 drop"):
        result = sort(large, link_rate="100mbit")
    assert result.report["repair_bytes"] > 0.03 * L * large.size
    assert result.report["wire_bytes"] <= 1.2 * L * large.size


@needs_nft
@pytest.mark.parametrize("link_rate", ["400mbit", None], ids=["paced", "feedback"])
def test_twenty_percent_loss_changes_no_output(link_rate, lab, sort, small):
    with lab.network.impaired("numgen random mod 100 < 20 drop"):
        report = sort(small, link_rate=link_rate).report
    assert report["transport"] == "multicast"
    assert report["repair_bytes"]


def test_bad_datagrams_change_no_output(lab, sort, small):
    with on_workers(lab, mischief.garble):
        assert sort(small, link_rate="400mbit").report["repair_bytes"]


@needs_nft
def test_blocked_multicast_is_finished_by_unicast(lab, text, out):
    with lab.network.impaired("drop"):
        ended = run(lab, "wordcount", text, out, FLAGS)
    assert "multicast does not get through" in ended.stderr
    assert finished(ended)["transport"] == "unicast"
    assert data.read_counts(out, 4) == data.word_counts(text)


def test_two_jobs_at_once(lab, large, text, out):
    peers = "--K 8 --scheme conventional --r 2 --transport multicast --rounds 5 --patience inf"
    with ThreadPoolExecutor() as pool:
        sorting = pool.submit(bench.sort, lab, large, f"{FLAGS} --link-rate 100mbit")
        counting = finished(run(lab, "wordcount", text, out, peers))
    assert data.read_counts(out, 8) == data.word_counts(text)
    assert counting["transport"] == sorting.result().report["transport"] == "multicast"
    assert counting["lost"] == sorting.result().report["lost"] == []


def test_a_sender_killed_while_it_multicasts(lab, large):
    before = lab.network.sent()[8]

    def kill_midway():
        if 8 in lab.processes and lab.network.sent()[8] > before + 1_500_000:
            lab.signal(8, signal.SIGKILL)
            lab.stop(8)

    report = bench.sort(lab, large, f"{FLAGS} --link-rate 100mbit", kill_midway).report
    assert (report["lost"], report["transport"]) == (["s4"], "multicast")
    lab.start_workers([8])


@pytest.mark.parametrize("tls", [False, True])
def test_payloads_are_encrypted_with_and_without_tls(tls, tmp_path, out):
    (tmp_path / "in").write_text("confidential\n" * 100)
    security, options = Security.temporary(), []
    for flag, content in (
        ("ca-file", security.tls_ca_file),
        ("cert", security.tls_client_cert),
        ("key", security.tls_client_key),
    ):
        (tmp_path / flag).write_text(content)
        options += [f"--tls-{flag}", str(tmp_path / flag)] * tls
    recording = ["--no-nanny", "--preload", "tests.executor.mischief"]
    with (
        closed_network(3) as network,
        dask_cluster(2, network, recording, options + ["--protocol", "tls"] * tls) as cluster,
    ):
        plain = f"--lambda 0.5 --r-star 0 --transport multicast {' '.join(options)}"
        assert finished(run(cluster, "wordcount", tmp_path / "in", out, plain))["repair_bytes"] == 0
        assert b"confidential" not in (cluster.folder / "wire").read_bytes()
    assert data.read_counts(out, 1) == {"confidential": 100}


def test_multicast_on_a_local_cluster(text, out):
    with closed_network(1) as network:
        command = f"-m executor run wordcount {text} --output {out} --K 3 --lambda 2/3 --json"
        ended = subprocess.run(
            [*network.prefix(0), sys.executable, *command.split(), "--transport", "multicast"],
            env=environment(),
            capture_output=True,
            text=True,
        )
    assert finished(ended)["transport"] == "multicast"
    assert data.read_counts(out, 2) == data.word_counts(text)


@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
def test_each_worker_holds_only_its_own_files(command, tmp_path, out):
    """Each worker sees its own copy of the folder, mounted over the real one."""
    plan = "--K 3 --lambda 2/3 --r-star 1"
    with (
        closed_network(4) as network,
        dask_cluster(3, network, private_disks=True, forked=True) as cluster,
    ):
        source = cluster.input / "données 1"
        source.mkdir()
        for number in range(10):
            (source / f"{number}.txt").write_text(f"word{number} shared\n")
        expected = data.word_counts(source)
        for number, server in enumerate(["f1", "f2", "s1"], 1):
            listed = command("files wordcount", source, plan, "--server", server).out
            rsync = ["rsync", "-a", "--files-from=-", "/", tmp_path / server]
            subprocess.run(rsync, input=listed, text=True, check=True)
            shutil.move(f"{tmp_path / server}{source}", cluster.disk(number))
        assert len(list(cluster.disk(1).rglob("*.txt"))) == 5
        for path in source.iterdir():  # the client holds none
            path.unlink()

        finished(run(cluster, "wordcount", source, out, f"{plan} --fast w1,w2"))
        assert data.read_counts(out, 2) == expected
        swapped = run(cluster, "wordcount", source, tmp_path / "a", f"{plan} --fast w2,w1")
        assert swapped.returncode == 2
        assert f"worker w2 (f1) cannot read {source}" in swapped.stderr
        min(cluster.disk(1).rglob("*.txt")).write_text("wordX shared\n")
        differing = run(cluster, "wordcount", source, tmp_path / "b", f"{plan} --fast w1,w2")
        assert differing.returncode == 1
        for part in ("batch 0", "worker w1", "worker w3", "copies of its input differ"):
            assert part in differing.stderr
