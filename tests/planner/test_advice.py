import json
from fractions import Fraction

import pytest

import verify.__main__
from design import limits
from design.planner import Cluster, Costs, Node, Workload, advice, predict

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


def test_senders_on_thin_links_with_no_multicast_get_relay():
    nodes = [Node(f"f{k}", storage=Fraction(1, 2)) for k in range(2)]
    nodes += [Node(f"f{k}", storage=Fraction(1, 2), rate=3e6) for k in range(2, 4)]
    cluster = Cluster(tuple(nodes), "switched", 125e6, multicast=False)
    rows = advice.as_json(advice.advise(cluster, Workload.unplaced(4 * 10**9), fast=2))["options"]
    (row,) = (row for row in rows if (row["scheme"], row["r"]) == ("asymmetric", "2"))
    assert row["transport"] == "relay"


def test_no_server_is_given_more_than_it_can_store(advise):
    def largest_share(line):
        return max(Fraction(option["mu1"]) for option in advise(line)["options"])

    line = f"{SLOW} --network shared"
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
    options = advice.advise(cluster, workload).options
    assert len({option.setting.scheme for option in options}) == 5
    for option in options:
        plan = option.plan()
        load = plan.load if option.transport == "multicast" else plan.uncoded_load
        assert option.prediction.network == pytest.approx(1000 * load * Costs.headers)
        built = predict(cluster, workload, plan, option.transport)
        assert built.seconds == pytest.approx(option.seconds, rel=0.01)
        groups = {frozenset(message.receivers) for message in plan.messages}
        assert len(groups) <= option.usage.groups <= len(plan.messages)


def test_speeds_as_people_type_them():
    assert advice.read_speeds("50; 2×1.6 Gbit/s, 1*100MB/s,") == [2e8, 2e8, 1e8, 5e7]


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
