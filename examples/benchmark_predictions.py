"""Time fixed plans on measured clusters, and record all that the planner needs to predict them.

    python -m examples.benchmark_predictions > tests/planner/measured.jsonl

Needs Linux and iproute2. tests/planner/test_predictions.py holds the cost model to these times.
"""

import json
from functools import partial
from pathlib import Path
from statistics import median

from distributed import Client

import design
import executor
from design.planner import Costs, Workload, cluster_text
from examples.lab import bench
from examples.lab.data import check_sorted
from executor.connect import on_loop
from executor.files.client.api import file_submission
from executor.files.client.automatic import find_file_holders, planner_files, with_costs
from executor.lab.network import ClosedNetwork
from executor.planning.assignment import describe
from executor.settings import Settings

K = 8
SIZE = 120_000_000
REPEATS = 3
NETWORKS = ("shared 100mbit", "switched 100mbit", "switched 1gbit")
#: Arguments of `design.build`, and a transport.
PLANS = (
    ({"K": 8, "scheme": "conventional", "r": 1}, "unicast"),
    ({"K": 8, "scheme": "conventional", "r": 3}, "multicast"),
    ({"K": 4, "scheme": "conventional", "r": 2}, "multicast"),
    ({"K": 8, "lam": "1/2", "r_star": 2}, "multicast"),
    ({"K": 8, "lam": "1/2", "r_star": 2, "scheme": "uncoded"}, "unicast"),
)


def limit(name: str, network: ClosedNetwork) -> None:
    kind, rate = name.split()
    if kind == "shared":
        network.share_medium(rate)
    else:
        network.limit_links(dict.fromkeys(range(1, K + 1), rate))


async def as_the_planner_sees_it(client: Client, folder: Path) -> dict[str, object]:
    submission = file_submission("sort", folder, None, False, "utf-8", Settings("auto"))
    file_holders = await find_file_holders(client, submission, submission.surveys(client))
    found = await describe(client, submission.settings)
    tried = await with_costs(
        client, submission.job, file_holders, found, Workload(planner_files(file_holders))
    )
    assert tried
    return {
        "cluster": cluster_text(found.cluster),
        "costs_scale": round(found.costs.start / Costs().start, 3),
        "size": tried.size,
        "map_ratio": round(tried.map_ratio, 3),
        "reduce_ratio": round(tried.reduce_ratio, 3),
    }


def record(data: bench.Data, client: Client) -> dict[str, object]:
    output = data.folder.with_name("output")

    def seconds(arguments: dict[str, object], transport: str) -> float:
        plan = design.build(**arguments)
        options = {"fast": [f"w{n + 1}" for n in range(len(plan.fast))], "transport": transport}
        report = executor.run(
            "sort", data.folder, output, plan=plan, client=client, overwrite=True, **options
        )
        check_sorted(output, data.checksum)
        return report.seconds["total"]

    seconds(*PLANS[1])  # workers import and connect
    facts = on_loop(client, as_the_planner_sees_it(client, data.folder))
    turns = [[seconds(*plan) for plan in PLANS] for _ in range(REPEATS)]
    runs = []
    for (arguments, transport), *times in zip(PLANS, *turns, strict=True):
        runs.append({"plan": arguments, "transport": transport, "seconds": median(times)})
    return {**facts, "runs": runs}


def main() -> None:
    bench.require_network()
    with bench.random_records(SIZE) as data:
        for name in NETWORKS:
            with bench.lab_cluster(K, partial(limit, name), private_disks=False) as cluster:
                recorded = cluster.on_client(partial(record, data))
            print(json.dumps({"network": name, **recorded}), flush=True)


if __name__ == "__main__":
    from examples import benchmark_predictions  # so that the client's process can import `record`

    benchmark_predictions.main()
