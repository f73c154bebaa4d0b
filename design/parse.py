"""Read what people type: numbers, which are kept exact, sizes, rates and names."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from design.errors import InputError, notice

Number = int | float | Fraction | str

# The bounds on length and exponent keep every result small enough to compute with.
_LONGEST = 200
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_RATIO = re.compile(r"([+-]?\d+) *[/⁄] *(\d*[1-9]\d*)")
#: A number with so many decimals was a float, and may mean a fraction with a simple denominator.
_FLOAT_DECIMALS = 12
_SIMPLE = 100_000
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


class Typed(NamedTuple):
    """A number, and how many decimals it was typed with."""

    value: Fraction
    decimals: int = 0

    def is_rounding_of(self, other: Fraction) -> bool:
        """Whether this has two or more decimals and `other` rounds to it."""
        return self.decimals >= 2 and abs(other - self.value) <= Fraction(1, 2 * 10**self.decimals)


def number(given: object, name: str) -> Typed:
    """Read a parameter. The float nearest to a simple fraction, such as `2 / 3`, means it."""
    typed = literal(given, name)
    if typed.decimals >= _FLOAT_DECIMALS and abs(typed.value) < _SIMPLE:
        simple = typed.value.limit_denominator(_SIMPLE)
        if float(simple) == float(typed.value):
            return Typed(simple)
    return typed


def literal(given: object, name: str) -> Typed:
    """Read `0.6`, `3/5`, `60%` or `0,6`. A float means the decimal that it prints as."""
    if isinstance(given, int | Fraction) and not isinstance(given, bool):
        if max(abs(given.numerator), given.denominator) >= 10**_LONGEST:
            raise InputError(f"{name} must have fewer than {_LONGEST} digits")
        return Typed(Fraction(given))
    text = str(given).strip()
    if len(text) <= _LONGEST:
        if ratio := _RATIO.fullmatch(text):
            return Typed(Fraction(int(ratio[1]), int(ratio[2])))
        digits = text.removesuffix("%").rstrip().replace(",", ".")
        if _DECIMAL.fullmatch(digits):
            decimal = Decimal(digits)
            shift = 2 if text.endswith("%") else 0
            return Typed(Fraction(decimal) / 10**shift, shift - int(decimal.as_tuple().exponent))
    raise InputError(f"{name} must be a number such as 0.6, 3/5 or 60%; got {text[:40]!r}")


def whole(given: object, name: str, most: int, least: int = 1) -> int:
    """Read a count from `least` to `most`."""
    if isinstance(given, str) and _THOUSANDS.fullmatch(given.strip()):
        raise InputError(f"{name} = {given} is ambiguous: type it with no separator")
    value = literal(given, name).value
    if value.denominator != 1 or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}; got {given}")
    return int(value)


# Sizes and rates

_QUANTITY = re.compile(
    r"(?P<amount>[0-9.,]+(?:e[+-]?\d+)?)\s*(?P<prefix>[kmgt]i?)?"
    r"(?P<unit>bits?|bytes?|b)(?P<a_second>/s|ps)?",
    re.IGNORECASE,
)


def size(text: object, name: str) -> float:
    """Bytes, from `400MB` or `1.5 GiB`."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match or match["a_second"] or match["unit"].lower().startswith("bit"):
        raise InputError(f"{name} must be a size such as 400MB or 1.5GiB; got {text!r}")
    return _amount(match, name)


def rate(text: object, name: str) -> float:
    """Bytes a second, from `100mbit`, `1 Gbit/s`, `100Mbps` or `12.5MB/s`."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match:
        raise InputError(f"{name} must be a rate such as 100mbit or 12.5MB/s; got {text!r}")
    unit = match["unit"]
    if unit == "b" and match[0].islower():  # bytes to tc, and bits to everyone else
        raise InputError(f"{name} = {text} is ambiguous: type 100mbit for bits, 100MB/s for bytes")
    if unit == "b" or unit.lower().startswith("bit"):
        return _amount(match, name) / 8
    return _amount(match, name)


def _amount(match: re.Match[str], name: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", match["amount"]):
        raise InputError(f"{name} = {match[0]} is ambiguous: type it with no separator")
    prefix = (match["prefix"] or " ").lower()
    base = 1024 if prefix.endswith("i") else 1000
    power = " kmgt".index(prefix[0])
    amount = float(number(match["amount"], name).value * base**power)
    if amount <= 0:
        raise InputError(f"{name} must be above 0; got {match[0]}")
    return amount


# Names of racks and machines. People type each several times, and not always alike.


def gist(name: str) -> str:
    """What is left without letter case, spaces and invisible characters."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(c for c in letters if not c.isspace() and unicodedata.category(c) != "Cf")


def one_spelling(typed: Iterable[str], what: str) -> dict[str, str]:
    """For each name, the first with the same gist, without stray spaces."""
    first: dict[str, str] = {}
    spelling = {}
    for name in dict.fromkeys(typed):
        visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
        tidy = " ".join(visible.split())
        spelling[name] = first.setdefault(gist(name), tidy)
        if spelling[name] != tidy:
            notice(f"the {what} {name!r:.40} is taken to be {spelling[name]!r:.40}")
    return spelling


def names(typed: str, known: Collection[str]) -> list[str]:
    """Split at commas, unless the whole text is one of the known names."""
    return [typed] if typed in known else [name.strip() for name in typed.split(",")]
