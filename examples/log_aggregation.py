"""Find each page's median response time in a web server's log. Needs the `dataframe` extra.

    python examples/log_aggregation.py

A median needs all of a page's rows in one place, so unlike a sum it needs a whole shuffle.
The log is made up, from a fixed seed.
"""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import design
import executor


def make_log(rows: int = 120_000) -> pd.DataFrame:
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "time": pd.date_range("2026-01-01", periods=rows, freq="s"),
            "page": [f"/item/{number}" for number in random.integers(200, size=rows)],
            "milliseconds": random.lognormal(4, 1, rows).round(1),
        }
    )


def medians(rows: pd.DataFrame | dd.DataFrame) -> pd.Series | dd.Series:
    return rows.groupby("page")["milliseconds"].median()


def main() -> None:
    cluster = {"n_workers": 5, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder, Client(**cluster):
        for hour, rows in make_log().groupby(pd.Grouper(key="time", freq="3h")):
            rows.to_parquet(Path(folder, f"{hour:%d-%H}.parquet"))
        with executor.coded(design.build(5, 0.6, r_star=2), on_report=print):
            slowest = medians(dd.read_parquet(folder)).nlargest(3).compute()
    for page, milliseconds in slowest.items():
        print(f"{page}: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
