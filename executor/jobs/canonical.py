"""Encodings that give the same bytes in every process, whatever its hash seed.

Pickle does not. Canonical CBOR does, once Python's own distinctions are spelled out as tags.
"""

import datetime as dt
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any

import cbor2
import numpy as np

_PLAIN = {type(None), bool, int, float, bytes}
_FIRST_TAG = 61_000  # private to this encoding, which is never saved


def dumps(value: Any) -> bytes:
    """The value, so that `loads` gives an equal one of the same type."""
    return cbor2.dumps(_tagged(value), canonical=True)


def loads(data: bytes | memoryview) -> Any:
    return _untagged(cbor2.loads(bytes(data)))


def key_bytes(key: Any) -> bytes:
    """Bytes that are equal exactly when Python holds the keys equal."""
    if type(key) is str:
        return b"\xff" + key.encode("utf-8", "surrogatepass")  # no CBOR item starts with FF
    return dumps(_normal(key))


def _normal(key: Any) -> Any:
    if isinstance(key, np.generic):
        key = _scalar(key)
    kind = type(key)
    if key is None or kind in (str, bytes, int, dt.date, dt.timedelta):
        return key
    if kind in (tuple, frozenset):
        return kind(map(_normal, key))
    if kind is dt.datetime:
        return key.replace(fold=0) if key.utcoffset() is None else key.astimezone(dt.UTC)
    if kind is dt.time and key.utcoffset() is None:
        return key
    if kind not in (bool, float, Decimal, Fraction):
        raise TypeError(f"a key of type {kind.__name__} is not supported")
    if key != key:
        raise TypeError(f"the {kind.__name__} NaN cannot be a key: it does not equal itself")
    if key in (float("inf"), float("-inf")):
        return float(key)
    ratio = Fraction(key)
    return ratio.numerator if ratio.denominator == 1 else ratio


def _scalar(value: np.generic) -> Any:
    if value.dtype.kind not in "biufSU" or isinstance(value.item(), np.generic):
        raise TypeError(f"the numpy type {type(value).__name__} is not supported")
    return value.item()


def _sorted(items: Iterable[Any]) -> list[Any]:
    return sorted(items, key=dumps)


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return list(chain.from_iterable((key, mapping[key]) for key in _sorted(mapping)))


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


# For each type: how to make a list of it, and how to make it of that list.
_FORMS: dict[type, tuple[Callable[[Any], list[Any]], Callable[[list[Any]], Any]]] = {
    tuple: (list, tuple),
    set: (_sorted, set),
    frozenset: (_sorted, frozenset),
    dict: (_flat, _paired),
    Counter: (_flat, lambda x: Counter(_paired(x))),
    # CBOR's own text cannot hold the lone surrogates that a str can.
    str: (
        lambda s: [s.encode("utf-8", "surrogatepass")],
        lambda x: x[0].decode("utf-8", "surrogatepass"),
    ),
    complex: (lambda z: [z.real, z.imag], lambda x: complex(*x)),
    Decimal: (lambda d: [str(d)], lambda x: Decimal(x[0])),
    Fraction: (lambda f: [f.numerator, f.denominator], lambda x: Fraction(*x)),
    dt.date: (lambda d: [d.toordinal()], lambda x: dt.date.fromordinal(x[0])),
    dt.datetime: (lambda d: [d.isoformat()], lambda x: dt.datetime.fromisoformat(x[0])),
    dt.time: (lambda t: [t.isoformat()], lambda x: dt.time.fromisoformat(x[0])),
    dt.timedelta: (lambda d: [d.days, d.seconds, d.microseconds], lambda x: dt.timedelta(*x)),
    np.ndarray: (_array, _as_array),
}
_TAGS = {kind: tag for tag, kind in enumerate(_FORMS, _FIRST_TAG)}
_BUILDERS = {tag: _FORMS[kind][1] for kind, tag in _TAGS.items()}


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is str and value.isascii()):
        return value
    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else [_tagged(item) for item in value]
    if kind in _FORMS:
        return cbor2.CBORTag(_TAGS[kind], _tagged(_FORMS[kind][0](value)))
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
