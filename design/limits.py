"""How large a plan may be. At these limits it takes a few gigabytes of memory."""

from typing import NamedTuple

from design.display import readable

MAX_SERVERS = 10_000
MAX_FUNCTIONS = 1_000_000
MAX_FILES = 10**15
MAX_PARTS = 10**100
MAX_VERSION_1_PARTS = 10_000
MAX_SHARE_DIGITS = 100
MAX_PIECE_DIGITS = 1000
MAX_FILE_BYTES = 3 * 10**9


class Size(NamedTuple):
    """The counts that a plan's time and memory follow."""

    batches: int
    messages: int
    terms: int
    mappings: int

    def fits(self) -> bool:
        return all(count <= most for count, most in zip(self, MAX_SIZE, strict=True))

    def __str__(self) -> str:
        batches, messages, terms, mappings = map(readable, self)
        return f"{batches} batches, {messages} messages, {terms} terms and {mappings} mappings"


MAX_SIZE = Size(batches=5_000_000, messages=5_000_000, terms=30_000_000, mappings=30_000_000)

SMALLER = 'a resolvable design (`scheme="resolvable"`) or a lower r* would be smaller'
