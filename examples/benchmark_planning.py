"""How long the planner takes, and how good its plans are: see docs/benchmarks.md.

python -m examples.benchmark_planning
"""

import random
import resource
import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from multiprocessing import get_context

import numpy  # noqa: F401  (Dask has loaded it before a job is planned, so it is not timed)

from design import Batch, Plan, Server

MBIT = 125_000


def for_storage(K: int, low: int, high: int, equal: bool) -> list[str]:
    from design.planner import least_load

    rng = random.Random(1)
    storage = [Fraction(rng.randint(low, high), 100) for _ in range(K)]
    found = least_load(storage, [Fraction(1, K)] * K if equal else None)
    return _loads(found.plan, found.bound)


def for_placement(K: int, files: int) -> list[str]:
    from design.planner import best_shuffle

    rng = random.Random(1)
    names = [f"w{k}" for k in range(K)]
    servers = tuple(Server(name, "fast", (k,)) for k, name in enumerate(names))
    batches = tuple(Batch(Fraction(1, files), tuple(rng.sample(names, 3))) for _ in range(files))
    found = best_shuffle(Plan(servers, batches, ()))
    return _loads(found.plan, found.bound)


def _loads(plan: Plan, bound: Fraction) -> list[str]:
    loads = (f"{float(load):.3f}" for load in (plan.uncoded_load, plan.load, bound))
    return [*loads, f"{len(plan.batches):,}", f"{len(plan.messages):,}"]


def for_time(K: int, files: int, copies: int, size: int, network: str, mbit: int) -> list[str]:
    from design.planner import Cluster, File, Node, Workload, choose

    rng = random.Random(1)
    names = [f"w{k}" for k in range(K)]
    cluster = Cluster(
        tuple(map(Node, names)), "shared" if network == "shared" else "switched", mbit * MBIT
    )
    held = (File(str(n), size // files, tuple(rng.sample(names, copies))) for n in range(files))
    choice = choose(cluster, Workload(tuple(held)), ["unicast", "multicast", "relay"])
    return [choice.kind, f"{choice.predicted.seconds:,.1f}", f"{choice.plain.seconds:,.1f}"]


CASES = {
    "8 servers storing 20–60%, equal shares": partial(for_storage, 8, 20, 60, True),
    "The same, shares chosen": partial(for_storage, 8, 20, 60, False),
    "100 servers storing 2–20%, equal shares": partial(for_storage, 100, 2, 20, True),
    "The same 100, shares chosen": partial(for_storage, 100, 2, 20, False),
    "80 files on 8 servers": partial(for_placement, 8, 80),
    "400 files on 16": partial(for_placement, 16, 400),
    "2,000 files on 32": partial(for_placement, 32, 2000),
    "8, 80 × 3, 400 MB, shared 100 Mbit/s": partial(for_time, 8, 80, 3, 4 * 10**8, "shared", 100),
    "The same, switched": partial(for_time, 8, 80, 3, 4 * 10**8, "switched", 100),
    "The same, switched 1 Gbit/s": partial(for_time, 8, 80, 3, 4 * 10**8, "switched", 1000),
    "32, 2,000 × 3, 100 GB, shared 1 Gbit/s": partial(
        for_time, 32, 2000, 3, 10**11, "shared", 1000
    ),
    "432, 432 × 1, 432 GB, switched": partial(for_time, 432, 432, 1, 432 * 10**9, "switched", 1000),
    "1,000, 1,000 × 1, 1 TB, switched": partial(for_time, 1000, 1000, 1, 10**12, "switched", 1000),
}


def timed(case: Callable[[], list[str]]) -> list[str]:
    start = time.perf_counter()
    cells = case()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return [*cells, f"{time.perf_counter() - start:.2f}", str(peak)]


if __name__ == "__main__":
    for title, case in CASES.items():
        with get_context("spawn").Pool(1) as pool:  # a fresh process, so that imports count
            print("|", " | ".join([title, *pool.apply(timed, (case,))]), "|", flush=True)
