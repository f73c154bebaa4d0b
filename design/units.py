"""Sizes and rates as people type them."""

import re

from design import exact
from design.errors import InputError

_QUANTITY = re.compile(r"([0-9.,]+(?:e[+-]?\d+)?)\s*([kmgt]i?)?(bits?|bytes?|b)(/s|ps)?", re.I)


def size(text: object, name: str) -> float:
    """Bytes, from `400MB` or `1.5 GiB`."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match or match[4] or match[3].lower().startswith("bit"):
        raise InputError(f"{name} must be a size such as 400MB or 1.5GiB; got {text!r}")
    return _amount(match, name)


def rate(text: object, name: str) -> float:
    """Bytes a second, from `100mbit`, `1 Gbit/s`, `100Mbps` or `12.5MB/s`."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match:
        raise InputError(f"{name} must be a rate such as 100mbit or 12.5MB/s; got {text!r}")
    if match[3] == "b" and match[0].islower():  # bytes to tc, and bits to everyone else
        raise InputError(f"{name} = {text} is ambiguous: type 100mbit for bits, 100MB/s for bytes")
    in_bits = match[3] == "b" or match[3].lower().startswith("bit")
    return _amount(match, name) / (8 if in_bits else 1)


def _amount(match: re.Match[str], name: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", match[1]):
        raise InputError(f"{name} = {match[0]} is ambiguous: type it with no separator")
    prefix = (match[2] or " ").lower()
    scale = (1024 if prefix.endswith("i") else 1000) ** " kmgt".index(prefix[0])
    amount = float(exact.read(match[1], name).value * scale)
    if amount <= 0:
        raise InputError(f"{name} must be above 0; got {match[0]}")
    return amount


def readable_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
