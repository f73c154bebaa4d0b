"""`_SUCCESS`, the marker of a complete output: it names the run, and every part that it wrote."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

SUCCESS = "_SUCCESS"


def part_name(function: int) -> str:
    return f"part-{function:05d}"


def looks_like_part(name: str) -> bool:
    """For a folder whose marker does not name its parts."""
    return bool(re.fullmatch(r"part-[0-9]{5}", name))


class Part(Struct, frozen=True):
    size: int
    #: The 64-bit XXH3 digest, as `xxhsum -H3` computes it.
    xxh3: str


class Marker(Struct, frozen=True):
    format: Literal["coded-shuffle-output"]
    version: Literal[1]
    run: str
    #: Those on other disks too.
    parts: dict[Annotated[str, Meta(pattern=r"\Apart-[0-9]{5,}\Z")], Part]


def encode(run: str, parts: dict[str, Part]) -> bytes:
    marker = Marker("coded-shuffle-output", 1, run, dict(sorted(parts.items())))
    return msgspec.json.format(msgspec.json.encode(marker)) + b"\n"


def decode(content: bytes | None) -> Marker | None:
    """None for a marker that is missing, empty or another program's."""
    try:
        return msgspec.json.decode(content or b"", type=Marker)
    except ValueError:
        return None
