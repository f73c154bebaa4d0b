import json
from fractions import Fraction

import pytest

import design
import verify.__main__
from design import limits, parameters
from design.planner import advice, timing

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


def test_thin_links_with_no_multicast_get_relay(advise):
    best = advise(
        "advise --speeds 8x200 --input-size 4GB --link-rate 1gbit --network switched "
        "--lambda 0.5 --slow-link-rate 25mbit --no-multicast --storage 2GB"
    )["recommended"]
    assert (best["transport"], best["senders"], best["lambda"]) == ("relay", "slow", "1/2")


def test_no_server_is_given_more_than_it_can_store(advise):
    def largest_share(line):
        return max(Fraction(option["mu1"]) for option in advise(line)["options"])

    line = f"{SLOW} --network shared"
    assert largest_share(f"{line} --storage 2GB") == Fraction(1, 2) < largest_share(line)


def test_plans_too_large_to_build_are_shown_and_never_recommended(advise):
    found = advise("advise --speeds 1000x200 --input-size 1TB --link-rate 1gbit --network shared")
    assert any(option["seconds"] is None for option in found["options"])
    assert found["recommended"]["batches"] <= limits.MAX_SIZE.batches


@pytest.mark.parametrize(
    "chosen",
    [
        {"lam": "1/2", "r_star": 2},
        {"lam": "3/4", "r_star": 3, "scheme": "resolvable"},
        {"lam": "1/2", "r_star": 2, "scheme": "uncoded"},
        {"r": 3, "scheme": "conventional"},
    ],
)
def test_predicted_traffic_is_the_built_plans(chosen):
    plan, setting = design.build(8, **chosen), parameters.resolve(8, **chosen)
    cluster, job = timing.Cluster([1e8] * 8, rate=1e6, shared=True), timing.Job(1e9, 1e9)
    for transport, load in (("multicast", plan.load), ("unicast", plan.uncoded_load)):
        seconds = timing.coded(cluster, job, setting, transport).network
        assert seconds == pytest.approx(1000 * load * timing.HEADERS)
    groups = {frozenset(message.receivers) for message in plan.messages}
    assert len(groups) <= timing.count_groups(setting) <= len(plan.messages)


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
