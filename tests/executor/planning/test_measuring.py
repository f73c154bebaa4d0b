"""The trials, on networks and processors whose readings are calculated."""

import asyncio
from fractions import Fraction

import pytest

from executor.planning import trials
from executor.planning.cluster import Member
from executor.planning.description import as_cluster
from executor.planning.measuring import Trials
from executor.planning.remembering import Measurement
from executor.settings import Settings

MBIT = 119_040  # of payload


def fair_shares(flows, limits):
    """All flows grow alike, each until one of the `limits` that it is under is reached."""
    rates, growing = dict.fromkeys(sorted(flows), Fraction()), set(flows)
    while growing:
        step, full = min(
            ((rate - sum(map(rates.get, under))) / len(under & growing), sorted(under))
            for rate, under in limits
            if under & growing
        )
        rates.update({flow: rates[flow] + step for flow in growing})
        growing -= set(full)
    return {flow: float(int(rate)) for flow, rate in rates.items()}


class Calculated(Trials):
    def __init__(self, links, medium):
        super().__init__(lambda *_: asyncio.sleep(0), list(links))
        self.rates, self.medium = links, medium

    async def _flows(self, peers):
        flows = {(peer, worker) for worker, some in peers.items() for peer in some}
        limits = [
            (rate * MBIT, {flow for flow in flows if flow[end] == worker})
            for worker, rate in self.rates.items()
            for end in (0, 1)
        ]
        return fair_shares(flows, [*limits, ((self.medium or 10**6) * MBIT, flows)])


@pytest.mark.parametrize(
    ("links", "medium", "expected"),
    [
        ([100] * 8, None, [100] * 8),
        ([1000] * 8, 100, [100] * 8),
        ([1000] * 4 + [25] * 4, None, [1000] * 4 + [25] * 4),
        ([10, 25, 50, 100, 200], None, [10, 25, 50, 100, 200]),
        # All together carry little more than the best, which its peers cannot fill.
        ([10, 16, 25, 50, 200], None, [10, 16, 25, 50, 100]),
    ],
)
def test_a_network_is_read_as_it_is(links, medium, expected):
    found = asyncio.run(Calculated({f"w{n}": rate for n, rate in enumerate(links)}, medium).links())
    assert found.shared == bool(medium)
    assert [rate / 125_000 for _, rate in sorted(found.rates.items())] == pytest.approx(expected)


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
    async def ask(worker, request):
        return trials.Speed(by_clock=1e7, by_processor=1e7)

    hardware = {
        f"w{n}": trials.Hardware("host", len(own), 10**9, frozenset(own))
        for n, own in enumerate(affinities)
    }
    found = Measurement(asyncio.run(Trials(ask, list(hardware)).processors(hardware)))
    cluster = as_cluster(found, [Member(name, name) for name in hardware], Settings())
    assert [node.cores for node in cluster.servers] == cores
    assert [node.speed == 1e7 for node in cluster.servers] == [own is None for own in cores]
