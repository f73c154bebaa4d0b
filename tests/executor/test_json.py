import datetime as dt
import json
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from executor.jobs.values import json_line

NOON = dt.datetime(2024, 3, 30, 12, tzinfo=ZoneInfo("Europe/Paris"))
FINE = "2024-05-06T07:08:09.000000123"

CASES = [
    (("a", None, True, 1.5, 10**30), ["a", None, True, 1.5, 10**30]),
    ("\ud800é", "\ud800é"),
    ([b"\0\xff", Decimal("1.10"), Fraction(1, 3), 1 - 2j], ["00ff", "1.10", "1/3", [1.0, -2.0]]),
    (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ([NOON, NOON.date(), NOON.time()], ["2024-03-30T12:00:00+01:00", "2024-03-30", "12:00:00"]),
    (dt.timedelta(1, 3723, 500), "P1DT1H2M3.0005S"),
    (dt.timedelta(seconds=-1.5), "-P0DT0H0M1.5S"),
    ({10, 9}, [9, 10]),
    ({1, "a", None}, ["a", 1, None]),
    ({frozenset("b"), frozenset("ac")}, [["a", "c"], ["b"]]),
    ({1: 0, None: 0, 2.5: 0, False: 0}, {"1": 0, "null": 0, "2.5": 0, "false": 0}),
    (Counter({(1, "a"): 2, b"\1": 3}), {'[1, "a"]': 2, "01": 3}),
    ([{NOON.date(): {np.int8(1): Decimal(2)}}], [{"2024-03-30": {"1": "2"}}]),
    ([np.float32(0.5), np.bool_(True), np.str_("a"), np.bytes_(b"a")], [0.5, True, "a", "61"]),
    (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
    (np.array([1j], "c8"), [[0.0, 1.0]]),
    (np.array(1j), [0.0, 1.0]),
    (np.array([0.5], np.longdouble), ["0.5"]),
    (np.array([b"a", {1}], object), ["61", [1]]),
    (np.array([(1, FINE)], "i4,M8[ns]"), [[1, FINE]]),
    (np.array([[FINE, "NaT"]], "M8[ns]"), [[FINE, None]]),
    (np.array(["2024-05-06"], "M8[D]"), ["2024-05-06"]),
    (np.array([1, "NaT"], "m8[ns]"), ["P0DT0H0M0.000000001S", None]),
    ([np.timedelta64(2, "W"), np.timedelta64(-3, "M")], ["P14DT0H0M0S", "-P3M"]),
    ([pd.Timestamp(FINE), pd.NaT, pd.NA], [FINE, None, None]),
    (pd.Timedelta(days=1, nanoseconds=7), "P1DT0H0M0.000000007S"),
    (
        [float("nan"), (np.float32("inf"),), complex("-inf")],
        ["NaN", ["Infinity"], ["-Infinity", 0.0]],
    ),
    (pd.Series([2, np.nan], ["b", "a"]), {"b": 2.0, "a": "NaN"}),
    (pd.DataFrame({"n": [1, 2]}, [NOON.date(), 5]), {"n": {"2024-03-30": 1, "5": 2}}),
    (pd.Period("2024Q2"), "2024Q2"),
    (pd.Interval(0, 1), {"left": 0, "right": 1, "closed": "right"}),
]


@pytest.mark.parametrize(("value", "expected"), CASES)
def test_a_value_is_one_line_of_json(value, expected):
    assert json_line(value) == json.dumps(expected).encode() + b"\n"


@pytest.mark.parametrize(
    ("value", "message"),
    [([object()], "the type object is not supported"), ({1: 0, "1": 0}, "both be written as '1'")],
)
def test_what_json_cannot_hold_is_named(value, message):
    with pytest.raises(TypeError, match=message):
        json_line(value)
