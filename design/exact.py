"""Numbers as people type them, read exactly, and large counts as people read them."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from design.errors import InputError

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


def read(number: object, name: str) -> Typed:
    """Read a parameter. The float nearest to a simple fraction, such as `2 / 3`, means it."""
    typed = literal(number, name)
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


def readable(count: int) -> str:
    """A count in full while that is legible, and then as a power of ten."""
    return f"{count:,}" if count < 10**12 else f"{Decimal(count):.2e}"
