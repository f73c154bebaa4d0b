"""Sort with a straggler and with a killed worker, beside plain Dask.

    python -m examples.benchmark_faults [--K 8|64] [--fault NAME]... [--only NAME[=RUNS]]...

The medium is a shared 100 Mbit/s, and each worker holds only its share of the input. Worker w1
is a fast server, and the last worker a slow one. K = 8 has λ = 0.5 and r* = 2, and K = 64 the sort
benchmark's resolvable plan.
"""

import time
from collections.abc import Callable, Sequence

import click

from examples.benchmark_sort import HALVES, QUARTERS, SIXTY_FOUR, SLOW
from examples.lab import bench
from examples.lab.bench import Contender, Data, Result, median, print_row
from executor.lab.cluster import LabCluster

SLOWDOWN = 10


def straggling(cluster: LabCluster, data: Data, how: str, worker: int, usual: float) -> Result:
    """The worker is stopped for 90 ms in every 100, as a container at its CPU quota is."""
    with cluster.slowed([worker], SLOWDOWN):
        return bench.sort(cluster, data, how)


def killed(cluster: LabCluster, data: Data, how: str, worker: int, usual: float) -> Result:
    """The worker is killed halfway through the undisturbed time."""
    due = time.monotonic() + usual / 2

    def kill() -> None:
        if time.monotonic() > due:
            cluster.stop(worker)

    result = bench.sort(cluster, data, how, kill)
    if worker in cluster.processes:
        raise click.ClickException(
            f"the sort took {result.seconds:.1f} s, and ended before the kill"
        )
    return result


Fault = Callable[[LabCluster, Data, str, int, float], Result]

#: What happens, and whether to a fast server.
FAULTS: dict[str, tuple[Fault, bool]] = {
    "slow-straggles": (straggling, False),
    "fast-straggles": (straggling, True),
    "slow-killed": (killed, False),
    "fast-killed": (killed, True),
}
CODED = f"{bench.asymmetric(8, 2)} {SLOW}"
CONTENDERS = {
    8: {
        "Coded": Contender(CODED, HALVES),
        "Coded, N = 12": Contender(f"{CODED} --N 12", HALVES),
        "Plain Dask": Contender("numpy --loose", HALVES, 1),
    },
    64: {"Coded": Contender(SIXTY_FOUR, QUARTERS)},
}


def disturbed(
    cluster: LabCluster, data: Data, contender: Contender, fault: Fault, worker: int, usual: float
) -> Result:
    if dead := [n for n in range(1, cluster.network.hosts) if n not in cluster.processes]:
        cluster.start_workers(dead)
        bench.warm_up(cluster, [contender.how])
    bench.lay_out(cluster, data, contender.layout)
    return fault(cluster, data, contender.how, worker, usual)


def cell(runs: Sequence[Result], usual: float) -> str:
    lost = ", ".join(median(runs).report.get("lost", ()))
    ratio = f"{median(runs).seconds / usual:.2f}×"
    text = f"{bench.timing(runs)}, {ratio}"
    return f"{text}, without {lost}" if lost else text


@click.command(help=__doc__)
@click.option("--K", "K", default=8, show_default=True, type=click.Choice(CONTENDERS))
@click.option("--size", default=400, show_default=True, help="Megabytes of input.")
@click.option("--fault", "faults", multiple=True, type=click.Choice(FAULTS), help="[default: all]")
@bench.choice_options
def main(K: int, size: int, faults: tuple[str, ...], repeats: int, only: tuple[str, ...]) -> None:
    bench.require_network()
    contenders = bench.choose(CONTENDERS[K], only, repeats)
    layout = CONTENDERS[K]["Coded"].layout
    with (
        bench.random_records(size * 10**6, layout.files) as data,
        bench.lab_cluster(K, lambda network: network.share_medium("100mbit")) as cluster,
    ):
        bench.warm_up(cluster, (contender.how for contender in contenders.values()))
        calm = bench.side_by_side(cluster, size * 10**6, contenders)
        print_row("Fault", *contenders, header=True)
        print_row("none", *map(bench.timing, calm.values()))
        for title in faults or FAULTS:
            fault, is_fast = FAULTS[title]
            cells = [title]
            for name, contender in contenders.items():
                usual = median(calm[name]).seconds
                worker = 1 if is_fast else K
                runs = [
                    disturbed(cluster, data, contender, fault, worker, usual)
                    for _ in range(contender.runs or 1)
                ]
                cells.append(cell(runs, usual))
            print_row(*cells)


if __name__ == "__main__":
    main()
