"""The eight tables, from `tpchgen-cli`, as folders of Parquet files."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

#: Each table's files, as a share of the largest table's.
FILES = {
    "lineitem": 1,
    "orders": 1,
    "partsupp": 1 / 2,
    "customer": 1 / 4,
    "part": 1 / 4,
    "supplier": 0,
    "nation": 0,
    "region": 0,
}


def generate(folder: Path, scale: float, files: int = 24) -> None:
    """Scale 1 has six million line items. Money becomes floats, and dates timestamps."""
    program = Path(sysconfig.get_path("scripts"), "tpchgen-cli")
    with tempfile.TemporaryDirectory(prefix="coded-tpch-") as scratch:
        options = ["--scale-factor", str(scale), "--output-dir", scratch, "--quiet"]
        subprocess.run([program, "parquet", *options], check=True)
        for name, share in FILES.items():
            table = with_pandas_types(pq.read_table(Path(scratch, f"{name}.parquet")))
            write_parts(table, folder / name, max(round(share * files), 1))


def with_pandas_types(table: pa.Table) -> pa.Table:
    def usual(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_decimal(kind):
            return pa.float64()
        if pa.types.is_date(kind):
            return pa.timestamp("us")
        return pa.string() if pa.types.is_string_view(kind) else kind

    return table.cast(pa.schema((field.name, usual(field.type)) for field in table.schema))


def write_parts(table: pa.Table, folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    rows = -(-len(table) // count)
    for number in range(count):
        pq.write_table(table.slice(number * rows, rows), folder / f"{number:03}.parquet")


def check_same(answer: pd.DataFrame, expected: pd.DataFrame, name: str) -> None:
    """The same rows in the same order. Sums of floats depend a little on the order of adding."""
    both = (frame.reset_index(drop=True) for frame in (answer, expected))
    pd.testing.assert_frame_equal(*both, rtol=1e-9, obj=name)


class Tables:
    """Each attribute is a table, read afresh."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getattr__(self, name: str) -> dd.DataFrame:
        if name not in FILES:
            raise AttributeError(name)
        return dd.read_parquet(self._folder / name)
