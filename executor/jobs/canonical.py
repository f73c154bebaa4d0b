"""Encodings that give the same bytes for a value in every process, whatever its hash seed.

Pickle does not. Canonical CBOR does, once Python's own distinctions are spelled out as tags.
"""

import datetime as dt
import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import cbor2
import numpy as np

_PLAIN = {type(None), bool, int, float, bytes}
_FIRST_TAG = 61_000  # private to this encoding, which is never saved
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def dumps(value: Any) -> bytes:
    """The value, so that `loads` gives an equal one of the same type."""
    return cbor2.dumps(_tagged(value), canonical=True)


def loads(data: bytes | memoryview) -> Any:
    return _untagged(cbor2.loads(bytes(data)))


def key_bytes(key: Any) -> bytes:
    """Bytes that are equal exactly when Python holds the keys equal."""
    if type(key) is not str:
        key = _normal(key)
    if type(key) is str:
        return b"\xff" + key.encode("utf-8", "surrogatepass")  # no CBOR item starts with FF
    return dumps(key)


def _normal(key: Any) -> Any:
    """The one spelling that stands for all the keys equal to this one."""
    if isinstance(key, np.generic):
        key = _scalar(key)
    kind = type(key)
    if key is None or kind in (str, bytes, int, dt.date, dt.timedelta, UUID):
        return key
    if kind in (tuple, frozenset):
        return kind(map(_normal, key))
    if kind is dt.datetime:
        return _normal_datetime(key)
    if kind is dt.time and key.utcoffset() is None:
        return key.replace(tzinfo=None, fold=0)
    if kind in (bool, float, Decimal, Fraction):
        return _normal_number(key)
    if (name := _form_name(kind)) in _PANDAS_KEYS:
        return _PANDAS_KEYS[name](key)
    raise TypeError(f"a key of type {kind.__name__} is not supported")


def _normal_number(key: Any) -> Any:
    if key != key:
        raise TypeError(f"the {type(key).__name__} NaN cannot be a key: it does not equal itself")
    if key in (float("inf"), float("-inf")):
        return float(key)
    ratio = Fraction(key)
    return ratio.numerator if ratio.denominator == 1 else ratio


def _normal_datetime(key: dt.datetime) -> Any:
    """No key is a list, so a list cannot be mistaken for another key."""
    first = key.replace(fold=0)
    # In an hour that clocks repeat or skip, Python finds a time equal only to those of its zone.
    if first.utcoffset() is None or first.utcoffset() != key.replace(fold=1).utcoffset():
        return first
    return ["since 1970", key - _EPOCH]


def _with_nanoseconds(normal: Any, nanoseconds: int) -> Any:
    return [normal, nanoseconds] if nanoseconds else normal


_PANDAS_KEYS: dict[str, Callable[[Any], Any]] = {
    "pandas.Timestamp": lambda t: _with_nanoseconds(
        _normal_datetime(t.to_pydatetime(warn=False)), t.nanosecond
    ),
    "pandas.Timedelta": lambda d: _with_nanoseconds(
        dt.timedelta(d.days, d.seconds, d.microseconds), d.nanoseconds
    ),
    "pandas.Interval": lambda i: [_normal(i.left), _normal(i.right), i.closed],
    **dict.fromkeys(["pandas.Period", "pandas.NaTType", "pandas.NAType"], lambda key: key),
}


def _scalar(value: np.generic) -> Any:
    if isinstance(value, str | bytes):  # item() would drop trailing NULs
        return "".join(value) if isinstance(value, str) else bytes(value)
    if value.dtype.kind not in "biufc" or isinstance(value.item(), np.generic):
        raise TypeError(f"the numpy type {type(value).__name__} is not supported")
    return value.item()


def _sorted(items: Iterable[Any]) -> list[Any]:
    """Ascending if they are all strings or all numbers, and otherwise in some fixed order."""
    items = list(items)
    kinds = set(map(type, items))
    numbers = kinds <= {int, float} and all(item == item for item in items)
    return sorted(items) if numbers or kinds == {str} else sorted(items, key=dumps)


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return list(chain.from_iterable(mapping.items()))


