"""The fast servers take what slow ones give, and back up the rest."""

import asyncio
import os
import random
import signal
import time
from fractions import Fraction
from math import inf

import pytest
from distributed import WorkerPlugin

import design
import executor
from design import Batch, Message, Plan, Server, Term, catalogue
from design.planner.costs import WINDOW
from design.recovery import crews as crews_of
from executor.exchange import buffers
from executor.exchange.coding import Coder
from executor.files.client import slow_servers, supervisor
from executor.files.client.attempt import Attempt
from executor.files.client.state import RunStats
from executor.jobs.sort import Sort
from executor.lab.cluster import dask_cluster
from executor.planning.programs import backups, proved
from executor.planning.schedule import make_schedules
from executor.planning.survey import Surveys
from executor.transports import by_receiver
from tests.executor import data, simulation
from tests.executor.data import FAST, K5, joined, read_output, sorted_records

ROUNDS = 8
OWN, BACKED_UP = Fraction(1, 9), Fraction(1, 6)


@pytest.fixture(scope="module")
def cluster():
    """Forks, so that the dead are soon replaced."""
    with dask_cluster(5, forked=True) as started:
        yield started


@pytest.fixture
def sort(client, records, out):
    """Nothing may rest on a timeout."""

    def sort(job="sort", plan=K5, **options):
        options = {"fast": FAST, "rounds": ROUNDS, "dead_after": 1e6, **options}
        report = executor.run(job, records, out, plan=plan, client=client, **options)
        assert read_output(out) == sorted_records(joined(records))
        return report

    return sort


def shares(report):
    return {name: done["share"] for name, done in report.to_json()["slow_servers"].items()}


class Clock:
    """The client's clock. It moves only when a test moves it, or once the file `runs_from` exists.

    While it stands, no server is late, however slow the machine is.
    """

    def __init__(self, runs_from):
        self.seconds = 0.0
        self.runs_from = runs_from
        self._read_at = time.monotonic()

    def read(self):
        now = time.monotonic()
        self.seconds += now - self._read_at if self.runs_from.exists() else 1e-9
        self._read_at = now
        return self.seconds


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = Clock(tmp_path / "running")
    monkeypatch.setattr(RunStats, "now", clock.read)
    monkeypatch.setattr(supervisor, "OVERDUE", inf)  # heartbeats go by the real clock
    return clock


@pytest.fixture
def after_each_map(monkeypatch):
    """The client learns that a map is done only when `hold(groups, server, round)` has ended."""

    def after_each_map(hold):
        unheld = Attempt.map

        async def held(attempt, server, group, rounds):
            mapped = await unheld(attempt, server, group, rounds)
            await hold(attempt.groups, server, rounds[0])
            return mapped

        monkeypatch.setattr(Attempt, "map", held)

    return after_each_map


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def chance_to_back_up():
    """The loop that backs up sleeps on the same event loop, so it wakes before this does."""
    await asyncio.sleep(3 * slow_servers.POLL)


def test_servers_that_keep_up_send_all(sort, clock, after_each_map):
    """The fast servers take 10 s, and the slow ones 12 s, which is put down to chance."""
    held = set()

    async def hold(groups, server, round):
        held.add((server, round))
        await until(lambda: len(held) >= 3 * 3 + 2)  # a slow server maps one round at a time
        clock.seconds = max(clock.seconds, 10)
        if server in ("s1", "s2"):
            await until(lambda: all(group.is_mapped for group in groups))
            clock.seconds = max(clock.seconds, 12)
            await chance_to_back_up()

    after_each_map(hold)
    report = sort(rounds=3)
    assert shares(report) == {"s1": 1, "s2": 1}
    assert Fraction(report.to_json()["L_run"]) == OWN
    assert "each slow server sent all of its share" in repr(report)


