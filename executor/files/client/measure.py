"""A fresh measurement of a cluster, as `python -m executor measure` prints it."""

import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from distributed import Client

from design.errors import notice
from design.planner import Cluster, Workload
from executor.errors import RunFailed, ServerLost
from executor.files.client.automatic import find_file_holders, planner_files, with_costs
from executor.files.client.state import Submission
from executor.planning.assignment import as_cluster, describe
from executor.planning.explicit import suggest
from executor.planning.measuring import measured
from executor.planning.workers import WorkerInfo, list_workers, scaled_up
from executor.settings import Settings


@dataclass(frozen=True)
class Overview:
    #: Of the workers that answered.
    cluster: Cluster
    speeds: Mapping[WorkerInfo, float]
    #: The rate at which it arrives, or None if it was not tried.
    multicast: float | None
    seconds: float

    def to_json(self) -> dict[str, object]:
        found = suggest(self.speeds)
        cluster = self.cluster
        return {
            "speeds": {worker.name: round(speed / 1e6, 1) for worker, speed in self.speeds.items()},
            "fast": [worker.name for worker in found.fast],
            "K": len(self.speeds),
            "lambda": str(found.lam),
            "beta": round(found.beta, 2),
            "r_star": str(found.r_star),
            "memory": {node.name: node.memory for node in cluster.servers},
            "network": cluster.network,
            "rate": cluster.rate,
            "rates": {node.name: node.rate or cluster.rate for node in cluster.servers},
            "multicast_rate": self.multicast,
            "seconds": round(self.seconds, 2),
        }

    def to_text(self) -> str:
        found = suggest(self.speeds)
        lines = []
        for worker, speed in self.speeds.items():
            role = "fast" if worker in found.fast else "slow"
            lines.append(f"{worker.name:20} {speed / 1e6:6.1f} MB/s  {role}")
        lines.append(f"λ = {found.lam}, β = {round(found.beta, 1):g}")
        if found.beta == 1:
            lines[-1] += " (they are alike)"
        fast = shlex.quote(",".join(worker.name for worker in found.fast))
        options = f"--K {len(self.speeds)} --lambda {found.lam} --r-star {found.r_star}"
        lines.append(f"Suggested: {options} --fast {fast}")
        lines.append(f"Network: {self._network()}")
        lines.append(f"Multicast: {self._multicast()}")
        return "\n".join(lines)

    def _network(self) -> str:
        nodes = self.cluster.servers
        text = f"{self.cluster.network}, {_in_bits(self.cluster.rate or 0)}"
        for rate in sorted({node.rate for node in nodes if node.rate}, reverse=True):
            names = ", ".join(node.name for node in nodes if node.rate == rate)
            text += f"; {_in_bits(rate)} for {names}"
        return text

    def _multicast(self) -> str:
        if self.multicast is None:
            return "not tried; --transport auto tries it"
        return f"arrives at {_in_bits(self.multicast)}" if self.multicast else "blocked"


def _in_bits(rate: float) -> str:
    return f"{rate * 8e-6:,g} Mbit/s"


async def measure(client: Client, settings: Settings, job: Submission | None) -> Overview:
    """The speeds are of mapping that job's input, or else of a benchmark."""
    async with scaled_up(client, 2, can_use_more=False):
        return await _measure(client, settings, job)


async def _measure(client: Client, settings: Settings, job: Submission | None) -> Overview:
    workers = await list_workers(client)
    start = time.perf_counter()
    found = await measured(client, workers, settings, fresh=True)
    answered = [worker for worker in workers if worker.address in found.processors]
    if not answered:
        raise RunFailed("no worker answered")
    if silent := [worker.name for worker in workers if worker not in answered]:
        notice(f"no answer from {', '.join(silent)}")
    seconds = time.perf_counter() - start
    cluster = as_cluster(found, answered, settings)
    ratio = await _map_ratio(client, job) if job else 1
    nodes = [replace(node, speed=node.speed and node.speed * ratio) for node in cluster.servers]
    scaled = {worker: speed * ratio for worker, speed in found.speeds(workers).items()}
    cluster = replace(cluster, servers=tuple(nodes))
    return Overview(cluster, scaled, found.multicast_rate(settings), seconds)


async def _map_ratio(client: Client, job: Submission) -> float:
    file_holders = await find_file_holders(client, job, job.surveys(client))
    found = await describe(client, job.settings, file_holders.running)
    workload = Workload(planner_files(file_holders))
    with suppress(ServerLost):
        if tried := await with_costs(client, job.job, file_holders, found, workload):
            return tried.map_ratio
    raise RunFailed("the job failed or was too slow on a sample of its input; `run` says more")
