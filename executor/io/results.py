"""A finished output: its parts, the marker `_SUCCESS` that names them, and reading them back."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from design import InputError
from design.fileio import StrPath
from executor.io.storage import naming
from executor.io.stores import OutputStore, store_at

if TYPE_CHECKING:
    import pandas as pd

SUCCESS = "_SUCCESS"
#: A line of `wordcount`'s output. No line of JSON has a tab in it.
_WORD_AND_COUNT = re.compile(r"([^\t]+)\t([0-9]+)")


def part_name(function: int) -> str:
    return f"part-{function:05d}"


def looks_like_part(name: str) -> bool:
    """For a folder whose marker does not name its parts."""
    return bool(re.fullmatch(r"part-[0-9]{5}", name))


class PartContent(Struct, frozen=True):
    """What the marker says of one part."""

    size: int
    #: The 64-bit XXH3 digest, as `xxhsum -H3` computes it.
    xxh3: str


class Marker(Struct, frozen=True):
    format: Literal["coded-shuffle-output"]
    version: Literal[1]
    run: str
    #: Those on other disks too.
    parts: dict[Annotated[str, Meta(pattern=r"\Apart-[0-9]{5,}\Z")], PartContent]


def encode_marker(run: str, parts: dict[str, PartContent]) -> bytes:
    marker = Marker("coded-shuffle-output", 1, run, dict(sorted(parts.items())))
    return msgspec.json.format(msgspec.json.encode(marker)) + b"\n"


def decode_marker(content: bytes | None) -> Marker | None:
    """None for a marker that is missing, empty or another program's."""
    try:
        return msgspec.json.decode(content or b"", type=Marker)
    except ValueError:
        return None


def read_output(folder: StrPath | Iterable[StrPath]) -> "pd.DataFrame":
    """A job's results, as the columns `key` and `result`. Results that are not pairs have no `key`.

    `folder` is a path or a URL, or several if the parts lie on several disks. It reads the parts of
    `wordcount`, and JSON Lines. Raises `design.InputError` unless they are one run's whole output.
    """
    folders = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    if not folders:
        raise InputError("give at least one folder")
    results = []
    for part in _find_parts([store_at(one) for one in folders]):
        results += _results_in(part)
    return _table(results)


class _FoundPart(NamedTuple):
    name: str
    store: OutputStore
    #: What the marker says of it, unless the marker is empty.
    expected: PartContent | None


def _find_parts(stores: Sequence[OutputStore]) -> list[_FoundPart]:
    """Every part of the output in order, each in the first folder that has it."""
    runs: set[str | None] = set()
    named: set[str] = set()
    found: dict[str, _FoundPart] = {}
    for store in stores:
        with naming("read", store.location):
            content = store.read(SUCCESS)
            present = store.list()
        if content is None:
            raise InputError(f"{store.location} has no {SUCCESS}, so it is no job's whole output")
        if marker := decode_marker(content):
            runs.add(marker.run)
            parts: dict[str, PartContent | None] = dict(marker.parts)
        elif content:
            raise InputError(f"the {SUCCESS} in {store.location} is damaged, or another program's")
        else:
            runs.add(None)
            parts = dict.fromkeys(_up_to_the_last(present))
        named.update(parts)
        for name in parts.keys() & present.keys():
            found.setdefault(name, _FoundPart(name, store, parts[name]))

    where = ", ".join(str(store.location) for store in stores)
    if len(runs) > 1:
        raise InputError(f"{where} hold the outputs of different runs")
    if missing := named.difference(found):
        raise InputError(
            f"{min(missing)} is missing from {where}; it may be on a reducer's own disk"
        )
    return sorted(found.values(), key=lambda part: (len(part.name), part.name))


def _up_to_the_last(present: Iterable[str]) -> list[str]:
    """The parts that an empty marker vouches for."""
    last = max(filter(looks_like_part, present), default=part_name(0))
    count = int(last.removeprefix("part-")) + 1
    return [part_name(function) for function in range(count)]


def _results_in(part: _FoundPart) -> list[object]:
    name, store, expected = part
    with naming("read", store.location):
        content = b"".join(store.chunks(name))
    if expected and expected != PartContent(len(content), xxh3_64_hexdigest(content)):
        raise InputError(f"{name} in {store.location} is not the one that its {SUCCESS} names")
    results: list[object] = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            text = line.decode()
            if counted := _WORD_AND_COUNT.fullmatch(text):
                results.append([counted[1], int(counted[2])])
            else:
                results.append(json.loads(text))
        except ValueError:
            raise InputError(
                f"{name}, line {number}: neither JSON nor a word and its count: {line[:40]!r}"
            ) from None
    return results


def _table(results: Sequence[object]) -> "pd.DataFrame":
    try:
        import pandas as pd
    except ImportError:
        raise InputError("reading an output needs pandas; install the `dataframe` extra") from None

    def column(values: Sequence[object]) -> pd.Series:
        """Mixed values stay objects, or a large integer beside a float would be rounded."""
        is_mixed = len(set(map(type, values))) > 1
        return pd.Series(values, dtype=object if is_mixed else None)

    pairs = [result for result in results if isinstance(result, list) and len(result) == 2]
    if len(pairs) < len(results):
        return pd.DataFrame({"result": column(results)})
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]
    return pd.DataFrame({"key": column(keys), "result": column(values)})