def test_a_server_that_lags_gives_what_it_can(sort, clock, after_each_map):
    """s1 sends round 0. It is then a second late, until the others have backed it up."""

    def only_s1_is_left(group):
        _, of_s2 = group.arrivals.values()
        return group.is_mapped and of_s2.is_set()

    async def hold(groups, server, round):
        if (server, round) == ("s1", 1):
            await until(lambda: all(map(only_s1_is_left, groups[: 1 + WINDOW])))
            clock.seconds += 1
            await until(lambda: any(group.backed_up for group in groups))

    after_each_map(hold)
    report = sort()
    done = shares(report)
    assert 0 < done["s1"] < done["s2"] == 1
    own = Fraction(sum(done.values()) / 2)
    assert Fraction(report.to_json()["L_run"]) == own * OWN + (1 - own) * BACKED_UP
    assert report.lost == []
    assert f"sent of their shares: s1 {done['s1']:.0%}" in repr(report)


def test_with_infinite_patience_the_plan_runs_as_it_stands(sort, clock, after_each_map):
    async def hold(groups, server, round):
        if server == "s1":
            clock.seconds += 1000
            await chance_to_back_up()

    after_each_map(hold)
    report = sort(rounds=2, patience=inf).to_json()
    assert [server for server, sent in report["sent_by"].items() if sent] == ["s1", "s2"]
    assert (Fraction(report["L_run"]), report["slow_servers"]) == (OWN, {})


@pytest.mark.parametrize("options", [{}, {"transport": "relay", "link_rate": "100mbit"}], ids=str)
def test_servers_frozen_from_the_start(options, cluster, sort):
    cluster.signal(4, signal.SIGSTOP)
    cluster.signal(5, signal.SIGSTOP)
    report = sort(**options)
    assert (shares(report), report.lost) == ({"s1": 0, "s2": 0}, [])
    assert Fraction(report.to_json()["L_run"]) == BACKED_UP
    assert report.L_measured == pytest.approx(BACKED_UP, rel=0.2)


class Strike(WorkerPlugin):
    """Worker w4 touches a file and signals itself as it takes up its nth request of that kind."""

    name = "strike"

    def __init__(self, kind, nth, number, file):
        self.kind, self.left, self.number, self.file = kind, nth, number, file

    def setup(self, worker):
        from executor.files.worker import plugin

        self.find = plugin._find
        if worker.name == "w4":
            plugin._find = lambda *args: Struck(self, self.find(*args))

    def teardown(self, worker):
        from executor.files.worker import plugin

        plugin._find = self.find


class Struck:
    def __init__(self, strike, plugin):
        self.strike, self.plugin = strike, plugin

    def handle(self, request):
        if type(request).__name__ == self.strike.kind:
            self.strike.left -= 1
            if not self.strike.left:
                self.strike.file.touch()
                os.kill(os.getpid(), self.strike.number)
        return self.plugin.handle(request)


@pytest.mark.parametrize(
    ("kind", "nth", "number"),
    [
        ("Join", 1, signal.SIGSTOP),
        ("Map", 3, signal.SIGSTOP),
        ("SendMessages", 1, signal.SIGSTOP),
        ("SendMessages", ROUNDS, signal.SIGSTOP),
        ("Map", 3, signal.SIGKILL),
        ("SendMessages", 3, signal.SIGKILL),
    ],
)
def test_a_server_that_stops_at_any_step(kind, nth, number, cluster, client, sort, clock):
    client.register_plugin(Strike(kind, nth, number, clock.runs_from))
    try:
        report = sort()
    finally:
        cluster.signal(4, signal.SIGCONT)
        client.run(lambda dask_worker: dask_worker.plugins["strike"].__setattr__("left", -1))
        client.unregister_worker_plugin("strike")
    assert clock.runs_from.exists()
    assert shares(report)["s1"] < 1
    assert report.lost == (["s1"] if number == signal.SIGKILL else [])


def test_a_server_that_was_out_of_reach_at_first_is_asked_again(sort, clock, monkeypatch):
    ask = Surveys.__call__
    failed = []

    async def fail_once(surveys, worker):
        if worker.name == "w4" and not failed:
            failed.append(worker)
            raise OSError
        return await ask(surveys, worker)

    monkeypatch.setattr(Surveys, "__call__", fail_once)
    report = sort(rounds=1)
    assert failed
    assert (shares(report), report.lost) == ({"s1": 1, "s2": 1}, [])


