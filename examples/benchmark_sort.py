"""Sort on a closed network, beside plain Dask on the same disks. Needs Linux and iproute2.

    python -m examples.benchmark_sort [--size MB] [--repeats N] [--only NAME[=RUNS]]... [CASE]...

Every output is checked. Times are of the whole client process, and bytes are the kernels' counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click

from examples.lab import bench, disks
from examples.lab.bench import FEW_TRANSFERS, Contender, Result, asymmetric, median, print_row
from examples.lab.disks import Layout
from executor.lab.network import ClosedNetwork

BASELINE = "Dask all-to-all"
EVERYTHING = disks.everywhere(24)
SLOW = "--link-rate 100mbit"
QUICK = "--link-rate 1gbit"
THIN = "w5,w6,w7,w8"


@dataclass(frozen=True)
class Case:
    title: str
    rate: str
    shared: bool
    contenders: Mapping[str, Contender]
    K: int = 8
    #: Of the links of the second half of the workers.
    thin_rate: str | None = None
    #: Input and memory limit, as multiples of --size.
    scale: int = 1
    memory: float | None = None
    #: Start each worker as a user does. Forks start far sooner.
    nannies: bool = False

    def limit(self, network: ClosedNetwork) -> None:
        if self.shared:
            network.share_medium(self.rate)
        else:
            slow = self.thin_rate or self.rate
            hosts = range(1, self.K + 1)
            network.limit_links({n: self.rate if n <= self.K // 2 else slow for n in hosts})


def shares(K: int, r_star: int, files: int) -> Layout:
    return disks.planned(f"r* = {r_star}", f"--K {K} --lambda 0.5 --r-star {r_star}", files)


def many(layout: Layout, name: str, how: str) -> dict[str, Contender]:
    """Our plan for many workers, beside Dask without and with the use of its extra copies."""
    return {
        BASELINE: Contender(f"numpy {FEW_TRANSFERS}", layout, 1),
        "Dask using copies": Contender(f"numpy --keep-own {FEW_TRANSFERS}", layout, 1),
        name: Contender(how, layout),
    }


HALVES = shares(8, 2, 24)
THREE_QUARTERS = shares(8, 3, 16)
CONVENTIONAL = "--K 8 --scheme conventional --r 3"
EIGHTHS = disks.planned("r = 3", CONVENTIONAL, 56)
RESOLVABLE = "--K 64 --lambda 12/64 --scheme resolvable --r-star 3"
QUARTERS = disks.planned("resolvable", RESOLVABLE, 832)
SIXTY_FOUR = f"{RESOLVABLE} {bench.fast_workers(12)} --transport multicast {SLOW}"


def eight(rate: str = "", tuning: str = "", runs: int | None = None) -> dict[str, Contender]:
    """Our plans at r = 3, each beside the best plain Dask on its disks."""
    conventional = f"{CONVENTIONAL} {bench.fast_workers(8)} --transport multicast {rate}"
    return {
        BASELINE: Contender("numpy", HALVES, runs),
        "Dask using copies": Contender(f"numpy --keep-own {tuning}", HALVES, runs),
        "uncoded": Contender(f"{asymmetric(8, 2, 'unicast')} --scheme uncoded", HALVES, runs),
        "asymmetric": Contender(f"{asymmetric(8, 2)} {rate}", HALVES),
        "Dask using copies, r = 3": Contender(f"numpy --keep-own {tuning}", EIGHTHS, runs),
        "conventional": Contender(conventional, EIGHTHS),
        "dask.dataframe": Contender("dataframe", EVERYTHING, runs),
        "Dask reading everything": Contender("numpy --keep-own --reducers 2", EVERYTHING),
    }


def more_copies(rate: str, tuning: str, runs: int | None = None) -> dict[str, Contender]:
    return {
        "Dask using copies, r* = 3": Contender(f"numpy --keep-own {tuning}", THREE_QUARTERS, runs),
        "asymmetric, r* = 3": Contender(f"{asymmetric(8, 3)} {rate}", THREE_QUARTERS),
    }


CASES = {
    "shared-100": Case(
        "Shared 100 Mbit/s",
        "100mbit",
        True,
        {
            **eight(SLOW, FEW_TRANSFERS, runs=1),
            **more_copies(SLOW, FEW_TRANSFERS, runs=1),
            "asymmetric, no rate given": Contender(asymmetric(8, 2), HALVES),
            "asymmetric, unicast": Contender(asymmetric(8, 2, "unicast"), HALVES, 1),
        },
        nannies=True,
    ),
    "shared-1000": Case(
        "Shared 1 Gbit/s",
        "1gbit",
        True,
        {**eight(QUICK, "--reducers 4"), **more_copies(QUICK, "--reducers 4")},
    ),
    "switched-100": Case("Switched 100 Mbit/s", "100mbit", False, eight()),
    "switched-1000": Case("Switched 1 Gbit/s", "1gbit", False, eight()),
    "relay": Case(
        "Slow servers on 25 Mbit/s links, fast ones on 1 Gbit/s",
        "1gbit",
        False,
        {
            BASELINE: Contender("numpy", HALVES, 1),
            "Dask without the thin links": Contender(f"numpy --keep-own --spare {THIN}", HALVES),
            "unicast": Contender(asymmetric(8, 2, "unicast"), HALVES, 1),
            "relay": Contender(asymmetric(8, 2, "relay"), HALVES),
            "multicast": Contender(asymmetric(8, 2), HALVES),
        },
        thin_rate="25mbit",
    ),
    "sixteen": Case(
        "K = 16, shared 100 Mbit/s",
        "100mbit",
        True,
        many(shares(16, 4, 560), "asymmetric", f"{asymmetric(16, 4)} {SLOW}"),
        K=16,
    ),
    "twenty": Case(
        "K = 20, shared 100 Mbit/s",
        "100mbit",
        True,
        many(shares(20, 5, 2520), "asymmetric", f"{asymmetric(20, 5)} {SLOW}"),
        K=20,
    ),
    "sixty-four": Case(
        "K = 64, shared 100 Mbit/s",
        "100mbit",
        True,
        many(QUARTERS, "resolvable", SIXTY_FOUR),
        K=64,
    ),
    "tasks": Case(
        "One round on 48 workers",
        "1gbit",
        False,
        {
            "asymmetric": Contender(
                f"{asymmetric(48, 1, 'unicast')} --rounds 1", shares(48, 1, 576), 1
            )
        },
        K=48,
    ),
    "memory": Case(
        "Ten times the input with 1 GB limits, shared 100 Mbit/s",
        "100mbit",
        True,
        {"asymmetric": Contender(f"{asymmetric(8, 2)} {SLOW}", HALVES, 1)},
        scale=10,
        memory=2.5,
        nannies=True,
    ),
}
CHARTED = list(CASES)[:4]
COLUMNS = (
    *("Sort", "Disks", "Seconds", "Over all-to-all", "Over the best Dask"),
    *("Sent / input", "Tasks", "Peak MB", "Phases"),
)


def run(case: Case, chosen: Mapping[str, Contender], size: int) -> dict[str, list[Result]]:
    limits = ["--memory-limit", str(int(case.memory * size))] if case.memory else []
    with bench.lab_cluster(case.K, case.limit, limits, case.nannies) as cluster:
        bench.warm_up(cluster, (contender.how for contender in chosen.values()))
        return bench.side_by_side(cluster, size * case.scale, chosen)


def print_table(case: Case, results: Mapping[str, Sequence[Result]], size: int) -> None:
    seconds = {name: median(runs).seconds for name, runs in results.items()}
    best: dict[Layout, float] = {}
    for name in sorted(seconds, key=seconds.__getitem__):
        if bench.is_peer(case.contenders[name].how):
            best.setdefault(case.contenders[name].layout, seconds[name])
    print(f"\n### {case.title}\n")
    print_row(*COLUMNS, header=True)
    for name, runs in results.items():
        typical = median(runs)
        layout = case.contenders[name].layout
        gains = (
            f"{peer / typical.seconds:.2f}×" if peer else ""
            for peer in (seconds.get(BASELINE), best.get(layout))
        )
        sent = f"{sum(typical.sent) / size:.3f}"
        if case.thin_rate:
            sent += f", slow servers {sum(typical.sent[case.K // 2 + 1 :]) / size:.3f}"
        peak = max(run.peak_memory for run in runs) // 10**6
        tasks = typical.report.get("tasks", "")
        print_row(
            name, layout.title, bench.timing(runs), *gains, sent, tasks, peak, typical.phases()
        )


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--size", default=400, show_default=True, help="Megabytes of input.")
@bench.choice_options
@click.option("--chart", "picture", metavar="FILE", help="Draw the median times.")
def main(
    cases: tuple[str, ...], size: int, repeats: int, only: tuple[str, ...], picture: str | None
) -> None:
    bench.require_network()
    times = {}
    for case in (CASES[name] for name in cases or CHARTED):
        results = run(case, bench.choose(case.contenders, only, repeats), size * 10**6)
        print_table(case, results, size * 10**6 * case.scale)
        times[case.title] = {name: median(runs).seconds for name, runs in results.items()}
    if picture:
        from examples.lab import chart

        chart.bars(times, f"Seconds to sort {size} MB: shorter is better").savefig(picture, dpi=110)


if __name__ == "__main__":
    main()
