"""What is made of a cluster's readings: recorded ones, and calculated ones."""

import asyncio
import json
import re
from fractions import Fraction
from pathlib import Path

import pytest

from executor.planning import estimates
from executor.planning.estimates import Flow, Hardware, Speeds
from executor.planning.explicit import fastest_first, suggest
from executor.planning.measuring import measure_links
from executor.planning.workers import WorkerInfo

MBIT = 125_000
#: Trials on the lab's closed network, whose queues had the rates under "links" and "medium".
#: Each flow is written sender>receiver:Mbit/s.
RECORDED = json.loads((Path(__file__).parent / "networks.json").read_text())


def measured(count, download):
    """Whether the network is found to be shared, and each link's Mbit/s."""
    workers = [str(number) for number in range(1, count + 1)]
    found = asyncio.run(measure_links(workers, download))
    return found.shared, [round(found.rates[worker] / MBIT, 1) for worker in workers]


@pytest.mark.parametrize("network", RECORDED, ids=lambda n: f"{n['links']} {n['medium']}")
def test_recorded_readings_give_the_rates_that_were_set(network):
    played = []

    async def replay(peers):
        hub = next(iter(peers))
        if not played:
            flows = network["all"]
        else:
            flows = network["alone" if len(peers) == 1 else "both_ways"][hub]
        played.append(peers)
        found = re.findall(r"(\d+)>(\d+):(\S+)", flows)
        return [Flow(sender, receiver, float(rate) * MBIT) for sender, receiver, rate in found]

    links, medium = network["links"], network["medium"]
    assert measured(len(links), replay) == (bool(medium), [rate or medium for rate in links])


def fair_shares(flows, limits):
    """All flows grow alike, each until one of the `limits` that it is under is reached."""
    rates = dict.fromkeys(sorted(flows), Fraction())
    growing = set(flows)
    while growing:
        step, full = min(
            ((rate - sum(map(rates.get, under))) / len(under & growing), sorted(under))
            for rate, under in limits
            if under & growing
        )
        rates.update({flow: rates[flow] + step for flow in growing})
        growing -= set(full)
    return rates


@pytest.mark.parametrize(
    ("links", "medium", "processors"),
    [
        ([100] * 40, None, None),
        ([1000] * 40, 100, None),
        ([1000] * 8, None, 4000),
        ([1000, 25] * 4, None, 2000),
        ([10, 16, 25, 50, 100], None, None),
        ([20, 10, 10], None, None),
        ([5] + [1000] * 7, 100, None),
    ],
)
def test_a_calculated_network_is_read_as_it_is(links, medium, processors):
    """`processors` is the most that they can move in all, though each link could be filled."""
    trials = []

    async def download(peers):
        trials.append(peers)
        flows = {(peer, worker) for worker, some in peers.items() for peer in some}
        limits = [(medium or processors or 10**6, flows)]
        for number, rate in enumerate(links, 1):
            for end in (0, 1):
                limits.append((rate, {flow for flow in flows if flow[end] == str(number)}))
        shares = fair_shares(flows, limits)
        return [
            Flow(*flow, float(rate) * MBIT / estimates.HEADERS) for flow, rate in shares.items()
        ]

    expected = [min(rate, medium or rate) for rate in links]
    assert measured(len(links), download) == (bool(medium), expected)
    assert len(trials) <= 5


def test_workers_that_cannot_reach_each_other_have_no_links():
    async def nothing(peers):
        return []

    assert asyncio.run(measure_links(["a", "b"], nothing)) is None


def on_one_host(affinities, busy):
    hardware = {
        f"w{n}": Hardware("host", len(own), 10**9, frozenset(own))
        for n, own in enumerate(affinities)
    }
    readings = {worker: Speeds(speed, 16) for worker, speed in zip(hardware, busy, strict=True)}
    return list(estimates.processors(hardware, readings).values())


@pytest.mark.parametrize(
    ("affinities", "cores"),
    [
        ([{0}, {1}, {2}, {3}], [None] * 4),
        ([{0, 1}] * 3, [2] * 3),
        ([{0}, {0}, {1}], [1, 1, None]),
        ([{0, 1}, {2, 3}, {1, 2}, {3}, {0}], [4] * 5),
    ],
)
def test_only_workers_bound_to_the_same_processors_share_them(affinities, cores):
    found = on_one_host(affinities, [16] * len(affinities))
    assert [own.cores for own in found] == cores


def test_luck_on_a_crowded_machine_is_not_taken_for_speed():
    crowded = on_one_host([{0}] * 4, [15, 4, 2, 0.5])
    assert [own.speeds.busy for own in crowded] == [4, 4, 4, 0.5]
    apart = on_one_host([{0}, {1}, {2}], [17, 15, 8])
    assert [own.speeds.busy for own in apart] == [16, 16, 8]


def test_noise_does_not_change_a_round_figure():
    assert {estimates.rounded_rate(mbit * MBIT) / MBIT for mbit in range(86, 106)} == {100}


def with_speeds(*speeds):
    return {WorkerInfo(f"w{n}", f"address{n}"): speed for n, speed in enumerate(speeds, 1)}


def test_the_widest_gap_gives_lambda_and_beta():
    found = suggest(with_speeds(10, 31, 11, 30, 10, 29, 9, 30))
    assert [worker.name for worker in found.fast] == ["w2", "w4", "w6", "w8"]
    assert (found.lam, found.beta, found.r_star) == (Fraction(1, 2), 3, 3)


def test_workers_that_are_alike_keep_their_order():
    speeds = with_speeds(10, 12, 9, 11, 13)
    assert fastest_first(speeds) == list(speeds)
    assert (suggest(speeds).lam, suggest(speeds).beta) == (Fraction(3, 5), 1)


def test_a_large_cluster_is_not_given_a_huge_plan():
    assert suggest(with_speeds(*[50] * 50, *[10] * 50)).r_star == 1
