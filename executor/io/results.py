"""Read a job's output into pandas."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from design import InputError
from design.fileio import StrPath
from executor.io import marker
from executor.io.marker import SUCCESS, Part, looks_like_part, part_name
from executor.io.output import store_at
from executor.io.storage import naming
from executor.io.stores import OutputStore

if TYPE_CHECKING:
    import pandas as pd

#: Whatever a line of JSON holds.
Json = Any

#: No line of JSON has a tab in it.
_COUNT = re.compile(r"([^\t]+)\t([0-9]+)")


def read_output(folder: StrPath | Iterable[StrPath]) -> "pd.DataFrame":
    """A job's results, as the columns `key` and `result`. Results that are not pairs have no `key`.

    `folder` is a path or a URL, or several if the parts lie on several disks. It reads the parts of
    `wordcount`, and JSON Lines. Raises `design.InputError` unless they are one run's whole output.
    """
    folders = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    if not folders:
        raise InputError("give at least one folder")
    stores = [store_at(one) for one in folders]
    results = []
    for name, copies in _parts(stores).items():
        results += _results(name, _content(name, copies))
    return _table(results)


def _parts(stores: Sequence[OutputStore]) -> dict[str, dict[OutputStore, Part | None]]:
    """For each part in order, the folders that hold it, and what their markers say of it."""
    runs = set()
    parts: dict[str, dict[OutputStore, Part | None]] = {}
    for store in stores:
        with naming("read", store.location):
            content = store.read(SUCCESS)
            found = store.list()
        if content is None:
            raise InputError(f"{store.location} has no {SUCCESS}, so it is no job's whole output")
        mark = marker.decode(content)
        if content and not mark:
            raise InputError(f"the {SUCCESS} in {store.location} is damaged, or another program's")
        runs.add(mark.run if mark else None)
        named = mark.parts if mark else _up_to_the_last(found)
        for name, part in named.items():
            parts.setdefault(name, {})
            if name in found:
                parts[name][store] = part
    where = ", ".join(str(store.location) for store in stores)
    if len(runs) > 1:
        raise InputError(f"{where} hold the outputs of different runs")
    if missing := [name for name, copies in parts.items() if not copies]:
        raise InputError(
            f"{min(missing)} is missing from {where}; it may be on a reducer's own disk"
        )
    return dict(sorted(parts.items(), key=lambda item: (len(item[0]), item[0])))


def _up_to_the_last(found: Iterable[str]) -> dict[str, None]:
    """The parts that an empty marker vouches for."""
    last = max(filter(looks_like_part, found), default=part_name(0))
    return dict.fromkeys(map(part_name, range(int(last.removeprefix("part-")) + 1)))


def _content(name: str, copies: Mapping[OutputStore, Part | None]) -> bytes:
    store, part = next(iter(copies.items()))
    with naming("read", store.location):
        content = b"".join(store.chunks(name))
    if part and part != Part(len(content), xxh3_64_hexdigest(content)):
        raise InputError(f"{name} in {store.location} is not the one that its {SUCCESS} names")
    return content


def _results(name: str, content: bytes) -> list[Json]:
    results = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            text = line.decode()
            count = _COUNT.fullmatch(text)
            results.append([count[1], int(count[2])] if count else json.loads(text))
        except ValueError:
            raise InputError(
                f"{name}, line {number}: neither JSON nor a word and its count: {line[:40]!r}"
            ) from None
    return results


def _table(results: Sequence[Json]) -> "pd.DataFrame":
    try:
        import pandas as pd
    except ImportError:
        raise InputError("reading an output needs pandas; install the `dataframe` extra") from None

    def column(values: Sequence[Json]) -> pd.Series:
        """Mixed values stay objects, or a large integer beside a float would be rounded."""
        is_mixed = len(set(map(type, values))) > 1
        return pd.Series(values, dtype=object if is_mixed else None)

    if all(isinstance(result, list) and len(result) == 2 for result in results):
        keys = [key for key, _ in results]
        return pd.DataFrame({"key": column(keys), "result": column([r for _, r in results])})
    return pd.DataFrame({"result": column(results)})
