"""Who counts as a straggler, on a made-up clock."""

from fractions import Fraction

import pytest

from design import Batch, Message, Plan, Server, Term
from executor.files.client.supervisor import Stragglers
from tests.executor.data import K5

SERVERS = [server.name for server in K5.servers]


def after(kind, took, now, servers=SERVERS, silence=None, patience=3, optional=()):
    """The suspects at `now`, when all began at 0 and some have finished."""
    watch = Stragglers(K5, patience)
    watch.restart(K5, optional)
    for server in servers:
        watch.started(kind, server, 0, 0)
    for server in sorted(took, key=took.get):
        watch.finished(kind, server, 0, took[server])
    watch.advance(now)
    return {suspect.server for suspect in watch.suspects(silence or {})}


def all_but(late, seconds):
    return {server: seconds for server in SERVERS if server != late}


def test_a_long_map_everywhere_is_no_failure():
    assert after("map", {}, now=3600, silence=dict.fromkeys(SERVERS, 30)) == set()


def test_a_mapper_far_behind_its_peers_is_late():
    assert after("map", all_but("s1", 1), now=4) == set()
    assert after("map", all_but("s1", 1), now=6) == {"s1"}
    assert after("map", all_but("s1", 1), now=1e6, patience=float("inf")) == set()


@pytest.mark.parametrize(
    ("excesses", "is_late"), [([0.4, 0.4, 0.4], True), ([1.2, 0, 0], False), ([0.2] * 3, False)]
)
def test_steady_slowness_shows_sooner_than_one_pause(excesses, is_late):
    watch = Stragglers(K5, 3)
    watch.restart(K5, optional=("s1", "s2"))
    now = 0
    for round, excess in enumerate(excesses):
        for server in SERVERS:
            watch.started("map", server, round, now)
        for server in all_but("f1", 0):
            watch.finished("map", server, round, now + 1)
        now += 3 + excess
        watch.advance(now)
        suspects = [suspect.server for suspect in watch.suspects({})]
        watch.finished("map", "f1", round, now)
    assert suspects == ["f1"] * is_late


def test_a_hard_batch_excuses_all_who_map_it():
    hard = K5.batches[0].mappers
    assert after("map", {server: 1 for server in SERVERS if server not in hard}, now=600) == set()


def test_optional_servers_are_not_judged_but_show_what_a_batch_takes():
    optional = ("s1", "s2")
    assert after("map", {"f1": 1, "f2": 1, "f3": 1}, now=600, optional=optional) == set()
    assert after("map", {"f2": 1, "f3": 1}, now=6, optional=optional) == {"f1"}


def test_a_second_straggler_is_known_before_it_is_late():
    watch = Stragglers(K5, 3)
    for server in SERVERS:
        watch.started("map", server, 0, 0)
    for server, took in (("f3", 1), ("s1", 1), ("s2", 1), ("f2", 5)):
        watch.finished("map", server, 0, took)
    watch.advance(7)
    assert [suspect.server for suspect in watch.suspects({})] == ["f1"]
    assert watch.delayed() == ["f1", "f2"]


def test_silence_counts_only_against_peers_that_are_heard():
    assert after("map", {}, 9, servers=[], silence={"s1": 8, "s2": 0.1}) == {"s1"}
    assert after("map", {}, 9, servers=[], silence={"s1": 8, "s2": 7}) == set()


def test_a_server_that_maps_nothing_is_no_yardstick():
    servers = Server("a", "fast"), Server("b", "fast"), Server("c", "fast", (0,))
    plan = Plan(servers, (Batch(Fraction(1), ("a", "b")),), (Message("a", ("c",), (Term(0, 0),)),))
    watch = Stragglers(plan, 3)
    for server in "abc":
        watch.started("map", server, 0, 0)
    watch.finished("map", "c", 0, 0)
    watch.finished("map", "b", 0, 1)
    watch.advance(4)
    assert not list(watch.suspects({}))
    watch.advance(6)
    assert [suspect.server for suspect in watch.suspects({})] == ["a"]
