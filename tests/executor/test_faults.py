"""Kill, freeze and slow down real workers. The `client` fixture checks that nothing is left."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import permutations

import pytest
from distributed import Client, SchedulerPlugin, get_worker

import design
import executor
from design import Batch, Message, Plan, Server, Term, catalogue
from design.errors import log
from executor import RunFailed
from executor.files.client import cutting, recovery, state, supervisor
from executor.jobs.sort import Sort
from executor.lab.cluster import dask_cluster, environment
from tests.executor import data
from tests.executor.data import FAST, K5, joined, read_output, sorted_records

WORKER = {"f1": 1, "f2": 2, "f3": 3, "s1": 4, "s2": 5}
ROUNDS = 8


class Strike(SchedulerPlugin):
    """Signal our worker processes when a phase reaches the middle round."""

    name = "strike"

    def __init__(self, phase, pids, number, round=ROUNDS // 2):
        self.phase, self.pids, self.number, self.round = phase, pids, number, round

    def transition(self, key, start, finish, *args, **kwargs):
        due = self.phase == "reduce" or key[-2] == self.round
        if finish == "processing" and key[0].startswith(f"coded-{self.phase}-") and due:
            while self.pids:
                os.kill(self.pids.pop(), self.number)


@pytest.fixture(scope="module")
def cluster():
    """Forks, so that the dead are soon replaced."""
    with dask_cluster(5, forked=True) as started:
        yield started


@pytest.fixture
def strike(cluster, client):
    def strike(phase, servers, number, round=ROUNDS // 2):
        pids = [cluster.worker(WORKER[server]).pid for server in servers]
        client.register_plugin(Strike(phase, pids, number, round))

    yield strike
    client.unregister_scheduler_plugin("strike")


@contextmanager
def on_notice(pattern, action):
    """Call the action at each notice that matches. Gives the list of those notices."""
    heard = []

    def hear(record):
        if re.search(pattern, record.getMessage()):
            heard.append(record.getMessage())
            action()

    log.addFilter(hear)
    try:
        yield heard
    finally:
        log.removeFilter(hear)


@pytest.fixture
def sort(client, records, out):
    def sort(job="sort", **options):
        report = executor.run(
            job, records, out, plan=K5, client=client, fast=FAST, rounds=ROUNDS, **options
        )
        assert read_output(out) == sorted_records(joined(records))
        return report

    return sort


@pytest.mark.parametrize("phase", ["map", "decode", "reduce"])
@pytest.mark.parametrize("server", ["s1", "f2"])
def test_a_killed_server(server, phase, strike, sort):
    strike(phase, [server], signal.SIGKILL)
    report = sort(transport="relay" if phase == "map" else "unicast", patience=float("inf"))
    assert report.lost == [server]
    if server == "s1" and phase != "reduce":
        assert report.to_json()["losses"][0]["L_recovery"] == "5/36"
        assert "s1 (worker w4)" in repr(report)


@pytest.mark.parametrize("server", ["s1", "f2"])
def test_a_server_killed_in_the_second_wave(server, strike, sort, monkeypatch):
    """The first wave's reduces outlast the attempt, and leave their parts open."""
    monkeypatch.setattr(cutting, "SMALLEST_VALUE", 0)  # so that a small sort has two waves
    strike("decode", [server], signal.SIGKILL, round=ROUNDS)
    assert sort().lost == [server]


def test_two_killed_at_once(strike, sort):
    strike("decode", ["s2", "f1"], signal.SIGKILL)
    assert sorted(sort().lost) == ["f1", "s2"]


@pytest.mark.parametrize(("server", "phase"), [("f3", "map"), ("f1", "reduce")])
def test_a_frozen_fast_server(server, phase, strike, sort):
    strike(phase, [server], signal.SIGSTOP)
    assert sort().lost == [server]


def test_a_server_that_first_answers_after_it_was_given_up(
    cluster, client, records, out, monkeypatch
):
    """w3 is frozen from the start. It is needed once w1 is dead, and then replaced by w4."""
    monkeypatch.setattr(supervisor, "HEARTBEATS", 1)
    servers = [Server("w1", "fast"), Server("w2", "fast", (0,))]
    servers += [Server("w3", "slow"), Server("w4", "slow")]
    batch = Batch(Fraction(1), ("w1", "w3", "w4"))
    plan = Plan(tuple(servers), (batch,), (Message("w3", ("w2",), (Term(0, 0),)),))
    cluster.signal(3, signal.SIGSTOP)
    client.register_plugin(Strike("map", [cluster.worker(1).pid], signal.SIGKILL, round=0))
    with on_notice("worker w3 .*recovery plan", partial(cluster.signal, 3, signal.SIGCONT)):
        report = executor.run("sort", records, out, plan=plan, client=client, rounds=ROUNDS)
    client.unregister_scheduler_plugin("strike")
    assert report.lost == ["w1", "w3"]
    assert read_output(out, 1) == sorted_records(joined(records))


