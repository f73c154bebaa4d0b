"""Search with z3 for the placement delivery array that has the fewest messages."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from html import escape

from design.describe import counted
from design.errors import InputError
from design.formats.pdafile import Grid, format_table
from design.search.bounds import best_known, count_messages, counting_bound
from design.search.encoding import Existence, decide

__all__ = ["Result", "search"]

MAX_CELLS = 2_500
MAX_VARIABLES = 200_000


@dataclass(frozen=True)
class Result:
    """The best array found, and the number of messages that no array can go below."""

    answer: Existence
    table: Grid | None
    at_least: int

    @property
    def messages(self) -> int | None:
        return None if self.table is None else count_messages(self.table)

    @property
    def minimal(self) -> bool:
        """Whether the array is proved to have the fewest messages."""
        return self.messages == self.at_least

    @property
    def load(self) -> Fraction | None:
        if self.table is None:
            return None
        return Fraction(count_messages(self.table), len(self.table) * len(self.table[0]))

    def as_json(self) -> dict[str, object]:
        rows = [["*" if entry is None else entry for entry in row] for row in self.table or ()]
        return {
            "answer": self.answer,
            "messages": self.messages,
            "minimal": self.minimal,
            "at_least": self.at_least,
            "L": None if self.load is None else str(self.load),
            "array": rows or None,
        }

    def __str__(self) -> str:
        """The answer. With an array, this text is itself a PDA file."""
        bound = f"no such array has fewer than {self.at_least} messages"
        if self.table is None:
            why = "time ran out, and " if self.answer == "unknown" else ""
            return f"{self.answer}: {why}{bound}"
        quality = "minimal" if self.minimal else f"not proved minimal; {bound}"
        batches = counted(len(self.table), "batch", "batches")
        return (
            f"# found: {counted(count_messages(self.table), 'message', 'messages')}, {quality}\n"
            f"# L = {self.load}, with {batches} for each slow server\n"
            + format_table(self.table).rstrip()
        )

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


def search(
    fast: int,
    rows: int,
    stars: int,
    *,
    messages: int | None = None,
    timeout: float = 60,
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """Find the array with the fewest messages, and with at most `messages` if that is given."""
    _check(fast, rows, stars, messages, timeout)
    deadline = time.monotonic() + timeout
    at_least = counting_bound(fast, rows, stars)
    known = best_known(fast, rows, stars)
    best: Grid | None = known
    most = count_messages(known) - 1
    if messages is not None and messages <= most:
        best = None
        most = messages
    if at_least <= most:
        _check_size(fast * rows * most)
    # Arrays that meet the bound are often the easiest to find, and a solver's luck varies widely.
    # So work from both ends, in turns that double in length and each start from another seed.
    turns: Counter[int] = Counter()
    while at_least <= most and (left := deadline - time.monotonic()) > 0:
        aim = min(at_least, most, key=turns.__getitem__)
        progress(f"trying {aim} messages")
        answer, table = decide(fast, rows, stars, aim, min(left, 2 ** turns[aim]), turns[aim])
        turns[aim] += 1
        if table is not None:
            best = table
            most = count_messages(table) - 1
        elif answer == "impossible":
            at_least = aim + 1
    if best is not None:
        return Result("found", best, at_least)
    if at_least > most:
        return Result("impossible", None, at_least)
    return Result("unknown", None, at_least)


def _check(fast: int, rows: int, stars: int, messages: int | None, timeout: float) -> None:
    if fast < 1 or rows < 1 or fast * rows > MAX_CELLS:
        raise InputError(f"the array must have 1 to {MAX_CELLS:,} cells; got {rows} × {fast}")
    if not 0 <= stars <= rows:
        raise InputError(f"stars a column must be from 0 to the {rows} rows; got {stars}")
    if messages is not None and messages < 0:
        raise InputError(f"messages must be at least 0; got {messages}")
    if not timeout > 0:
        raise InputError(f"the timeout must be above 0 seconds; got {timeout}")


def _check_size(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise InputError(
            f"this search would have {variables:,} variables (cells × messages); the limit is "
            f"{MAX_VARIABLES:,}; use fewer `rows` or `messages`, or the resolvable scheme as it is"
        )
