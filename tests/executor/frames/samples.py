"""Columns of every kind that pandas has, drawn at random."""

import datetime as dt
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa

PARIS = ZoneInfo("Europe/Paris")
TIMES = pd.to_datetime(["2024-10-27 00:30:00.000000001", "2024-10-27 01:30:00.0", None], utc=True)
WORDS = ["", "fig", "é😀", "a\0b", "a\0c", None]
DATES = [dt.date(1, 1, 1), dt.date(2024, 2, 29), None]
OBJECTS = [
    *(None, pd.NA, pd.NaT, 1, 1.0, True, -0.0, 2**80, 1j, "\ud800", b"\0", Decimal("1.50")),
    *([1, [2]], (1, "a"), {"a": {1}, "bb": None}, UUID(int=7), pd.Period("2024Q1")),
    *(pd.Interval(0, 1.5), pd.Timedelta(1), pd.Timestamp("2024").as_unit("s"), dt.timedelta(-1)),
    *(*TIMES.tz_convert(PARIS), dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1)),
    *(dt.datetime(2024, 1, 1, tzinfo=dateutil.tz.gettz("Asia/Tokyo")), dt.time(1, tzinfo=dt.UTC)),
    np.datetime64(1, "ns"),
]


def objects(values):
    return pd.Series(np.fromiter(values, object), dtype=object)


def arrow(values, kind):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, kind)))


KINDS = {
    **{kind: pd.Series([0, 1, 127], dtype=kind) for kind in ("i1", "u2", "i4", "f4", "?")},
    "int64": pd.Series([-(2**63), 2**63 - 1, 2**53 + 1]),
    "uint64": pd.Series([0, 2**64 - 1], dtype="u8"),
    "float64": pd.Series([0.0, -0.0, np.nan, np.inf, 0.1]),
    "complex": pd.Series([1j, 2, np.nan]),
    "Int8": pd.Series([1, None, -1], dtype="Int8"),
    "UInt64": pd.Series([2**64 - 1, None], dtype="UInt64"),
    "Float32": pd.Series([0.5, None], dtype="Float32"),
    "boolean": pd.Series([True, False, None], dtype="boolean"),
    **{kind: pd.Series(WORDS, dtype=kind) for kind in ("str", "string[python]", "string[pyarrow]")},
    "object strings": objects(WORDS),
    "object bytes": objects([b"", b"a\0", None]),
    "object dates": objects(DATES),
    "object times": objects(TIMES),
    "object decimals": objects([Decimal("1.50"), Decimal("-0"), Decimal("1e99"), None]),
    "object nulls": objects([None]),
    "objects": objects(OBJECTS),
    "datetime": pd.Series(TIMES.tz_localize(None)),
    "seconds": pd.Series(np.array(["9999-01-01", "NaT", "1000-01-01"], "M8[s]")),
    "zoned": pd.Series(TIMES.tz_convert(PARIS)),
    "offset": pd.Series(TIMES.tz_convert(dt.timezone(dt.timedelta(minutes=-90)))),
    "dateutil": pd.Series(TIMES.tz_convert("dateutil/Europe/London")),
    "timedelta": pd.Series(pd.to_timedelta([1, None, -5])),
    "period": pd.Series(["2024-01", None, "1999-12"], dtype="period[M]"),
    "interval": pd.Series(pd.arrays.IntervalArray.from_tuples([(0, 1), None, (1, 2.5)], "both")),
    "time interval": pd.Series(pd.interval_range(pd.Timestamp("2024", tz=PARIS), periods=2)),
    "sparse": pd.Series([0, 0, 3], dtype=pd.SparseDtype("i8", 0)),
    "sparse floats": pd.Series([np.nan, 0.5], dtype="Sparse[float]"),
    "category": pd.Series(pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True)),
    "cut": pd.Series(pd.cut([1, 5, 99], [0, 2, 10])),
    "zoned category": pd.Series(TIMES.tz_convert(PARIS), dtype="category"),
    "mixed category": pd.Series([1, "a", None], dtype="category"),
    "period category": pd.Series(pd.period_range("2024", periods=2, freq="D"), dtype="category"),
    "arrow int": arrow([1, None], pa.int32()),
    "arrow float": arrow([np.nan, None, 1.5], pa.float64()),
    "arrow bool": arrow([True, None, False], pa.bool_()),
    "arrow string": arrow(WORDS, pa.string()),
    "arrow date": arrow(DATES, pa.date32()),
    "arrow time": arrow([1, None], pa.timestamp("ns", "Asia/Tokyo")),
    "arrow decimal": arrow([Decimal("1.25"), None], pa.decimal128(9, 2)),
    "arrow list": arrow([[1, None], [], None], pa.list_(pa.int8())),
    "arrow struct": arrow([{"a": 1}, {"a": None}, None], pa.struct([("a", pa.int8())])),
    "arrow dictionary": arrow(WORDS, pa.dictionary(pa.int8(), pa.string())),
}


def draw(kind, rows, chance):
    column = KINDS[kind]
    return column.take(chance.integers(len(column), size=rows)).reset_index(drop=True)


def exactly(column):
    """What tells values apart where `==` does not: their types, zones and signs of zero."""
    return [(type(value), repr(value)) for value in column]


def assert_identical(ours, theirs):
    assert list(ours.columns) == list(theirs.columns)
    assert list(ours.index.names) == list(theirs.index.names)
    assert exactly(ours.index) == exactly(theirs.index)
    for (name, one), (_, other) in zip(ours.items(), theirs.items(), strict=True):
        assert one.dtype == other.dtype, name
        assert exactly(one) == exactly(other), name
