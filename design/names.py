"""Names of racks and machines. People type each several times, and not always alike."""

import logging
import unicodedata
from collections.abc import Collection, Iterable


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
            logging.getLogger("coded_shuffle").warning(
                f"the {what} {name!r:.40} is taken to be {spelling[name]!r:.40}"
            )
    return spelling


def listed(typed: str, known: Collection[str]) -> list[str]:
    """Split at commas, unless the whole text is one of the known names."""
    return [typed] if typed in known else [name.strip() for name in typed.split(",")]