def _paired(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _array(array: Any) -> list[Any]:
    if array.dtype.kind in "VT":
        raise TypeError(f"a value of type ndarray with dtype {array.dtype} is not supported")
    content = list(array.flat) if array.dtype == object else array.tobytes()
    return [array.dtype.str, list(array.shape), content]


def _as_array(form: list[Any]) -> Any:
    dtype, shape, content = form
    if isinstance(content, list):
        return np.fromiter(content, object).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _zone(zone: dt.tzinfo) -> list[Any]:
    """A zone with its rules, since an offset alone is wrong once the clocks change."""
    if isinstance(zone, ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if isinstance(zone, dt.timezone):
        return ["fixed", zone.utcoffset(None), zone.tzname(None)]
    if type(zone).__module__.partition(".")[0] in ("pytz", "dateutil"):
        return ["pickled", _pickled(zone)]
    raise TypeError(f"a time zone of type {type(zone).__name__} is not supported")


def _pickled(zone: dt.tzinfo) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # no references back, whose use depends on which objects are shared
    pickler.dump(zone)
    return file.getvalue()


def _as_zone(form: list[Any]) -> Any:
    kind, *facts = form
    if kind == "fixed":
        unnamed = dt.timezone(facts[0])
        return unnamed if unnamed.tzname(None) == facts[1] else dt.timezone(*facts)
    return ZoneInfo(*facts) if kind == "zoneinfo" else _unpickled(*facts)


_unpickled = cache(pickle.loads)  # times are compared by the clock only if they share a zone object


def _clock(time: dt.datetime | dt.time) -> list[Any]:
    """Most times have no zone, and leaving that out keeps them short."""
    if time.tzinfo is None and not time.fold:
        return [time.isoformat()]
    return [time.replace(tzinfo=None).isoformat(), time.tzinfo, time.fold]


def _as_clock(kind: Any, text: str, zone: Any = None, fold: int = 0) -> Any:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _as_timestamp(form: list[Any]) -> Any:
    moment, zone = _pandas().Timestamp(form[0]), form[1]
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _numpy_time(time: Any) -> list[Any]:
    return [time.dtype.str, int(time.astype(np.int64))]


def _as_numpy_time(form: list[Any]) -> Any:
    return np.array(form[1], np.int64).astype(form[0])[()]


def _pandas() -> Any:
    """Imported only once a value needs it: it is optional, and slow to load."""
    return import_module("pandas")


class _Form(NamedTuple):
    """How to make a list of a value, and the value of that list."""

    take_apart: Callable[[Any], list[Any]]
    build: Callable[[list[Any]], Any]


_FORMS = {
    "builtins.tuple": _Form(list, tuple),
    "builtins.set": _Form(_sorted, set),
    "builtins.frozenset": _Form(_sorted, frozenset),
    "builtins.dict": _Form(_flat, _paired),
    "collections.Counter": _Form(_flat, lambda x: Counter(_paired(x))),
    # CBOR's own text cannot hold the lone surrogates that a str can.
    "builtins.str": _Form(
        lambda s: [s.encode("utf-8", "surrogatepass")],
        lambda x: x[0].decode("utf-8", "surrogatepass"),
    ),
    "builtins.complex": _Form(lambda z: [z.real, z.imag], lambda x: complex(*x)),
    "decimal.Decimal": _Form(lambda d: [str(d)], lambda x: Decimal(x[0])),
    "fractions.Fraction": _Form(lambda f: [f.numerator, f.denominator], lambda x: Fraction(*x)),
    "uuid.UUID": _Form(lambda u: [u.bytes], lambda x: UUID(bytes=x[0])),
    "datetime.date": _Form(lambda d: [d.toordinal()], lambda x: dt.date.fromordinal(x[0])),
    "datetime.datetime": _Form(_clock, lambda x: _as_clock(dt.datetime, *x)),
    "datetime.time": _Form(_clock, lambda x: _as_clock(dt.time, *x)),
    "datetime.timedelta": _Form(
        lambda d: [d.days, d.seconds, d.microseconds], lambda x: dt.timedelta(*x)
    ),
    "datetime.tzinfo": _Form(_zone, _as_zone),
    "numpy.ndarray": _Form(_array, _as_array),
    "numpy.datetime64": _Form(_numpy_time, _as_numpy_time),
    "numpy.timedelta64": _Form(_numpy_time, _as_numpy_time),
    "pandas.Timestamp": _Form(lambda t: [t.asm8, t.tzinfo], _as_timestamp),
    "pandas.Timedelta": _Form(lambda d: [d.asm8], lambda x: _pandas().Timedelta(x[0])),
    "pandas.Period": _Form(
        lambda p: [p.ordinal, p.freqstr], lambda x: _pandas().Period(ordinal=x[0], freq=x[1])
    ),
    "pandas.Interval": _Form(
        lambda i: [i.left, i.right, i.closed], lambda x: _pandas().Interval(*x)
    ),
    "pandas.NaTType": _Form(lambda _: [], lambda _: _pandas().NaT),
    "pandas.NAType": _Form(lambda _: [], lambda _: _pandas().NA),
}
_TAGS = {name: tag for tag, name in enumerate(_FORMS, _FIRST_TAG)}
_BUILDERS = {tag: _FORMS[name].build for name, tag in _TAGS.items()}


def _name(kind: type) -> str:
    """The type's package and name, so that it can be looked up without importing the package."""
    if issubclass(kind, dt.tzinfo):
        return "datetime.tzinfo"
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


_form_name: Callable[[type], str] = cache(_name)


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is str and value.isascii()):
        return value
    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else [_tagged(item) for item in value]
    if (name := _form_name(kind)) in _FORMS:
        return cbor2.CBORTag(_TAGS[name], _tagged(_FORMS[name].take_apart(value)))
    if isinstance(value, np.generic):
        return _tagged(_scalar(value))
    raise TypeError(f"a value of type {kind.__name__} is not supported")


def _untagged(item: Any) -> Any:
    if type(item) is cbor2.CBORTag:
        return _BUILDERS[item.tag](_untagged(item.value))
    if type(item) in (list, tuple):  # cbor2 gives tuples for the arrays inside a tag
        if _PLAIN.issuperset(map(type, item)):
            return list(item)
        return [_untagged(element) for element in item]
    return item
