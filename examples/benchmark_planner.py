"""Jobs with no plan options, beside the best plain Dask for each cluster. Needs Linux and iproute2.

    python -m examples.benchmark_planner [--size MB] [--repeats N] [--only NAME[=RUNS]]... [CASE]...

Every output is checked. Times are of the whole client process, and bytes are the kernels' counts.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import click

from examples.lab import bench, disks
from examples.lab.bench import FEW_TRANSFERS, Contender, Result, median, print_row
from examples.lab.data import check_counts, write_words
from examples.lab.disks import Layout
from executor.lab.cluster import LabCluster
from executor.lab.network import ClosedNetwork

SCATTERED = disks.scattered(3)
ONE_COPY = disks.one_copy()
EVERYTHING = disks.everywhere()
AUTO = "--transport auto"
OURS = "no plan options"
#: Of --size: text takes far longer to map than records do.
TEXT_SHARE = 1 / 8


@dataclass(frozen=True)
class Case:
    title: str
    #: In Mbit/s: of each worker's link, or once for a medium that eight share.
    rates: Sequence[int] | int
    contenders: Mapping[str, Contender]
    text: bool = False

    @property
    def K(self) -> int:
        return 8 if isinstance(self.rates, int) else len(self.rates)

    def limit(self, network: ClosedNetwork) -> None:
        if isinstance(self.rates, int):
            network.share_medium(f"{self.rates}mbit")
        else:
            network.limit_links({n: f"{rate}mbit" for n, rate in enumerate(self.rates, 1)})


def on(layout: Layout, ours: str, runs: int | None = None, **peers: str) -> dict[str, Contender]:
    """Us, and the others on the same disks. `runs` is for those others."""
    others = {name.replace("_", " "): Contender(how, layout, runs) for name, how in peers.items()}
    return {OURS: Contender(ours, layout), **others}


COPIES = "numpy --keep-own"
THIN_LINKS = [1000] * 4 + [25] * 4
UNEQUAL = [200, 100, 50, 25, 10]
THIRDS = "--K 8 --scheme conventional --r 3"
FOR_THIRDS = disks.planned("as for r = 3", THIRDS, 56)

CASES = {
    "shared": Case(
        "Shared 100 Mbit/s, `auto`",
        100,
        on(
            SCATTERED,
            AUTO,
            1,
            Dask_all_to_all="numpy",
            Dask_using_copies=f"{COPIES} {FEW_TRANSFERS}",
        ),
    ),
    "switched": Case(
        "Switched 100 Mbit/s",
        [100] * 8,
        on(SCATTERED, "", Dask_all_to_all="numpy", Dask_using_copies=COPIES),
    ),
    "one-copy": Case("Switched 100 Mbit/s", [100] * 8, on(ONE_COPY, "", Dask_all_to_all="numpy")),
    "gigabit": Case(
        "Switched 1 Gbit/s",
        [1000] * 8,
        on(SCATTERED, "", Dask_all_to_all="numpy", Dask_using_copies=COPIES),
    ),
    "thin": Case(
        "Switched 1 Gbit/s, four links of 25 Mbit/s",
        THIN_LINKS,
        on(SCATTERED, "", Dask_without_the_thin_links=f"{COPIES} --spare w5,w6,w7,w8"),
    ),
    "unequal": Case(
        "Five links of 200, 100, 50, 25 and 10 Mbit/s",
        UNEQUAL,
        on(SCATTERED, "", 1, Dask_without_the_thin_links=f"{COPIES} --spare w3,w4,w5"),
    ),
    "unequal-everything": Case(
        "Five links of 200, 100, 50, 25 and 10 Mbit/s",
        UNEQUAL,
        on(
            EVERYTHING,
            "",
            by_hand="--K 2 --scheme conventional --r 2 --fast w1,w2",
            Dask_reading_everything=f"{COPIES} --reducers 2",
        ),
    ),
    "words": Case(
        "Zipf word counts, shared 100 Mbit/s, `auto`",
        100,
        on(
            FOR_THIRDS,
            AUTO,
            coded_by_hand=f"{THIRDS} {bench.fast_workers(8)} --transport multicast",
            Dask_all_to_all="words",
        ),
        text=True,
    ),
}
COLUMNS = (
    *("Cluster", "Disks", "Job", "Seconds", "Over the best Dask", "Sent / input"),
    *("First run", "Reported", "Predicted", "Chosen"),
)


def run(case: Case, chosen: Mapping[str, Contender], size: int) -> dict[str, list[Result]]:
    """Each contender's results, in order. We have one more, first, which measures."""
    results: dict[str, list[Result]] = {name: [] for name in chosen}
    layout = case.contenders[OURS].layout
    with (
        bench.lab_cluster(case.K, case.limit) as cluster,
        (counting if case.text else sorting)(cluster, size, layout) as job,
    ):
        if OURS in chosen:
            results[OURS].append(job(chosen[OURS].how))
        for name, contender in bench.in_turns(chosen):
            results[name].append(job(contender.how))
    return results


