"""Keep what a job gave as it was then, whatever the job does with the object afterwards."""

import datetime as dt
from collections import Counter
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from executor.io.tables import Row

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, Decimal, Fraction, np.int64, np.float64}
    | {dt.date, dt.time, dt.datetime, dt.timedelta}
)


def snapshot(value: Any) -> Any:
    """A deep copy, made quickly for the usual types."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is tuple or kind is list:
        is_flat = IMMUTABLE.issuperset(map(type, value))
        return kind(value) if is_flat else kind(map(snapshot, value))
    if kind is Row:
        kind = dict
    if kind is dict or kind is Counter:
        if IMMUTABLE.issuperset(map(type, value.values())):
            return kind(value)
        return kind({key: snapshot(item) for key, item in value.items()})
    if kind is set:
        return value.copy()
    if kind is memoryview:
        return memoryview(np.array(value))  # type: ignore[arg-type]
    try:
        return deepcopy(value)
    except TypeError:  # such as an iterator or a view of a dict, which only a combiner can take
        return value
