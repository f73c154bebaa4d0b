"""No plan options, on a closed network whose workers each have a disk of their own."""

import json
import signal
import subprocess

import pytest

from examples.lab import bench, disks
from executor.lab.cluster import dask_cluster, environment
from executor.lab.network import closed_network, unavailable

pytestmark = pytest.mark.skipif(bool(REASON := unavailable("nft")), reason=REASON or "")

MBIT = 125_000


@pytest.fixture(scope="module")
def lab():
    with closed_network(5) as network:
        network.share_medium("50mbit")
        with dask_cluster(4, network, private_disks=True, forked=True) as cluster:
            yield cluster


def measure(cluster):
    words = "-m", "executor", "measure", "--json", "--transport", "auto", "--scheduler"
    command = [*cluster.python(), *words, cluster.address]
    return json.loads(subprocess.check_output(command, env=environment()))


def test_multicast_that_is_blocked_is_found_out(lab):
    with lab.network.impaired("drop"):
        assert measure(lab)["multicast_rate"] == 0


def test_scattered_copies_are_coded_and_outlive_a_worker(lab):
    found = measure(lab)
    assert found["network"] == "shared"
    assert 25 * MBIT < found["multicast_rate"] <= found["rate"] < 100 * MBIT
    with bench.random_records(24_000_000, 24) as data:
        bench.lay_out(lab, data, disks.scattered(2, 24))
        result = bench.sort(lab, data, "--transport auto --patience inf")
        assert result.report["why"].startswith("a coded shuffle by multicast")
        assert sum(result.sent) < 0.4 * data.size  # each copy alone would leave 0.5 to send

        before, killed = lab.network.sent(), []

        def kill_the_first_sender():
            sent = [now - then for now, then in zip(lab.network.sent(), before, strict=True)]
            if not killed and max(sent[1:]) > 500_000:
                killed.append(sent.index(max(sent[1:]), 1))
                lab.signal(*killed, signal.SIGKILL)

        after = bench.sort(lab, data, "--patience inf", kill_the_first_sender)
        assert after.report["lost"] == [f"w{number}" for number in killed] != []
