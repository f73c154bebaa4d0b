"""Two Parquet tables to join, and a check of a result that its row order does not change."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

KEYS = list("abcde")
ROW = 8 * (1 + len(KEYS))  # bytes in memory
CITIES = pa.array([f"city {number:03}" for number in range(200)], pa.large_string())


def write_tables(folder: Path, size: int, files: int, compressible: bool = False) -> None:
    """`items` and `orders`, each about half of `size` in memory. Every item has one order."""
    random = np.random.default_rng(0)
    rows = size // 2 // ROW // files
    orders = np.arange(rows * files)
    if not compressible:  # an odd multiplier keeps them distinct
        orders *= np.int64(-0x61C8864680B583EB)
    for name in ("items", "orders"):
        (folder / name).mkdir(parents=True)
        for number in range(files):
            own = orders[number * rows : (number + 1) * rows]
            columns = (business_columns if compressible else random_columns)(random, rows)
            table = pa.table(
                [own if name == "orders" else random.choice(orders, rows), *columns],
                names=["order", *(KEYS if name == "items" else map(str.upper, KEYS))][
                    : 1 + len(columns)
                ],
            )
            path = folder / name / f"{number:04}.parquet"
            pq.write_table(table, path, use_dictionary=compressible)


def random_columns(random: np.random.Generator, rows: int) -> list[Any]:
    return list(random.bit_generator.random_raw((len(KEYS), rows)).view(np.int64))


def business_columns(random: np.random.Generator, rows: int) -> list[Any]:
    """A quantity, a price in cents, a day and a city, whose offset and text take 16 bytes."""
    quantity, price, day, city = (
        random.integers(most, size=rows) for most in (50, 10**5, 2000, 200)
    )
    return [quantity, price, day, CITIES.take(city)]


def summary(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    """Its sum over the partitions depends on every value, and on equal keys lying together."""
    hashes = pd.util.hash_pandas_object(rows, index=False).to_numpy() >> np.uint64(32)
    return pd.DataFrame(
        {"rows": [len(rows)], "keys": rows[key].nunique(), "hash": int(hashes.sum())}
    )