def test_a_frozen_server_that_cannot_be_spared_is_waited_for(
    cluster, client, records, out, monkeypatch
):
    monkeypatch.setattr(supervisor, "HEARTBEATS", 1)
    plan = design.build(5, "3/5", r_star=0)
    cluster.signal(4, signal.SIGSTOP)
    wake = partial(cluster.signal, 4, signal.SIGCONT)
    with on_notice(r"worker w4 \(s1\) is late; waiting, because", wake) as heard:
        report = executor.run("sort", records, out, plan=plan, client=client, fast=FAST)
    assert len(heard) == 1
    assert "s1" not in report.lost
    assert read_output(out) == sorted_records(joined(records))


class Dawdling(Sort):
    """Two workers map nothing until a file appears."""

    def map(self, block):
        while get_worker().name in ("w4", "w5") and not self.go_on.exists():
            time.sleep(0.01)
        return super().map(block)

    def reduce(self, values):
        yield get_worker().name


def test_a_stragglers_function_does_not_go_to_another_straggler(client, records, tmp_path):
    job = Dawdling()
    job.go_on = tmp_path / "go on"
    plan = design.build(5, r=3, scheme="conventional")
    with on_notice("recovery plan", job.go_on.touch):
        report = executor.run(job, records, plan=plan, client=client, fast="w1,w2,w3,w4,w5")
    assert {"f4", "f5"}.issuperset(report.lost)
    assert report.lost
    assert report.results.count("w4") + report.results.count("w5") <= 1


@pytest.mark.parametrize("can_cut", [False, True])
@pytest.mark.parametrize("K", [5, 6])
def test_stragglers_inherit_nothing_while_another_heir_is_left(K, can_cut):
    plan = design.build(K, r=3, scheme="conventional")
    base = recovery.BasePlan(plan, list(range(K)))
    for lost, straggler in permutations(plan.fast, 2):
        _, after = recovery.without(base, [lost], (), can_cut, {straggler})
        assert [len(s.reduces) for s in after.servers if s.name == straggler] == [1]
    _, after = recovery.without(base, plan.fast[:1], (), can_cut, plan.fast)
    assert after.fast == plan.fast[1:]


def crashing(where, line):
    def meet(function, text):
        if function == where and text.strip() == line:
            os._exit(1)
        return 1

    return executor.MapReduce(
        lambda text: [(text, meet("mapper", text))],
        lambda key, _: meet("reducer", key),
        lambda key, _: meet("combiner", key),
    )


@pytest.mark.parametrize(
    ("where", "line", "width", "plan", "named"),
    [
        ("mapper", "17 50", 0, None, r"mapping \S*log-17.txt"),
        ("mapper", "17 50", 0, K5, r"mapping \S*log-17.txt"),
        ("mapper", "0 0", 600, None, r"\w+ing \S*log-00.txt"),  # the planner's trial meets it
        ("combiner", "17 50", 0, None, r"mapping \S*log-"),
        ("reducer", "17 50", 0, None, r"reducing function \d"),
    ],
)
def test_a_job_that_crashes_is_named_and_some_workers_live(
    where, line, width, plan, named, client, tmp_path
):
    for number in range(40):
        lines = [f"{number} {n}".ljust(width) + "\n" for n in range(100)]
        (tmp_path / f"log-{number:02}.txt").write_text("".join(lines))
    options = {"plan": plan, "fast": FAST} if plan else {}
    with pytest.raises(RunFailed, match=f"while {named}"):
        executor.run(crashing(where, line), tmp_path, client=client, **options)
    assert len(client.nthreads()) >= (2 if plan else 3)


def test_a_failed_job_stops_mapping(client, tmp_path):
    (tmp_path / "in").write_text("line\n" * 6000)

    def mapper(line):
        time.sleep(0.2)
        yield line, 1 / 0 if get_worker().name == "w1" else 1

    job = executor.MapReduce(mapper, max)
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        executor.run(job, tmp_path / "in", plan=K5, client=client, fast=FAST)
    for name in client.nthreads():  # a block would take 200 s
        assert client.submit(abs, -1, workers=[name], pure=False).result(timeout=10) == 1


