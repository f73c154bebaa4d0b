"""Write a result as a line of JSON, whatever its types. This runs on a worker."""

import datetime as dt
import json
import math
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np

_PLAIN = {type(None), bool, int, str}
#: The decimal places of a second that each of numpy's small units needs.
_PLACES = {"s": 0, "ms": 3, "us": 6, "ns": 9, "ps": 12, "fs": 15, "as": 18}
_SECONDS = {"m": 60, "h": 3600, "D": 86_400, "W": 604_800}


def json_line(result: Any) -> bytes:
    """Raises TypeError for a result that JSON cannot hold."""
    try:
        return json.dumps(_plain(result)).encode() + b"\n"
    except TypeError as error:
        raise TypeError(f"cannot write {result!r:.200} as JSON: {error}") from None


def _plain(value: Any) -> Any:
    """The value in the types that JSON has."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else _not_finite(value)
    if isinstance(value, list | tuple):
        return value if _PLAIN.issuperset(map(type, value)) else [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return _object(value.items())
    if isinstance(value, set | frozenset):
        return [_plain(item) for item in _ordered(value)]
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    # A job that made none of pandas' types should not pay for importing it.
    if pandas := sys.modules.get("pandas"):
        return _from_pandas(value, pandas)
    return _scalar(value)


def _not_finite(number: float) -> str:
    """JSON has no such numbers. Python's `float` and JavaScript's `Number` read these strings."""
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, Decimal | Fraction | UUID):  # a float would round the first two
        return str(value)
    if isinstance(value, dt.timedelta):
        return _duration(value // dt.timedelta(microseconds=1), _PLACES["us"])
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise TypeError(f"the type {type(value).__name__} is not supported")


def _object(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """JSON's keys are strings, so any other key is written as the text of its JSON."""
    written = {}
    for key, value in items:
        plain = _plain(key)
        name = plain if isinstance(plain, str) else json.dumps(plain)
        if name in written:  # a reader would keep only one of them
            raise TypeError(f"two keys or labels would both be written as {name!r}")
        written[name] = _plain(value)
    return written


def _ordered(items: set[Any] | frozenset[Any]) -> list[Any]:
    """An order that no hash seed changes, even for items that compare only partly or not at all."""
    ordered = sorted(items, key=lambda item: json.dumps(_plain(item)))
    try:
        return sorted(ordered)
    except (TypeError, ArithmeticError):
        return ordered


def _from_numpy(value: Any) -> Any:
    kind = value.dtype.kind
    if kind in "biuUSOT" or (kind == "f" and value.dtype.type is not np.longdouble):
        return _plain(value.tolist())
    if value.ndim:
        return [_plain(item) for item in value]
    value = value[()]
    if kind in "mM" and np.isnat(value):
        return None
    if kind == "M":
        return value.item().isoformat() if isinstance(value.item(), dt.date) else str(value)
    if kind == "m":
        return _numpy_duration(value)
    if kind == "c":
        return [_plain(value.real), _plain(value.imag)]
    if value.dtype.names:
        return [_plain(value[name]) for name in value.dtype.names]
    return str(value) if kind == "f" else value.tobytes().hex()  # a long double, or raw bytes


def _numpy_duration(value: Any) -> Any:
    unit, step = np.datetime_data(value.dtype)
    count = int(value.astype(np.int64)) * step
    if unit == "generic":
        return count
    if unit in ("Y", "M"):  # they have no length in seconds
        return f"{'-' * (count < 0)}P{abs(count)}{unit}"
    if unit in _PLACES:
        return _duration(count, _PLACES[unit])
    return _duration(count * _SECONDS[unit], 0)


def _duration(count: int, places: int) -> str:
    """ISO 8601, for `count` steps of 10^-places seconds."""
    seconds, fraction = divmod(abs(count), 10**places)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    decimals = f".{fraction:0{places}d}".rstrip("0") if fraction else ""
    return f"{'-' * (count < 0)}P{days}DT{hours}H{minutes}M{seconds}{decimals}S"


def _from_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.Series | pandas.DataFrame):
        return _object(value.items())
    if isinstance(value, pandas.Timedelta):
        return _numpy_duration(value.to_timedelta64())
    if isinstance(value, pandas.Period):
        return str(value)
    if isinstance(value, pandas.Interval):
        return {"left": _plain(value.left), "right": _plain(value.right), "closed": value.closed}
    return _scalar(value)
