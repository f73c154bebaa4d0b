"""The types that a job's keys, values and results may have. One table says how each is treated.

    dumps, loads   the same bytes for a value in every process, whatever its hash seed
    key_bytes      bytes that are equal exactly when Python holds the keys equal
    json_line      a result as it is written to the output
    snapshot       a copy that nothing can change afterwards

Pickle does not give the same bytes everywhere. Canonical CBOR does, once Python's own distinctions
are spelled out as tags.
"""

import datetime as dt
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple
from uuid import UUID

import cbor2
import numpy as np
from numpy.typing import NDArray

from executor.io.tables import Row
from executor.jobs import times

#: A key, a value or a result. Only the job knows its type.
JobValue = Any

_FIRST_TAG = 61_000  # private to this encoding, which is never saved
#: No item of CBOR starts with this byte, so it marks a key that is plain text.
TEXT_KEY = b"\xff"
# Shortcuts past the table, for the types that most values have.
_SAME_IN_CBOR = {type(None), bool, int, float, bytes}
_SAME_IN_JSON = {type(None), bool, int, str}
IMMUTABLE = {*_SAME_IN_CBOR, str, Decimal, np.int64, np.float64, dt.date, dt.datetime}


class ValueType(NamedTuple):
    """What is done with values of one type. None says that it cannot be done."""

    #: Gives what stands for the value in JSON.
    as_json: Callable[[JobValue], object] | None = None
    #: Gives the one spelling that stands for all the keys equal to this one.
    as_key: Callable[[JobValue], object] | None = None
    #: Gives a list of simpler values, from which `build` makes the value again.
    take_apart: Callable[[JobValue], list[JobValue]] | None = None
    build: Callable[[list[JobValue]], object] | None = None


# Canonical bytes


def dumps(value: JobValue) -> bytes:
    """The value, so that `loads` gives an equal one of the same type."""
    return cbor2.dumps(_tagged(value), canonical=True)


def loads(data: bytes | memoryview) -> JobValue:
    return _untagged(cbor2.loads(bytes(data)))


def _tagged(value: JobValue) -> object:
    kind = type(value)
    if kind in _SAME_IN_CBOR or (kind is str and value.isascii()):
        return value
    if kind is list:
        if _SAME_IN_CBOR.issuperset(map(type, value)):
            return value
        return [_tagged(item) for item in value]
    name = _name_of(kind)
    if take_apart := _TYPES.get(name, _UNKNOWN).take_apart:
        return cbor2.CBORTag(_TAGS[name], _tagged(take_apart(value)))
    if isinstance(value, np.generic):
        return _tagged(_python_scalar(value))
    raise TypeError(f"a value of type {kind.__name__} is not supported")


def _untagged(item: JobValue) -> JobValue:
    if type(item) is cbor2.CBORTag:
        return _BUILDERS[item.tag](_untagged(item.value))
    if type(item) not in (list, tuple):  # cbor2 gives tuples for the arrays inside a tag
        return item
    if _SAME_IN_CBOR.issuperset(map(type, item)):
        return list(item)
    return [_untagged(element) for element in item]


def _python_scalar(value: np.generic) -> object:
    if isinstance(value, str):  # item() would drop trailing NULs
        return "".join(value)
    if isinstance(value, bytes):
        return bytes(value)
    if value.dtype.kind not in "biufc" or isinstance(value.item(), np.generic):
        raise TypeError(f"the numpy type {type(value).__name__} is not supported")
    return value.item()


def _set_parts(members: Iterable[JobValue]) -> list[JobValue]:
    """Ascending if they are all strings or all numbers, and otherwise in some fixed order."""
    items = list(members)
    kinds = set(map(type, items))
    are_numbers = kinds <= {int, float} and all(item == item for item in items)
    if are_numbers or kinds == {str}:
        return sorted(items)
    return sorted(items, key=dumps)


def _dict_parts(mapping: Mapping[JobValue, JobValue]) -> list[JobValue]:
    return list(chain.from_iterable(mapping.items()))


def _build_dict(parts: list[JobValue]) -> dict[JobValue, JobValue]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _array_parts(array: NDArray[JobValue]) -> list[JobValue]:
    if array.dtype.kind in "VT":
        raise TypeError(f"a value of type ndarray with dtype {array.dtype} is not supported")
    content = list(array.flat) if array.dtype == object else array.tobytes()
    return [array.dtype.str, list(array.shape), content]


def _build_array(parts: list[JobValue]) -> object:
    dtype, shape, content = parts
    if isinstance(content, list):
        return np.fromiter(content, object).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape).copy()


# Keys


