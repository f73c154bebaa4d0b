"""Sort on a closed network, beside Dask's own sorts. Needs root, iproute2 and nftables.

    python -m examples.benchmark_sort [--size MB] [--repeats N] [--chart FILE] [CASE...]

Every output is checked. Times are of the whole client process, and bytes are the kernels' counts.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import click

from design import parameters, units
from design.planner import timing
from examples.lab import bench, chart
from examples.lab.bench import Data, Result, asymmetric, median, print_row
from examples.lab.cluster import Cluster
from examples.lab.network import Network, unavailable

PEER = "tuned numpy"
PLAIN = {"dask.dataframe": "dataframe", PEER: "numpy"}


@dataclass(frozen=True)
class Case:
    title: str
    rate: str
    shared: bool
    contenders: Mapping[str, str]
    K: int = 8
    thin_rate: str | None = None
    #: Input and memory limit, as multiples of --size.
    scale: int = 1
    memory: float | None = None
    extra: Mapping[str, str] = field(default_factory=dict)

    def limit(self, network: Network) -> None:
        if self.shared:
            network.share_medium(self.rate)
        else:
            slow = self.thin_rate or self.rate
            hosts = range(1, self.K + 1)
            network.limit_links({n: self.rate if n <= self.K // 2 else slow for n in hosts})


def schemes(rate: str = "") -> dict[str, str]:
    """Our three plans at r = 3."""
    ours = {
        "uncoded": f"{asymmetric(8, 2, 'unicast')} --scheme uncoded",
        "conventional": f"--K 8 --scheme conventional --r 3 --transport multicast {rate}",
        "asymmetric": f"{asymmetric(8, 2)} {rate}",
    }
    return {**PLAIN, **ours}


SLOW, QUICK = "--link-rate 100mbit", "--link-rate 1gbit"
CASES = {
    "shared-100": Case(
        "Shared 100 Mbit/s",
        "100mbit",
        True,
        schemes(SLOW),
        extra={
            "asymmetric, no rate given": asymmetric(8, 2),
            "asymmetric, r* = 3": f"{asymmetric(8, 3)} {SLOW}",
            "asymmetric, unicast": asymmetric(8, 2, "unicast"),
        },
    ),
    "shared-1000": Case(
        "Shared 1 Gbit/s",
        "1gbit",
        True,
        schemes(QUICK),
        extra={
            "asymmetric, no rate given": asymmetric(8, 2),
            "asymmetric, r* = 3": f"{asymmetric(8, 3)} {QUICK}",
        },
    ),
    "switched-100": Case("Switched 100 Mbit/s", "100mbit", False, schemes()),
    "switched-1000": Case("Switched 1 Gbit/s", "1gbit", False, schemes()),
    "sixteen": Case(
        "K = 16, shared 100 Mbit/s",
        "100mbit",
        True,
        {
            PEER: "numpy",
            "asymmetric, r* = 2": f"{asymmetric(16, 2)} {SLOW}",
            "asymmetric, r* = 4, 560 batches": f"{asymmetric(16, 4)} {SLOW}",
        },
        K=16,
    ),
    "batches": Case(
        "K = 20, shared 100 Mbit/s",
        "100mbit",
        True,
        {PEER: "numpy", "asymmetric, r* = 5, 2,520 batches": f"{asymmetric(20, 5)} {SLOW}"},
        K=20,
    ),
    "relay": Case(
        "Slow servers on 25 Mbit/s links, fast ones on 1 Gbit/s",
        "1gbit",
        False,
        {PEER: "numpy", **{t: asymmetric(8, 2, t) for t in ("unicast", "relay", "multicast")}},
        thin_rate="25mbit",
    ),
    "memory": Case(
        "Ten times the input with 1 GB limits, shared 100 Mbit/s",
        "100mbit",
        True,
        {"asymmetric": f"{asymmetric(8, 2)} {SLOW}"},
        scale=10,
        memory=2.5,
    ),
}
CHARTED = list(CASES)[:4]


def predictor(case: Case, cluster: Cluster, data: Data) -> Callable[[str], float | None]:
    """What `design advise` predicts, given speeds from one run's report, as a user would."""
    with bench.random_records(min(data.size, 400_000_000)) as trial:
        busy = bench.sort(cluster, trial, asymmetric(case.K, case.K // 2 - 1)).report["seconds"]
    fast = case.K // 2
    maps, reduces = trial.size * (1 - 1 / fast) / busy["map"], trial.size / fast / busy["reduce"]
    thin = (fast, units.rate(case.thin_rate, "rate")) if case.thin_rate else ()
    model = timing.Cluster([maps] * case.K, units.rate(case.rate, "rate"), case.shared, True, *thin)
    job = timing.Job(data.size, data.size, reduces / maps)

    def predict(how: str) -> float | None:
        if how in bench.PEERS:
            return timing.plain(model, job).seconds if how == "numpy" else None
        given = dict(zip(how.split()[::2], how.split()[1::2], strict=True))
        setting = parameters.resolve(
            case.K,
            given.get("--lambda"),
            r_star=given.get("--r-star"),
            r=given.get("--r"),
            scheme=given.get("--scheme", "asymmetric"),
        )
        return timing.coded(model, job, setting, given["--transport"]).seconds

    return predict


def run(case: Case, size: int, repeats: int) -> dict[str, list[Result]]:
    contenders = {**case.contenders, **case.extra}
    limits = ["--memory-limit", str(int(case.memory * size))] if case.memory else []
    with (
        bench.random_records(size * case.scale) as data,
        bench.warm_cluster(case.K, case.limit, contenders.values(), limits) as cluster,
    ):
        predict = predictor(case, cluster, data)
        results = bench.side_by_side(cluster, data, contenders, repeats)
    print(f"\n### {case.title}\n")
    columns = "Sort", "Seconds", "Speed-up", "Advised", "Sent / input", "Peak MB", "Phases"
    print_row(*columns, header=True)
    for name, runs in results.items():
        typical, advised = median(runs), predict(contenders[name])
        sent = f"{sum(typical.sent) / data.size:.3f}"
        if case.thin_rate:
            sent += f", slow servers {sum(typical.sent[case.K // 2 + 1 :]) / data.size:.3f}"
        gain = f"{median(results[PEER]).seconds / typical.seconds:.2f}×" if PEER in results else ""
        peak = max(run.peak_memory for run in runs) // 10**6
        advice = f"{advised:.1f}" if advised else ""
        print_row(name, bench.timing(runs), gain, advice, sent, peak, typical.phases())
    return results


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--size", default=400, show_default=True, help="Megabytes of input.")
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1))
@click.option("--chart", "picture", metavar="FILE", help="Draw the median times.")
def main(cases: tuple[str, ...], size: int, repeats: int, picture: str | None) -> None:
    if reason := unavailable():
        sys.exit(reason)
    times = {}
    for case in (CASES[name] for name in cases or CHARTED):
        results = run(case, size * 10**6, repeats)
        times[case.title] = {name: median(results[name]).seconds for name in case.contenders}
    if picture:
        chart.bars(times, f"Seconds to sort {size} MB: shorter is better").savefig(picture, dpi=110)


if __name__ == "__main__":
    main()
