"""The cost model against sorts that were timed. examples/benchmark_predictions.py records them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import design
from design.planner import Costs, Workload, predict, read_cluster

LINES = (Path(__file__).parent / "measured.jsonl").read_text().splitlines()


@pytest.fixture(params=map(json.loads, LINES), ids=lambda recorded: recorded["network"])
def times(request, tmp_path):
    """Each plan's predicted seconds, and its measured ones."""
    recorded = request.param
    (tmp_path / "cluster.toml").write_text(recorded["cluster"])
    cluster = read_cluster(tmp_path / "cluster.toml")
    costs = Costs().scaled(recorded["costs_scale"])
    workload = Workload.unplaced(
        recorded["size"], map_ratio=recorded["map_ratio"], reduce_ratio=recorded["reduce_ratio"]
    )
    times = []
    for run in recorded["runs"]:
        plan = design.build(**run["plan"])
        nodes = list(cluster.servers)
        for number, server in enumerate(plan.servers):
            nodes[number] = replace(nodes[number], name=server.name)
        renamed = replace(cluster, servers=tuple(nodes))
        predicted = predict(renamed, workload, plan, run["transport"], costs)
        times.append((predicted.seconds, run["seconds"]))
    return times


def test_each_prediction_is_near_the_measured_time(times):
    for predicted, measured in times:
        assert predicted == pytest.approx(measured, rel=0.2, abs=0.5)


def test_little_is_lost_by_running_the_plan_that_is_predicted_to_be_quickest(times):
    _, chosen = min(times)
    assert chosen < min(measured for _, measured in times) + 0.25