def key_bytes(key: JobValue) -> bytes:
    if type(key) is not str:
        key = _as_key(key)
    if type(key) is str:
        return TEXT_KEY + str(key).encode("utf-8", "surrogatepass")
    return dumps(key)


def _as_key(key: JobValue) -> object:
    if isinstance(key, np.generic):
        key = _python_scalar(key)
    if as_key := _TYPES.get(_name_of(type(key)), _UNKNOWN).as_key:
        return as_key(key)
    raise TypeError(f"a key of type {type(key).__name__} is not supported")


def _number_key(key: float | Decimal | Fraction) -> object:
    if key != key:
        raise TypeError(f"the {type(key).__name__} NaN cannot be a key: it does not equal itself")
    if key in (math.inf, -math.inf):
        return float(key)
    ratio = Fraction(key)
    return ratio.numerator if ratio.denominator == 1 else ratio


# JSON


def json_line(result: JobValue) -> bytes:
    """Raises TypeError for a result that JSON cannot hold."""
    try:
        return json.dumps(_as_json(result)).encode() + b"\n"
    except TypeError as error:
        raise TypeError(f"cannot write {result!r:.200} as JSON: {error}") from None


def _as_json(value: JobValue) -> object:
    """A result is only written, so here a subclass will do, and so will what looks like a type."""
    if type(value) in _SAME_IN_JSON:
        return value
    for kind in type(value).__mro__:
        if as_json := _TYPES.get(_name_of(kind), _UNKNOWN).as_json:
            return as_json(value)
    if isinstance(value, Mapping):
        return _json_object(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    raise TypeError(f"the type {type(value).__name__} is not supported")


def _json_float(number: float) -> float | str:
    """JSON has only finite numbers. Python's `float` and JavaScript's `Number` read the others."""
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def _json_list(items: list[JobValue] | tuple[JobValue, ...]) -> object:
    if _SAME_IN_JSON.issuperset(map(type, items)):
        return items
    return [_as_json(item) for item in items]


def _json_set(members: Iterable[JobValue]) -> object:
    """In an order that no hash seed changes, even if the items compare only partly."""
    by_text = sorted(members, key=lambda item: json.dumps(_as_json(item)))
    try:
        ordered = sorted(by_text)
    except (TypeError, ArithmeticError):
        ordered = by_text
    return _json_list(ordered)


def _json_object(labelled: Mapping[JobValue, JobValue]) -> dict[str, object]:
    """JSON's keys are strings, so any other key is written as the text of its JSON."""
    written = {}
    for key, value in labelled.items():
        plain = _as_json(key)
        name = plain if isinstance(plain, str) else json.dumps(plain)
        if name in written:  # a reader would keep only one of them
            raise TypeError(f"two keys or labels would both be written as {name!r}")
        written[name] = _as_json(value)
    return written


def _json_numpy(value: NDArray[JobValue]) -> object:
    """An array, or a scalar of a type that the table does not list."""
    kind = value.dtype.kind
    if kind in "biuUSOT" or (kind == "f" and value.dtype.type is not np.longdouble):
        return _as_json(value.tolist())
    if value.ndim:
        return [_as_json(item) for item in value]
    if type(value) is np.ndarray:
        return _as_json(value[()])
    if kind == "c":
        return _json_list([value.real, value.imag])
    if value.dtype.names:
        return [_as_json(value[name]) for name in value.dtype.names]
    return str(value) if kind == "f" else value.tobytes().hex()  # a long double, or raw bytes


# Copies


def snapshot(value: JobValue) -> JobValue:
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
        return np.array(value).data
    try:
        return deepcopy(value)
    except TypeError:  # such as an iterator or a view of a dict, which only a combiner can take
        return value


# The table


def _same(value: object) -> object:
    return value


_iso = methodcaller("isoformat")
_UNKNOWN = ValueType()
#: By package and name, so that a type is found without importing its package. The columns are
#: `as_json`, `as_key`, `take_apart` and `build`. A row's place is its tag, which is part of a key's
#: bytes and so decides the key's part of the output: add new rows at the end.
_TYPES = {
    "builtins.NoneType": ValueType(_same, _same),
    "builtins.bool": ValueType(_same, int),
    "builtins.int": ValueType(_same, _same),
    "builtins.float": ValueType(_json_float, _number_key),
    "builtins.bytes": ValueType(bytes.hex, _same),
    "builtins.bytearray": ValueType(bytearray.hex),
    "builtins.list": ValueType(_json_list),
    "builtins.str": ValueType(
        as_json=_same,
        as_key=_same,
        # CBOR's own text cannot hold the lone surrogates that a str can.
        take_apart=lambda text: [text.encode("utf-8", "surrogatepass")],
        build=lambda parts: parts[0].decode("utf-8", "surrogatepass"),
    ),
    "builtins.tuple": ValueType(_json_list, lambda key: tuple(map(_as_key, key)), list, tuple),
    "builtins.set": ValueType(_json_set, None, _set_parts, set),
    "builtins.frozenset": ValueType(
        _json_set, lambda key: frozenset(map(_as_key, key)), _set_parts, frozenset
    ),
    "builtins.dict": ValueType(_json_object, None, _dict_parts, _build_dict),
    "collections.Counter": ValueType(
        _json_object, None, _dict_parts, lambda parts: Counter(_build_dict(parts))
    ),
    "builtins.complex": ValueType(
        as_json=lambda number: _json_list([number.real, number.imag]),
        take_apart=lambda number: [number.real, number.imag],
        build=lambda parts: complex(*parts),
    ),
    "decimal.Decimal": ValueType(
        str, _number_key, lambda number: [str(number)], lambda parts: Decimal(*parts)
    ),
    "fractions.Fraction": ValueType(
        str, _number_key, lambda ratio: [*ratio.as_integer_ratio()], lambda parts: Fraction(*parts)
    ),
    "uuid.UUID": ValueType(
        str, _same, lambda uuid: [uuid.bytes], lambda parts: UUID(bytes=parts[0])
    ),
    "datetime.date": ValueType(
        _iso, _same, lambda day: [day.toordinal()], lambda parts: dt.date.fromordinal(*parts)
    ),
    "datetime.datetime": ValueType(
        as_json=_iso,
        as_key=times.datetime_key,
        take_apart=times.clock_parts,
        build=lambda parts: times.build_clock(dt.datetime, *parts),
    ),
    "datetime.time": ValueType(
        _iso, times.time_key, times.clock_parts, lambda parts: times.build_clock(dt.time, *parts)
    ),
    "datetime.timedelta": ValueType(
        as_json=times.timedelta_text,
        as_key=_same,
        take_apart=lambda span: [span.days, span.seconds, span.microseconds],
        build=lambda parts: dt.timedelta(*parts),
    ),
    "datetime.tzinfo": ValueType(None, None, times.zone_parts, times.build_zone),
    "numpy.ndarray": ValueType(_json_numpy, None, _array_parts, _build_array),
    "numpy.generic": ValueType(_json_numpy),
    "numpy.datetime64": ValueType(
        times.datetime64_text, None, times.numpy_parts, lambda parts: times.build_numpy(*parts)
    ),
    "numpy.timedelta64": ValueType(
        times.timedelta64_text, None, times.numpy_parts, lambda parts: times.build_numpy(*parts)
    ),
    "pandas.Timestamp": ValueType(
        as_json=_iso,
        as_key=times.timestamp_key,
        take_apart=lambda time: [time.asm8, time.tzinfo],
        build=lambda parts: times.build_timestamp(*parts),
    ),
    "pandas.Timedelta": ValueType(
        as_json=lambda span: times.timedelta64_text(span.to_timedelta64()),
        as_key=times.timedelta_key,
        take_apart=lambda span: [span.asm8],
        build=lambda parts: times.pandas().Timedelta(*parts),
    ),
    "pandas.Period": ValueType(
        as_json=str,
        as_key=_same,
        take_apart=lambda period: [period.ordinal, period.freqstr],
        build=lambda parts: times.pandas().Period(ordinal=parts[0], freq=parts[1]),
    ),
    "pandas.Interval": ValueType(
        as_json=lambda span: _json_object(
            {"left": span.left, "right": span.right, "closed": span.closed}
        ),
        as_key=lambda span: [_as_key(span.left), _as_key(span.right), span.closed],
        take_apart=lambda span: [span.left, span.right, span.closed],
        build=lambda parts: times.pandas().Interval(*parts),
    ),
    "pandas.NaTType": ValueType(lambda _: None, _same, lambda _: [], lambda _: times.pandas().NaT),
    "pandas.NAType": ValueType(lambda _: None, _same, lambda _: [], lambda _: times.pandas().NA),
    "pandas.Series": ValueType(_json_object),
    "pandas.DataFrame": ValueType(_json_object),
}
_TAGS = {name: tag for tag, name in enumerate(_TYPES, _FIRST_TAG)}
_BUILDERS = {_TAGS[name]: kind.build for name, kind in _TYPES.items() if kind.build}


def _name(kind: type) -> str:
    if issubclass(kind, dt.tzinfo):
        return "datetime.tzinfo"
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


_name_of: Callable[[type], str] = cache(_name)