@pytest.mark.parametrize("killed", [[], ["f2"]])
def test_replicas_that_differ_in_order_count_once(killed, client, strike, tmp_path):
    (tmp_path / "in").write_text("".join(f"{n}\n" for n in range(240)))

    def mapper(line):
        turn = int(get_worker().name[1])
        for key in range(12):
            for n in range(turn, turn + 5):
                yield key, (int(line), n % 5)

    strike("reduce", killed, signal.SIGKILL)
    job = executor.MapReduce(mapper, lambda key, values: list(values))
    report = executor.run(job, tmp_path / "in", plan=K5, client=client, fast=FAST, rounds=2)
    results = [values for _, values in report.results]
    assert sorted(results[0]) == [(line, n) for line in range(240) for n in range(5)]
    assert results == [results[0]] * 12  # every key has each line in the order of one replica
    assert report.lost == killed
    assert report.to_json()["one_replica"]


def test_past_what_the_plan_tolerates(strike, sort, out):
    strike("decode", K5.batches[0].mappers, signal.SIGKILL)
    with pytest.raises(RunFailed, match=r"cannot go on: without .*batch 0 has no holder"):
        sort()
    assert not out.exists()


def test_freezing_past_what_the_plan_tolerates_does_not_hang(strike, sort, out, monkeypatch):
    monkeypatch.setattr(state, "BRIEF_WAIT", 0.2)  # for the frozen ones, when the run closes
    strike("decode", K5.batches[0].mappers, signal.SIGSTOP)
    with pytest.raises(RunFailed, match=r"was silent .* cannot go on"):
        sort(dead_after=2)
    assert not out.exists()


def test_a_lost_scheduler_ends_the_job(text, out):
    with (
        dask_cluster(2, worker_options=["--no-nanny"]) as own,
        Client(own.address, set_as_default=False, timeout=2) as client,
    ):
        scheduler = own.processes[0].pid
        job = executor.MapReduce(lambda line: os.kill(scheduler, signal.SIGKILL), max)
        with pytest.raises(RunFailed, match="scheduler"):
            executor.run(job, text, out, client=client, dead_after=2)
    assert not out.exists()


def test_a_lost_reducers_function_is_shared_and_written_as_one_part(strike, sort):
    strike("decode", ["f1"], signal.SIGKILL)
    (loss,) = sort().to_json()["losses"]
    assert Fraction(loss["L_recovery"]) < design.recover(K5, ["f1"]).load


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "star-3-2", "compressed-3-2"])
def test_other_kinds_of_plan_survive_a_kill(name, cluster, client, text, out):
    plan = catalogue.plan(name)
    fast = [f"w{n + 1}" for n in range(len(plan.fast))]
    client.register_plugin(Strike("decode", [cluster.worker(2).pid], signal.SIGKILL, round=0))
    report = executor.run("wordcount", text, out, plan=plan, client=client, fast=fast)
    client.unregister_scheduler_plugin("strike")
    assert report.lost == [plan.fast[1]]
    assert data.read_counts(out, plan.functions) == data.word_counts(text)


def test_a_lost_scheduler_is_one_line_on_the_command_line(text, out, tmp_path):
    with dask_cluster(2, worker_options=["--no-nanny"], forked=True) as own:
        job = tmp_path / "job.py"
        job.write_text(
            f"import os\nreducer = max\nmapper = lambda _: os.kill({own.processes[0].pid}, 9)"
        )
        options = f"--scheduler {own.address} --lambda 0.5 --r-star 0 --fast w1 --dead-after 2"
        command = [sys.executable, "-m", "executor", "run", job, text, "--output", out]
        ended = subprocess.run([*command, *options.split()], env=environment(), capture_output=True)
    assert ended.returncode == 1
    assert re.fullmatch(r"(dashboard: .*\n)?Failed: .*scheduler.*\n", ended.stderr.decode())


@pytest.mark.parametrize(
    "job",
    [
        "wordcount",
        executor.MapReduce(lambda line: [(line[:9], 1)], lambda key, some: len(some)),
        executor.MapReduce(
            lambda line: [(line[:9], get_worker().name[0])], lambda key, some: len(some)
        ),
    ],
)
def test_a_keyed_jobs_lost_function_is_shared_and_its_part_is_the_same(
    job, client, strike, text, tmp_path
):
    options = {"plan": K5, "client": client, "fast": FAST, "rounds": ROUNDS}
    executor.run(job, text, tmp_path / "calm", **options)
    strike("decode", ["f3"], signal.SIGKILL)
    (loss,) = executor.run(job, text, tmp_path / "struck", **options).to_json()["losses"]
    assert Fraction(loss["L_recovery"]) < design.recover(K5, ["f3"]).load
    assert read_output(tmp_path / "struck") == read_output(tmp_path / "calm")
