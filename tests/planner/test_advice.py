import json
import random
from fractions import Fraction

import pytest

import design
import verify.__main__
from design import limits
from design.parameters import resolve
from design.planner import Cluster, Costs, Node, Workload, choose, cluster_text, least_load, predict
from design.planner import advise as advice_for
from design.planner.built_in import renamed
from design.planner.commands import read_speeds

SLOW = "advise --speeds 4x200MB/s,4x100MB/s --input-size 4GB --link-rate 100mbit"


@pytest.fixture
def advise(run):
    def advise(line):
        status, out, err = run(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return advise


def test_a_shared_medium_gets_a_plan_that_proves(advise, run):
    found = advise(f"{SLOW} --network shared")
    best = found["recommended"]
    assert best["transport"] == "multicast"
    assert best["seconds"] == min(option["seconds"] for option in found["options"])
    assert best["seconds"] * 3 < found["plain"]["seconds"]
    flags = best["flags"].removesuffix(" --transport multicast")
    proof = json.loads(run(f"{flags} --json", verify.__main__.command)[1])
    assert proof["verdict"] == "proved"
    assert (proof["L"], proof["batches"]) == (best["L"], best["batches"])


@pytest.mark.parametrize(
    "line",
    [
        "advise --speeds 8x200 --input-size 4GB --link-rate 10gbit --network switched",
        f"{SLOW} --network shared --value-size 1MB",
        f"{SLOW} --network shared --storage 1MB",
    ],
)
def test_plain_dask_is_recommended_when_coding_does_not_pay(advise, run, line):
    assert advise(line)["recommended"]["scheme"] == "plain"
    assert "Recommended: plain Dask" in run(line)[1]


def test_servers_on_thin_links_are_left_out(advise, run):
    line = (
        "advise --speeds 8x200 --input-size 4GB --link-rate 1gbit --network switched "
        "--lambda 0.5 --slow-link-rate 25mbit --no-multicast --storage 2GB"
    )
    found = advise(line)
    assert (found["recommended"]["scheme"], found["recommended"]["K"]) == ("plain", 4)
    assert found["recommended"]["seconds"] * 5 < found["plain"]["seconds"]
    assert "Recommended: plain Dask on 4 of the 8 servers" in run(line)[1]


def test_senders_on_thin_links_hold_nobody_up():
    nodes = [Node(f"f{k}", storage=Fraction(1, 2)) for k in range(2)]
    nodes += [Node(f"f{k}", storage=Fraction(1, 2), rate=3e6) for k in range(2, 4)]
    cluster = Cluster(tuple(nodes), "switched", 125e6, multicast=False)
    advice = advice_for(cluster, Workload.unplaced(4 * 10**9), fast=2)
    (row,) = (row for row in advice.options if (row.scheme, row.r) == ("asymmetric", 2))
    assert row.predicted.slow_share < 0.1
    assert row.seconds < 1.1 * advice.best_plain.seconds


def test_slow_servers_only_ever_help():
    plan, workload = design.build(8, 0.5, r_star=2), Workload.unplaced(10**9)

    def predicted(slow_speed):
        nodes = (Node(s.name, 1e8 if s.reduces else slow_speed) for s in plan.servers)
        return predict(Cluster(tuple(nodes), "shared", 1e6), workload, plan, "multicast")

    found = [predicted(speed) for speed in (1e8, 1e6, 3e5, 1e-3)]
    loads = [each.network / 1000 / Costs.headers for each in found]
    assert loads[0] == pytest.approx(1 / 6)
    assert loads[-1] == pytest.approx(1 / 4)
    for each, load in zip(found, loads, strict=True):
        assert load == pytest.approx(each.slow_share / 6 + (1 - each.slow_share) / 4)
        assert each.seconds < 1.05 * each.network
    # A slow server has a quarter of the input, and maps for as long as the shuffle lasts.
    assert found[2].slow_share == pytest.approx(found[2].network * 3e5 / 2.5e8, rel=0.01)


def test_a_slow_server_with_the_only_copy_is_waited_for():
    plan = design.build(4, 0.5, r_star=0)
    nodes = tuple(Node(s.name, 1e8 if s.reduces else 1e5) for s in plan.servers)
    found = predict(Cluster(nodes), Workload.unplaced(10**9), plan, "unicast")
    assert found.slow_share is None
    assert found.seconds > 5000


def test_advise_and_plan_give_one_report(advise, run, write, tmp_path):
    line = "advise --speeds 3x200,100,50 --input-size 4GB --storage 2.7GB --link-rate 1gbit"
    line += " --network shared"
    nodes = [
        Node(f"w{k}", speed * 1e6, 27 * 10**8) for k, speed in enumerate([200] * 3 + [100, 50], 1)
    ]
    planning = f"plan --cluster {write(cluster_text(Cluster(tuple(nodes), rate=125e6)))}"
    planning += " --input-size 4GB"
    found = advise(line)
    assert advise(f"{planning} --output planned").items() >= found.items()
    assert run(planning)[1].startswith(run(f"{line} --output advised")[1])
    assert (tmp_path / "advised").read_text() == (tmp_path / "planned").read_text()
    assert found["recommended"] == found["planned"]
    assert found["seconds"] < min(row["seconds"] for row in [found["plain"], *found["options"]])


@pytest.mark.parametrize("seed", range(20))
def test_the_advice_agrees_with_its_own_table(seed):
    rng = random.Random(seed)
    K = rng.randint(2, 6)
    room = rng.choice([None, Fraction(2, K), Fraction(1, K)])
    nodes = tuple(Node(f"w{k}", rng.choice([1e7, 1e8, 2e8]), room) for k in range(K))
    cluster = Cluster(nodes, rng.choice(["shared", "switched"]), rng.choice([1e7, 1e8, 1e9]))
    advice = advice_for(cluster, Workload.unplaced(rng.choice([10**8, 10**10])))
    best, least = advice.recommended, min(row.seconds for row in advice.rows)
    assert best in advice.rows
    if best.scheme == "plain":
        assert best.seconds <= max(1.04 * least, least + 0.25)
    else:
        assert best.seconds == least < advice.best_plain.seconds
    assert f"{least:,.1f} s" in advice.as_text()


def test_a_notebook_shows_the_planners_results():
    cluster = Cluster((Node("<a>"), Node("b")), rate=1e6)
    choice = choose(cluster, Workload.unplaced(10**9))
    assert "Recommended" in choice._repr_html_()
    assert "&lt;a&gt;" in choice._repr_html_()
    assert f"{choice.predicted.seconds:.2f}" in choice.predicted._repr_html_()
    assert "Optimal" in least_load(["1/2", "1/2"])._repr_html_()


def test_no_server_is_given_more_than_it_can_store(advise):
    def largest_share(line):
        return max(Fraction(option["mu1"]) for option in advise(line)["options"])

    line = "advise --speeds 2x200,2x100 --input-size 4GB --link-rate 100mbit --network shared"
    assert largest_share(f"{line} --storage 2GB") == Fraction(1, 2) < largest_share(line)


def test_plans_too_large_to_build_are_shown_and_never_recommended(advise):
    found = advise("advise --speeds 1000x200 --input-size 1TB --link-rate 1gbit --network shared")
    assert any(option["seconds"] is None for option in found["options"])
    assert found["recommended"]["batches"] <= limits.MAX_SIZE.batches


@pytest.mark.parametrize("transport", ["unicast", "multicast"])
def test_a_schemes_predicted_traffic_is_its_built_plans(transport):
    nodes = tuple(Node(f"w{k}", 1e8) for k in range(6))
    cluster = Cluster(nodes, "shared", 1e6, multicast=transport == "multicast")
    workload = Workload.unplaced(10**9)
    options = advice_for(cluster, workload).options
    assert len({(option.scheme, option.senders) for option in options}) == 5
    for option in options:
        level = {"r_star": option.r - 1} if option.senders == "slow" else {"r": option.r}
        instance = resolve(option.K, option.lam, scheme=option.scheme, **level)
        plan = renamed(instance, cluster.names[: option.K])
        load = plan.load if option.transport == "multicast" else plan.uncoded_load
        if option.predicted.slow_share in (None, 1):
            assert option.predicted.network == pytest.approx(1000 * load * Costs.headers)
        built = predict(cluster, workload, plan, option.transport)
        assert built.seconds == pytest.approx(option.seconds, rel=0.01)
        groups = {frozenset(message.receivers) for message in plan.messages}
        assert len(groups) <= option.groups <= len(plan.messages)


def test_speeds_as_people_type_them():
    assert read_speeds("50; 2×1.6 Gbit/s, 1*100MB/s,") == [2e8, 2e8, 1e8, 5e7]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("--speeds 200", "from 2 to"),
        ("--speeds 9000x1,9000x1", "from 2 to"),
        ("--speeds fast,slow", "a speed in --speeds"),
        ("--slow-link-rate 1mbit", "needs --lambda"),
        ("--input-size 4", "--input-size must be a size"),
    ],
)
def test_a_mistake_exits_with_2(run, extra, cause):
    status, out, err = run(f"{SLOW} --network shared {extra}")
    assert (status, out) == (2, "")
    assert cause in err
