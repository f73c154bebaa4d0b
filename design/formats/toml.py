"""TOML from a file that nobody has checked: parsed in bounded memory, with the cause of errors."""

import re
import tomllib
import unicodedata

from design.errors import InputError

#: tomllib's memory grows as the square of a key's parts, and by a kilobyte for each table.
MOST_DOTS = 8
MOST_TABLES = 200_000

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\[^\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[^.,=\n]*+){{{MOST_DOTS + 1}}}")
_UNQUOTED = re.compile(r"\s*[\w-]+\s*=\s*([^\s\"\[{][^\"]*)")


def parse(text: str) -> dict[str, object]:
    """The document's table. Raises InputError."""
    bare = _STRING_OR_COMMENT.sub(_blanked, text)
    if key := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise InputError(f"line {line} has a key or value with over {MOST_DOTS} dots")
    if sum(map(bare.count, ".[{")) > MOST_TABLES:
        raise InputError(f"it has over {MOST_TABLES:,} tables, lists and decimals")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not TOML: {error}{_hint(str(error), bare)}") from None
    except RecursionError:
        raise InputError("TOML is nested too deeply") from None


def _blanked(found: re.Match[str]) -> str:
    """Nothing for a comment, and an empty string for a string, on as many lines."""
    return "" if found[0].startswith("#") else '""' + "\n" * found[0].count("\n")


def _hint(problem: str, bare: str) -> str:
    place = re.search(r"\(at line (\d+), column \d+\)$", problem)
    line = bare.split("\n")[int(place[1]) - 1 if place else -1]
    for character in line:
        if not character.isascii() and not character.isalnum():
            name = unicodedata.name(character, "character").lower()
            return (
                f". That line has a {name} (U+{ord(character):04X}): "
                "type it again with plain spaces and straight quotes"
            )
    unquoted = _UNQUOTED.fullmatch(line)
    if unquoted and not problem.startswith("Cannot overwrite"):
        if unquoted[1].strip().lower() in ("true", "false"):
            return ". Write true and false in lower case"
        return '. Text, fractions and units go in quotes: storage = "1/2"'
    return ""