Job = Callable[[str], Result]


@contextmanager
def sorting(cluster: LabCluster, size: int, layout: Layout) -> Iterator[Job]:
    bench.warm_up(cluster, ["", "numpy"])
    with bench.random_records(size, layout.files) as data:
        bench.lay_out(cluster, data, layout)
        yield partial(bench.sort, cluster, data)


@contextmanager
def counting(cluster: LabCluster, size: int, layout: Layout) -> Iterator[Job]:
    bench.warm_up(cluster, ["", "numpy"])
    with tempfile.TemporaryDirectory(prefix="coded-text-") as scratch:
        folder = Path(scratch, "input")
        output = Path(scratch, "output")
        counts = write_words(folder, size, layout.files)
        disks.lay_out(cluster, folder, layout)
        yield partial(count_words, cluster, counts, output)


def count_words(cluster: LabCluster, counts: Mapping[str, int], output: Path, how: str) -> Result:
    result = bench.run_job(cluster, "wordcount", how, cluster.input, output)
    check_counts(output, counts)
    shutil.rmtree(output)
    return result


def print_rows(case: Case, results: Mapping[str, list[Result]], size: int) -> None:
    peers = [median(runs) for name, runs in results.items() if name.startswith("Dask")]
    best = min((peer.seconds for peer in peers), default=0)
    place = case.title, case.contenders[OURS].layout.title
    for name, runs in results.items():
        first, *later = runs
        runs = later if name == OURS else runs
        typical = median(runs)
        row = [name, bench.timing(runs), f"{best / typical.seconds:.2f}×" if best else ""]
        row.append(f"{sum(typical.sent) / size:.3f}")
        planned = [""] * 4
        if name == OURS:
            report = typical.report
            times = first.seconds, report["seconds"]["total"], report["predicted_seconds"]
            planned = [*(f"{seconds:.1f}" for seconds in times), chosen_plan(report)]
        print_row(*place, *row, *planned)
        place = "", ""


def chosen_plan(report: Mapping[str, Any]) -> str:
    return f"{report['why'].partition(':')[0]}; L = {report['L_measured']:.3f}"


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--size", default=400, show_default=True, help="Megabytes of records.")
@bench.choice_options
@click.option("--reports", type=click.File("a"), help="Add each run's report to this file.")
def main(
    cases: tuple[str, ...], size: int, repeats: int, only: tuple[str, ...], reports: TextIO | None
) -> None:
    bench.require_network()
    print_row(*COLUMNS, header=True)
    for name in cases or CASES:
        case = CASES[name]
        amount = int(size * 10**6 * (TEXT_SHARE if case.text else 1))
        results = run(case, bench.choose(case.contenders, only, repeats), amount)
        print_rows(case, results, amount)
        if reports:
            for result in chain.from_iterable(results.values()):
                facts = {"case": name, "wall": result.seconds, **result.report}
                print(json.dumps(facts), file=reports, flush=True)


if __name__ == "__main__":
    main()
