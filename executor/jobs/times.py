"""Times, zones and durations in the forms that the table of `values.py` needs."""

import datetime as dt
import io
import pickle
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar
from zoneinfo import ZoneInfo

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Clock = TypeVar("Clock", dt.datetime, dt.time)

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
#: The decimal places of a second that each of numpy's small units needs.
_PLACES = {"s": 0, "ms": 3, "us": 6, "ns": 9, "ps": 12, "fs": 15, "as": 18}
_SECONDS = {"m": 60, "h": 3600, "D": 86_400, "W": 604_800}


def pandas() -> ModuleType:
    """Imported only once a value needs it: it is optional, and slow to load."""
    return import_module("pandas")


# Taking apart, and building again


def zone_parts(zone: dt.tzinfo) -> list[object]:
    """A zone with its rules, since an offset alone is wrong once the clocks change."""
    if isinstance(zone, ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if isinstance(zone, dt.timezone):
        return ["fixed", zone.utcoffset(None), zone.tzname(None)]
    if type(zone).__module__.partition(".")[0] not in ("pytz", "dateutil"):
        raise TypeError(f"a time zone of type {type(zone).__name__} is not supported")
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # no references back, whose use depends on which objects are shared
    pickler.dump(zone)
    return ["pickled", file.getvalue()]


_unpickled = cache(pickle.loads)  # times are compared by the clock only if they share a zone object


def build_zone(parts: list[Any]) -> object:
    match parts:
        case ["zoneinfo", key]:
            return ZoneInfo(key)
        case ["fixed", offset, name]:
            unnamed = dt.timezone(offset)
            return unnamed if unnamed.tzname(None) == name else dt.timezone(offset, name)
    return _unpickled(parts[1])


def clock_parts(time: dt.datetime | dt.time) -> list[object]:
    """Most times have no zone, and leaving that out keeps them short."""
    if time.tzinfo is None and not time.fold:
        return [time.isoformat()]
    return [time.replace(tzinfo=None).isoformat(), time.tzinfo, time.fold]


def build_clock(
    kind: type[Clock], text: str, zone: dt.tzinfo | None = None, fold: int = 0
) -> Clock:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def build_timestamp(moment: np.datetime64, zone: dt.tzinfo | None) -> object:
    timestamp = pandas().Timestamp(moment)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def numpy_parts(time: np.datetime64 | np.timedelta64) -> list[object]:
    return [time.dtype.str, int(time.astype(np.int64))]


def build_numpy(dtype: str, count: int) -> object:
    return np.array(count, np.int64).astype(dtype)[()]


# As keys. No key is a list, so a list cannot be mistaken for another key.


def datetime_key(key: dt.datetime) -> object:
    first = key.replace(fold=0)
    # In an hour that clocks repeat or skip, Python finds a time equal only to those of its zone.
    if first.utcoffset() is None or first.utcoffset() != key.replace(fold=1).utcoffset():
        return first
    return ["since 1970", key - _EPOCH]


def time_key(key: dt.time) -> dt.time:
    if key.utcoffset() is not None:
        raise TypeError("a key of type time is not supported with a zone")
    return key.replace(tzinfo=None, fold=0)


def timestamp_key(key: "pd.Timestamp") -> object:
    rounded = datetime_key(key.to_pydatetime(warn=False))
    return [rounded, key.nanosecond] if key.nanosecond else rounded


def timedelta_key(key: "pd.Timedelta") -> object:
    rounded = dt.timedelta(key.days, key.seconds, key.microseconds)
    return [rounded, key.nanoseconds] if key.nanoseconds else rounded


# As ISO 8601


def timedelta_text(duration: dt.timedelta) -> str:
    return _duration_text(duration // dt.timedelta(microseconds=1), _PLACES["us"])


def datetime64_text(time: np.datetime64) -> str | None:
    if np.isnat(time):
        return None
    plain = time.item()
    return plain.isoformat() if isinstance(plain, dt.date) else str(time)


def timedelta64_text(duration: np.timedelta64) -> str | int | None:
    if np.isnat(duration):
        return None
    unit, step = np.datetime_data(duration.dtype)
    count = int(duration.astype(np.int64)) * step
    if unit == "generic":
        return count
    if unit in ("Y", "M"):  # they have no length in seconds
        return f"{_sign(count)}P{abs(count)}{unit}"
    if unit in _PLACES:
        return _duration_text(count, _PLACES[unit])
    return _duration_text(count * _SECONDS[unit], 0)


def _duration_text(count: int, places: int) -> str:
    """For `count` steps of 10^-places seconds."""
    seconds, fraction = divmod(abs(count), 10**places)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    decimals = f".{fraction:0{places}d}".rstrip("0") if fraction else ""
    return f"{_sign(count)}P{days}DT{hours}H{minutes}M{seconds}{decimals}S"


def _sign(count: int) -> str:
    return "-" if count < 0 else ""