def test_who_is_optional():
    assert crews_of(K5) == [("s1",), ("s2",)]
    assert crews_of(design.build(5, "3/5", r_star=0)) == []
    assert crews_of(design.build(5, "3/5", r=2, scheme="conventional")) == []
    assert crews_of(catalogue.plan("star-3-2")) == []


def halves(first, second):
    """Two servers each send a half of the one value that is lacking."""
    fast = Server("a", "fast"), Server("b", "fast", (0,))
    servers = (*fast, Server("x", "slow"), Server("y", "slow"))
    senders = enumerate((first, second))
    messages = tuple(Message(name, ("b",), (Term(0, 0, part, 2),)) for part, name in senders)
    return Plan(servers, (Batch(Fraction(1), ("a", "x", "y")),), messages)


def test_servers_that_share_a_value_are_optional_only_together():
    assert crews_of(halves("x", "y")) == [("x", "y")]
    assert crews_of(halves("x", "a")) == [("y",)]


def exchange(nodes, schedules, senders):
    coders = {name: Coder(nodes[name], 0, own, False) for name, own in schedules.items()}
    for name, own in schedules.items():
        nodes[name].map(0, own.wanted)
    for sender in (name for name in senders if schedules[name].hops):
        encoded = coders[sender].encode(0)
        bundles = by_receiver(encoded.bundles)
        for name, header in encoded.headers.items():
            coders[name].receive(header, buffers.join(bundles.get(name, [])))
    for coder in coders.values():
        coder.salvage()


@pytest.mark.parametrize(
    "plan",
    [
        design.build(7, "4/7", r_star=1),
        design.build(7, "4/7", r_star="5/2", N=6),
        design.build(6, "2/3", r_star=2, scheme="resolvable"),
        design.build(6, "1/2", r_star=1, scheme="uncoded"),
        design.recover(design.build(7, "4/7", r_star=2), ["f2"]),
        halves("x", "y"),
    ],
    ids=repr,
)
def test_any_mixture_of_the_plan_and_its_backup_gives_the_result(plan, records):
    crews = crews_of(plan)
    functions = range(plan.functions)
    optional = [server for crew in crews for server in crew]
    backup_plan = design.recover(plan, optional)
    by_crew = backups(plan, crews, backup_plan, proved(backup_plan, None), functions)
    assert plan.load + sum(one.extra_load for one in by_crew) == backup_plan.load
    own = make_schedules(plan, proved(plan, None), functions, optional=optional)
    hops = [hop for schedule in own.values() for hop in schedule.hops]
    assert all(hop.contents.keys().isdisjoint(optional) for hop in hops)
    for count in range(1, len(crews) + 1):
        backed_up = random.Random(count).sample(range(len(crews)), count)
        nodes = simulation.nodes_of(plan, Sort(), records)
        for server in plan.servers:
            nodes[server.name].held.reopen(server.reduces)
        exchange(nodes, own, own.keys() - {server for n in backed_up for server in crews[n]})
        for one in (by_crew[n] for n in backed_up):
            schedules = make_schedules(
                backup_plan, one.programs, functions, {}, batches=one.batches
            )
            exchange(nodes, schedules, schedules)
        assert b"".join(simulation.reduce(plan, nodes)) == sorted_records(joined(records))


@pytest.mark.parametrize("scheme", ["asymmetric", "uncoded"])
def test_a_keyed_job_is_backed_up(scheme, cluster, client, text):
    cluster.signal(5, signal.SIGSTOP)
    plan = design.build(5, "3/5", r_star=1, scheme=scheme)
    files = sorted(path for path in text.rglob("*") if path.is_file())
    report = executor.run("wordcount", files, plan=plan, client=client, fast=FAST, rounds=2)
    assert dict(report.results) == data.word_counts(text)
    assert shares(report)["s2"] == 0
