"""Sort with a straggler and with a killed worker, beside plain Dask. Needs root.

    python -m examples.benchmark_faults [--size MB] [--rate RATE] [--repeats N]

K = 8, λ = 0.5 and r* = 2 on a shared medium. Worker w1 is a fast server, and w8 a slow one.
With N = 12 each reducer has three functions, so all the others share a lost reducer's work.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable

import click

from examples.lab import bench
from examples.lab.bench import Data, Result, median, print_row
from examples.lab.cluster import Cluster
from examples.lab.network import unavailable

SLOWDOWN = 10
TURN = 0.01  # seconds for which a straggler runs at a time


def straggling(cluster: Cluster, data: Data, how: str, worker: int, usual: float) -> Result:
    """The worker is stopped for 90 ms in every 100, as a container at its CPU quota is."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(TURN):
            cluster.signal(worker, signal.SIGSTOP)
            done.wait(TURN * (SLOWDOWN - 1))
            cluster.signal(worker, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        return bench.sort(cluster, data, how)
    finally:
        done.set()
        thread.join()


def killed(cluster: Cluster, data: Data, how: str, worker: int, usual: float) -> Result:
    """The worker and its nanny are killed halfway through the undisturbed time."""
    due = time.monotonic() + usual / 2

    def kill() -> None:
        if time.monotonic() > due:
            cluster.stop(worker)

    result = bench.sort(cluster, data, how, kill)
    cluster.start_workers([worker])
    bench.warm_up(cluster, [how])
    return result


FAULTS: dict[str, tuple[Callable[[Cluster, Data, str, int, float], Result], int]] = {
    "w8 (slow) ten times slower": (straggling, 8),
    "w1 (fast) ten times slower": (straggling, 1),
    "w8 (slow) killed": (killed, 8),
    "w1 (fast) killed": (killed, 1),
}


@click.command(help=__doc__)
@click.option("--size", default=400, show_default=True, help="Megabytes of input.")
@click.option("--rate", default="100mbit", show_default=True, help="Of the medium, as for tc.")
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1))
def main(size: int, rate: str, repeats: int) -> None:
    if reason := unavailable():
        sys.exit(reason)
    coded = f"{bench.asymmetric(8, 2)} --link-rate {rate}"
    contenders = {"Coded": coded, "Coded, N = 12": f"{coded} --N 12", "Plain Dask": "loose"}
    with (
        bench.random_records(size * 10**6) as data,
        bench.warm_cluster(
            8, lambda network: network.share_medium(rate), contenders.values()
        ) as cluster,
    ):
        calm = bench.side_by_side(cluster, data, contenders, repeats)
        print_row("Fault", *contenders, header=True)
        print_row("None", *map(bench.timing, calm.values()))
        for fault, (disturbed, worker) in FAULTS.items():
            cells = [fault]
            for name, how in contenders.items():
                usual = median(calm[name]).seconds
                runs = [disturbed(cluster, data, how, worker, usual) for _ in range(repeats)]
                lost = ", ".join(median(runs).report.get("lost", ()))
                ratio = f"{median(runs).seconds / usual:.2f}×"
                cells.append(f"{bench.timing(runs)}, {ratio}" + f", without {lost}" * bool(lost))
            print_row(*cells)


if __name__ == "__main__":
    main()
