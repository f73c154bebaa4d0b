"""The plan of least time: what is chosen where, and what every choice must keep to."""

import random
from bisect import bisect_left, bisect_right
from fractions import Fraction
from itertools import accumulate, pairwise

import pytest

import verify
from design import InputError
from design.planner import Cluster, Costs, File, Node, Workload, choose, predict, search

MBIT = 125_000
ANY = ("unicast", "multicast", "relay")


def cluster(K, network, mbit, links=None, **settings):
    rates = [link * MBIT for link in links] if links else [None] * K
    settings = {"speed": 200e6, **settings}
    nodes = tuple(Node(f"w{k}", rate=rate, **settings) for k, rate in enumerate(rates))
    return Cluster(nodes, network, mbit * MBIT)


def scattered(K, copies, files=80, **settings):
    rng, names = random.Random(1), [f"w{k}" for k in range(K)]
    holders = (tuple(rng.sample(names, copies)) for _ in range(files))
    return Workload(
        tuple(File(f"{n}", 4 * 10**8 // files, on) for n, on in enumerate(holders)), **settings
    )


def assert_sound(plan, files):
    """It decodes, and each batch is whole bytes of files that its mappers hold."""
    assert verify.prove(plan, whole=False).verdict == "proved"
    files = [file for file in files if file.size]
    edges = [0, *accumulate(file.size for file in files)]
    ends = [0, *accumulate(batch.share * edges[-1] for batch in plan.batches)]
    for batch, (start, stop) in zip(plan.batches, pairwise(ends), strict=True):
        assert stop.denominator == 1
        for n in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            assert not files[n].holders or set(batch.mappers) <= set(files[n].holders)
            assert not files[n].remote or len(batch.mappers) == 1
            assert files[n].splittable or start <= edges[n] < edges[n + 1] <= stop


def test_three_copies_on_a_shared_medium_are_coded():
    where, what = cluster(8, "shared", 100), scattered(8, 3)
    choice = choose(where, what, ANY)
    assert (choice.kind, choice.transport) == ("coded", "multicast")
    assert choice.plan.load < 0.26
    assert choice == choose(where, what, ANY)
    assert_sound(choice.plan, what.files)


@pytest.mark.parametrize(
    ("where", "what", "kind"),
    [
        (cluster(8, "switched", 100), scattered(8, 3), "uncoded"),
        (cluster(8, "switched", 10_000), scattered(8, 3), "plain"),
        (cluster(8, "shared", 100), scattered(8, 1), "plain"),
        (cluster(8, "shared", 100), scattered(8, 3, value_ratio=0.001), "plain"),
        (cluster(8, "shared", 100), scattered(8, 3, map_ratio=0.005), "plain"),
        (cluster(4, "shared", 10, speed=1e9), scattered(4, 4, reduce_ratio=0.05), "local"),
        (cluster(1, "shared", 10), scattered(1, 1), "plain"),
    ],
)
def test_the_kind_suits_the_cluster(where, what, kind):
    choice = choose(where, what, ANY)
    assert choice.kind == kind
    assert_sound(choice.plan, what.files)


def test_multicast_is_not_used_where_little_of_it_arrives():
    nodes = cluster(6, "shared", 100).servers
    for where in (
        Cluster(nodes, rate=1e7, multicast=False),
        Cluster(nodes, "shared", 1e7, True, 1e6),
    ):
        assert choose(where, scattered(6, 3, 20), ANY).transport == "unicast"


def test_servers_on_thin_links_are_left_out():
    choice = choose(cluster(8, "switched", 1000, [25, 1000] * 4), scattered(8, 5), ANY)
    assert [server.name for server in choice.plan.servers] == ["w1", "w3", "w5", "w7"]
    assert "without w0, w2, w4, w6" in choice.why


def test_given_shares_are_kept_and_a_server_with_none_may_send():
    pairs = [("w0", "w1"), ("w0", "w2"), ("w1", "w2")]
    files = tuple(File(f"{n}", 10**8, (*pair, "w3")) for n, pair in enumerate(pairs))
    nodes = [Node(f"w{k}", 1e9, reduces=Fraction(1, 3)) for k in range(3)] + [Node("w3", 1e9)]
    choice = choose(Cluster(tuple(nodes), "shared", 1e7), Workload(files), ANY)
    assert choice.plan.load == pytest.approx(1 / 9)
    assert [len(server.reduces) for server in choice.plan.servers] == [1, 1, 1, 0]


def test_better_links_get_more_of_the_functions():
    where = cluster(4, "switched", 1000, [25, 50, 100, 200])
    plan = choose(where, Workload((File("url", 10**9, remote=True),))).plan
    shares = {server.name: len(server.reduces) / plan.functions for server in plan.servers}
    assert shares["w3"] >= 0.5 > shares.get("w1", 0)


def test_a_small_memory_gets_little_to_reduce_if_only_spilling_costs():
    nodes = (Node("small", 1e9, memory=10**8), Node("large", 1e9, memory=10**11))
    what = Workload((File("all", 10**10, ("small", "large")),))
    plan = choose(Cluster(nodes, "switched", 1e10), what, costs=Costs(kept=0)).plan
    shares = {server.name: len(server.reduces) / plan.functions for server in plan.servers}
    assert shares.get("small", 0) < 0.35


@pytest.mark.parametrize(("memory", "share"), [(10**8, 0.4), (10**11, 0.5)])
def test_a_small_memory_gets_less_to_reduce(memory, share):
    nodes = (Node("one", 1e9, memory=memory), Node("other", 1e9, memory=10**11))
    what = Workload((File("all", 10**10, ("one", "other")),))
    plan = choose(Cluster(nodes, "switched", 1e10), what).plan
    shares = {server.name: len(server.reduces) / plan.functions for server in plan.servers}
    assert shares["one"] == pytest.approx(share, abs=0.04)


def test_workers_that_share_processors_speed_up_when_others_idle():
    what = scattered(8, 8)
    plan = choose(cluster(2, "switched", 10**6), what).plan
    apart, together = (cluster(8, "switched", 10**6, machine=m, cores=2) for m in (None, "one"))
    slow, quick = (
        predict(where, what, plan, "unicast", Costs(kept=0)).reduce for where in (apart, together)
    )
    assert slow / quick == pytest.approx(4)


@pytest.mark.parametrize("functions", [1, 3, 20])
def test_the_number_of_functions_can_be_fixed(functions):
    plan = choose(cluster(5, "shared", 100), scattered(5, 3, 12), ANY, functions).plan
    assert plan.functions == functions


def test_only_a_plain_plan_can_be_asked_for():
    assert choose(cluster(5, "shared", 1), scattered(5, 3), ANY, kinds=["plain"]).kind == "plain"


@pytest.mark.parametrize("seed", range(30))
def test_any_cluster_gets_a_sound_plan(seed):
    rng = random.Random(seed)
    names = [f"w{k}" for k in range(rng.randint(1, 5))]
    nodes = [Node(n, rng.choice([2e7, 2e8]), rate=rng.choice([None, 1e6, 1e7])) for n in names]
    where = Cluster(tuple(nodes), rng.choice(["shared", "switched"]), rng.choice([1e6, 1e8]))
    sizes, whole = [0, 1, 777, 10**6 + 3, 10**8 + 7, 10**9], rng.choice([0, 0.5])
    files = [
        File(f"{n}", rng.choice(sizes), holders, rng.random() < 0.1, rng.random() >= whole)
        for n in range(rng.randint(1, 15))
        for holders in [tuple(rng.sample(names, rng.randint(1, len(names))))]
    ]
    files.append(File("last", 5, remote=True))
    choice = choose(where, Workload(tuple(files)), rng.sample(ANY, 2), rng.choice([None, 7]))
    assert_sound(choice.plan, files)


@pytest.mark.parametrize("seed", range(8))
def test_input_is_placed_within_each_servers_storage(seed):
    rng = random.Random(seed)
    rooms = [Fraction(rng.randint(0, 6), 7) for _ in range(4)]
    rooms.append(max(1 - sum(rooms), Fraction(1, 11) * (seed % 2)))
    nodes = tuple(Node(f"w{k}", rng.choice([5e7, 2e8]), room) for k, room in enumerate(rooms))
    plan = choose(Cluster(nodes, rate=1e7), Workload.unplaced(10**9), ANY).plan
    assert verify.prove(plan, whole=False).verdict == "proved"
    for name, batches in plan.mapped.items():
        assert sum(plan.batches[b].share for b in batches) <= rooms[int(name[1:])]


def test_many_scattered_files_are_coded_greedily(monkeypatch):
    monkeypatch.setattr(search, "MOST_SECONDS", 0)
    what = scattered(18, 4, 120)
    choice = choose(cluster(18, "shared", 100), what, ANY)
    assert choice.kind == "coded"
    assert_sound(choice.plan, what.files)


@pytest.mark.parametrize("K", [432, 1000])
def test_a_large_even_cluster_gets_a_plan_within_the_limits(K):
    what = Workload((File("url", 10**8, remote=True),))
    assert_sound(choose(cluster(K, "switched", 1000), what).plan, what.files)


@pytest.mark.parametrize("files", [(), (File("empty", 0, ("w0",)),)])
def test_no_input_still_has_a_plan(files):
    plan = choose(cluster(3, "shared", 100), Workload(files)).plan
    assert verify.prove(plan, whole=False).verdict == "proved"


@pytest.mark.parametrize(
    ("holders", "cause"), [((), "holds logs/a$"), (("gone",), "holds logs/a, only gone")]
)
def test_a_file_that_no_server_holds_is_named(holders, cause):
    with pytest.raises(InputError, match=cause):
        choose(cluster(3, "shared", 100), Workload((File("logs/a", 5, holders),)))


@pytest.mark.parametrize(("kind", "mbit"), [("plain", 10_000), ("uncoded", 100)])
def test_senders_are_even_whatever_the_order_of_the_files(kind, mbit):
    files = sorted(scattered(8, 3).files, key=lambda file: sorted(file.holders))
    plan = choose(cluster(8, "switched", mbit), Workload(tuple(files)), kinds=[kind]).plan
    sent = dict.fromkeys(plan.mapped, 0)
    for message in plan.messages:
        sent[message.sender] += plan.batches[message.terms[0].batch].share
    assert max(sent.values()) < 1.11 * sum(sent.values()) / 8
