"""PageRank on links that are placed once and shuffled in every iteration.

    python examples/pagerank.py

It needs the `dataframe` extra. The same query runs on a persisted frame, whose rows are each sent
once, and on a placed one. On this local cluster messages go by unicast; where there is
multicast, pass `transport="auto"` to `place` and `coded` to send half as much.
The links are made up, from a fixed seed.
"""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import design
import executor

PAGES = 10_000
LINKS = 600_000
ITERATIONS = 3
DAMPING = 0.85


def make_links(pages: int = PAGES, count: int = LINKS) -> pd.DataFrame:
    """`share` is the part of its source's rank that a link passes on."""
    random = np.random.default_rng(0)
    sources = random.integers(pages, size=count)
    targets = pages * random.random(count) ** 1.2
    links = pd.DataFrame({"source": sources, "target": targets.astype(int)})
    return links.assign(share=1 / links.groupby("source").target.transform("size"))


def iterate(links: dd.DataFrame, ranks: pd.Series) -> pd.Series:
    flows = links.merge(ranks.rename_axis("source").reset_index(name="rank"), on="source")
    flows = flows.assign(flow=flows["rank"] * flows["share"])
    gained = flows.groupby("target").flow.sum(split_out=6).compute()
    return (1 - DAMPING) / len(ranks) + DAMPING * gained.reindex(ranks.index, fill_value=0)


def pagerank(name: str, links: dd.DataFrame) -> pd.Series:
    ranks = pd.Series(1 / PAGES, range(PAGES))
    reports = []
    with executor.coded(on_report=reports.append):
        for _ in range(ITERATIONS):
            ranks = iterate(links, ranks)
    sent = ", ".join(f"{report.wire_bytes / 1e6:.2f}" for report in reports)
    print(f"{name} ({reports[0].method}), MB sent in each iteration: {sent}")
    return ranks


def main() -> None:
    with Client(n_workers=5, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
        rows = make_links()
        parts = [rows.iloc[start::30] for start in range(30)]
        links = dd.from_delayed(client.scatter(parts), meta=rows.iloc[:0]).persist()
        pagerank("persisted", links)
        placed = executor.place(links, design.build(5, 0.6, r_star=2), on_report=print)
        ranks = pagerank("placed", placed)
    for page, rank in ranks.nlargest(3).items():
        print(f"page {page}: {rank:.6f}")


if __name__ == "__main__":
    main()
