"""The numbers of a certificate: fractions that are at least 0, and small enough to add quickly."""

import re
from collections.abc import Iterable
from fractions import Fraction
from math import lcm

Names = frozenset[str]

MOST_DIGITS = 1000
_NUMBER = re.compile(rf"([0-9]{{1,{MOST_DIGITS}}})(?:/([1-9][0-9]{{0,{MOST_DIGITS - 1}}}))?")
_TOO_LARGE = 10**MOST_DIGITS


class Rejected(Exception):
    """A certificate does not show what it claims. The message says why."""


def number(text: str) -> Fraction:
    if not (found := _NUMBER.fullmatch(text)):
        raise Rejected(f"{text!r:.40} is not a fraction that is at least 0")
    return Fraction(int(found[1]), int(found[2] or 1))


def common_denominator(amounts: Iterable[Fraction]) -> int:
    common = 1
    for denominator in {amount.denominator for amount in amounts}:
        common = lcm(common, denominator)
        if common >= _TOO_LARGE:
            raise Rejected(f"its numbers' common denominator has over {MOST_DIGITS} digits")
    return common
