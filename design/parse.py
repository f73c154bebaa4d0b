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


def literal(number: object, name: str) -> Typed:
    """Read `0.6`, `3/5`, `60%` or `0,6`. A float means the decimal that it prints as."""
    if isinstance(number, int | Fraction) and not isinstance(number, bool):
        if max(abs(number.numerator), number.denominator) >= 10**_LONGEST:
            raise InputError(f"{name} must have fewer than {_LONGEST} digits")
        return Typed(Fraction(number))
    text = str(number).strip()
    if len(text) <= _LONGEST:
        if ratio := _RATIO.fullmatch(text):
            return Typed(Fraction(int(ratio[1]), int(ratio[2])))
        digits = text.removesuffix("%").rstrip().replace(",", ".")
        if _DECIMAL.fullmatch(digits):
            decimal = Decimal(digits)
            shift = 2 if text.endswith("%") else 0
            return Typed(Fraction(decimal) / 10**shift, shift - int(decimal.as_tuple().exponent))
    raise InputError(f"{name} must be a number such as 0.6, 3/5 or 60%; got {text[:40]!r}")


def whole(number: object, name: str, most: int, least: int = 1) -> int:
    """Read a count from `least` to `most`."""
    if isinstance(number, str) and _THOUSANDS.fullmatch(number.strip()):
        raise InputError(f"{name} = {number} is ambiguous: type it with no separator")
    value = literal(number, name).value
    if value.denominator != 1 or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}; got {number}")
    return int(value)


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
    amount = float(number(match[1], name).value * scale)
    if amount <= 0:
        raise InputError(f"{name} must be above 0; got {match[0]}")
    return amount


def gist(name: str) -> str:
    """What is left without letter case, spaces and invisible characters."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(c for c in letters if not c.isspace() and unicodedata.category(c) != "Cf")


def one_spelling(names: Iterable[str], what: str) -> dict[str, str]:
    """For each name, the first with the same gist, without stray spaces."""
    first: dict[str, str] = {}
    spelling = {}
    for name in dict.fromkeys(names):
        visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
        tidy = " ".join(visible.split())
        spelling[name] = first.setdefault(gist(name), tidy)
        if spelling[name] != tidy:
            notice(f"the {what} {name!r:.40} is taken to be {spelling[name]!r:.40}")
    return spelling


def names(typed: str, known: Collection[str]) -> list[str]:
    """Split at commas, unless the whole text is one of the known names."""
    return [typed] if typed in known else [name.strip() for name in typed.split(",")]
